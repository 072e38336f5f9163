"""Whether each class of link keeps up with a run, and what limits it.

A class keeps up if 99% of its nodes have each version before the next one is announced, and can
apply it in that time too. Applying overlaps the next download, so the two times are not added.
"""

import math
from collections.abc import Sequence

import msgspec

from pulse_p2p.common.units import show_rate
from pulse_p2p.sim import population
from pulse_p2p.sim.population import Member
from pulse_p2p.sim.scenario import Scenario

_UNEXPLAINED = 4.0  # times the slowest link's limit; beyond it, the links' rates are not the cause


class Verdict(msgspec.Struct, frozen=True):
    name: str
    count: int
    p99_s: float | None  # None if some never got a version
    keeps_up: bool
    bottleneck: str


def class_of(member: Member) -> str:
    return f"{show_rate(member.up_bytes_per_s)} up, {show_rate(member.down_bytes_per_s)} down"


def judge(
    scenario: Scenario,
    size_bytes: float,
    publisher: Member,
    times_s: Sequence[tuple[Member, Sequence[float]]],
) -> list[Verdict]:
    """`times_s` has each honest node, and how long it took to get each version."""
    members = [member for member, _ in times_s]
    shared_limits_s = population.limits_s(size_bytes, [publisher], members)
    verdicts = []
    slowest_first = sorted(members, key=lambda m: (m.up_bytes_per_s, m.down_bytes_per_s))
    for name, example in {class_of(member): member for member in slowest_first}.items():
        nodes = [times for member, times in times_s if class_of(member) == name]
        ranked = sorted(time for times in nodes for time in times)
        p99_s = ranked[math.ceil(0.99 * len(ranked)) - 1]
        limits_s = shared_limits_s | {"its downlink": size_bytes / example.down_bytes_per_s}
        bottleneck = max(limits_s, key=limits_s.__getitem__)
        if p99_s == math.inf:
            bottleneck = "too few nodes accept connections"
        elif scenario.apply > p99_s:
            bottleneck = "applying a patch"
        elif p99_s > _UNEXPLAINED * limits_s[bottleneck]:
            bottleneck = "round trips, loss or faults"
        keeps_up = max(p99_s, scenario.apply) <= scenario.interval
        time_s = None if p99_s == math.inf else p99_s
        verdicts.append(Verdict(name, len(nodes), time_s, keeps_up, bottleneck))
    return verdicts
