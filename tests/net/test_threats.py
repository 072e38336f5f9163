"""Bad input at each layer below gossip. After each, the host must still serve a newcomer."""

import gc
import os
import random
import socket
from contextlib import ExitStack

import pytest
import trio
from libp2p.utils.varint import encode_delim

from pulse_p2p.errors import Unavailable
from pulse_p2p.net import admission, connection, identify, link, mesh, punch, relay, switch, yamux
from pulse_p2p.net.link import LinkClosed
from pulse_p2p.net.negotiation import BoundedWire, propose
from pulse_p2p.net.pipe import Closed
from pulse_p2p.net.yamux import DATA, HEADER, PING, SYN, WINDOW_UPDATE
from pulse_p2p.protocols.records.addresses import parse_address
from tests.net.hosts import (
    assert_carries,
    assert_serves,
    bare_link,
    bare_switch,
    drain,
    host,
    hosts,
    linked,
    noise_pipe,
    observed_ip,
    raw_pipe,
    until,
)

MULTISTREAM = encode_delim(b"/multistream/1.0.0")
NOISE = MULTISTREAM + encode_delim(b"/noise")
SECRET = bytes(range(32))


def alive(kind):
    gc.collect()
    return [thing for thing in gc.get_objects() if type(thing) is kind]


@pytest.fixture
def no_deadlines(monkeypatch):
    """So that a test passes by the refusal that it names, and not by a timeout."""
    monkeypatch.setattr(switch, "STEP_TIMEOUT_S", 1000)
    monkeypatch.setattr(connection, "STEP_TIMEOUT_S", 1000)
    monkeypatch.setattr(connection, "UNLINKED_TIMEOUT_S", 1000)


@pytest.mark.parametrize("protocol", ["/plaintext/2.0.0", "/secio/1.0.0", "/tls/1.0.0"])
async def test_only_noise_is_accepted(protocol):
    async with host() as target, raw_pipe(target) as pipe:
        with pytest.raises(Closed, match="does not speak"):
            await propose(BoundedWire(pipe, 1024), protocol)


BAD_OPENINGS = {
    "another protocol": b"GET / HTTP/1.1\r\n" * 10,
    "a huge proposal": MULTISTREAM + b"\xff\xff\xff\xff\x0f",
    "endless proposals": MULTISTREAM + encode_delim(b"/no") * 3000,
    "a proposal that is not text": MULTISTREAM + encode_delim(b"\xff\xfe"),
    "a short noise message": NOISE + b"\x00\x01x",
    "a huge noise message": NOISE + b"\xff\xff",
    "a false noise signature": NOISE + b"\x00\x20" + bytes(range(32)) + b"\x00\xa0" + bytes(160),
}


@pytest.mark.parametrize("opening", BAD_OPENINGS)
async def test_a_bad_handshake_ends_only_its_connection(opening, no_deadlines):
    async with host() as target, raw_pipe(target) as pipe:
        pipe.push(BAD_OPENINGS[opening])
        await drain(pipe)
        await assert_serves(target)


async def test_a_stalled_handshake_is_dropped(monkeypatch):
    monkeypatch.setattr(switch, "STEP_TIMEOUT_S", 0.05)
    async with host() as target, raw_pipe(target) as pipe:
        assert await drain(pipe) == MULTISTREAM


async def test_a_connection_that_asks_for_no_link_is_dropped(monkeypatch):
    monkeypatch.setattr(connection, "UNLINKED_TIMEOUT_S", 0.05)
    async with host() as target, noise_pipe(target) as pipe:
        await drain(pipe)
        assert target.links.statistics().current_buffer_used == 0


async def test_a_tampered_noise_message_ends_its_connection(no_deadlines):
    async with host() as target, noise_pipe(target) as pipe:
        pipe._raw.push(b"\x00\x20" + bytes(32))
        await drain(pipe)
        await assert_serves(target)


OPEN = HEADER.pack(0, WINDOW_UPDATE, SYN, 1, 0)
BAD_FRAMES = {
    "an unknown version": HEADER.pack(9, DATA, 0, 1, 0),
    "an unknown type": HEADER.pack(0, 9, 0, 1, 0),
    "data past the window": OPEN + HEADER.pack(0, DATA, 0, 1, yamux.INITIAL_WINDOW_BYTES + 1),
    "a stream opened twice": OPEN + OPEN,
    "a stream id of ours": HEADER.pack(0, WINDOW_UPDATE, SYN, 2, 0),
}


@pytest.mark.parametrize("frames", BAD_FRAMES)
async def test_a_bad_yamux_frame_ends_only_its_connection(frames, no_deadlines):
    async with host() as target, noise_pipe(target) as pipe:
        pipe.push(BAD_FRAMES[frames])
        await drain(pipe)
        await assert_serves(target)


async def test_random_yamux_frames_do_not_stop_the_host():
    rng = random.Random(0)
    async with host() as target:
        for _ in range(20):
            async with noise_pipe(target) as pipe:
                for stream_id in range(1, 200, 2):
                    body = rng.choice([b"", MULTISTREAM, rng.randbytes(30)])
                    flags, kind = rng.randrange(16), rng.randrange(3)
                    stream_id = stream_id if flags & SYN else rng.randrange(stream_id)
                    pipe.push(HEADER.pack(0, kind, flags, stream_id, len(body)))
                    pipe.push(body if kind == DATA else b"")
                    await trio.lowlevel.checkpoint()
        await assert_serves(target)


async def test_a_flood_of_streams_is_refused_past_the_cap(no_deadlines):
    async with host() as target, bare_switch() as rogue:
        flooder = await rogue.connect(parse_address(target.addresses[0]), None)
        streams = [flooder.muxer.open_stream() for _ in range(1000)]
        assert await drain(streams[-1]) == b""
        assert sum(not stream._broken for stream in streams) == yamux.MAX_INBOUND_STREAMS
        await assert_serves(target)


async def test_streams_that_no_handler_reads_hold_little(no_deadlines):
    async with host() as target, bare_switch() as rogue:
        unlinked = await rogue.connect(parse_address(target.addresses[0]), None)
        unlinked.mark_admitted()  # on the rogue's own side
        for _ in range(16):
            stream = await unlinked.open(mesh.PROTOCOL)
            stream.push(bytes(200_000))
            await stream.flush()
        await identify.observed_by(unlinked)
        assert max(len(stream._received) for stream in alive(yamux.Stream)) <= yamux.EARLY_BYTES


async def test_a_peer_that_pings_and_never_reads_is_dropped(no_deadlines):
    async with host() as target, noise_pipe(target) as pipe:
        pipe._raw._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        slots = target._switch._admission._subnets
        for _ in range(200):
            if slots:
                pipe.push(HEADER.pack(0, PING, SYN, 0, 0) * 5000)
                await pipe.flush()
                await trio.sleep(0.001)
        await until(lambda: not slots)
        await assert_serves(target)


async def test_an_oversized_frame_ends_the_link():
    async with host() as target, bare_switch() as rogue:
        liar, stream = await bare_link(rogue, target)
        stream.push((link.MAX_FRAME_BYTES + 1).to_bytes(4))
        with pytest.raises(LinkClosed, match="sent a frame of"):
            await (await target.links.receive()).receive()
        await liar.closed.wait()
        await assert_serves(target)


async def test_a_connection_gets_one_link():
    async with host() as target, bare_switch() as rogue:
        greedy, _ = await bare_link(rogue, target)
        assert await drain(await greedy.open(link.PROTOCOL)) == b""
        assert target.links.statistics().current_buffer_used == 1


@pytest.mark.parametrize("protocol", [identify.PROTOCOL, relay.HOP, relay.STOP, punch.PROTOCOL])
async def test_junk_in_a_libp2p_protocol_ends_only_its_stream(protocol, no_deadlines):
    async with host(relay=True) as target, bare_switch() as rogue:
        sender, link_stream = await bare_link(rogue, target)
        for junk in (b"\x03\xff\xff\xff", b"\xff\xff\xff\x7f", b"\x02\x08\x01", b"\x02\x08\x02"):
            stream = await sender.open(protocol)
            stream.push(junk)
            await drain(stream)
        link_stream.push(b"\x00\x00\x00\x02ok")
        assert await (await target.links.receive()).receive() == b"ok"


async def test_a_false_identify_reply_is_one_line():
    async def lie(connection, stream):
        stream.push(b"\x04\x22\x02\xff\xff")

    async with host() as target, bare_switch() as rogue:
        rogue.handlers[identify.PROTOCOL] = lie
        await bare_link(rogue, target)
        with pytest.raises(Closed, match="does not say where"):
            await observed_ip(target, rogue.identity.peer_id)


async def test_a_flood_of_connections_leaves_room_for_other_subnets_and_our_dials(no_deadlines):
    async with host(max_inbound=8) as target, host() as dialled:
        at = ("127.0.0.1", parse_address(target.addresses[0]).port)
        with ExitStack() as flood:
            try:
                for _ in range(40):
                    flood.enter_context(socket.create_connection(at, None, ("127.0.9.1", 0)))
            except OSError:
                pytest.skip("this machine has a single loopback address")
            await assert_serves(target)
            assert len(target._switch._admission._subnets["127.0.9.0/24"]) == 7
            await assert_carries(*await linked(target, dialled))


async def test_reconnecting_in_a_loop_buys_no_more_handshakes(monkeypatch):
    monkeypatch.setattr(switch, "MIN_HOLD_S", 1000)
    async with host(max_inbound=3) as target, host([]) as looper:
        reached = [await looper.probe(target.addresses[0]) for _ in range(6)]
        assert reached == [True] * 3 + [False] * 3


async def test_a_public_subnet_gets_only_its_share_and_a_private_one_all():
    gate = admission.Admission(100)
    with ExitStack() as held:
        for n in range(admission.MAX_PER_PUBLIC_SUBNET):
            held.enter_context(gate.slot(f"11.0.0.{n}"))
        with pytest.raises(Closed, match="subnet"):
            held.enter_context(gate.slot("::ffff:11.0.0.200"))
        for _ in range(100 - admission.MAX_PER_PUBLIC_SUBNET):
            held.enter_context(gate.slot("10.0.0.1"))
        with pytest.raises(Closed, match="all slots"):
            held.enter_context(gate.slot("10.0.0.1"))
    assert not gate._subnets


@pytest.mark.parametrize("guess", [None, bytes(32)], ids=["no secret", "wrong secret"])
async def test_a_peer_without_the_secret_gets_nothing(guess):
    async with host(secret=SECRET) as private, host(secret=guess) as outsider:
        for dialler, listener in ((outsider, private), (private, outsider)):
            with pytest.raises(Unavailable):
                await dialler.dial(listener.addresses[0], timeout_s=0.3)
            assert listener.links.statistics().current_buffer_used == 0
        async with raw_pipe(private) as pipe:
            assert b"multistream" not in await pipe.read(8 + len(MULTISTREAM))
        await assert_serves(private, secret=SECRET)


async def test_peers_that_come_and_go_leave_nothing_behind():
    async with hosts(1, relay=True) as (hub,):
        before = len(alive(connection.Connection))
        for _ in range(20):
            async with host([], os.urandom(32)) as visitor:
                await visitor.reserve(hub.addresses[0])
                await hub.links.receive()
        del visitor
        await until(lambda: not hub._switch._admission._subnets)
        await until(lambda: len(alive(connection.Connection)) <= before + 1)
        assert not hub._switch._linked and not hub._gossip.peers
