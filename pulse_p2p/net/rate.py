"""A token bucket that delays, where libp2p's limits drop: an honest burst is late, not lost."""

import trio


class Throttle:
    def __init__(self, per_s: float, burst: float) -> None:
        self._per_s = per_s
        self._burst_s = burst / per_s
        self._paid_at = float("-inf")  # when all that was spent will have been earned back

    def owe(self, amount: float) -> None:
        """Spends without waiting: the next `spend` waits for both."""
        self._paid_at = max(self._paid_at, trio.current_time()) + amount / self._per_s

    async def spend(self, amount: float) -> None:
        self.owe(amount)
        allowed_at = self._paid_at - self._burst_s
        if allowed_at > trio.current_time():
            await trio.sleep_until(allowed_at)
