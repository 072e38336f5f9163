"""The link model against what is known of TCP."""

import math
import random

import pytest

from pulse_p2p.sim import congestion, patterns
from pulse_p2p.sim.link import Clock, Flow, Path
from pulse_p2p.sim.port import Port, Queue, VaryingQueue

FAST = 1e9


def path(rtt_s=0.0, loss=0.0, tcp="cubic"):
    return Path(rtt_s, jitter_s=0.01 * bool(loss), loss=loss, tcp=tcp)


def port(up=FAST, down=FAST, buffer_s=0.2, **rest):
    return Port(Queue(up, buffer_s), Queue(down, buffer_s), **rest)


def transfer_s(route, pairs, size_bytes):
    """How long each pair of ports takes to move `size_bytes`, all starting together."""
    clock, rng, arrivals = Clock(), random.Random(0), []
    for ports in pairs:
        got = []
        arrivals.append(got)

        def deliver(payloads, got=got):
            got.extend((piece, clock.now) for piece in payloads)

        flow = Flow(clock, rng, route, ports, deliver, lambda: None)
        for piece in range(100):
            flow.write(piece, size_bytes // 100)
        flow.flush()
    clock.run()
    assert all([piece for piece, _ in got] == list(range(100)) for got in arrivals)
    return [got[-1][1] for got in arrivals]


@pytest.mark.parametrize("narrow", ["up", "down"])
def test_flows_share_a_node_s_link(narrow):
    shared = port(**{narrow: 1e6})
    pairs = [(shared, port())[:: 1 if narrow == "up" else -1] for _ in range(4)]
    times_s = transfer_s(path(0.02, tcp="bbr"), pairs, 1_000_000)
    assert max(times_s) == pytest.approx(4 * 1514 / 1448, rel=0.02)
    assert min(times_s) > 3.5


@pytest.mark.parametrize("narrow", ["up", "down"])
def test_flows_that_overflow_a_queue_fill_the_line_and_no_more(narrow):
    shared = port(**{narrow: 1e6}, buffer_s=0.05)
    pairs = [(shared, port())[:: 1 if narrow == "up" else -1] for _ in range(4)]
    assert 1 <= max(transfer_s(path(0.02), pairs, 2_000_000)) / (8 * 1514 / 1448) < 1.1


def test_slow_start_doubles_from_ten_packets():
    (time_s,) = transfer_s(path(0.1), [(port(), port())], 100_000)
    assert time_s == pytest.approx(0.25, abs=0.01)  # 14, 29 and 58 kB


def test_loss_slows_reno_and_cubic_as_mathis_found_and_bbr_far_less():
    def rate(route):
        return 20e6 / transfer_s(route, [(port(2.5e6), port())], 20_000_000)[0]

    for route in (path(0.1, 0.01, "reno"), path(0.1, 0.01, "cubic")):
        assert rate(route) == pytest.approx(route.steady_bytes_per_s, rel=0.3)
    assert rate(path(0.1, 0.01, "bbr")) > 2e6


@pytest.mark.parametrize(
    ("rtt_s", "loss", "packets"),
    [(0.1, 1e-3, 38), (0.1, 1e-4, 187), (0.1, 1e-5, 1054), (0.01, 1e-4, 120), (0.01, 1e-5, 379)],
)
def test_cubic_keeps_the_mean_windows_in_the_tables_of_rfc_9438(rtt_s, loss, packets):
    """The tables assume a loss at even intervals, and no fast convergence, which costs a tenth."""
    window, sent, windows = congestion.Cubic(), 0.0, []
    for round_ in range(20_000):
        windows.append(window.packets)
        for _ in range(4):
            window.grow(windows[-1] / 4, (round_ + _ / 4) * rtt_s, rtt_s)
        if (sent := sent + windows[-1]) >= 1 / loss:
            sent -= 1 / loss
            window.lose()
    assert sum(windows[10_000:]) / 10_000 == pytest.approx(packets, rel=0.15)
    assert congestion.steady_packets("cubic", rtt_s, loss) == pytest.approx(packets, rel=0.03)


@pytest.mark.parametrize(("tcp", "restarts"), [("cubic", True), ("reno", True), ("bbr", False)])
def test_a_window_that_has_lain_idle_starts_again_from_ten_packets(tcp, restarts):
    clock = Clock()
    flow = Flow(clock, random.Random(0), path(0.1, tcp=tcp), (port(), port()), len, lambda: None)
    for at in (0, 10):
        clock.call_at(at, lambda _: (flow.write(None, 1_000_000), flow.flush()))
    clock.run(10.01)
    assert (flow.flying_bytes == 14_480) == restarts


def test_a_long_flow_fills_a_deep_buffer_and_reports_it():
    clock, home = Clock(), port(1e6, buffer_s=0.5)
    flow = Flow(clock, random.Random(0), path(0.02), (home, port()), len, lambda: None)
    flow.write(None, 10**9)
    flow.flush()
    clock.run(60)
    assert 0.3 < home.up.wait_s(60) < 0.55
    assert flow.rtt_s == pytest.approx(0.02 + home.up.wait_s(60), abs=0.05)
    assert 0 < flow.lost_packets < flow.sent_packets / 100


def test_the_same_loss_costs_less_in_short_bursts_than_in_single_packets():
    bursty = port(2.5e6, loss_bursts=patterns.spells(0.01, 0.02))
    (bursts_s,) = transfer_s(path(0.1), [(bursty, port())], 50_000_000)
    (singles_s,) = transfer_s(path(0.1, 0.01), [(port(2.5e6), port())], 50_000_000)
    assert 1.1 * 20 < bursts_s < singles_s / 2


def test_nothing_passes_while_a_line_drops_everything():
    always = patterns.spells(0.3, 20)
    starts_at, ends_at = next(
        span for span in zip(always.starts, always.ends, strict=True) if span[1] - span[0] > 10
    )
    cut = port(loss_bursts=always, offset_s=starts_at)
    for ports in ((cut, port()), (port(), cut)):
        (time_s,) = transfer_s(path(0.1), [ports], 1000)
        assert 1 < time_s / (ends_at - starts_at) < 2.1  # each timeout doubles the wait


def test_a_queue_follows_its_profile_through_a_standstill():
    queue = VaryingQueue(1000, math.inf, patterns.Profile([3, 0, 0, 1], 1), offset_s=0.5)
    assert queue.add(1500, 0) == pytest.approx(2.5, abs=2)  # the standstill's start or end
    assert queue.add(500, 0) == pytest.approx(3)
    assert queue.queued_bytes(1) == pytest.approx(500)
    assert queue.add(4000, 0) == pytest.approx(7)
