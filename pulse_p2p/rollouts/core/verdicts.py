"""When the evidence against a worker is enough to call it a cheat.

Arithmetic differs between machines, so no test is an equality. The verifier turns each token into
a `Reading`, and each test gives the reading a score that is negative on average if the worker is
honest. A test adds up its scores over all of a worker's replies, but never goes below zero (Page's
CUSUM), so honest work earns no credit that a worker could cheat on later.

Distances are in units of noise: how far BF16 arithmetic moves this model's logits. The verifier
measures that on some replies, and the `Judge` keeps the run's recent average.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

RECORD_TOKENS = 1000  # a worker has a record after this many; a cheat is caught well before

# A distance scores what it exceeds the allowance by, less a leak. Errors of any shape exceed 4 by
# at most a 16th of their mean square on average, so the leak forgives twice our own mean square.
_ALLOWANCE, _LEAK = 4.0, 0.125
_DISTANCE_LIMIT = 100.0
_LEAST_LEVER = 0.05  # the logprob of a nearly certain token is still rounded
_LIKELIHOOD_LIMIT = 20.0  # a fair sampler gets there at most once in e^20 tokens
_COLDEST = 4.0  # at a temperature of fewer noise units, noise passes for a higher one

# These three are shares of a test's limit.
_ALARM = 0.1  # from here, the noise of the reply itself is measured before it is judged
_DOUBT = 0.6  # from here, a reply that adds to the evidence is not returned
_MOST_PER_TOKEN = 0.7  # one token never convicts: rounding can send it to another expert

_LEAST_NOISE = 1e-4
_FIRST_MEASURED_TOKENS = 256
_MEASURED_TOKENS = 2048  # the average forgets older ones, as training changes the model
_MEASURE_EVERY = 32  # checks
_REMEMBERED = 256  # contexts for each test, and seeds for each worker
_REMEMBERED_WORKERS = 10_000


class Verdict(NamedTuple):
    """A reply may be returned only if it has neither a `fault` nor a `doubt`."""

    fault: str | None = None  # why its worker is to be dropped
    doubt: str | None = None
    has_record: bool = False


class Reading(NamedTuple):
    """One claimed token, beside what our copy of the model makes of its position."""

    context: int  # a hash of the tokens up to and including this one
    gap: float  # between the claimed logprob and ours
    lever: float  # how far that logprob moves for a unit of noise in every logit
    noise: float | None  # at this position, if it was measured
    margin: float = 0.0  # how far our logits must move for the sampler to give this token
    temperature: float = 0.0
    # The log of how much likelier the token is than from a fair sampler, if the worker...
    colder: float = 0.0  # ...lowers the temperature
    hotter: float = 0.0  # ...raises it
    cut: float = 0.0  # ...now and then forces an end token


class Sample(NamedTuple):
    """The readings of one choice. Choices with the same `seed` share their random draws."""

    seed: int | None  # None for a prompt that was only scored
    readings: Sequence[Reading]


class _Test(NamedTuple):
    fault: str
    limit: float
    score: Callable[[Reading, float], float]
    is_of_chance: bool = False  # an honest worker's scores come from its draws, not from rounding


def _distance_test(fault: str, distance: Callable[[Reading], float]) -> _Test:
    def score(reading: Reading, noise: float) -> float:
        # A token that was nearly certain shows little, so it also forgives little.
        leak = _LEAK * reading.lever / (reading.lever + _LEAST_LEVER)
        return max(distance(reading) / noise - _ALLOWANCE, 0) - leak

    return _Test(fault, _DISTANCE_LIMIT, score)


def _likelihood_test(fault: str, ratio: Callable[[Reading], float]) -> _Test:
    def score(reading: Reading, noise: float) -> float:
        return ratio(reading) if reading.temperature >= _COLDEST * noise else 0.0

    return _Test(fault, _LIKELIHOOD_LIMIT, score, is_of_chance=True)


TESTS = (
    _distance_test(
        "its logprobs are not this version's for this prompt",
        lambda r: r.gap / (r.lever + _LEAST_LEVER),
    ),
    _distance_test("its tokens are not those that the sampler would pick", lambda r: r.margin),
    _likelihood_test("it samples at a lower temperature than was asked", lambda r: r.colder),
    _likelihood_test("it samples at a higher temperature than was asked", lambda r: r.hotter),
    _likelihood_test("it ends replies early", lambda r: r.cut),
)


class _Sum:
    """One test's evidence, as a share of its limit."""

    def __init__(self, test: _Test, total: float = 0.0) -> None:
        self.test, self.total = test, total
        self._counted: dict[int, float] = {}

    def add(self, readings: Sequence[Reading], noise: float) -> float:
        """Returns the highest total that these readings brought about."""
        peak = 0.0
        for reading in readings:
            score = self.test.score(reading, max(noise, reading.noise or 0.0)) / self.test.limit
            if score > 0:
                self.total += self._unseen(min(score, _MOST_PER_TOKEN), reading.context)
                peak = max(peak, self.total)
            elif self.total:
                self.total = max(self.total + score, 0.0)
                if not self.total:
                    self._counted.clear()
        return peak

    def _unseen(self, score: float, context: int) -> float:
        """Rounding errors repeat when a prompt does, so a token in one context counts only once."""
        if self.test.is_of_chance:
            return score
        before = self._counted.pop(context, 0.0)
        self._counted[context] = max(score, before)
        if len(self._counted) > _REMEMBERED:
            del self._counted[next(iter(self._counted))]
        return max(score - before, 0.0)


class Evidence:
    """What the checks of one worker have shown."""

    def __init__(self) -> None:
        self.tokens = 0  # since it was last in doubt
        self.peaks = [0.0] * len(TESTS)  # of each test, over the last reply
        self._sums = [_Sum(test) for test in TESTS]
        self._seeds = deque[int](maxlen=_REMEMBERED)

    def add(self, samples: Sequence[Sample], noise: float) -> Verdict:
        every = [reading for sample in samples for reading in sample.readings]
        fresh: list[Reading] = []
        for seed, readings in samples:
            self.tokens += len(readings) if seed is not None else 0
            if seed is not None and seed not in self._seeds:  # or one lucky draw would count twice
                self._seeds.append(seed)
                fresh += readings
        self.peaks = [s.add(fresh if s.test.is_of_chance else every, noise) for s in self._sums]
        peak, reason = max(zip(self.peaks, (test.fault for test in TESTS), strict=True))
        if peak >= 1:
            return Verdict(fault=reason)
        if peak >= _DOUBT:
            return self.doubt(f"it seems that {reason}")
        return Verdict(has_record=self.tokens >= RECORD_TOKENS)

    def doubt(self, reason: str) -> Verdict:
        """The worker must earn its record again."""
        self.tokens = 0
        return Verdict(doubt=reason)

    def is_alarmed_by(self, samples: Sequence[Sample], noise: float) -> bool:
        readings = [reading for sample in samples for reading in sample.readings]
        trials = (_Sum(s.test, s.total) for s in self._sums if not s.test.is_of_chance)
        return any(trial.add(readings, noise) >= _ALARM for trial in trials)


class Judge:
    """The run's noise, and the evidence against each of its workers."""

    def __init__(self) -> None:
        self.noise = _LEAST_NOISE
        self._measured = deque[float](maxlen=_MEASURED_TOKENS)
        self._unmeasured_checks = 0
        self._workers: dict[str, Evidence] = {}

    @property
    def is_due(self) -> bool:
        """Whether to measure the noise of the next reply."""
        is_new = len(self._measured) < _FIRST_MEASURED_TOKENS
        return is_new or self._unmeasured_checks >= _MEASURE_EVERY

    def evidence(self, worker: str) -> Evidence:
        self._workers[worker] = self._workers.pop(worker, Evidence())
        if len(self._workers) > _REMEMBERED_WORKERS:
            del self._workers[next(iter(self._workers))]
        return self._workers[worker]

    def weigh(self, worker: str, samples: Sequence[Sample]) -> Verdict:
        measured = [r.noise for sample in samples for r in sample.readings if r.noise is not None]
        noise = self.noise
        if len(self._measured) < _FIRST_MEASURED_TOKENS:
            noise = _average([*self._measured, *measured])
        verdict = self.evidence(worker).add(samples, noise)
        # Only routine measurements of replies that pass, so that a cheat cannot loosen the limits.
        if measured and self.is_due and not (verdict.fault or verdict.doubt):
            self._measured += measured
            self.noise, self._unmeasured_checks = _average(self._measured), 0
        self._unmeasured_checks += 1
        return verdict


def _average(noises: Sequence[float]) -> float:
    return max(math.hypot(*noises) / math.sqrt(len(noises) or 1), _LEAST_NOISE)
