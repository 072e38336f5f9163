"""What one run showed. Only honest nodes are counted, and the publisher is not a node."""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean

import msgspec

from pulse_p2p.common.units import show_rate
from pulse_p2p.errors import Unavailable
from pulse_p2p.sim import baselines, population, swarm, verdicts, work
from pulse_p2p.sim.run import model_bytes
from pulse_p2p.sim.scenario import Scenario
from pulse_p2p.sim.swarm import Trace

MONTH_S = 30 * 86400
SWARM = "this swarm"


class Times(msgspec.Struct, frozen=True):
    p50_s: float
    p99_s: float
    last_s: float

    @classmethod
    def of(cls, times_s: Sequence[float]) -> "Times":
        ranked = sorted(times_s)
        return cls(*(ranked[math.ceil(share * len(ranked)) - 1] for share in (0.5, 0.99, 1)))


class Delivery(msgspec.Struct, frozen=True):
    """One way to bring a version to every node."""

    name: str
    size_bytes: float
    times: Times
    publisher_bytes_per_month: float


class Join(msgspec.Struct, frozen=True):
    """How long newcomers took to hold the base."""

    bound_s: float
    nat_bound_s: float
    times: Times
    # With an origin, the slowest of those who had it cached, and of those who had to download it.
    cached_last_s: float | None = None
    over_own_download: float | None = None  # its time, over the origin's on its downlink alone


class Role(msgspec.Struct, frozen=True):
    """A month's traffic for one such node, bases apart."""

    name: str
    count: int
    up_bytes_per_month: float
    down_bytes_per_month: float


class Result(msgspec.Struct, frozen=True, kw_only=True):
    seed: int
    nodes: int
    bound_s: float
    nat_bound_s: float
    p50_s: float
    p99_s: float
    last_s: float
    duplicate_ratio: float
    control_ratio: float
    stranded: int  # nodes that never got everything; what they lack is in none of the times
    last_by_version_s: list[float]
    join: Join | None
    roles: list[Role]
    deliveries: list[Delivery]
    verdicts: list[verdicts.Verdict]
    training: work.Forecast | None


class Outcome:
    """A run of a scenario with one seed."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.scenario, self.seed = scenario, seed
        self.publisher, *others = swarm.run(scenario, seed)
        self.nodes = [trace for trace in others if trace.member.conduct == "honest"]
        self._versions = range(1, scenario.versions + 1)
        self._patch_bytes = fmean(map(scenario.patch_bytes, self._versions))
        self._arrivals = [
            list(accumulate((node.completed_at.get(v, math.inf) for v in self._versions), max))
            for node in self.nodes
        ]
        self._times_by_version = [
            [at - done * scenario.interval for at in arrivals if at < math.inf]
            for done, arrivals in enumerate(zip(*self._arrivals, strict=True))
        ]
        self.times_s = sorted(time for times in self._times_by_version for time in times)
        if not self.times_s:
            raise Unavailable(f"with seed {seed}, no honest node ever reached the publisher")
        self.result = self._sum_up()

    def lag(self) -> list[tuple[float, float]]:
        """Each time that the mean lag changes, and its new value in versions not yet applied."""
        s = self.scenario
        steps = [((version - 1) * s.interval, 1.0) for version in self._versions]
        for node, arrivals in zip(self.nodes, self._arrivals, strict=True):
            applied_at = node.completed_at.get(0, math.inf if node.member.newcomer else 0)
            for at in arrivals:
                applied_at = max(applied_at, at + s.apply)  # patches that wait share one pass
                steps.append((applied_at, -1 / len(self.nodes)))
        steps = sorted(step for step in steps if step[0] < math.inf)
        lags = accumulate(change for _, change in steps)
        return [(at, max(0.0, lag)) for (at, _), lag in zip(steps, lags, strict=True)]

    def by_role(self) -> dict[str, list[Trace]]:
        roles = {"publisher": [self.publisher]}
        for node in sorted(self.nodes, key=lambda node: node.member.up_bytes_per_s):
            uplink = f"{show_rate(node.member.up_bytes_per_s)} up"
            roles.setdefault(uplink if node.member.uploads else "download only", []).append(node)
        return roles

    def _sum_up(self) -> Result:
        seeds, members = [self.publisher.member], [node.member for node in self.nodes]
        tallies, times = [node.tally for node in self.nodes], Times.of(self.times_s)
        useful_bytes = sum(tally.useful_bytes for tally in tallies)
        roles = [self._role(name, traces) for name, traces in self.by_role().items()]
        ours = Delivery(SWARM, self._patch_bytes, times, roles[0].up_bytes_per_month)
        return Result(
            seed=self.seed,
            nodes=self.scenario.nodes,
            bound_s=population.bound_s(self._patch_bytes, seeds, members),
            nat_bound_s=population.nat_bound_s(self._patch_bytes, seeds, members),
            **msgspec.structs.asdict(times),
            duplicate_ratio=sum(tally.duplicate_bytes for tally in tallies) / useful_bytes,
            control_ratio=sum(tally.control_bytes for tally in tallies) / useful_bytes,
            stranded=sum(
                len(node.completed_at) < len(self._versions) + node.member.newcomer
                for node in self.nodes
            ),
            last_by_version_s=[max(times) for times in self._times_by_version if times],
            join=self._join(),
            roles=roles,
            deliveries=[*self._baselines(), ours],
            verdicts=self._verdicts(),
            training=self._training(),
        )

    def _training(self) -> work.Forecast | None:
        if not self.scenario.training:
            return None
        return work.forecast(self.scenario, self.publisher.member, self.homes(), self.seed)

    def homes(self) -> list[work.Home]:
        """The nodes that got every version. A newcomer's patches count only once it has joined."""
        homes, usual_s = [], Times.of(self.times_s).p50_s
        announced_at = [done * self.scenario.interval for done in range(self.scenario.versions)]
        for node, arrivals in zip(self.nodes, self._arrivals, strict=True):
            joined_at, times = node.completed_at.get(0, 0), zip(arrivals, announced_at, strict=True)
            delays_s = [at - since for at, since in times if since >= joined_at]
            if arrivals[-1] < math.inf:
                homes.append(work.Home(node.member, delays_s or [usual_s], joined_at))
        if not homes:
            raise Unavailable(f"with seed {self.seed}, no node got every version, so none can work")
        return homes

    def _verdicts(self) -> list[verdicts.Verdict]:
        """A newcomer's patches wait for its base, so it counts only if there are no others."""
        s = self.scenario
        nodes = [
            (node.member, [at - done * s.interval for done, at in enumerate(arrivals)])
            for node, arrivals in zip(self.nodes, self._arrivals, strict=True)
        ]
        founders = [node for node in nodes if not node[0].newcomer]
        return verdicts.judge(s, self._patch_bytes, self.publisher.member, founders or nodes)

    def _join(self) -> Join | None:
        joined = [(n.member, n.completed_at[0]) for n in self.nodes if 0 in n.completed_at]
        if not joined:
            return None
        members = [node.member for node in (self.publisher, *self.nodes)]
        seeds = [member for member in members if not member.newcomer]
        problem = (self.scenario.base_bytes, seeds, [m for m in members if m.newcomer])
        bounds_s = population.bound_s(*problem), population.nat_bound_s(*problem)
        origin_bytes = model_bytes(self.scenario.base_bytes)
        ratios = [at * m.down_bytes_per_s / origin_bytes for m, at in joined if not m.has_origin]
        cached_last_s = max((at for member, at in joined if member.has_origin), default=None)
        worst_ratio = max(ratios, default=None) if self.scenario.origin_patch else None
        return Join(*bounds_s, Times.of([at for _, at in joined]), cached_last_s, worst_ratio)

    def _role(self, name: str, traces: list[Trace]) -> Role:
        """A swarm that falls behind takes longer than the run, and so sends less in a month."""
        s = self.scenario
        ended_at = max(at for arrivals in self._arrivals for at in (0, *arrivals) if at < math.inf)
        months = max(s.versions * s.interval, ended_at) / MONTH_S
        up_bytes = fmean(trace.sent_bytes * trace.tally.patch_share_up for trace in traces)
        down_bytes = fmean(trace.received_bytes * trace.tally.patch_share_down for trace in traces)
        return Role(name, len(traces), up_bytes / months, down_bytes / months)

    def _baselines(self) -> list[Delivery]:
        s, root, members = self.scenario, self.publisher.member, [n.member for n in self.nodes]

        def in_a_month(bytes_per_version: float) -> float:
            return MONTH_S * min(bytes_per_version / s.interval, root.up_bytes_per_s)

        pulse_bytes = s.pulse_patch or baselines.PULSE_FACTOR * self._patch_bytes
        found = []
        for name, size_bytes in (("full weights", s.weights), ("PULSE patch", pulse_bytes)):
            if size_bytes:
                times = Times.of(baselines.one_server(s, root, members, size_bytes))
                sent_bytes = in_a_month(len(members) * size_bytes)
                found.append(Delivery(f"{name}, one server", int(size_bytes), times, sent_bytes))
        tree = baselines.relay_tree(s, root, members, self._patch_bytes)
        sent_bytes = in_a_month(tree.root_children * self._patch_bytes)
        found.append(Delivery("relay tree", self._patch_bytes, Times.of(tree.times_s), sent_bytes))
        return found
