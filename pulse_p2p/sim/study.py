"""Runs of a scenario over several seeds and, in a sweep, over several values of one key."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from pulse_p2p.common.units import show_rate
from pulse_p2p.errors import BadInput
from pulse_p2p.sim import scenario as scenarios
from pulse_p2p.sim.results import Outcome, Result
from pulse_p2p.sim.scenario import Scenario
from pulse_p2p.sim.work import TOO_FEW, Forecast

_HEADLINES = ("bound_s", "nat_bound_s", "p50_s", "p99_s", "last_s", "duplicate_ratio")
_TRAINING_FIGURES = [key for key in Forecast.__struct_fields__ if key != "counts"]
_HOME_VERSIONS = 5  # the newest: enough to show how sizes vary, and quick to simulate
_MAX_TRIES = 12


class _Searchable(NamedTuple):
    value: Callable[[Scenario], float]
    show: Callable[[float], str]
    stride: float = 4  # the factor between tries, until the answer lies between two
    precision: float = 1.1


_SEARCHABLE = {
    "publisher.up": _Searchable(lambda s: s.publisher.up, show_rate),
    "up": _Searchable(lambda s: min(line.up for line in s.lines), show_rate),
    "down": _Searchable(lambda s: min(line.down for line in s.lines), show_rate),
    "interval": _Searchable(lambda s: s.interval, lambda time_s: f"{float(f'{time_s:.3g}'):g} s"),
    "nodes": _Searchable(lambda s: s.nodes, lambda count: f"{count:.0f}", 1.1, 1.06),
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

    @property
    def forecasts(self) -> list[Forecast]:
        return [result.training for result in self.results if result.training]

    @property
    def feeds_trainer(self) -> bool:
        return all(forecast.feeds_trainer for forecast in self.forecasts)

    def meets_aim_of(self, key: str | None) -> bool:
        """More nodes are for the trainer's sake, and all else is for delivery's."""
        return self.feeds_trainer if key == "nodes" else self.keeps_up

    def spread(self, figure: Callable[[Result], float]) -> tuple[float, float, float]:
        """The least, the mean and the greatest over the seeds."""
        values = [figure(result) for result in self.results]
        return min(values), fmean(values), max(values)

    def as_json(self) -> dict[str, object]:
        means = {key: fmean(getattr(r, key) for r in self.results) for key in _HEADLINES}
        stranded = max(result.stranded for result in self.results)
        rest: dict[str, object] = {"keeps_up": self.keeps_up, "runs": self.results}
        if forecasts := self.forecasts:
            figures = {key: fmean(getattr(f, key) for f in forecasts) for key in _TRAINING_FIGURES}
            rest["training"] = figures | {"feeds_trainer": self.feeds_trainer}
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
        value_of = _SEARCHABLE[self.swept].value
        return sorted(self.points, key=lambda point: value_of(point.scenario))

    def as_json(self) -> dict[str, object]:
        found = {"format": 1, "scenario": self.name, **self.points[0].as_json()}
        if self.swept:
            found["swept"] = self.swept
            found["sweep"] = [{"value": point.value, **point.as_json()} for point in self.points]
        if self.is_search:
            best = self.points[0]
            found["least"] = best.value if best.meets_aim_of(self.swept) else None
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
    """Find the least value of `key` with which every class of link keeps up.

    For `nodes`, find how many volunteers keep the trainer fed.
    """
    if key not in _SEARCHABLE:
        raise BadInput(f"--least takes one of {', '.join(_SEARCHABLE)}, and not {key!r}")
    (value_of, show, stride, precision), given = _SEARCHABLE[key], scenarios.load(name, overrides)
    low, high, value = 0.0, math.inf, value_of(given)
    if key == "nodes":
        if not given.training:
            raise BadInput("--least nodes needs a [training] table, as in the preset training-8b")
        value = math.ceil(given.training.volunteers_for(given.interval))
    tried: dict[float, Point] = {}
    while high > precision * low and value and value not in tried and len(tried) < _MAX_TRIES:
        case = scenarios.load(name, {**overrides, key: show(value)})
        point = tried[value] = Point(show(value), case, [Outcome(case, seed) for seed in seeds])
        is_no_better = low and not _is_better(point, tried[low], key)
        low, high = (low, value) if point.meets_aim_of(key) else (value, high)
        if high == math.inf and is_no_better:
            break  # something else is the bottleneck
        value = stride * low if high == math.inf else math.sqrt(low * high) or high / stride
        if key == "nodes":
            value = math.ceil(value) if high == math.inf else math.floor(value)
    first = low if high == math.inf else high
    points = [tried[first], *(tried[value] for value in sorted(tried) if value != first)]
    return Study(Path(name).stem, key, points, is_search=True)


def _is_better(point: Point, before: Point, key: str) -> bool:
    if key == "nodes":
        return all(forecast.bottleneck == TOO_FEW for forecast in point.forecasts)
    p99_s, before_s = (each.spread(lambda r: r.p99_s)[1] for each in (point, before))
    return key == "interval" or p99_s <= before_s / _SEARCHABLE[key].precision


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
