"""The accounts of a cache that has a cell for each token, and how much memory such a cache gets.

Rows that begin alike share those cells. A cell is written once and then only read, so a fork
copies nothing.
"""

from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

_SHARE = 0.6  # of free memory; the rest is for activations and updates
_HOST_SHARE = 0.25  # a household needs its memory, so only one long row may take up to `_SHARE`
_NO_CELLS = np.empty(0, np.int64)


def cache_bytes_for(free_bytes: int, row_bytes: int, cap: int | None, *, is_host: bool) -> int:
    """`row_bytes` is what one row takes at the model's full context."""
    most = free_bytes * _SHARE
    if is_host:
        most = max(free_bytes * _HOST_SHARE, min(row_bytes, most))
    return int(most if cap is None else min(most, cap))


class Cells:
    def __init__(self, room: int) -> None:
        self._of: dict[Hashable, NDArray[np.int64]] = {}
        self._users = np.zeros(room, np.int32)  # how many rows have each cell
        # The free cells are a stack, so that memory is touched only as the load requires.
        self._unused, self._used_count = np.arange(room), 0

    @property
    def free(self) -> int:
        return len(self._users) - self._used_count

    def of(self, row: Hashable) -> NDArray[np.int64]:
        return self._of.get(row, _NO_CELLS)

    def held(self, row: Hashable) -> int:
        return len(self.of(row))

    def grow(self, row: Hashable, count: int) -> NDArray[np.int64]:
        """Returns all of the row's cells."""
        assert count <= self.free
        new = self._unused[self._used_count : self._used_count + count]
        self._used_count += count
        self._users[new] = 1
        self._of[row] = np.concatenate([self.of(row), new])
        return self._of[row]

    def fork(self, source: Hashable, row: Hashable, length: int) -> None:
        self._of[row] = shared = self._of[source][:length]
        self._users[shared] += 1

    def drop(self, row: Hashable) -> None:
        cells = self._of.pop(row, _NO_CELLS)
        self._users[cells] -= 1
        freed = cells[self._users[cells] == 0]
        self._unused[self._used_count - len(freed) : self._used_count] = freed
        self._used_count -= len(freed)
