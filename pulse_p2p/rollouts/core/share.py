"""Weights outrank work: how much of a volunteer's link work may use, in one direction."""

import math
from typing import NamedTuple

SHARE = 0.2  # of the link, while weights fill the rest
_THINNEST_BYTES_PER_S = 125_000  # a link without a cap is taken to carry at least 1 Mb/s
_PEAK_HALF_LIFE_S = 300.0


class Load(NamedTuple):
    """What the link carries apart from work, and the user's cap on it."""

    other_bytes_per_s: float = 0.0
    cap_bytes_per_s: float | None = None


IDLE = Load()


class Share:
    def __init__(self) -> None:
        self.free_at = -math.inf  # when work may move more bytes
        self._bytes_per_s = math.inf
        self._peak, self._peak_at = 0.0, -math.inf  # the best guess at the rate of an uncapped link

    def observe(self, load: Load, now: float) -> None:
        other, cap = load
        faded = self._peak * 0.5 ** ((now - self._peak_at) / _PEAK_HALF_LIFE_S)
        self._peak, self._peak_at = max(faded, other), now
        link = cap or max(self._peak, _THINNEST_BYTES_PER_S)
        if other < link * SHARE:  # no more than control messages, or one slow peer
            self._bytes_per_s, self.free_at = math.inf, -math.inf
        else:  # the weights keep room to speed up, until they have all but our share
            self._bytes_per_s = max(link * SHARE, link - other / (1 - SHARE))

    def spend(self, size_bytes: int, now: float) -> None:
        self.free_at = max(self.free_at, now) + size_bytes / self._bytes_per_s
