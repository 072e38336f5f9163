"""Whether spot checks ever accuse an honest volunteer, over long replies that span versions.

    python -m scripts.bench.spot_checks.honest FOLDER [--scale 0.05] [--only mixtral llama]

At full scale it checks 1.1 million tokens, 120,000 of them from real models. Each reply adds a line
to a file in FOLDER, so it can be stopped and run again, and runs with another `--only` can share
the folder. All replies of a model count as one volunteer's, whose sums carry over until a restart.

The volunteer draws a token at a time with its cache kept across switches, in turn in BF16, in FP32
and with another attention kernel. The checker reads slices in BF16. Granite needs about 12 GB of
memory in BF16, so it is not run in FP32.
"""

import argparse
import gc
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pulse_p2p.rollouts.checks.verifier import Verifier
from pulse_p2p.rollouts.core.verdicts import TESTS, Reply
from scripts.bench.spot_checks import prompts
from scripts.bench.spot_checks.runs import SMALL, published, real
from tests.model.models import byte_tokenizer, tiny
from tests.rollouts.checks.architectures import ARCHITECTURES
from tests.rollouts.checks.replies import Volunteer, pieces, request_of

MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
ARITHMETIC = ("bfloat16", "sdpa"), ("float32", "sdpa"), ("bfloat16", "eager")


class Model(NamedTuple):
    load: Callable[[], tuple[Any, Any]]
    tokens: int  # to check, at full scale
    choices: int
    lengths: tuple[int, ...]
    versions: int
    is_real: bool = False
    arithmetic: tuple[tuple[str, str], ...] = ARITHMETIC


def _tiny(make: Callable[[], Any], tokens: int) -> Model:
    return Model(lambda: (make(), byte_tokenizer()), tokens, 12, (4000, 1000, 200), 21)


_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 128}
_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
MODELS = {
    "llama": _tiny(tiny, 150_000),
    "longrope": _tiny(
        partial(tiny, "phi3", original_max_position_embeddings=128, rope_parameters=_ROPE), 60_000
    ),
    "mixtral": _tiny(ARCHITECTURES["mixtral"], 300_000),
    "gpt-oss": _tiny(ARCHITECTURES["gpt-oss"], 120_000),
    "qwen3.5": _tiny(ARCHITECTURES["qwen3.5"], 150_000),
    "lfm2": _tiny(ARCHITECTURES["lfm2"], 100_000),
    "bamba": _tiny(ARCHITECTURES["bamba"], 100_000),
    "smollm2": Model(partial(real, SMALL), 90_000, 12, (200, 1000, 400), 6, is_real=True),
    "granite": Model(partial(real, MIXTURE), 30_000, 16, (100, 600, 200), 3, True, ARITHMETIC[::2]),
}


class Result(NamedTuple):
    """Of one reply."""

    tokens: int
    fault: str | None
    doubt: str | None
    peaks: list[float]
    noise: float
    made_s: float
    checked_s: float


def answer(home: Path, model: Model, number: int, most_tokens: int) -> Reply:
    gc.collect()  # the last volunteer's model must be gone before the next is loaded
    rng = random.Random(f"{home.name} {number}")
    dtype, attention = model.arithmetic[number % len(model.arithmetic)]
    volunteer = Volunteer(home, dtype)
    if attention == "eager":
        volunteer.live.model.set_attn_implementation(attention)
    if model.is_real:
        prompt = prompts.chat(volunteer.texts.tokenizer, prompts.question(rng))
    else:
        prompt = rng.choices(range(256), k=rng.randint(8, 90))
    length = model.lengths[(number + number // 3) % len(model.lengths)]
    length = min(length, max(most_tokens // model.choices, 2 * model.versions))
    fields = {"n": model.choices, "max_tokens": length, "seed": rng.getrandbits(63)}
    request = request_of(prompt=prompt, **fields | rng.choice(prompts.SAMPLERS))
    counts = [0, *sorted(rng.sample(range(1, length), model.versions - 2))]
    switches = {count: version for version, count in enumerate(counts, 1)}
    cached = [(0, len(prompt) // 2)] if rng.random() < 0.5 else []
    events = volunteer.answer(request, switches, cached)
    return Reply("honest", request, events, is_seeded=True)


def results_of(name: str, folder: Path, scale: float) -> list[Result]:
    model, path, verifier = MODELS[name], folder / f"{name}.jsonl", None
    results = msgspec.json.Decoder(Result).decode_lines(path.read_bytes()) if path.exists() else []
    while (left := int(scale * model.tokens) - sum(result.tokens for result in results)) > 0:
        home = published(folder / name, model.load, model.versions)
        verifier = verifier or Verifier(home, ["cpu"], max_lag=2)
        began = time.process_time()
        reply, made = answer(home, model, len(results), left), time.process_time()
        suspicion, (verdict,) = verifier.judge.suspicion(reply.volunteer), verifier.check([reply])
        if isinstance(verdict, Exception):
            raise verdict
        tokens, seconds = len(pieces(reply.events)), (made - began, time.process_time() - made)
        found = verdict.fault, verdict.doubt, suspicion.peaks, verifier.judge.noise
        results.append(Result(tokens, *found, *seconds))
        with path.open("ab") as file:
            file.write(msgspec.json.encode(results[-1]) + b"\n")
    return results


def row(name: str, results: list[Result]) -> str:
    tokens = sum(result.tokens for result in results)
    cells = [name, len(results), f"{tokens:,}"]
    cells += sum(bool(r.fault) for r in results), sum(bool(r.doubt) for r in results)
    for of_chance in False, True:
        tests = [at for at, test in enumerate(TESTS) if test.is_of_chance == of_chance]
        cells.append(f"{max(result.peaks[at] for result in results for at in tests):.0%}")
    cells.append(f"{tokens / sum(result.made_s + result.checked_s for result in results):,.0f}")
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--scale", type=float, default=1.0, help="of every model's tokens")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    options, every = parser.parse_args(), []
    print(
        "| Model | Replies | Tokens | Accused | Doubted | Highest sum: distances | Likelihoods |",
        end="",
    )
    print(f" Tokens per CPU-second |\n{'|---' * 8}|")
    for name in options.only:
        every += (results := results_of(name, options.folder, options.scale))
        print(row(name, results), flush=True)
    print(row("all", every))
    if any(result.fault for result in every):
        raise SystemExit("an honest volunteer was accused")
    tokens = sum(result.tokens for result in every)
    print(f"With 95% confidence, under one accusation in {tokens // 3:,} tokens of this mix.")


if __name__ == "__main__":
    main()
