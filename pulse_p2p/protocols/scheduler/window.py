"""How many bytes a node may have on offer or waiting to be sent.

Too few leave the uplink idle, and too many make a fresh chunk wait behind stale ones. Sockets hide
the queue in the router, but an offer has to cross it, so the time that its answer takes beyond the
link's usual round trip measures it. The window moves to keep that time at a target, as in LEDBAT.
Once the governor paces the uplink, most of that queue waits in the node, and is counted there.
"""

import math
from collections import deque

from pulse_p2p.protocols.scheduler import limits


class Path:
    """Tells how long a message waited on its way to a peer, whose clock is not ours."""

    __slots__ = ("_usual_s", "rtt_s")

    def __init__(self, rtt_s: float) -> None:
        self.rtt_s = rtt_s
        self._usual_s = -math.inf  # the way there with no queue, plus the clocks' difference

    def outward_delay_s(self, sent_at: float, arrived_at: float, answered_at: float) -> float:
        """The result is never more than both ways' delay, so drift and false clocks do no harm."""
        self.rtt_s = min(self.rtt_s, answered_at - sent_at)
        both_ways_s = answered_at - sent_at - self.rtt_s
        outward_s = arrived_at - sent_at
        self._usual_s = max(outward_s - both_ways_s, min(self._usual_s, outward_s))
        return outward_s - self._usual_s


class Window:
    def __init__(self, cap_bytes_per_s: float | None) -> None:
        self.is_capped = cap_bytes_per_s is not None
        self._max_bytes = float(limits.MAX_WINDOW_BYTES)
        if cap_bytes_per_s is not None:
            self._max_bytes = min(self._max_bytes, cap_bytes_per_s * limits.CAPPED_WINDOW_S)
        self.size_bytes = min(self._max_bytes, limits.FIRST_WINDOW_BYTES)
        self._rtt_s = 0.0
        self._is_starting = True  # no queue has been seen yet
        self._delays_s: deque[float] = deque(maxlen=limits.DELAY_SAMPLES)
        self._recent_s: deque[float] = deque(maxlen=limits.RECENT_SAMPLES)

    def guess_at_least(self, size_bytes: float) -> None:
        """Open this wide, unless the uplink's limit is known."""
        if self._is_starting:
            self.size_bytes = min(self._max_bytes, max(self.size_bytes, size_bytes))

    def answered(
        self, taken_bytes: float, delay_s: float, rtt_s: float, *, in_use: bool, brief: bool = False
    ) -> None:
        """A `brief` transfer is over before a queue would show that we grew too fast."""
        self._delays_s.append(delay_s)
        self._recent_s.append(delay_s)
        self._rtt_s += 0.1 * (rtt_s - self._rtt_s)
        target_s = limits.QUEUE_TARGET_S + limits.QUEUE_TARGET_RTTS * self._rtt_s
        slack = 1 - min(self._delays_s) / target_s
        self._is_starting &= slack > 1 - limits.FIRST_QUEUE_SHARE
        is_small = self.size_bytes < limits.SLOW_FLOWS_BYTES
        if slack < -1 and is_small and min(self._recent_s) < target_s / 2:
            return  # the router would delay every offer; these waited in lossy flows' sockets
        if slack > 0 and not in_use:
            return  # a window that is not used proves nothing
        gain = limits.FIRST_GAIN if self._is_starting and not brief else limits.GAIN
        step = taken_bytes * max(-0.5, slack * gain)
        self.size_bytes = min(self._max_bytes, max(limits.MIN_WINDOW_BYTES, self.size_bytes + step))
