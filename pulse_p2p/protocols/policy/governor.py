"""Paces all of a node's uploads, so that the queue in its router stays short.

TCP sends until the router's buffer overflows, and in a home that can delay everyone's packets by
half a second. The governor is told how long messages wait on their way out, as in LEDBAT. Wi-Fi and
busy peers make those waits noisy, so the more a step can cost, the more evidence it needs:

- There is no limit until a long queue has lasted, so a line that we cannot fill is never slowed.
- Then the rate at which our bytes left that queue is taken as the line's capacity, and we pause
  until the queue should have drained.
- If it outlasts two pauses, it is somebody else's, and we yield down to a share of the line.
- From then on the rate grows, faster the longer it finds room, and a short queue trims it.

Loss never lowers the rate, and neither does distance, since only waiting counts.
"""

import math
from collections import deque
from typing import NamedTuple

from pulse_p2p.protocols.policy.chunking import KIB, MAX_PART_BYTES

TARGET_S = 0.02
SAMPLES = 3  # a lost packet or a busy peer delays one, so the least of these is the queue's wait
MIN_SPAN_S = 0.1  # a rate that is measured over less is mostly noise
DRAIN_SHARE = 0.97  # of the capacity: the rate after a pause
DEEPEST_TRIM, MAX_TRIM_PAUSE_S = 0.85, 0.04

# A queue has lasted if every wait was this long, for so many samples and so much time.
LONG_S, LASTING_SAMPLES, LASTING_S = 0.04, 5, 0.3
# A small patch ends before we could measure the line well, and its queue does little harm. So the
# first limit waits for a queue that is more than mild, or that lasts longer.
MILD_S, FIRST_LASTING_S = 0.15, 0.8
STALE_S = 1.5  # samples that are further apart belong to different uploads
MAX_PAUSE_S = 0.6  # well within the silence after which a peer takes us for stalled
# If we sent less than we might have, the queue may be another's, and tells little of the line.
DEEPEST_CUT, THIN_LINE_BYTES_PER_S = 0.7, 500 * KIB
OWN_CUTS = 2  # what the sockets already held may outlast the first pause
# We keep this share against other traffic, so that a run goes on beside a long backup.
YIELD_SHARE, YIELD_STEP = 0.2, 0.5
RETEST_S = 5.0  # while we yield, we pause this often, in case the line itself has become slower
MIN_BYTES_PER_S = 16 * KIB

# By what share the rate grows in a round, which is the time that we take to see the effect. It has
# come half way from slow to fast after so many rounds without a trim.
SLOW_GROWTH, FAST_GROWTH, RAMP_ROUNDS = 0.015, 0.4, 8
USED_SHARE = 0.85  # of the rate, lately; with less it does not grow

# We overlook so many of the usual drops between two waits, less what our own bursts cause.
NOISE_DROPS, OWN_NOISE_S, MAX_NOISE_S = 6, 0.045, 0.03
NOISE_GAIN, MAX_DROP_S = 0.05, 0.06  # one lost packet counts for little

# A sender may catch up by this much after a gap. On a busy machine, which wakes it late, the line
# would stand idle unless it could catch up by that too.
CREDIT_S, MAX_CREDIT_S, CREDIT_HALF_LIFE_S = 0.01, 0.1, 1.0
PART_S, MIN_PART_BYTES = 0.011, 2 * KIB  # a part enters the queue at once, so it must be brief


class Mark(NamedTuple):
    """A place in the stream of all our uploads."""

    at: float
    sent_bytes: float


class _Sample(NamedTuple):
    wait_s: float
    mark: Mark

    @property
    def left_at(self) -> float:
        """When all that we had sent before it was through the queue."""
        return self.mark.at + self.wait_s


class Noise:
    """A queue drains smoothly, so a wait that is shorter than the one before it shows noise."""

    def __init__(self) -> None:
        self.margin_s = 0.0  # how much of a wait may be noise
        self._last_s = self._drop_s = 0.0

    def note(self, wait_s: float) -> None:
        drop_s, self._last_s = min(max(self._last_s - wait_s, 0), MAX_DROP_S), wait_s
        self._drop_s += NOISE_GAIN * (drop_s - self._drop_s)
        self.margin_s = min(max(NOISE_DROPS * self._drop_s - OWN_NOISE_S, 0), MAX_NOISE_S)


class Governor:
    def __init__(self) -> None:
        self.bytes_per_s = math.inf
        self.ready_at = -math.inf  # no part may be sent before this
        self.part_bytes = MAX_PART_BYTES
        self.has_queue = False
        self._sent_bytes = 0.0
        self._late_s = 0.0  # the most by which a sender has lately missed its turn
        self._limited_at = -math.inf  # when a part last had to wait for us
        self._limited_s = 0.0  # how long parts have done so since the last sample
        self._calm_rounds = 0.0  # the same, in rounds, since the rate was last lowered
        self._recent: deque[_Sample] = deque(maxlen=SAMPLES)
        self._believed: deque[_Sample] = deque(maxlen=8)  # each was the least of `_recent`
        self._noise = Noise()
        self._long_since, self._long_count = 0.0, 0
        self._trimmed_at = self._cut_at = -math.inf  # earlier marks do not show their effect
        self._cut_count = 0  # since the queue was last short
        self._retest_at = 0.0
        self._floor_bytes_per_s = 0.0

    def mark(self, now: float) -> Mark:
        return Mark(now, self._sent_bytes)

    def is_limiting(self, now: float) -> bool:
        return now < self.ready_at + CREDIT_S and now < self._limited_at + MAX_PAUSE_S

    def sent(self, size_bytes: int, now: float, late_s: float = 0) -> None:
        self._sent_bytes += size_bytes
        if takes_s := size_bytes / self.bytes_per_s:
            if now < self.ready_at + CREDIT_S:
                self._limited_at = now
                self._limited_s += takes_s
            self._late_s = max(self._late_s * 0.5 ** (takes_s / CREDIT_HALF_LIFE_S), late_s)
            credit_s = min(CREDIT_S + 2 * self._late_s, MAX_CREDIT_S)
            self.ready_at = max(self.ready_at, now - credit_s) + takes_s

    def measured(self, mark: Mark, wait_s: float, now: float) -> None:
        """A message that was sent at `mark` waited this long."""
        if mark.at < self._cut_at:
            return
        least = self._note(_Sample(wait_s, mark))
        queue_s = max(least.wait_s - self._noise.margin_s, 0)
        self.has_queue = queue_s > TARGET_S
        if not self.has_queue:
            self._cut_count = 0
            self._grow(queue_s, mark, now)
        elif not (drained := self._drained_bytes_per_s(least)):
            return
        elif self._has_lasted(least, mark):
            self._cut(least, drained, now)
        elif (
            least.mark.at >= self._trimmed_at
            and self._cut_count <= OWN_CUTS
            and self.is_limiting(now)
        ):
            self._trim(least, drained, now)

    def _note(self, sample: _Sample) -> _Sample:
        """Returns the sample to believe."""
        if self._recent and sample.mark.at > self._recent[-1].mark.at + STALE_S:
            self._forget()
        self._noise.note(sample.wait_s)
        self._recent.append(sample)
        if not self._long_count:
            self._long_since = sample.mark.at
        self._long_count = (
            self._long_count + 1 if sample.wait_s > LONG_S + self._noise.margin_s else 0
        )
        if (least := min(self._recent)) not in self._believed:
            self._believed.append(least)
        return least

    def _has_lasted(self, least: _Sample, mark: Mark) -> bool:
        is_mild = self.bytes_per_s == math.inf and least.wait_s < MILD_S
        lasting_s = FIRST_LASTING_S if is_mild else LASTING_S
        return self._long_count >= LASTING_SAMPLES and mark.at >= self._long_since + lasting_s

    def _forget(self) -> None:
        self._recent.clear()
        self._believed.clear()
        self._long_count = 0

    def _drained_bytes_per_s(self, last: _Sample) -> float:
        """The line may have been idle for part of any span, so the highest rate is the truest."""
        rates = (
            (last.mark.sent_bytes - first.mark.sent_bytes) / (last.left_at - first.left_at)
            for first in self._believed
            if last.left_at - first.left_at >= MIN_SPAN_S and first.mark.at < last.mark.at
        )
        return max(rates, default=0.0)

    def _grow(self, wait_s: float, mark: Mark, now: float) -> None:
        """Only a rate that we have used has been tested, and bursts of it do not count."""
        round_s = now - mark.at + MIN_SPAN_S
        rounds, self._limited_s = min(self._limited_s / round_s, 1), 0.0
        since = self._believed[0].mark
        if self._sent_bytes - since.sent_bytes < USED_SHARE * self.bytes_per_s * (now - since.at):
            return
        self._calm_rounds += rounds
        ramp = (self._calm_rounds / RAMP_ROUNDS) ** 4
        growth = (SLOW_GROWTH + FAST_GROWTH * ramp / (1 + ramp)) * (1 - wait_s / TARGET_S)
        self._set_rate(self.bytes_per_s * (1 + growth * rounds))

    def _trim(self, least: _Sample, drained: float, now: float) -> None:
        capacity = min(drained, self.bytes_per_s)
        self._set_rate(max(DRAIN_SHARE * capacity, DEEPEST_TRIM * self.bytes_per_s))
        self._trimmed_at = self._pause(min(self._excess_s(least, now), MAX_TRIM_PAUSE_S), now)

    def _cut(self, least: _Sample, drained: float, now: float) -> None:
        pause_s = 0.0
        self._cut_count += 1
        if self._cut_count <= OWN_CUTS:
            self._take_capacity(drained, now)
            pause_s, self._retest_at = self._excess_s(least, now), now + RETEST_S
        else:
            if now >= self._retest_at:
                pause_s, self._retest_at = least.wait_s, now + RETEST_S
                if pause_s > MAX_PAUSE_S and drained < DEEPEST_CUT * self._floor_bytes_per_s:
                    self._floor_bytes_per_s = drained / 2  # no pause could drain this queue
            self._set_rate(max(YIELD_STEP * self.bytes_per_s, self._floor_bytes_per_s))
        self._cut_at = self._pause(min(pause_s, MAX_PAUSE_S), now)
        self._forget()

    def _take_capacity(self, drained: float, now: float) -> None:
        is_first = self.bytes_per_s == math.inf
        least = THIN_LINE_BYTES_PER_S if is_first else DEEPEST_CUT * self.bytes_per_s
        cautious = min(max(drained, least), self.bytes_per_s)
        self._floor_bytes_per_s = YIELD_SHARE * cautious
        self._set_rate(
            DRAIN_SHARE * (min(drained, cautious) if self.is_limiting(now) else cautious)
        )

    def _excess_s(self, sample: _Sample, now: float) -> float:
        """How much too long the queue is by now, with all that we have sent since the sample.

        A rate that is too low would overstate that, so it is at most the longest recent wait.
        """
        added_s = (self._sent_bytes - sample.mark.sent_bytes) / self.bytes_per_s
        queue_s = min(sample.left_at + added_s - now, max(self._recent).wait_s)
        return queue_s - TARGET_S / 2 - self._noise.margin_s

    def _pause(self, pause_s: float, now: float) -> float:
        ends_at, self._calm_rounds = now + max(pause_s, 0), 0.0
        self.ready_at = max(self.ready_at, ends_at)
        return ends_at

    def _set_rate(self, bytes_per_s: float) -> None:
        self.bytes_per_s = max(bytes_per_s, MIN_BYTES_PER_S)
        self.part_bytes = int(min(max(self.bytes_per_s * PART_S, MIN_PART_BYTES), MAX_PART_BYTES))
