"""Where a URL or a redirect may lead. All servers are on loopback, where one IP plays public."""

import socket
from base64 import b64encode
from contextlib import aclosing, suppress
from ipaddress import ip_network

import httpx
import pytest
import trio

from pulse_p2p.errors import Unavailable
from pulse_p2p.net import web
from pulse_p2p.net.meter import Meters
from pulse_p2p.protocols.records.addresses import Scope, scope_of

OUTSIDE, INSIDE = "127.0.0.2", "127.0.0.1"


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Each name's answers, in turn; the last one stays. Nothing else is looked up."""
    answers = {"outside.test": [OUTSIDE], "inside.test": [INSIDE]}

    async def getaddrinfo(name, port, *_, **__):
        if name not in answers:
            return socket.getaddrinfo(name, port, flags=socket.AI_NUMERICHOST)
        ip = answers[name].pop(0) if len(answers[name]) > 1 else answers[name][0]
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ip, 0))]

    monkeypatch.setattr(trio.socket, "getaddrinfo", getaddrinfo)
    for module in ("web", "proxy"):
        monkeypatch.setattr(f"pulse_p2p.net.{module}.scope_of", scope_on_loopback)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return answers


def scope_on_loopback(ip, *own):
    return Scope.PUBLIC if ip == OUTSIDE else scope_of(ip, *own)


class Server:
    """Answers /STATUS/LOCATION with that redirect, and any other request with "here"."""

    def __init__(self):
        self.calls, self.requests, self.hangs_up = 0, [], False

    async def serve(self, stream):
        self.calls += 1
        with suppress(trio.BrokenResourceError):
            while request := (await stream.receive_some()).decode():
                self.requests.append(request)
                status, _, to = request.split()[1][1:].partition("/")
                head = f"{status} Moved\r\nLocation: {to}" if status.isdigit() else "200 OK"
                rest = "\r\n" if "CONNECT" in request else "Content-Length: 4\r\n\r\nhere"
                await stream.send_all(f"HTTP/1.1 {head}\r\n{rest}".encode())
                if self.hangs_up:
                    break


@pytest.fixture
async def serve(nursery):
    async def start(ip, port=0):
        (sock := trio.socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        await sock.bind((ip, port))
        sock.listen()
        server = Server()
        server.port = sock.getsockname()[1]
        server.url = f"http://{ip}:{server.port}"
        await nursery.start(trio.serve_listeners, server.serve, [trio.SocketListener(sock)])
        return server

    return start


@pytest.fixture
async def get():
    async def fetch(url, reach=Scope.PUBLIC):
        async with client.get(httpx.URL(url), {}, reach) as reply:
            return b"".join([piece async for piece in reply.body])

    async with aclosing(web.Web(Meters())) as client:
        yield fetch


@pytest.mark.parametrize(
    "host", [INSIDE, "inside.test", "2130706433", "0x7f.1", f"[::ffff:{INSIDE}]"]
)
async def test_a_strangers_url_never_reaches_this_machine_however_it_is_spelt(serve, get, host):
    inside = await serve(INSIDE)
    with pytest.raises(Unavailable, match="private network"):
        await get(f"http://{host}:{inside.port}/")
    assert not inside.calls


async def test_a_name_cannot_change_its_address_after_the_check(serve, get, names):
    outside = await serve(OUTSIDE)
    inside, names["outside.test"] = await serve(INSIDE, outside.port), [OUTSIDE, INSIDE]
    outside.hangs_up = True
    assert await get(f"http://outside.test:{outside.port}/") == b"here"
    with pytest.raises(Unavailable):
        await get(f"http://outside.test:{outside.port}/")
    assert (outside.calls, inside.calls) == (1, 0)


@pytest.mark.parametrize("reach", [Scope.PUBLIC, web.ANYWHERE])
async def test_a_public_server_cannot_redirect_inwards_even_on_an_open_link(serve, get, reach):
    outside, inside = await serve(OUTSIDE), await serve(INSIDE)
    assert await get(f"{inside.url}/302/{inside.url}/302/{outside.url}/", web.ANYWHERE) == b"here"
    inside.requests.clear()
    with pytest.raises(Unavailable, match=r"after a redirect .* private network") as refusal:
        await get(f"{outside.url}/302/{inside.url}/?signature=secret", reach)
    assert not inside.requests and "secret" not in str(refusal.value)


def test_a_neighbour_is_private_though_its_address_looks_public():
    own = [ip_network("192.88.98.0/24")]
    assert scope_of("192.88.98.7", own) is scope_of("::ffff:192.88.98.7", own) is Scope.PRIVATE
    assert scope_of("192.88.97.7", own) is Scope.PUBLIC
    assert ip_network("127.0.0.0/8") in web._own_networks()


async def test_every_kind_of_redirect_is_followed_on_one_connection_up_to_a_limit(serve, get):
    outside = await serve(OUTSIDE)
    assert await get(f"{outside.url}/301//302//303//307//308//end") == b"here"
    with pytest.raises(Unavailable, match="more than 5 times"):
        await get(outside.url + "/302/" * 6 + "/end")
    assert outside.calls == 1


async def test_a_password_goes_to_its_own_server_only_until_a_redirect_leaves_it(serve, get):
    first, other = await serve(OUTSIDE), await serve(OUTSIDE)
    login = f"http://me:s%65cret@{OUTSIDE}:{first.port}"
    await get(f"{login}/302//302/{other.url}/302/{login}/", web.ANYWHERE)
    header = f"Authorization: Basic {b64encode(b'me:secret').decode()}"
    assert [header in request for request in first.requests] == [True, True, False]
    assert "Authorization" not in other.requests[0]


async def test_a_proxy_gets_the_checked_ip_of_a_strangers_url_and_the_name_of_the_users(
    serve, get, monkeypatch
):
    proxy = await serve(INSIDE)
    monkeypatch.setenv("ALL_PROXY", proxy.url)
    assert await get("http://outside.test:1/") == await get("http://far.test/", web.ANYWHERE)
    with pytest.raises(Unavailable, match="private network"):
        await get("http://inside.test:1/")
    assert [request.split()[:2] for request in proxy.requests] == [
        ["CONNECT", f"{OUTSIDE}:1"],
        ["GET", "/"],
        ["GET", "http://far.test/"],
    ]
