"""Asynchronous training beside lock-step, on the preset training-8b, in simulated time.

    python -m scripts.bench.work_sim [--seed 0] [KEY=VALUE...]

The swarm is simulated once, for all the cases. It exits with 1 if the first case misses a goal.
"""

import argparse
import sys
import time

from pulse_p2p.cli.output import print_table
from pulse_p2p.sim import work
from pulse_p2p.sim.results import Outcome
from pulse_p2p.sim.scenario import load
from pulse_p2p.sim.study import assignment

PRESET = "training-8b"
CASES = {
    "asynchronous": {},
    "lock-step": {"max_staleness": 0, "steps": 9},
    "staleness 1": {"max_staleness": 1},  # so tight that groups do go stale
    "churn, cheats": {"stay": "1 h", "cheats": "2%", "steps": 60},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE")
    options = parser.parse_args()
    changes = dict(map(assignment, options.changes))
    swarm = Outcome(load(PRESET, changes | {"training": None}), options.seed)
    found, cpu_s = [], []
    for keys in CASES.values():
        began_at, scenario = time.process_time(), load(PRESET, changes | keys)
        found.append(work.forecast(scenario, swarm.publisher.member, swarm.homes(), options.seed))
        cpu_s.append(f"{time.process_time() - began_at:.0f}")
    figures = [key for key in work.Forecast.__struct_fields__ if key != "counts"]
    rows = [[key, *(f"{getattr(each, key):,.3f}" for each in found)] for key in figures]
    rows += [[key, *(f"{each.counts[key]:,}" for each in found)] for key in found[0].counts]
    print_table([["", *CASES], *rows, ["CPU seconds", *cpu_s]])
    ours, lock_step, *_ = found
    goals = {
        "the trainer waits under 5% of the time": ours.idle_share < 0.05,
        "volunteers are at least 90% busy": ours.busy_share >= 0.9,
        "under 5% of tokens are thrown away": ours.wasted_share < 0.05,
        "steps come twice as fast as in lock-step": 2 * ours.step_s <= lock_step.step_s,
        "long groups go stale no more often": ours.stale_share_long
        <= ours.stale_share_short + 0.01,
    }
    sys.exit("; ".join(f"missed: {goal}" for goal, is_met in goals.items() if not is_met) or 0)


if __name__ == "__main__":
    main()
