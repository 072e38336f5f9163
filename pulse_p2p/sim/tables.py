"""A study in words and tables, for the terminal and the report alike. Figures are seeds' means."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from pulse_p2p.common.units import show_bytes, show_duration
from pulse_p2p.sim.results import Delivery, Role, Times
from pulse_p2p.sim.study import Point, Study

_WHOLE, _TENTHS, _SHARE = "{:,.0f}".format, "{:.1f}".format, "{:.1%}".format
_TRAINING_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "rollouts an hour": ("rollouts_per_hour", _WHOLE),
    "a step takes": ("step_s", show_duration),
    "the trainer is idle": ("idle_share", _SHARE),
    "its wait in the first third": ("warm_up_idle_s", show_duration),
    "staleness in versions, mean": ("staleness_mean", _TENTHS),
    "staleness, most": ("staleness_max", _WHOLE),
    "a token's age in versions, mean": ("token_age_mean", _TENTHS),
    "volunteers are busy": ("busy_share", _SHARE),
    "tokens thrown away": ("wasted_share", _SHARE),
    "short groups that go stale": ("stale_share_short", _SHARE),
    "long groups that go stale": ("stale_share_long", _SHARE),
    "replies checked": ("checked_share", _SHARE),
    "the checker's tokens a second": ("checker_tokens_per_s", _WHOLE),
    "the checker's load": ("checker_load", _SHARE),
}


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header


def conditions(study: Study) -> str:
    point = study.points[0]
    s, seeds = point.scenario, len(point.outcomes)
    rtt = " to ".join(map(show_duration, dict.fromkeys((s.rtt.low_s, s.rtt.high_s))))
    patch_bytes = point.results[0].deliveries[-1].size_bytes
    has_own = any(e.latency or e.loss or e.loss_bursts.share for e in (s.publisher, *s.lines))
    facts = [
        _count(s.nodes, "node"),
        f"{_count(s.versions, 'version')} of {show_bytes(patch_bytes)}",
        f"one every {show_duration(s.interval)}",
        f"RTT {rtt}",
        f"{100 * s.loss:g}% loss" + " besides each line's own latency and loss" * has_own,
        "Reno" if s.tcp == "reno" else s.tcp.upper(),
        _count(seeds, "seed") if seeds > 1 else f"seed {point.outcomes[0].seed}",
    ]
    return ", ".join(facts)


def conclusion(study: Study) -> str:
    if not (point := study.points[0]).forecasts:
        return _of_delivery(study)
    worst = max(point.forecasts, key=lambda forecast: forecast.idle_share)
    waits = f"The trainer waits {worst.idle_share:.1%} of the time."
    waits += "" if worst.feeds_trainer else f" What holds it back is: {worst.bottleneck}."
    if not (study.is_search and study.swept == "nodes"):
        return f"{_of_delivery(study)} {waits}"
    if worst.feeds_trainer:
        return (
            f"The fewest nodes that were found to keep the trainer fed are {point.value}. {waits}"
        )
    return f"Raising nodes is not enough to keep the trainer fed, even to {point.value}. {waits}"


def _of_delivery(study: Study) -> str:
    point = study.points[0]
    behind = _behind(point)
    limit = f"The bottleneck is: {_bottlenecks(behind)}."
    if study.is_search and behind:
        return f"Raising {study.swept} is not enough to keep up, even to {point.value}. {limit}"
    if study.is_search:
        return f"The least {study.swept} that was found to keep up is {point.value}."
    case = f"With {study.swept} = {point.value}, " if study.swept else ""
    if behind:
        return f"{case}{_count(len(behind), 'kind')} of link cannot keep up. {limit}"
    return f"{case}{'every' if case else 'Every'} kind of link keeps up."


def warnings(study: Study) -> list[str]:
    found = []
    for point in study.points:
        s, case = point.scenario, f"With {study.swept} = {point.value}: " if study.swept else ""
        if stranded := max(result.stranded for result in point.results):
            found.append(
                f"{case}{_count(stranded, 'node')} never got everything, and the times leave that "
                "out. The swarm needs more nodes that accept connections."
            )
        if point.spread(lambda r: r.p50_s)[1] > s.interval and not study.is_search:
            found.append(f"{case}Delivery takes longer than the interval between versions.")
    return found


def tables(study: Study) -> list[Table]:
    point = study.points[0]
    found = [_verdicts(point), _delivery(point), _comparison(point), _traffic(point)]
    return [*found, _sweep(study)] if study.swept else found


def training(study: Study) -> list[Table]:
    """A column for each point, if the scenario trains."""
    points = study.in_order()
    if not all(point.forecasts for point in points):
        return []
    rows = [[study.swept or "", *(point.value or "forecast" for point in points)]]
    for name, (key, show) in _TRAINING_ROWS.items():
        means = (fmean(getattr(each, key) for each in point.forecasts) for point in points)
        rows.append([name, *map(show, means)])
    return [Table("Training, after the first third of its steps", rows)]


def _behind(point: Point) -> dict[str, str]:
    """The bottleneck of each kind of link that cannot keep up."""
    every = (verdict for result in point.results for verdict in result.verdicts)
    return {verdict.name: verdict.bottleneck for verdict in every if not verdict.keeps_up}


def _bottlenecks(behind: dict[str, str]) -> str:
    return "; ".join(dict.fromkeys(behind.values()))


def _verdicts(point: Point) -> Table:
    """Each class of link by its worst seed."""
    every = (verdict for result in point.results for verdict in result.verdicts)
    ranked = sorted(every, key=lambda verdict: verdict.p99_s or math.inf)
    worst = {v.name: v for v in (*point.results[0].verdicts, *ranked)}
    rows = [["", "count", "p99", "keeps up", "bottleneck"]]
    for v in worst.values():
        time = "never" if v.p99_s is None else show_duration(v.p99_s)
        rows.append([v.name, f"{v.count:,}", time, "yes" if v.keeps_up else "no", v.bottleneck])
    return Table(f"With a version every {show_duration(point.scenario.interval)}", rows)


def _delivery(point: Point) -> Table:
    def row(name: str, times_s: list[float], bound_s: float) -> list[str]:
        low, mean, high = min(times_s), fmean(times_s), max(times_s)
        spread = [f"{show_duration(low)} to {show_duration(high)}"] * several
        return [name, show_duration(mean), f"{mean / bound_s:.2f} T", *spread]

    several, bound_s = len(point.outcomes) > 1, point.spread(lambda r: r.bound_s)[1]
    rows = [["", "time", "of the bound", *["over the seeds"] * several]]
    rows.append(row("bound T", [r.bound_s for r in point.results], bound_s))
    if any(r.nat_bound_s > r.bound_s for r in point.results):
        rows.append(row("bound given the NATs", [r.nat_bound_s for r in point.results], bound_s))
    rows.append(row("p50", [r.p50_s for r in point.results], bound_s))
    rows.append(row("p99", [r.p99_s for r in point.results], bound_s))
    rows.append(row("last", [r.last_s for r in point.results], bound_s))
    if joins := [r.join for r in point.results if r.join]:
        base_bound_s = fmean(join.bound_s for join in joins)
        for name, times_s in {
            "base: bound T": [join.bound_s for join in joins],
            "base: bound given the NATs": [join.nat_bound_s for join in joins],
            "base: p50 newcomer": [join.times.p50_s for join in joins],
            "base: last newcomer": [join.times.last_s for join in joins],
            "base: last with the origin cached": [*filter(None, (j.cached_last_s for j in joins))],
        }.items():
            rows += [row(name, times_s, base_bound_s)] if times_s else []
    waste = point.spread(lambda r: r.duplicate_ratio)[1], point.spread(lambda r: r.control_ratio)[1]
    return Table(
        "From announcement to held ({:.1%} duplicates, {:.1%} control)".format(*waste), rows
    )


def _comparison(point: Point) -> Table:
    rows = [["", "size", "p50", "p99", "last", "publisher's month"]]
    same: tuple[Delivery, ...]
    for same in zip(*(result.deliveries for result in point.results), strict=True):
        sent = show_bytes(fmean(delivery.publisher_bytes_per_month for delivery in same))
        times = _mean_times([delivery.times for delivery in same])
        rows.append([same[0].name, show_bytes(same[0].size_bytes), *times, sent])
    return Table("Other ways, on the same links but with no faults", rows)


def _traffic(point: Point) -> Table:
    by_name: dict[str, list[Role]] = {}
    for role in (role for result in point.results for role in result.roles):
        by_name.setdefault(role.name, []).append(role)
    rows = [["", "count", "up", "down"]]
    for name, roles in by_name.items():
        up = show_bytes(fmean(role.up_bytes_per_month for role in roles))
        down = show_bytes(fmean(role.down_bytes_per_month for role in roles))
        rows.append([name, f"{fmean(role.count for role in roles):,.0f}", up, down])
    return Table("Each one's traffic in a month of versions", rows)


def _sweep(study: Study) -> Table:
    rows = [[str(study.swept), "bound T", "p50", "p99", "last", "duplicates", "keeps up"]]
    for point in study.in_order():
        bound_s, causes = point.spread(lambda r: r.bound_s)[1], _bottlenecks(_behind(point))
        keeps_up = f"no: {causes}" if causes else "yes"
        times = _mean_times([result.deliveries[-1].times for result in point.results])
        waste = f"{point.spread(lambda r: r.duplicate_ratio)[1]:.1%}"
        rows.append([point.value, show_duration(bound_s), *times, waste, keeps_up])
    return Table(f"Sweep over {study.swept}", rows)


def _mean_times(seeds: list[Times]) -> list[str]:
    columns = zip(*((times.p50_s, times.p99_s, times.last_s) for times in seeds), strict=True)
    return [show_duration(fmean(column)) for column in columns]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
