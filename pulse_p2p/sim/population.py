"""The nodes that a scenario and a seed give, and the physical bound on delivering to them."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from pulse_p2p.sim.lines import Line, Quality
from pulse_p2p.sim.link import Path
from pulse_p2p.sim.patterns import Profile, Spells
from pulse_p2p.sim.port import Port, Queue, VaryingQueue
from pulse_p2p.sim.scenario import Scenario

Nat = Literal["reachable", "punchable", "outbound-only"]
Conduct = Literal["honest", "lying", "stalling"]
T = TypeVar("T")
_PERFECT = Quality()
_REACHABLE = "the uplinks of reachable nodes"


@dataclass(frozen=True, slots=True)
class Member:
    up_bytes_per_s: float
    down_bytes_per_s: float
    region: int = 0
    nat: Nat = "reachable"
    conduct: Conduct = "honest"
    uploads: bool = True
    newcomer: bool = False
    has_origin: bool = False  # in its cache
    line: Quality = _PERFECT
    phase: float = 0.0  # how far it starts into each of its line's patterns, from 0 to 1

    def offset_s(self, pattern: Profile | Spells | None) -> float:
        return self.phase * pattern.period_s if pattern else 0.0

    @property
    def is_reachable(self) -> bool:
        return self.nat == "reachable"

    def can_link(self, other: "Member") -> bool:
        """One side must accept connections, or both NATs must let a hole be punched."""
        return "reachable" in (self.nat, other.nat) or self.nat == other.nat == "punchable"


def deal(shares: Sequence[tuple[T, float]], rest: T, count: int, rng: random.Random) -> list[T]:
    """Shares are exact; only who gets what is random."""
    hand: list[T] = []
    total = 0.0
    for value, share in shares:
        total += share
        hand += [value] * (min(round(total * count), count) - len(hand))
    hand += [rest] * (count - len(hand))
    rng.shuffle(hand)
    return hand


def draw(scenario: Scenario, rng: random.Random) -> list[Member]:
    """The publisher, then the nodes."""

    def dealt(shares: Sequence[tuple[T, float]], rest: T) -> list[T]:
        return deal(shares, rest, scenario.nodes, rng)

    s = scenario
    lines = dealt([(line, line.share) for line in s.lines], s.lines[-1])
    regions = dealt([(region, 1 / s.regions) for region in range(s.regions)], 0)
    nats: list[Nat]
    nats = dealt([("outbound-only", s.outbound_only), ("punchable", s.punchable)], "reachable")
    conducts: list[Conduct] = dealt([("lying", s.lying), ("stalling", s.stalling)], "honest")
    uploads = dealt([(False, s.download_only)], True)
    newcomers = dealt([(True, s.newcomers)], False)
    cached = dealt([(True, s.origin_cached)], False) if s.origin_cached else [False] * s.nodes
    traits = zip(lines, regions, nats, conducts, uploads, newcomers, cached, strict=True)

    def member(line: Line, *rest: Any) -> Member:
        phase = rng.random() if line.changes_over_time else 0.0
        return replace(Member(line.up, line.down, *rest), line=line, phase=phase)

    return [member(s.publisher), *(member(*each) for each in traits)]


def port_of(scenario: Scenario, member: Member) -> Port:
    buffer_s, bursts = member.line.buffer or scenario.buffer, member.line.loss_bursts.spells
    rates = member.up_bytes_per_s, member.down_bytes_per_s
    up, down = (
        VaryingQueue(rate, buffer_s, p, member.offset_s(p)) if p else Queue(rate, buffer_s)
        for rate, p in zip(rates, member.line.profiles, strict=True)
    )
    return Port(up, down, bursts, member.offset_s(bursts))


def rtt_s(scenario: Scenario, a: Member, b: Member) -> float:
    """Regions lie on a ring: the least RTT within one, and the greatest across the ring."""
    steps = abs(a.region - b.region)
    distance = min(steps, scenario.regions - steps) / max(1, scenario.regions // 2)
    between_s = scenario.rtt.low_s + distance * (scenario.rtt.high_s - scenario.rtt.low_s)
    return a.line.latency + between_s + b.line.latency


def path_between(scenario: Scenario, a: Member, b: Member) -> Path:
    loss = 1 - (1 - scenario.loss) * (1 - a.line.loss) * (1 - b.line.loss)
    return Path(rtt_s(scenario, a, b), scenario.jitter, loss, scenario.tcp)


def limits_s(
    size_bytes: float, seeds: Sequence[Member], peers: Sequence[Member]
) -> dict[str, float]:
    """The least time in which each group of uplinks can bring `size_bytes` to all `peers`."""
    # Only reachable nodes can send to outbound-only ones.
    reachable = [member for member in (*seeds, *peers) if member.is_reachable]
    hidden_count = sum(peer.nat == "outbound-only" for peer in peers)
    return {
        "the publisher's uplink": size_bytes / _uplink(seeds),
        "all uplinks together": size_bytes * len(peers) / _uplink([*seeds, *peers]),
        _REACHABLE: size_bytes * hidden_count / (_uplink(reachable) or math.inf),  # or by relay
    }


def bound_s(size_bytes: float, seeds: Sequence[Member], peers: Sequence[Member]) -> float:
    """T: no swarm can bring `size_bytes` from `seeds` to all `peers` sooner."""
    uplinks_s = limits_s(size_bytes, seeds, peers) | {_REACHABLE: 0}
    return max(*uplinks_s.values(), size_bytes / min(peer.down_bytes_per_s for peer in peers))


def nat_bound_s(size_bytes: float, seeds: Sequence[Member], peers: Sequence[Member]) -> float:
    """A tighter T, given the NATs."""
    return max(bound_s(size_bytes, seeds, peers), limits_s(size_bytes, seeds, peers)[_REACHABLE])


def _uplink(members: Sequence[Member]) -> float:
    return sum(m.up_bytes_per_s for m in members if m.uploads and m.conduct == "honest")
