"""llama.cpp's Q8_0 in torch, bit for bit: 8-bit weights derived from the published ones.

A block is 32 neighbours in a row. Its scale is its largest magnitude over 127, and its codes are
its values over that scale, rounded half away from zero. A block depends on nothing outside it, so
deriving again only the blocks that a step touches gives the same bits as deriving them all.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from pulse_p2p.model.host_copy import Change, elements
from pulse_p2p.model.tensors import TORCH_DTYPES
from pulse_p2p.weights.precision import Q8_BLOCK_BYTES, Q8_BLOCK_VALUES
from pulse_p2p.weights.table import Block, Tensor

_CPU_SLICE_BLOCKS = 1 << 12  # a slice in FP32 and its temporaries stay in a core's cache
_DEVICE_SLICE_BLOCKS = 1 << 18  # 32 MB in FP32, which hides the cost of launching kernels
_LARGEST_CODE = 127
_BELOW_HALF = 0.49999997  # adding this and truncating is C's roundf; 0.5 would round it up too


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


def quantise(values: torch.Tensor) -> Quantised:
    """The last axis must be a multiple of 32. The result is on the same device."""
    blocks = values.reshape(-1, Q8_BLOCK_VALUES)
    scales = blocks.new_empty((len(blocks), 1), dtype=torch.float16)
    codes = torch.empty_like(blocks, dtype=torch.int8, memory_format=torch.contiguous_format)
    # CUDA would divide by a plain number by multiplying with its inverse, which rounds otherwise.
    largest = blocks.new_tensor(_LARGEST_CODE, dtype=torch.float32)
    for part in _slices(blocks):
        wide = blocks[part].float()
        sizes = wide.abs()
        scales[part] = scale = sizes.amax(1, keepdim=True).div_(largest)
        # A scale that is zero, too small to invert or not finite leaves every code at zero.
        sizes.mul_(scale.reciprocal_()).nan_to_num_(0, 0, 0)
        codes[part] = sizes.add_(_BELOW_HALF).copysign_(wide)
    *rows, width = values.shape
    return Quantised(scales.view(*rows, width // Q8_BLOCK_VALUES), codes.view(values.shape))


def touched_blocks(tensor: Tensor, old: Block, change: Change) -> Touched:
    """The blocks that a sparse change touches, as they are after it. `old` is only read."""
    assert change.indices is not None
    owners, places = np.divmod(change.indices, Q8_BLOCK_VALUES)
    is_first = np.diff(owners, prepend=-1) != 0
    numbers = owners[is_first].astype(np.int64)
    bits = elements(old, tensor).reshape(-1, Q8_BLOCK_VALUES).take(numbers, axis=0)
    bits[np.cumsum(is_first) - 1, places] = change.values
    values = torch.from_numpy(bits).view(TORCH_DTYPES[tensor.dtype])
    return Touched(torch.from_numpy(numbers), quantise(values))


def _slices(blocks: torch.Tensor) -> Iterator[slice]:
    size = _CPU_SLICE_BLOCKS if blocks.is_cpu else _DEVICE_SLICE_BLOCKS
    return (slice(start, start + size) for start in range(0, len(blocks), size))
