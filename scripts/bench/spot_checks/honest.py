"""Whether spot checks ever accuse an honest volunteer, over long replies that span versions.

    python -m scripts.bench.spot_checks.honest FOLDER [--scale 0.05] [--only 'tiny*' '*8 bits']

Each row is one volunteer, whose sums carry over from reply to reply. The replies are kept in
FOLDER, and so are each row's verdicts until the checker's code changes. So it can be stopped and
run again, and a change of rules repeats only the checking. Granite needs about 12 GB of memory.
"""

import argparse
import gc
import math
import random
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatch
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from pulse_p2p.api.files import SmallFiles
from pulse_p2p.engines.choices import Backend
from pulse_p2p.rollouts.checks.verifier import Verifier
from pulse_p2p.rollouts.core.verdicts import TESTS, Judge, Reply, Sample, Verdict
from pulse_p2p.store.home import Home
from pulse_p2p.weights.precision import Precision
from scripts.bench.spot_checks import prompts
from scripts.bench.spot_checks.runs import MIXTURE, SMALL, kept, published, real, rules_id
from scripts.bench.spot_checks.volunteers import Answer, Made, by_server, by_transformers
from tests.model.models import byte_tokenizer, tiny
from tests.rollouts.checks.architectures import ARCHITECTURES
from tests.rollouts.checks.replies import pieces, request_of


class Model(NamedTuple):
    name: str
    load: Callable[[], tuple[Any, Any]]
    versions: int
    is_real: bool = True


class Load(NamedTuple):
    """Requests that are answered together."""

    lengths: tuple[int, ...]
    choices: int


class Row(NamedTuple):
    model: Model
    volunteer: str
    tokens: int  # at full scale
    loads: tuple[Load, ...]  # in turn
    answers: tuple[Answer, ...]  # in turn
    wants_experts: bool = False

    @property
    def name(self) -> str:
        return f"{self.model.name}, {self.volunteer}"


_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 128}
_ROPE |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
_LONG_ROPE = partial(tiny, "phi3", original_max_position_embeddings=128, rope_parameters=_ROPE)
_SMALL, _GRANITE = (
    Model("SmolLM2", partial(real, SMALL), 5),
    Model("Granite", partial(real, MIXTURE), 3),
)
_TRANSFORMERS = by_transformers(attention="eager"), by_transformers(), by_transformers("float32")
_TORCH, _TORCH_8 = (by_server(),), (by_server(precision=Precision.EIGHT_BIT),)
_LLAMA = (by_server(backend=Backend.LLAMA_CPP),)
_LLAMA_8 = (by_server(backend=Backend.LLAMA_CPP, precision=Precision.EIGHT_BIT),)
_USUAL, _SHORT = Load((250,) * 8, 4), Load((6,) * 33, 8)
_LONG = Load((500,) * 6, 4), Load((1000, 1000, 2000), 2), *[_USUAL] * 4


def _tiny(name: str, tokens: int, make: Callable[[], Any] | None = None) -> Row:
    make = make or ARCHITECTURES[name]
    model = Model(f"tiny {name}", lambda: (make(), byte_tokenizer()), 21, is_real=False)
    loads = Load((4096,), 8), Load((200,), 64), Load((1000,), 48), Load((400,), 64)
    return Row(model, "transformers", tokens, loads, _TRANSFORMERS)


ROWS = (
    _tiny("mixtral", 230_000),
    _tiny("llama", 230_000),
    _tiny("longrope", 100_000, _LONG_ROPE),
    _tiny("gpt-oss", 70_000),
    _tiny("qwen3.5", 90_000),
    _tiny("lfm2", 140_000),
    _tiny("bamba", 45_000),
    Row(_SMALL, "llama.cpp, 8 bits", 52_000, _LONG, _LLAMA_8),
    Row(_SMALL, "llama.cpp, 8 bits, short replies", 3_000, (_SHORT,), _LLAMA_8),
    Row(_SMALL, "llama.cpp", 31_000, (_USUAL, _USUAL, _USUAL, Load((1000,), 4)), _LLAMA),
    Row(_SMALL, "torch, short replies", 1_500, (_SHORT,), _TORCH),
    Row(_SMALL, "torch, 8 bits", 2_000, (_USUAL,), _TORCH_8),
    Row(_SMALL, "transformers", 2_000, (Load((200,), 16),), _TRANSFORMERS),
    Row(_GRANITE, "llama.cpp, 8 bits", 5_000, (Load((400,) * 4, 4),), _LLAMA_8),
    Row(_GRANITE, "llama.cpp, short replies", 1_500, (_SHORT,), _LLAMA),
    Row(_GRANITE, "torch, with its experts", 2_000, (Load((150,) * 4, 8),), _TORCH, True),
)


class Result(NamedTuple):
    """Of one reply."""

    tokens: int
    verdict: Verdict
    peaks: list[float]
    noise: float


class Recorder(Judge):
    def __init__(self) -> None:
        super().__init__()
        self.results: list[Result] = []

    def weigh(self, volunteer: str, samples: Sequence[Sample], precision: Precision) -> Verdict:
        suspicion, tokens = self.suspicion(volunteer), sum(len(s.readings) for s in samples)
        verdict = super().weigh(volunteer, samples, precision)
        self.results.append(Result(tokens, verdict, suspicion.peaks, self.noises[precision].level))
        return verdict


def make(row: Row, home: Path, number: int, most_tokens: int) -> Made:
    gc.collect()  # the last volunteer's model must be gone before the next is loaded
    model, rng, requests = row.model, random.Random(f"{row.name} {number}"), []
    tokenizer = SmallFiles(home).texts(Home(home).newest_held()).tokenizer
    lengths, choices = row.loads[number % len(row.loads)]
    share = 1.1 * most_tokens / (sum(lengths) * choices)  # since some choices end early
    for length in lengths:
        length = min(length, max(math.ceil(share * length), 2 * model.versions))
        fields = {"n": choices, "max_tokens": length, "seed": rng.getrandbits(63)}
        if model.is_real:
            fields["prompt"] = prompts.chat(tokenizer, prompts.question(rng))
            fields["ignore_eos"] = rng.random() < 0.75  # or few replies would be long
        else:
            fields["prompt"] = rng.choices(range(256), k=rng.randint(8, 90))
        fields["return_routed_experts"] = row.wants_experts
        requests.append(request_of(**fields | rng.choice(prompts.SAMPLERS)))
    answer = row.answers[number % len(row.answers)]
    return list(zip(requests, answer(home, requests, rng), strict=True))


def batches_of(row: Row, folder: Path, scale: float) -> Iterator[list[Reply]]:
    home, left = home_of(row, folder), int(scale * row.tokens)
    for number in count():
        if left <= 0:
            return
        path = folder / "replies" / f"{row.name} {number}"
        made = kept(path, Made, partial(make, row, home, number, left))
        left -= tokens_of(batch := [Reply("honest", *each, is_seeded=True) for each in made])
        yield batch


def tokens_of(replies: list[Reply]) -> int:
    return sum(len(pieces(reply.events)) for reply in replies)


def home_of(row: Row, folder: Path) -> Path:
    return published(folder / row.model.name, row.model.load, row.model.versions)


def check(row: Row, folder: Path, scale: float) -> list[Result]:
    gc.collect()
    verifier = Verifier(home_of(row, folder), ["cpu"], row.model.versions)
    verifier.judge = judge = Recorder()
    for batch in batches_of(row, folder, scale):
        found = verifier.check(batch)
        assert found == [result.verdict for result in judge.results[-len(batch) :]], found
    return judge.results


def line(name: str, results: list[Result]) -> str:
    tokens = sum(result.tokens for result in results)
    cells = [name, len(results), f"{tokens:,}"]
    cells += (sum(bool(r.verdict[at]) for r in results) for at in (0, 1))
    for of_chance in False, True:
        tests = [at for at, test in enumerate(TESTS) if test.is_of_chance == of_chance]
        cells.append(f"{max(result.peaks[at] for result in results for at in tests):.0%}")
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER")
    add("--scale", type=float, default=1.0, help="of every row's tokens")
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="of the rows' names")
    add("--make", action="store_true", help="make the replies, and check none")
    options, every = parser.parse_args(), []
    heading = "Accused | Doubted | Highest sum: distances | Likelihoods"
    print(f"| Volunteer | Replies | Tokens | {heading} |\n{'|---' * 7}|")
    for row in (row for row in ROWS if any(fnmatch(row.name, each) for each in options.only)):
        tokens = sum(map(tokens_of, batches_of(row, options.folder, options.scale)))
        if options.make:
            print(f"| {row.name} | | {tokens:,} |", flush=True)
            continue
        path = options.folder / rules_id() / f"{row.name} {tokens}"
        results = kept(path, list[Result], partial(check, row, options.folder, options.scale))
        print(line(row.name, results), flush=True)
        every += results
    if any(result.verdict.fault for result in every):
        raise SystemExit("an honest volunteer was accused")
    if tokens := sum(result.tokens for result in every):
        print(line("all", every))
        print(f"With 95% confidence, under one accusation in {tokens // 3:,} tokens of this mix.")


if __name__ == "__main__":
    main()
