"""HTTP GET that a stranger's URL or redirect cannot turn against the network that we are in.

Each request has a *reach*: the most private kind of address that it may connect to. A name is
looked up once, and we connect to the very IPs that passed, so DNS cannot answer differently the
second time. httpx has no place for that check, so this uses httpcore, on the same metered pipes as
the links to peers.
"""

import ssl
from base64 import b64encode
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import cache, partial
from ipaddress import ip_network
from typing import Any, NamedTuple
from urllib.request import getproxies

import httpcore
import httpx
import ifaddr
import socksio
import trio

from pulse_p2p.errors import Unavailable, describe
from pulse_p2p.net import proxy, tcp
from pulse_p2p.net.meter import Meters
from pulse_p2p.net.pipe import Closed, closing_on_error
from pulse_p2p.net.tasks import staggered
from pulse_p2p.protocols.records.addresses import Address, Network, Scope, scope_of

MAX_REDIRECTS = 5
ANYWHERE = Scope.SPECIAL  # the reach of a URL that the user typed

_SILENCE_S = 20.0
_IDLE_S = 5.0  # for a connection that waits for its next request
_REDIRECTS = (301, 302, 303, 307, 308)
_MAX_SKIPPED_BYTES = 16 << 10  # of a body that we read only to keep its connection
_FAILURES = Closed, OSError, httpcore.ProtocolError, httpcore.ProxyError, socksio.ProtocolError


class Reply(NamedTuple):
    status: int
    headers: httpx.Headers
    body: AsyncIterator[bytes]


def is_http(url: httpx.URL) -> bool:
    return url.scheme in ("http", "https") and bool(url.raw_host) and 0 <= (url.port or 0) < 65536


class Web:
    def __init__(self, meters: Meters) -> None:
        self._meters = meters
        # A connection that one reach allowed must never serve a narrower one.
        self._pools: dict[tuple[Scope, str | None], httpcore.AsyncConnectionPool] = {}

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()

    @asynccontextmanager
    async def get(
        self, url: httpx.URL, headers: dict[str, str], reach: Scope
    ) -> AsyncIterator[Reply]:
        """Follows redirects, each no further inwards than the server that sent it.

        The name and password in `url` go only to its own server. Raises `Unavailable`.
        """
        login = b64encode(f"{url.username}:{url.password}".encode()) if url.userinfo else None
        for hop in range(MAX_REDIRECTS + 1):
            sent = {"Host": url.netloc.decode(), "User-Agent": "pulse-p2p", **headers}
            sent |= {"Authorization": f"Basic {login.decode()}"} if login else {}
            target = httpcore.URL(
                scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
            )
            via = _web_proxy(url) if reach is ANYWHERE else None
            with _explained(f"after a redirect to {url.netloc[:80].decode()!a}, " if hop else ""):
                async with (
                    self._pool(reach, via).stream(
                        "GET", target, headers=[*sent.items()]
                    ) as response,
                    aclosing(response.aiter_stream()) as body,  # type: ignore[type-var]
                ):
                    reply = Reply(response.status, httpx.Headers(response.headers), body)
                    if reply.status != 200:
                        await _skip(body)
                    if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                        yield reply
                        return
            came_from = response.extensions["network_stream"].get_extra_info("scope")
            reach = Scope.PUBLIC if via or came_from is Scope.SPECIAL else min(reach, came_from)
            url, before = _redirected(url, reply.headers["Location"]), url
            login = login if _is_same_server(before, url) else None
        raise Unavailable(f"it redirects more than {MAX_REDIRECTS} times")

    def _pool(self, reach: Scope, via: str | None) -> httpcore.AsyncConnectionPool:
        if (reach, via) not in self._pools:
            self._pools[reach, via] = httpcore.AsyncConnectionPool(
                ssl_context=_tls(),
                proxy=_parse_proxy(via) if via else None,
                max_connections=None,
                keepalive_expiry=_IDLE_S,
                network_backend=_Dialler(reach, self._meters),
            )
        return self._pools[reach, via]


class _Dialler(httpcore.AsyncNetworkBackend):
    def __init__(self, reach: Scope, meters: Meters) -> None:
        self._reach, self._meters = reach, meters

    async def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> "_Connection":
        name, own = Address("dns", host, port), _own_networks()
        with _one_step():
            ips = await tcp.resolve(name, None)
            allowed = [Address.of_ip(ip, port) for ip in ips if scope_of(ip, own) <= self._reach]
            if not allowed:
                raise Closed(f"{ips[0]} is in a private network, where only --mirror may lead")
            is_direct = self._reach is ANYWHERE or proxy.is_exempt(name, getproxies())
            dial = tcp.connect if is_direct else proxy.dial
            attempt = partial(dial, told_by_ip=None, meters=self._meters)
            pipe = await staggered(attempt, allowed, Closed, tcp.TcpPipe.close)
        return _Connection(pipe, _PipeStream(pipe), scope_of(pipe.ip, own))


class _Connection(httpcore.AsyncNetworkStream):
    def __init__(self, pipe: tcp.TcpPipe, stream: trio.abc.Stream, scope: Scope) -> None:
        self._pipe, self._stream, self._scope = pipe, stream, scope

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        with _one_step():
            return bytes(await self._stream.receive_some(max_bytes))

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        with _one_step():
            await self._stream.send_all(buffer)

    async def aclose(self) -> None:
        self._pipe.close()

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> "_Connection":
        stream = trio.SSLStream(
            self._stream, ssl_context, server_hostname=server_hostname, https_compatible=True
        )
        with closing_on_error(self._pipe), _one_step():
            await stream.do_handshake()
        return _Connection(self._pipe, stream, self._scope)

    def get_extra_info(self, info: str) -> object:
        if info == "is_readable":  # while idle, that means that the server has hung up
            return self._pipe.is_readable
        return self._scope if info == "scope" else None


class _PipeStream(trio.abc.Stream):
    def __init__(self, pipe: tcp.TcpPipe) -> None:
        self._pipe = pipe

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        with suppress(Closed):
            return await self._pipe.pull(max_bytes or tcp.RECEIVE_BYTES)
        return b""

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        self._pipe.push(bytes(data))
        await self._pipe.flush()

    async def wait_send_all_might_not_block(self) -> None:
        await self._pipe.flush()

    async def aclose(self) -> None:
        self._pipe.close()


@contextmanager
def _one_step() -> Iterator[None]:
    try:
        with trio.fail_after(_SILENCE_S):
            yield
    except trio.TooSlowError:
        raise Closed(f"no answer in {_SILENCE_S:g} s") from None
    except trio.BrokenResourceError as error:  # how trio wraps an error of TLS
        raise Closed(describe(error.__cause__ or error)) from None


@contextmanager
def _explained(prefix: str) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise Unavailable(prefix + describe(error)) from None


async def _skip(body: AsyncIterator[bytes]) -> None:
    size_bytes = 0
    async for piece in body:
        if (size_bytes := size_bytes + len(piece)) > _MAX_SKIPPED_BYTES:
            return


def _redirected(url: httpx.URL, location: str) -> httpx.URL:
    """The message leaves out `location`, since a signed query is as good as a password."""
    with suppress(httpx.InvalidURL, ValueError):
        if is_http(target := url.join(location)):
            return target
    raise Unavailable("it redirects to something that is not an http:// or https:// URL")


def _is_same_server(before: httpx.URL, after: httpx.URL) -> bool:
    is_upgrade = (before.scheme, after.scheme, before.port) == ("http", "https", None)
    return before.netloc == after.netloc and (before.scheme == after.scheme or is_upgrade)


def _web_proxy(url: httpx.URL) -> str | None:
    """The user's own URLs go to a proxy by name, as they do in curl."""
    proxies, name = getproxies(), Address("dns", url.raw_host.decode(), url.port or 0)
    return None if proxy.is_exempt(name, proxies) else proxies.get(url.scheme) or proxies.get("all")


def _parse_proxy(text: str) -> httpcore.Proxy:
    try:
        parsed = httpx.Proxy(text.strip() if "://" in text else f"http://{text.strip()}")
    except (httpx.InvalidURL, ValueError):  # the text may hold a password, so we don't repeat it
        raise Closed("the proxy is not like http://HOST:PORT or socks5://HOST:PORT") from None
    return httpcore.Proxy(str(parsed.url), parsed.raw_auth)


def _own_networks() -> list[Network]:
    """A campus, or any home with IPv6, has neighbours at addresses that look public."""
    return [
        ip_network((at.ip if isinstance(at.ip, str) else at.ip[0], at.network_prefix), strict=False)
        for adapter in ifaddr.get_adapters()
        for at in adapter.ips
    ]


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()
