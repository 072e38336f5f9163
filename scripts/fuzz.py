"""Fuzz every parser of ours, a group at a time, with bounds checks in the patch decoder.

    python scripts/fuzz.py [--seconds 300] [--seed 0] [GROUP...]

Each group gets that much CPU time in a process of its own, capped at 2 GiB of memory, and its
parsers share the time evenly. A failure names its case and seed, and ends the script.
The cases are in tests/protocols/fuzzing/targets.py.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

MEMORY_BYTES = 2 << 30


def fuzz(group: str, seconds: float, seed: int, tmp: Path) -> None:
    from tests.protocols.fuzzing.targets import TARGETS, run_case

    cases = TARGETS[group]
    for case in cases:  # compiling and importing are not fuzzing
        for number in range(seed, seed + 30):
            run_case(case, number, tmp)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    spent_s, slowest_s = dict.fromkeys(cases, 0.0), dict.fromkeys(cases, 0.0)
    tried: Counter[object] = Counter()
    accepted: Counter[object] = Counter()
    while sum(spent_s.values()) < seconds:
        case = min(cases, key=spent_s.__getitem__)
        began = time.process_time()
        accepted[case] += run_case(case, seed + tried[case], tmp)
        took_s = time.process_time() - began
        tried[case] += 1
        spent_s[case] += took_s
        slowest_s[case] = max(slowest_s[case], took_s)
    for case in cases:
        print(
            f"{group:12}{case.__name__:18}{spent_s[case]:5.0f} s{tried[case]:11,} inputs"
            f"{accepted[case]:11,} accepted   slowest {1000 * slowest_s[case]:.0f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", metavar="GROUP", help="all of them by default")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0, help="of the first input")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as tmp:
        # numba does not key its cache on bounds checking, so this needs a cache of its own.
        os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=tmp)
        sys.path.insert(0, str(Path(__file__).parents[1]))
        from tests.protocols.fuzzing.targets import TARGETS

        if unknown := set(options.groups) - TARGETS.keys():
            parser.error(f"{min(unknown)!r} is not one of {', '.join(TARGETS)}")
        if len(options.groups) == 1:
            fuzz(options.groups[0], options.seconds, options.seed, Path(tmp))
            return
    for group in options.groups or TARGETS:
        flags = [f"--seconds={options.seconds}", f"--seed={options.seed}"]
        if status := subprocess.call([sys.executable, __file__, group, *flags]):
            sys.exit(status)


if __name__ == "__main__":
    main()
