"""Paces all of a node's uploads, so that the queue in its router stays short.

TCP sends until the router's buffer overflows, and in a home that can delay everyone's packets by
half a second. The governor is told how long messages waited on their way out, as in LEDBAT. That
news is a round trip old, so it keeps a forecast of when the queue will be empty, from the line's
rate and what has been sent since. A part may go when that time is near.

- It starts as fast as TCP would, and the rate more than doubles each round until a queue is seen.
- From then on, the line's rate is the one at which our bytes leave a queue. Without one, it grows.
- A queue that others keep would stop us for good, so we always have a share of the line.

Loss never lowers the rate, and neither does distance, since only waiting counts.
"""

import math
from collections import deque
from itertools import takewhile
from typing import NamedTuple

from pulse_p2p.protocols.policy.chunking import KIB, MAX_PART_BYTES

# A part may go once the queue is this short. A busy machine wakes its senders late, and its line
# would then stand idle. So there the queue may be longer, by a multiple of the usual lateness.
TARGET_S, MAX_TARGET_S, LATE_FACTOR = 0.015, 0.2, 8
PROMPT_S, MAX_LATE_S = 0.002, 0.05  # any timer may be this late, and one stall counts for no more
LATE_GAIN, LATE_HALF_LIFE_S = 0.1, 4.0
PART_S, MIN_PART_BYTES = 0.011, 2 * KIB  # a part enters the queue at once, so it must be brief
EXCESS_S = 0.012  # a wait that is this far over the target shows that our rate is too high

# At the start, the rate grows by this factor in a round with no wait, and by a small power of it
# once waits are no longer calm. The first queue must be long enough to tell the line's rate.
FIRST_GROWTH, CALM_S, LEAST_ROOM, FIRST_QUEUE_S = 2.5, 0.02, 0.15, 0.035

SAMPLES = 3  # a lost packet or a busy peer delays one, so the least of these is believed
STALE_S = 1.5  # samples that are further apart belong to different uploads
MIN_SPAN_S = 0.1  # a rate that is measured over less is mostly noise
GAIN = 0.3  # how far each sample moves our rate towards the measured one
_MAX_PARTS = 256  # that are remembered; they must outlast a sample's round trip

# While the queue is empty, the rate grows by up to this share in a round, which is the time that we
# take to see the effect. It has come half way to that after so many rounds.
GROWTH, RAMP_ROUNDS = 0.4, 5
LEAST_GROWTH = 0.01  # or a short queue that is not ours would keep the rate down for good

YIELD_SHARE = 0.2  # of the line; we keep it, so that a run goes on beside a long backup
SHARE_MEMORY = 0.99  # for each calm sample, so that a gap in other traffic does not shrink it
THIN_LINE_BYTES_PER_S = 500 * KIB  # the least that we assume of a line that we have yet to fill
MIN_BYTES_PER_S = 16 * KIB
# We give up that share for a moment at times, in case the line itself has become so slow. The pause
# is well within the silence after which a peer takes us for stalled.
RETEST_S, MAX_PAUSE_S = 5.0, 0.6
SLOWED_SHARE = 0.7  # if less than this of our share gets through, the line cannot carry it

# We overlook so many of the usual drops between two waits, less what our own bursts cause.
NOISE_DROPS, OWN_NOISE_S, MAX_NOISE_S = 6, 0.045, 0.03
NOISE_GAIN, MAX_DROP_S = 0.05, 0.06  # one lost packet counts for little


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
        self.bytes_per_s = math.inf  # what the line carries of ours; no limit until the first guess
        self.is_starting = True  # no queue has been seen, so the rate is only a guess
        self.ready_at = -math.inf  # no part may be sent before this
        self.target_s = TARGET_S
        self.part_bytes = MAX_PART_BYTES
        self.has_queue = False
        self.sent_bytes = 0.0
        self._parts: deque[Mark] = deque(maxlen=_MAX_PARTS)  # where each began
        self._empty_at = -math.inf
        self._late_s = 0.0  # the mean by which senders have lately overslept
        self._recent: deque[_Sample] = deque(maxlen=SAMPLES)
        self._believed: deque[_Sample] = deque(maxlen=6)  # each was the least of `_recent`
        self._noise = Noise()
        self._limited_s = 0.0  # for how long we have set the pace since the last sample
        self._calm_rounds = 0.0  # the same, in rounds, since there last was a queue
        self._share_bytes_per_s = YIELD_SHARE * THIN_LINE_BYTES_PER_S
        self._share_at = self._paused_until = -math.inf

    def mark(self, now: float) -> Mark:
        return Mark(now, self.sent_bytes)

    def is_limiting(self, now: float) -> bool:
        """Whether parts come so fast that, by the forecast, the queue never empties."""
        return now < self.ready_at + self.target_s

    def guess_at_least(self, bytes_per_s: float) -> None:
        if self.is_starting:
            so_far = THIN_LINE_BYTES_PER_S if self.bytes_per_s == math.inf else self.bytes_per_s
            self._set_rate(max(bytes_per_s, so_far))

    def sent(self, size_bytes: int, now: float, late_s: float = 0) -> None:
        """If the sender slept until its turn, `late_s` is by how much it overslept."""
        self._parts.append(self.mark(now))
        self.sent_bytes += size_bytes
        if takes_s := size_bytes / self.bytes_per_s:
            self._limited_s += takes_s * self.is_limiting(now - late_s)
            self._allow_for(late_s, takes_s)
            share_s = size_bytes / self._share_bytes_per_s
            self._share_at = max(min(self._share_at, now), now - self.target_s) + share_s
            self._expect(max(self._empty_at, now) + takes_s)

    def measured(self, mark: Mark, wait_s: float, now: float) -> None:
        """A message that was sent at `mark` waited this long."""
        rounds, self._limited_s = min(self._limited_s / (now - mark.at + MIN_SPAN_S), 1), 0.0
        if self.is_starting:
            self._search(wait_s - self._noise.margin_s, rounds)
        if not (least := self._note(_Sample(wait_s, mark))):
            return
        queue_s, drained = least.wait_s - self._noise.margin_s, self._drained_bytes_per_s(least)
        self.has_queue = queue_s > (FIRST_QUEUE_S if self.is_starting else self.target_s + EXCESS_S)
        if self.is_starting:
            if not (self.has_queue and drained):
                return
            self.is_starting = False
            self._set_rate(drained)
            self._share_bytes_per_s = YIELD_SHARE * max(drained, THIN_LINE_BYTES_PER_S)
        if self.has_queue:
            self._slow_down(queue_s, drained, now)
        else:
            if mark.at < self._paused_until + MIN_SPAN_S:  # the queue went, so it was our own
                self._share_bytes_per_s = YIELD_SHARE * self.bytes_per_s
            if rounds:  # only a rate that has held us back has been tested
                self._speed_up(queue_s, drained, rounds)
        self._expect(min(map(self._forecast, self._recent)))

    def _allow_for(self, late_s: float, takes_s: float) -> None:
        self._late_s *= 0.5 ** (takes_s / LATE_HALF_LIFE_S)
        if late_s:
            self._late_s += LATE_GAIN * (min(late_s, MAX_LATE_S) - self._late_s)
        self.target_s = min(TARGET_S + LATE_FACTOR * max(self._late_s - PROMPT_S, 0), MAX_TARGET_S)

    def _expect(self, empty_at: float) -> None:
        self._empty_at = empty_at
        self.ready_at = min(empty_at - self.target_s, self._share_at)

    def _note(self, sample: _Sample) -> _Sample | None:
        """Returns the sample to believe, once there are enough."""
        if self._recent and sample.mark.at > self._recent[-1].mark.at + STALE_S:
            self._recent.clear()
            self._believed.clear()
        self._noise.note(sample.wait_s)
        self._recent.append(sample)
        if (least := min(self._recent)) not in self._believed:
            self._believed.append(least)
        return least if len(self._recent) == SAMPLES else None

    def _forecast(self, sample: _Sample) -> float:
        """When the queue will be empty, by this sample and all that we have sent since."""
        left = Mark(sample.left_at - self._noise.margin_s, sample.mark.sent_bytes)
        later = takewhile(lambda part: part.sent_bytes >= left.sent_bytes, reversed(self._parts))
        return max(at + (self.sent_bytes - sent) / self.bytes_per_s for at, sent in (left, *later))

    def _drained_bytes_per_s(self, last: _Sample) -> float:
        """The line may have been idle for part of any span, so the highest rate is the truest."""
        rates = (
            (last.mark.sent_bytes - first.mark.sent_bytes) / (last.left_at - first.left_at)
            for first in self._believed
            if last.left_at - first.left_at >= MIN_SPAN_S and first.mark.at < last.mark.at
        )
        return max(rates, default=0.0)

    def _search(self, wait_s: float, rounds: float) -> None:
        """One sample is weak evidence, but at this pace we cannot wait for three."""
        room = max(1 - wait_s / CALM_S, -1 if wait_s > FIRST_QUEUE_S else LEAST_ROOM)
        rate = self.bytes_per_s * FIRST_GROWTH ** (room * rounds)
        self._set_rate(max(rate, THIN_LINE_BYTES_PER_S))

    def _slow_down(self, queue_s: float, drained: float, now: float) -> None:
        self._calm_rounds = 0.0
        if drained:
            self._set_rate(self.bytes_per_s + GAIN * (drained - self.bytes_per_s))
        if now >= self._paused_until + RETEST_S:
            self._share_at = self._paused_until = now + min(queue_s, MAX_PAUSE_S)
            if queue_s > MAX_PAUSE_S and 0 < drained < SLOWED_SHARE * self._share_bytes_per_s:
                self._share_bytes_per_s = drained / 2  # no pause could drain this queue

    def _speed_up(self, queue_s: float, drained: float, rounds: float) -> None:
        is_empty = queue_s < TARGET_S / 2
        self._calm_rounds = self._calm_rounds + rounds if is_empty else 0.0
        ramp = (self._calm_rounds / RAMP_ROUNDS) ** 4
        grown = self.bytes_per_s * (1 + rounds * (LEAST_GROWTH + GROWTH * ramp / (1 + ramp)))
        self._set_rate(grown + GAIN * max(drained - grown, 0))
        lasting = SHARE_MEMORY * self._share_bytes_per_s
        self._share_bytes_per_s = max(YIELD_SHARE * self.bytes_per_s, lasting)

    def _set_rate(self, bytes_per_s: float) -> None:
        self.bytes_per_s = max(bytes_per_s, MIN_BYTES_PER_S)
        self.part_bytes = int(min(max(self.bytes_per_s * PART_S, MIN_PART_BYTES), MAX_PART_BYTES))
