"""Why net/ has parts of its own: each test asks py-libp2p for something that we need.

All are expected to fail. When one passes, upstream has fixed that defect, and the file that the
test names may be able to use the stock part.
"""

import os
import socket
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
import trio
from google.protobuf.message import DecodeError
from libp2p import new_host
from libp2p.identity.identify.pb.identify_pb2 import Identify
from libp2p.identity.identify_push.identify_push import update_peerstore_from_identify
from libp2p.network.config import ConnectionConfig
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import PeerInfo, info_from_p2p_addr
from libp2p.peer.peerstore import PeerStore
from libp2p.protocol_muxer.multiselect_communicator import MultiselectCommunicator
from libp2p.pubsub.gossipsub import GossipSub
from libp2p.pubsub.pb.rpc_pb2 import ControlPrune
from libp2p.pubsub.pubsub import Pubsub
from libp2p.relay.circuit_v2.dcutr import DCUtRProtocol
from libp2p.relay.circuit_v2.pb import circuit_pb2 as pb
from libp2p.relay.circuit_v2.protocol import CircuitV2Protocol
from libp2p.tools.anyio_service import background_trio_service
from libp2p.utils.varint import encode_uvarint, encode_varint_prefixed
from multiaddr import Multiaddr
from multiaddr.exceptions import StringParseError

from pulse_p2p.net import link, mesh, relay, tcp
from pulse_p2p.net.connection import Endpoint
from pulse_p2p.net.pipe import Closed
from pulse_p2p.protocols.records.addresses import parse_address
from tests.identities import peer_id_from_seed
from tests.net.hosts import accept_link, bare_switch, host, stock_host, until

STRANGER = ID.from_base58(peer_id_from_seed(os.urandom(32)))
FAILED_ASSERT = pytest.RaisesGroup(AssertionError)  # pytest-trio wraps a test in a nursery


def replaced_by(file, raises=FAILED_ASSERT):
    """Only `raises` counts as the defect, so a test that is itself broken does not pass unseen."""
    return pytest.mark.xfail(strict=True, raises=raises, reason=f"we have {file} instead")


async def connect(switch, address):
    connection = await switch.connect(parse_address(address), None)
    connection.mark_admitted()
    return connection


@replaced_by("net/tcp.py")
async def test_a_second_host_cannot_listen_on_a_taken_port():
    async with (
        stock_host(accept_link) as (_, first),
        stock_host(accept_link, listen=first.partition("/p2p/")[0]) as (_, second),
    ):
        pass
    assert not second


@replaced_by("net/switch.py")
async def test_a_dial_tries_the_second_address_if_the_first_is_dead():
    async with stock_host(accept_link) as (stock, _), host() as target:
        with socket.socket() as dead, suppress(Exception):
            dead.bind(("127.0.0.1", 0))
            info = info_from_p2p_addr(Multiaddr(target.addresses[0]))
            addresses = [Multiaddr(f"/ip4/127.0.0.1/tcp/{dead.getsockname()[1]}"), *info.addrs]
            await stock.connect(PeerInfo(info.peer_id, addresses))
        connected = stock.get_connected_peers()
    assert connected


@replaced_by("net/admission.py")
async def test_a_host_filled_by_one_subnet_makes_room_for_another():
    config = ConnectionConfig(
        max_connections=3, high_watermark=3, low_watermark=1, min_connections=1
    )
    admitted = []
    async with stock_host(accept_link, connection_config=config) as (_, address):
        at = parse_address(address)
        async with bare_switch() as a, bare_switch() as b, bare_switch() as c, bare_switch() as d:
            for switch, ip in zip((a, b, c, d), ["127.0.0.1"] * 3 + ["127.0.1.1"], strict=True):
                sock = socket.create_connection((at.host, at.port), source_address=(ip, 0))
                pipe = tcp.TcpPipe(sock, at.host, at.port, switch.meters)
                with suppress(Closed):
                    connection = await switch.upgrade(pipe, Endpoint(at.host, at.port), at.peer)
                    await connection.open(link.PROTOCOL)
                    admitted.append(ip)
    if not admitted:
        pytest.fail("the host admitted nobody")
    assert "127.0.1.1" in admitted


@replaced_by("net/connection.py")
async def test_an_error_in_a_handler_does_not_stop_the_host():
    async def fail(_):
        raise ZeroDivisionError

    stopped = False
    try:
        async with stock_host(fail) as (_, address), bare_switch() as peer:
            with suppress(Closed):
                await (await (await connect(peer, address)).open(link.PROTOCOL)).read(1)
            await trio.sleep(1)  # cut short by the error
    except* ZeroDivisionError:
        stopped = True
    assert not stopped


@replaced_by("net/yamux.py")
async def test_a_writer_waits_for_a_reader_that_pauses_for_six_seconds(mock_clock):
    mock_clock.rate, streams, errors = 1, [], []

    async def write(stream):
        streams.append(stream)
        try:
            await stream.write(bytes(300_000))
        except Exception as error:
            errors.append(error)

    async with stock_host(write) as (_, address), bare_switch() as peer:
        reader = await (await connect(peer, address)).open(link.PROTOCOL)
        await until(lambda: streams and streams[0].muxed_stream._zero_window_waits)
        mock_clock.jump(6)
        with trio.move_on_after(1), suppress(Closed):
            for _ in range(30):
                await reader.read(10_000)
    assert not errors


@replaced_by("net/negotiation.py")
async def test_negotiation_refuses_a_proposal_of_a_gigabyte():
    length, asked = bytearray(encode_uvarint(1 << 30)), []

    async def read(size):
        asked.append(size)
        return bytes([length.pop(0)]) if length else b""

    with suppress(Exception):
        await MultiselectCommunicator(SimpleNamespace(read=read)).read()
    assert max(asked) < 1 << 20


@replaced_by("net/gossip.py")
async def test_a_malformed_gossip_frame_does_not_stop_the_host():
    stopped = False
    try:
        async with (
            stock_host(accept_link) as (stock, address),
            bare_switch() as peer,
            background_trio_service(Pubsub(stock, GossipSub([mesh.PROTOCOL], 6, 4, 12))),
        ):
            stream = await (await connect(peer, address)).open(mesh.PROTOCOL)
            stream.push(encode_varint_prefixed(b"\xff" * 8))
            await trio.sleep(1)  # cut short by the error
    except* DecodeError:
        stopped = True
    assert not stopped


@replaced_by("net/mesh.py")
async def test_the_router_does_not_remember_a_departed_peer_for_years():
    router = GossipSub([mesh.PROTOCOL], 6, 4, 12)
    router.add_peer(STRANGER, mesh.PROTOCOL)
    router.mesh["t"] = {STRANGER}
    await router.handle_prune(ControlPrune(topicID="t", backoff=10**9), STRANGER)
    router.remove_peer(STRANGER)
    assert STRANGER not in router.back_off.get("t", {})


@asynccontextmanager
async def stock_relay():
    async with (
        stock_host(accept_link) as (stock, address),
        background_trio_service(service := CircuitV2Protocol(stock, allow_hop=True)),
    ):
        await service.event_started.wait()
        yield service, address


@replaced_by("net/relay.py")
async def test_a_relay_refuses_a_reservation_in_another_peers_name():
    async with stock_relay() as (service, address), bare_switch() as peer, host() as victim:
        await victim.dial(address)
        victim_id = ID.from_base58(victim.peer_id)
        forged = pb.HopMessage(type=pb.HopMessage.RESERVE, peer={"id": victim_id.to_bytes()})
        await (await connect(peer, address)).ask(relay.HOP, forged)
        reserved = service.resource_manager.has_reservation(victim_id)
    assert not reserved


@replaced_by("net/circuits.py")
async def test_a_call_from_a_relay_that_we_did_not_choose_is_refused():
    async with stock_relay() as (_, address), bare_switch() as peer:
        call = pb.StopMessage(type=pb.StopMessage.CONNECT, peer={"id": STRANGER.to_bytes()})
        _, answer = await (await connect(peer, address)).ask(relay.STOP, call)
    assert answer.status != pb.OK


@replaced_by("net/punch.py")
async def test_a_host_that_does_not_listen_has_an_address_to_punch_from():
    stock, seen_at = new_host(), Multiaddr("/ip4/11.0.0.1/tcp/4001")  # nothing is dialled
    stock._observed_addr_manager.addrs = lambda min_observers=4: (
        [seen_at] * (min_observers == 1)
    )  # one relay
    assert await DCUtRProtocol(stock)._get_observed_addrs()


@replaced_by("net/identify.py")
async def test_identify_does_not_store_a_private_address_to_dial_later():
    store, private = PeerStore(), Multiaddr("/ip4/192.168.1.1/tcp/80")  # nothing is dialled
    told = Identify(listen_addrs=[private.to_bytes()])
    await update_peerstore_from_identify(store, STRANGER, told)
    assert STRANGER not in store.peers_with_addrs()


@replaced_by("the parser in protocols/records/addresses.py", raises=StringParseError)
def test_multiaddr_accepts_a_containers_name():
    assert str(Multiaddr("/dns4/pulse_seed_1/tcp/4001")) == "/dns4/pulse_seed_1/tcp/4001"
