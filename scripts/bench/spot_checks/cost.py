"""What a check costs, beside one bare forward pass over the same tokens and beside making them.

    python -m scripts.bench.spot_checks.cost FOLDER [--vocabulary 150000 --top-p 0.95]

Times are the process's CPU time, and memory is its peak. Generating and checking each have a
process of their own. The generator is the built-in server. The reply is kept in FOLDER, so a second
run only checks it.
"""

import argparse
import multiprocessing
import random
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from pulse_p2p.api.backend import Event
from pulse_p2p.api.files import SmallFiles
from pulse_p2p.api.requests import Completion
from pulse_p2p.common.units import show_bytes
from pulse_p2p.engines.builtin.widening import widened
from pulse_p2p.engines.choices import Backend
from pulse_p2p.rollouts.checks.verifier import Verifier
from pulse_p2p.rollouts.core.verdicts import Reply
from pulse_p2p.store.home import Home
from scripts.bench.spot_checks import prompts
from scripts.bench.spot_checks.runs import SMALL, published, real
from scripts.bench.spot_checks.volunteers import by_server
from tests.rollouts.checks.replies import pieces, request_of

Made = tuple[Completion, list[Event], list[Event], float, int]
WARM_UP = {"n": 8, "max_tokens": 40}  # enough tokens for the verifier to learn the run's noise


def with_vocabulary(name: str, size: int | None) -> tuple[Any, Any]:
    """The added tokens are copies of the one that is least likely to begin a text."""
    model, tokenizer = real(name)
    if size:
        known, rare = model.config.vocab_size, model(torch.tensor([[1]])).logits[0, 0].argmin()
        model.resize_token_embeddings(size, mean_resizing=False)
        for layer in model.get_input_embeddings(), model.get_output_embeddings():
            layer.weight[known:] = layer.weight[rare].clone()
    return model, tokenizer


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    began = time.process_time()
    return work(), time.process_time() - began


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def publish(home: Path, options: argparse.Namespace) -> None:
    published(home, partial(with_vocabulary, options.model, options.vocabulary))


def generate(home: Path, saved: Path, options: argparse.Namespace) -> None:
    tokenizer = SmallFiles(home).texts(Home(home).newest_held()).tokenizer
    prompt = prompts.chat(tokenizer, "Write a long story about the sea.")
    fields = {"max_tokens": options.tokens, "top_p": options.top_p}
    request = request_of(prompt=prompt, n=8, logprobs_mode="processed_logprobs", **fields)
    answer, rng = by_server(backend=options.backend), random.Random(0)
    (first,) = answer(home, [replace(request, **WARM_UP)], rng)
    (events,), seconds = timed(lambda: answer(home, [request], rng))
    saved.write_bytes(msgspec.msgpack.encode((request, first, events, seconds, peak_bytes())))


@torch.no_grad()
def check(home: Path, saved: Path, options: argparse.Namespace) -> None:
    request, first, events, made_s, made_bytes = msgspec.msgpack.decode(
        saved.read_bytes(), type=Made
    )
    verifier = Verifier(home, ["cpu"], max_lag=2)
    verifier.check([Reply("first", replace(request, **WARM_UP), first, True)])
    model = verifier._readers[0]._live.model
    rows = [request.prompt[:] for _ in range(request.n)]
    for piece in pieces(events):
        rows[piece.choice] += (token.id for token in piece.tokens)

    def bare() -> None:
        for ids in rows:
            with widened(model, len(ids)):
                model(torch.tensor([ids[:-1]]), use_cache=False, logits_to_keep=options.tokens)

    # The bare pass reads the prompt for every choice, so its time is scaled to reading it once.
    share = (len(request.prompt) + request.n * options.tokens) / sum(map(len, rows))
    checks, bares, check_bytes = [], [], 0
    for number in range(options.rounds):
        (verdict,), seconds = timed(
            partial(verifier.check, [Reply(str(number), request, events, True)])
        )
        assert verdict.has_record or options.tokens < 125, verdict
        checks.append(seconds)
        check_bytes = check_bytes or peak_bytes()
        bares.append(share * timed(bare)[1])
    check_s, bare_s = min(checks), min(bares)
    print(f"bare pass {bare_s:.1f} s; check {check_s:.1f} s; generating {made_s:.1f} s")
    print(f"a check costs {check_s / bare_s:.2f} bare passes, {check_s / made_s:.2f} of generating")
    print(f"peak memory: checking {show_bytes(check_bytes)}, generating {show_bytes(made_bytes)}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="use another for each model")
    add("--model", default=SMALL, help="a folder or a model id")
    add("--tokens", type=int, default=1000, help="in each of 8 choices")
    add("--vocabulary", type=int, help="add unlikely tokens up to this many")
    add("--top-p", type=float, default=1.0)
    add("--backend", type=Backend, default=Backend.TORCH, help="that generates")
    add("--rounds", type=int, default=2, help="the quickest counts")
    options = parser.parse_args()
    home = options.folder / f"home-{options.vocabulary}"
    saved = options.folder / f"{home.name} {options.tokens} {options.top_p} {options.backend}"
    steps = [partial(publish, home), partial(generate, home, saved)] * (not saved.exists())
    for step in *steps, partial(check, home, saved):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            process.apply(step, [options])


if __name__ == "__main__":
    main()
