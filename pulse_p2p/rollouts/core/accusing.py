"""Whether the checks can be believed at the moment.

A check can fail to run, as for lack of memory. It can also be wrong about a whole model, and then
it fails every honest volunteer in turn. Neither is the volunteers' fault, so the owner is told.

Either holds up all work, so neither is believed until it has happened to most volunteers.
"""

import math

from pulse_p2p.rollouts.core.roster import Roster, Volunteer

_BROKEN_AFTER = 3  # replies in a row, since one may have been built to break the checker
_FIRST_PAUSE_S, _MAX_PAUSE_S = 2.0, 300.0
_VOUCHES_S = 300.0  # for so long after a pass, newcomers alone cannot put the model in doubt


class Accusing:
    def __init__(self, roster: Roster) -> None:
        self.doubt: str | None = None  # what the checks say of everybody
        self.error: str | None = None  # why the last check did not run
        self._accused: dict[str, bool] = {}  # since the last pass, and whether each was proven
        self._roster, self._passed_at = roster, -math.inf
        self._unchecked_jobs: set[int] = set()  # since the last check that ran
        self._unchecked: dict[str, bool] = {}  # their volunteers, and whether each is proven
        self._is_broken = False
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
        return bool(self.doubt) or self._is_broken

    def may_start(self, now: float) -> bool:
        """While no reply can pass, only an occasional job finds out whether that is still so."""
        return not self.is_stuck or now >= self._paused_until

    def started(self, now: float) -> None:
        if self.is_stuck:
            self._paused_until = now + self._pause_s
            self._pause_s = min(2 * self._pause_s, _MAX_PAUSE_S)

    def did_not_run(self, job: int, volunteer: Volunteer, error: str) -> None:
        self.error, self._unchecked[volunteer.id] = error, volunteer.is_proven
        self._unchecked_jobs.add(job)
        if len(self._unchecked_jobs) >= _BROKEN_AFTER:
            roster, some = self._roster, self._unchecked
            self._is_broken |= roster.are_most(some) or not roster.others(some)

    def ran(self, now: float, *, has_passed: bool) -> None:
        self.error, self._is_broken = None, False
        self._unchecked_jobs.clear()
        self._unchecked.clear()
        if has_passed:
            self.doubt, self._passed_at, self._pause_s = None, now, _FIRST_PAUSE_S
            self._accused.clear()

    def accuse(self, accused: Volunteer, fault: str, now: float) -> list[str]:
        """Returns who must be pardoned, if this accusation is the one that raises a doubt."""
        if self.doubt:
            return []
        self._accused.setdefault(accused.id, accused.is_proven)
        is_vouched_for = now - self._passed_at < _VOUCHES_S
        if not self._roster.are_most(self._accused, counts_newcomers=not is_vouched_for):
            return []
        self.doubt = fault
        return list(self._accused)
