"""Tensors cut into blocks, and the block table whose hash is the weights id."""

import math
from collections.abc import Container, Iterable
from functools import cached_property, lru_cache
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import numpy.typing as npt

from pulse_p2p.common.formats import DIGEST_BYTES, Count, Format, decode, digest_at, digest_of
from pulse_p2p.errors import BadInput, Damaged
from pulse_p2p.weights.dtypes import DTYPES, Dtype

BLOCK_BYTES = 1 << 20  # small enough for a core's cache, large enough to hide Python's overhead
MAX_BLOCKS = 1 << 23  # a trillion FP32 parameters make 3.8 million
MAX_TENSORS = 1 << 20  # trillion-parameter mixtures of experts have about 140,000
MAX_NAME_CHARS = 1024

Block = npt.NDArray[np.uint8]
Positions = npt.NDArray[np.int64]  # rising flat indices of elements; of bytes, for packed types
Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)]
Shape = Annotated[tuple[Count, ...], msgspec.Meta(max_length=64)]


class Tensor(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """A tensor's description. One whose dtype or shape changes is a different tensor."""

    name: Name
    dtype: str
    shape: Shape

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise BadInput(f"tensor {self.name!r} has the unknown dtype {self.dtype[:32]!r}")
        if math.prod(self.shape) * DTYPES[self.dtype].element_bits % 8:
            raise BadInput(f"tensor {self.name!r} does not fill a whole number of bytes")

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].element_bits // 8


_Tensors = Annotated[list[Tensor], msgspec.Meta(max_length=MAX_TENSORS)]


class BlockRef(NamedTuple):
    """Where a block lies in its tensor. It names the same block in every version that has it."""

    tensor: Tensor
    offset: int
    size_bytes: int

    @property
    def dtype(self) -> Dtype:
        return DTYPES[self.tensor.dtype]


class Layout:
    """A version's tensors, sorted by name. Their blocks are numbered in that order."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = tuple(sorted(tensors, key=lambda tensor: tensor.name))
        self.size_bytes = self.block_count = 0
        self._first_block: dict[Tensor, int] = {}
        for tensor in self.tensors:
            self._first_block[tensor] = self.block_count
            self.size_bytes += tensor.size_bytes
            self.block_count += -(-tensor.size_bytes // BLOCK_BYTES)
        if len({tensor.name for tensor in self.tensors}) < len(self.tensors):
            raise BadInput("two tensors have the same name")
        if len(self.tensors) > MAX_TENSORS or self.block_count > MAX_BLOCKS:
            raise BadInput(f"a model may have {MAX_TENSORS:,} tensors and {MAX_BLOCKS:,} blocks")

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._first_block

    def position(self, block: BlockRef) -> int:
        return self._first_block[block.tensor] + block.offset // BLOCK_BYTES

    @cached_property
    def blocks(self) -> list[BlockRef]:
        return [block for tensor in self.tensors for block in blocks_of(tensor)]

    @cached_property
    def encoded(self) -> bytes:
        return msgspec.msgpack.encode(self.tensors)

    @staticmethod
    @lru_cache(maxsize=4)  # the patches of a chain usually have the same layout
    def decode(encoded: bytes) -> "Layout":
        layout = Layout(decode(encoded, _Tensors, "a list of tensors"))
        if layout.encoded != encoded:
            raise Damaged("a list of tensors is not in its canonical form")
        return layout


def blocks_of(tensor: Tensor) -> list[BlockRef]:
    size_bytes = tensor.size_bytes
    return [
        BlockRef(tensor, offset, min(BLOCK_BYTES, size_bytes - offset))
        for offset in range(0, size_bytes, BLOCK_BYTES)
    ]


_TABLE = Format("block table", b"PULSETAB", tuple[bytes, bytes])


class Table:
    """A layout with the hash of each block."""

    def __init__(self, layout: Layout, digests: bytes) -> None:
        if len(digests) != layout.block_count * DIGEST_BYTES:
            raise Damaged("a block table has the wrong number of hashes")
        self.layout = layout
        self.digests = digests

    def digest(self, block: BlockRef) -> bytes:
        return digest_at(self.digests, self.layout.position(block))

    def without(self, tensors: Container[Tensor]) -> "Table":
        layout = Layout(tensor for tensor in self.layout.tensors if tensor not in tensors)
        return Table(layout, b"".join(map(self.digest, layout.blocks)))

    def encode(self) -> bytes:
        return _TABLE.dump((self.layout.encoded, self.digests))

    @classmethod
    def decode(cls, encoded: bytes) -> "Table":
        tensors, digests = _TABLE.load(encoded)
        return cls(Layout.decode(tensors), digests)

    @cached_property
    def weights_id(self) -> bytes:
        return digest_of(self.encode())
