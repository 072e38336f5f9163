"""When a link gets lanes, and which waits the governor takes for a queue."""

import math
import random

import pytest

from pulse_p2p.protocols.core import events, lanes, uplink
from pulse_p2p.protocols.messages.link import Ping, Pong, WantLanes
from pulse_p2p.protocols.policy.flows import MAX_LANES, FlowState
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.trust.ledger import Ledger
from tests.protocols.core.harness import Harness, id_of

RTT_S = 0.1
CLEAR = FlowState(RTT_S, math.inf, 0, 0, RTT_S)
QUEUED = CLEAR._replace(rtt_s=0.3)
LOSSY = FlowState(RTT_S, 17_000, 9000, 1, RTT_S)


@pytest.fixture
def node():
    return Harness(Inventory(Ledger(bytes(32))))


def link(node, number, *, dialled=True, rtt_s=RTT_S, ip=None, relayed=False):
    node.tell(events.LinkUp(id_of(number), ip or f"11.0.{number}.1", dialled, relayed, rtt_s))
    node.greet(number)


def send(node, number, flow):
    node.tell(events.PartSent(id_of(number), 16_000, False, flow))


def send_twice(node, number, flow, then=None):
    send(node, number, flow)
    node.wait(0.5)
    send(node, number, then or flow)


def open_lanes(node, *, works=True):
    errands = node.take(events.SetLanes)
    for errand in errands:
        if works:
            node.tell(events.LanesChanged(errand.peer, errand.count))
        node.tell(events.Done(errand))
    return [errand.count for errand in errands]


def upload(node, flow, out_s=lambda _: 0.0, back_s=0.0, seconds=3):
    """Sends to peer 1, whose pings wait `out_s(time)` on the way out and `back_s` coming back.

    Returns whether the governor has seen a queue.
    """
    answers, start, arrived_at = [], node.time, 0.0
    while node.time < start + seconds:
        send(node, 1, flow)
        for _, ping in node.sent(Ping):
            arrived_at = max(arrived_at, node.time + RTT_S / 2 + out_s(node.time - start))
            late_s = back_s * (node.time > start + 0.5)
            answers.append(
                (arrived_at + RTT_S / 2 + late_s, Pong(ping.number, round(1e6 * (arrived_at + 77))))
            )
        while answers and answers[0][0] <= node.time:
            node.hear(1, answers.pop(0)[1])
        node.wait(0.005)
    return not node.core.uplink.governor.is_starting


def queue(time_s):
    return 0.2 * (time_s > 0.5)


def test_a_queue_on_the_way_out_limits_the_rate(node):
    link(node, 1)
    assert upload(node, QUEUED, queue)


def test_with_no_yield_there_is_no_limit():
    node = Harness(Inventory(Ledger(bytes(32))), yields=False)
    link(node, 1)
    assert not upload(node, QUEUED, queue)
    assert node.core.uplink.governor.bytes_per_s == math.inf


def test_a_route_that_has_become_longer_is_not_taken_for_a_queue_for_ever(node):
    link(node, 1)
    upload(node, QUEUED, queue)
    verdicts = []
    for _ in range(3):
        node.wait(uplink.RENEW_S)
        upload(node, QUEUED, lambda _: 0.2)
        verdicts.append(node.core.uplink.governor.has_queue)
    assert verdicts == [True, False, False]


def test_peers_that_are_slow_to_read_pings_are_no_queue(node):
    link(node, 1)
    rng = random.Random(0)
    assert not upload(node, CLEAR, lambda _: rng.expovariate(20), seconds=30)


def test_distance_and_a_queue_in_the_peers_home_do_not(node):
    link(node, 1)
    assert not upload(node, QUEUED, back_s=0.4)


def test_a_lost_packet_that_holds_up_several_pings_is_no_queue(node):
    link(node, 1)
    assert not upload(node, QUEUED, lambda time_s: 0.3 * (1 < time_s < 1.04))


@pytest.mark.parametrize(("tcp_rtt_s", "is_limited"), [(RTT_S, False), (0.3, True), (None, True)])
def test_a_wait_in_the_socket_counts_only_if_tcp_sees_it_too_or_cannot_tell(
    node, tcp_rtt_s, is_limited
):
    link(node, 1)
    flow = tcp_rtt_s and LOSSY._replace(rtt_s=tcp_rtt_s)
    assert upload(node, flow, queue) == is_limited


def test_a_stalled_peer_does_not_wake_to_a_flood_of_pings(node):
    link(node, 1)
    for _ in range(1000):
        send(node, 1, QUEUED)
        node.wait(0.05)
    assert len(node.sent(Ping)) < 50


def test_a_line_that_we_are_far_from_filling_costs_no_pings(node):
    link(node, 1)
    for _ in range(100):
        send(node, 1, CLEAR)
        node.wait(0.1)
    assert len(node.sent(Ping)) <= 1


def test_the_first_rate_is_that_of_tcps_first_flight_on_every_link(node):
    for number in range(1, 17):
        link(node, number)
    assert node.core.uplink.governor.bytes_per_s == pytest.approx(16 * 12 * 1024 / RTT_S)


def test_an_idle_node_sends_no_pings_and_answers_each(node):
    link(node, 1)
    upload(node, QUEUED, seconds=1)
    node.wait(1)
    node.sent(Ping)
    node.wait(60)
    node.hear(1, Ping(7))
    assert (node.sent(Ping), node.sent(Pong)) == ([], [(id_of(1), Pong(7, round(1e6 * node.time)))])


@pytest.mark.parametrize(
    ("ip", "rtt_s", "is_governed"),
    [
        ("127.0.0.1", 0.05, False),
        ("192.168.1.9", 0.002, False),
        ("100.64.0.9", 0.03, True),
        ("11.0.0.9", 0.001, True),
    ],
)
def test_only_what_crosses_the_router_is_governed(node, ip, rtt_s, is_governed):
    link(node, 1, ip=ip, rtt_s=rtt_s)
    assert node.core.uplink.governs(id_of(1)) == is_governed


def test_loss_brings_lanes_which_outlast_a_pause_and_then_lapse(node):
    link(node, 1)
    send_twice(node, 1, LOSSY)
    assert open_lanes(node) == [MAX_LANES]
    for _ in range(5):
        node.wait(60)
        send(node, 1, LOSSY._replace(unsent_bytes=0))
    assert open_lanes(node) == []
    node.wait(lanes.LEASE_S + 1)
    assert open_lanes(node) == [0]


@pytest.mark.parametrize(
    ("flow", "options"),
    [
        (LOSSY._replace(resent_packets=0), {}),
        (LOSSY._replace(rtt_s=0.3), {}),
        (LOSSY._replace(window_bytes=1e6), {}),
        (LOSSY._replace(unsent_bytes=0), {}),
        (None, {}),
        (LOSSY, {"rtt_s": 0.005}),
        (LOSSY._replace(rtt_s=0.02, min_rtt_s=0.001), {}),
        (LOSSY, {"relayed": True}),
    ],
    ids=[
        "slow start",
        "overflow",
        "rare loss",
        "nothing waits",
        "unknown",
        "near",
        "near, though slow to greet",
        "relayed",
    ],
)
def test_nothing_else_does(node, flow, options):
    link(node, 1, **options)
    send_twice(node, 1, flow)
    assert open_lanes(node) == []


def test_nor_does_a_packet_that_was_resent_needlessly(node):
    link(node, 1)
    send_twice(node, 1, LOSSY, then=LOSSY._replace(resent_packets=0))
    assert open_lanes(node) == []


def test_loss_from_a_full_queue_brings_none(node):
    link(node, 1)
    upload(node, QUEUED, queue)
    send_twice(node, 1, LOSSY)
    assert open_lanes(node) == []


def test_the_end_that_was_called_asks_and_never_dials(node):
    link(node, 1, dialled=False)
    for _ in range(3):
        send_twice(node, 1, LOSSY)
    node.hear(1, WantLanes(4))
    assert (node.sent(WantLanes), open_lanes(node)) == ([(id_of(1), WantLanes(MAX_LANES))], [])


def test_links_share_a_bounded_number_of_lanes_equally(node):
    for number in range(1, 17):
        link(node, number)
        node.hear(number, WantLanes(1000))
        while open_lanes(node):
            counts = [node.core.lanes.count(peer) for peer in node.core.peers.members]
            assert sum(counts) <= lanes.MAX_DIALLED_LANES and max(counts) <= MAX_LANES
    assert set(counts) == {lanes.MAX_DIALLED_LANES // 16}


def test_lanes_that_cannot_be_opened_are_tried_ever_more_seldom(node):
    link(node, 1)
    tries = 0
    for _ in range(300):
        node.hear(1, WantLanes(8))
        tries += len(open_lanes(node, works=False))
        node.wait(2)
    assert 5 < tries < 12
