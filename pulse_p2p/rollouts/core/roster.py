"""The volunteers as the gateway knows them, and which of them gets the next job.

Identities are free, so everything good has to be earned. A newcomer gets few jobs at once, has
every reply checked, and gets at most a quarter of the jobs that a proven volunteer could take.
Coming back under a new name therefore leaves a dropped volunteer with nothing but that probation.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from pulse_p2p.rollouts.core.events import Served

FIRST_JOBS = 4  # a newcomer's jobs at once; the limit grows with each success
TRIAL_SHARE = 0.25  # of jobs, for trying newcomers and for measuring idle volunteers again
MAX_REMEMBERED = 10_000  # volunteers that have left, and volunteers that were dropped
_MAX_TRIALS = 4.0
_STALE_S = 120.0
_FIRST_REST_S, _MAX_REST_S = 0.5, 60.0
_SPEED_WEIGHT = 0.3  # of the newest measurement


@dataclass(eq=False, slots=True)
class Volunteer:
    id: str
    assigned_at: float  # or when it joined, so that a new name goes to the back of the line
    heard_at: float
    serves: Served | None = None
    version: int | None = None  # None unless what it serves is on the run's line
    slots: int = 0
    used_slots: int = 0
    jobs: set[int] = field(default_factory=set)  # including those that wait for a check
    max_jobs: int = FIRST_JOBS
    is_proven: bool = False
    is_engine: bool = False  # as its last reply said
    tokens_per_s: float = 0.0  # of one sequence, with every delay counted in; 0 until measured
    rest_s: float = 0.0
    rests_until: float = -math.inf
    replies: int = 0
    tokens: int = 0

    @property
    def has_room(self) -> bool:
        return self.used_slots < self.slots and len(self.jobs) < self.max_jobs

    def serves_one_of(self, versions: range) -> bool:
        return self.version is not None and self.version in versions

    def take(self, job: int, sequences: int, now: float) -> None:
        if not self.used_slots:
            self.heard_at = now  # an idle volunteer has no reason to speak
        self.jobs.add(job)
        self.used_slots, self.assigned_at = self.used_slots + sequences, now

    def measure(self, tokens_per_s: float) -> None:
        weight = _SPEED_WEIGHT if self.tokens_per_s else 1.0
        self.tokens_per_s += weight * (tokens_per_s - self.tokens_per_s)

    def succeeded(self, tokens: int) -> None:
        self.replies, self.tokens = self.replies + 1, self.tokens + tokens
        grown = self.max_jobs + (self.max_jobs if self.is_proven else FIRST_JOBS)
        self.max_jobs, self.rest_s = max(min(grown, 2 * self.slots), FIRST_JOBS), 0.0

    def failed(self, now: float) -> None:
        """Rest it, for longer each time. Jobs that fail together count as one failure."""
        if now >= self.rests_until:
            self.rest_s = min(2 * self.rest_s or _FIRST_REST_S, _MAX_REST_S)
            self.rests_until = now + self.rest_s
            self.max_jobs = max(min(self.max_jobs, self.slots) // 2, FIRST_JOBS)

    def promise(self, sequences: int) -> float:
        """The tokens a second to expect for each sequence of one more job."""
        fitting = min((self.slots - self.used_slots) / sequences, 1.0)
        return (self.tokens_per_s or 1.0) * fitting / (1 + self.used_slots / self.slots)


class Roster:
    def __init__(self, dropped: Iterable[str] = ()) -> None:
        self.present: dict[str, Volunteer] = {}
        self.dropped = dict.fromkeys(dropped, "it was dropped before this gateway last started")
        self._with_room: dict[str, Volunteer] = {}
        self._absent: dict[str, Volunteer] = {}  # so that a record outlasts a broken link
        self._trials = _MAX_TRIALS

    @property
    def has_room(self) -> bool:
        return bool(self._with_room)

    def join(self, worker: str, now: float) -> Volunteer:
        if worker not in self.present:
            self.present[worker] = self._absent.pop(worker, Volunteer(worker, now, now))
        return self.present[worker]

    def leave(self, worker: str) -> Volunteer | None:
        self._with_room.pop(worker, None)
        if volunteer := self.present.pop(worker, None):
            volunteer.slots = 0
            if volunteer.replies or volunteer.jobs:
                self._absent[worker] = volunteer
                if len(self._absent) > MAX_REMEMBERED:
                    del self._absent[next(iter(self._absent))]
        return volunteer

    def drop(self, worker: str, reason: str) -> Volunteer | None:
        self.leave(worker)
        self.dropped[worker] = reason
        if len(self.dropped) > MAX_REMEMBERED:
            del self.dropped[next(iter(self.dropped))]
        return self._absent.pop(worker, None)

    def update(self, volunteer: Volunteer) -> None:
        """Call this whenever its room may have changed."""
        if volunteer.has_room:
            self._with_room[volunteer.id] = volunteer
        elif self._with_room.get(volunteer.id) is volunteer:
            del self._with_room[volunteer.id]

    def serving(self, versions: range) -> Iterator[Volunteer]:
        """Those who take work on one of these versions, whether they have room or not."""
        return (v for v in self.present.values() if v.slots and v.serves_one_of(versions))

    def free(self, versions: range, now: float) -> list[Volunteer]:
        with_room = self._with_room.values()
        return [v for v in with_room if v.serves_one_of(versions) and now >= v.rests_until]

    def choose(self, free: list[Volunteer], sequences: int, now: float) -> Volunteer:
        """The quickest proven volunteer, unless it is time to try another."""
        self._trials = min(self._trials + TRIAL_SHARE, _MAX_TRIALS)
        proven = [v for v in free if v.is_proven]
        if proven and self._trials >= 1:
            untried = [v for v in free if not v.is_proven or now - v.assigned_at > _STALE_S]
            if untried:
                self._trials -= 1
                return min(untried, key=lambda v: v.assigned_at)
        return max(proven or free, key=lambda v: (v.promise(sequences), -v.assigned_at))
