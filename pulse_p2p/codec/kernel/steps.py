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
from pulse_p2p.codec.kernel.compiler import compiled, inlined
from pulse_p2p.codec.kernel.model import CHANCE_BITS, HALVING, LEVELS_PER_OCTAVE, class_of, listed
from pulse_p2p.codec.kernel.workspace import AHEAD, Work
from pulse_p2p.codec.planes import Bytes

_SLOPE = -LEVELS_PER_OCTAVE
_SLOT_BITS = 15
_ESCAPE = 31  # the last quotient
_ESCAPE_ORDER = 5
_TABLES = 21  # one for each level that has no raw bits
_ROW = _ESCAPE + 2  # each quotient's first slot, and the end of the last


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
def _zero_bits(work: Work, index: int) -> int:
    bits: int = work.zero_bits if index >= work.first_coarse else 0
    return bits


@inlined
def _code_for(work: Work, position: int, level: int) -> tuple[int, int]:
    """Where a word's table starts in `_SLOTS`, and its number of raw bits."""
    level += LEVELS_PER_OCTAVE * _octaves_below(work, position)
    level = min(level, 32 * work.word_bytes + 7)
    raw_bits = max(level - _TABLES + LEVELS_PER_OCTAVE, 0) // LEVELS_PER_OCTAVE
    return (level - LEVELS_PER_OCTAVE * raw_bits) * _ROW, raw_bits


@inlined
def _step_at(work: Work, old: Bytes, new: Bytes, position: int) -> int:
    size = work.word_bytes
    step = lanes.load_word(new, position, size) - lanes.load_word(old, position, size)
    signed: int = step << (64 - 8 * size) >> (64 - 8 * size)
    return signed


@inlined
def _excess(step: int, least: int) -> int:
    return -1 - step if step < 0 else step - least


@compiled
def push_steps(work: Work, old: Bytes, new: Bytes, least: int) -> None:
    _fit_zero_bits(work, old, new)
    _fit_levels(work, old, new, least)
    for i in range(work.count - 1, -1, -1):
        position = listed(work, i)
        index = class_of(work, position)
        step = _step_at(work, old, new, position) >> _zero_bits(work, index)
        excess, down = _excess(step, least), int(step < 0)
        if work.step_levels[index] == 0:
            rans.push_bits(work, down, 1)
            continue
        table, raw_bits = _code_for(work, position, work.step_levels[index])
        rans.push_bits(work, excess << 1 | down, raw_bits + 1)
        if excess >> raw_bits >= _ESCAPE:
            rans.push_number(work, (excess >> raw_bits) - _ESCAPE, _ESCAPE_ORDER)
        at = table + min(excess >> raw_bits, _ESCAPE)
        rans.push(work, _SLOTS[at], _SLOTS[at + 1], _SLOT_BITS)
    model.push_levels(work, work.step_levels, _SLOPE)
    if work.zero_bits:
        rans.push_bits(work, work.first_coarse, 4)
    rans.push_number(work, work.zero_bits, 0)


@compiled
def pop_steps(work: Work, block: Bytes, least: int) -> bool:
    """Move the listed words. Steps wrap around, so any of them is safe to take."""
    work.zero_bits = rans.pop_number(work, 0)
    work.first_coarse = rans.pop_bits(work, 4) if work.zero_bits else 0
    size = work.word_bytes
    if work.zero_bits >= 8 * size or not model.pop_levels(work, work.step_levels, _SLOPE):
        return False
    for i in range(work.count):
        lanes.prefetch(block, listed(work, i + AHEAD) * size)
        lanes.prefetch(work.exponents, listed(work, i + AHEAD))
        position = listed(work, i)
        index = class_of(work, position)
        quotient = raw_bits = 0
        if work.step_levels[index]:
            table, raw_bits = _code_for(work, position, work.step_levels[index])
            quotient = lanes.rank(_SLOTS, table + 1, rans.peek(work, _SLOT_BITS))
            rans.pop(work, _SLOTS[table + quotient], _SLOTS[table + quotient + 1], _SLOT_BITS)
            if quotient == _ESCAPE:
                quotient += rans.pop_number(work, _ESCAPE_ORDER)
        raw = rans.pop_bits(work, raw_bits + 1)
        excess = quotient << raw_bits | raw >> 1
        step = (-1 - excess if raw & 1 else excess + least) << _zero_bits(work, index)
        lanes.store_word(block, position, size, lanes.load_word(block, position, size) + step)
    return True


@compiled
def _fit_zero_bits(work: Work, old: Bytes, new: Bytes) -> None:
    """BF16 values stored as FP32 move by multiples of 2**16; as FP16, of 2**3 unless subnormal."""
    work.zero_bits = work.first_coarse = 0
    for index in range(work.classes):
        work.used_bits[index] = 0
    for i in range(work.count):
        position = listed(work, i)
        index, step = class_of(work, position), _step_at(work, old, new, position)
        if step & 1 and 3 * index >= 2 * work.classes:
            return  # the usual case: even large words change in their lowest bit
        work.used_bits[index] |= step
    used, most = 1 << (8 * work.word_bytes - 1), 0
    for index in range(work.classes - 1, -1, -1):
        used |= work.used_bits[index]
        worth = lanes.trailing_zeros(used) * (work.classes - index) ** 2  # favours many classes
        if worth > most:
            most, work.zero_bits, work.first_coarse = worth, lanes.trailing_zeros(used), index


@compiled
def _fit_levels(work: Work, old: Bytes, new: Bytes, least: int) -> None:
    """Set each class's level from its mean excess."""
    model.forget_values(work)
    inexact = 0  # a bit for each class that has any excess
    for i in range(work.count):
        for block in (old, new):
            lanes.prefetch(block, listed(work, i + AHEAD) * work.word_bytes)
        position = listed(work, i)
        index = class_of(work, position)
        excess = _excess(_step_at(work, old, new, position) >> _zero_bits(work, index), least)
        model.note_value(work, index, excess >> min(_octaves_below(work, position), 32))
        inexact |= int(excess > 0) << index
    for index in range(work.classes):
        work.hits[index], misses = model.without_outliers(work, index)
        work.misses[index] = max(misses, inexact >> index & 1)
    model.fit_levels(work, work.step_levels, _SLOPE, True)
