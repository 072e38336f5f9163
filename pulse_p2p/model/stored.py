"""The bits of a host copy, in memory or in a file.

A file is read and written with plain calls. Mapping it would count against the process's limits,
and a full disk would end the process with a signal.

A step changes about one weight in a hundred, which is some in every page. Writing each step to the
file would write the whole model every minute, and wear out a household's SSD. So sparse changes
wait in memory, merged, until they take an eighth of their tensor's size.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from pulse_p2p.common.disk import Handle, UnnamedFile, require_space
from pulse_p2p.weights.dtypes import DTYPES
from pulse_p2p.weights.files import Files
from pulse_p2p.weights.precision import WAITING_SHARE
from pulse_p2p.weights.snapshot import InMemory
from pulse_p2p.weights.table import Block, BlockRef, Positions, Tensor, blocks_of

Elements = npt.NDArray[np.unsignedinteger[Any]]


def elements(data: Block, tensor: Tensor) -> Elements:
    """Bytes as the bit patterns of a tensor's elements. Packed types stay bytes."""
    return data.view(f"<u{max(1, DTYPES[tensor.dtype].element_bits // 8)}")


class _InMemory:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._data = tensor, np.empty(tensor.size_bytes, np.uint8)

    def read(self, offset: int, size_bytes: int) -> Block:
        return self._data[offset : offset + size_bytes]

    def write(self, offset: int, data: Block) -> None:
        self._data[offset : offset + data.size] = data

    def scatter(self, indices: Positions, values: Elements) -> None:
        elements(self._data, self.tensor)[indices] = values


class _OnDisk:
    _indices: npt.NDArray[Any]  # of the changes that wait, rising
    _values: Elements

    def __init__(self, tensor: Tensor, file: Handle, start: int) -> None:
        self.tensor, self._file, self._start = tensor, file, start
        self._forget()

    def read(self, offset: int, size_bytes: int) -> Block:
        data = elements(self._file.read_array(self._start + offset, size_bytes), self.tensor)
        first = offset // data.itemsize
        bounds = np.array([first, first + data.size], self._indices.dtype)
        waiting = slice(*self._indices.searchsorted(bounds))
        data[self._indices[waiting] - bounds[0]] = self._values[waiting]
        return data.view(np.uint8)

    def write(self, offset: int, data: Block) -> None:
        """While changes are waiting, only the whole tensor may be written."""
        self._file.write(self._start + offset, data.data)
        if data.size == self.tensor.size_bytes:
            self._forget()

    def scatter(self, indices: Positions, values: Elements) -> None:
        self._merge(indices.astype(self._indices.dtype), values)
        if self._indices.nbytes + self._values.nbytes > WAITING_SHARE * self.tensor.size_bytes:
            for block in blocks_of(self.tensor):
                data = self.read(block.offset, block.size_bytes)
                self._file.write(self._start + block.offset, data.data)
            self._forget()

    def _merge(self, indices: npt.NDArray[Any], values: Elements) -> None:
        places = self._indices.searchsorted(indices)
        is_known = places < self._indices.size
        is_known[is_known] = self._indices[places[is_known]] == indices[is_known]
        self._values[places[is_known]] = values[is_known]
        is_new = ~is_known
        self._indices, self._values = (
            np.insert(self._indices, places[is_new], indices[is_new]),
            np.insert(self._values, places[is_new], values[is_new]),
        )

    def _forget(self) -> None:
        self._indices = np.empty(0, np.min_scalar_type(self.tensor.size_bytes))
        self._values = elements(np.empty(0, np.uint8), self.tensor)


StoredTensor = _InMemory | _OnDisk


def whole(stored: StoredTensor) -> Block:
    """All of a tensor's bytes, for reading only. From a file, they take memory while in use."""
    return stored.read(0, stored.tensor.size_bytes)


class Shelf:
    """Gives room to tensors: in memory or, with a folder, in one unnamed file there."""

    def __init__(self, folder: Path | None) -> None:
        self.folder, self._end = folder, 0
        self._file: Handle | None = None

    def rooms(self, tensors: Sequence[Tensor]) -> dict[Tensor, StoredTensor]:
        if not (self.folder and tensors):
            return {tensor: _InMemory(tensor) for tensor in tensors}
        self.folder.mkdir(parents=True, exist_ok=True)
        require_space(self.folder, sum(tensor.size_bytes for tensor in tensors))
        self._file, rooms = self._file or UnnamedFile(self.folder), dict[Tensor, StoredTensor]()
        for tensor in tensors:
            rooms[tensor] = _OnDisk(tensor, self._file, self._end)
            self._end += tensor.size_bytes
        return rooms


class Arrays(Mapping[Tensor, Block]):
    """Each tensor's bytes as they are when it is looked up."""

    def __init__(self, tensors: Mapping[Tensor, StoredTensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, tensor: Tensor) -> Block:
        return whole(self._tensors[tensor])

    def part(self, tensor: Tensor, offset: int, size_bytes: int) -> Block:
        return self._tensors[tensor].read(offset, size_bytes)

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._tensors

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class Stored(InMemory):
    arrays: Arrays

    def __init__(self, tensors: Mapping[Tensor, StoredTensor], files: Files) -> None:
        super().__init__(Arrays(tensors), files)
        self.tensors = tensors

    def view(self, block: BlockRef) -> Block:
        """For reading only, since it may be a copy."""
        return self.arrays.part(block.tensor, block.offset, block.size_bytes)
