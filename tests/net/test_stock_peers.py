"""Where go-libp2p differs from our own hosts. Stand-ins play it; scripts.check.kubo runs it."""

from contextlib import ExitStack, asynccontextmanager

import pytest
import trio
from libp2p.identity.identify.pb.identify_pb2 import Identify
from libp2p.relay.circuit_v2.pb import circuit_pb2 as pb
from libp2p.relay.circuit_v2.pb.dcutr_pb2 import HolePunch
from multiaddr import Multiaddr

from pulse_p2p.errors import Unavailable
from pulse_p2p.net import connection, identify, link, punch, relay, tcp
from pulse_p2p.net.connection import Connection, Endpoint
from pulse_p2p.net.negotiation import read_message
from pulse_p2p.protocols.records.addresses import Address, parse_address
from tests.net.hosts import (
    assert_carries,
    bare_link,
    bare_switch,
    host,
    hosts,
    linked,
    until,
)


@asynccontextmanager
async def stock_relay(circuit_bytes=128 << 10):
    """Our relay, made to decline links, and to use a peer's newest connection as go-libp2p may."""
    async with host(relay=True, relay_limits=relay.RelayLimits(circuit_bytes=circuit_bytes)) as hub:
        switch = hub._switch
        del switch.handlers[link.PROTOCOL]

        def serve(newest):
            switch._linked[newest.peer] = newest
            newest.mark_linked(None)

        switch.on_connected.append(serve)
        yield hub


async def test_a_stock_relay_with_a_small_limit_only_introduces():
    async with stock_relay() as hub, hosts(3, listen=[]) as (called, *callers):
        with pytest.raises(Unavailable, match="only as a relay"):
            await called.dial(hub.addresses[0])
        assert called.stock_ip(hub.peer_id) == "127.0.0.1"
        await called.reserve(hub.addresses[0])
        for caller in callers:  # the first punch must not divert the second call
            out, back = await linked(caller, called)
            assert not out.relayed and caller.linked_peers() == [called.peer_id]
            await assert_carries(out, back)


async def test_a_failed_punch_at_a_stock_relay_names_the_limit(monkeypatch):
    monkeypatch.setattr("pulse_p2p.net.host.PUNCH_WAIT_S", 0.01)
    async with stock_relay() as hub, hosts(2, listen=[], hole_punch=False) as (a, b):
        await b.reserve(hub.addresses[0])
        with pytest.raises(Unavailable, match="carries too little"):
            await a.dial(b.addresses[0])


async def test_the_connection_to_a_generous_stock_relay_lasts_while_it_is_used(monkeypatch):
    async with stock_relay(1 << 30) as hub, hosts(2, listen=[], hole_punch=False) as (a, b):
        await b.reserve(hub.addresses[0])
        out, back = await linked(a, b)
        assert out.relayed
        await assert_carries(out, back)
        monkeypatch.setattr(connection, "UNLINKED_TIMEOUT_S", 0)
        await out.aclose()
        await until(lambda: not a.stock_ip(hub.peer_id))
        assert b._switch.stock(hub.peer_id)._scope.deadline == float("inf")


async def test_we_lead_a_punch_for_a_caller_that_has_no_link_yet():
    async with host(relay=True) as hub, host([]) as called, bare_switch() as caller:
        await called.reserve(hub.addresses[0])
        asked = trio.Event()

        async def on_punch(*_):
            asked.set()

        caller.handlers[punch.PROTOCOL] = on_punch
        to_hub, _ = await bare_link(caller, hub)
        target = pb.PeerId(id=called._switch.identity.id.to_bytes())
        circuit, _ = await to_hub.ask(relay.HOP, pb.HopMessage(type="CONNECT", peer=target))
        await caller.upgrade(circuit, Endpoint("127.0.0.1", 0, to_hub), called.peer_id)
        await asked.wait()
        assert called.linked_peers() == [hub.peer_id]


async def test_a_punch_finds_the_tcp_address_among_other_transports(monkeypatch):
    from_ports = []

    async def record(address, *_, from_port=0):
        from_ports.append((address.port, from_port))
        nursery.cancel_scope.cancel()
        await trio.sleep_forever()

    monkeypatch.setattr(tcp, "connect", record)
    offered = [*["/ip4/127.0.0.1/udp/1/quic-v1"] * punch.MAX_ADDRESSES, "/ip4/127.0.0.1/tcp/2"]
    theirs = HolePunch(ObsAddrs=[Multiaddr(text).to_bytes() for text in offered])
    relayed = Connection(None, "peer", Endpoint("127.0.0.1", 0), dialled=True)
    async with bare_switch() as switch, trio.open_nursery() as nursery:
        hole = punch._Hole(tcp.listen(Address.of_ip("127.0.0.1", 0), held := ExitStack()), None)
        port = hole.listener.getsockname()[1]
        await punch.Puncher(switch, list)._meet(relayed, hole, theirs, held)
    assert from_ports == [(2, port)]


async def test_identify_gives_the_key_of_the_connections_own_identity():
    async with host() as ours, bare_switch() as peer:
        arrived, disposable = [], ours._switch.identity.disposable()
        peer.on_connected.append(arrived.append)
        with ExitStack() as held:
            listener = tcp.listen(Address.of_ip("127.0.0.1", 0), held)
            peer.nursery.start_soon(peer.listen_forever, listener)
            pipe = await tcp.connect(tcp.reachable_at(listener)[0], None, peer.meters)
            remote = Endpoint(pipe.ip, pipe.port)
            await ours._switch.upgrade(pipe, remote, peer.identity.peer_id, disposable)
            await until(lambda: arrived)
            async with arrived[0].exchange(identify.PROTOCOL) as stream:
                key = (await read_message(stream, Identify)).public_key
            assert key == disposable.keys.public_key.serialize()
            peer.nursery.cancel_scope.cancel()


async def test_identify_names_our_addresses_but_no_inner_one_to_an_outsider():
    async with host() as ours, bare_switch() as peer:
        at = parse_address(ours.addresses[0])
        async with (await peer.connect(at, None)).exchange(identify.PROTOCOL) as stream:
            named = (await read_message(stream, Identify)).listen_addrs
        assert list(map(identify.unpack, named)) == [Address.of_ip(at.host, at.port)]
    outsider = Connection(None, "peer", Endpoint("11.0.0.1", 1), dialled=False)
    assert identify.usable_by(outsider, [at]) == []
