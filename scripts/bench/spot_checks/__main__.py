"""How soon spot checks catch each kind of cheat. `honest` and `cost` measure the rest.

    python -m scripts.bench.spot_checks FOLDER

Each choice counts as one reply of a new volunteer, and they are judged in many random orders. What
the verifier read is saved in FOLDER, so a second run only repeats the statistics.
"""

import argparse
import math
import random
import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from pulse_p2p.rollouts.checks.verifier import Verifier
from pulse_p2p.rollouts.core.verdicts import Judge, Reply, Sample, Suspicion, Verdict
from scripts.bench.spot_checks.cheats import CHEATS, Bench
from scripts.bench.spot_checks.runs import SMALL, published, real

Rows = dict[str, tuple[float, list[Sample], list[Sample]]]  # the run's noise; seeded; as an engine


class Recorder(Judge):
    """It learns the run's noise from the first reply, and only records the later ones."""

    samples: Sequence[Sample] = ()

    def weigh(self, volunteer: str, samples: Sequence[Sample]) -> Verdict:
        self.samples = samples
        return super().weigh(volunteer, samples) if volunteer == "first" else Verdict()


def tokens_until_caught(samples: list[Sample], noise: float) -> float:
    suspicion, tokens = Suspicion(), 0
    for sample in samples:
        tokens += len(sample.readings)
        if suspicion.add([sample], noise).fault:
            return tokens
    return math.inf


def cells(samples: list[Sample], noise: float, orders: int) -> list[str]:
    rng = random.Random(0)
    counts = [tokens_until_caught(rng.sample(samples, len(samples)), noise) for _ in range(orders)]
    caught = [count for count in counts if count < math.inf]
    spread = f"{statistics.median_low(caught)}, {max(caught)}" if caught else ""
    return [f"{len(caught) / orders:.0%}", spread]


def read(verifier: Verifier, bench: Bench, cheat_number: int, request_number: int) -> Rows:
    while verifier.judge.is_due:
        request, replies = bench.replies(CHEATS[0], random.Random(verifier.judge.noise))
        verifier.check([Reply("first", request, replies["is honest"], True)])
    rng, rows = random.Random(f"{cheat_number} {request_number}"), {}
    request, replies = bench.replies(CHEATS[cheat_number], rng)
    for name, events in replies.items():
        rows[name] = verifier.judge.noise, [], []
        for samples, is_seeded in zip(rows[name][1:], (True, False), strict=True):
            (verdict,) = verifier.check([Reply(name, request, events, is_seeded)])
            assert verdict == Verdict(), verdict  # the exact checks find nothing in these cheats
            samples.extend(verifier.judge.samples)
    return rows


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="use another for each model and length")
    add("--model", default=SMALL, help="a folder or a model id")
    add("--other", default="HuggingFaceTB/SmolLM2-135M", help="the model that one cheat runs")
    add("--requests", type=int, default=3, help="for each cheat")
    add("--choices", type=int, default=4, help="of each request")
    add("--tokens", type=int, default=512, help="at most, in each choice")
    add("--orders", type=int, default=50, help="in which each cheat's replies are judged")
    add("--only", default="", metavar="TEXT", help="the cheats with this in their name")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    home = published(options.folder / "home", partial(real, options.model))
    verifier, bench = (
        Verifier(home, ["cpu"], 2),
        Bench(home, options.other, options.choices, options.tokens),
    )
    verifier.judge, heading = Recorder(), "Caught | Tokens until then: median, most"
    print(
        f"| The volunteer | Replies | Tokens | {heading} | As an engine: {heading} |\n{'|---' * 7}|"
    )
    for cheat_number, cheat in enumerate(CHEATS):
        if not any(options.only in name for name in cheat.rows):
            continue
        found = []
        for number in range(options.requests):
            if not (path := options.folder / f"{cheat_number}-{number}.readings").exists():
                path.write_bytes(
                    msgspec.msgpack.encode(read(verifier, bench, cheat_number, number))
                )
            found.append(msgspec.msgpack.decode(path.read_bytes(), type=Rows))
        for name in cheat.rows:
            noise = found[0][name][0]
            seeded, engine = ([s for rows in found for s in rows[name][at]] for at in (1, 2))
            row = [name, str(len(seeded)), f"{sum(len(sample.readings) for sample in seeded):,}"]
            row += (
                cell for each in (seeded, engine) for cell in cells(each, noise, options.orders)
            )
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
