"""A back end that reads any mix of rows in one pass, and keeps their tokens in one reserved cache.

The cache has a cell for each token, and rows that begin alike share those cells. A cell is written
once and then only read, so a fork copies nothing.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from pulse_p2p.engines.builtin import attention
from pulse_p2p.engines.builtin.attention import Cells, Part, Pass, Table
from pulse_p2p.engines.builtin.experts import Recorder
from pulse_p2p.engines.builtin.plain import Plain
from pulse_p2p.engines.builtin.runner import Read, Runner
from pulse_p2p.engines.builtin.widening import widened
from pulse_p2p.errors import describe

log = logging.getLogger(__name__)

_CPU_SLICE_TOKENS, _SLICE_TOKENS = 512, 2048  # the other rows wait while a slice is read
_SHARE = 0.6  # of free memory; the rest is for activations and updates
_CPU_SHARE = 0.25  # a household needs its memory, so only one long row may take up to `_SHARE`
_TOLERANCE = 0.15  # rounding moves logits by a few percent, and a wrong cache by about 100
_NO_CELLS: Cells = np.empty(0, np.int64)


def open_runner(model: Any, max_rows: int, context: int) -> Runner:
    """`Packed` if a trial shows that it gives this model's own logits, and otherwise `Plain`."""
    usual = model.get_correct_attn_implementation(None)
    if model.is_backend_compatible():
        model.set_attn_implementation(usual)
    recorder = Recorder.of(model)
    try:
        if not model.is_backend_compatible():
            raise ValueError("its attention cannot be replaced")
        with torch.inference_mode():
            trial = Packed(model, 64, None, is_eager=usual == "eager")
            expected = _try(Plain(model))
            model.set_attn_implementation(attention.NAME)
            if not (error := (_try(trial) - expected).norm() / expected.norm()) < _TOLERANCE:
                raise ValueError(f"its logits are {error:.0%} off in a batch")
            room = _room(model.device, max_rows, context, trial.token_bytes)
            packed = Packed(model, room, recorder, is_eager=usual == "eager")
            packed.read([Read("first", [0], 1)])  # this allocates the cache
            packed.drop("first")
            return packed
    except Exception as error:  # transformers has no one way to refuse an architecture
        log.info("requests will take turns, as this model cannot be batched: %s", describe(error))
        log.debug("the trial of a batch failed", exc_info=True)
        if model.is_backend_compatible():
            model.set_attn_implementation(usual)
        return Plain(model, recorder)


def _try(runner: Runner) -> torch.Tensor:
    """The logits of a row that is read on from its cache, beside another row's prompt."""
    runner.read([Read("a", list(range(10, 20)), 1)])
    logits = runner.read([Read("b", list(range(30, 37)), 1), Read("a", [20], 1)]).float()
    return logits - logits.mean(1, keepdim=True)


def _room(device: torch.device, max_rows: int, context: int, token_bytes: int) -> int:
    if device.type == "cpu":  # where a cell takes no memory until it is first written
        fitting = psutil.virtual_memory().available / token_bytes
        most = max(fitting * _CPU_SHARE, min(context, fitting * _SHARE))
    else:
        torch.accelerator.empty_cache()  # which may hold the cache of the model before
        most = torch.accelerator.get_memory_info(device)[0] / token_bytes * _SHARE
    return min(max_rows * context, int(most))


class Packed:
    def __init__(self, model: Any, room: int, recorder: Recorder | None, *, is_eager: bool) -> None:
        self.room, self._model, self._table = room, model, Table(model, room, is_eager)
        is_cpu = model.device.type == "cpu"
        self.slice_tokens: int | None = _CPU_SLICE_TOKENS if is_cpu else _SLICE_TOKENS
        self._cells: dict[Hashable, Cells] = {}
        self._users = np.zeros(room, np.int32)  # how many rows have each cell
        # The free cells are a stack, so that memory is touched only as the load requires.
        self._unused, self._used_count = np.arange(room), 0
        # A mixture's experts are always noted, since a later request may build on these cells.
        self._recorder = recorder
        self._experts = self._recorder.empty(room) if self._recorder else np.empty(0)
        self.experts: Callable[[Hashable, int], NDArray[Any]] | None = None
        if self._recorder:
            cells, experts = self._cells, self._experts  # not `self`, which would outlive its batch
            self.experts = lambda row, count: experts[cells[row][-count:]]

    @property
    def free(self) -> int:
        return self.room - self._used_count

    @property
    def token_bytes(self) -> int:
        return sum(each.nbytes for each in self._table.tensors) // self.room

    def held(self, row: Hashable) -> int:
        return len(self._cells.get(row, _NO_CELLS))

    def read(self, reads: Sequence[Read], *, is_exact: bool = False) -> torch.Tensor:
        ordered = sorted(reads, key=lambda read: (len(read.tokens), -self.held(read.row)))
        parts = [Part(self._grow(r.row, len(r.tokens)), len(r.tokens)) for r in ordered]
        ids = [token for read in ordered for token in read.tokens]
        positions = [at for cells, new in parts for at in range(len(cells) - new, len(cells))]
        lengths = accumulate(len(read.tokens) for read in ordered)
        ends = {read.row: end for read, end in zip(ordered, lengths, strict=True)}
        wanted = [at for r in reads for at in range(ends[r.row] - r.logit_count, ends[r.row])]
        model, new_cells = self._model, np.concatenate([cells[-new:] for cells, new in parts])
        with (
            self._recorder.recording(self._experts, new_cells) if self._recorder else nullcontext(),
            nullcontext() if is_exact else widened(model, len(ids)),
        ):
            logits: torch.Tensor = model(
                input_ids=torch.tensor([ids], device=model.device),
                position_ids=torch.tensor([positions], device=model.device),
                logits_to_keep=torch.tensor(wanted, dtype=torch.long, device=model.device),
                use_cache=False,
                return_dict=True,
                packed_pass=Pass(self._table, parts, is_exact),
            ).logits
        return logits[0]

    def fork(self, source: Hashable, row: Hashable, length: int) -> None:
        self._cells[row] = shared = self._cells[source][:length]
        self._users[shared] += 1

    def drop(self, row: Hashable) -> None:
        cells = self._cells.pop(row, _NO_CELLS)
        self._users[cells] -= 1
        freed = cells[self._users[cells] == 0]
        self._unused[self._used_count - len(freed) : self._used_count] = freed
        self._used_count -= len(freed)

    def _grow(self, row: Hashable, count: int) -> Cells:
        assert count <= self.free
        new = self._unused[self._used_count : self._used_count + count]
        self._used_count += count
        self._users[new] = 1
        self._cells[row] = np.concatenate([self._cells.get(row, _NO_CELLS), new])
        return self._cells[row]
