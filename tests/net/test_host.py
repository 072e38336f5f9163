import os
import socket
import subprocess
import sys

import pytest
import trio

from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.protocols.records.addresses import parse_address
from tests.identities import peer_id_from_seed
from tests.net.hosts import (
    assert_carries,
    drain,
    free_port,
    host,
    hosts,
    inbox,
    link_to,
    linked,
    observed_ip,
    until,
)


async def test_a_dial_gives_both_ends_a_link():
    seed = os.urandom(32)
    async with host([], seed) as dialler, host() as listener:
        out, back = await linked(dialler, listener)
        assert dialler.addresses == []
        assert back.peer == dialler.peer_id == peer_id_from_seed(seed)
        assert (out.dialled, back.dialled, out.relayed, back.ip) == (
            True,
            False,
            False,
            "127.0.0.1",
        )
        assert out.rtt_s > 0 and back.rtt_s > 0
        await assert_carries(out, back)


async def test_dialling_a_linked_peer_again_changes_nothing():
    async with hosts(2) as (a, b):
        links = await linked(a, b)
        await a.dial(f"/ip4/127.0.0.1/tcp/{free_port()}/p2p/{b.peer_id}")
        await b.dial(a.addresses[0])
        assert a.links.statistics().current_buffer_used == 0
        await assert_carries(*links)


async def test_crossing_dials_settle_on_one_link():
    async def dial(one, other, after_steps):
        for _ in range(after_steps):
            await trio.lowlevel.checkpoint()
        await one.dial(other.addresses[0])

    async with hosts(2) as (a, b):
        for lead in range(-60, 60, 3):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(dial, a, b, lead)
                nursery.start_soon(dial, a, b, lead)
                nursery.start_soon(dial, b, a, -lead)
            ours, theirs = await a.links.receive(), await b.links.receive()
            assert ours.dialled != theirs.dialled
            await assert_carries(ours, theirs)
            await ours.aclose()
            await drain(theirs)


@pytest.mark.parametrize("first_dialled_by_survivor", [False, True])
async def test_a_restarted_peer_replaces_its_old_link_and_gossip(first_dialled_by_survivor):
    seed = os.urandom(32)
    async with host() as survivor, host(seed=seed) as before, host(seed=seed) as after:
        heard, heard_after = await inbox(survivor), await inbox(after)
        if first_dialled_by_survivor:
            old, _ = await linked(survivor, before)
        else:
            _, old = await linked(before, survivor)
        await before.gossip("t", b"before")
        await until(lambda: heard)
        await assert_carries(*await linked(after, survivor))
        assert await drain(old) == b""
        await after.gossip("t", b"after")
        await survivor.gossip("t", b"welcome")
        await until(lambda: heard == [b"before", b"after"] and b"welcome" in heard_after)


async def test_a_failed_dial_names_its_cause_and_is_not_remembered():
    seed, listen = os.urandom(32), f"/ip4/127.0.0.1/tcp/{free_port()}"
    address = f"{listen}/p2p/{peer_id_from_seed(seed)}"
    async with host() as dialler:
        with pytest.raises(Unavailable, match="connection refused"):
            await dialler.dial(address)
        async with host([listen]):
            with pytest.raises(Unavailable, match="another peer answers"):
                await dialler.dial(address)
        with pytest.raises(Unavailable, match="own peer id"):
            await dialler.dial(dialler.addresses[0])
        async with host([listen], seed) as late:
            await assert_carries(*await linked(dialler, late))


async def test_a_dial_to_a_silent_port_ends_at_its_deadline():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with hosts(2) as (a, b):
            address = f"/ip4/127.0.0.1/tcp/{silent.getsockname()[1]}/p2p/{b.peer_id}"
            with pytest.raises(Unavailable, match="no answer"):
                await a.dial(address, timeout_s=0.1)


@pytest.mark.parametrize("name", ["/dns/localhost", "/dns4/localhost"])
async def test_names_are_dialled(name):
    async with hosts(2) as (a, b):
        address = b.addresses[0].replace("/ip4/127.0.0.1", name)
        await assert_carries(*await linked(a, b, address))


async def test_ipv6_is_dialled():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    async with hosts(2, listen=["/ip6/::1/tcp/0"]) as (a, b):
        out, back = await linked(a, b)
        assert back.ip == "::1"
        await assert_carries(out, back)


async def test_a_taken_port_is_refused_even_if_its_owner_would_share():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as sharing:
        async with host() as first:
            for port in (sharing.getsockname()[1], parse_address(first.addresses[0]).port):
                with pytest.raises(Unavailable, match="already in use"):
                    async with host([f"/ip4/127.0.0.1/tcp/{port}"]):
                        pass


@pytest.mark.parametrize("listen", ["127.0.0.1:4001", "/dns/localhost/tcp/0"])
async def test_a_bad_listen_address_is_bad_input(listen):
    with pytest.raises(BadInput):
        async with host([listen]):
            pass


async def test_leaving_passes_on_the_error_and_frees_port_and_links():
    listen = [f"/ip4/127.0.0.1/tcp/{free_port()}"]
    async with host([]) as visitor:
        with pytest.raises(KeyError):
            async with host(listen) as leaving:
                out, _ = await linked(visitor, leaving)
                raise KeyError
        assert await drain(out) == b""
        with trio.CancelScope() as scope:
            async with host(listen):
                scope.cancel()
                await trio.sleep_forever()
        async with host(listen) as again:
            assert again.addresses[0].startswith(listen[0])


async def test_addresses_list_the_announced_first_and_expand_wildcards():
    async with host(["/ip4/0.0.0.0/tcp/0"], announce=["/dns4/seed.example/tcp/4001"]) as seed:
        first, *listening = map(parse_address, seed.addresses)
        assert str(first) == f"/dns4/seed.example/tcp/4001/p2p/{seed.peer_id}"
        assert listening[-1].host == "127.0.0.1"
        assert all(at.host != "0.0.0.0" and at.port for at in listening)


async def test_a_probe_makes_a_fresh_connection_and_leaves_links_alone():
    async with hosts(3) as (a, b, c):
        links = await linked(a, b)
        assert await a.probe(b.addresses[0])
        assert await b.probe(a.addresses[0], told_by_ip=links[1].ip)
        assert not await a.probe(f"/ip4/127.0.0.1/tcp/{free_port()}/p2p/{b.peer_id}")
        assert not await a.probe(c.addresses[0].replace(c.peer_id, b.peer_id))
        assert not await a.probe(b.addresses[0], told_by_ip="11.0.0.1")
        assert b.links.statistics().current_buffer_used == 0
        assert await observed_ip(a, b.peer_id) == "127.0.0.1"
        await assert_carries(*links)


async def test_a_public_peer_cannot_send_us_to_loopback():
    async with hosts(2) as (a, b):
        for address in (
            b.addresses[0],
            b.addresses[0].replace("/ip4/127.0.0.1", "/dns/localhost"),
            f"{b.addresses[0]}/p2p-circuit/p2p/{peer_id_from_seed(bytes(32))}",
        ):
            with pytest.raises(Unavailable, match="may not send us"):
                await a.dial(address, told_by_ip="11.0.0.1")
        with pytest.raises(Unavailable, match="may not send us"):
            await a.reserve(b.addresses[0], told_by_ip="192.168.0.2")
        await a.dial(b.addresses[0], told_by_ip="127.0.0.1")
        await link_to(b, a.peer_id)


@pytest.mark.skipif(sys.platform != "linux", reason="these options are Linux's")
async def test_both_ends_of_a_connection_are_tuned(monkeypatch):
    monkeypatch.setenv("PULSE_P2P_CONGESTION", "reno")
    async with hosts(2) as (a, b):
        for end in await linked(a, b):
            option = end.connection.muxer._pipe._raw._socket.getsockopt
            assert option(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            assert option(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT) == 16 * 1024
            assert option(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).startswith(b"reno")
        monkeypatch.delenv("PULSE_P2P_CONGESTION")
        assert a.congestion == b.congestion == "reno"  # what they got, and not what they would


async def test_a_congestion_control_that_cannot_be_had_is_refused(monkeypatch):
    monkeypatch.setenv("PULSE_P2P_CONGESTION", "rneo")
    with pytest.raises(BadInput, match="PULSE_P2P_CONGESTION='rneo'"):
        async with host():
            pass


async def test_a_wildcard_cannot_be_announced():
    with pytest.raises(BadInput, match="cannot announce"):
        async with host(announce=["/ip4/0.0.0.0/tcp/4001"]):
            pass


async def test_an_error_raised_during_cancellation_is_not_lost():
    with pytest.raises(KeyError), trio.CancelScope() as scope:
        async with host():
            scope.cancel()
            raise KeyError


@pytest.mark.parametrize(
    "place",
    [
        "pulse_p2p.net.tcp.TcpPipe.pull",  # beneath libp2p's handshake
        "pulse_p2p.net.yamux.Muxer._on_ping",  # in a connection's reader
        "pulse_p2p.net.switch.Switch._crosses_ours",  # in a stream's handler
    ],
)
async def test_our_own_bug_is_logged_as_one_and_spares_the_host(place, monkeypatch, caplog):
    async with hosts(2) as pair:
        listener, dialler = sorted(pair, key=lambda each: each.peer_id)
        with monkeypatch.context() as patch:
            patch.setattr(place, None)
            with pytest.raises(Unavailable):
                await dialler.dial(listener.addresses[0], timeout_s=1)
        assert "a bug in pulse-p2p" in caplog.text and "TypeError" in caplog.text
        caplog.clear()
        await assert_carries(*await linked(dialler, listener))


def test_libp2p_logs_nothing_to_the_terminal():
    script = "import logging, pulse_p2p.net.host; logging.getLogger('libp2p.x').error('spilt')"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""


async def test_dial_any_prefers_a_direct_address_and_falls_back_on_a_relay():
    async with hosts(2, hole_punch=False) as (a, b), host(relay=True) as hub:
        await b.reserve(hub.addresses[0])
        direct, circuit = b.addresses
        dead = f"/ip4/127.0.0.1/tcp/{free_port()}/p2p/{b.peer_id}"
        assert await a.dial_any(dict.fromkeys([circuit, "junk", dead, direct])) == direct
        await (await link_to(a, b.peer_id)).aclose()
        with pytest.raises(Unavailable, match="may not send us"):
            await a.dial_any({direct: "11.0.0.1"})
        with pytest.raises(Unavailable, match="no address"):
            await a.dial_any({})
        assert await a.dial_any(dict.fromkeys([dead, circuit])) == circuit
