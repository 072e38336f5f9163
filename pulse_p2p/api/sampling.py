"""From logits to tokens, in vLLM's order: grammar, bias, penalties, temperature, then truncation.

Raw logprobs are the model's own, and processed ones come after all of those.

vLLM's Python imports this too, so it must need only what vLLM itself has installed.
"""

import math
import secrets
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper

from pulse_p2p.api import seeded
from pulse_p2p.api.backend import LEAST_LOGPROB, LogitsNotFinite, Token
from pulse_p2p.api.replay import MAX_MASK_IDS, pack_mask
from pulse_p2p.api.requests import BadField, Generation

if TYPE_CHECKING:
    from pulse_p2p.api.tokenizer import Texts

_NO_IDS: Any = None  # transformers' warpers take the ids so far, and ignore them
_NUCLEUS_FLOORS = 1e-3, 2e-5
_SCORED_AT_ONCE = 64  # rows of FP32 logprobs, which are as long as the vocabulary


def shift(
    logits: torch.Tensor,
    request: Generation,
    prompt: Sequence[int] | torch.Tensor,
    made: Sequence[Sequence[int] | torch.Tensor],
    ends: Collection[int],
    allowed: NDArray[np.bool_] | None = None,
) -> torch.Tensor:
    """The scores before the temperature, with -inf for tokens that are ruled out.

    `made` has, for each row of FP32 `logits`, the tokens so far. `ends` are the model's end tokens.
    `allowed` has each row's tokens that a grammar allows.
    """
    scores: Any = logits.clone()
    as_ids = partial(torch.as_tensor, dtype=torch.long, device=logits.device)
    if allowed is not None:
        known = torch.from_numpy(allowed[:, : scores.shape[1]]).to(scores.device)
        scores[:, : known.shape[1]].masked_fill_(~known, -math.inf)
        scores[:, known.shape[1] :] = -math.inf
    if request.logit_bias:
        scores[:, list(request.logit_bias)] += scores.new_tensor(list(request.logit_bias.values()))
    for row, ids in zip(scores, made, strict=True):
        if len(ids) < request.min_tokens:
            stops = [end for end in (*ends, *request.stop_token_ids) if end < len(row)]
            before, row[stops] = row[stops], -math.inf
            if allowed is not None and row.amax() == -math.inf:  # the grammar is complete
                row[stops] = before
        if request.repetition_penalty != 1:
            seen: Any = torch.cat([as_ids(prompt), as_ids(ids)])[None]
            penalise = RepetitionPenaltyLogitsProcessor(request.repetition_penalty)
            row[:] = penalise(seen, row[None])[0]
        if request.presence_penalty or request.frequency_penalty:
            counts = as_ids(ids).bincount(minlength=len(row)).float()
            row -= request.frequency_penalty * counts + request.presence_penalty * (counts > 0)
    return scores  # type: ignore[no-any-return]


def truncate(scores: Any, request: Generation) -> torch.Tensor:
    """Turns what `shift` gave into the scores to sample from. It may change its argument."""
    if request.is_greedy:
        return scores  # type: ignore[no-any-return]
    if request.temperature != 1:
        scores /= request.temperature
    if request.min_p:
        scores = MinPLogitsWarper(request.min_p)(_NO_IDS, scores)
    if request.top_k > 0:
        scores = TopKLogitsWarper(request.top_k)(_NO_IDS, scores)
    if request.top_p < 1:
        for row, chances in zip(scores, scores.softmax(1), strict=True):
            kept = row[nucleus := _nucleus(row, chances, request.top_p)]
            row.fill_(-math.inf)[nucleus] = kept
    return scores  # type: ignore[no-any-return]


def _nucleus(scores: Any, chances: Any, top_p: float) -> Any:
    """The ids that top-p keeps. Among ties those are the lowest, so that all devices agree.

    Sorting is slow, so only the tokens above a floor are sorted, once those add up to `top_p`. The
    last floor leaves out only tokens so unlikely that a whole vocabulary of them would be cut.
    """
    for floor in (*_NUCLEUS_FLOORS, (1 - top_p) / (2 * len(scores))):
        likely = (chances > floor).nonzero()[:, 0]
        if chances[likely].sum() >= top_p:
            break
    ranked = likely[scores[likely].argsort(descending=True, stable=True)]
    return ranked[: 1 + (chances[ranked].cumsum(0) < top_p).sum()]


def check_finite(logits: torch.Tensor) -> None:
    """Minus infinity is allowed, since some models rule tokens out that way."""
    if not logits.amax(-1).isfinite().all():
        raise LogitsNotFinite


def draw(
    logits: torch.Tensor,
    request: Generation,
    prompt: Sequence[int] | torch.Tensor,
    made: Sequence[Sequence[int] | torch.Tensor],
    draws: Sequence[seeded.Draw],
    ends: Collection[int],
    allowed: NDArray[np.bool_] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's next token, and the scores that it was drawn from. `shift` explains the rest."""
    scores, is_scaled = logits, not (request.is_greedy or request.temperature == 1)
    if allowed is not None or request.shifts_logits or is_scaled or request.truncates:
        scores = shift(logits, request, prompt, made, ends, allowed)
        if allowed is not None:
            check_finite(scores)  # the model may rule out all that the grammar allows
        scores = truncate(scores, request)
    return scores.argmax(-1) if request.is_greedy else seeded.pick(scores, draws), scores


def logprobs_of(logits: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).clamp_(min=LEAST_LOGPROB)


class Turn(NamedTuple):
    """Some choices of one prompt that are each due a token."""

    sampler: "Sampler"
    prompt: list[int]
    made: dict[int, list[int]]  # their tokens so far, by their numbers


def pick(logits: torch.Tensor, turns: Sequence[Turn]) -> list[Token]:
    """The next token of each choice, from its row of `logits`. The turns must be of one `kind`."""
    sampler, prompt, made = turns[0]
    request = sampler.request
    check_finite(logits)
    allowed = sampler.grammar.allowed(made) if sampler.grammar else None
    draws = [
        seeded.Draw(turn.sampler.seed, number, len(turn.prompt) + len(ids))
        for turn in turns
        for number, ids in turn.made.items()
    ]
    so_far = [ids for turn in turns for ids in turn.made.values()]
    picked, scores = draw(logits, request, prompt, so_far, draws, sampler.texts.ends, allowed)
    return sampler.describe(picked, logits, scores)


class Sampler:
    """Draws one request's tokens. A seed gives the same draws on every device and in any batch.

    Samplers of one `kind` treat all rows alike, so they can draw together, which is much faster.
    The kind is None where the prompt, or a state of the request's own, bears on a draw.
    """

    def __init__(self, request: Generation, texts: "Texts") -> None:
        self.request, self.texts = request, texts
        self.seed = secrets.randbits(63) if request.seed is None else request.seed
        self.grammar, self._mask_ids = texts.grammar(request), 0
        self.kind: Hashable = None
        if not (self.grammar or request.shifts_logits or request.return_sampling_mask):
            truncation = request.temperature, request.top_p, request.top_k, request.min_p
            self.kind = id(texts), truncation, request.top_count, request.wants_processed_logprobs

    def describe(
        self, ids: torch.Tensor, logits: torch.Tensor, scores: torch.Tensor
    ) -> list[Token]:
        """Tokens that were drawn from `scores`, with all that the request asks to know of them."""
        request = self.request
        if request.top_count is None:
            tokens = [Token(each) for each in ids.tolist()]
        else:
            shown = scores if request.wants_processed_logprobs else logits
            tokens = self._tokens(shown, ids, request.top_count)
        if request.return_sampling_mask:
            self._add_masks(tokens, scores)
        return tokens

    def _add_masks(self, tokens: list[Token], scores: torch.Tensor) -> None:
        for token, is_kept in zip(tokens, scores.isfinite().cpu().numpy(), strict=True):
            ids = np.array([token.id]) if self.request.is_greedy else np.flatnonzero(is_kept)
            token.mask, self._mask_ids = pack_mask(ids), self._mask_ids + len(ids)
        if self._mask_ids > MAX_MASK_IDS:
            raise BadField("top_k", f"the sampling masks have over {MAX_MASK_IDS:,} ids; set top_k")

    def score(self, prompt: list[int], logits: Iterable[torch.Tensor]) -> list[Token]:
        """A prompt's tokens, each with its logprob given those before it if that is wanted.

        `logits` has those after each token but the last, in slices of any size.
        """
        request = self.request
        if request.prompt_top_count is None:
            return [Token(each) for each in prompt]
        top_count = max(request.prompt_top_count, (request.echoes and request.top_count) or 0)
        tokens = [self.texts.token(prompt[0], None)]
        for rows in (
            rows.float() for each in logits for rows in torch.split(each, _SCORED_AT_ONCE)
        ):
            check_finite(rows)
            own = torch.tensor(prompt[len(tokens) : len(tokens) + len(rows)], device=rows.device)
            ranks = (rows >= rows.gather(1, own[:, None])).sum(1).tolist()
            for token, rank in zip(self._tokens(rows, own, top_count), ranks, strict=True):
                token.rank, token.offset = rank, tokens[-1].offset + len(tokens[-1].text)
                tokens.append(token)
        return tokens

    def _tokens(self, logits: torch.Tensor, ids: torch.Tensor, top_count: int) -> list[Token]:
        logprobs = logprobs_of(logits)
        own = logprobs.gather(1, ids[:, None])[:, 0]
        tokens = list(map(self.texts.token, ids.tolist(), own.tolist()))
        if top_count:
            top = logprobs.topk(min(top_count, logprobs.shape[1]))
            for token, *best in zip(tokens, top.indices.tolist(), top.values.tolist(), strict=True):
                token.top = list(map(self.texts.token, *best))
        return tokens
