"""The token bucket behind every rate limit. It has no clock: the caller passes the time."""

import math


class TokenBucket:
    """Earns `per_s` tokens a second, and holds at most `burst`. It starts full."""

    __slots__ = ("_burst_s", "_full_at", "_per_s")

    def __init__(self, per_s: float, burst: float) -> None:
        self._per_s = per_s
        self._burst_s = burst / per_s
        self._full_at = -math.inf

    @property
    def ready_at(self) -> float:
        """When the bucket will be out of debt."""
        return self._full_at - self._burst_s

    def take(self, amount: float, now: float) -> bool:
        """Spend `amount` if the bucket holds that much, and say whether it did."""
        full_at = max(self._full_at, now) + amount / self._per_s
        if full_at - self._burst_s > now + 1e-9:
            return False
        self._full_at = full_at
        return True

    def owe(self, amount: float, now: float) -> None:
        """Spend `amount` even if that makes a debt. A negative amount gives tokens back."""
        self._full_at = max(self._full_at, now) + amount / self._per_s
