"""The governor against a router's queue, as a fluid."""

import heapq
import random
from statistics import fmean, quantiles

import pytest

from pulse_p2p.protocols.policy.governor import TARGET_S, Governor

MBPS = 1e6 / 8
STEP_S, PING_STEPS, BUFFER_S = 0.001, 30, 0.5


class Line:
    """A sender that would go at `offered`, and never overflows the buffer, as TCP would not."""

    def __init__(self, rate, rtt_s=0.1, noise=lambda: 0):
        self.rate, self.offered, self.rtt_s, self.noise = rate, 3 * rate, rtt_s, noise
        self.others_s = 0.0  # the queue that other traffic keeps
        self.governor, self.steps, self.queue_bytes, self.answers = Governor(), 0, 0.0, []
        self._ready_at = 0.0
        self.governor.guess_at_least(0)

    def run(self, seconds, *, sends=True):
        """Returns the share of the line that we used, and the 95th percentile of our queue."""
        governor, waits_s, sent_bytes = self.governor, [], 0
        for _ in range(round(seconds / STEP_S)):
            self.steps += 1
            now = self.steps * STEP_S
            self.queue_bytes = max(self.queue_bytes - self.rate * STEP_S, 0)
            while (
                sends
                and max(governor.ready_at, self._ready_at) <= now
                and self.queue_bytes < self.rate * BUFFER_S
            ):
                size_bytes = min(governor.part_bytes, 32_768)
                governor.sent(size_bytes, now)
                self._ready_at = max(self._ready_at, now - STEP_S) + size_bytes / self.offered
                self.queue_bytes += size_bytes
                sent_bytes += size_bytes
            waits_s.append(self.queue_bytes / self.rate)
            if sends and not self.steps % PING_STEPS:
                wait_s = waits_s[-1] + self.others_s + self.noise()
                heapq.heappush(
                    self.answers, (now + self.rtt_s + wait_s, governor.mark(now), wait_s)
                )
            while self.answers and self.answers[0][0] <= now:
                governor.measured(*heapq.heappop(self.answers)[1:], now)
        return sent_bytes / self.rate / seconds, quantiles(waits_s, n=20)[-1]


@pytest.mark.parametrize("rtt_s", [0.01, 0.1, 0.25])
@pytest.mark.parametrize("mbps", [2, 10, 100])
def test_the_line_is_full_and_its_queue_short(mbps, rtt_s):
    line = Line(mbps * MBPS, rtt_s)
    line.run(10)
    share, wait_s = line.run(20)
    assert share > 0.96 and wait_s < 0.05


def test_what_it_learnt_still_holds_for_the_next_version():
    line = Line(10 * MBPS)
    line.run(6)
    bursts = [(line.run(5, sends=False), line.run(2))[1] for _ in range(5)]
    assert fmean(share for share, _ in bursts) > 0.96
    assert max(wait_s for _, wait_s in bursts) < 0.05


def test_a_line_that_we_cannot_fill_is_never_limited_though_some_pings_are_late():
    rng = random.Random(0)
    line = Line(100 * MBPS, noise=lambda: 0.3 * (rng.random() < 0.03) + 0.015 * rng.random())
    line.offered = 50 * MBPS
    line.run(20)
    assert line.governor.is_starting
    assert line.run(5)[0] == pytest.approx(0.5, rel=0.01)


@pytest.mark.parametrize("mean_s", [0.01, 0.04])
def test_jitter_does_not_starve_it(mean_s):
    rng = random.Random(0)
    line = Line(20 * MBPS, noise=lambda: rng.expovariate(1 / mean_s))
    line.run(5)
    assert line.run(30)[0] > 0.8


@pytest.mark.parametrize("mbps", [5, 20, 100])
def test_the_first_upload_keeps_a_long_queue_only_for_a_moment(mbps):
    line = Line(mbps * MBPS, rtt_s=0.04)
    share, wait_s = line.run(8)
    assert share > 0.9 and wait_s < 0.05


def send_late(governor, late_s, seconds):
    """Yields the target after each part, if each sleep lasts `late_s(time)` too long."""
    now = 0.0
    while now < seconds:
        overslept_s = late_s(now) * (governor.ready_at > now)
        now = max(now, governor.ready_at) + overslept_s
        governor.sent(10_000, now, overslept_s)
        yield governor.target_s


def test_a_sender_that_always_wakes_late_still_gets_its_rate():
    (governor := Governor()).guess_at_least(1e6)
    list(send_late(governor, lambda _: 0.04, 10))
    assert governor.sent_bytes == pytest.approx(1e7, rel=0.02)


def test_one_stall_does_not_buy_a_long_queue():
    (governor := Governor()).guess_at_least(1e6)
    targets_s = list(send_late(governor, lambda now: 0.3 if 1 < now < 1.1 else 0.001, 3))
    assert max(targets_s) < 0.05 and targets_s[-1] == TARGET_S


def test_it_yields_to_other_traffic_but_keeps_a_share_and_then_comes_back():
    line = Line(10 * MBPS)
    line.run(6)
    line.others_s = 0.4
    line.run(4)
    assert 0.12 < line.run(30)[0] < 0.25
    line.others_s = 0
    line.run(4)
    share, wait_s = line.run(10)
    assert share > 0.95 and wait_s < 0.05


@pytest.mark.parametrize("factor", [0.1, 0.5, 5])
def test_it_follows_a_line_whose_rate_changes(factor):
    line = Line(20 * MBPS)
    line.offered *= 5
    line.run(6)
    line.rate *= factor
    line.run(25 if factor < 0.2 else 6)
    share, wait_s = line.run(10)
    assert share > 0.95 and wait_s < 0.05
