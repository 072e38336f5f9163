"""A token bucket that makes the caller wait, so that an honest burst is delayed and not lost."""

import trio

from pulse_p2p.protocols.policy.bucket import TokenBucket


class Throttle:
    def __init__(self, per_s: float, burst: float) -> None:
        self._bucket = TokenBucket(per_s, burst)

    def owe(self, amount: float) -> None:
        """Spends without waiting: the next `spend` waits for both."""
        self._bucket.owe(amount, trio.current_time())

    async def spend(self, amount: float) -> None:
        self.owe(amount)
        if self._bucket.ready_at > trio.current_time():
            await trio.sleep_until(self._bucket.ready_at)
