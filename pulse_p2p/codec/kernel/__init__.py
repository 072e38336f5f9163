"""The kernel: codes which words of a block changed, and by how much, given the old block.

An optimiser moves every weight by about the same amount, far less than the spacing of BF16 values.
A weight's bits change only if that carries it over a rounding boundary. The spacing doubles with
each exponent, so the old exponent, which the receiver has, says how likely a change is and how many
values it will cross. The kernel sorts words into up to 16 *classes* by exponent, fits two rates to
each (how often words change, and how far), and entropy-codes every change with those rates.

Read in this order:

    workspace   the state
    rans        the entropy coder
    model       classes, hazards and levels
    words       the pass over a block
    gaps        which words changed
    steps       how far they moved
    hunks       the whole of a block
    lanes       the vector instructions that the others use
    compiler    how all that becomes machine code, which `native` keeps and calls

protocols/hunks.md is the format. Numba checks no bounds, so the decoder checks each count, level
and position as it reads it, and writes only to positions that it has checked.
"""

import mmap
import struct
from collections.abc import Callable

import numpy as np

from pulse_p2p.codec.kernel.workspace import MAX_BYTES, WORKSPACE
from pulse_p2p.codec.modes import STEPPED
from pulse_p2p.codec.planes import Bytes
from pulse_p2p.errors import Damaged
from pulse_p2p.weights.dtypes import Dtype
from pulse_p2p.weights.table import Positions

_CALL = struct.Struct("8q")  # the first fields of a workspace


def encode(
    old: Bytes, new: Bytes, dtype: Dtype, on_suspect: Callable[[], None] | None = None
) -> tuple[bytes | None, float]:
    """The hunk (empty if nothing changed, None if too long) and the share of words changed.

    `on_suspect` is called unless the kernel saw that every changed word is finite.
    """
    with _borrow() as work:
        changes, words, _, _, mode, size_bytes, is_suspect, _ = work.run("encode", old, new, dtype)
        if not changes:
            return b"", 0.0
        if on_suspect and is_suspect:
            on_suspect()
        hunk = bytes([mode]) + work.stream[:size_bytes] if size_bytes <= MAX_BYTES else None
        return hunk, changes / words


def apply(old: Bytes, new: Bytes, hunk: bytes | memoryview, dtype: Dtype) -> Positions | None:
    """Write `new`, which may be `old`. Returns the elements that the hunk lists, if it does."""
    if not new.flags.writeable:
        raise ValueError("the new block is read-only")
    if (size_bytes := len(hunk) - 1) <= MAX_BYTES:
        with _borrow() as work:
            work.stream[:size_bytes] = hunk[1:]
            fits, _, word_bytes, *_, count = work.run("apply", old, new, dtype, hunk[0], size_bytes)
            if fits:
                has_list = hunk[0] != STEPPED and dtype.element_bits <= 8 * word_bytes
                return work.positions[:count].astype(np.int64) if has_list else None
    raise Damaged("a hunk does not fit its block: the patch is damaged, or for other weights")


class _Workspace:
    """It is mapped, not allocated, so that only the pages that the kernel touches take memory."""

    def __init__(self) -> None:
        from pulse_p2p.codec.kernel import native  # a node that only seeds never loads LLVM

        self._load, self._memory = native.load, mmap.mmap(-1, WORKSPACE.itemsize, mmap.MAP_PRIVATE)
        array = np.frombuffer(self._memory, WORKSPACE)
        self._address, self._exception = array.ctypes.data, array["exception"].ctypes.data
        self.stream = array["stream"][0].data
        self.positions: np.typing.NDArray[np.int32] = array["positions"][0]

    def __enter__(self) -> "_Workspace":
        return self

    def __exit__(self, *_: object) -> None:
        _spare.append(self)

    def run(
        self, name: str, old: Bytes, new: Bytes, dtype: Dtype, mode: int = 0, stream_bytes: int = 0
    ) -> tuple[int, ...]:
        """Call a function of `hunks`, without the GIL, and return the first fields."""
        if old.nbytes != new.nbytes or new.nbytes > MAX_BYTES:
            raise ValueError(f"cannot code a block of {new.nbytes} bytes from one of {old.nbytes}")
        _, _, size, exponent_bits = dtype
        if not exponent_bits or size > 4:  # wide integers pack narrow ones, so they go as bytes
            size, exponent_bits = 1, 0
        words, source = new.nbytes // size, _address_of(old)
        _CALL.pack_into(self._memory, 0, 0, words, size, exponent_bits, mode, stream_bytes, 0, 0)
        target = source if new is old else _address_of(new)
        if self._load(name)(self._address, self._exception, self._address, source, target):
            raise IndexError("the kernel went out of bounds")  # seen only with NUMBA_BOUNDSCHECK
        return _CALL.unpack_from(self._memory)


_spare: list[_Workspace] = []  # threads come and go with each job, so workspaces outlive them


def _borrow() -> _Workspace:
    try:
        return _spare.pop()
    except IndexError:
        return _Workspace()


def _address_of(block: Bytes) -> int:
    if not block.flags.c_contiguous:
        raise ValueError("a block's bytes must be contiguous")
    return block.ctypes.data
