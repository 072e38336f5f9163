"""Runs of a scenario over several seeds and, in a sweep, over several values of one key."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pulse_p2p.common.units import show_rate
from pulse_p2p.errors import BadInput
from pulse_p2p.sim import scenario as scenarios
from pulse_p2p.sim.results import Outcome, Result
from pulse_p2p.sim.scenario import Scenario

_HEADLINES = ("bound_s", "nat_bound_s", "p50_s", "p99_s", "last_s", "duplicate_ratio")
_HOME_VERSIONS = 5  # the newest: enough to show how sizes vary, and quick to simulate
_PRECISION, _MAX_TRIES = 1.1, 12
_SEARCHABLE: dict[str, tuple[Callable[[Scenario], float], Callable[[float], str]]] = {
    # Where a search starts, and how to write a value.
    "publisher.up": (lambda s: s.publisher.up, show_rate),
    "up": (lambda s: min(line.up for line in s.lines), show_rate),
    "down": (lambda s: min(line.down for line in s.lines), show_rate),
    "interval": (lambda s: s.interval, lambda seconds: f"{float(f'{seconds:.3g}'):g} s"),
}


@dataclass(frozen=True)
class Point:
    """One scenario, with an outcome for each seed."""

    value: str  # of the swept key
    scenario: Scenario
    outcomes: list[Outcome]

    @property
    def results(self) -> list[Result]:
        return [outcome.result for outcome in self.outcomes]

    @property
    def keeps_up(self) -> bool:
        return all(verdict.keeps_up for result in self.results for verdict in result.verdicts)

    def spread(self, figure: Callable[[Result], float]) -> tuple[float, float, float]:
        """The least, the mean and the greatest over the seeds."""
        values = [figure(result) for result in self.results]
        return min(values), fmean(values), max(values)

    def as_json(self) -> dict[str, object]:
        means = {key: fmean(getattr(r, key) for r in self.results) for key in _HEADLINES}
        stranded = max(result.stranded for result in self.results)
        rest = {"keeps_up": self.keeps_up, "runs": self.results}
        return {"nodes": self.scenario.nodes, **means, "stranded": stranded} | rest


@dataclass(frozen=True)
class Study:
    name: str
    swept: str | None
    points: list[Point]  # the first is the one that the tables show in full
    is_search: bool = False  # for the least value that keeps up, which then comes first

    def in_order(self) -> list[Point]:
        """A search's points by their value, and a sweep's as they were given."""
        if not (self.is_search and self.swept):
            return self.points
        value_of = _SEARCHABLE[self.swept][0]
        return sorted(self.points, key=lambda point: value_of(point.scenario))

    def as_json(self) -> dict[str, object]:
        found = {"format": 1, "scenario": self.name, **self.points[0].as_json()}
        if self.swept:
            found["swept"] = self.swept
            found["sweep"] = [{"value": point.value, **point.as_json()} for point in self.points]
        if self.is_search:
            found["least"] = self.points[0].value if self.points[0].keeps_up else None
        return found


def study(
    name: str,
    overrides: Mapping[str, object],
    seeds: Sequence[int],
    sweep: str | None = None,
) -> Study:
    """`sweep` is written `loss=0%,1%,5%`. Every value is checked before anything is run."""
    swept, listed = assignment(sweep) if sweep is not None else (None, "")
    cases = [
        (value, scenarios.load(name, {**overrides, **({swept: value} if swept else {})}))
        for value in map(str.strip, listed.split(","))
    ]
    points = [Point(value, case, [Outcome(case, seed) for seed in seeds]) for value, case in cases]
    return Study(Path(name).stem, swept, points)


def search(name: str, overrides: Mapping[str, object], seeds: Sequence[int], key: str) -> Study:
    """Find the least value of `key` with which every class of link keeps up."""
    if key not in _SEARCHABLE:
        raise BadInput(f"--least takes one of {', '.join(_SEARCHABLE)}, and not {key!r}")
    start, show = _SEARCHABLE[key]
    tried: dict[float, Point] = {}
    low, high, value = 0.0, math.inf, start(scenarios.load(name, overrides))
    while high > _PRECISION * low and len(tried) < _MAX_TRIES:
        case = scenarios.load(name, {**overrides, key: show(value)})
        point = tried[value] = Point(show(value), case, [Outcome(case, seed) for seed in seeds])
        before_s = tried[low].spread(lambda r: r.p99_s)[1] if low else math.inf
        low, high = (low, value) if point.keeps_up else (value, high)
        is_no_better = point.spread(lambda r: r.p99_s)[1] > before_s / _PRECISION
        if high == math.inf and is_no_better and key != "interval":
            break  # something else is the bottleneck
        value = 4 * low if high == math.inf else math.sqrt(low * high) if low else high / 4
    first = low if high == math.inf else high
    points = [tried[first], *(tried[value] for value in sorted(tried) if value != first)]
    return Study(Path(name).stem, key, points, is_search=True)


def assignment(text: str) -> tuple[str, str]:
    key, _, value = map(str.strip, text.partition("="))
    if not key or not value:
        raise BadInput(f"{text!r} is not KEY=VALUE; write it like loss=1%")
    return key, value


def sizes_from_home(path: Path) -> dict[str, object]:
    """The keys that make a scenario replay a real run's newest patches."""
    from pulse_p2p.store.home import Home

    manifests = [manifest for manifest in Home(path).ledger.line.values() if manifest.patch]
    if not manifests:
        raise BadInput(f"{path} knows of no patch yet; publish two versions first")
    newest = manifests[-_HOME_VERSIONS:]
    return {
        "patches": [manifest.patch.size_bytes for manifest in newest if manifest.patch],
        "versions": len(newest),
        "weights": newest[-1].model_bytes,
        "base": newest[-1].base_bytes,
        "pulse_patch": None,
    }
