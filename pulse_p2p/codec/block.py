"""A hunk turns one block into its next version. protocols/hunks.md gives the format.

A hunk starts with its mode, and needs only the old block to be applied. The kernel codes nearly
every block of an RL update. Byte planes are used where a block was replaced, or changed in a
regular way.
"""

from collections.abc import Callable

import numpy as np

from pulse_p2p.codec import kernel, planes
from pulse_p2p.codec.modes import DENSE, DIFFERENCE, NAMES
from pulse_p2p.codec.planes import Bytes
from pulse_p2p.errors import Damaged
from pulse_p2p.weights.dtypes import Dtype
from pulse_p2p.weights.table import Positions

NOWHERE: Positions = np.empty(0, np.int64)

_SPARSE_SHARE = 1 / 32  # with fewer words changed than this, byte planes are not worth trying
_TINY = 16  # no zstd frame is shorter than this many bytes
_PIECES, _PIECE_BYTES = 16, 2048  # byte planes are first tried on a sample of this shape
_SAMPLE_ERROR = 1.1


def encode_block(
    old: Bytes | None, new: Bytes, dtype: Dtype, on_suspect: Callable[[], None] | None = None
) -> bytes:
    """The hunk that turns `old` into `new`: empty if they are equal, dense if `old` is None.

    `on_suspect` is called if a value may have become NaN or infinite.
    """
    if old is None:
        if on_suspect:
            on_suspect()
        return _in_planes(None, new, dtype)
    best, share_changed = kernel.encode(old, new, dtype, on_suspect)
    if best is not None and (share_changed < _SPARSE_SHARE or len(best) <= min(_TINY, new.size)):
        return best
    for base in (None, old):
        if best is None or _may_beat(len(best), base, new, dtype):
            hunk = _in_planes(base, new, dtype)
            if best is None or len(hunk) < len(best):
                best = hunk
    assert best is not None
    return best


def apply_hunk(
    block: Bytes, hunk: bytes | memoryview, dtype: Dtype, old: Bytes | None = None
) -> Positions | None:
    """Write into `block` the next version of `old` or, by default, of itself.

    If the hunk lists the elements that it changes, as sparse ones do, they are returned. After
    `Damaged`, the block's contents are undefined.
    """
    old = block if old is None else old
    if not hunk:
        block[:] = old
        return NOWHERE
    if _mode(hunk) == DENSE:
        block[:] = planes.decode(memoryview(hunk)[1:], block.size)
    elif hunk[0] == DIFFERENCE:
        np.bitwise_xor(old, planes.decode(memoryview(hunk)[1:], block.size), out=block)
    else:
        return kernel.apply(old, block, hunk, dtype)
    return None


def is_dense(hunk: bytes | memoryview) -> bool:
    """Whether the hunk ignores the old block. Its first byte is enough."""
    return len(hunk) > 0 and hunk[0] == DENSE


def mode_name(hunk: bytes | memoryview) -> str:
    """The name of the hunk's mode. Its first byte is enough."""
    return NAMES[_mode(hunk)] if hunk else "same"


def _mode(hunk: bytes | memoryview) -> int:
    if hunk[0] >= len(NAMES):
        raise Damaged(f"a hunk has the unknown mode {hunk[0]}")
    return hunk[0]


def _in_planes(base: Bytes | None, new: Bytes, dtype: Dtype) -> bytes:
    if base is None:
        return bytes([DENSE]) + planes.encode(new, dtype)
    return bytes([DIFFERENCE]) + planes.encode(base ^ new, dtype)


def _may_beat(size_bytes: int, base: Bytes | None, new: Bytes, dtype: Dtype) -> bool:
    if new.size <= 2 * _PIECES * _PIECE_BYTES:
        return True
    hunk = _in_planes(None if base is None else _sample(base), _sample(new), dtype)
    return len(hunk) * new.size / (_PIECES * _PIECE_BYTES) < size_bytes * _SAMPLE_ERROR


def _sample(block: Bytes) -> Bytes:
    stride = block.size // _PIECES & -8
    return block[: _PIECES * stride].reshape(_PIECES, stride)[:, :_PIECE_BYTES].ravel()
