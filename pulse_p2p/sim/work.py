"""A forecast of the whole run: a trainer, the gateway, and volunteers that come, go and cheat.

The swarm is simulated first, for the scenario's `versions`. Here each volunteer then takes as long
to get each version as its node did there, in turn, and its jobs and replies cross its own line.
That makes hours of training cheap. Jobs and patches are taken not to hold each other up.

Half of the volunteers that leave vanish without closing their connection. A new identity takes the
place of each, and of each that is dropped. The first third of the steps is not measured: in it the
volunteers prove themselves, and the client finds out how much work to have under way.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

import msgspec

from pulse_p2p.api.requests import Generation
from pulse_p2p.errors import Unavailable
from pulse_p2p.rollouts.client.batches import Batches
from pulse_p2p.rollouts.core import events
from pulse_p2p.rollouts.core.policy import Policy
from pulse_p2p.rollouts.core.routing import STALL_S
from pulse_p2p.sim import population
from pulse_p2p.sim.client import SimClient
from pulse_p2p.sim.gateway import Process, SimGateway, Way
from pulse_p2p.sim.population import Member
from pulse_p2p.sim.port import Port, Queue
from pulse_p2p.sim.scenario import Scenario
from pulse_p2p.sim.training import MachineClass, Training
from pulse_p2p.sim.volunteers import Machine
from pulse_p2p.weights.parallel import progress

MAX_IDLE_SHARE = 0.05  # for a trainer that is kept fed
TOO_FEW = "too few volunteers"
_LINK_TIMEOUT_S = 60.0
_GIVE_UP_S = 6 * 3600.0  # of waiting for one batch
_REPLY_TOKEN_BYTES, _PROMPT_TOKEN_BYTES = 35, 7  # with its text and logprob; in JSON
_LEAST_GRAINS = 40  # in the median choice
_LOOKS = 7.3  # in a step, at how busy the volunteers are; not in time with the trainer


@dataclass(frozen=True)
class Home:
    """A node as the simulated swarm found it."""

    member: Member
    delays_s: Sequence[float]  # from each version's announcement until it had that version
    joins_at: float = 0.0


class Forecast(msgspec.Struct, frozen=True, kw_only=True):
    rollouts_per_hour: float  # that the trainer used
    step_s: float  # with the wait for a batch
    idle_share: float  # of the trainer's time
    warm_up_idle_s: float  # its wait in the steps that are not measured
    staleness_mean: float  # versions since a group's last token, when it is used
    staleness_max: int
    token_age_mean: float  # likewise, since each token
    busy_share: float  # of the volunteers' slots
    wasted_share: float  # of tokens, for any reason
    stale_share_short: float  # of the shorter half of the groups, those that went stale
    stale_share_long: float
    checked_share: float  # of replies
    checker_tokens_per_s: float  # that it is asked to read
    checker_load: float  # that, over what it can
    counts: dict[str, int]  # over the whole run

    @property
    def feeds_trainer(self) -> bool:
        return self.idle_share < MAX_IDLE_SHARE

    @property
    def bottleneck(self) -> str:
        if self.checker_load > 0.95:
            return "the checker"
        return TOO_FEW if self.busy_share > 0.7 else "the bound on staleness"


def forecast(scenario: Scenario, publisher: Member, homes: Sequence[Home], seed: int) -> Forecast:
    assert scenario.training
    return _Run(scenario, scenario.training, publisher, homes, seed).result()


class _HomeWay(Way):
    """Messages cross a home's queues, no faster than one TCP flow, and wait out bursts of loss."""

    def __init__(self, scenario: Scenario, publisher: Member, home: Home, gap_s: float) -> None:
        self._path = population.path_between(scenario, publisher, home.member)
        self._port: Port = population.port_of(scenario, home.member)
        self._up_flow, self._down_flow = (Queue(self._path.steady_bytes_per_s, 0) for _ in "ud")
        self._delays_s, self._gap_s, self._had_at = home.delays_s, gap_s, -math.inf

    def to_gateway(self, tokens: int, now: float) -> float:
        return self._cross(self._port.up, self._up_flow, tokens * _REPLY_TOKEN_BYTES, now)

    def from_gateway(self, tokens: int, now: float) -> float:
        return self._cross(self._port.down, self._down_flow, tokens * _PROMPT_TOKEN_BYTES, now)

    def _cross(self, line: Queue, flow: Queue, size_bytes: int, now: float) -> float:
        drops_from, drops_until = self._port.next_drop(now)
        now = drops_until + self._path.rtt_s if drops_from < now else now
        return max(line.add(size_bytes, now), flow.add(size_bytes, now)) + self._path.rtt_s / 2

    def has_at(self, version: int, now: float) -> float:
        """If versions come faster than its link can take them, it falls behind."""
        delay_s = self._delays_s[(version - 1) % len(self._delays_s)]
        self._had_at = max(now + delay_s, self._had_at + self._gap_s)
        return self._had_at


class _Run:
    def __init__(
        self,
        scenario: Scenario,
        training: Training,
        publisher: Member,
        homes: Sequence[Home],
        seed: int,
    ) -> None:
        self._scenario, self._training = scenario, training
        slowest = min(kind.tokens_per_s for kind in training.volunteers)
        self._grain = max(
            min(int(slowest * STALL_S / 2), training.reply_tokens // _LEAST_GRAINS), 1
        )
        self._gateway = gateway = SimGateway(
            Policy(training.check),
            seed,
            grain=self._grain,
            lengths=self._lengths,
            prompt_tokens=training.prompt_tokens,
            checker_tokens_per_s=training.checker_tokens_per_s,
        )
        most = -(-training.max_tokens // self._grain)
        self._client = SimClient(
            gateway, training.max_staleness, n=training.choices, max_tokens=most
        )
        gateway.on_credit, self._env = self._credit, gateway.env
        self._sums, self._counts = Counter[str](), Counter[str]()
        self._used: list[tuple[int, int]] = []  # each group's tokens and staleness
        self._cheats: set[str] = set()
        patch_bytes = fmean(map(scenario.patch_bytes, range(1, scenario.versions + 1)))
        members = [home.member for home in homes]
        uplinks_s = max(population.limits_s(patch_bytes, [publisher], members).values())
        kinds = [(kind, kind.share) for kind in training.volunteers]
        dealt = population.deal(kinds, training.volunteers[-1], len(homes), gateway.rng)
        for home, kind in zip(homes, dealt, strict=True):
            gap_s = max(uplinks_s, patch_bytes / home.member.down_bytes_per_s)
            way = _HomeWay(scenario, publisher, home, min(gap_s, *home.delays_s))
            self._env.process(self._come_and_go(kind, way, home.joins_at))
        self._env.process(self._watch())

    def _lengths(self, request: Generation) -> list[int]:
        lengths = self._training.lengths(request.seed or 0)
        return [max(round(length / self._grain), 1) for length in lengths]

    def _come_and_go(self, kind: MachineClass, way: Way, joins_at: float) -> Process:
        env, rng, training = self._env, self._gateway.rng, self._training
        yield env.timeout(joins_at)
        while True:
            machine = Machine(
                tokens_per_s=kind.tokens_per_s / self._grain,
                slots=kind.slots,
                load_s=self._scenario.apply,
                first_token_s=training.prompt_tokens / kind.prompt_tokens_per_s,
                cheats=rng.random() < training.cheats,
            )
            volunteer = self._gateway.join(machine, way)
            leaves_at = env.now + (
                rng.expovariate(1 / training.stay) if training.stay else math.inf
            )
            if machine.cheats:
                self._cheats.add(volunteer.id)
            while env.now < leaves_at and not volunteer.is_barred:
                yield env.timeout(min(leaves_at - env.now + 1e-6, _LINK_TIMEOUT_S))
            self._counts["dropped" if volunteer.is_barred else "left"] += 1
            self._gateway.leave(volunteer, rng.choice((0, _LINK_TIMEOUT_S)))

    def _watch(self) -> Process:
        while True:
            yield self._env.timeout(max(self._scenario.interval / _LOOKS, 0.1))
            volunteers = self._gateway.volunteers.values()
            self._sums["used_slots"] += sum(each.used_slots for each in volunteers)
            self._sums["slots"] += sum(each.machine.slots for each in volunteers)

    def _credit(self, credit: events.Credit) -> None:
        self._sums["returned"] += credit.tokens
        self._counts["from_cheats"] += credit.volunteer in self._cheats

    def _train(self, batches: Batches, steps: int) -> Process:
        env, interval_s = self._env, self._scenario.interval
        for _ in range(steps):
            asked_at = env.now
            while (batch := batches.poll(env.now)) is None:
                if env.now - asked_at > _GIVE_UP_S:
                    raise Unavailable("the volunteers made no batch in 6 simulated hours; add more")
                yield env.timeout(min(max(interval_s, env.now - asked_at) / 100, 1))
            head = self._gateway.head
            self._used += ((len(g.rollouts[0].versions), head - g.version) for g in batch)
            yield env.timeout(interval_s)
            progress.get()("simulating training", self._gateway.publish(), self._training.steps)

    def _totals(self) -> Counter[str]:
        """Sums since the start. `lost` are the tokens of jobs that ended without being returned."""
        dispatcher = self._gateway.dispatcher
        in_jobs = sum(job.token_count for job in dispatcher.board.jobs.values())
        lost = dispatcher.counts["tokens"] - in_jobs - self._sums["returned"]
        return self._sums + dispatcher.counts + Counter(lost=lost, read=self._gateway.read_tokens)

    def result(self) -> Forecast:
        env, training, client = self._env, self._training, self._client
        batches = Batches(client, itertools.count(), training.batch)
        env.run(env.process(self._train(batches, training.steps // 3)))
        began_at, before, warm_up = env.now, self._totals(), client.tally.take()
        self._used.clear()
        client.stale_tokens.clear()
        env.run(env.process(self._train(batches, steps := training.steps - training.steps // 3)))
        took_s, sums, figures = env.now - began_at, self._totals() - before, client.tally.take()

        (used, staleness), stale = zip(*self._used, strict=True), client.stale_tokens
        wasted, middle = sums["lost"] + sum(stale), median([*used, *stale])

        def stale_share(*, is_long: bool) -> float:
            dropped, kept = (sum((n > middle) == is_long for n in each) for each in (stale, used))
            return dropped / max(dropped + kept, 1)

        dispatcher = self._gateway.dispatcher
        counts = {name: dispatcher.counts[name] for name in ("replies", "refused")}
        counts["moved"] = dispatcher.counts["jobs"] - counts["replies"] - len(dispatcher.board.jobs)
        return Forecast(
            rollouts_per_hour=len(used) * training.choices * 3600 / took_s,
            step_s=took_s / steps,
            idle_share=figures["wait_s"] / took_s,
            warm_up_idle_s=warm_up["wait_s"],
            staleness_mean=fmean(staleness),
            staleness_max=max(staleness),
            token_age_mean=figures["token_age_mean"],
            busy_share=sums["used_slots"] / max(sums["slots"], 1),
            wasted_share=wasted / (wasted + sum(used)),
            stale_share_short=stale_share(is_long=False),
            stale_share_long=stale_share(is_long=True),
            checked_share=figures["checked_share"],
            checker_tokens_per_s=sums["read"] / took_s,
            checker_load=sums["read"] / took_s / training.checker_tokens_per_s,
            counts=counts
            | {name: self._counts[name] for name in ("left", "dropped", "from_cheats")},
        )
