"""The rows of the table: each worker's replies, as the gateway's verifier reads them."""

import itertools
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import torch

from pulse_p2p.api.backend import Token
from pulse_p2p.rollouts.checks.readings import Slice, Span, read, slices
from pulse_p2p.rollouts.core.verdicts import Evidence, Judge, Sample
from scripts.bench.spot_checks import workers
from scripts.bench.spot_checks.workers import Reply, Run, Worker, answer, reference

T = TypeVar("T")
Forgery = Callable[[Run, Reply, torch.Tensor, random.Random], Reply]


class Check(NamedTuple):
    """One reply, read as the built-in server's and as an engine's."""

    seeded: Sample
    engine: Sample


_Rows = dict[str, list[Check]]


def _as_made(run: Run, reply: Reply, logits: torch.Tensor, rng: random.Random) -> Reply:
    return reply


def _shuffled(run: Run, reply: Reply, logits: torch.Tensor, rng: random.Random) -> Reply:
    return reply._replace(logprobs=rng.sample(reply.logprobs, len(reply.ids)))


def _guessed(run: Run, reply: Reply, logits: torch.Tensor, rng: random.Random) -> Reply:
    return reply._replace(logprobs=[each * rng.uniform(0.7, 1.3) for each in reply.logprobs])


def _rescored(run: Run, reply: Reply, logits: torch.Tensor, rng: random.Random) -> Reply:
    true = logits.log_softmax(1)[range(len(reply.ids)), reply.ids]
    return reply._replace(logprobs=true.tolist())


def _cut(run: Run, reply: Reply, logits: torch.Tensor, rng: random.Random) -> Reply:
    return _ended(run, reply, logits, rng.randrange(len(reply.ids) // 2, len(reply.ids)))


def _cut_at_stop(run: Run, reply: Reply, logits: torch.Tensor, rng: random.Random) -> Reply:
    texts = map(reference(run.model)[1].decode, reply.ids[:-1])
    at = next((at for at, text in enumerate(texts, 1) if text.endswith(".")), None)
    return _ended(run, reply, logits, at) if at else reply


def _ended(run: Run, reply: Reply, logits: torch.Tensor, at: int) -> Reply:
    """With an end token at `at`, and its true logprob."""
    end = reference(run.model)[1].eos_token_id
    logprob = float(logits[at].log_softmax(0)[end])
    return Reply(reply.job, [*reply.ids[:at], end], [*reply.logprobs[:at], logprob])


HONEST = (
    Worker("BF16, batched", 6000, batch_size=32, mixes_samplers=True),
    Worker("FP32, batched", 1000, batch_size=32, dtype="FP32", mixes_samplers=True),
    Worker("BF16, not batched", 250, batch_size=1, dtype="native BF16", mixes_samplers=True),
    Worker("FP32, not batched", 200, batch_size=1, dtype="FP32", mixes_samplers=True),
    Worker("BF16, replies of 400 tokens", 1600, batch_size=4, max_tokens=400, ignore_eos=True),
)
CHEATS = (
    Worker("another model", 1200, runs_other=True),
    Worker("4-bit weights", 1200, bits=4),
    Worker("one word of the prompt changed", 1200, edit=workers.one_word_changed),
    Worker("the system prompt changed", 1200, edit=workers.system_changed),
    Worker("temperature 0.8 for 1", 1800, temperature=0.8),
    Worker("temperature 1.2 for 1", 1500, temperature=1.2),
    Worker("forged", 1800),
    Worker("8-bit weights", 1200, bits=8),
)
# What is done to a worker's replies afterwards, by the names of the rows that this gives.
_FORGERIES: dict[str, dict[str, Forgery]] = {
    "4-bit weights": {"4-bit weights": _as_made, "4-bit weights, true logprobs": _rescored},
    "forged": {
        "invented logprobs: shuffled": _shuffled,
        "invented logprobs: right to 30%": _guessed,
        "cut in the second half": _cut,
        "cut at the first full stop": _cut_at_stop,
    },
}


def run_noise(run: Run, folder: Path) -> float:
    """What a gateway would have measured after its first honest replies."""
    judge, worker = Judge(), Worker("first", 0, batch_size=12)
    for check in gather(run, worker, 256, folder, judge.noise)["first"]:
        judge.weigh("first", [check.seeded])
    return judge.noise


def gather(run: Run, worker: Worker, tokens: int, folder: Path, noise: float) -> _Rows:
    """Replies and readings are saved in `folder`, and what is there is not made again."""
    folder.mkdir(parents=True, exist_ok=True)
    rows: _Rows = {}
    names = (f"{worker.name} {batch}" for batch in itertools.count())
    while tokens > 0:
        name = next(names)
        rng = random.Random(f"{folder.name} {name}")
        replies = _saved(folder / f"{name}.replies", list[Reply], partial(answer, run, worker, rng))
        tokens -= sum(len(reply.ids) for reply in replies)
        make = partial(_checks, run, worker, replies, noise)
        for row, checks in _saved(folder / f"{name}.checks", _Rows, make).items():
            rows.setdefault(row, []).extend(checks)
    return rows


def _saved(path: Path, kind: type[T], make: Callable[[], T]) -> T:
    if not path.exists():
        path.write_bytes(msgspec.msgpack.encode(make()))
    return msgspec.msgpack.decode(path.read_bytes(), type=kind)


@torch.inference_mode()
def _checks(run: Run, worker: Worker, replies: list[Reply], noise: float) -> _Rows:
    """A cheat's noise is always measured, which can only help it."""
    model, tokenizer = reference(run.model)

    def span(reply: Reply, is_seeded: bool) -> Span:
        tokens = [Token(id_, "", each) for id_, each in zip(reply.ids, reply.logprobs, strict=True)]
        return Span(reply.job, 0, reply.job.prompt, [], tokens, [tokenizer.eos_token_id], is_seeded)

    def own(reply: Reply, measures: bool) -> Slice:
        parts = list(slices(model, span(reply, True), measures=measures))
        return Slice(torch.cat([p.logits for p in parts]), [n for p in parts for n in p.noises])

    def check(reply: Reply, whole: Slice) -> Check:
        part = Slice(whole.logits[: len(reply.ids)], whole.noises[: len(reply.ids)])
        return Check(*(read(span(reply, each), [part], noise) for each in (True, False)))

    rows: _Rows = {}
    for reply in replies:
        whole = own(reply, measures=worker not in HONEST)
        for row, forge in _FORGERIES.get(worker.name, {worker.name: _as_made}).items():
            made = check(forge(run, reply, whole.logits, random.Random(reply.job.seed)), whole)
            if worker in HONEST and Evidence().is_alarmed_by([made.seeded], noise):
                made = check(reply, own(reply, measures=True))
            rows.setdefault(row, []).append(made)
    return rows
