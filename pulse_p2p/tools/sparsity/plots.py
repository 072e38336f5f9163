"""A sparsity report as four plots in one file."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.tools.sparsity.rows import Layer, Magnitude, Update

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = ".png", ".svg", ".pdf"
_BLUE, _GREY = "#1f6fb2", "#c5cbd1"
_RARE = 1e-4  # a magnitude with a smaller share of the weights is not drawn


def check_target(path: Path) -> None:
    if not find_spec("matplotlib"):
        raise Unavailable("plots need matplotlib: pip install 'pulse-p2p[plots]'")
    if path.suffix.lower() not in _SUFFIXES:
        raise BadInput(f"the name of the plot, {path}, must end in one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise BadInput(f"there is no folder {path.parent} for the plot")


def draw(
    path: Path,
    updates: list[Update],
    spans: list[Update],
    layers: list[Layer],
    magnitudes: list[Magnitude],
    weights: int,
) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(9, 5.6), layout="constrained")
    each, over_k, by_layer, by_size = figure.subplots(2, 2).flat
    for axes, rows, places in (
        (each, updates, [update.new_step for update in updates]),
        (over_k, spans, [update.steps for update in spans]),
    ):
        axes.plot(places, [row.share for row in rows], ".-", color=_BLUE)
        axes.set_ylim(0, 1.15 * max(row.share for row in rows) or 0.01)
    each.set(title="Changed in each update", xlabel="step")
    over_k.set(title="Changed over k steps, up to the newest", xlabel="k")
    shares = [layer.changed / layer.weights for layer in layers]
    by_layer.bar(range(len(shares)), shares, color=_BLUE)
    by_layer.set(title="Changed, by layer", xlabel="layer, in the order of the table")
    _by_magnitude(by_size, magnitudes, weights)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        if axes is not by_size:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.savefig(path, dpi=100)


def _by_magnitude(axes: "Axes", magnitudes: list[Magnitude], weights: int) -> None:
    common = [each for each in magnitudes if each.weights >= _RARE * weights]
    exponents = [each.exponent for each in common]
    shares = [each.weights / weights for each in common]
    axes.bar(exponents, shares, color=_GREY, label="share of all weights")
    changed = [each.changed / each.weights for each in common]
    axes.plot(exponents, changed, ".-", color=_BLUE, label="of those, changed")
    axes.xaxis.set_major_formatter(lambda exponent, _: f"$2^{{{exponent:g}}}$")
    axes.locator_params("x", integer=True)
    axes.set(title="Changed, by old magnitude", xlabel="below")
    axes.legend(frameon=False)
