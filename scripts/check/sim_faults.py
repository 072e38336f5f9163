#!/usr/bin/env python3
"""Simulate many tiny swarms under mixed faults. Each must converge once the faults heal."""

import argparse
import sys

from tests.sim.chaos import failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    arguments = parser.parse_args()
    failed = 0
    for seed in range(arguments.seed, arguments.seed + arguments.runs):
        try:
            found = failures(seed)
        except Exception as error:
            error.add_note(f"replay with --seed {seed} --runs 1")
            raise
        if found:
            failed += 1
            print(f"seed {seed}: {'; '.join(dict.fromkeys(found))}", flush=True)
    print(f"{arguments.runs - failed} of {arguments.runs} runs kept every promise")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
