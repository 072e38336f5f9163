"""How far each changed word moved.

A step is the new word minus the old one, as integers. Between floats of one sign that counts the
representable values crossed, so for all but the smallest weights it is 1 or -1. Its direction is a
coin toss, and its *excess* over the smallest step is close to geometric, at the class's rate.

At level 0 every excess is 0 and costs nothing. Otherwise the excess is split into a quotient, coded
by a table, and as many raw low bits as keep the quotient in the table. Outliers are escaped.

`least` is the smallest upward step: 1 if only changed words are listed, 0 if every word is.
"""

import numpy as np

from pulse_p2p.codec.kernel import lanes, model, rans
from pulse_p2p.codec.kernel.model import CHANCE_BITS, HALVING, LEVELS_PER_OCTAVE, class_of
from pulse_p2p.codec.kernel.workspace import Work, compiled, inlined
from pulse_p2p.codec.planes import Bytes

_SLOPE = -LEVELS_PER_OCTAVE
_SLOT_BITS = 15
_ESCAPE = 31  # the last quotient
_TABLES = 21  # one for each level that has no raw bits
_ROW = _ESCAPE + 2


def _first_slots(level: int) -> list[int]:
    """Each quotient's first slot. The escape has at least 66 slots, and the others at least 2."""
    hazards = (min(q * model.hazard_of(level), 30 * HALVING) for q in range(_ESCAPE + 1))
    left = (32640 * model.survival(hazard) >> CHANCE_BITS for hazard in hazards)
    return [32640 - slots + 2 * q for q, slots in enumerate(left)] + [1 << _SLOT_BITS]


_SLOTS = np.array([_first_slots(level) for level in range(_TABLES)], np.int32).ravel()


@inlined
def _octaves_below(work: Work, position: int) -> int:
    """Class 0 also takes all smaller words, whose steps double with each exponent lost."""
    octaves: int = max(work.lowest - work.exponents[position], 0)
    return octaves


@inlined
def _code_for(work: Work, position: int, level: int) -> tuple[int, int]:
    """Where a word's table starts in `_SLOTS`, and its number of raw bits."""
    level = min(
        level + LEVELS_PER_OCTAVE * _octaves_below(work, position), 32 * work.word_bytes + 7
    )
    raw_bits = max(level - _TABLES + LEVELS_PER_OCTAVE, 0) >> 2
    return (level - LEVELS_PER_OCTAVE * raw_bits) * _ROW, raw_bits


@inlined
def _step_at(work: Work, old: Bytes, new: Bytes, position: int) -> int:
    size, spare = work.word_bytes, 64 - 8 * work.word_bytes
    step: int = lanes.load_word(new, position, size) - lanes.load_word(old, position, size)
    return step << spare >> (spare + work.zero_bits)


@inlined
def _excess(step: int, least: int) -> int:
    return -1 - step if step < 0 else step - least


@compiled
def push_steps(work: Work, old: Bytes, new: Bytes, least: int) -> None:
    _fit(work, old, new, least)
    for i in range(work.count - 1, -1, -1):
        position = np.int64(work.positions[i])
        step = _step_at(work, old, new, position)
        excess, down = _excess(step, least), int(step < 0)
        level = work.step_levels[class_of(work, position)]
        if level == 0:
            rans.push_bits(work, down, 1)
            continue
        table, raw_bits = _code_for(work, position, level)
        quotient = min(excess >> raw_bits, _ESCAPE)
        rans.push_bits(work, excess << 1 | down, raw_bits + 1)
        if quotient == _ESCAPE:
            rans.push_number(work, (excess >> raw_bits) - _ESCAPE, 5)
        rans.push(work, _SLOTS[table + quotient] + 0, _SLOTS[table + quotient + 1] + 0, _SLOT_BITS)
    model.push_levels(work, work.step_levels, _SLOPE)
    rans.push_number(work, work.zero_bits, 0)


@compiled
def pop_steps(work: Work, block: Bytes, least: int) -> bool:
    """Move the words at `positions`. Steps wrap around, so any of them is safe to take."""
    work.zero_bits = rans.pop_number(work, 0)
    if work.zero_bits >= 8 * work.word_bytes:
        return False
    if not model.pop_levels(work, work.step_levels, _SLOPE):
        return False
    for i in range(work.count):
        position = np.int64(work.positions[i])
        level = work.step_levels[class_of(work, position)]
        quotient = raw_bits = 0
        if level:
            table, raw_bits = _code_for(work, position, level)
            quotient = lanes.first_above(_SLOTS, table + 1, rans.peek(work, _SLOT_BITS))
            rans.pop(
                work, _SLOTS[table + quotient] + 0, _SLOTS[table + quotient + 1] + 0, _SLOT_BITS
            )
            if quotient == _ESCAPE:
                quotient += rans.pop_number(work, 5)
        raw = rans.pop_bits(work, raw_bits + 1)
        excess = quotient << raw_bits | raw >> 1
        step = -1 - excess if raw & 1 else excess + least
        word = lanes.load_word(block, position, work.word_bytes)
        lanes.store_word(block, position, work.word_bytes, word + (step << work.zero_bits))
    return True


@compiled
def _fit(work: Work, old: Bytes, new: Bytes, least: int) -> None:
    """Set `zero_bits`, and each class's level from its mean excess."""
    work.zero_bits = used_bits = 0
    for i in range(work.count):
        used_bits |= _step_at(work, old, new, np.int64(work.positions[i]))
        if used_bits & 1:
            break
    work.zero_bits = lanes.trailing_zeros(used_bits)  # as in BF16 values that are stored as FP32

    model.forget_values(work)
    inexact = 0  # a bit for each class that has any excess
    for i in range(work.count):
        position = np.int64(work.positions[i])
        excess, index = _excess(_step_at(work, old, new, position), least), class_of(work, position)
        model.note_value(work, index, excess >> min(_octaves_below(work, position), 32))
        inexact |= int(excess > 0) << index
    for index in range(work.classes):
        work.hits[index], misses = model.without_outliers(work, index)
        work.misses[index] = max(misses, inexact >> index & 1)
    model.fit_levels(work, work.step_levels, _SLOPE, True)
