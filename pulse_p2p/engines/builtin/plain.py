"""Runs the model for the choices of one prompt. It suits every architecture.

The prompt is read once, and its rows then advance together. For a repeatable request, the model
gets the very calls that transformers' `generate` makes, so greedy output is the same bit for bit.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from pulse_p2p.engines.builtin.widening import widened


@dataclass(eq=False)
class Row:
    """One sequence at the model: its prompt, and then what has been made."""

    tokens: list[int]
    is_done: bool = False


# Given rows and their FP32 logits, it must add a token to each row, or mark it done, or both.
Advance = Callable[[list[Row], torch.Tensor], None]


class Plain:
    """`rows` must start with the same tokens."""

    def __init__(self, model: Any, rows: list[Row], *, is_repeatable: bool = False) -> None:
        takes = inspect.signature(model.forward).parameters
        self._model, self._is_repeatable = model, is_repeatable
        self._options: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        self._cache_name = "cache" if "cache" in takes else "past_key_values"  # until renamed
        self.cache: Any = None  # stays None for a model that must read everything again
        self.slots = dict.fromkeys(rows, 0)  # each row's place in the cache
        self._width = 0  # how many places the cache has

    @property
    def rows(self) -> list[Row]:
        return [row for row in self.slots if not row.is_done]

    @property
    def has_begun(self) -> bool:
        return self._width > 0

    def step(self, advance: Advance) -> None:
        rows, device = self.rows, self._model.device
        read = rows if self.has_begun else rows[:1]
        if self.cache is None:
            ids, options = [row.tokens for row in read], self._options
        else:
            if (kept := [self.slots[row] for row in rows]) != list(range(self._width)):
                self.cache.reorder_cache(torch.tensor(kept, device=device))
            ids = [row.tokens[-1:] for row in read]
            options = self._options | {self._cache_name: self.cache}
        inputs = torch.tensor(ids, device=device)
        with nullcontext() if self._is_repeatable else widened(self._model, inputs.numel()):
            output = self._model(input_ids=inputs, use_cache=True, return_dict=True, **options)
        cache = output.get(self._cache_name)
        self.cache, self._width = cache if hasattr(cache, "reorder_cache") else None, len(read)
        self.slots = {row: at % len(read) for at, row in enumerate(rows)}
        advance(rows, output.logits[:, -1].float().expand(len(rows), -1))
