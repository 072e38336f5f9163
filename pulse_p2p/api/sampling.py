"""From logits to tokens, in vLLM's order: bias, penalties, temperature, then truncation.

Logprobs are the model's own, before any of those.
"""

import math
import secrets
from collections.abc import Collection, Sequence
from typing import Any

import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper

from pulse_p2p.api import seeded
from pulse_p2p.api.backend import Token
from pulse_p2p.api.requests import Generation
from pulse_p2p.api.tokenizer import Texts

_IMPOSSIBLE = -9999.0  # JSON has no infinity
_SCORED_AT_ONCE = 64  # rows of FP32 logprobs, which are as long as the vocabulary


def process(
    logits: torch.Tensor,
    request: Generation,
    prompt: Sequence[int],
    made: Sequence[Sequence[int]],
    ends: Collection[int],
) -> torch.Tensor:
    """The scores to sample from, with -inf for tokens that are ruled out.

    `made` has, for each row of FP32 `logits`, the tokens so far. `ends` are the model's end tokens.
    """
    scores: Any = logits.clone()
    if request.logit_bias:
        scores[:, list(request.logit_bias)] += scores.new_tensor(list(request.logit_bias.values()))
    for row, ids in zip(scores, made, strict=True):
        if len(ids) < request.min_tokens:
            row[[end for end in (*ends, *request.stop_token_ids) if end < len(row)]] = -math.inf
        if request.repetition_penalty != 1:
            seen: Any = row.new_tensor([[*prompt, *ids]], dtype=torch.long)
            row[:] = RepetitionPenaltyLogitsProcessor(request.repetition_penalty)(seen, row[None])[
                0
            ]
        if request.presence_penalty or request.frequency_penalty:
            counts = row.new_tensor(ids, dtype=torch.long).bincount(minlength=len(row)).float()
            row -= request.frequency_penalty * counts + request.presence_penalty * (counts > 0)
    if request.is_greedy:
        return scores  # type: ignore[no-any-return]
    unused: Any = None  # transformers' warpers take the ids so far, and ignore them
    if request.top_k > 0:
        scores = TopKLogitsWarper(request.top_k)(unused, scores)
    scores /= request.temperature
    if request.min_p:
        scores = MinPLogitsWarper(request.min_p)(unused, scores)
    if request.top_p < 1:  # transformers' warper breaks ties differently, changing seeded replies
        ranked, order = scores.softmax(-1).sort(descending=True, stable=True)
        is_out = ranked.cumsum(-1) - ranked > request.top_p
        scores.masked_fill_(is_out.scatter(1, order, is_out), -math.inf)
    return scores  # type: ignore[no-any-return]


class Sampler:
    """A client's own seed drives torch's generator. Otherwise the faster `seeded` is used."""

    def __init__(self, request: Generation, texts: Texts) -> None:
        self._request, self._texts = request, texts
        self._seed = secrets.randbits(63) if request.seed is None else request.seed
        self._generator: torch.Generator | None = None

    def pick(
        self, logits: torch.Tensor, prompt: list[int], made: dict[int, list[int]]
    ) -> list[Token]:
        """The next token of each choice in `made`, which has their tokens so far by number."""
        request = self._request
        scores = process(logits, request, prompt, list(made.values()), self._texts.ends)
        if request.is_greedy:
            picked = scores.argmax(-1)
        elif not scores.amax(-1).isfinite().all():
            raise ArithmeticError("the model gave no token a finite score")
        elif request.for_gateway or request.seed is None:
            draws = [seeded.Draw(self._seed, n, len(prompt) + len(ids)) for n, ids in made.items()]
            picked = seeded.pick(scores, draws)
        else:
            if self._generator is None:
                self._generator = torch.Generator(logits.device).manual_seed(self._seed)
            picked = scores.softmax(-1).multinomial(1, generator=self._generator)[:, 0]
        if request.top_count is None:
            return [Token(each) for each in picked.tolist()]
        return self._tokens(logits, picked, request.top_count)

    def score(self, model: Any, prompt: list[int]) -> list[Token]:
        """A prompt's tokens, each with its logprob given those before it if that is wanted."""
        request = self._request
        counts = [
            c
            for c in (request.prompt_logprobs, request.top_count if request.echoes else None)
            if c is not None
        ]
        if not counts:
            return [Token(each) for each in prompt]
        ids = torch.tensor(prompt, device=model.device)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        tokens = [self._texts.token(prompt[0], None)]
        for at in range(0, len(logits), _SCORED_AT_ONCE):
            rows, own = (
                logits[at : at + _SCORED_AT_ONCE].float(),
                ids[1:][at : at + _SCORED_AT_ONCE],
            )
            ranks = (rows >= rows.gather(1, own[:, None])).sum(1).tolist()
            for token, rank in zip(self._tokens(rows, own, max(counts)), ranks, strict=True):
                token.rank, token.offset = rank, tokens[-1].offset + len(tokens[-1].text)
                tokens.append(token)
        return tokens

    def _tokens(self, logits: torch.Tensor, ids: torch.Tensor, top_count: int) -> list[Token]:
        logprobs = logits.log_softmax(-1).clamp_(min=_IMPOSSIBLE)
        own = logprobs.gather(1, ids[:, None])[:, 0]
        top = logprobs.topk(min(top_count, logprobs.shape[1]))
        tokens = list(map(self._texts.token, ids.tolist(), own.tolist()))
        for token, *best in zip(tokens, top.indices.tolist(), top.values.tolist(), strict=True):
            token.top = list(map(self._texts.token, *best))
        return tokens
