"""Runs of a scenario over several seeds and, in a sweep, over several values of one key."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from pulse_p2p.errors import BadInput
from pulse_p2p.sim import scenario as scenarios
from pulse_p2p.sim.results import Outcome, Result
from pulse_p2p.sim.scenario import Scenario

_HEADLINES = ("bound_s", "nat_bound_s", "p50_s", "p99_s", "last_s", "duplicate_ratio")
_HOME_VERSIONS = 5  # the newest: enough to show how sizes vary, and quick to simulate


@dataclass(frozen=True)
class Point:
    """One scenario, with an outcome for each seed."""

    value: str  # of the swept key
    scenario: Scenario
    outcomes: list[Outcome]

    @property
    def results(self) -> list[Result]:
        return [outcome.result for outcome in self.outcomes]

    def spread(self, figure: Callable[[Result], float]) -> tuple[float, float, float]:
        """The least, the mean and the greatest over the seeds."""
        values = [figure(result) for result in self.results]
        return min(values), fmean(values), max(values)

    def as_json(self) -> dict[str, object]:
        means = {key: fmean(getattr(r, key) for r in self.results) for key in _HEADLINES}
        stranded = max(result.stranded for result in self.results)
        return {"nodes": self.scenario.nodes, **means, "stranded": stranded, "runs": self.results}


@dataclass(frozen=True)
class Study:
    name: str
    swept: str | None
    points: list[Point]  # the first is the one shown in full

    def as_json(self) -> dict[str, object]:
        found = {"format": 1, "scenario": self.name, **self.points[0].as_json()}
        if self.swept:
            found["swept"] = self.swept
            found["sweep"] = [{"value": point.value, **point.as_json()} for point in self.points]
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
