"""Whether the checks can be believed at the moment.

A check can fail to run, as for lack of memory. It can also be wrong about a whole model, and then
it fails every honest volunteer in turn. Neither is the volunteers' fault, so the owner is told.
"""

import math
from collections.abc import Collection

from pulse_p2p.rollouts.core.roster import Volunteer

_BROKEN_AFTER = 3  # replies in a row, since one may have been built to break the checker
_FIRST_PAUSE_S, _MAX_PAUSE_S = 2.0, 300.0
_ENOUGH_ACCUSED = 5  # even of hundreds, so many do not turn to cheating between two passed checks
_VOUCHES_S = 300.0  # for so long after a pass, newcomers alone cannot put the model in doubt


class Accusing:
    def __init__(self) -> None:
        self.doubt: str | None = None  # what the checks say of everybody
        self.error: str | None = None  # why the last check did not run
        self._accused: dict[str, bool] = {}  # since the last pass, and whether each was proven
        self._passed_at = -math.inf
        self._unchecked_jobs: set[int] = set()  # since the last check that ran
        self._pause_s, self._paused_until = _FIRST_PAUSE_S, -math.inf

    @property
    def trouble(self) -> str | None:
        if self.error:
            return f"the gateway cannot check replies: {self.error}"
        if self.doubt:
            return (
                f"every volunteer fails its checks in the same way ({self.doubt}), so the checks "
                "may be wrong about this model. Nobody is dropped, and no such reply is returned"
            )
        return None

    @property
    def is_stuck(self) -> bool:
        return bool(self.doubt) or len(self._unchecked_jobs) >= _BROKEN_AFTER

    def may_start(self, now: float) -> bool:
        """While no reply can pass, only an occasional job finds out whether that is still so."""
        return not self.is_stuck or now >= self._paused_until

    def started(self, now: float) -> None:
        if self.is_stuck:
            self._paused_until = now + self._pause_s
            self._pause_s = min(2 * self._pause_s, _MAX_PAUSE_S)

    def did_not_run(self, job: int, error: str) -> None:
        self.error = error
        self._unchecked_jobs.add(job)

    def ran(self, now: float, *, has_passed: bool) -> None:
        self.error = None
        self._unchecked_jobs.clear()
        if has_passed:
            self.doubt, self._passed_at, self._pause_s = None, now, _FIRST_PAUSE_S
            self._accused.clear()

    def accuse(
        self, accused: Volunteer, fault: str, present: Collection[Volunteer], now: float
    ) -> list[str]:
        """Returns who must be pardoned, if this accusation is the one that raises a doubt."""
        if self.doubt:
            return []
        self._accused.setdefault(accused.id, accused.is_proven)
        others = [v for v in present if v.id not in self._accused and not v.bar]
        is_doubt = _are_most(sum(self._accused.values()), sum(v.is_proven for v in others))
        if now - self._passed_at >= _VOUCHES_S:
            is_doubt |= _are_most(len(self._accused), len(others))
        self.doubt = fault if is_doubt else None
        return list(self._accused) if is_doubt else []


def _are_most(accused: int, others: int) -> bool:
    return accused >= _ENOUGH_ACCUSED or (accused >= 2 and accused > others)
