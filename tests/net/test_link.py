import itertools
import random

import pytest
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from pulse_p2p.errors import Unavailable
from pulse_p2p.net.link import MAX_FRAME_BYTES, WINDOW_BYTES, LinkClosed
from pulse_p2p.net.unread import Unread
from tests.net.hosts import (
    assert_carries,
    bare_link,
    bare_switch,
    drain,
    host,
    hosts,
    inbox,
    linked,
    until,
)


@given(st.lists(st.tuples(st.sampled_from([1, 3, 700, 40_000]), st.floats(0, 1), st.floats(0, 1))))
@settings(derandomize=True, deadline=None, database=None, max_examples=40)
def test_unread_bytes_come_out_as_they_went_in_however_they_are_cut(steps):
    unread, expected, rng = Unread(), b"", random.Random(0)
    for size, taken_share, skipped_share in steps:
        unread.add(memoryview(data := rng.randbytes(size)))
        expected += data
        assert unread.peek(min(4, len(expected))) == expected[:4]
        skip = int(skipped_share * (size := int(taken_share * len(expected))))
        assert unread.take(size, skip) == expected[skip:size]
        expected = expected[size:]
        assert len(unread) == len(expected)


async def test_posted_frames_are_handled_until_the_handler_pauses_or_fails_or_the_link_ends():
    async with hosts(2) as (a, b):
        (near, far), frames = await linked(a, b), []

        def handle(frame):
            frames.append(frame.decode())
            return frame != b"pause"

        near.post(b"a", b"pause", b"\xff", b"b" * 100_000)
        await far.receive_each(handle)
        assert frames == ["a", "pause"]
        with pytest.raises(UnicodeDecodeError):
            await far.receive_each(handle)
        await near.send(b"last")
        await near.aclose()
        with pytest.raises(LinkClosed):
            await far.receive_each(handle)
        assert frames[2:] == ["b" * 100_000, "last"]


async def fill(link):
    """Sends until back-pressure holds, and returns how many bytes `send` accepted."""
    for count in itertools.count():
        with trio.move_on_after(0.3) as blocked:
            await link.send(bytes(65536))
        if blocked.cancelled_caught:
            return count * 65536
    raise AssertionError


@pytest.mark.parametrize("secret", [None, bytes(range(32))], ids=["public", "private"])
async def test_frames_of_every_size_arrive_whole_and_in_order_both_ways(secret):
    rng = random.Random(0)
    sizes = [0, 1, MAX_FRAME_BYTES, *range(65495, 65525), MAX_FRAME_BYTES, MAX_FRAME_BYTES]
    sizes += [rng.randrange(2 ** rng.randrange(19)) for _ in range(300)]
    frames = [rng.randbytes(size) for size in sizes]

    async def send(link):
        for start in range(0, len(frames), 3):
            await link.send(*frames[start : start + 3])

    async def receive(link):
        for frame in frames:
            assert await link.receive() == frame

    async with hosts(2, secret=secret) as (a, b), trio.open_nursery() as nursery:
        for link in await linked(a, b):
            nursery.start_soon(send, link)
            nursery.start_soon(receive, link)


async def test_cancelled_calls_tear_no_frame():
    async def cancelling(call, steps):
        async def cancel():
            for _ in range(steps):
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel)
            await call()

    async def send_all():
        for n in range(100):
            await cancelling(lambda n=n: out.send(bytes([n]) * 700_000, bytes([n])), n % 7)
        await out.send(b"end")

    async def receive_one():
        frame = await back.receive()
        assert frame in (b"end", frame[:1], frame[:1] * 700_000)
        received.append(frame[:3])

    received = []
    async with hosts(2) as (a, b), trio.open_nursery() as nursery:
        out, back = await linked(a, b)
        nursery.start_soon(send_all)
        while received[-1:] != [b"end"]:
            await cancelling(receive_one, 3)
    assert len(received) > 2
    assert [frame[:1] for frame in received[:-1:2]] == received[1::2]


async def test_an_idle_reader_holds_the_sender_back_but_not_gossip():
    async with hosts(2) as (a, b):
        heard = await inbox(b)
        out, back = await linked(a, b)
        assert await fill(out) <= WINDOW_BYTES
        await a.gossip("t", b"past the bulk")
        await until(lambda: heard)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(out.send, b"last")
            while await back.receive() != b"last":
                pass


async def test_closing_wakes_a_blocked_sender_and_receiver():
    async def expect_closed(call):
        with pytest.raises(LinkClosed):
            await call()

    async with hosts(2) as (a, b), trio.open_nursery() as nursery:
        out, back = await linked(a, b)
        nursery.start_soon(expect_closed, lambda: out.send(*[bytes(MAX_FRAME_BYTES)] * 3))
        nursery.start_soon(expect_closed, out.receive)
        await trio.testing.wait_all_tasks_blocked()
        await back.aclose()
        await expect_closed(back.receive)
        await expect_closed(lambda: back.send(b"late"))


async def test_frames_sent_before_closing_are_delivered():
    async with hosts(2) as (a, b):
        out, back = await linked(a, b)
        await out.send(b"good", b"bye")
        await out.aclose()
        assert await drain(back) == b"goodbye"


async def test_sending_an_oversized_frame_is_a_bug_in_the_caller():
    async with hosts(2) as (a, b):
        out, _ = await linked(a, b)
        with pytest.raises(ValueError, match="exceeds"):
            await out.send(bytes(MAX_FRAME_BYTES + 1))


async def test_the_wire_matches_the_vectors_of_the_specification():
    async with host(seed=bytes(32)) as ours, bare_switch() as bare:
        assert ours.peer_id == "12D3KooWDpJ7As7BWAwRMfu1VU2WCqNjvq387JEYKDBj4kx6nXTN"
        _, stream = await bare_link(bare, ours)
        await (await ours.links.receive()).send(b"hi", b"")
        assert await stream.read(10) == bytes.fromhex("00000002 6869 00000000")


async def test_channels_carry_another_protocol_and_end_without_the_link():
    async def echo_once(channel):
        await channel.send(channel.peer.encode(), await channel.receive())

    async with hosts(2) as (a, b):
        b.serve("/echo", echo_once, max_per_peer=1)
        with pytest.raises(Unavailable, match="no link"):
            await a.open_channel(b.peer_id, "/echo")
        a.on_admitted((met := []).append)
        links = await linked(b, a)
        assert met == a.linked_peers() == [b.peer_id]
        with pytest.raises(Unavailable, match="does not speak /other"):
            await a.open_channel(b.peer_id, "/other")
        for _ in range(2):
            channel = await a.open_channel(b.peer_id, "/echo")
            assert await drain(await a.open_channel(b.peer_id, "/echo")) == b""  # one too many
            await channel.send(bytes(MAX_FRAME_BYTES))
            assert await drain(channel) == a.peer_id.encode() + bytes(MAX_FRAME_BYTES)
        await assert_carries(*links)
