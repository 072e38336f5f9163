"""A back end that calls the model as transformers' `generate` does, so it suits every architecture.

Rows that were forked from one prompt share one of the model's own caches, and advance in one pass.
Other rows take turns.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pulse_p2p.engines.builtin.experts import Recorder
from pulse_p2p.engines.builtin.runner import SPARE_ROWS, Read
from pulse_p2p.engines.builtin.sizing.sizes import Sizes
from pulse_p2p.engines.builtin.widening import widened
from pulse_p2p.model.loading import cache_name
from pulse_p2p.weights.files import CONFIG


@dataclass(eq=False)
class _Group:
    """Rows of one length in one cache."""

    cache: Any
    width: int
    length: int


class Plain:
    """Each cache grows as it needs to, until all of them together take `cap` bytes."""

    can_cut = mixes_prompts = False
    slice_tokens: int | None = None  # not every kind of cache can take several tokens at once

    def __init__(
        self, model: Any, recorder: Recorder | None = None, cap: int | None = None
    ) -> None:
        self.room = self.most_rows = sys.maxsize
        if cap is not None:
            sizes = Sizes.of([], {CONFIG: model.config.to_json_string(use_diff=False).encode()})
            if sizes.state_bytes:
                cap //= 2
                self.most_rows = max(cap // sizes.state_bytes, 1 + SPARE_ROWS)
            self.room = max(cap // max(sizes.cached_values * model.dtype.itemsize, 1), 1)
        self._model, self._takes = model, inspect.signature(model.forward).parameters
        self._cache_name = cache_name(self._takes)
        self._places: dict[Hashable, tuple[_Group, int]] = {}
        self._recorder = recorder
        last_read: dict[Hashable, NDArray[Any]] = {}  # a prompt is read whole, so these are enough
        self._experts = last_read
        self.experts: Callable[[Hashable, int], NDArray[Any]] | None = None
        if self._recorder:
            self.experts = lambda row, count: last_read[row][-count:]

    @property
    def free(self) -> int:
        """A fork counts in full, since its first pass copies the cache."""
        return self.room - sum(group.length for group, _ in self._places.values())

    def held(self, row: Hashable) -> int:
        return self._places[row][0].length if row in self._places else 0

    def read(self, reads: Sequence[Read], *, is_exact: bool = False) -> torch.Tensor:
        passes: dict[tuple[_Group | None, int], list[Read]] = defaultdict(list)
        for read in reads:
            group = self._places[read.row][0] if read.row in self._places else None
            passes[group, len(read.tokens)].append(read)
        logits: dict[Hashable, torch.Tensor] = {}
        for (group, _), alike in passes.items():
            for read, own in zip(alike, self._pass(group, alike, is_exact), strict=True):
                logits[read.row] = own[len(own) - read.logit_count :]
        return torch.cat([logits[read.row] for read in reads])

    def fork(self, source: Hashable, row: Hashable, length: int) -> None:
        if length == self.held(source) > 0:  # a recurrent state cannot be cut back
            self._places[row] = self._places[source]
        if source in self._experts:
            self._experts[row] = self._experts[source]

    def drop(self, row: Hashable) -> None:
        self._places.pop(row, None)
        self._experts.pop(row, None)

    def _pass(self, group: _Group | None, reads: list[Read], is_exact: bool) -> Any:
        ids = torch.tensor([read.tokens for read in reads], device=self._model.device)
        start, options = group.length if group else 0, dict[str, Any]()
        if "position_ids" in self._takes:  # some models would count from 0 at every call
            positions = torch.arange(start, start + ids.shape[1], device=ids.device)
            options["position_ids"] = positions.expand_as(ids)
        if "logits_to_keep" in self._takes:
            options["logits_to_keep"] = max(1, *(read.logit_count for read in reads))
        if group:
            if (kept := [self._places[read.row][1] for read in reads]) != list(range(group.width)):
                group.cache.reorder_cache(ids.new_tensor(kept))
            options[self._cache_name] = group.cache
        recorder = self._recorder
        experts = recorder.empty(ids.numel()) if recorder else np.empty(0)
        with (
            recorder.recording(experts, slice(None)) if recorder else nullcontext(),
            nullcontext() if is_exact else widened(self._model, ids.numel()),
        ):
            output = self._model(input_ids=ids, use_cache=True, return_dict=True, **options)
        self._experts.update(
            zip((r.row for r in reads), np.split(experts, len(reads)), strict=True)
        )
        if hasattr(cache := output.get(self._cache_name), "reorder_cache"):
            grown = _Group(cache, len(reads), start + ids.shape[1])
            self._places |= {read.row: (grown, at) for at, read in enumerate(reads)}
        return output.logits
