"""What `sparsity` finds. `pulse-p2p sparsity --json` prints the same fields."""

import os
from pathlib import Path

from msgspec import Struct

from pulse_p2p.tools.sparsity import plots
from pulse_p2p.tools.sparsity.rows import Layer, Magnitude, Update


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
        plots.check_target(Path(path))
        plots.draw(Path(path), self.updates, self.spans, self.layers, self.magnitudes, self.weights)
