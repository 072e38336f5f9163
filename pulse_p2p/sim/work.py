"""How busy the gateway keeps volunteers of mixed speeds that come, go and cheat.

A trainer keeps requests waiting at all times. Half of the volunteers that leave vanish without
closing their connection, and each is replaced by a new identity.
"""

from collections import Counter
from dataclasses import dataclass

from pulse_p2p.rollouts.core import events
from pulse_p2p.rollouts.core.dispatcher import TICK_S
from pulse_p2p.rollouts.core.policy import Policy
from pulse_p2p.sim.gateway import SimGateway
from pulse_p2p.sim.volunteers import Machine, Process, SimJob

_WARM_UP_S = 60.0  # not measured, as everybody starts on probation at once
_TAIL_S = 120.0  # nor this, in which the last measured jobs end
_LINK_TIMEOUT_S = 60.0
_STEPS = 32  # in the longest choice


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


class _World:
    def __init__(self, load: Workload) -> None:
        self.counts = Counter[str]()
        self.online_s = self.busy_s = self.useful_s = self.useful_tokens = 0.0
        self._load, self._policy = load, Policy(load.check_share)
        self._grain = max(load.max_tokens // _STEPS, 1)
        self.gateway = SimGateway(self._policy, load.seed, grain=self._grain)
        self.gateway.on_credit, self._env = self._credit, self.gateway.env
        self._machines: dict[str, Machine] = {}
        self._latest: dict[str, SimJob] = {}  # by request
        self._env.process(self._train())
        for _ in range(load.volunteers):
            self._env.process(self._come_and_go())

    def _measured_s(self, begin: float, end: float) -> float:
        return max(min(end, _WARM_UP_S + self._load.duration_s) - max(begin, _WARM_UP_S), 0.0)

    def _train(self) -> Process:
        load, gateway = self._load, self.gateway
        while True:
            if self._env.now >= (gateway.head + 1) * load.step_s:
                gateway.publish()
            while gateway.dispatcher.waiting_count < min(load.volunteers, self._policy.max_waiting):
                gateway.ask(n=load.choices, max_tokens=load.max_tokens // self._grain)
            yield self._env.timeout(TICK_S)

    def _come_and_go(self) -> Process:
        env, rng, load = self._env, self.gateway.rng, self._load
        while True:
            machine = Machine(
                tokens_per_s=10 * 10 ** rng.random() / self._grain,
                slots=rng.choice((4, 8, 16, 32)),
                load_s=rng.uniform(0.05, 0.5) * load.step_s,
                delay_s=rng.uniform(0.01, 0.15),
                cheats=rng.random() < load.cheat_share,
            )
            volunteer, leaves_at = self.gateway.join(machine), rng.expovariate(1 / load.stay_s)
            self._machines[volunteer.id], volunteer.on_busy = machine, self._busy
            leaves_at += env.now
            while env.now < leaves_at and not volunteer.is_barred:
                yield env.timeout(1)
                self.online_s += machine.slots * self._measured_s(env.now - 1, env.now)
            self.counts["dropped" if volunteer.is_barred else "left"] += 1
            self.gateway.leave(volunteer, rng.choice((machine.delay_s, _LINK_TIMEOUT_S)))

    def _busy(self, job: SimJob, duration_s: float) -> None:
        self.busy_s += (busy_s := self._measured_s(self._env.now - duration_s, self._env.now))
        if not job.busy_s and (open_job := self.gateway.dispatcher.board.jobs.get(job.id)):
            self._latest[open_job.request.id] = job
        job.busy_s += busy_s

    def _credit(self, credit: events.Credit) -> None:
        machine, job = self._machines[credit.volunteer], self._latest.pop(credit.request)
        self.counts["from_cheats"] += machine.cheats
        self.useful_s += job.busy_s
        self.useful_tokens += job.busy_s * machine.tokens_per_s * self._grain


def simulate(workload: Workload) -> Outcome:
    world = _World(workload)
    world.gateway.env.run(_WARM_UP_S + workload.duration_s + _TAIL_S)
    dispatcher = world.gateway.dispatcher
    counts = {name: dispatcher.counts[name] for name in ("replies", "checked", "refused")}
    counts["moved"] = dispatcher.counts["jobs"] - counts["replies"] - len(dispatcher.board.jobs)
    return Outcome(
        world.busy_s / world.online_s,
        world.useful_s / world.online_s,
        world.useful_tokens / workload.duration_s,
        dict(sorted((counts | world.counts).items())),
    )
