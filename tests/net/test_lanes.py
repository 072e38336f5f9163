"""Lanes between real hosts on loopback."""

import os
import socket
import struct
from dataclasses import replace

import pytest
import trio

from pulse_p2p.net import lanes, tcp_info
from pulse_p2p.net.link import LinkClosed
from pulse_p2p.net.pipe import Closed
from pulse_p2p.protocols.policy.flows import MAX_LANES, FlowState
from pulse_p2p.protocols.records.addresses import parse_address
from tests.net.hosts import assert_carries, bare_switch, host, hosts, linked, until


class End:
    """Serves the lanes of one link, and keeps the frames that they bring."""

    def __init__(self, nursery, owner, link):
        self.link, self.bundle, self.frames, self.has_failed = link, owner.bundle(link), [], False
        nursery.start_soon(self._serve)

    async def _serve(self):
        try:
            await self.bundle.serve(self._read, lambda _: None)
        except* LinkClosed:
            self.has_failed = True

    async def _read(self, lane):
        while frame := await lane.receive():
            self.frames.append(frame)

    async def send(self, frames):
        for frame in frames:
            self.bundle.post(await self.bundle.next_clear(), frame)


async def ends(nursery, dialler, listener):
    near, far = await linked(dialler, listener)
    made = End(nursery, dialler, near), End(nursery, listener, far)
    await until(lambda: all(end.bundle.has_room for end in made))
    return made


@pytest.mark.parametrize("is_punched", [False, True], ids=["dialled", "punched"])
async def test_lanes_carry_frames_both_ways_and_retire_without_losing_one(nursery, is_punched):
    async with hosts(2) as (a, b):
        near, far = await ends(nursery, a, b)
        for end in (near, far):
            connection = end.link.connection
            connection.remote = replace(connection.remote, is_punched=is_punched)
        await a.set_lanes(b.peer_id, 4)
        assert (len(near.bundle.lanes), len(far.bundle.lanes)) == (4, 4)
        frames = [os.urandom(100_000) for _ in range(40)]
        await near.send(frames)
        await far.send(frames)
        assert all(lane.is_used for lane in near.bundle.lanes)
        await a.set_lanes(b.peer_id, 0)
        await until(lambda: near.bundle.open_count == far.bundle.open_count == 0)
        assert sorted(near.frames) == sorted(far.frames) == sorted(frames)
        assert not (near.has_failed or far.has_failed)
        assert await near.bundle.next_clear() is None
        await assert_carries(near.link, far.link)


async def test_a_lane_that_breaks_is_a_failure_only_for_an_end_that_sent_on_it(nursery):
    async with hosts(2) as (a, b):
        near, far = await ends(nursery, a, b)
        await a.set_lanes(b.peer_id, 1)
        await near.send([b"a part"])
        far.bundle.lanes[0].connection.close()
        await until(lambda: near.has_failed and not far.bundle.open_count)
        assert not far.has_failed


async def test_neither_a_stranger_nor_a_peer_that_is_not_admitted_gets_a_lane(nursery):
    async with host() as a, host(admits=False) as b, bare_switch() as stranger:
        near, far = await ends(nursery, a, b)
        await a.set_lanes(b.peer_id, 2)
        connection = await stranger.connect(parse_address(b.addresses[0]), None)
        with pytest.raises(Closed):
            await (await connection.open(lanes.PROTOCOL)).read(1)
        assert near.bundle.lanes == far.bundle.lanes == []
        b.admit(a.peer_id)
        await a.set_lanes(b.peer_id, 2)
        assert len(far.bundle.lanes) == 2


async def test_lanes_are_bounded_for_a_link_and_for_a_host(nursery, monkeypatch):
    monkeypatch.setattr(lanes, "MAX_ACCEPTED_LANES", MAX_LANES + 2)
    async with hosts(3) as (a, b, seed):
        counts = []
        for caller in (a, b):
            _, far = await ends(nursery, caller, seed)
            await caller.set_lanes(seed.peer_id, MAX_LANES + 1)
            counts.append(len(far.bundle.lanes))
        assert counts == [MAX_LANES, 2]


async def test_lanes_leave_the_slots_of_inbound_connections_to_others(nursery):
    async with host(max_inbound=3) as seed, hosts(2) as (a, b):
        near, _ = await ends(nursery, a, seed)
        await a.set_lanes(seed.peer_id, 2)
        await until(lambda: sum(map(len, seed._switch._admission._subnets.values())) == 1)
        await assert_carries(*await linked(b, seed))
        assert len(near.bundle.lanes) == 2


async def test_the_kernel_tells_of_data_that_waits_in_a_socket():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sock,
    ):
        idle = tcp_info.flow_state(sock)
        sock.setblocking(False)
        with trio.fail_after(10), pytest.raises(BlockingIOError):
            for _ in range(1000):
                sock.send(bytes(1 << 20))
        assert (idle.unsent_bytes, idle.is_cut_by_loss) == (0, False)
        assert 0 <= idle.min_rtt_s <= idle.rtt_s < 1 and tcp_info.flow_state(sock).unsent_bytes > 0
    assert tcp_info.flow_state(sock) is None


def test_macos_tells_the_same_in_its_own_layout():
    options = flags = rto = peers_window = own_window = last_rtt = variance = fast_open = 7
    threshold, window, buffered, rtt_ms, resent = 14_000, 17_000, 20_000, 105, 2896
    fields = options, flags, rto, 1448, threshold, window, peers_window, buffered, own_window
    info = struct.pack(
        "=4B13I3Q", 4, 6, 6, 0, *fields, last_rtt, rtt_ms, variance, fast_open, 9, 9, resent
    )
    assert tcp_info.from_macos(info) == FlowState(0.105, 17_000, 3000, 2, 0.105)
