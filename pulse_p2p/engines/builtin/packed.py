"""A back end that reads any mix of rows in one pass, and keeps their tokens in one cache."""

import logging
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from pulse_p2p.engines.builtin import attention
from pulse_p2p.engines.builtin.attention import Part, Pass, Table
from pulse_p2p.engines.builtin.cells import Cells, cache_bytes_for
from pulse_p2p.engines.builtin.experts import Recorder
from pulse_p2p.engines.builtin.plain import Plain
from pulse_p2p.engines.builtin.runner import Read, Runner
from pulse_p2p.engines.builtin.widening import widened
from pulse_p2p.errors import describe

log = logging.getLogger(__name__)

_CPU_SLICE_TOKENS, _SLICE_TOKENS = 512, 2048  # the other rows wait while a slice is read
_TOLERANCE = 0.15  # rounding moves logits by a few percent, and a wrong cache by about 100


def open_runner(model: Any, max_rows: int, context: int, cap: int | None = None) -> Runner:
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
            room = min(max_rows * context, _room(model.device, context, trial.token_bytes, cap))
            packed = Packed(model, room, recorder, is_eager=usual == "eager")
            packed.read([Read("first", [0], 1)])  # this allocates the cache
            packed.drop("first")
            return packed
    except Exception as error:  # transformers has no one way to refuse an architecture
        log.info("requests will take turns, as this model cannot be batched: %s", describe(error))
        log.debug("the trial of a batch failed", exc_info=True)
        if model.is_backend_compatible():
            model.set_attn_implementation(usual)
        return Plain(model, recorder, cap)


def _try(runner: Runner) -> torch.Tensor:
    """The logits of a row that is read on from its cache, beside another row's prompt."""
    runner.read([Read("a", list(range(10, 20)), 1)])
    logits = runner.read([Read("b", list(range(30, 37)), 1), Read("a", [20], 1)]).float()
    return logits - logits.mean(1, keepdim=True)


def _room(device: torch.device, context: int, token_bytes: int, cap: int | None) -> int:
    if is_host := device.type == "cpu":  # where a cell takes no memory until it is first written
        free_bytes = psutil.virtual_memory().available
    else:
        torch.accelerator.empty_cache()  # which may hold the cache of the model before
        free_bytes = torch.accelerator.get_memory_info(device)[0]
    return cache_bytes_for(free_bytes, context * token_bytes, cap, is_host=is_host) // token_bytes


class Packed:
    can_cut = mixes_prompts = True
    most_rows = sys.maxsize

    def __init__(self, model: Any, room: int, recorder: Recorder | None, *, is_eager: bool) -> None:
        self.room, self._model, self._table = room, model, Table(model, room, is_eager)
        is_cpu = model.device.type == "cpu"
        self.slice_tokens: int | None = _CPU_SLICE_TOKENS if is_cpu else _SLICE_TOKENS
        self._cells = Cells(room)
        # A mixture's experts are always noted, since a later request may build on these cells.
        self._recorder = recorder
        self._experts = self._recorder.empty(room) if self._recorder else np.empty(0)
        self.experts: Callable[[Hashable, int], NDArray[Any]] | None = None
        if self._recorder:
            cells, experts = self._cells, self._experts  # not `self`, which would outlive its batch
            self.experts = lambda row, count: experts[cells.of(row)[-count:]]

    @property
    def free(self) -> int:
        return self._cells.free

    @property
    def token_bytes(self) -> int:
        return sum(each.nbytes for each in self._table.tensors) // self.room

    def held(self, row: Hashable) -> int:
        return self._cells.held(row)

    def read(self, reads: Sequence[Read], *, is_exact: bool = False) -> torch.Tensor:
        ordered = sorted(reads, key=lambda read: (len(read.tokens), -self.held(read.row)))
        parts = [Part(self._cells.grow(r.row, len(r.tokens)), len(r.tokens)) for r in ordered]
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
        self._cells.fork(source, row, length)

    def drop(self, row: Hashable) -> None:
        self._cells.drop(row)
