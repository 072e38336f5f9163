"""Whole hunks. Python enters the compiled code through `encode` and `apply`."""

from pulse_p2p.codec.kernel import gaps, model, rans, steps, words
from pulse_p2p.codec.kernel.compiler import bytes_at, compiled
from pulse_p2p.codec.kernel.workspace import Work
from pulse_p2p.codec.modes import EXPONENT, SPARSE, STEPPED
from pulse_p2p.codec.planes import Bytes

_FEW_CHANGES = 12  # below this, classes cost more to describe than they save


def encode(work: Work, old: int, new: int) -> int:
    """From two blocks' addresses, fill in `mode` and `stream`. Returns how many words differ."""
    size_bytes, work.is_copying = work.words * work.word_bytes, False
    return _encode(work, bytes_at(old, size_bytes), bytes_at(new, size_bytes))


def apply(work: Work, old: int, new: int) -> int:
    """Write the new block, which may be where the old one is. Returns 0 if the hunk is refused."""
    size_bytes, work.is_copying = work.words * work.word_bytes, old != new
    return _apply(work, bytes_at(old, size_bytes), bytes_at(new, size_bytes))


@compiled
def _encode(work: Work, old: Bytes, new: Bytes) -> int:
    changes = words.find_changes(work, old, new)
    if changes == 0:
        return 0
    if 8 * changes > 7 * work.words:  # nearly all, as in FP32 masters, so gaps would save nothing
        mode = STEPPED
        _list_every_word(work)
    else:
        mode = EXPONENT if work.exponent_bits and changes >= _FEW_CHANGES else SPARSE
    work.is_suspect = mode == STEPPED or not work.exponent_bits or words.has_suspect(work, new)
    work.lowest, work.classes = 0, 1
    if mode != SPARSE:
        model.fit_classes(work)

    rans.start_pushing(work)
    steps.push_steps(work, old, new, int(mode != STEPPED))
    if mode != STEPPED:
        gaps.push_gaps(work)
    if mode != SPARSE:
        rans.push_bits(work, work.lowest << 4 | work.classes - 1, work.exponent_bits + 4)
    work.mode, work.stream_bytes = mode, rans.finish_pushing(work)
    return changes


@compiled
def _apply(work: Work, old: Bytes, new: Bytes) -> bool:
    mode = work.mode
    rans.start_popping(work, work.stream_bytes)
    if work.state < 0:
        return False
    window = rans.pop_bits(work, work.exponent_bits + 4) if mode != SPARSE else 0
    work.lowest, work.classes = window >> 4, (window & 15) + 1
    work.scanned = 0
    if mode == STEPPED:
        _list_every_word(work)
    elif not gaps.pop_gaps(work, old, new):
        return False
    words.read_rest(work, old, new)
    return steps.pop_steps(work, new, int(mode != STEPPED)) and work.state == work.cursor == 0


@compiled
def _list_every_word(work: Work) -> None:
    work.count = work.words
    for position in range(work.words):
        work.positions[position] = position
