"""The volunteers as the gateway knows them.

Identities are free, so everything good has to be earned. A newcomer gets few jobs at once, and has
every reply checked. Coming back under a new name therefore leaves a dropped volunteer with nothing
but that probation.
"""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from cachetools import FIFOCache

from pulse_p2p.api.backend import Capacity
from pulse_p2p.rollouts.core.messages import MAX_SLOTS, Served
from pulse_p2p.weights.precision import Precision

FIRST_JOBS = 4  # a newcomer's jobs at once; the limit grows with each success
MAX_REMEMBERED = 10_000  # volunteers that have left, and volunteers that were dropped
NO_CAPACITY = Capacity(0)
_FIRST_REST_S, _MAX_REST_S = 0.5, 60.0
_ENOUGH = 5  # even of hundreds, so many volunteers are unlikely to lie at the same moment
_UNCHECKED_GAIN = 2.0  # over its best checked pace, since junk takes no time to make
_WEIGHT = 0.3  # of the newest measurement in an average


@dataclass(eq=False, slots=True)
class Volunteer:
    id: str
    assigned_at: float = 0.0  # or when it joined, so that a new name goes to the back of the line
    heard_at: float = 0.0
    made_at: float = -math.inf  # when it last sent a token for any job
    # What it offers.
    serves: Served | None = None
    version: int | None = None  # None unless what it serves is on the run's line
    capacity: Capacity = NO_CAPACITY
    is_engine: bool = False  # as its last reply said
    precision: Precision = Precision.FULL  # as its last offer or reply said
    bar: str | None = None  # why it gets no work
    told_bar: str | None = None
    # What it is doing.
    used_slots: int = 0
    unread_tokens: int = 0  # in the prompts of jobs that have no token yet
    jobs: dict[int, None] = field(default_factory=dict)  # the finished ones are in that order
    # What it has earned.
    max_jobs: int = FIRST_JOBS
    is_proven: bool = False
    owes_check: bool = False  # one of its replies was due a check, and did not get it
    replies: int = 0
    tokens_per_s: float = 0.0  # of one choice, with every delay counted in; 0 until measured
    best_checked_per_s: float = 0.0
    load_s: float = 0.0  # from a version's publication until it serves that version
    rest_s: float = 0.0
    rests_until: float = -math.inf

    @property
    def slots(self) -> int:
        return 0 if self.bar else self.capacity.slots

    @property
    def has_room(self) -> bool:
        return self.used_slots < self.slots and len(self.jobs) < self.max_jobs

    @property
    def state(self) -> str:
        if not self.slots or self.version is None:
            return "not ready"
        return "proven" if self.is_proven else "on probation"

    def measure_pace(self, tokens_per_s: float, *, is_checked: bool) -> None:
        if is_checked:
            self.best_checked_per_s = max(self.best_checked_per_s, tokens_per_s)
        believed = min(tokens_per_s, _UNCHECKED_GAIN * self.best_checked_per_s or math.inf)
        self.tokens_per_s = averaged(self.tokens_per_s, believed)

    def succeeded(self) -> None:
        grown = self.max_jobs + (self.max_jobs if self.is_proven else FIRST_JOBS)
        if self.slots:
            self.max_jobs = max(min(grown, 2 * self.slots), FIRST_JOBS)
        self.replies, self.rest_s = self.replies + 1, 0.0

    def demote(self) -> None:
        self.is_proven, self.max_jobs = False, FIRST_JOBS

    def failed(self, now: float) -> None:
        """Rest it, for longer each time. Jobs that fail together count as one failure."""
        if now >= self.rests_until:
            self.rest_s = min(2 * self.rest_s or _FIRST_REST_S, _MAX_REST_S)
            self.rests_until = now + self.rest_s
            self.max_jobs = max(min(self.max_jobs, self.slots or MAX_SLOTS) // 2, FIRST_JOBS)


def averaged(average: float, newest: float) -> float:
    """An average of 0 means that there has been no measurement."""
    return average + _WEIGHT * (newest - average) if average else newest


def _outweigh(count: int, others: int) -> bool:
    return count >= _ENOUGH or (count >= 2 and count > others)


class Roster:
    """`dropped` and `proven` are what an earlier gateway on this home found."""

    def __init__(self, dropped: Mapping[str, str], proven: Iterable[str]) -> None:
        self.present: dict[str, Volunteer] = {}
        self.with_room: dict[str, Volunteer] = {}
        self.dropped = FIFOCache[str, str](MAX_REMEMBERED)  # each with the reason
        self.dropped.update(dropped)
        self._absent = FIFOCache[str, Volunteer](MAX_REMEMBERED)  # a record outlasts a broken link
        for id_ in set(proven) - dropped.keys():
            self._absent[id_] = Volunteer(id_, is_proven=True, max_jobs=MAX_SLOTS)

    def find(self, id_: str) -> Volunteer | None:
        return self.present.get(id_) or self._absent.get(id_)

    def join(self, id_: str, now: float) -> Volunteer:
        self.present[id_] = volunteer = self._absent.pop(id_, None) or Volunteer(id_)
        volunteer.assigned_at, volunteer.told_bar, volunteer.is_engine = now, None, False
        volunteer.precision = Precision.FULL
        return volunteer

    def leave(self, volunteer: Volunteer) -> None:
        del self.present[volunteer.id]
        volunteer.capacity = NO_CAPACITY
        self.update(volunteer)
        if volunteer.replies or volunteer.jobs or volunteer.is_proven:
            self._absent[volunteer.id] = volunteer

    def others(self, some: Container[str]) -> list[Volunteer]:
        """The rest of those who may work."""
        return [v for v in self.present.values() if v.id not in some and not v.bar]

    def are_most(self, some: Mapping[str, bool], *, counts_newcomers: bool = True) -> bool:
        """Whether these volunteers, each given with whether it is proven, speak for the swarm.

        One stranger can be any number of newcomers, so they count only if nobody else is proven.
        """
        others = self.others(some)
        proven_others = sum(v.is_proven for v in others)
        if counts_newcomers and not proven_others and _outweigh(len(some), len(others)):
            return True
        return _outweigh(sum(some.values()), proven_others)

    def update(self, volunteer: Volunteer) -> None:
        """Call this whenever its room may have changed."""
        if volunteer.has_room:
            self.with_room[volunteer.id] = volunteer
        elif self.with_room.get(volunteer.id) is volunteer:
            del self.with_room[volunteer.id]
