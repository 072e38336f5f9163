"""llama.cpp's Q8_0 in torch, bit for bit: 8-bit weights derived from the published ones.

A block is 32 neighbours in a row. Its scale is its largest magnitude over 127, and its codes are
its values over that scale, rounded half away from zero. A block depends on nothing outside it, so
deriving again only the blocks that a step touches gives the same bits as deriving them all.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from pulse_p2p.model.host_copy import Change
from pulse_p2p.model.stored import Elements, elements
from pulse_p2p.model.tensors import TORCH_DTYPES
from pulse_p2p.weights.precision import BLOCKS_SHARE, Q8_BLOCK_BYTES, Q8_BLOCK_VALUES
from pulse_p2p.weights.table import Block, Positions, Tensor

_CPU_SLICE_BLOCKS = 1 << 12  # a slice in FP32 and its temporaries stay in a core's cache
_DEVICE_SLICE_BLOCKS = 1 << 18  # 32 MB in FP32, which hides the cost of launching kernels
_PART_VALUES = 1 << 20  # a step goes through a tensor in parts, so that it needs no new memory
_FEW_BLOCKS = 1 << 10  # a small tensor may have any number of its blocks kept
_LARGEST_CODE = 127
_BELOW_HALF = 0.49999997  # adding this and truncating is C's roundf; 0.5 would round it up too

ReadPart = Callable[[int, int], Block]  # gives a tensor's bytes, by their offset and size


class Quantised(NamedTuple):
    """Values of the shape (..., n) as FP16 scales (..., n / 32) and int8 codes (..., n)."""

    scales: torch.Tensor
    codes: torch.Tensor

    def values(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """In FP32 each product is exact. In any other type it is rounded once."""
        values = torch.empty(self.codes.shape, dtype=dtype, device=self.codes.device)
        scales, codes = self.scales.reshape(-1, 1), self.codes.reshape(-1, Q8_BLOCK_VALUES)
        for part in _slices(codes):
            values.view_as(codes)[part] = codes[part].float().mul_(scales[part].float())
        return values

    def packed(self) -> torch.Tensor:
        """ggml's bytes, of the shape (..., n / 32 * 34): each block's scale, then its codes."""
        scales = self.scales.reshape(-1, 1).view(torch.uint8)
        codes = self.codes.reshape(-1, Q8_BLOCK_VALUES).view(torch.uint8)
        shape = *self.scales.shape[:-1], self.scales.shape[-1] * Q8_BLOCK_BYTES
        return torch.cat([scales, codes], dim=1).view(shape)


class Touched(NamedTuple):
    """Some of a tensor's blocks: their rising numbers, and their contents, one to a row."""

    numbers: torch.Tensor
    blocks: Quantised

    def write(self, held: Quantised) -> None:
        """Put them into a whole tensor, on whatever device it is."""
        numbers = self.numbers.to(held.codes.device)
        for whole, new in zip(_words(held), _words(self.blocks), strict=True):
            whole.index_copy_(0, numbers, new.to(whole.device))


def quantise(values: torch.Tensor, into: Quantised | None = None) -> Quantised:
    """The last axis must be a multiple of 32. `into` may be on another device."""
    blocks, into = values.reshape(-1, Q8_BLOCK_VALUES), into or room(values.shape, values.device)
    scales, codes = into.scales.view(-1, 1), into.codes.view(-1, Q8_BLOCK_VALUES)
    for part in _slices(blocks):
        wide = blocks[part].float()
        sizes = wide.abs()
        scales[part] = scale = _scales(sizes.amax(1, keepdim=True))
        codes[part] = _codes(wide, sizes, scale)
    return into


def room(shape: Sequence[int], device: torch.device) -> Quantised:
    """On a CPU it takes no memory until it is written."""
    *rows, width = shape
    scales = torch.empty(*rows, width // Q8_BLOCK_VALUES, dtype=torch.float16, device=device)
    return Quantised(scales, torch.empty(shape, dtype=torch.int8, device=device))


def touched_blocks(tensor: Tensor, old: ReadPart, change: Change) -> Touched | None:
    """The blocks that may differ after a sparse change, or None if they are too many to keep.

    Most changes are too small to move a code, so few blocks differ.
    """
    assert change.indices is not None
    itemsize, parts, count = change.values.itemsize, [], 0
    starts = np.arange(0, value_count := tensor.size_bytes // itemsize, _PART_VALUES)
    cuts = change.indices.searchsorted(starts[1:].astype(change.indices.dtype))
    shares = starts.tolist(), np.split(change.indices, cuts), np.split(change.values, cuts)
    for start, indices, values in zip(*shares, strict=True):
        data = old(start * itemsize, min(_PART_VALUES, value_count - start) * itemsize)
        numbers, blocks = _differing(tensor, data, indices - start, values)
        parts.append((numbers + start // Q8_BLOCK_VALUES, *blocks))
        count += len(numbers)
        if count > max(BLOCKS_SHARE * value_count / Q8_BLOCK_VALUES, _FEW_BLOCKS):
            return None
    numbers, scales, codes = map(torch.cat, zip(*parts, strict=True))
    return Touched(numbers, Quantised(scales, codes))


def _differing(tensor: Tensor, old: Block, indices: Positions, news: Elements) -> Touched:
    """The same for one part of a tensor, which is only read."""
    dtype, blocks = TORCH_DTYPES[tensor.dtype], elements(old, tensor).reshape(-1, Q8_BLOCK_VALUES)
    owners, places = np.divmod(indices, Q8_BLOCK_VALUES)
    is_first = np.diff(owners, prepend=-1) != 0
    numbers, rows = owners[is_first].astype(np.int64), np.cumsum(is_first) - 1
    values = torch.from_numpy(bits := blocks.take(numbers, axis=0)).view(dtype)
    largest = values.to(torch.float32, copy=True).abs_().amax(1)[torch.from_numpy(rows)]
    both = torch.from_numpy(np.stack([bits[rows, places], news])).view(dtype).float()
    # A change that stays below the block's largest value leaves its scale, and all other codes.
    is_below = (both.abs() < largest).all(0)
    before, after = _codes(both, both.abs(), _scales(largest))
    moved = rows[~(is_below & (before == after)).numpy()]
    kept = moved[np.diff(moved, prepend=-1) != 0]
    bits[rows, places] = news
    return Touched(torch.from_numpy(numbers[kept]), quantise(values[torch.from_numpy(kept)]))


def _scales(largest: torch.Tensor) -> torch.Tensor:
    # CUDA would divide by a plain number by multiplying with its inverse, which rounds otherwise.
    return largest / largest.new_tensor(_LARGEST_CODE)


def _codes(values: torch.Tensor, sizes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """It overwrites `sizes`, the magnitudes of the values. All three are in FP32."""
    # A scale that is zero, too small to invert or not finite leaves every code at zero.
    sizes.mul_(scales.reciprocal()).nan_to_num_(0, 0, 0)
    return sizes.add_(_BELOW_HALF).copysign_(values).to(torch.int8)


def _words(held: Quantised) -> tuple[torch.Tensor, torch.Tensor]:
    """The same memory with a row for each block, as the few integers that are quickest to move."""
    codes = held.codes.view(-1, Q8_BLOCK_VALUES).view(torch.int64)
    return held.scales.view(-1, 1).view(torch.int16), codes


def _slices(blocks: torch.Tensor) -> Iterator[slice]:
    size = _CPU_SLICE_BLOCKS if blocks.is_cpu else _DEVICE_SLICE_BLOCKS
    return (slice(start, start + size) for start in range(0, len(blocks), size))
