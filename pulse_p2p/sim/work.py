"""The gateway's dispatcher, driven by SimPy, with volunteers of mixed speeds that come and go.

A trainer keeps requests waiting at all times. A volunteer runs each sequence in a slot of its own,
at a steady speed. Half of those that leave vanish without closing their connection, and each is
replaced by a new identity. The gateway's CPU and the verifier's are not modelled.
"""

import heapq
import itertools
import random
from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import assert_never

import simpy

from pulse_p2p.rollouts.core import events
from pulse_p2p.rollouts.core.dispatcher import TICK_S, Dispatcher
from pulse_p2p.rollouts.core.policy import Policy

Process = Generator[simpy.Event, object, None]

_WARM_UP_S = 60.0  # not measured, as everybody starts on probation at once
_TAIL_S = 120.0  # nor this, in which the last measured jobs end
_REPORT_S = 2.0  # coarser than a real volunteer's reports, which changes no decision
_LINK_TIMEOUT_S = 60.0
_CHECK_S = 0.5
_RECORD_TOKENS = 1000


@dataclass(frozen=True)
class Workload:
    volunteers: int = 1000
    duration_s: float = 300.0
    stay_s: float = 900.0  # on average
    cheat_share: float = 0.02  # of identities; every check of theirs fails
    check_share: float = 0.1
    choices: int = 8  # in a request
    max_tokens: int = 1024  # a choice has from an eighth of this to all of it
    step_s: float = 60.0  # between versions, which take up to half of that to arrive
    seed: int = 0


@dataclass(frozen=True)
class Outcome:
    """Shares are of the time for which volunteers' slots were online."""

    busy_share: float
    useful_share: float  # spent on replies that a client got
    tokens_per_s: float
    counts: dict[str, int]


@dataclass(eq=False)
class _Volunteer:
    id: str
    tokens_per_s: float  # for each sequence
    delay_s: float  # one way
    free_at: list[float]  # a heap, with an entry for each slot
    cheats: bool
    leaves_at: float
    version: int
    checked_tokens: int = 0


@dataclass(eq=False)
class _Job:
    request: int
    volunteer: _Volunteer
    spans: list[tuple[float, float]] = field(default_factory=list)  # one for each sequence
    tokens: int = 0
    is_stopped: bool = False


class _World:
    def __init__(self, workload: Workload) -> None:
        self.env, self.counts = simpy.Environment(), Counter[str]()
        self.online_s = self.busy_s = self.useful_s = self.useful_tokens = 0.0
        self._load, self._rng = workload, random.Random(workload.seed)
        self._policy = Policy(workload.check_share)
        self._dispatcher = Dispatcher(self._policy, random.Random(workload.seed))
        self._volunteers: dict[str, _Volunteer] = {}
        self._jobs: dict[int, _Job] = {}
        self._heads: dict[int, int] = {}  # for each open request, the head when it was made
        self._head, self._names = 0, itertools.count()
        self.env.process(self._train())
        for _ in range(workload.volunteers):
            self.env.process(self._come_and_go())

    def _measured_s(self, begin: float, end: float) -> float:
        return max(min(end, _WARM_UP_S + self._load.duration_s) - max(begin, _WARM_UP_S), 0.0)

    def _train(self) -> Process:
        load, numbers = self._load, itertools.count()
        self._handle(events.LineChanged({0: b""}))
        while True:
            if self.env.now >= (self._head + 1) * load.step_s:
                self._head += 1
                self._handle(events.LineChanged(dict.fromkeys(range(self._head + 1), b"")))
            while self._dispatcher.waiting_count < min(load.volunteers, self._policy.max_waiting):
                self._heads[number := next(numbers)] = self._head
                self._handle(events.Submitted(number, load.choices, load.max_tokens))
            self._handle(events.Tick())
            yield self.env.timeout(TICK_S)

    def _come_and_go(self) -> Process:
        env, rng, load = self.env, self._rng, self._load
        while True:
            slots = rng.choice((4, 8, 16, 32))
            volunteer = _Volunteer(
                id=f"v{next(self._names)}",
                tokens_per_s=10 * 10 ** rng.random(),
                delay_s=rng.uniform(0.01, 0.15),
                free_at=[env.now] * slots,
                cheats=rng.random() < load.cheat_share,
                leaves_at=env.now + rng.expovariate(1 / load.stay_s),
                version=self._head,
            )
            self._volunteers[volunteer.id], joined_at = volunteer, env.now
            self.online_s += slots * self._measured_s(joined_at, volunteer.leaves_at)
            while env.now < volunteer.leaves_at:
                self._handle(events.Offered(volunteer.id, (volunteer.version, b""), slots))
                arrives_at = (volunteer.version + 1 + rng.uniform(0.05, 0.5)) * load.step_s
                yield env.timeout(max(min(arrives_at, volunteer.leaves_at) - env.now, 1e-6))
                volunteer.version = self._head
            self.counts["left"] += 1
            env.process(self._part(volunteer, rng.choice((volunteer.delay_s, _LINK_TIMEOUT_S))))

    def _part(self, volunteer: _Volunteer, after_s: float) -> Process:
        yield self.env.timeout(after_s)
        self._handle(events.Left(volunteer.id))

    def _handle(self, event: events.Event) -> None:
        for action in self._dispatcher.handle(event, self.env.now):
            match action:
                case events.Start():
                    self._jobs[action.job] = _Job(action.request, self._volunteers[action.worker])
                    self.env.process(self._generate(action.job, self._jobs[action.job]))
                case events.Stop():  # its slots stay taken, which errs on the side of waste
                    self._jobs[action.job].is_stopped = True
                case events.Check():
                    self.env.process(self._check(action.job, self._jobs[action.job]))
                case events.Release():
                    self._release(self._jobs.pop(action.job))
                case events.Discard():
                    self.counts["moved"] += 1
                    del self._jobs[action.job]
                case events.Refuse():
                    self.counts["refused"] += 1
                    del self._heads[action.request]
                case events.Drop():
                    self._send_away(self._volunteers[action.worker])
                case _:
                    assert_never(action)

    def _send_away(self, volunteer: _Volunteer) -> None:
        if (now := self.env.now) < volunteer.leaves_at:
            self.counts["dropped"] += 1
            self.online_s -= len(volunteer.free_at) * self._measured_s(now, volunteer.leaves_at)
            volunteer.leaves_at = now

    def _generate(self, number: int, job: _Job) -> Process:
        env, load, volunteer = self.env, self._load, job.volunteer
        yield env.timeout(volunteer.delay_s)
        if job.is_stopped or env.now >= volunteer.leaves_at:
            return
        for _ in range(load.choices):
            tokens = self._rng.randint(load.max_tokens // 8, load.max_tokens)
            begin = max(heapq.heappop(volunteer.free_at), env.now)
            job.spans.append((begin, begin + tokens / volunteer.tokens_per_s))
            heapq.heappush(volunteer.free_at, job.spans[-1][1])
        self.counts["too_old"] += (
            volunteer.version < self._heads[job.request] - self._policy.max_lag
        )
        self._handle(events.Began(number, (volunteer.version, b"")))
        ends, at = sorted(end for _, end in job.spans), env.now
        while ends and not job.is_stopped:
            if (at := min(at + _REPORT_S, ends[0])) >= volunteer.leaves_at:
                break
            yield env.timeout(max(at + volunteer.delay_s - env.now, 0))
            made_s = sum(min(at, end) - begin for begin, end in job.spans if begin < at)
            tokens, ended = round(made_s * volunteer.tokens_per_s) - job.tokens, at == ends[0]
            job.tokens, ends = job.tokens + tokens, ends[ended:]
            self._handle(events.Progressed(number, tokens, ended))
        self.busy_s += sum(self._measured_s(b, min(e, volunteer.leaves_at)) for b, e in job.spans)
        if not ends:
            self._handle(events.Finished(number))

    def _check(self, number: int, job: _Job) -> Process:
        yield self.env.timeout(_CHECK_S)
        self.counts["checked"] += 1
        volunteer = job.volunteer
        volunteer.checked_tokens += job.tokens
        if volunteer.cheats:
            self._handle(events.Lied(volunteer.id, "it cheats"))
        else:
            self._handle(events.Passed(number, volunteer.checked_tokens >= _RECORD_TOKENS))

    def _release(self, job: _Job) -> None:
        del self._heads[job.request]  # so a request that is answered twice stops the simulation
        self.counts.update(answered=1, from_cheats=job.volunteer.cheats)
        self.useful_s += (useful_s := sum(self._measured_s(*span) for span in job.spans))
        self.useful_tokens += useful_s * job.volunteer.tokens_per_s


def simulate(workload: Workload) -> Outcome:
    world = _World(workload)
    world.env.run(_WARM_UP_S + workload.duration_s + _TAIL_S)
    return Outcome(
        world.busy_s / world.online_s,
        world.useful_s / world.online_s,
        world.useful_tokens / workload.duration_s,
        {name: int(count) for name, count in sorted(world.counts.items())},
    )
