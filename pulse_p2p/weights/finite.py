"""Refuse a version in which training has turned a finite weight into NaN or infinity.

Only that change is refused, because a model may rightly hold such values: an attention mask has
infinities, and an unused buffer may have anything. The codec's kernel looks at each
word that changes, so few blocks of a patch ever come here.
"""

import logging
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pulse_p2p.errors import NotFinite
from pulse_p2p.weights.snapshot import Snapshot
from pulse_p2p.weights.table import Block, BlockRef, blocks_of

log = logging.getLogger(__name__)

Words = NDArray[np.unsignedinteger[Any]]

# With these bits set a word is infinite, or NaN if it also has a mantissa.
_INFINITY = {"F8_E5M2": 0x7C, "F16": 0x7C00, "BF16": 0x7F80, "F64": 0x7FF << 52}
_INFINITY |= dict.fromkeys(("F32", "C64"), 0xFF << 23)
# A mask, and what it leaves of a word that is not finite. The other 8-bit types have only NaN.
_NOT_FINITE = {name: (bits, bits) for name, bits in _INFINITY.items()} | {
    "F8_E4M3": (0x7F, 0x7F),
    "F8_E8M0": (0xFF, 0xFF),
    "F8_E4M3FNUZ": (0xFF, 0x80),
    "F8_E5M2FNUZ": (0xFF, 0x80),
}


def not_finite(words: Words, dtype: str) -> NDArray[np.bool_]:
    mask, pattern = _NOT_FINITE[dtype]
    found: NDArray[np.bool_] = words & mask == pattern
    return found


class FiniteCheck:
    """Checks the blocks of one version from any thread, while they are in cache for encoding."""

    def __init__(self, old: Snapshot | None, last_version: int | None) -> None:
        """`old` has the weights of `last_version`, if they are at hand."""
        self._last_version = last_version
        self._was_finite = cache(partial(_was_finite, old))
        self._has_warned = False

    def __call__(self, block: BlockRef, new: Block, old: Block | None = None) -> None:
        if (dtype := block.tensor.dtype) not in _NOT_FINITE:
            return
        words = _words(block, new)
        if not (is_bad := not_finite(words, dtype)).any():
            return
        if old is not None:
            is_bad &= ~not_finite(_words(block, old), dtype)
        name, has_nan = block.tensor.name, _has_nan(words[is_bad], dtype)
        if old is not None:
            is_refused = bool(is_bad.any())
        elif (was_finite := self._was_finite(name)) is not None:  # its shape or type has changed
            is_refused = was_finite
        else:  # a new tensor may be a mask, so only NaN shows that it diverged
            is_refused = has_nan
        if is_refused and self._last_version is not None:
            raise NotFinite(
                f"the tensor {name!r} has become {'NaN' if has_nan else 'infinite'}, "
                f"so the run stays on version {self._last_version}"
            )
        if is_refused and not self._has_warned:  # a run's first version is what its owner says
            self._has_warned = True
            log.warning("the tensor %r holds NaN in the run's first version", name)


def _was_finite(old: Snapshot | None, name: str) -> bool | None:
    """Whether the old tensor of this name was finite throughout. None if there was none."""
    if not old or not (twin := next((t for t in old.layout.tensors if t.name == name), None)):
        return None
    blocks = blocks_of(twin) if twin.dtype in _NOT_FINITE else ()
    return not any(not_finite(_words(b, old.read(b)), twin.dtype).any() for b in blocks)


def _words(block: BlockRef, data: Block) -> Words:
    return data.view(f"<u{block.dtype.word_bytes}")


def _has_nan(not_finite_words: Words, dtype: str) -> bool:
    all_but_sign = np.iinfo(not_finite_words.dtype).max >> 1
    return bool((not_finite_words & all_but_sign != _INFINITY.get(dtype, -1)).any())
