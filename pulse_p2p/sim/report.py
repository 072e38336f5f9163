"""A study as one HTML file that needs nothing else: no script, and no request."""

import base64
import io
import itertools
from collections.abc import Callable
from html import escape
from operator import attrgetter
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

from pulse_p2p.sim import tables
from pulse_p2p.sim.results import SWARM
from pulse_p2p.sim.study import Point, Study
from pulse_p2p.units import show_bytes, show_duration

_BLUE, _GREY, _RED = "#1f6fb2", "#8a939c", "#c2452d"
_CURVE_STEPS, _MAX_DOTS = 100, 300  # more would only make the file larger
_LOOK: dict[Any, object] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.hashsalt": "pulse-p2p",  # ids are random otherwise
    "text.parse_math": False,
}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2329; background: #fff;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { font-size: 1rem; margin: 0 0 .4rem }
main { display: grid; gap: 2rem 3rem; margin: 2rem 0;
       grid-template-columns: repeat(auto-fit, minmax(min(100%, 30rem), 1fr)) }
section { overflow-x: auto } img, table { width: 100% } table { border-collapse: collapse }
td, th { padding: .25rem .4rem; text-align: right; border-bottom: 1px solid #dde2e6 }
td + td { white-space: nowrap } td:first-child, th:first-child { text-align: left }
th, .quiet { color: #5b6670; font-weight: normal }
.warning { background: #fdf0ec; border-left: 4px solid #c2452d; padding: .5rem 1rem }
"""
_CAVEAT = (
    "Simulated: the production scheduler on modelled links. CPU and disks are taken to be instant. "
    "The other ways are worked out as steady flows that meet no faults, which favours them."
)


def render(study: Study) -> str:
    point = study.points[0]
    plots = [
        _plot("Nodes that hold a version; one line a seed", lambda ax: _completion(ax, point)),
        _plot("The last node's time, by way of delivery", lambda ax: _comparison(ax, point)),
        _plot("Lag over time, with the time to apply", lambda ax: _lag(ax, point)),
        _plot("Who uploaded; one dot a node", lambda ax: _uploads(ax, point)),
    ]
    if study.swept:
        plots.append(_plot(f"Times by {study.swept}", lambda ax: _sweep(ax, study)))
    first, second, third, *sweep = map(_table, tables.tables(study))
    sections = [plots[0], first, plots[1], second, plots[3], third, *plots[4:], *sweep, plots[2]]
    warnings = "".join(f'<p class="warning">{escape(text)}</p>' for text in tables.warnings(study))
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(study.name)}: pulse-p2p sim</title><style>{_STYLE}</style></head><body>
<h1>{escape(study.name)}</h1><p>{escape(point.scenario.about)}</p>
<p class="quiet">{escape(tables.conditions(study))}</p>{warnings}
<main>{"".join(sections)}</main><p class="quiet">{_CAVEAT}</p></body></html>
"""


def _table(table: tables.Table) -> str:
    rows = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th"] + ["td"] * len(table.rows), table.rows, strict=False)
    )
    return f"<section><h2>{escape(table.title)}</h2><table>{rows}</table></section>\n"


def _plot(title: str, draw: Callable[[Axes], None]) -> str:
    with matplotlib.rc_context(_LOOK):
        figure, svg = Figure(figsize=(6, 3.2), layout="constrained"), io.BytesIO()
        draw(figure.subplots())
        figure.savefig(svg, format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    return (
        f'<section><h2>{escape(title)}</h2><img alt="{escape(title)}" src="{source}"></section>\n'
    )


def _completion(ax: Axes, point: Point) -> None:
    for outcome in point.outcomes:
        owed = len(outcome.nodes) * point.scenario.versions
        curve = [(time_s, done / owed) for done, time_s in enumerate(outcome.times_s, 1)]
        _steps(ax, [(0, 0), *curve])
    ax.axvline(point.spread(lambda r: r.bound_s)[1], color=_RED, linestyle="--", label="bound T")
    ax.set(xlabel="seconds after the announcement", xlim=(0, None), ylim=(0, 1.02))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="upper left")


def _lag(ax: Axes, point: Point) -> None:
    for outcome in point.outcomes:
        _steps(ax, outcome.lag())
    ax.set(xlabel="seconds", ylabel="versions behind, mean of all nodes", ylim=(0, None))


def _steps(ax: Axes, curve: list[tuple[float, float]]) -> None:
    """Thin the curve, but keep both sides of each jump."""
    least = max(value for _, value in curve) / _CURVE_STEPS
    kept = curve[:1]
    for before, step in itertools.pairwise(curve):
        if abs(step[1] - kept[-1][1]) >= least or step is curve[-1]:
            kept += [before, step]
    ax.step(*zip(*kept, strict=True), where="post", color=_BLUE, alpha=0.7)


def _comparison(ax: Axes, point: Point) -> None:
    ways = list(zip(*(result.deliveries for result in point.results), strict=True))
    names = [same[0].name for same in ways]
    times_s = [fmean(delivery.times.last_s for delivery in same) for same in ways]
    colours = [_BLUE if name == SWARM else _GREY for name in names]
    bars = ax.barh(names, times_s, color=colours, log=True)
    ax.bar_label(bars, [show_duration(time_s) for time_s in times_s], padding=4)
    ax.set(xlim=(min(times_s) / 4, max(times_s) * 4), xlabel="seconds, on a log scale")
    ax.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds:,g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.invert_yaxis()


def _uploads(ax: Axes, point: Point) -> None:
    roles = point.outcomes[0].by_role()
    for place, traces in enumerate(roles.values()):
        sent = sorted(trace.tally.uploaded_bytes for trace in traces)
        sent = sent[:: -(-len(sent) // _MAX_DOTS)]
        places = [place + 0.7 * ((rank + 0.5) / len(sent) - 0.5) for rank in range(len(sent))]
        ax.plot(places, sent, ".", color=_BLUE if place else _RED, clip_on=False)
    ax.set_xticks(range(len(roles)), list(roles))
    ax.set(ylim=(0, None), xlim=(-0.5, len(roles) - 0.5), ylabel="sent in the first seed's run")
    ax.yaxis.set_major_formatter(FuncFormatter(lambda size, _: show_bytes(size)))


def _sweep(ax: Axes, study: Study) -> None:
    places = range(len(study.points))
    for key, colour, style in (("p99", _BLUE, "o-"), ("p50", _GREY, "o-"), ("bound", _RED, "--")):
        spreads = (point.spread(attrgetter(f"{key}_s")) for point in study.points)
        low, mean, high = zip(*spreads, strict=True)
        ax.plot(places, mean, style, color=colour, label=key)
        ax.fill_between(places, low, high, color=colour, alpha=0.2, linewidth=0)
    ax.set_xticks(places, [point.value for point in study.points])
    ax.set(xlabel=study.swept, ylabel="seconds; bands span the seeds", ylim=(0, None))
    ax.legend()
