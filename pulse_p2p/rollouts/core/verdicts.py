"""When what the checks have shown of a volunteer is enough to call it a cheat.

Arithmetic differs between machines, so no test is an equality. The verifier turns each token into
a `Reading`, and each test gives the reading a score that is negative on average if the volunteer is
honest. A test adds up its scores over all of a volunteer's replies, but never goes below zero
(Page's CUSUM), so honest work earns no credit that a volunteer could cheat on later.

Distances are in units of noise: how far two honest machines' logits are apart for this model. The
verifier measures that on some replies, and the `Judge` keeps a recent average for each precision.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from cachetools import LRUCache

from pulse_p2p.api.backend import Event, Start
from pulse_p2p.api.requests import Generation
from pulse_p2p.weights.precision import Precision

RECORD_TOKENS = 1000  # a volunteer has a record after this many; a cheat is caught well before

# A distance scores what it exceeds the allowance by, less a leak. Errors of any shape exceed 4 by
# at most a 16th of their mean square on average, so the leak forgives twice our own mean square.
_ALLOWANCE, _LEAK = 4.0, 0.125
_DISTANCE_LIMIT = 100.0
LEAST_LEVER = 0.05  # the logprob of a nearly certain token is still rounded
_LIKELIHOOD_LIMIT = 20.0  # a fair sampler gets there at most once in e^20 tokens
_COLDEST = 4.0  # at a temperature of fewer noise units, noise passes for a higher one

# In a mixture of experts, rounding sends some tokens to another expert, which can move their logits
# by any amount. With each score capped at this, errors of any shape rarely add up to the limit.
_MOST_IF_ROUTED = 5.0

# A changed prompt shows most in a choice's first tokens, which the rest of a long reply would
# forgive. They are few, so their own test can be stricter. All the choices share the rounding of
# their prompt, so it takes several prompts to convict, and many in a mixture.
_OPENING_TOKENS, _OPENING_ALLOWANCE, _OPENING_LIMIT = 4, 3.0, 40.0
_MOST_PER_OPENING_TOKEN, _MOST_PER_PROMPT, _MOST_PER_ROUTED_PROMPT = 5.0, 10.0, 2.0

# These three are shares of a test's limit.
_ALARM = 0.1  # a reply that would leave a sum above this has its own noise measured first
_DOUBT = 0.6  # a reply that takes a sum this high is not returned
_MOST_PER_TOKEN = 0.7  # one token never convicts

_LEAST_NOISE = 1e-4
_MEASURED_AT_ONCE = 256  # tokens that the first average needs, and that one reply counts for
_MEASURED_TOKENS = 2048  # the average forgets older ones, as training changes the model
_MEASURE_EVERY = 32  # checks
_REMEMBERED = 256  # contexts for each test, and seeds for each volunteer
_REMEMBERED_VOLUNTEERS = 10_000


class Reply(NamedTuple):
    """What is checked: a volunteer's answer to one job, whole or cut off."""

    volunteer: str
    request: Generation  # as it was sent
    events: Sequence[Event]  # as the transcript accepted them
    is_seeded: bool  # whether the volunteer draws with our sampler

    @property
    def precision(self) -> Precision:
        """That of the weights that read all of it, even the tokens that it carried on from."""
        return next(event.precision for event in self.events if isinstance(event, Start))


class Verdict(NamedTuple):
    """A reply may be returned only if it has neither a `fault` nor a `doubt`."""

    fault: str | None = None  # why its volunteer is to be dropped
    doubt: str | None = None
    has_record: bool = False


class Reading(NamedTuple):
    """One claimed token, beside what our copy of the model makes of its position."""

    context: int  # a hash of the tokens before this one
    gap: float  # between the claimed logprob and ours
    lever: float  # how far that logprob moves for a unit of noise in every logit
    noise: float | None  # at this position, if it was measured
    margin: float = 0.0  # how far our logits must move for the sampler to give this token
    temperature: float = 0.0
    # The log of how much likelier the token is than from a fair sampler, if the volunteer...
    colder: float = 0.0  # ...lowers the temperature
    hotter: float = 0.0  # ...raises it
    cut: float = 0.0  # ...now and then forces an end token
    detour: float = 0.0  # how far our logits must move to give the mask and experts that it reports


class Sample(NamedTuple):
    """The readings of one choice. Choices with the same `seed` share their random draws."""

    seed: int | None  # None for a prompt that was only scored
    readings: Sequence[Reading]
    is_routed: bool = False  # whether the model is a mixture of experts


Score = Callable[[Reading, float], float]  # takes the noise at that token


class _Test(NamedTuple):
    fault: str
    limit: float
    # Takes the run's noise. Each score comes with the context whose rounding may have caused it.
    scores: Callable[[Sequence[Sample], float], Iterator[tuple[float, int]]]
    is_of_chance: bool = False  # whether honest scores come from the draws, not from rounding


def _scored(sample: Sample, noise: float, score: Score) -> Iterator[tuple[float, int]]:
    noise = max(noise, _root_mean_square(_measured([sample])))
    return ((score(r, max(noise, r.noise or 0.0)), r.context) for r in sample.readings)


def _excess(distance: Callable[[Reading], float], allowance: float) -> Score:
    def score(reading: Reading, noise: float) -> float:
        # A token that was nearly certain shows little, so it also forgives little.
        leak = _LEAK * reading.lever / (reading.lever + LEAST_LEVER)
        return max(distance(reading) / noise - allowance, 0) - leak

    return score


def _distance_test(fault: str, distance: Callable[[Reading], float]) -> _Test:
    def scores(samples: Sequence[Sample], noise: float) -> Iterator[tuple[float, int]]:
        for sample in samples:
            most = _MOST_IF_ROUTED if sample.is_routed else math.inf
            for score, context in _scored(sample, noise, _excess(distance, _ALLOWANCE)):
                yield most if most < score < math.inf else score, context

    return _Test(fault, _DISTANCE_LIMIT, scores)


def _likelihood_test(fault: str, ratio: Callable[[Reading], float]) -> _Test:
    def score(reading: Reading, noise: float) -> float:
        return ratio(reading) if reading.temperature >= _COLDEST * noise else 0.0

    def scores(samples: Sequence[Sample], noise: float) -> Iterator[tuple[float, int]]:
        return (each for sample in samples for each in _scored(sample, noise, score))

    return _Test(fault, _LIKELIHOOD_LIMIT, scores, is_of_chance=True)


def _logprob_distance(reading: Reading) -> float:
    return reading.gap / (reading.lever + LEAST_LEVER)


def _opening_scores(samples: Sequence[Sample], noise: float) -> Iterator[tuple[float, int]]:
    """One score for each prompt. A token that several choices begin with counts once."""
    prompts = defaultdict[int, dict[tuple[int, ...], float]](dict)
    for sample in samples:
        contexts = tuple(reading.context for reading in sample.readings[: _OPENING_TOKENS + 1])
        scored = _scored(sample, noise, _excess(_logprob_distance, _OPENING_ALLOWANCE))
        for at, (score, _) in enumerate(islice(scored, _OPENING_TOKENS)):
            prompts[contexts[0]][contexts[at : at + 2]] = min(score, _MOST_PER_OPENING_TOKEN)
    most = _MOST_PER_ROUTED_PROMPT if any(s.is_routed for s in samples) else _MOST_PER_PROMPT
    return ((min(sum(scores.values()), most), prompt) for prompt, scores in prompts.items())


_WRONG_LOGPROBS = "its logprobs are not this version's for this prompt"
TESTS = (
    _distance_test(_WRONG_LOGPROBS, _logprob_distance),
    _Test(_WRONG_LOGPROBS, _OPENING_LIMIT, _opening_scores),
    _distance_test("its tokens are not those that the sampler would pick", lambda r: r.margin),
    _likelihood_test("it samples at a lower temperature than was asked", lambda r: r.colder),
    _likelihood_test("it samples at a higher temperature than was asked", lambda r: r.hotter),
    _likelihood_test("it ends replies early", lambda r: r.cut),
    _distance_test("its sampling masks or its experts are not this version's", lambda r: r.detour),
)


class _Sum:
    """What one test has found, as a share of its limit."""

    def __init__(self, test: _Test, total: float = 0.0) -> None:
        self.test, self.total = test, total
        self._counted = LRUCache[int, float](_REMEMBERED)

    def add(self, samples: Sequence[Sample], noise: float) -> float:
        """Returns the highest total that these samples brought about."""
        peak, limit = 0.0, self.test.limit
        for score, context in self.test.scores(samples, noise):
            if score > 0:
                self.total += self._unseen(min(score / limit, _MOST_PER_TOKEN), context)
                peak = max(peak, self.total)
            elif self.total:
                self.total = max(self.total + score / limit, 0.0)
                if not self.total:
                    self._counted.clear()
        return peak

    def _unseen(self, score: float, context: int) -> float:
        """One rounding error moves all the logits of a context, and recurs. So it counts once."""
        if self.test.is_of_chance:
            return score
        before = self._counted.get(context, 0.0)
        self._counted[context] = max(score, before)
        return max(score - before, 0.0)


class Suspicion:
    """What the checks of one volunteer have shown."""

    def __init__(self) -> None:
        self.tokens = 0  # since it was last in doubt
        self.peaks = [0.0] * len(TESTS)  # of each test, over the last reply
        self._sums = [_Sum(test) for test in TESTS]
        self._seeds = deque[int](maxlen=_REMEMBERED)

    def add(self, samples: Sequence[Sample], noise: float) -> Verdict:
        drawn = [sample for sample in samples if sample.seed is not None]
        self.tokens += sum(len(sample.readings) for sample in drawn)
        fresh = [s for s in drawn if s.seed not in self._seeds]  # or a lucky draw would count twice
        self._seeds += {sample.seed for sample in fresh if sample.seed is not None}
        self.peaks = [s.add(fresh if s.test.is_of_chance else samples, noise) for s in self._sums]
        peak, reason = max(zip(self.peaks, (test.fault for test in TESTS), strict=True))
        if peak >= 1:
            return Verdict(fault=reason)
        if peak >= _DOUBT:
            return self.doubt(f"it seems that {reason}")
        return Verdict(has_record=self.tokens >= RECORD_TOKENS)

    def doubt(self, reason: str) -> Verdict:
        """The volunteer must earn its record again."""
        self.tokens = 0
        return Verdict(doubt=reason)

    def is_alarmed_by(self, samples: Sequence[Sample], noise: float) -> bool:
        """Whether these would count against the volunteer, now or later. Nothing is recorded."""
        for trial in (_Sum(s.test, s.total) for s in self._sums if not s.test.is_of_chance):
            peak = trial.add(samples, noise)
            if peak >= _DOUBT or (peak and trial.total >= _ALARM):
                return True
        return False


class Noise:
    """The recent average of the noise that was measured on replies of one precision."""

    def __init__(self) -> None:
        self.level = _LEAST_NOISE
        self._measured = deque[float](maxlen=_MEASURED_TOKENS)
        self._unmeasured_checks = 0

    @property
    def is_due(self) -> bool:
        """Whether to measure the next reply."""
        is_new = len(self._measured) < _MEASURED_AT_ONCE
        return is_new or self._unmeasured_checks >= _MEASURE_EVERY

    def checked(self, found: Sequence[float]) -> None:
        """Only routine measurements count, so that a cheat cannot loosen the limits."""
        if self.is_due and found:
            self._measured += [_root_mean_square(found)] * min(len(found), _MEASURED_AT_ONCE)
            self.level = max(_root_mean_square(self._measured), _LEAST_NOISE)
            self._unmeasured_checks = 0
        self._unmeasured_checks += 1


class Judge:
    """The run's noise, and the suspicion of each of its volunteers."""

    def __init__(self) -> None:
        self.noises = {precision: Noise() for precision in Precision}
        self._suspicions = LRUCache[str, Suspicion](_REMEMBERED_VOLUNTEERS)

    def suspicion(self, volunteer: str) -> Suspicion:
        return self._suspicions.setdefault(volunteer, Suspicion())

    def weigh(
        self, volunteer: str, samples: Sequence[Sample], precision: Precision = Precision.FULL
    ) -> Verdict:
        """After a fault the volunteer is forgotten, so that it starts afresh if it is pardoned."""
        noise = self.noises[precision]
        verdict = self.suspicion(volunteer).add(samples, noise.level)
        if verdict.fault:
            del self._suspicions[volunteer]
        noise.checked([] if verdict.fault or verdict.doubt else _measured(samples))
        return verdict


def _measured(samples: Sequence[Sample]) -> list[float]:
    return [r.noise for sample in samples for r in sample.readings if r.noise is not None]


def _root_mean_square(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values) or 1)
