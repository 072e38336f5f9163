"""How much work to have under way, so that the trainer neither waits nor gets stale rollouts.

Work is under way from when it is asked for until the trainer takes it. What is needed is the
trainer's appetite times the time that a rollout takes, and neither is known beforehand. So we begin
with an amount that cannot go stale, even if it all finishes at once. While the trainer waits, we
ask for as much more as it would have used in that time. What goes stale was too much, and is not
replaced. A swarm that could make more than the trainer uses is thus left partly idle, and its work
is not thrown away.
"""

import math
from collections import deque
from statistics import fmean


class Pace:
    """Amounts are in batches. It does no I/O, and reads no clock."""

    def __init__(self, max_staleness: int) -> None:
        self._may_work_ahead = max_staleness > 0
        self._ahead = float(math.ceil(max_staleness / 2))
        self._steps_s = deque[float](maxlen=256)

    @property
    def limit(self) -> float:
        """How much may be under way when the trainer asks for a batch, that batch included."""
        return 1 + self._ahead

    def stepped(self, duration_s: float) -> None:
        """The trainer was busy for this long with one batch."""
        self._steps_s.append(duration_s)

    def waited(self, duration_s: float) -> None:
        """The trainer waited for this long, although the swarm had room for more work."""
        if self._may_work_ahead and self._steps_s:
            appetite = 1 / max(fmean(self._steps_s), 1e-9)
            # We hear that the swarm is full only once a second, so the limit must not leap.
            self._ahead += min(appetite, self.limit) * duration_s

    def went_stale(self, amount: float) -> None:
        self._ahead = max(self._ahead - amount, 0.0)


def oldest_to_start_on(version: int, max_staleness: int) -> int:
    """Half of the staleness is for volunteers that lag, and half for waiting to be taken."""
    return max(version - max_staleness // 2, 0)
