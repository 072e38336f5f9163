"""Writes a version, and then each step's changes, into a running llama.cpp model.

A target is an array of cells: single values, or 8-bit blocks. `prepare` works out which cells a
step changes and what they become, while the model runs. `commit` only stores them.
"""

from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from pulse_p2p.engines.builtin.llama import library
from pulse_p2p.engines.builtin.llama.layout import (
    EMBEDDINGS,
    HEAD,
    LEFT_OUT,
    Feed,
    Kind,
    Layout,
    Places,
)
from pulse_p2p.errors import BadInput
from pulse_p2p.model.binding import Read
from pulse_p2p.model.eight_bits import quantise, touched_blocks
from pulse_p2p.model.host_copy import Changes
from pulse_p2p.model.loading import Recipe
from pulse_p2p.model.tensors import TORCH_DTYPES, as_torch


class _Write(NamedTuple):
    """New cells for these places in a target. Without places, all that the feed gives."""

    feed: Feed
    places: Places | None = None
    cells: NDArray[Any] | None = None


class Update(NamedTuple):
    changes: Changes
    writes: dict[str, list[_Write]]


class Weights:
    """What a `LiveModel` moves. It takes no memory until it is placed."""

    def __init__(self, changes: Changes, recipe: Recipe, device: library.Device | None) -> None:
        self.layout = Layout.of(changes.files, changes.table.layout.tensors, recipe.precision)
        self._targets, self._device = dict(self.layout.targets), device
        if not library.shares_tied_head():
            self._targets.setdefault(HEAD, self._targets[EMBEDDINGS])
        self.loaded: library.Model | None = None
        self.is_current = False

    @property
    def model(self) -> "Weights":
        return self

    def place(self, read: Read) -> None:
        self.loaded = library.Model(self.layout.blueprint, self._targets, self._device)
        self._store(self._everything(), read)
        self.is_current = True

    def vacate(self) -> None:
        self.loaded, self.is_current = None, False

    def prepare(self, changes: Changes) -> Update:
        if not self.is_current:
            return Update(changes, self._everything())
        writes = {
            name: [_write(feed, kind, changes) for feed in feeds if feed.source in changes.changed]
            for name, (_, kind, feeds) in self._targets.items()
        }
        return Update(changes, {name: each for name, each in writes.items() if each})

    def commit(self, update: Update) -> None:
        """If this raises, the model is put back as it was, if that can be done."""
        was_current, self.is_current = self.is_current, False
        try:
            self._store(update.writes, update.changes.new)
        except BaseException:
            with suppress(MemoryError):
                self._store(self._everything(), update.changes.old.__getitem__)
                self.is_current = was_current
            raise
        self.is_current = True

    def _everything(self) -> dict[str, list[_Write]]:
        return {name: list(map(_Write, target.feeds)) for name, target in self._targets.items()}

    def _store(self, writes: dict[str, list[_Write]], read: Read) -> None:
        if not self.loaded:
            raise BadInput("the model is not loaded")
        for name, own in writes.items():
            _, kind, feeds = self._targets[name]
            is_whole = sum(write.places is None for write in own) == len(feeds)
            with self.loaded.editing(name, is_whole=is_whole) as data:
                for feed, places, cells in own:
                    if cells is None:
                        _store_all(data, feed, kind, as_torch(read(feed.source), feed.source))
                    else:
                        data.view(cells.dtype)[places] = cells


def _write(feed: Feed, kind: Kind, changes: Changes) -> _Write:
    source, change = feed.source, changes.changed[feed.source]
    if change.indices is None:
        return _Write(feed)
    if kind == Kind.Q8_0:
        if not (touched := touched_blocks(source, partial(changes.old.part, source), change)):
            return _Write(feed)
        numbers, data = touched.numbers.numpy(), touched.blocks.packed().numpy().ravel()
    else:
        values = torch.from_numpy(change.values.view(np.uint8)).view(TORCH_DTYPES[source.dtype])
        numbers, data = change.indices, _encoded(feed, kind, values)
    cell_values, cell_bytes = gguf.GGML_QUANT_SIZES[kind]
    cells = data.view(f"V{cell_bytes}" if kind == Kind.Q8_0 else f"u{cell_bytes}")
    if not feed.places.any():  # it fills its target, or the start of it, in the same order
        return _Write(feed, numbers, cells)
    runs, offsets = np.divmod(numbers, run_cells := feed.run_values // cell_values)
    is_kept = (starts := feed.places[runs]) != LEFT_OUT
    return _Write(feed, (starts * run_cells + offsets)[is_kept], cells[is_kept])


def _store_all(data: NDArray[np.uint8], feed: Feed, kind: Kind, values: torch.Tensor) -> None:
    runs, places = values.reshape(len(feed.places), -1), feed.places
    if not (is_kept := places != LEFT_OUT).all():
        runs, places = runs[torch.from_numpy(is_kept)], places[is_kept]
    encoded = _encoded(feed, kind, runs).reshape(len(places), -1)
    data.reshape(-1, encoded.shape[1])[places] = encoded


def _encoded(feed: Feed, kind: Kind, values: torch.Tensor) -> NDArray[np.uint8]:
    if kind == Kind.Q8_0:
        return quantise(values).packed().numpy()
    if kind == Kind.F32:
        values = feed.convert(values.float()) if feed.convert else values.float()
    return values.view(torch.uint8).numpy()
