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

from pulse_p2p.common.units import show_bytes, show_duration
from pulse_p2p.sim import tables
from pulse_p2p.sim.study import Point, Study

_BLUE, _GREY, _RED = "#1f6fb2", "#8a939c", "#c2452d"
_CURVE_STEPS, _MAX_DOTS = 100, 300  # more would only make the file larger
_MAX_LABELLED = 4  # bars in a group; more would overlap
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
    "Simulated: the real nodes' core on modelled links. CPU and disks are taken to be instant. "
    "The other ways are worked out as steady flows that meet no faults, which favours them."
)


def render(study: Study) -> str:
    completion, comparison, lag, uploads = (
        _plot(title, draw, study)
        for title, draw in (
            ("Nodes that hold a version; one line a seed", _completion),
            ("The last node's time, by way of delivery", _comparison),
            ("Lag over time, with the time to apply", _lag),
            ("Who uploaded; one dot a node", _uploads),
        )
    )
    verdicts, times, others, traffic, *swept = map(_table, tables.tables(study))
    sweep = [_plot(f"Times by {study.swept}", _sweep, study), *swept] if swept else []
    sections = [lag, verdicts, *sweep, completion, times, comparison, others, uploads, traffic]
    sections[:0] = map(_table, tables.training(study))
    warnings = "".join(f'<p class="warning">{escape(text)}</p>' for text in tables.warnings(study))
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{escape(study.name)}: pulse-p2p sim</title><style>{_STYLE}</style></head><body>
<h1>{escape(study.name)}</h1><p>{escape(study.points[0].scenario.about)}</p>
<p class="quiet">{escape(tables.conditions(study))}</p>
<p><strong>{escape(tables.conclusion(study))}</strong></p>{warnings}
<main>{"".join(sections)}</main><p class="quiet">{_CAVEAT}</p></body></html>
"""


def _table(table: tables.Table) -> str:
    rows = "".join(
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for tag, row in zip(["th"] + ["td"] * len(table.rows), table.rows, strict=False)
    )
    return f"<section><h2>{escape(table.title)}</h2><table>{rows}</table></section>\n"


def _plot(title: str, draw: Callable[[Axes, Study], None], study: Study) -> str:
    with matplotlib.rc_context(_LOOK):
        figure, svg = Figure(figsize=(6, 3.2), layout="constrained"), io.BytesIO()
        draw(figure.subplots(), study)
        figure.savefig(svg, format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    return (
        f'<section><h2>{escape(title)}</h2><img alt="{escape(title)}" src="{source}"></section>\n'
    )


def _series(study: Study) -> list[tuple[Point, Any, str | None]]:
    """Each point, with its colour and its label."""
    points, colours = study.in_order(), matplotlib.colormaps["viridis"]
    if not study.swept:
        return [(points[0], _BLUE, None)]
    return [(p, colours(0.9 * n / len(points)), p.value) for n, p in enumerate(points)]


def _legend(ax: Axes, study: Study) -> None:
    handles, labels = ax.get_legend_handles_labels()
    if by_label := dict(zip(labels, handles, strict=True)):
        place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": "small"}
        ax.legend(by_label.values(), by_label, title=study.swept, **place)


def _mark_interval(draw_line: Callable[..., object], study: Study) -> None:
    for interval_s in {point.scenario.interval for point in study.points}:
        draw_line(interval_s, color=_RED, linestyle=":", label="step interval")


def _completion(ax: Axes, study: Study) -> None:
    for point, colour, label in _series(study):
        for outcome in point.outcomes:
            owed = len(outcome.nodes) * point.scenario.versions
            curve = [(time_s, done / owed) for done, time_s in enumerate(outcome.times_s, 1)]
            _steps(ax, [(0, 0), *curve], colour, label)
    if not study.swept:
        bound_s = study.points[0].spread(lambda r: r.bound_s)[1]
        ax.axvline(bound_s, color=_GREY, linestyle="--", label="bound T")
    _mark_interval(ax.axvline, study)
    ax.set(xlabel="seconds after the announcement", xlim=(0, None), ylim=(0, 1.02))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(ax, study)


def _lag(ax: Axes, study: Study) -> None:
    for point, colour, label in _series(study):
        for outcome in point.outcomes:
            _steps(ax, outcome.lag(), colour, label)
    ax.set(xlabel="seconds", ylabel="versions behind, mean of all nodes", ylim=(0, None))
    _legend(ax, study)


def _steps(ax: Axes, curve: list[tuple[float, float]], colour: Any, label: str | None) -> None:
    """Thin the curve, but keep both sides of each jump."""
    least = max(value for _, value in curve) / _CURVE_STEPS
    kept = curve[:1]
    for before, step in itertools.pairwise(curve):
        if abs(step[1] - kept[-1][1]) >= least or step is curve[-1]:
            kept += [before, step]
    ax.step(*zip(*kept, strict=True), where="post", color=colour, label=label, alpha=0.8)


def _comparison(ax: Axes, study: Study) -> None:
    series = _series(study)
    names = list(dict.fromkeys(way.name for p in study.points for way in p.results[0].deliveries))
    for number, (point, colour, label) in enumerate(series):
        ways = list(zip(*(result.deliveries for result in point.results), strict=True))
        times_s = [fmean(delivery.times.last_s for delivery in same) for same in ways]
        places = [names.index(same[0].name) + _offset(number + 0.5, len(series)) for same in ways]
        bars = ax.barh(places, times_s, 0.8 / len(series), color=colour, label=label, log=True)
        if len(series) <= _MAX_LABELLED:
            ax.bar_label(bars, list(map(show_duration, times_s)), padding=4, fontsize="small")
    _mark_interval(ax.axvline, study)
    ax.set_yticks(range(len(names)), [name.replace(", ", ",\n") for name in names])
    ax.set(xlabel="seconds, on a log scale", xmargin=0.25)
    ax.xaxis.set_major_formatter(FuncFormatter(lambda seconds, _: f"{seconds:,g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.invert_yaxis()
    _legend(ax, study)


def _uploads(ax: Axes, study: Study) -> None:
    series = _series(study)
    names = list(dict.fromkeys(name for p, *_ in series for name in p.outcomes[0].by_role()))
    for number, (point, colour, label) in enumerate(series):
        for name, traces in point.outcomes[0].by_role().items():
            sent = sorted(trace.tally.uploaded_bytes for trace in traces)
            sent = sent[:: -(-len(sent) // _MAX_DOTS)]
            ranks = (number + (rank + 0.5) / len(sent) for rank in range(len(sent)))
            places = [names.index(name) + _offset(rank, len(series)) for rank in ranks]
            ax.plot(places, sent, ".", color=colour, label=label, clip_on=False)
    ax.set_xticks(
        range(len(names)), [name.replace("s up", "s\nup") for name in names], size="small"
    )
    ax.set(ylim=(0, None), xlim=(-0.5, len(names) - 0.5), ylabel="sent in the first seed's run")
    ax.yaxis.set_major_formatter(FuncFormatter(lambda size, _: show_bytes(size)))
    _legend(ax, study)


def _offset(place: float, count: int) -> float:
    """Spreads `count` series around a tick."""
    return 0.8 * (place / count - 0.5)


def _sweep(ax: Axes, study: Study) -> None:
    points = study.in_order()
    places = range(len(points))
    for key, colour, style in (("p99", _BLUE, "o-"), ("p50", _GREY, "o-"), ("bound", _GREY, "--")):
        spreads = (point.spread(attrgetter(f"{key}_s")) for point in points)
        low, mean, high = zip(*spreads, strict=True)
        ax.plot(places, mean, style, color=colour, label=key)
        ax.fill_between(places, low, high, color=colour, alpha=0.2, linewidth=0)
    intervals_s = [point.scenario.interval for point in points]
    ax.plot(places, intervals_s, ":", color=_RED, label="step interval")
    ax.set_xticks(places, [point.value.replace(" ", "\n") for point in points], size="small")
    ax.set(xlabel=study.swept, ylabel="seconds; bands span the seeds", ylim=(0, None))
    ax.legend()
