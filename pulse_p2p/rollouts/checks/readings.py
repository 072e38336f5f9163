"""How far each token that a volunteer claims is from our own logits.

A row of logits is as long as the vocabulary, so the cost lies in how often we go over one. Each
quantity here is a sum over a row, taken for a few rows at a time, and nothing is sorted.
"""

import dataclasses
import math
from collections.abc import Collection
from itertools import accumulate, count, repeat
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pulse_p2p.api import seeded
from pulse_p2p.api.backend import LEAST_LOGPROB, Token
from pulse_p2p.api.grammars.masks import Grammar
from pulse_p2p.api.replay import unpack_mask
from pulse_p2p.api.requests import MAX_CHOICES, Generation
from pulse_p2p.api.sampling import shift
from pulse_p2p.rollouts.checks.noise import noise_between, peaks_of
from pulse_p2p.rollouts.checks.scores import Scores
from pulse_p2p.rollouts.checks.tracks import Track
from pulse_p2p.rollouts.checks.truncation import Cutoffs, truncated
from pulse_p2p.rollouts.core.verdicts import LEAST_LEVER, Reading, Sample

_EDGE = 7.0  # noise units around the edge of a truncation, in which a token may be in or out
_SUREST = -1e-6  # FP32 cannot tell a logprob above this from 0
_OTHER_TEMPERATURE = 1.2  # the likelihood tests suspect this factor, either way
_CUT_CHANCE = 0.01  # and that an end token is forced this often
_VALUES_AT_ONCE = {"cpu": 1 << 21}  # these stay in its cache
_VALUES_AT_ONCE_ELSEWHERE = 1 << 24
# Rounding moves a router's scores by about the same share of their spread as it moves the logits.
# We allow for this many times as much.
_ROUTER_NOISE = 2.0
_walks = count(MAX_CHOICES)  # each reading of a track follows its grammar under a new number


class _Drawn(NamedTuple):
    """What a volunteer's sampler drew from."""

    scores: Scores  # before any truncation
    kept: Scores  # those that it surely kept
    possible: Scores  # those that it may have kept
    unit: float = 1.0  # how far a score moves when a logit moves by 1
    cutoffs: Cutoffs | None = None


class Findings:
    """What our logits have shown of one track."""

    def __init__(
        self,
        track: Track,
        request: Generation,
        ends: Collection[int],
        grammar: Grammar | None,
        *,
        is_seeded: bool,
    ) -> None:
        self.track = track
        self.noise = 0.0  # the run's, which the verifier keeps current
        self._request, self._ends, self._is_seeded = request, ends, is_seeded
        self._grammar, self._walk = grammar, 0
        self._ids = torch.tensor(track.ids)
        self._spreads = torch.zeros(len(track.tokens))  # of the logits, if experts are reported
        self._misfits = torch.zeros(len(track.tokens))  # of the sampling masks
        self._peaks: dict[int, torch.Tensor] = {}  # by the position that a slice starts at
        self._columns: dict[int, torch.Tensor] = {}
        self._noises: torch.Tensor | None = None  # of each token, once it has been measured

    @property
    def depends_on_noise(self) -> bool:
        """Whether `read` must see the track again once its own noise is known."""
        return self.track.choice is not None and self._request.truncates

    def with_other_rope(self) -> "Findings":
        track = dataclasses.replace(self.track, is_long=not self.track.is_long)
        return Findings(track, self._request, self._ends, self._grammar, is_seeded=self._is_seeded)

    def read(self, position: int, logits: torch.Tensor) -> None:
        """Take the logits of the tokens from `position` on. The track's first starts afresh."""
        if position == self.track.first:
            self._peaks, self._columns, self._walk = {}, {}, next(_walks)
        for rows in _few_rows(logits):
            raw = Scores.of(rows)
            self._peaks[position] = peaks_of(raw.values).cpu()
            self._columns[position] = torch.stack(self._compare(position, rows, raw)).cpu()
            position += len(rows)

    def measure(self, position: int, nudged: torch.Tensor) -> None:
        """Take the logits of a dithered pass. Each token keeps the highest noise found for it."""
        peaks = torch.cat([peaks_of(Scores.of(rows).values) for rows in _few_rows(nudged)])
        if self._noises is None:
            self._noises = torch.zeros(len(self.track.tokens))
        if len(self._peaks) > 1:
            self._peaks = {self.track.first: torch.cat(list(self._peaks.values()))}
        rows = self._rows(position, len(nudged))
        found = noise_between(self._peaks[self.track.first][rows], peaks.cpu())
        self._noises[rows] = self._noises[rows].maximum(found)

    def sample(self, *, is_routed: bool) -> Sample:
        track = self.track
        contexts = list(accumulate(track.ids, lambda context, id_: hash((context, id_))))
        gaps, levers, *of_sampler = torch.cat(list(self._columns.values()), 1).tolist()
        noises = repeat(None) if self._noises is None else self._noises.tolist()
        readings = list(
            map(Reading, contexts[track.first - 1 :], gaps, levers, noises, *of_sampler)
        )
        if track.routes or self._request.return_sampling_mask:
            readings = [
                r._replace(detour=d) for r, d in zip(readings, self._detours(), strict=True)
            ]
        seed = None if track.choice is None else hash((self._request.seed, track.choice))
        return Sample(seed, readings, is_routed)

    def _detours(self) -> list[float]:
        """A prompt's experts have no tokens of their own, so they are shared out among the rest."""
        if not (routes := self.track.routes):
            return self._misfits.tolist()
        found, count = np.nan_to_num(routes.shortfalls, posinf=math.inf), len(self.track.tokens)
        of_prompt = [part.max(initial=0) for part in np.array_split(found[:-count], count)]
        shortfalls = torch.from_numpy(np.maximum(found[-count:], of_prompt))
        return self._misfits.maximum(shortfalls * self._spreads / _ROUTER_NOISE).tolist()

    def _rows(self, position: int, count: int) -> slice:
        return slice(position - self.track.first, position - self.track.first + count)

    def _compare(self, position: int, logits: torch.Tensor, raw: Scores) -> list[torch.Tensor]:
        """The fields of a `Reading` from `gap` on, without its noise."""
        request = self._request
        tokens = self.track.tokens[self._rows(position, len(logits))]
        model = _Drawn(raw, raw, raw)
        if self.track.choice is None:
            return _gaps(model, tokens)
        drawn = self._drawn_from(position, logits, raw)
        ids = self._ids[position : position + len(logits)].to(logits.device)
        rows = self._rows(position, len(logits))
        if self.track.routes:
            self._spreads[rows] = _spreads(logits).cpu()
        if request.return_sampling_mask and drawn.cutoffs:
            self._misfits[rows] = _misfits(drawn.scores, drawn.cutoffs, tokens).cpu() / drawn.unit
        if request.top_count is None:
            of_logprobs = [raw.values.new_zeros(len(ids)), raw.values.new_ones(len(ids))]
        else:
            of_logprobs = _gaps(drawn if request.wants_processed_logprobs else model, tokens)
        return [*of_logprobs, *self._of_sampler(drawn, ids, position)]

    def _drawn_from(self, position: int, logits: torch.Tensor, raw: Scores) -> _Drawn:
        request, scores = self._request, raw
        temperature = 1.0 if request.is_greedy else request.temperature
        unit = max(request.repetition_penalty, 1 / request.repetition_penalty) / temperature
        if request.shifts_logits or self._grammar:
            ids, length = self._ids.to(logits.device), self.track.prompt_length
            made = [ids[length : position + row] for row in range(len(logits))]
            allowed = self._allowed(position, len(logits))
            shifted = shift(logits.float(), request, ids[:length], made, self._ends, allowed)
            scores = Scores.of(shifted, temperature)
        elif temperature != 1:
            scores = Scores(raw.values / temperature)
        if not request.truncates:
            return _Drawn(scores, scores, scores, unit)
        noises = torch.full((len(logits),), self.noise)
        if self._noises is not None:
            usual = max(self.noise, float(self._noises.square().mean().sqrt()))
            noises = self._noises[self._rows(position, len(logits))].clamp(min=usual)
        edges = (_EDGE * unit * noises[:, None]).to(logits.device)
        cutoffs, kept, possible = truncated(scores, request, edges)
        return _Drawn(scores, kept, possible, unit, cutoffs)

    def _allowed(self, position: int, count: int) -> NDArray[np.bool_] | None:
        if not self._grammar:
            return None
        made = self._ids.numpy()[self.track.prompt_length :]
        counts = range(first := position - self.track.prompt_length, first + count)
        return np.concatenate([self._grammar.allowed({self._walk: made[:n]}) for n in counts])

    def _of_sampler(self, drawn: _Drawn, ids: torch.Tensor, position: int) -> list[torch.Tensor]:
        """The fields of a `Reading` from `margin` on."""
        request, choice = self._request, self.track.choice
        own = drawn.scores.at(ids[:, None])
        if request.is_greedy:
            return [-own[:, 0] / drawn.unit]
        maybe = drawn.cutoffs.maybe if drawn.cutoffs else torch.full_like(own, -math.inf)
        margins = (maybe - own)[:, 0].clamp(min=0)
        if self._is_seeded:
            assert request.seed is not None and choice is not None
            draws = [seeded.Draw(request.seed, choice, position + row) for row in range(len(ids))]
            members = drawn.scores.members(ids)
            members = members.masked_fill(members < maybe.minimum(own), -math.inf)
            rivals = drawn.kept.members(ids), drawn.kept.groups.log()
            margins = margins.maximum(seeded.margins(members, *rivals, ids, draws))
        margins = margins.where(own[:, 0].isfinite(), math.inf) / drawn.unit
        ends = {*request.stop_token_ids, *(() if request.ignore_eos else self._ends)}
        ratios = _likelihood_ratios(drawn.kept, ids, ends)
        return [margins, torch.full_like(margins, request.temperature), *ratios]


def _few_rows(logits: torch.Tensor) -> tuple[torch.Tensor, ...]:
    most = _VALUES_AT_ONCE.get(logits.device.type, _VALUES_AT_ONCE_ELSEWHERE)
    return torch.split(logits, max(most // logits.shape[1], 1))


def _gaps(drawn: _Drawn, tokens: list[Token]) -> list[torch.Tensor]:
    """Each logprob's gap and lever, or the mean of its alternatives' if those are further off."""
    scores, possible, width = drawn.scores, drawn.possible, max(len(token.top) for token in tokens)
    rows = [[token, *token.top, *[token] * (width - len(token.top))] for token in tokens]
    ids = torch.tensor([[token.id for token in row] for row in rows], device=scores.values.device)
    claimed = scores.values.new_tensor([[token.logprob for token in row] for row in rows])
    own, claimed = scores.at(ids), claimed.clamp(min=LEAST_LOGPROB)
    # After a truncation, the total lies between that of what was surely kept and what may be.
    least = (own - possible.total.log()).clamp(min=LEAST_LOGPROB)
    most = (own - drawn.kept.total.log()).nan_to_num(LEAST_LOGPROB).clamp(LEAST_LOGPROB, 0)
    gaps = (least - claimed).maximum(claimed - most).clamp(min=0)
    # The lever below holds only for small errors. At a low temperature, rounding can turn a token
    # that we find certain into a close contest, but it still moves the log of its odds evenly.
    odds = _log_odds(claimed)
    apart = (_log_odds(least) - odds).maximum(odds - _log_odds(most)).clamp(min=0)
    gaps = gaps.minimum(apart * (1 - least.exp() + LEAST_LEVER / math.sqrt(2)))
    if drawn.cutoffs:
        if_in = gaps.maximum((drawn.cutoffs.maybe - own).nan_to_num(0.0))
        if_out = gaps.minimum((own - drawn.cutoffs.surely).nan_to_num(0.0).clamp(min=0))
        is_out = claimed == LEAST_LOGPROB
        is_out[:, 0] = False  # the token that was drawn was kept
        gaps = if_out.where(is_out, if_in)
    # A logprob's error is its own logit's, less the average of all, weighted by probability.
    overlap = possible.total_to(2) / possible.total.square()
    levers = (1 - 2 * least.exp() + overlap).clamp(min=0).sqrt()
    gaps = gaps / drawn.unit
    if not width:
        return [gaps[:, 0], levers[:, 0]]
    gap, lever = gaps[:, 1:].mean(1), levers[:, 1:].mean(1)
    is_worse = gap * levers[:, 0] > gaps[:, 0] * lever
    return [gap.where(is_worse, gaps[:, 0]), lever.where(is_worse, levers[:, 0])]


def _misfits(scores: Scores, edge: Cutoffs, tokens: list[Token]) -> torch.Tensor:
    """How far the worst of the ids that each mask wrongly has or lacks is from the edge."""
    has = torch.zeros_like(scores.values, dtype=torch.bool)
    for row, token in zip(has, tokens, strict=True):
        row[unpack_mask(token.mask)] = True
    lacking = scores.values.masked_fill(has, -math.inf).amax(1) - edge.surely[:, 0]
    least = scores.values.masked_fill(~has, math.inf).amin(1)
    extra = (edge.maybe[:, 0] - least).where(least.isfinite(), math.inf)
    return lacking.nan_to_num(0.0).maximum(extra).clamp(min=0)


def _spreads(logits: torch.Tensor) -> torch.Tensor:
    values = logits.float().where(logits.isfinite(), math.nan)
    return (values - values.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()


def _log_odds(logprobs: torch.Tensor) -> torch.Tensor:
    capped = logprobs.clamp(max=_SUREST)
    return capped - (-capped.expm1()).log()


def _likelihood_ratios(kept: Scores, ids: torch.Tensor, ends: set[int]) -> list[torch.Tensor]:
    """`colder`, `hotter` and `cut` of a `Reading`.

    Among the tokens that were surely kept, the chances are the same wherever the edge fell. Any
    other token says nothing.
    """
    own, total = kept.at(ids[:, None])[:, 0], kept.total[:, 0].log()
    colder, hotter = (
        own * (factor - 1) + total - kept.total_to(factor)[:, 0].log()
        for factor in (_OTHER_TEMPERATURE, 1 / _OTHER_TEMPERATURE)
    )
    end_ids = ids.new_tensor(
        sorted(end for end in ends if end < kept.groups.shape[1] * seeded.GROUP_SIZE)
    )
    forced = math.log(_CUT_CHANCE) + total - kept.at(end_ids.expand(len(ids), -1)).logsumexp(1)
    forced = forced.where(torch.isin(ids, end_ids), -math.inf)
    cut = forced.logaddexp(own.new_tensor(math.log1p(-_CUT_CHANCE)))
    return [ratio.where(own.isfinite(), 0.0) for ratio in (colder, hotter, cut)]
