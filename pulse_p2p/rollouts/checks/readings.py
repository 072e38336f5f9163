"""How far each token that a worker claims is from our own logits."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from pulse_p2p.api import seeded
from pulse_p2p.api.backend import Token
from pulse_p2p.api.requests import Generation
from pulse_p2p.api.sampling import process
from pulse_p2p.errors import Unavailable
from pulse_p2p.rollouts.checks.passes import logits_of, noise_between
from pulse_p2p.rollouts.core.verdicts import Reading, Sample

_LEAST_LOGPROB = -9999.0  # what servers send for minus infinity
_EDGE = 10.0  # noise units around the edge of a truncation, in which a token may be in or out
_OTHER_TEMPERATURE = 1.2  # the likelihood tests suspect this factor, either way
_CUT_CHANCE = 0.01  # and that an end token is forced this often


class Span(NamedTuple):
    """Tokens that one worker made for one choice with one version, or a prompt that it scored."""

    job: Generation
    choice: int | None  # None for a scored prompt
    prompt: list[int]
    before: list[int]  # the choice's earlier tokens
    tokens: list[Token]
    ends: Collection[int]  # the model's end tokens
    is_seeded: bool

    @property
    def ids(self) -> list[int]:
        return [*self.prompt, *self.before, *(token.id for token in self.tokens)]


class Slice(NamedTuple):
    """Our logits for some of a span's tokens, and their noise if it was measured."""

    logits: torch.Tensor
    noises: Sequence[float | None]


def slices(model: Any, span: Span, *, measures: bool) -> Iterator[Slice]:
    rounded = logits_of(model, span.ids, len(span.tokens), as_bf16=True)
    for logits in logits_of(model, span.ids, len(span.tokens)):
        if not logits.logsumexp(1).isfinite().all():
            raise Unavailable("the gateway's own model overflows on this reply")
        noises = noise_between(logits, next(rounded)) if measures else [None] * len(logits)
        yield Slice(logits, noises)


def read(span: Span, own: Iterable[Slice], noise: float) -> Sample:
    """`noise` is the run's."""
    job, first = span.job, len(span.prompt) + len(span.before)
    contexts = list(accumulate(span.ids, lambda context, id_: hash((context, id_))))[first:]
    readings: list[Reading] = []
    for logits, noises in own:
        at = len(readings)
        tokens = span.tokens[at : at + len(logits)]
        gaps, levers = _gaps(logits, tokens)
        of_sampler = []
        if span.choice is not None:
            made = span.before + [token.id for token in span.tokens]
            earlier = [made[: len(span.before) + at + row] for row in range(len(logits))]
            whole = replace(job, top_k=0, top_p=1.0, min_p=0.0)
            scores = process(logits, whole, span.prompt, earlier, span.ends)
            edges = logits.new_tensor([[_EDGE * max(noise, each or 0)] for each in noises])
            of_sampler = _sampler_columns(span, scores, tokens, first + at, edges)
        columns = [contexts[at:], gaps.tolist(), levers.tolist(), noises]
        readings += map(Reading, *columns, *(column.tolist() for column in of_sampler))
    return Sample(None if span.choice is None else hash((job.seed, span.choice)), readings)


def _gaps(logits: torch.Tensor, tokens: list[Token]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each logprob's gap and lever, or the mean of its alternatives' if those are further off."""
    width = max(len(token.top) for token in tokens)
    rows = [[token, *token.top, *[token] * (width - len(token.top))] for token in tokens]
    ids = torch.tensor([[token.id for token in row] for row in rows], device=logits.device)
    claimed = logits.new_tensor([[token.logprob for token in row] for row in rows])
    logprobs = logits.log_softmax(1)
    ours = logprobs.gather(1, ids).clamp(min=_LEAST_LOGPROB)
    gaps = (claimed.clamp(min=_LEAST_LOGPROB) - ours).abs()
    # A logprob's error is its own logit's, less the average of all, weighted by probability.
    levers = (1 - 2 * ours.exp() + (2 * logprobs).exp().sum(1, keepdim=True)).clamp(min=0).sqrt()
    if not width:
        return gaps[:, 0], levers[:, 0]
    gap, lever = gaps[:, 1:].mean(1), levers[:, 1:].mean(1)
    is_worse = gap * levers[:, 0] > gaps[:, 0] * lever
    return gap.where(is_worse, gaps[:, 0]), lever.where(is_worse, levers[:, 0])


def _sampler_columns(
    span: Span, scores: torch.Tensor, tokens: list[Token], position: int, edges: torch.Tensor
) -> list[torch.Tensor]:
    """The fields of a `Reading` from `margin` on. `scores` are not truncated."""
    job, ids = span.job, torch.tensor([token.id for token in tokens], device=scores.device)
    own = scores.gather(1, ids[:, None])[:, 0]
    stretch = max(job.repetition_penalty, 1 / job.repetition_penalty)  # of the noise in a logit
    if job.is_greedy:
        return [(scores.amax(1) - own) / stretch]
    surely, maybe = _cutoffs(scores, job, edges * stretch / job.temperature)
    kept = scores.masked_fill(scores < surely, -math.inf)
    margins = (maybe[:, 0] - own).clamp(min=0)
    if span.is_seeded:
        assert job.seed is not None and span.choice is not None
        draws = [seeded.Draw(job.seed, span.choice, position + row) for row in range(len(ids))]
        possible = scores.masked_fill(scores < torch.minimum(maybe, own[:, None]), -math.inf)
        margins = torch.maximum(margins, seeded.margins(possible, kept, ids, draws))
    margins = margins.where(own.isfinite(), math.inf) * job.temperature / stretch
    # Among the tokens that were surely kept, the chances are the same wherever the edge fell.
    is_kept = own.isfinite() & (own >= surely[:, 0])
    ends = [*job.stop_token_ids, *(() if job.ignore_eos else span.ends)]
    ratios = [ratio.where(is_kept, 0.0) for ratio in _likelihood_ratios(kept, ids, ends)]
    return [margins, torch.full_like(margins, job.temperature), *ratios]


def _cutoffs(
    scores: torch.Tensor, job: Generation, edges: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The least scores that an honest worker's truncation surely keeps, and that it may keep."""
    surely = maybe = torch.full_like(edges, -math.inf)
    if job.min_p:
        surely = maybe = scores.amax(1, keepdim=True) + math.log(job.min_p)
    if 0 < job.top_k < scores.shape[1]:
        best = scores.topk(job.top_k + 1).values
        surely, maybe = surely.maximum(best[:, -1:]), maybe.maximum(best[:, -2:-1])
    if job.top_p < 1:
        ranked = scores.sort(descending=True).values
        odds = math.log(job.top_p / (1 - job.top_p))
        # Some engines take top_p of what the other truncations leave, and some of the whole.
        left = ranked.masked_fill(ranked < surely + edges, -math.inf).softmax(1).nan_to_num(1.0)
        fewest = (left.cumsum(1) < (odds - edges).sigmoid()).sum(1, keepdim=True)
        most = (ranked.softmax(1).cumsum(1) < (odds + edges).sigmoid()).sum(1, keepdim=True)
        last = scores.shape[1] - 1
        surely = surely.maximum(ranked.gather(1, (fewest + 1).clamp(max=last)))
        maybe = maybe.maximum(ranked.gather(1, most.clamp(max=last)))
    return surely + edges, maybe - edges


def _likelihood_ratios(
    scores: torch.Tensor, ids: torch.Tensor, ends: list[int]
) -> list[torch.Tensor]:
    """`colder`, `hotter` and `cut` of a `Reading`."""
    fair = scores.log_softmax(1)
    own = fair.gather(1, ids[:, None])[:, 0]
    factors = _OTHER_TEMPERATURE, 1 / _OTHER_TEMPERATURE
    colder, hotter = (own * (factor - 1) - (fair * factor).logsumexp(1) for factor in factors)
    end_ids = ids.new_tensor(sorted({end for end in ends if end < scores.shape[1]}))
    forced = math.log(_CUT_CHANCE) - fair[:, end_ids].logsumexp(1)
    forced = forced.where(torch.isin(ids, end_ids), -math.inf)
    return [colder, hotter, forced.logaddexp(own.new_tensor(math.log1p(-_CUT_CHANCE)))]
