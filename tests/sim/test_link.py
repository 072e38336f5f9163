"""The link model against what is known of TCP."""

import random

import pytest

from pulse_p2p.sim.link import Clock, Flow, Path, Port, steady_bytes_per_s

FAST = 1e9


def path(rtt_s=0.0, loss=0.0, reno=False):
    return Path(rtt_s, jitter_s=0.01 * bool(loss), loss=loss, buffer_s=0.2, reno=reno)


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
    shared = Port(1e6, FAST) if narrow == "up" else Port(FAST, 1e6)
    pairs = [(shared, Port(FAST, FAST))[:: 1 if narrow == "up" else -1] for _ in range(4)]
    times_s = transfer_s(path(0.02), pairs, 1_000_000)
    assert max(times_s) == pytest.approx(4 * 1514 / 1448, rel=0.02)
    assert min(times_s) > 3.5


def test_slow_start_doubles_from_ten_packets():
    (time_s,) = transfer_s(path(0.1), [(Port(FAST, FAST), Port(FAST, FAST))], 100_000)
    assert time_s == pytest.approx(0.25, abs=0.01)  # 14, 29 and 58 kB


def test_loss_slows_reno_as_mathis_found_and_bbr_far_less():
    def rate(route):
        return 20e6 / transfer_s(route, [(Port(2.5e6, FAST), Port(FAST, FAST))], 20_000_000)[0]

    reno = path(0.1, 0.01, reno=True)
    assert rate(reno) == pytest.approx(steady_bytes_per_s(reno), rel=0.3)
    assert rate(path(0.1, 0.01)) > 2e6
