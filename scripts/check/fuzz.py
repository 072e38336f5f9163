"""Fuzz every parser of ours, with bounds checks in the patch decoder, in 2 GiB of memory.

    python -m scripts.check.fuzz [--seconds 300] [--seed 0] [GROUP...]

Each case gets that much CPU time. They take turns, so Ctrl-C gives a fair report. A failure names
its case and seed. The cases and their groups are in tests/protocols/fuzzing/targets.py.
"""

import argparse
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from threading import Event

ROOT = Path(__file__).parents[2]
MEMORY_BYTES = 2 << 30
TURN_S = 0.1

os.environ["NUMBA_BOUNDSCHECK"] = "1"
sys.path.insert(0, str(ROOT))

from tests.protocols.fuzzing.targets import TARGETS, run_case  # noqa: E402


@dataclass
class Tally:
    group: str
    case: Callable[..., None]
    spent_s: float = 0
    slowest_s: float = 0
    inputs: int = 0
    accepted: int = 0
    failures: int = 0

    def take_turn(self, seed: int, tmp: Path) -> None:
        until_s = self.spent_s + TURN_S
        while self.spent_s < until_s:
            began = time.process_time()
            try:
                self.accepted += run_case(self.case, seed + self.inputs, tmp)
            except Exception:
                self.failures += 1
                if self.failures <= 3:
                    traceback.print_exc()
            took_s = time.process_time() - began
            self.spent_s, self.slowest_s = self.spent_s + took_s, max(self.slowest_s, took_s)
            self.inputs += 1

    def __str__(self) -> str:
        return (
            f"{self.group:12}{self.case.__name__:18}{self.spent_s:5.0f} s{self.inputs:11,} inputs"
            f"{self.accepted:11,} accepted{self.failures:4} failed"
            f"   slowest {1000 * self.slowest_s:.0f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0, help="of the first input")
    options = parser.parse_args()
    if unknown := set(options.groups) - TARGETS.keys():
        parser.error(f"{min(unknown)!r} is not one of {', '.join(TARGETS)}")
    stopped = Event()  # a KeyboardInterrupt is lost if it lands in a finalizer
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: stopped.set())
    tallies = [Tally(group, case) for group in options.groups or TARGETS for case in TARGETS[group]]
    with tempfile.TemporaryDirectory() as tmp:
        for tally in tallies:  # compiling and importing are not fuzzing
            for number in range(20):
                run_case(tally.case, number, Path(tmp))
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
        while (behind := min(tallies, key=lambda tally: tally.spent_s)).spent_s < options.seconds:
            behind.take_turn(options.seed, Path(tmp))
            if stopped.is_set():
                break
    print(*tallies, sep="\n")
    sys.exit(any(tally.failures for tally in tallies))


if __name__ == "__main__":
    main()
