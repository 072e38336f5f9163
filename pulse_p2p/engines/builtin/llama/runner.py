"""Turns tokens into logits with llama.cpp. Each row is one of its sequences."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate, groupby, islice
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from pulse_p2p.engines.builtin.cells import Cells, cache_bytes_for
from pulse_p2p.engines.builtin.llama.library import Context, Shape
from pulse_p2p.engines.builtin.llama.weights import Weights
from pulse_p2p.engines.builtin.runner import SPARE_ROWS, Read

_SLICE_TOKENS = 512  # the other rows wait while a slice is read
_MOST_SEQUENCES = 256  # llama.cpp's own limit
_LEAST_OUTPUTS = 64  # of a pass; each takes a row of logits as long as the vocabulary
_CELL_STEP = 256  # llama.cpp rounds a cache's size up to this
# llama.cpp takes all of a cache's memory at once. A household needs its memory, so on the CPU the
# cache starts small. While it grows, the old one is held twice beside the new one.
_FIRST_CELLS, _GROWTH = 4096, 4


class Llama:
    # Reading the experts back would stop the graph at every layer.
    experts: Callable[[Hashable, int], NDArray[Any]] | None = None
    slice_tokens: int | None = _SLICE_TOKENS
    mixes_prompts = True

    def __init__(self, weights: Weights, max_rows: int, context: int, cap: int | None) -> None:
        assert weights.loaded
        self._model, layout = weights.loaded, weights.layout
        device, token_bytes, state_bytes = (
            self._model.device,
            layout.token_bytes,
            layout.state_bytes,
        )
        # A recurrent state has no past, and cells that have left a window are used again.
        self.can_cut = not (state_bytes or "attention.sliding_window" in layout.blueprint.settings)
        free_bytes = device.memory_bytes[0] if device else psutil.virtual_memory().available
        is_host = not device or device.shares_memory
        room_bytes = cache_bytes_for(free_bytes, context * token_bytes, cap, is_host=is_host)
        wanted = (2 if state_bytes else 4) * max_rows + SPARE_ROWS  # the rest keep prefixes
        fitting = max(room_bytes // 2 // max(state_bytes, 1), 1 + SPARE_ROWS)
        self.most_rows = min(wanted, fitting, _MOST_SEQUENCES)
        cells = (room_bytes - self.most_rows * state_bytes) // max(token_bytes, 1)
        cells = min(cells if device else cells * _GROWTH // (_GROWTH + 2), max_rows * context)
        self.room = max(cells - cells % _CELL_STEP, min(cells, _CELL_STEP), 1)
        self._cells = Cells(self.room)
        self._sequences: dict[Hashable, int] = {}
        self._unused = list(range(self.most_rows))[::-1]
        self._context = self._open(self.room if device else 0)

    @property
    def free(self) -> int:
        return self._cells.free

    def held(self, row: Hashable) -> int:
        return self._cells.held(row)

    def read(self, reads: Sequence[Read], *, is_exact: bool = False) -> torch.Tensor:
        needed = self.room - self.free + sum(len(read.tokens) for read in reads)
        if needed > self._context.shape.cells:
            larger = self._open(needed)
            larger.take_over(self._context)
            self._context = larger
        ends = accumulate(read.logit_count for read in reads)
        places = {
            r.row: range(end - r.logit_count, end) for r, end in zip(reads, ends, strict=True)
        }
        logits = np.empty((sum(map(len, places.values())), self._context.vocabulary), np.float32)
        # llama.cpp attends to each sequence's own cells only if all of them read as many tokens.
        ordered = sorted(reads, key=lambda read: len(read.tokens))
        for _, group in groupby(ordered, key=lambda read: len(read.tokens) == 1):
            alike = list(group)
            due = (place for read in alike for place in places[read.row])
            for made in map(self._context.decode, self._batches(alike)):
                logits[list(islice(due, len(made)))] = made
        return torch.from_numpy(logits)

    def fork(self, source: Hashable, row: Hashable, length: int) -> None:
        if self.can_cut or length == self.held(source):
            self._context.copy(self._sequences[source], self._sequence(row), length)
            self._cells.fork(source, row, length)

    def drop(self, row: Hashable) -> None:
        if (sequence := self._sequences.pop(row, None)) is not None:
            self._context.forget(sequence)
            self._unused.append(sequence)
        self._cells.drop(row)

    def _open(self, needed: int) -> Context:
        """The smallest cache that holds so many cells, among `room` and its quarters."""
        cells = self.room
        while cells // _GROWTH >= max(needed, _FIRST_CELLS):
            cells //= _GROWTH
        outputs = max(self.most_rows, _LEAST_OUTPUTS)
        shape = Shape(max(cells, _SLICE_TOKENS), self.most_rows, _SLICE_TOKENS, outputs)
        return Context(self._model, shape, torch.get_num_threads())

    def _sequence(self, row: Hashable) -> int:
        if row not in self._sequences:
            self._sequences[row] = self._unused.pop()
        return self._sequences[row]

    def _batches(self, reads: Sequence[Read]) -> Iterator[NDArray[np.int32]]:
        """The reads as `Context.decode` takes them, in pieces that each fit a pass."""
        columns: list[tuple[int, int, int, bool]] = []
        for row, tokens, logit_count in reads:
            start, sequence = self.held(row), self._sequence(row)
            silent = start + len(tokens) - logit_count
            columns += ((t, at, sequence, at >= silent) for at, t in enumerate(tokens, start))
            self._cells.grow(row, len(tokens))
        shape, batch = self._context.shape, np.array(columns, np.int32).T
        size = shape.tokens if batch[3].sum() <= shape.outputs else shape.outputs
        return (batch[:, at : at + size] for at in range(0, len(columns), size))
