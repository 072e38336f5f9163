"""Rate caps and the data budget, which act on sockets and so on every protocol."""

import pytest
import trio

from pulse_p2p.errors import Unavailable
from pulse_p2p.net.link import LinkClosed
from pulse_p2p.net.meter import Budget, Meters
from tests.net.hosts import assert_carries, drain, host, hosts, link_to, linked


async def test_connections_that_wait_for_their_turns_share_one_cap(autojump_clock):
    meters = Meters(max_up=1e6)

    async def connection():
        for _ in range(100):
            await trio.sleep_until(meters.sent(16_000))

    async with trio.open_nursery() as nursery:
        for _ in range(10):
            nursery.start_soon(connection)
    assert meters.up.total_bytes / trio.current_time() == pytest.approx(1e6, rel=0.02)


async def test_a_small_message_skips_the_queue_under_the_lowest_cap(autojump_clock):
    meters = Meters(max_up=12_500)
    turns = [meters.sent(meters.up.turn_bytes) for _ in range(24)]
    assert meters.sent(200) <= trio.current_time() < turns[-1]
    assert [meters.sent(200) for _ in range(200)][-1] > trio.current_time()  # but a flood does not


@pytest.mark.parametrize("cap", ["max_up", "max_down"])
async def test_a_cap_slows_a_link_and_loses_nothing(cap):
    meters, frame = Meters(**{cap: 1e6}), bytes(range(256)) * 2000
    async with host(meters=meters) as capped, hosts(1) as (other,):
        ends = await linked(capped, other)
        sender, receiver = ends if cap == "max_up" else ends[::-1]
        began = trio.current_time()
        await sender.send(frame)
        assert await receiver.receive() == frame
        assert trio.current_time() - began > 0.35
        assert meters.from_links.total_bytes == len(frame) * (cap == "max_down")


async def test_a_relay_stops_relaying_when_its_budget_is_spent():
    meters = Meters()
    meters.set_budget(4_000_000, 2_200_000)
    async with host(relay=True, meters=meters) as relay, hosts(2, hole_punch=False) as (a, b):
        await b.reserve(relay.addresses[0])
        circuit = b.addresses[-1]
        sender, receiver = await linked(a, b, circuit)
        with pytest.raises(LinkClosed):
            for _ in range(100):
                await sender.send(bytes(20_000))
        assert 200_000 < len(await drain(receiver)) < 400_000  # counted in, and out again
        assert meters.from_links.total_bytes == 0  # or a node would take its swarm for fast
        meters.set_budget(100_000_000, 96_000_000)
        await b.reserve(relay.addresses[0])
        with pytest.raises(Unavailable, match="the relay is full"):
            await a.dial(circuit)


async def test_data_in_flight_leaves_enough_of_the_reserve_for_one_report():
    meters = Meters()
    meters.set_budget(3_000_000, 1_900_000)
    meters.closers |= {lambda: meters.received(100_000) for _ in range(24)}  # full buffers
    meters.received(100_000)
    assert not meters.closers
    meters.sent(150_000)
    assert meters.budget is Budget.SPENT
    meters.sent(50_000)
    assert meters.budget is Budget.EXHAUSTED


async def test_an_exhausted_budget_ends_and_refuses_all_connections():
    meters = Meters()
    async with host(meters=meters) as node, hosts(1) as (other,):
        _, theirs = await linked(node, other)
        meters.set_budget(1000, 1000)
        assert meters.budget is Budget.EXHAUSTED
        await drain(theirs)
        with pytest.raises(Unavailable, match="data budget is spent"):
            await node.dial(other.addresses[0])
        with pytest.raises(Unavailable):
            await other.dial(node.addresses[0])
        meters.set_budget(10**9, 0)
        await node.dial(other.addresses[0])
        await assert_carries(await link_to(node, other.peer_id), await link_to(other, node.peer_id))
