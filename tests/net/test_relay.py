import os
from contextlib import ExitStack

import pytest
import trio
from libp2p.relay.circuit_v2.pb import circuit_pb2 as pb
from libp2p.relay.circuit_v2.pb.dcutr_pb2 import HolePunch

from pulse_p2p.errors import Unavailable
from pulse_p2p.net import circuits, punch, relay, tcp
from pulse_p2p.net.connection import Connection, Endpoint
from pulse_p2p.net.identify import pack
from pulse_p2p.net.link import LinkClosed
from pulse_p2p.net.relay import Relay, RelayLimits
from pulse_p2p.protocols.records.addresses import Address, may_dial
from tests.identities import peer_id_from_seed
from tests.net.hosts import (
    assert_carries,
    assert_serves,
    bare_link,
    bare_switch,
    drain,
    host,
    hosts,
    inbox,
    linked,
    until,
)

HIDDEN = {"listen": [], "hole_punch": False}


async def relayed(caller, called, through):
    await called.reserve(through.addresses[0])
    return await linked(caller, called, called.addresses[-1])


@pytest.mark.parametrize("secret", [None, bytes(range(32))], ids=["public", "private"])
async def test_hosts_that_do_not_listen_meet_through_a_relay(secret):
    async with host(relay=True, secret=secret) as hub, hosts(2, secret=secret, **HIDDEN) as (a, b):
        heard = await inbox(b)
        out, back = await relayed(a, b, hub)
        assert b.addresses == [f"{hub.addresses[0]}/p2p-circuit/p2p/{b.peer_id}"]
        assert out.relayed and back.relayed
        bulk = os.urandom(1_500_000)
        await out.send(bulk)
        assert await back.receive() == bulk
        await a.gossip("t", b"relayed")
        await until(lambda: heard)
        await out.aclose()
        assert await drain(back) == b""


@pytest.mark.parametrize("listen", [[], ["/ip4/127.0.0.1/tcp/0"]], ids=["outbound", "listening"])
async def test_a_hole_punch_replaces_the_relayed_link(listen):
    async with host(relay=True) as hub, hosts(2, listen=listen) as (a, b):
        heard = await inbox(b)
        old, _ = await relayed(a, b, hub)
        new = await a.links.receive(), await b.links.receive()
        assert old.relayed and not any(link.relayed for link in new)
        assert await drain(old) == b""
        await a.gossip("t", b"direct")
        await until(lambda: heard)
        await assert_carries(*new)


async def test_a_reservation_is_renewed_and_ends_with_its_link(monkeypatch):
    monkeypatch.setattr(circuits, "MAX_RENEWAL_S", 0.05)
    limits, expiries, on_hop = RelayLimits(reservation_s=2), set(), Relay._on_hop

    async def noting_expiry(relay, *arguments):
        await on_hop(relay, *arguments)
        expiries.update(relay._reserved_until.values())

    monkeypatch.setattr(Relay, "_on_hop", noting_expiry)
    async with hosts(2, **HIDDEN) as (a, b):
        async with host(relay=True, relay_limits=limits) as hub:
            await b.reserve(hub.addresses[0])
            await until(lambda: expiries and trio.current_time() > min(expiries))
            await assert_carries(*await linked(a, b))
        await until(lambda: b.addresses == [])


async def test_refusals_name_their_cause():
    limits = RelayLimits(circuits=1)
    async with (
        host(relay=True, relay_limits=limits) as hub,
        host() as plain,
        hosts(3, **HIDDEN) as (a, b, c),
    ):
        with pytest.raises(Unavailable, match="does not speak"):
            await a.reserve(plain.addresses[0])
        await b.dial(hub.addresses[0])
        with pytest.raises(Unavailable, match="no reservation"):
            await a.dial(f"{hub.addresses[0]}/p2p-circuit/p2p/{b.peer_id}")
        await relayed(a, b, hub)
        with pytest.raises(Unavailable, match="relay is full"):
            await c.dial(b.addresses[0])


async def test_a_relay_serves_a_swarm_and_one_circuits_end_spares_the_rest():
    async with host(relay=True) as hub, hosts(24, **HIDDEN) as (trainer, *volunteers):
        for volunteer in volunteers:
            await volunteer.reserve(hub.addresses[0])
        first, *rest = [await relayed(volunteer, trainer, hub) for volunteer in volunteers]
        await first[0].aclose()
        await drain(first[1])
        for pair in rest:
            await assert_carries(*pair)


async def test_a_circuit_ends_at_its_byte_cap():
    limits = RelayLimits(circuit_bytes=100_000)
    async with host(relay=True, relay_limits=limits) as hub, hosts(2, **HIDDEN) as (a, b):
        out, back = await relayed(a, b, hub)
        with pytest.raises(LinkClosed):
            while True:
                await out.send(bytes(1000))
        assert 50_000 < len(await drain(back)) < 100_000


async def test_bulk_is_throttled_but_introductions_are_not():
    limits = RelayLimits(bytes_per_s=100)
    async with host(relay=True, relay_limits=limits) as hub, hosts(3, **HIDDEN) as (a, b, c):
        out, back = await relayed(a, b, hub)
        await out.send(bytes(100_000))
        await assert_carries(*await relayed(c, b, hub))
        with trio.move_on_after(0.2) as waited:
            await back.receive()
        assert waited.cancelled_caught


async def test_nobody_can_reserve_in_anothers_name():
    async with host(relay=True) as hub, hosts(2, **HIDDEN) as (a, b), bare_switch() as rogue:
        await b.dial(hub.addresses[0])
        connection, _ = await bare_link(rogue, hub)
        victim = pb.PeerId(id=b._switch.identity.id.to_bytes())
        await connection.ask(relay.HOP, pb.HopMessage(type=pb.HopMessage.RESERVE, peer=victim))
        with pytest.raises(Unavailable, match="no reservation"):
            await a.dial(f"{hub.addresses[0]}/p2p-circuit/p2p/{b.peer_id}")


async def test_only_a_relay_that_we_chose_can_call_us():
    async with host() as target, bare_switch() as rogue:
        connection, _ = await bare_link(rogue, target)
        _, reply = await connection.ask(relay.STOP, pb.StopMessage(type=pb.StopMessage.CONNECT))
        assert reply.status == pb.PERMISSION_DENIED
        await assert_serves(target)


@pytest.mark.parametrize(
    ("relay_ip", "claimed"), [("11.0.0.1", "127.0.0.1"), ("10.0.0.1", "11.0.0.2"), ("::1", None)]
)
async def test_a_relay_lends_a_stranger_no_trust(relay_ip, claimed):
    hub = Connection(None, "relay", Endpoint(relay_ip, 1), dialled=True)
    far_end = pb.PeerId(addrs=[pack(Address.of_ip(claimed, 1))] if claimed else [])
    ip = circuits._endpoint(hub, far_end).ip
    assert not may_dial("10.0.0.2", ip) and not may_dial("127.0.0.1", ip)


async def test_a_hole_punch_cannot_send_us_inwards(monkeypatch):
    monkeypatch.setattr(punch, "ROUND_S", 0.1)
    dialled = []

    async def record(ip, *_, **__):
        dialled.append(ip)
        raise ConnectionRefusedError

    monkeypatch.setattr(tcp, "_connect_ip", record)
    offered = ["127.0.0.1", "10.0.0.1", "::ffff:10.0.0.1", "fe80::1", "11.0.0.3"]
    theirs = HolePunch(ObsAddrs=[pack(Address.of_ip(ip, 1)) for ip in offered])
    stranger = Connection(None, peer_id_from_seed(bytes(32)), Endpoint("11.0.0.2", 0), dialled=True)
    async with bare_switch() as switch:
        held = ExitStack()
        hole = punch._Hole(tcp.listen(Address.of_ip("127.0.0.1", 0), held), None)
        await punch.Puncher(switch, list)._meet(stranger, hole, theirs, held)
    assert dialled == ["11.0.0.3"]
