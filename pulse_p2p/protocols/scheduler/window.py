"""How many bytes a node may have on offer or waiting to be sent.

Too few leave the uplink idle, and too many make a fresh chunk wait behind stale ones. Sockets hide
the queue in the router, but an offer has to cross it, so the time that its answer takes beyond the
link's usual round trip measures it. The window moves to keep that time at a target, as in LEDBAT.
"""

from collections import deque

from pulse_p2p.protocols.scheduler import limits


class Window:
    def __init__(self, cap_bytes_per_s: float | None) -> None:
        self._max_bytes = float(limits.MAX_WINDOW_BYTES)
        if cap_bytes_per_s is not None:
            self._max_bytes = min(self._max_bytes, cap_bytes_per_s * limits.CAPPED_WINDOW_S)
        self.size_bytes = min(self._max_bytes, limits.FIRST_WINDOW_BYTES)
        self.full = False
        self._delays_s: deque[float] = deque(maxlen=limits.DELAY_SAMPLES)

    def answered(self, offer_bytes: float, delay_s: float, rtt_s: float) -> None:
        self._delays_s.append(delay_s)
        slack = 1 - min(self._delays_s) / limits.QUEUE_TARGET_S
        if slack > 0 and not self.full:
            return  # a window that is not used proves nothing
        step = offer_bytes * max(-0.5, slack * limits.GAIN)
        self.size_bytes = min(self._max_bytes, max(limits.MIN_WINDOW_BYTES, self.size_bytes + step))
