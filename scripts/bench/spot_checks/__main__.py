"""How often spot checks accuse an honest worker, and how soon they catch each kind of cheat.

Replies are saved in FOLDER, so a second run only repeats the statistics. `--part fit` is a
separate, smaller set of replies: tune thresholds on that, and report the other.

    python -m scripts.bench.spot_checks FOLDER
"""

import argparse
import math
import random
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pulse_p2p.rollouts.core.verdicts import RECORD_TOKENS, Evidence, Sample
from scripts.bench.spot_checks.pools import CHEATS, HONEST, Check, gather, run_noise
from scripts.bench.spot_checks.workers import Run

FIT_SHARE = 0.1


def honest_cells(samples: list[Sample], noise: float) -> list[object]:
    """One worker makes every reply, and starts afresh if it is accused."""
    evidence, accused, doubted, peak = Evidence(), 0, 0, 0.0
    for sample in samples:
        verdict = evidence.add([sample], noise)
        accused, doubted = accused + bool(verdict.fault), doubted + bool(verdict.doubt)
        peak = max(peak, *evidence.peaks)
        evidence = Evidence() if verdict.fault else evidence
    return [f"{accused}, {doubted}", f"{peak:.0%}"]


def tokens_until_caught(samples: list[Sample], noise: float) -> float:
    evidence, tokens = Evidence(), 0
    for sample in samples:
        if (tokens := tokens + len(sample.readings)) > RECORD_TOKENS:
            break
        if evidence.add([sample], noise).fault:
            return tokens
    return math.inf


def cheat_cells(samples: list[Sample], noise: float, orders: int) -> list[object]:
    rng = random.Random(0)
    counts = [tokens_until_caught(rng.sample(samples, len(samples)), noise) for _ in range(orders)]
    caught = [count for count in counts if count < math.inf]
    spread = f"{statistics.median_low(caught)}, {max(caught)}" if caught else ""
    return [f"{len(caught) / orders:.1%}", spread]


def row(name: str, checks: list[Check], cells: Callable[[list[Sample]], list[object]]) -> str:
    tokens = sum(len(check.seeded.readings) for check in checks)
    seeded, engine = [c.seeded for c in checks], [c.engine for c in checks]
    return " | ".join(map(str, [name, len(checks), f"{tokens:,}", *cells(seeded), *cells(engine)]))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="use another for each model")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a model id")
    add("--other", default="HuggingFaceTB/SmolLM2-135M", help="the model that one cheat runs")
    add("--sums", type=float, default=0.2, help="the share of prompts that ask for arithmetic")
    add("--part", choices=("fit", "report"), default="report")
    add("--honest", type=float, default=1.0, metavar="FACTOR", help="scale the honest samples")
    add("--cheats", type=float, default=1.0, metavar="FACTOR", help="scale the cheats' samples")
    add("--orders", type=int, default=300, help="in which each cheat's replies are checked")
    add("--only", nargs="+", default=[""], metavar="TEXT", help="workers with this in their name")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    run = Run(options.model, options.other, options.sums)
    noise = run_noise(run, options.folder)
    print(f"The run's noise is {noise:.4f}. Columns come twice: seeded, then as an engine.")
    of_cheat = partial(cheat_cells, noise=noise, orders=options.orders)
    for group, scale, cells, heading in (
        (CHEATS, options.cheats, of_cheat, "Caught | Tokens until then: median, most"),
        (HONEST, options.honest, partial(honest_cells, noise=noise), "Accused, doubted | Peak"),
    ):
        print(f"\n| Worker | Replies | Tokens | {heading} | {heading} |\n{'|---' * 7}|")
        scale *= FIT_SHARE if options.part == "fit" else 1
        for worker in (w for w in group if any(text in w.name for text in options.only)):
            pool = gather(run, worker, worker.tokens * scale, options.folder / options.part, noise)
            for name, checks in pool.items():
                print(f"| {row(name, checks, cells)} |", flush=True)


if __name__ == "__main__":
    main()
