#!/usr/bin/env python3
"""What one measured update implies for a 7B model's utilisation, against bandwidth.

It compares one link, one server and the swarm.
Utilisation is T / (T + wait): a node works for T = 50 s, and then idles until it has the update.
"""

import argparse
from pathlib import Path

from pulse_p2p.cli.output import print_table
from pulse_p2p.common.units import show_bytes, show_rate
from pulse_p2p.sim import scenario
from pulse_p2p.sim.results import Outcome, Result
from pulse_p2p.weights.snapshot import InMemory
from scripts.bench.codec import as_update, load, patch_bytes, pulse_bytes

STEP_S = 50
FULL_BYTES, PULSE_BYTES = 14e9, 108e6  # for 7B weights, from the paper's abstract
NODES = 16
RATES_MBIT = (10, 20, 60, 200, 1000)
COLOURS = {"full weights": "#8a939c", "PULSE": "#c2452d", "ours": "#1f6fb2"}


def utilisation(wait_s: float) -> float:
    return STEP_S / (STEP_S + wait_s)


def simulate(preset: str, size_bytes: float, **overrides: object) -> Result:
    keys = {"patch": round(size_bytes), "versions": 1, **overrides}
    return Outcome(scenario.load(preset, keys), seed=0).result


def swarm_s(size_bytes: float, mbit: float) -> float:
    """Until the last node has it. Every link, the publisher's too, has this rate both ways."""
    links = dict.fromkeys(("up", "down", "publisher.up", "publisher.down"), f"{mbit} Mb/s")
    return simulate("lab-wan", size_bytes, nodes=NODES, **links).last_s


def sizes_for_7b(old: InMemory, new: InMemory) -> dict[str, float]:
    ours, theirs = patch_bytes(old, new), pulse_bytes(as_update(old, new))
    by_ratio, by_size = PULSE_BYTES * ours / theirs, ours * FULL_BYTES / new.layout.size_bytes
    print(f"measured: our patch {ours:,} bytes, PULSE's {theirs:,}, ratio {ours / theirs:.3f}")
    print(f"scaled: {show_bytes(by_ratio)} by that ratio, {show_bytes(by_size)} by model size\n")
    return {"full weights": FULL_BYTES, "PULSE": PULSE_BYTES, "ours": by_ratio}


def links(old: InMemory, new: InMemory, plot: Path | None) -> None:
    sizes = sizes_for_7b(old, new)
    rows = [("", "90% at", *(f"{mbit} Mb/s" for mbit in RATES_MBIT))]
    for way, copies in (
        ("one link, or the swarm's bound", 1),
        (f"one server, {NODES} nodes", NODES),
    ):
        for name, size in sizes.items():
            shares = (utilisation(copies * 8 * size / (mbit * 1e6)) for mbit in RATES_MBIT)
            needed = show_rate(9 * copies * size / STEP_S)
            rows.append((f"{name}, {way}", needed, *(f"{share:.1%}" for share in shares)))
    simulated = {
        name: [utilisation(swarm_s(sizes[name], mbit)) for mbit in RATES_MBIT]
        for name in ("PULSE", "ours")
    }
    for name, shares in simulated.items():
        rows.append((f"{name}, simulated swarm", None, *(f"{share:.1%}" for share in shares)))
    print_table(rows)
    if plot:
        draw(sizes, simulated, plot)


def draw(sizes: dict[str, float], simulated: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    rates = [10 ** (n / 20) for n in range(101)]
    for name, size in sizes.items():
        for copies, style in ((1, "-"), (NODES, ":")):
            shares = [utilisation(copies * 8 * size / (mbit * 1e6)) for mbit in rates]
            label = f"{name}, {show_bytes(size)}" if copies == 1 else None
            axes.semilogx(rates, shares, style, color=COLOURS[name], label=label)
    for name, shares in simulated.items():
        axes.plot(RATES_MBIT, shares, "o", color=COLOURS[name], markersize=5)
    for style, label in (
        ("-", "one link (formula)"),
        ("o", f"swarm of {NODES} (simulated)"),
        (":", f"one server for {NODES} (formula)"),
    ):
        axes.plot([], [], style, color="black", markersize=5, label=label)
    axes.axhline(0.9, color="black", linewidth=0.4)
    axes.xaxis.set_major_formatter(lambda mbit, _: show_rate(mbit * 1e6 / 8))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="bandwidth of every link", ylabel="utilisation", xlim=(1, 1e5), ylim=(0, 1.02))
    axes.set_title(f"A 7B model, updated every {STEP_S} s of work (our size is scaled)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old", type=Path, metavar="OLD")
    parser.add_argument("new", type=Path, metavar="NEW")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    links(load(options.old), load(options.new), options.plot)


if __name__ == "__main__":
    main()
