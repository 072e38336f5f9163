"""What `sparsity` finds, and its plots. `pulse-p2p sparsity --json` prints the same fields."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from pulse_p2p.errors import BadInput, Unavailable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = ".png", ".svg", ".pdf"
_BLUE, _GREY = "#1f6fb2", "#c5cbd1"
_RARE = 1e-4  # a magnitude with a smaller share of the weights is not drawn


class Update(Struct, frozen=True):
    """What changes between two checkpoints, and the size of one patch that covers it."""

    old_step: int
    new_step: int
    share: float  # of the weights, counting each whose bits differ
    patch_bytes: int

    @property
    def steps(self) -> int:
        return self.new_step - self.old_step


class Layer(Struct, frozen=True):
    name: str
    weights: int
    changed: int
    patch_bytes: int


class Magnitude(Struct, frozen=True):
    """The weights whose old absolute value is below 2**exponent, but not below half of that.

    The lowest exponent of a type also takes its zeros and subnormals.
    """

    exponent: int
    weights: int
    changed: int


class Bandwidth(Struct, frozen=True):
    """Bytes per second that it takes to deliver `size_bytes` in every interval."""

    size_bytes: int
    node_down: float  # the least downlink with which a node keeps up
    node_down_90: float  # the downlink with which it waits for only 10% of the time
    server_up: float  # the uplink of one server that feeds every node
    swarm_up: float  # the average uplink in a swarm, where each node uploads one copy

    @classmethod
    def of(cls, size_bytes: int, interval_s: float, nodes: int) -> "Bandwidth":
        rate = size_bytes / interval_s
        return cls(size_bytes, rate, 9 * rate, nodes * rate, rate)


class SparsityReport(Struct, frozen=True, kw_only=True):
    format: int = 1
    dtype: str | None  # the type that most weights have
    weights: int
    interval_s: float
    nodes: int
    updates: list[Update]  # from each checkpoint to the next
    spans: list[Update]  # to the newest, from 1, 2, 4... checkpoints before it and from the first
    layers: list[Layer]  # in the newest update
    magnitudes: list[Magnitude]  # in the newest update
    full: Bandwidth
    patches: Bandwidth  # for patches of the mean size

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw four plots into one PNG, SVG or PDF file. Needs pulse-p2p[plots]."""
        check_plot_target(Path(path))
        _draw(self, Path(path))


def check_plot_target(path: Path) -> None:
    if not find_spec("matplotlib"):
        raise Unavailable("plots need matplotlib: pip install 'pulse-p2p[plots]'")
    if path.suffix.lower() not in _SUFFIXES:
        raise BadInput(f"the name of the plot, {path}, must end in one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise BadInput(f"there is no folder {path.parent} for the plot")


def _draw(report: SparsityReport, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    figure = Figure(figsize=(9, 5.6), layout="constrained")
    each, over_k, by_layer, by_size = figure.subplots(2, 2).flat
    for axes, rows, places in (
        (each, report.updates, [update.new_step for update in report.updates]),
        (over_k, report.spans, [update.steps for update in report.spans]),
    ):
        axes.plot(places, [row.share for row in rows], ".-", color=_BLUE)
        axes.set_ylim(0, 1.15 * max(row.share for row in rows) or 0.01)
    each.set(title="Changed in each update", xlabel="step")
    over_k.set(title="Changed over k steps, up to the newest", xlabel="k")
    shares = [layer.changed / layer.weights for layer in report.layers]
    by_layer.bar(range(len(shares)), shares, color=_BLUE)
    by_layer.set(title="Changed, by layer", xlabel="layer, in the order of the table")
    _by_magnitude(by_size, report.magnitudes, report.weights)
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
