"""Against py-libp2p's own host, so that every layer is libp2p's protocol and not ours."""

import os
from functools import partial

import pytest
import trio
from libp2p.host.ping import PingService
from libp2p.peer.peerinfo import info_from_p2p_addr
from libp2p.pubsub.gossipsub import GossipSub
from libp2p.pubsub.pubsub import Pubsub
from libp2p.relay.circuit_v2.pb.circuit_pb2 import PERMISSION_DENIED, HopMessage
from libp2p.relay.circuit_v2.protocol import CircuitV2Protocol
from libp2p.security.noise.patterns import PatternXX
from libp2p.tools.anyio_service import background_trio_service
from libp2p.utils.varint import read_varint_prefixed_bytes
from multiaddr import Multiaddr

from pulse_p2p.errors import Unavailable
from pulse_p2p.net import link, mesh
from pulse_p2p.net.negotiation import encode_message
from pulse_p2p.net.relay import HOP
from tests.net.hosts import (
    accept_link,
    assert_carries,
    host,
    hosts,
    inbox,
    linked,
    observed_ip,
    stock_host,
    until,
)

SECRET = bytes(range(32))


async def echo(stream, size):
    while size:
        data = await stream.read(size)
        await stream.write(data)
        size -= len(data)


@pytest.mark.parametrize("secret", [None, SECRET], ids=["public", "private"])
@pytest.mark.parametrize("stock_dials", [False, True], ids=["we dial", "it dials"])
async def test_frames_cross_a_stock_host_past_both_windows(stock_dials, secret, monkeypatch):
    if secret:  # libp2p's host has no option for this
        with_prologue = partial(PatternXX, prologue=b"pulse-p2p private run 1" + secret)
        monkeypatch.setattr("libp2p.security.noise.transport.PatternXX", with_prologue)
    frames = [os.urandom(size) for size in [1, 70_000] + [1_000_000] * 6]
    size = sum(4 + len(frame) for frame in frames)

    async def accept_and_echo(stream):
        await accept_link(stream)
        await echo(stream, size)

    async with (
        host(secret=secret) as ours,
        stock_host(accept_and_echo, secret) as (stock, address),
        trio.open_nursery() as nursery,
    ):
        if stock_dials:
            info = info_from_p2p_addr(Multiaddr(ours.addresses[0]))
            await stock.connect(info)
            stream = await stock.new_stream(info.peer_id, [link.PROTOCOL])
            assert await stream.read(1) == b"\x01"
            nursery.start_soon(echo, stream, size)
        else:
            await ours.dial(address)
        theirs = await ours.links.receive()
        assert await observed_ip(ours, theirs.peer) == "127.0.0.1"
        nursery.start_soon(theirs.send, *frames)
        for frame in frames:
            assert await theirs.receive() == frame


async def test_getting_past_the_psk_cipher_is_not_enough_to_join_a_private_run():
    async with host(secret=SECRET) as ours, stock_host(accept_link, SECRET) as (_, address):
        with pytest.raises(Unavailable, match="handshake failed"):
            await ours.dial(address)


async def test_gossip_crosses_a_stock_router():
    async with hosts(2) as (a, b), stock_host(accept_link) as (stock, address):
        router = GossipSub([mesh.PROTOCOL], 6, 4, 12, heartbeat_interval=1)
        pubsub = Pubsub(stock, router)
        async with background_trio_service(pubsub), background_trio_service(router):
            await pubsub.wait_until_ready()
            subscription = await pubsub.subscribe("t")
            at_a, at_b = await inbox(a), await inbox(b)
            await a.dial(address)
            await b.dial(address)
            await until(lambda: len(router.mesh["t"]) == 2)
            await a.gossip("t", b"ours")
            assert (await subscription.get()).data == b"ours"
            await pubsub.publish("t", b"stock")
            await until(lambda: at_a == [b"stock"] and sorted(at_b) == [b"ours", b"stock"])


async def test_a_stock_client_can_ping_us_and_is_refused_a_reservation_at_once():
    async with host(relay=True) as ours, stock_host(accept_link) as (stock, _):
        info = info_from_p2p_addr(Multiaddr(ours.addresses[0]))
        await stock.connect(info)
        assert len([rtt async for rtt in PingService(stock).ping_iter(info.peer_id, 2)]) == 2
        stream = await stock.new_stream(info.peer_id, [HOP])
        await stream.write(encode_message(HopMessage(type=HopMessage.RESERVE)))
        reply = HopMessage.FromString(await read_varint_prefixed_bytes(stream))
        assert reply.status == PERMISSION_DENIED


async def test_a_stock_relay_carries_our_circuit():
    async with (
        hosts(2, listen=[], hole_punch=False) as (a, b),
        stock_host(accept_link) as (stock, address),
    ):
        service = CircuitV2Protocol(stock, allow_hop=True)
        async with background_trio_service(service):
            await service.event_started.wait()
            await b.reserve(address)
            out, back = await linked(a, b)
            assert out.relayed and back.ip == "0.0.0.0"
            await assert_carries(out, back)
