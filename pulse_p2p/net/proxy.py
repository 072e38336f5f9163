"""Dials through the HTTP or SOCKS5 proxy that `HTTPS_PROXY` or `ALL_PROXY` names.

Many machines set these variables for the web only, and their proxy refuses other ports. So we try
both ways: the proxy first for a public address, and a direct connection first for a private one.

h11 and socksio parse the handshakes, and we read not a byte past them. The peer speaks first, so a
client that reads ahead, as python-socks does, can swallow the start of its greeting.
"""

from base64 import b64encode
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.parse import SplitResult, unquote_to_bytes, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import h11
import trio
from socksio import ProtocolError, socks5

from pulse_p2p.net import tcp
from pulse_p2p.net.meter import Meters
from pulse_p2p.net.pipe import Closed, closing_on_error
from pulse_p2p.protocols.records.addresses import UNKNOWN_IP, Address, Scope, scope_of

ATTEMPT_S, LOOKUP_S = 5.0, 2.0  # both ways and a handshake must fit in a dial's 15 s
MAX_REPLY_BYTES = 8 * 1024

_LOGIN_HINT = "; check its user name and password"
_PORTS = {"http": 80, "socks5": 1080, "socks5h": 1080}


async def dial(address: Address, told_by_ip: str | None, meters: Meters) -> tcp.TcpPipe:
    """Like `tcp.connect`, but through a proxy if the environment names one."""
    proxies = getproxies_environment()
    if not (url := proxies.get("https") or proxies.get("all")) or is_exempt(address, proxies):
        return await tcp.connect(address, told_by_ip, meters)
    host, ip = address.host, UNKNOWN_IP
    if told_by_ip is None:  # the user's name goes to the proxy, as we may have no DNS of our own
        with suppress(Closed), trio.move_on_after(LOOKUP_S):
            ip = (await tcp.resolve(address, None))[0]
    else:  # a peer's name could lead anywhere, so the proxy gets an IP that we have checked
        host = ip = (await tcp.resolve(address, told_by_ip))[0]
    scope = Scope.PUBLIC if address.is_name and ip == UNKNOWN_IP else scope_of(ip)
    if scope >= Scope.LOOPBACK:  # at the proxy, this address would mean another machine
        return await tcp.connect(address, told_by_ip, meters)

    async def through_proxy() -> tcp.TcpPipe:
        pipe = await _tunnel(url, host, address.port, meters)
        pipe.ip, pipe.port, pipe.is_proxied = ip, address.port, True
        return pipe

    ways = [
        ("through the proxy", through_proxy),
        ("directly", lambda: tcp.connect(address, told_by_ip, meters)),
    ]
    failures = []
    for name, connect in ways if scope is Scope.PUBLIC else reversed(ways):
        try:
            with trio.fail_after(ATTEMPT_S):
                return await connect()
        except (Closed, trio.TooSlowError) as error:
            failures.append(f"{name}, {str(error) or 'no answer'}")
    raise Closed("; ".join(failures))


def is_exempt(address: Address, proxies: dict[str, str]) -> bool:
    """Whether `NO_PROXY` lists the host, its domain, or a range such as 10.0.0.0/8."""
    for entry in proxies.get("no", "").split(","):
        with suppress(ValueError):
            if ip_address(address.host) in ip_network(entry.strip(), strict=False):
                return True
    return bool(proxy_bypass_environment(f"{address.host}:{address.port}", proxies))


async def _tunnel(text: str, host: str, port: int, meters: Meters) -> tcp.TcpPipe:
    try:
        url = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        name = (url.hostname or "").encode("idna").decode()
        at = Address("dns", name, url.port or _PORTS[url.scheme])
        handshake = _connect if url.scheme == "http" else _socks
        if not name or url.scheme not in _PORTS:
            raise ValueError
    except (ValueError, KeyError):  # the text may hold a password, so we don't repeat it
        raise Closed("its URL is not like http://HOST:PORT or socks5://HOST:PORT") from None
    pipe = await tcp.connect(at, None, meters)
    with closing_on_error(pipe):
        try:
            await handshake(pipe, url, host, port)
        except (h11.RemoteProtocolError, ProtocolError):
            raise Closed(f"it does not speak {url.scheme}") from None
    return pipe


def _credentials(url: SplitResult) -> tuple[bytes, bytes]:
    return unquote_to_bytes(url.username or ""), unquote_to_bytes(url.password or "")


async def _connect(pipe: tcp.TcpPipe, url: SplitResult, host: str, port: int) -> None:
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    headers = [(b"Host", target.encode())]
    if url.username:
        headers.append(
            (b"Proxy-Authorization", b"Basic " + b64encode(b":".join(_credentials(url))))
        )
    http = h11.Connection(h11.CLIENT, max_incomplete_event_size=MAX_REPLY_BYTES)
    pipe.push(http.send(h11.Request(method="CONNECT", target=target, headers=headers)))
    await pipe.flush()
    while not isinstance(reply := http.next_event(), h11.Response):
        http.receive_data(await pipe.read(1))  # the peer's first bytes may follow at once
    if reply.status_code // 100 != 2:
        hints = {401: _LOGIN_HINT, 403: f"; have it allow port {port}", 407: _LOGIN_HINT}
        raise Closed(f"it answered HTTP {reply.status_code}{hints.get(reply.status_code, '')}")


async def _socks(pipe: tcp.TcpPipe, url: SplitResult, host: str, port: int) -> None:
    async def ask(request: bytes, reply_bytes: int) -> bytes:
        pipe.push(request)
        await pipe.flush()
        return await pipe.read(reply_bytes)

    methods = [socks5.SOCKS5AuthMethod.NO_AUTH_REQUIRED]
    if url.username:
        methods.append(socks5.SOCKS5AuthMethod.USERNAME_PASSWORD)
    offer = socks5.SOCKS5AuthMethodsRequest(methods)
    method = socks5.SOCKS5AuthReply.loads(await ask(offer.dumps(), 2)).method
    admitted = method in methods
    if admitted and method is socks5.SOCKS5AuthMethod.USERNAME_PASSWORD:
        login = socks5.SOCKS5UsernamePasswordRequest(*_credentials(url))
        admitted = socks5.SOCKS5UsernamePasswordReply.loads(await ask(login.dumps(), 2)).success
    if not admitted:
        raise Closed(f"it did not let us in{_LOGIN_HINT}")
    request = socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, (host, port))
    start = await ask(request.dumps(), 5)  # up to the first byte of an IPv4, a name or an IPv6
    rest = await pipe.read({1: 3, 4: 15}.get(start[3], start[4]) + 2)
    if (code := socks5.SOCKS5Reply.loads(start + rest).reply_code).name != "SUCCEEDED":
        raise Closed(f"it answered: {code.name.lower().replace('_', ' ')}")
