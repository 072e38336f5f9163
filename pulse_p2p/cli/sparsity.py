"""The sparsity command."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_p2p.cli.options import JsonOption, option
from pulse_p2p.cli.output import note, print_json, print_table, showing_progress
from pulse_p2p.cli.publish import Cast
from pulse_p2p.common.units import parse_duration, show_bytes, show_duration, show_rate

if TYPE_CHECKING:
    from pulse_p2p.tools.sparsity.report import SparsityReport, Update

_RARE = 0.001  # neighbouring magnitudes share a row until they hold this much of the weights


def sparsity(
    checkpoints: Annotated[
        list[str],
        typer.Argument(metavar="CHECKPOINT...", help="Two or more, or the folder that holds them."),
    ],
    dtype: Annotated[
        Cast | None, typer.Option(case_sensitive=False, help="Cast the weights first.")
    ] = None,
    interval: Annotated[str, option("TIME", "From one of these checkpoints to the next.")] = "60s",
    nodes: Annotated[int, option("N", "How many would follow the run.")] = 100,
    plot: Annotated[Path | None, option("FILE", "Draw a PNG, SVG or PDF.", dir_okay=False)] = None,
    json: JsonOption = False,
) -> None:
    """Measure a run's changes, patches and bandwidth."""
    from pulse_p2p.tools.sparsity import measure
    from pulse_p2p.tools.sparsity.report import check_plot_target

    if plot:
        check_plot_target(plot)
    interval_s = parse_duration(interval)
    with showing_progress():
        report = measure.sparsity(checkpoints, bf16=bool(dtype), interval_s=interval_s, nodes=nodes)
    if json:
        print_json(report)
    else:
        _print(report)
    if report.dtype == "F32":
        note("hint: these weights are FP32; --dtype bf16 measures what a trainer would publish")
    if min(update.steps for update in report.updates) > 1:
        note("hint: these checkpoints are several steps apart; single steps give smaller patches")
    if plot:
        report.plot(plot)


def _print(report: "SparsityReport") -> None:
    def cells(update: "Update") -> tuple[str, str, str]:
        ratio = report.full.size_bytes / update.patch_bytes
        times = f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.1f}x"
        return f"{update.share:.2%}", show_bytes(update.patch_bytes), times

    kind = f"{report.dtype} " if report.dtype else ""
    print(f"{report.weights:,} {kind}weights, {show_bytes(report.full.size_bytes)} in full")
    columns = "changed", "patch", "smaller by"
    steps = [(f"{u.old_step} to {u.new_step}", *cells(u)) for u in report.updates]
    _section("Each update", [("steps", *columns), *steps])
    newest = report.updates[-1]
    if len(report.spans) > 1:
        spans = [(span.steps, *cells(span)) for span in report.spans]
        _section(f"Over k steps, up to step {newest.new_step}", [("k", *columns), *spans])

    where = f"from step {newest.old_step} to {newest.new_step}"
    layers = [
        (x.name, f"{x.weights:,}", f"{x.changed / x.weights:.2%}", show_bytes(x.patch_bytes))
        for x in report.layers
    ]
    _section(f"By layer, {where}", [("layer", "weights", "changed", "patch"), *layers])
    if report.magnitudes:
        header = "below", "of weights", "changed", "of changes"
        _section(f"By old magnitude, {where}", [header, *_magnitudes(report)])

    full, ours = report.full, report.patches
    needs = [
        ("a node's downlink, to keep up", full.node_down, ours.node_down),
        ("a node's downlink, to wait only 10% of the time", full.node_down_90, ours.node_down_90),
        (f"the uplink of one server for {report.nodes:,} nodes", full.server_up, ours.server_up),
        ("each uplink in a swarm, on average", full.swarm_up, ours.swarm_up),
    ]
    _section(
        f"Least bandwidth for an update every {show_duration(report.interval_s)}",
        [("", "full weights", "patches"), *((need, *map(show_rate, r)) for need, *r in needs)],
    )


def _magnitudes(report: "SparsityReport") -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    changes = sum(each.changed for each in report.magnitudes) or 1
    weights = changed = 0
    for each in report.magnitudes:
        weights, changed = weights + each.weights, changed + each.changed
        if weights >= _RARE * report.weights or each is report.magnitudes[-1]:
            shares = weights / report.weights, changed / weights, changed / changes
            rows.append((f"2^{each.exponent}", *(f"{share:.2%}" for share in shares)))
            weights = changed = 0
    return rows


def _section(title: str, rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}")
    print_table(rows)
