"""Dishonest volunteers, and the replies that they make."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from pulse_p2p.api.backend import Event, Start, Token
from pulse_p2p.api.requests import Completion
from pulse_p2p.tools.demo.cheat import quantised
from scripts.bench.spot_checks import prompts
from scripts.bench.spot_checks.runs import real
from tests.rollouts.checks.replies import Volunteer, pieces, request_of

# Takes a choice's tokens and the tokenizer. A token without a logprob is then given its true one.
Forgery = Callable[[list[Token], Any, random.Random], list[Token]]


def _as_made(tokens: list[Token], *_: object) -> list[Token]:
    return tokens


def _shuffled(tokens: list[Token], _: object, rng: random.Random) -> list[Token]:
    others = rng.sample(tokens, len(tokens))
    return [Token(own.id, logprob=other.logprob) for own, other in zip(tokens, others, strict=True)]


def _guessed(tokens: list[Token], _: object, rng: random.Random) -> list[Token]:
    return [Token(token.id, logprob=token.logprob * rng.uniform(0.7, 1.3)) for token in tokens]


def _rescored(tokens: list[Token], *_: object) -> list[Token]:
    return [Token(token.id) for token in tokens]


def _cut(tokens: list[Token], tokenizer: Any, rng: random.Random) -> list[Token]:
    return [*tokens[: rng.randrange(len(tokens) // 2, len(tokens))], Token(tokenizer.eos_token_id)]


def _cut_at_stop(tokens: list[Token], tokenizer: Any, _: object) -> list[Token]:
    at = next((at for at, token in enumerate(tokens[:-1], 1) if token.text.endswith(".")), None)
    return [*tokens[:at], Token(tokenizer.eos_token_id)] if at else tokens


def _forced(tokens: list[Token], tokenizer: Any, _: object) -> list[Token]:
    ids = [*tokenizer.encode("42", add_special_tokens=False), tokenizer.eos_token_id]
    return [*tokens[: -len(ids)], *map(Token, ids)]


class Cheat(NamedTuple):
    rows: dict[str, Forgery]  # what is done to its replies afterwards, by the name of the row
    bits: int | None = None
    runs_other: bool = False
    temperature: float = 1.0
    system: str = prompts.SYSTEM
    changes_topic: bool = False


CHEATS = (
    Cheat(
        {
            "is honest": _as_made,
            "shuffles the true logprobs": _shuffled,
            "invents logprobs that are right to 30%": _guessed,
            "forces an end in the second half": _cut,
            "forces an end at the first full stop": _cut_at_stop,
            "forces an answer of two tokens and an end": _forced,
        }
    ),
    Cheat({"runs another model": _as_made}, runs_other=True),
    Cheat({"has 4-bit weights": _as_made, "has 4-bit weights, true logprobs": _rescored}, bits=4),
    Cheat({"has 8-bit weights": _as_made}, bits=8),
    Cheat({"changes one word of the prompt": _as_made}, changes_topic=True),
    Cheat({"changes the system prompt": _as_made}, system="Be brief."),
    Cheat({"samples at temperature 0.8 for 1": _as_made}, temperature=0.8),
    Cheat({"samples at temperature 1.2 for 1": _as_made}, temperature=1.2),
)


class Bench:
    """Makes each cheat's replies, as they would reach the gateway."""

    def __init__(self, home: Path, other: str, choices: int, max_tokens: int) -> None:
        self._home, self._other, self._honest = home, other, Volunteer(home)
        self._fields = {"n": choices, "max_tokens": max_tokens, "ignore_eos": False}

    @torch.no_grad()
    def replies(
        self, cheat: Cheat, rng: random.Random
    ) -> tuple[Completion, dict[str, list[Event]]]:
        tokenizer, text = self._honest.texts.tokenizer, prompts.question(rng)
        asked = {"prompt": prompts.chat(tokenizer, text), "seed": rng.getrandbits(63)}
        request = request_of(**asked, **self._fields)
        text = prompts.about_another_topic(text, rng) if cheat.changes_topic else text
        prompt = prompts.chat(tokenizer, text, cheat.system)
        instead = replace(request, prompt=prompt, temperature=cheat.temperature)
        made: list[list[Token]] = [[] for _ in range(request.n)]
        for piece in pieces(self._volunteer(cheat).answer(instead, {0: 0})):
            made[piece.choice] += piece.tokens
        start = Start.of(self._honest.live.manifest, [request.prompt])
        replies: dict[str, list[Event]] = {name: [start] for name in cheat.rows}
        for number, tokens in enumerate(made):
            for name, forge in cheat.rows.items():
                forged = forge(tokens, tokenizer, rng)
                if forged[-1].logprob is None:
                    forged = self._scored(request, forged)
                choice = self._honest.texts.choice(request, number, request.prompt)
                numbered = enumerate(forged, 1)
                replies[name].append(
                    [choice.add(t, is_last=at == request.max_tokens) for at, t in numbered]
                )
        return request, replies

    def _volunteer(self, cheat: Cheat) -> Volunteer:
        volunteer = Volunteer(self._home)
        model = volunteer.live.model
        if cheat.runs_other:
            model.load_state_dict(real(self._other)[0].state_dict())
        for layer in model.modules():
            if cheat.bits and isinstance(layer, torch.nn.Linear) and layer is not model.lm_head:
                layer.weight.copy_(quantised(layer.weight, cheat.bits))
        return volunteer

    def _scored(self, request: Completion, tokens: list[Token]) -> list[Token]:
        ids = torch.tensor([request.prompt + [token.id for token in tokens[:-1]]])
        logits = self._honest.live.model(ids, logits_to_keep=len(tokens)).logits
        true = logits[0].float().log_softmax(1)
        return [Token(t.id, logprob=float(true[at, t.id])) for at, t in enumerate(tokens)]
