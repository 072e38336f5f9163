"""The kernel: codes which words of a block changed, and by how much, given the old block.

An optimiser moves every weight by about the same amount, far less than the spacing of BF16 values.
A weight's bits change only if that carries it over a rounding boundary. The spacing doubles with
each exponent, so the old exponent, which the receiver has, says how likely a change is and how many
values it will cross. The kernel sorts words into up to 16 *classes* by exponent, fits two rates to
each (how often words change, and how far), and entropy-codes every change with those rates.

Read in this order:

    workspace   the state, and how functions get compiled
    rans        the entropy coder
    model       classes, hazards and levels
    gaps        which words changed
    steps       how far they moved
    lanes       the vector instructions that the others use

protocols/hunks.md is the format. Numba checks no bounds, so the decoder checks each count, level
and position as it reads it, and writes only to positions that it has checked.
"""

import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from blake3 import blake3
from numba import from_dtype, njit, types
from numpy.typing import NDArray

from pulse_p2p.codec.kernel import gaps, lanes, model, rans, steps
from pulse_p2p.codec.kernel.workspace import MAX_BYTES, OPTIONS, TILE, WORKSPACE, Work, compiled
from pulse_p2p.codec.modes import EXPONENT, SPARSE, STEPPED
from pulse_p2p.codec.planes import Bytes
from pulse_p2p.errors import Damaged
from pulse_p2p.weights.dtypes import Dtype
from pulse_p2p.weights.table import Positions

_T = TypeVar("_T")
_FEW_CHANGES = 12  # below this, classes cost more to describe than they save


def encode(old: Bytes, new: Bytes, dtype: Dtype) -> tuple[bytes | None, float]:
    """The hunk (empty if nothing changed, None if too long) and the share of words changed."""
    if old.size != new.size or new.size > MAX_BYTES:
        raise ValueError(f"cannot code a block of {new.size} bytes from one of {old.size}")
    words = _words_of(dtype)
    changes, mode, size_bytes = _encoder(_SOURCES)(_thread.work, old, new, *words)
    if not changes:
        return b"", 0.0
    hunk = bytes([mode]) + _thread.stream[:size_bytes] if size_bytes <= MAX_BYTES else None
    return hunk, changes * words[0] / new.size


def apply(block: Bytes, hunk: bytes | memoryview, dtype: Dtype) -> Positions | None:
    """Apply a hunk in one of the kernel's modes. Returns the elements that it lists, if any."""
    if block.size > MAX_BYTES:
        raise ValueError(f"a block cannot have {block.size} bytes")
    size_bytes, words = len(hunk) - 1, _words_of(dtype)
    if size_bytes <= MAX_BYTES:
        _thread.stream[:size_bytes] = hunk[1:]
        if _applier(_SOURCES)(_thread.work, block, hunk[0], size_bytes, *words):
            if hunk[0] == STEPPED or dtype.element_bits > 8 * words[0]:
                return None
            return _thread.positions[: _thread.count[0]].astype(np.int64)
    raise Damaged("a hunk does not fit its block: the patch is damaged, or for other weights")


def _words_of(dtype: Dtype) -> tuple[int, int]:
    """The word size and exponent bits. Wide integers pack narrow ones, so go as bytes."""
    if dtype.exponent_bits and dtype.word_bytes <= 4:
        return dtype.word_bytes, dtype.exponent_bits
    return 1, 0


@compiled
def _encode(work: Work, old: Bytes, new: Bytes) -> tuple[int, int, int]:
    changes = _find_changes(work, old, new)
    if changes == 0:
        return 0, 0, 0
    if 8 * changes > 7 * work.words:  # nearly all, as in FP32 masters, so gaps would save nothing
        mode = STEPPED
        _list_every_word(work)
    else:
        mode = EXPONENT if work.exponent_bits and changes >= _FEW_CHANGES else SPARSE
    _read_exponents(work, old)
    work.lowest, work.classes = 0, 1
    if mode != SPARSE:
        model.fit_classes(work)

    rans.start_pushing(work)
    steps.push_steps(work, old, new, int(mode != STEPPED))
    if mode != STEPPED:
        gaps.push_gaps(work)
    if mode != SPARSE:
        rans.push_bits(work, work.lowest << 4 | work.classes - 1, work.exponent_bits + 4)
    return changes, mode, rans.finish_pushing(work)


@compiled
def _apply(work: Work, block: Bytes, mode: int, size_bytes: int) -> bool:
    rans.start_popping(work, size_bytes)
    if work.state < 0:
        return False
    window = rans.pop_bits(work, work.exponent_bits + 4) if mode != SPARSE else 0
    work.lowest, work.classes = window >> 4, (window & 15) + 1
    _read_exponents(work, block)
    if mode == STEPPED:
        _list_every_word(work)
    elif not gaps.pop_gaps(work):
        return False
    return steps.pop_steps(work, block, int(mode != STEPPED)) and work.state == work.cursor == 0


@compiled
def _find_changes(work: Work, old: Bytes, new: Bytes) -> int:
    size, count = work.word_bytes, 0
    whole = work.words & -2 * TILE
    for first in range(0, whole, 2 * TILE):
        mask = lanes.differing(old, new, first, size)
        while mask:
            work.positions[count] = first + lanes.trailing_zeros(mask)
            count += 1
            mask &= mask - 1
    for position in range(whole, work.words):
        if lanes.load_word(old, position, size) != lanes.load_word(new, position, size):
            work.positions[count] = position
            count += 1
    work.count = count
    return count


@compiled
def _list_every_word(work: Work) -> None:
    work.count = work.words
    for position in range(work.words):
        work.positions[position] = position


@compiled
def _read_exponents(work: Work, block: Bytes) -> None:
    size, whole = work.word_bytes, work.words & -TILE
    shift, mask = 8 * size - 1 - work.exponent_bits, (1 << work.exponent_bits) - 1
    for first in range(0, whole, TILE):
        lanes.prefetch(block, first * size + 8192)
        lanes.copy_field(work.exponents, block, first, size, shift, mask)
    for position in range(whole, work.words):
        work.exponents[position] = lanes.load_word(block, position, size) >> shift & mask


# Python enters through the next two functions. Each compiles on first use, once for all dtypes.
# Numba's cache watches only this file, but its key covers closures. So both close over a hash of
# all the kernel's sources, and an edit to any of them compiles afresh.


@cache
def _encoder(sources: bytes) -> Callable[..., tuple[int, int, int]]:
    def entry(works: Work, old: Bytes, new: Bytes, size: int, exponent_bits: int) -> Any:
        work, _ = works[0], sources
        work.words, work.word_bytes, work.exponent_bits = len(old) // size, size, exponent_bits
        return _encode(work, old, new)

    return _compile(entry, _READ, _READ, _INT, _INT)


@cache
def _applier(sources: bytes) -> Callable[..., bool]:
    def entry(works: Work, block: Bytes, mode: int, end: int, size: int, exponent_bits: int) -> Any:
        work, _ = works[0], sources
        work.words, work.word_bytes, work.exponent_bits = len(block) // size, size, exponent_bits
        return _apply(work, block, mode, end)

    return _compile(entry, _WRITE, _INT, _INT, _INT, _INT)


def _compile(entry: Callable[..., _T], *parameters: Any) -> Callable[..., _T]:
    signature = (from_dtype(WORKSPACE)[::1], *parameters)
    decorator = njit(signature, cache=True, nogil=True, no_cfunc_wrapper=True, **OPTIONS)
    return cast(Callable[..., _T], decorator(entry))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.work = np.zeros(1, WORKSPACE)
        self.stream = self.work["stream"][0].data
        self.count = self.work["count"]
        self.positions: NDArray[np.int32] = self.work["positions"][0]


_thread = _Thread()
_READ, _WRITE = (types.Array(types.uint8, 1, "C", readonly=flag) for flag in (True, False))
_INT = types.int64
_FILES = sorted(Path(__file__).parent.glob("*.py"))
_SOURCES = blake3(b"".join(path.read_bytes() for path in _FILES)).digest()
