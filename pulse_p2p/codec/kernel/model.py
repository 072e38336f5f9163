"""The model that gaps and steps share: trials that succeed at a rate set by the word's class.

A trial's *hazard* is -log2 of the chance that it fails, so the chance that several fail in a row
depends only on the sum of their hazards. Hazards are integers, in which HALVING stands for 1. The
header gives each class's hazard as a *level*: level 0 is 8 halvings, and four levels halve that.
"""

import math

import numpy as np

from pulse_p2p.codec.kernel.compiler import compiled, inlined
from pulse_p2p.codec.kernel.lanes import bit_length
from pulse_p2p.codec.kernel.rans import pop_number, push_number
from pulse_p2p.codec.kernel.workspace import MAX_CLASSES, OCTAVES, Work

HALVING_BITS = 20
HALVING = 1 << HALVING_BITS
CHANCE_BITS = 30
LEVELS_PER_OCTAVE = 4
MAX_LEVEL = 135  # a step of about 2**31
_FIRST_LEVEL = 8  # what class 0 is expected to have


@inlined
def listed(work: Work, i: int) -> int:
    """The i-th listed position. The mask widens it, and spares each index a test of its sign."""
    position: int = work.positions[i] & 0x7FFFFFFF
    return position


@inlined
def class_of(work: Work, position: int) -> int:
    index: int = min(max(work.exponents[position] - work.lowest, 0), work.classes - 1)
    return index


@inlined
def hazard_of(level: int) -> int:
    return (8 - (level & 3)) * HALVING >> (level >> 2)


@inlined
def survival(hazard: int) -> int:
    """The chance, out of 2**CHANCE_BITS, that trials of this total hazard all fail.

    It is 2**-x, with the parabola ((2 - f)**2 + 2) / 6 for the fraction f of x. That joins up in
    value and slope at each halving, wastes under 0.001 bit, and has an exact integer inverse.
    """
    halvings, rest = hazard >> HALVING_BITS, 2 * HALVING - (hazard & (HALVING - 1))
    return (rest * rest + 2 * HALVING * HALVING) // 6 >> (2 * HALVING_BITS - CHANCE_BITS + halvings)


@inlined
def hazard_survived(slot: int) -> int:
    """The greatest hazard whose `survival` is above `slot`."""
    halvings = CHANCE_BITS - bit_length(slot)
    square = (6 * (slot + 1) << (2 * HALVING_BITS - CHANCE_BITS + halvings)) - 2 * HALVING * HALVING
    # IEEE square roots are correctly rounded, so this ceiling is exact on every CPU.
    return (halvings + 2) * HALVING - (int(math.sqrt(square - 1)) + 1)


@inlined
def about_hazard_survived(slot: int) -> int:
    """`hazard_survived` to within 0.01 halving. It avoids the square root, so is 3 times faster."""
    halvings = CHANCE_BITS - bit_length(slot)
    lost = 2 * HALVING - (slot << halvings >> (CHANCE_BITS - HALVING_BITS - 1))
    return halvings * HALVING + (lost * (lost + 2 * HALVING) * 341 >> (HALVING_BITS + 10))


@compiled
def _expected(levels: Work, index: int, slope: int) -> int:
    """Predict a class's level: one exponent up, changes are half as common and half as long."""
    return min(max(levels[index - 1] + slope, 0), MAX_LEVEL) if index else _FIRST_LEVEL


@compiled
def _fold(surprise: int) -> int:
    """Zigzag coding: 0, 1, -1, 2, -2... become 0, 1, 2, 3, 4..."""
    return 2 * surprise - 1 if surprise > 0 else -2 * surprise


@compiled
def push_levels(work: Work, levels: Work, slope: int) -> None:
    for index in range(work.classes - 1, -1, -1):
        push_number(work, _fold(levels[index] - _expected(levels, index, slope)), 0)


@compiled
def pop_levels(work: Work, levels: Work, slope: int) -> bool:
    for index in range(work.classes):
        folded = pop_number(work, 0)
        surprise = (folded + 1) >> 1 if folded & 1 else -(folded >> 1)
        levels[index] = _expected(levels, index, slope) + surprise
        if not 0 <= levels[index] <= MAX_LEVEL:
            return False
    return True


# The rest serves only the encoder, which may choose any model that it likes.

_CLIFF_CHANGES = 4  # with this many in the top class, unchanged larger words get their own

# What a failure and a success cost at each level, in bits. Rounding hides differences in libm.
_MISS_BITS = np.array([(8 - level % 4) / 2 ** (level // 4) for level in range(MAX_LEVEL + 1)])
_HIT_BITS = np.round(-np.log2(1 - np.exp2(-_MISS_BITS)), 4)


@compiled
def fit_levels(work: Work, levels: Work, slope: int, zero_is_certain: bool) -> None:
    """Give each class the level that codes its `hits`, its `misses` and itself in fewest bits.

    With `zero_is_certain`, level 0 cannot code a miss.
    """
    for index in range(work.classes):
        hits, misses = work.hits[index], work.misses[index]
        expected, fewest = _expected(levels, index, slope), math.inf
        # The best level is within a few octaves of log2(trials / hits), or is the expected one.
        near = LEVELS_PER_OCTAVE * (bit_length(hits + misses) - bit_length(hits))
        first = min(expected, near - 4 if misses > hits else 0)
        for level in range(max(first, 0), min(max(expected, near + 16), MAX_LEVEL) + 1):
            bits = hits * _HIT_BITS[level] + misses * _MISS_BITS[level]
            bits += 2 * bit_length(_fold(level - expected) + 1)
            if bits < fewest and not (zero_is_certain and level == 0 and misses):
                fewest, levels[index] = bits, level


@compiled
def fit_classes(work: Work) -> None:
    """Choose the run of at most MAX_CLASSES exponents that holds the most changes."""
    counts = work.by_exponent
    for exponent in range(len(counts)):
        counts[exponent] = 0
    for i in range(work.count):
        counts[work.exponents[work.positions[i]]] += 1
    inside = most = highest = 0
    for exponent in range(256):
        inside += counts[exponent]
        if exponent >= MAX_CLASSES:
            inside -= counts[exponent - MAX_CLASSES]
        if inside > most:
            most, highest = inside, exponent
    # Early in a run no word above some exponent changes, and those words need a class of their own.
    if counts[highest] >= _CLIFF_CHANGES and highest + 1 < 1 << work.exponent_bits:
        highest += 1
    work.lowest = max(highest - MAX_CLASSES + 1, 0)
    while counts[work.lowest] == 0:
        work.lowest += 1
    work.classes = highest - work.lowest + 1


@compiled
def forget_values(work: Work) -> None:
    for index in range(work.classes):
        for octave in range(OCTAVES):
            work.octave_counts[index, octave] = work.octave_sums[index, octave] = 0


@inlined
def note_value(work: Work, index: int, value: int) -> None:
    work.octave_counts[index, bit_length(value)] += 1
    work.octave_sums[index, bit_length(value)] += value


@compiled
def without_outliers(work: Work, index: int) -> tuple[int, int]:
    """The count and sum of a class's noted values, less those far above the mean of the rest."""
    everything = count = total = 0
    for octave in range(OCTAVES):
        everything += work.octave_counts[index, octave]
    for octave in range(OCTAVES):
        if 4 * count > 3 * everything and 1 << octave > 32 * (total // count + 1):
            break
        count += work.octave_counts[index, octave]
        total += work.octave_sums[index, octave]
    return count, total
