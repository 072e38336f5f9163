"""Attention for a pass in which the new tokens of many rows lie end to end.

The cache is a table with one cell for each token's keys and values, and a row is a list of cells.
Each layer writes the new tokens to their cells, gathers each row's cells, and calls the attention
that transformers would have used. A row is never scored against another row's keys.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

NAME = "pulse_p2p_packed"
# Rows that read one token share a call, padded to the longest, while they gather at most this many
# cells. That keeps a CPU within its own caches, and an accelerator within its spare memory.
_CPU_GATHERED, _GATHERED = 2048, 32768
_FREE_PADDING = 128  # up to this length, another call costs more than the padding
_SDPA = transformers.AttentionInterface()["sdpa"]  # type: ignore[no-untyped-call]

Cells = NDArray[np.int64]


class Part(NamedTuple):
    """One row in a pass."""

    cells: Cells
    new_count: int  # the last cells are for the tokens that it reads now


class _Call(NamedTuple):
    row_count: int
    new_count: int  # of each row
    cells: torch.Tensor  # those of each row in turn, padded to one length
    mask: torch.Tensor | None


class Table:
    """The keys and values of `room` tokens. A layer's share is allocated in the first pass."""

    def __init__(self, model: Any, room: int, is_eager: bool) -> None:
        self.room, self.is_eager, self.windows = room, is_eager, _windows(model.config)
        self.device, self.dtype = model.device, model.dtype
        self.tensors: list[torch.Tensor] = []

    def write(self, number: int, cells: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        if number == len(self.tensors):
            self.tensors.append(new.new_empty(1, new.shape[1], self.room, new.shape[3]))
        return self.tensors[number].index_copy_(2, cells, new)


class Pass:
    """`parts` are in the order of the pass's tokens. It is quickest with the longest row first."""

    def __init__(self, table: Table, parts: Sequence[Part], is_exact: bool) -> None:
        self._table, self._numbers = table, count()
        # Given a mask, transformers scores the heads that share their keys in one product. On a CPU
        # that is eight times as fast in half precision, but `generate` does not round that way.
        is_slow = table.device.type == "cpu" and table.dtype != torch.float32
        self._always_masks = is_slow and not is_exact
        self._written = self._tensor(np.concatenate([p.cells[-p.new_count :] for p in parts]))
        self._calls = {window: list(self._plan(parts, window)) for window in set(table.windows)}

    def attend(
        self, module: Any, query: torch.Tensor, *new: torch.Tensor, **options: Any
    ) -> torch.Tensor:
        """The tensors have the shape (1, heads, tokens, width), as transformers gives them."""
        table, outputs, at = self._table, [], 0
        stored = [table.write(next(self._numbers), self._written, each) for each in new]
        usual = _eager_attention(type(module).__module__) if table.is_eager else _SDPA
        for call in self._calls[table.windows[module.layer_idx]]:
            own = query.narrow(2, at, token_count := call.row_count * call.new_count)
            tensors = [own, *(each.index_select(2, call.cells) for each in stored)]
            if call.row_count > 1:
                tensors = [_by_row(each, call.row_count) for each in tensors]
            output = usual(module, *tensors, call.mask, **options)[0]
            outputs.append(output.flatten(0, 1)[None] if call.row_count > 1 else output)
            at += token_count
        return torch.cat(outputs, 1) if outputs[1:] else outputs[0]

    def _plan(self, parts: Sequence[Part], window: int | None) -> Iterator[_Call]:
        most = _CPU_GATHERED if self._table.device.type == "cpu" else _GATHERED
        group: list[Cells] = []
        for cells, new_count in parts:
            seen = cells[-(window + new_count - 1) :] if window else cells
            if group:
                width = len(group[0])
                is_alike = len(seen) <= width <= max(2 * len(seen), _FREE_PADDING)
                if new_count > 1 or not is_alike or width * (len(group) + 1) > most:
                    yield self._call_for_last_tokens(group)
                    group = []
            if new_count > 1:
                yield self._call_for_slice(seen, new_count, window)
            else:
                group.append(seen)
        if group:
            yield self._call_for_last_tokens(group)

    def _call_for_last_tokens(self, rows: list[Cells]) -> _Call:
        """A row is padded with its own cells, since a mask would not hide another row's NaN."""
        width, lengths = len(rows[0]), np.array([len(row) for row in rows])
        cells = self._tensor(np.concatenate([np.resize(row, width) for row in rows]))
        if lengths.min() == width and not self._always_masks:
            return _Call(len(rows), 1, cells, None)
        is_hidden = self._tensor(np.arange(width) >= lengths[:, None])
        return _Call(len(rows), 1, cells, self._mask(is_hidden)[:, None, None])

    def _call_for_slice(self, cells: Cells, new_count: int, window: int | None) -> _Call:
        if new_count == len(cells) <= (window or math.inf) and not self._table.is_eager:
            return _Call(1, new_count, self._tensor(cells), None)  # the kernel is causal by itself
        keys = torch.arange(len(cells), device=self._table.device)
        queries = keys[-new_count:, None]
        is_hidden = (keys > queries) | (keys <= queries - (window or len(cells)))
        return _Call(1, new_count, self._tensor(cells), self._mask(is_hidden)[None, None])

    def _mask(self, is_hidden: torch.Tensor) -> torch.Tensor:
        mask = torch.zeros_like(is_hidden, dtype=self._table.dtype)
        return mask.masked_fill_(is_hidden, -math.inf)

    def _tensor(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(values).to(self._table.device)


def _by_row(joined: torch.Tensor, row_count: int) -> torch.Tensor:
    return torch.unflatten(joined[0], 1, (row_count, -1)).transpose(0, 1)


def _windows(config: Any) -> list[int | None]:
    """How many tokens each layer sees. Raises if a layer caches anything but keys and values."""
    layers: list[Any] = transformers.DynamicCache(config=config).layers
    kinds = {type(layer).__name__ for layer in layers}
    if other := kinds - {"DynamicLayer", "DynamicSlidingWindowLayer"}:
        raise ValueError(f"its cache has a {min(other)}")
    text = config.get_text_config()
    if getattr(text, "attention_chunk_size", None):
        raise ValueError("it attends in chunks")
    if "longrope" in str(getattr(text, "rope_parameters", "")):
        raise ValueError("the longest row in a pass would set every row's position encoding")
    return [layer.sliding_window if layer.is_sliding else None for layer in layers]


def _eager_attention(python_module: str) -> Any:
    """A model that torch's kernel does not suit has a function of its own beside its classes."""
    return sys.modules[python_module].eager_attention_forward


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    packed_pass: Pass,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None:  # transformers makes none for an attention that it does not know
        raise ValueError("it makes an attention mask of its own")
    return packed_pass.attend(module, query, key, value, **options), None


transformers.AttentionInterface.register(NAME, _attend)
