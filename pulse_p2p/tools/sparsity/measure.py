"""Encode each update of a series as a publisher would, and count the changes on the way."""

import math
import os
import re
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import numpy.typing as npt

from pulse_p2p.codec.diff import write_patch
from pulse_p2p.errors import BadInput
from pulse_p2p.tools.sparsity.report import Bandwidth, Layer, Magnitude, SparsityReport, Update
from pulse_p2p.tools.sparsity.series import find_series, natural_order
from pulse_p2p.weights.cast import AsBf16, main_float
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.dtypes import Dtype
from pulse_p2p.weights.snapshot import Snapshot, Tapped
from pulse_p2p.weights.table import Block, BlockRef

_Name = str | os.PathLike[str]
_LAYER = re.compile(r"(.*?\b[0-9]+)\..*|(.*)\.(?:weight|bias)", re.DOTALL)


def sparsity(
    checkpoints: _Name | Iterable[_Name],
    *,
    bf16: bool = False,
    interval_s: float = 60,
    nodes: int = 100,
) -> SparsityReport:
    """Measure how a run's weights change, and what it would take to deliver them.

    Give its checkpoints, or the folder that holds them. `bf16` casts them first, as a `Publisher`
    does. Bandwidths are for one of these updates every `interval_s`, to `nodes` nodes.
    """
    if not 0 < interval_s < math.inf or not 1 <= nodes <= 10**9:
        raise BadInput("the interval must be above zero, and the nodes from 1 to a billion")
    names = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else checkpoints
    series = find_series([os.fspath(name) for name in names])
    for _, path in series:
        Checkpoint(path)  # so that a bad one is refused before the long work

    def compare(old: tuple[int, Path], new: tuple[int, Path], *, detail: bool = False) -> _Tally:
        before, after = (AsBf16(c) if bf16 else c for c in map(Checkpoint, (old[1], new[1])))
        if not any(
            tensor.size_bytes and tensor in before.layout for tensor in after.layout.tensors
        ):
            raise BadInput(
                f"{old[1]} and {new[1]} share no tensor of the same name, type and shape; "
                "give checkpoints of one run"
            )
        return _Tally(before, after, (old[0], new[0]), detail)

    newest = compare(*series[-2:], detail=True)
    updates = [*(compare(*pair).update for pair in pairwise(series[:-1])), newest.update]
    longest = len(series) - 1
    distances = sorted({min(2 << n, longest) for n in range(longest.bit_length())} - {1})
    spans = [newest.update, *(compare(series[-1 - k], series[-1]).update for k in distances)]
    patch_bytes = round(fmean(update.patch_bytes for update in updates))
    return SparsityReport(
        dtype=main_float(newest.layout),
        weights=newest.weights.total(),
        interval_s=interval_s,
        nodes=nodes,
        updates=updates,
        spans=spans,
        layers=newest.layers(),
        magnitudes=newest.magnitudes(),
        full=Bandwidth.of(newest.layout.size_bytes, interval_s, nodes),
        patches=Bandwidth.of(patch_bytes, interval_s, nodes),
    )


class _Tally:
    """One update, counted by layer and, with `detail`, by the old weight's exponent."""

    def __init__(self, old: Snapshot, new: Snapshot, steps: tuple[int, int], detail: bool) -> None:
        self._old, self._detail, self._lock = old, detail, threading.Lock()
        self.layout = new.layout
        self.weights: Counter[str] = Counter()
        self._changed: Counter[str] = Counter()
        self._patch_bytes: Counter[str] = Counter()
        self._weights_by_exponent: Counter[int] = Counter()
        self._changed_by_exponent: Counter[int] = Counter()
        with tempfile.TemporaryDirectory(prefix="pulse-p2p-") as folder:
            path = Path(folder, "patch")
            write_patch(path, old, Tapped(new, self._count), on_hunk=self._count_hunk)
            size_bytes = path.stat().st_size
        self.update = Update(*steps, self._changed.total() / self.weights.total(), size_bytes)

    def layers(self) -> list[Layer]:
        return [
            Layer(name, self.weights[name], self._changed[name], self._patch_bytes[name])
            for name in sorted(self.weights, key=natural_order)
        ]

    def magnitudes(self) -> list[Magnitude]:
        return [
            Magnitude(exponent, weights, self._changed_by_exponent[exponent])
            for exponent, weights in sorted(self._weights_by_exponent.items())
        ]

    def _count_hunk(self, block: BlockRef, size_bytes: int) -> None:
        self._patch_bytes[_layer(block)] += size_bytes

    def _count(self, block: BlockRef, data: Block) -> None:
        """Called from the encoder's threads. Every weight of a new tensor counts as changed."""
        after = data.view(f"<u{block.dtype.word_bytes}")
        changed, exponents, changed_exponents = after.size, {}, {}
        if block.tensor in self._old.layout:
            before = self._old.read(block).view(after.dtype)
            differs = before != after
            changed = int(np.count_nonzero(differs))
            if self._detail and block.dtype.exponent_bits:
                exponents = _count_exponents(before, block.dtype)
                changed_exponents = _count_exponents(before[differs], block.dtype)
        with self._lock:
            self.weights[_layer(block)] += after.size
            self._changed[_layer(block)] += changed
            self._weights_by_exponent.update(exponents)
            self._changed_by_exponent.update(changed_exponents)


def _count_exponents(words: npt.NDArray[Any], dtype: Dtype) -> dict[int, int]:
    """Count floats by the exponent of the power of two just above their magnitude."""
    fields = words >> (8 * dtype.word_bytes - 1 - dtype.exponent_bits)
    counts = np.bincount(fields.astype(np.uint16) & ((1 << dtype.exponent_bits) - 1))
    bias = (1 << dtype.exponent_bits - 1) - 1 + dtype.name.endswith("FNUZ")
    return {int(field) - bias + 1: int(counts[field]) for field in np.flatnonzero(counts)}


def _layer(block: BlockRef) -> str:
    """The name of a block's layer: its tensor's name up to the first number, or its module's."""
    match = _LAYER.fullmatch(block.tensor.name)
    return (match and (match[1] or match[2])) or block.tensor.name
