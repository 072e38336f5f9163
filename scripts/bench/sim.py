#!/usr/bin/env python3
"""The simulator's published figures. Times are simulated; CPU and memory are this process's."""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

from pulse_p2p.common.units import show_bytes, show_duration
from pulse_p2p.sim.results import Outcome
from pulse_p2p.sim.scenario import load, presets

LAB = [name for name in presets() if name.startswith("lab-")]
SMALL_CROWD = {"nodes": 100, "patch": "10 MB"}
# Half of the nodes and of the publisher's uplink, and a sixteenth of the base and the patch.
SMALL_LAUNCH = {"nodes": 100, "publisher.up": "500 Mb/s", "versions": 1}
SMALL_LAUNCH |= {"weights": "875 MB", "patch": "1.9 MB"}
# With an origin, a node's time hardly depends on the others, so a tenth of the swarm will do.
ORIGIN_LAUNCH = {"nodes": 20, "publisher.up": "100 Mb/s", "versions": 4, "origin_cached": "50%"}
CASES = {
    "lab": [(name, {"tcp": tcp}) for name in LAB for tcp in ("cubic", "bbr")],
    "flash": [("flash-crowd-1000", {})],
    "small": [("flash-crowd-1000", {"patch": "584 kB"})],
    "churn": [("churn-200", {"tcp": tcp}) for tcp in ("cubic", "bbr")],
    "launch": [("launch-day", {"versions": 5})],  # as many as come out until all have joined
    "launch-small": [("launch-day", SMALL_LAUNCH)],
    "launch-origin": [("launch-day", ORIGIN_LAUNCH | {"origin_patch": "345 MB"})],
    "lying": [
        ("flash-crowd-1000", SMALL_CROWD | faults)
        for faults in (
            {},
            {"lying": "50%"},
            {"stalling": "50%"},
            {"lying": "25%", "stalling": "25%"},
        )
    ],
    "drafts": [("lab-wan", {"weights": "5 GB", "encode": time}) for time in ("0 s", "3 s")],
    "scale": [("flash-crowd-1000", {"nodes": n, "patch": "584 kB"}) for n in (100, 1000, 10_000)],
    "scale-30mb": [("flash-crowd-1000", {"nodes": n}) for n in (100, 1000)],
}


def measure(name: str, overrides: dict[str, object], seed: int) -> None:
    scenario = load(name, overrides)
    before_bytes, began = _peak_bytes(), time.process_time()
    outcome = Outcome(scenario, seed)
    cpu_s, result = time.process_time() - began, outcome.result

    def timed(time_s: float, bound_s: float = result.bound_s) -> str:
        return f"{show_duration(time_s)} ({time_s / bound_s:.2f} T)"

    sent = [node.sent_bytes / scenario.versions for node in outcome.nodes]
    received_bytes = fmean(node.received_bytes for node in outcome.nodes) / scenario.versions
    messages = fmean(node.tally.messages for node in outcome.nodes) / scenario.versions
    memory_bytes = (_peak_bytes() - before_bytes) / scenario.nodes
    lines = [
        f"{name} {overrides} seed {seed}: {cpu_s:.0f} CPU seconds, {result.stranded} stranded",
        f"T {show_duration(result.bound_s)}, given the NATs {timed(result.nat_bound_s)}",
        f"p50 {timed(result.p50_s)}, p99 {timed(result.p99_s)}, last {timed(result.last_s)}",
        f"duplicates {result.duplicate_ratio:.2%}, control {result.control_ratio:.2%}",
        f"a node, per version: up {show_bytes(fmean(sent))} (most {show_bytes(max(sent))}), "
        f"down {show_bytes(received_bytes)}, {messages:.0f} messages",
        f"publisher, likewise: up {show_bytes(outcome.publisher.sent_bytes / scenario.versions)}",
        f"memory, with the link model: {show_bytes(memory_bytes)} a node",
        *(f"{way.name}: last {show_duration(way.times.last_s)}" for way in result.deliveries),
    ]
    if scenario.versions > 1:
        lines.append("last, by version: " + " ".join(f"{t:.1f}" for t in result.last_by_version_s))
    if join := result.join:
        lines.append(
            f"base: T {show_duration(join.bound_s)}, "
            f"given the NATs {timed(join.nat_bound_s, join.bound_s)}, "
            f"p50 {timed(join.times.p50_s, join.bound_s)}, "
            f"last {timed(join.times.last_s, join.bound_s)}"
        )
        if join.cached_last_s:
            lines.append(f"with the origin cached: last {show_duration(join.cached_last_s)}")
        if ratio := join.over_own_download:
            lines.append(
                f"without: at most {ratio:.2f} of the origin's time on the node's downlink"
            )
    print(*lines, sep="\n    ", flush=True)


def _peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # as Linux counts it


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--seed", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    for name, overrides in (case for group in arguments.cases for case in CASES[group]):
        for seed in arguments.seed:
            with ProcessPoolExecutor(1) as fresh:  # so that each has its own peak of memory
                fresh.submit(measure, name, overrides, seed).result()


if __name__ == "__main__":
    main()
