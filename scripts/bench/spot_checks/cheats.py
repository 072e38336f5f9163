"""Dishonest volunteers, and the replies that they make."""

import random
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from pulse_p2p.api.backend import Event, Start, Token
from pulse_p2p.api.files import SmallFiles
from pulse_p2p.api.requests import Completion
from pulse_p2p.engines.choices import Backend
from pulse_p2p.store.home import Home
from pulse_p2p.tools.demo.cheat import quantised
from pulse_p2p.weights.precision import Precision
from scripts.bench.spot_checks import prompts
from scripts.bench.spot_checks.runs import kept, published, real
from scripts.bench.spot_checks.volunteers import Made, by_server
from tests.rollouts.checks.replies import pieces, request_of

FULL, EIGHT = Precision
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


class Row(NamedTuple):
    name: str
    forge: Forgery = _as_made  # what is done to its replies afterwards
    claims: Precision = FULL


class Cheat(NamedTuple):
    """One way to generate."""

    rows: tuple[Row, ...]
    weights: str | int | None = None  # "other", or the bits that they are rounded to
    precision: Precision = FULL
    temperature: float = 1.0
    system: str = prompts.SYSTEM
    changes_topic: bool = False
    requests: int = 6
    choices: int = 1
    max_tokens: int = 1000


HONEST, HONEST_8 = Row("is honest"), Row("is honest, at 8 bits", claims=EIGHT)
CHEATS = (
    Cheat(
        (
            HONEST,
            Row("shuffles the true logprobs", _shuffled),
            Row("invents logprobs that are right to 30%", _guessed),
            Row("forces an end in the second half", _cut),
            Row("forces an end at the first full stop", _cut_at_stop),
            Row("forces an answer of two tokens and an end", _forced),
            Row("has full weights, and claims 8 bits", claims=EIGHT),
        ),
        requests=10,
    ),
    Cheat((HONEST_8, Row("has 8-bit weights, and claims full ones")), precision=EIGHT, requests=10),
    Cheat((Row("runs another model"),), "other", requests=3),
    Cheat(
        (
            Row("has 4-bit weights"),
            Row("has 4-bit weights, and claims 8 bits", claims=EIGHT),
            Row("has 4-bit weights, and reports the true logprobs", _rescored),
        ),
        weights=4,
    ),
    Cheat((Row("has 6-bit weights"), Row("has 6-bit weights, and claims 8 bits", claims=EIGHT)), 6),
    Cheat((Row("changes one word of the prompt"),), changes_topic=True, requests=3),
    Cheat((Row("samples at temperature 0.8 for 1"),), temperature=0.8),
    Cheat((Row("samples at temperature 1.2 for 1"),), temperature=1.2),
    # Only its first tokens show this, so longer replies would change nothing but the cost.
    Cheat(
        (Row("changes the system prompt"),),
        system="Be brief.",
        requests=48,
        choices=8,
        max_tokens=8,
    ),
)


class Bench:
    """Makes each cheat's replies, as they would reach the gateway."""

    def __init__(self, folder: Path, model: str, other: str, backend: Backend) -> None:
        self._folder, self._name, self._other, self._backend = folder, model, other, backend
        self.home = published(folder / "home", partial(real, model))
        self._manifest = Home(self.home).newest_held()
        self._texts = SmallFiles(self.home).texts(self._manifest)

    def replies(self, cheat: Cheat, row: Row) -> Iterator[tuple[Completion, list[Event]]]:
        path, rng = self._folder / "replies" / cheat.rows[0].name, random.Random(row.name)
        for request, made in kept(path, Made, partial(self._make, cheat)):
            events: list[Event] = [Start.of(self._manifest, [request.prompt], row.claims)]
            for number in range(request.n):
                tokens = [piece.tokens[0] for piece in pieces(made) if piece.choice == number]
                if (forged := row.forge(tokens, self._texts.tokenizer, rng))[-1].logprob is None:
                    forged = self._scored(request, forged)
                choice, last = (
                    self._texts.choice(request, number, request.prompt),
                    request.max_tokens,
                )
                events.append([choice.add(t, is_last=at == last) for at, t in enumerate(forged, 1)])
            yield request, events

    def _make(self, cheat: Cheat) -> Made:
        rng, tokenizer, asked, instead = (
            random.Random(cheat.rows[0].name),
            self._texts.tokenizer,
            [],
            [],
        )
        fields = {"n": cheat.choices, "max_tokens": cheat.max_tokens, "ignore_eos": False}
        for _ in range(cheat.requests):
            text = prompts.question(rng, is_long=cheat.choices == 1)
            prompt = prompts.chat(tokenizer, text)
            asked.append(request_of(prompt=prompt, seed=rng.getrandbits(63), **fields))
            text = prompts.about_another_topic(text, rng) if cheat.changes_topic else text
            prompt = prompts.chat(tokenizer, text, cheat.system)
            instead.append(replace(asked[-1], prompt=prompt, temperature=cheat.temperature))
        home = self.home
        if cheat.weights:
            home = published(
                self._folder / f"home-{cheat.weights}", partial(self._load, cheat.weights)
            )
        answer = by_server(backend=self._backend, precision=cheat.precision)
        return list(zip(asked, answer(home, instead, rng), strict=True))

    def _load(self, weights: str | int) -> tuple[Any, Any]:
        model, tokenizer = real(self._name)
        if isinstance(weights, str):
            model.load_state_dict(real(self._other)[0].state_dict())
            return model, tokenizer
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear) and layer is not model.lm_head:
                layer.weight.copy_(quantised(layer.weight, weights))
        return model, tokenizer

    @cached_property
    def _model(self) -> Any:
        return real(self._name)[0]

    @torch.no_grad()
    def _scored(self, request: Completion, tokens: list[Token]) -> list[Token]:
        ids = torch.tensor([request.prompt + [token.id for token in tokens[:-1]]])
        true = self._model(ids, logits_to_keep=len(tokens)).logits[0].float().log_softmax(1)
        return [Token(t.id, logprob=float(true[at, t.id])) for at, t in enumerate(tokens)]
