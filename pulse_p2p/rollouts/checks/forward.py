"""One pass of a transformers model over a slice of tokens, whatever its architecture."""

import copy
import inspect
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import transformers

from pulse_p2p.engines.builtin.widening import widened
from pulse_p2p.model.loading import cache_name
from pulse_p2p.rollouts.checks.tracks import long_ropes, rope_boundary

SLICE_TOKENS = 512  # each has a row of logits, which is as long as the vocabulary
_PROBE, _PROBED_TOKENS = [[0] * 8], 4  # we learn how a model caches by having it read these
_RECURRENT = "conv_states", "recurrent_states"
_OF_A_MIXTURE = re.compile("expert|router|moe")


@dataclass
class Cursor:
    """How far some rows of tokens have been read."""

    read: int = 0
    cache: Any = None  # stays None for a model that must read everything again


class Forward:
    def __init__(self, model: Any, on_step: Callable[[], None]) -> None:
        self.model, self._takes = model, inspect.signature(model.forward).parameters
        self._cache_name, self._on_step = cache_name(self._takes), on_step
        self._boundary = rope_boundary(model.config)
        self.read(probe := Cursor(), _PROBE, _PROBED_TOKENS, 1)
        self._takes_slices = self._continues_with_slices(probe)
        # This is too high for sliding windows, which errs on the safe side. So does counting the
        # state of recurrent layers, which does not grow, as that of a short choice.
        self.cache_bytes_per_token = 1 + (
            sum(each.nbytes for each in _states(probe, "keys", "values")) // _PROBED_TOKENS
            + sum(each.nbytes for each in _states(probe, *_RECURRENT)) // SLICE_TOKENS
        )
        self.is_routed = any(_OF_A_MIXTURE.search(name) for name, _ in model.named_parameters())

    def slices(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Where to cut these positions. LongRoPE changes its factors only between two passes."""
        cuts = {*range(start, end, SLICE_TOKENS), end}
        if not self._takes_slices:  # but the first, which finds the cache empty, is read correctly
            cuts.update(range(start or SLICE_TOKENS, end))
        if start < self._boundary < end:
            cuts.add(int(self._boundary))
        return pairwise(sorted(cuts))

    def fork(self, cursor: Cursor, rows: int) -> Cursor:
        """Copies of a cursor's one row."""
        copied = copy.deepcopy(cursor)
        if rows > 1 and copied.cache is not None:
            copied.cache.reorder_cache(torch.tensor([0] * rows, device=self.model.device))
        return copied

    def read(
        self, cursor: Cursor, rows: list[list[int]], end: int, count: int, *, is_long: bool = False
    ) -> Any:
        """Read on to `end`, and return the logits of at least the last `count` positions.

        Shorter rows are padded on the right, which no earlier token can see.
        """
        start, device = 0 if cursor.cache is None else cursor.read, self.model.device
        parts = (row[start:end] for row in rows)
        ids = torch.tensor([p + [0] * (end - start - len(p)) for p in parts], device=device)
        positions = torch.arange(start, end, device=device).expand_as(ids)
        optional = {"logits_to_keep": max(count, 1), "position_ids": positions}
        options = {name: value for name, value in optional.items() if name in self._takes}
        if cursor.cache is not None:
            options[self._cache_name] = cursor.cache
        with widened(self.model, ids.numel()), self._rope(is_long):
            output = self.model(input_ids=ids, use_cache=True, return_dict=True, **options)
        cache = output.get(self._cache_name)
        cursor.read, cursor.cache = end, cache if hasattr(cache, "reorder_cache") else None
        self._on_step()
        return output.logits

    @contextmanager
    def _rope(self, is_long: bool) -> Iterator[None]:
        """LongRoPE reads a long prompt with its long factors throughout, so all our slices must."""
        ropes = long_ropes(self.model.config) if is_long else []
        # Phi-3 has the boundary at its config's top too, and transformers copies it from there.
        top = vars(self.model.config.get_text_config())
        if ropes and "original_max_position_embeddings" in top:
            ropes.append(top)
        boundaries = [rope["original_max_position_embeddings"] for rope in ropes]
        try:
            for rope in ropes:
                rope["original_max_position_embeddings"] = 1.5  # transformers divides by its log
            yield
        finally:
            for rope, boundary in zip(ropes, boundaries, strict=True):
                rope["original_max_position_embeddings"] = boundary

    def _continues_with_slices(self, probe: Cursor) -> bool:
        """Some recurrent layers, such as Mamba's, ignore their state if given several tokens.

        To find out, we fill that state with NaN, and see whether it reaches the logits.
        """
        if not isinstance(probe.cache, transformers.Cache):
            return probe.cache is None
        for name in _RECURRENT:
            poisoned = self.fork(probe, 1)
            states = [state.fill_(math.nan) for state in _states(poisoned, name)]
            if states and not self.read(poisoned, _PROBE, 8, 4).isnan().any():
                return False
        return True


def _states(cursor: Cursor, *names: str) -> list[torch.Tensor]:
    """The tensors that the layers of a cache keep under these names."""
    layers = getattr(cursor.cache, "layers", ())
    found = (getattr(layer, name, None) for layer in layers for name in names)
    each = (state for f in found for state in (f.values() if isinstance(f, dict) else [f]))
    return [state for state in each if isinstance(state, torch.Tensor)]
