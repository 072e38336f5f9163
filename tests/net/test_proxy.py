"""Dialling through a proxy: tinyproxy and microsocks where installed, and a stand-in for the rules.

No name is looked up, and every connection is to loopback.
"""

import shutil
import socket
import subprocess
from contextlib import suppress

import pytest
import trio

from pulse_p2p.errors import Unavailable
from pulse_p2p.net import proxy, tcp
from pulse_p2p.net.meter import Meters
from pulse_p2p.net.pipe import Closed
from pulse_p2p.protocols.records.addresses import UNKNOWN_IP, parse_address
from tests.net.hosts import assert_carries, free_port, hosts, linked
from tests.processes import eventually


@pytest.fixture(autouse=True)
def no_dns(monkeypatch):
    """As in a cluster whose only way out is a proxy. `inner.test` is on its own network."""

    async def getaddrinfo(name, *_, **__):
        if not (ip := {"127.0.0.1": "127.0.0.1", "inner.test": "10.0.0.1"}.get(name)):
            raise socket.gaierror(socket.EAI_NONAME, "no DNS")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (ip, 0))]

    monkeypatch.setattr(trio.socket, "getaddrinfo", getaddrinfo)
    for name in ("https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture(params=["http", "socks5"])
def real_proxy(request, tmp_path):
    port, config = free_port(), tmp_path / "tinyproxy.conf"
    config.write_text(f"Port {port}\nListen 127.0.0.1\nBasicAuth me secret\nLogLevel Critical\n")
    command = {
        "http": ["tinyproxy", "-d", "-c", config],
        "socks5": ["microsocks", "-i", "127.0.0.1", "-p", str(port), "-u", "me", "-P", "secret"],
    }[request.param]
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            eventually(is_listening)
            yield f"{request.param}://me:{{}}@127.0.0.1:{port}"
        finally:
            process.kill()


def by_name(host):
    return host.addresses[0].replace("/ip4/127.0.0.1/", "/dns4/localhost/")


async def test_a_link_runs_through_a_real_proxy_that_resolves_the_name(real_proxy, monkeypatch):
    async with hosts(2) as (inside, outside):
        monkeypatch.setenv("ALL_PROXY", real_proxy.format("wrong"))
        with pytest.raises(Unavailable, match=r"proxy, .*password; directly, the name") as refusal:
            await inside.dial(by_name(outside))
        assert "wrong" not in str(refusal.value)
        monkeypatch.setenv("HTTPS_PROXY", real_proxy.format("s%65cret"))
        out, back = await linked(inside, outside, by_name(outside))
        await assert_carries(out, back)
        assert out.ip == UNKNOWN_IP  # so the peer can't send us into the proxy's own network


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"HTTP/1.1 403 Forbidden\r\n\r\n", "HTTP 403; have it allow port 4001"),
        (b"SSH-2.0\r\n\r\n", "does not speak http"),
        (b"HTTP/1.1 200 OK\r\nX: " + b"x" * 9000, "does not speak http"),
        (b"HTTP/1.0 200 OK\r\n\r\nearly", None),
    ],
    ids=["forbidden", "no proxy", "endless", "the peer speaks at once"],
)
async def test_a_proxys_reply_is_read_to_its_end_and_no_further(reply, cause, nursery, monkeypatch):
    async def answer(stream):
        with suppress(trio.BrokenResourceError):
            assert (await stream.receive_some()).startswith(b"CONNECT seed.test:4001 ")
            await stream.send_all(reply)
            await stream.receive_some()

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    nursery.start_soon(trio.serve_listeners, answer, listeners)
    monkeypatch.setenv("https_proxy", f"127.0.0.1:{listeners[0].socket.getsockname()[1]}")
    dial = proxy.dial(parse_address("/dns/seed.test/tcp/4001"), None, Meters())
    if cause:
        with pytest.raises(Closed, match=cause):
            await dial
    else:
        pipe = await dial
        assert await pipe.read(5) == b"early"
        pipe.close()


@pytest.mark.parametrize(
    ("host", "told_by", "no_proxy", "tried"),
    [
        ("ip4/11.0.0.1", "11.0.0.2", "", ["proxy 11.0.0.1", "direct"]),
        ("dns/seed.test", None, "other.test", ["proxy seed.test", "direct"]),
        ("dns/inner.test", "10.0.0.2", "", ["direct", "proxy 10.0.0.1"]),
        ("dns/inner.test", "11.0.0.2", "", []),
        ("dns/seed.test", "11.0.0.2", "", []),
        ("ip4/127.0.0.1", None, "", ["direct"]),
        ("dns/a.seed.test", None, "x, .seed.test", ["direct"]),
        ("ip4/11.0.0.1", None, "x, 11.0.0.0/8", ["direct"]),
        ("ip4/11.0.0.1", None, "*", ["direct"]),
    ],
)
async def test_which_ways_are_tried(host, told_by, no_proxy, tried, monkeypatch):
    seen = []

    async def fail(way):
        seen.append(way)
        raise Closed("no")

    monkeypatch.setattr(tcp, "connect", lambda *_: fail("direct"))
    monkeypatch.setattr(proxy, "_tunnel", lambda _, host, *__: fail(f"proxy {host}"))
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    with pytest.raises(Closed):
        await proxy.dial(parse_address(f"/{host}/tcp/1"), told_by, Meters())
    assert seen == tried


@pytest.mark.parametrize("url", ["ftp://me:secret@x:1", "http://me:secret@x:port", "http://"])
async def test_a_bad_proxy_url_is_named_without_its_password(url, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", url)
    with pytest.raises(Closed, match="its URL is not like") as refusal:
        await proxy.dial(parse_address("/dns/seed.test/tcp/1"), None, Meters())
    assert "secret" not in str(refusal.value)
