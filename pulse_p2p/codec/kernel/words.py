"""The one pass over a block's words. Main memory limits it, so it does all that it can at once."""

from pulse_p2p.codec.kernel import lanes
from pulse_p2p.codec.kernel.compiler import compiled, inlined
from pulse_p2p.codec.kernel.workspace import STRIPE, TILE, Work
from pulse_p2p.codec.planes import Bytes


@inlined
def read_stripe(work: Work, old: Bytes, new: Bytes, first: int, size: int, bits: int) -> None:
    """Fill in the next stripe's `exponents`, and copy its words if that is wanted.

    Callers hold the word size and exponent bits, so that what follows from them is worked out once.
    """
    lanes.copy_exponents(work.exponents, old, first, size, bits)
    if work.is_copying:
        lanes.copy_words(new, old, first, size)
    work.scanned = first + STRIPE


@compiled
def read_rest(work: Work, old: Bytes, new: Bytes) -> None:
    """The same for every stripe that is left. The last may be short."""
    size, bits = work.word_bytes, work.exponent_bits
    while work.scanned + STRIPE <= work.words:
        read_stripe(work, old, new, work.scanned, size, bits)
    for position in range(work.scanned, work.words):
        word = lanes.load_word(old, position, size)
        work.exponents[position] = word >> 8 * size - 1 - bits & (1 << bits) - 1
        if work.is_copying:
            lanes.store_word(new, position, size, word)
    work.scanned = work.words + STRIPE - 1 & -STRIPE


@compiled
def find_changes(work: Work, old: Bytes, new: Bytes) -> int:
    """Fill in `count`, `positions` and all the `exponents`."""
    size, bits, count = work.word_bytes, work.exponent_bits, 0
    whole = work.words & -STRIPE
    for stripe in range(0, whole, STRIPE):
        lanes.copy_exponents(work.exponents, old, stripe, size, bits)
        for first in range(stripe, stripe + STRIPE, 2 * TILE):
            mask = lanes.differing(old, new, first, size)
            while True:  # most masks have no bit or one, and a branch could not predict which
                work.positions[count] = first + lanes.trailing_zeros(mask)
                count += mask != 0
                mask &= mask - 1
                if not mask:
                    break
    work.scanned = whole
    read_rest(work, old, new)
    for position in range(whole, work.words):
        if lanes.load_word(old, position, size) != lanes.load_word(new, position, size):
            work.positions[count] = position
            count += 1
    work.count = count
    return count


@compiled
def has_suspect(work: Work, new: Bytes) -> bool:
    """Whether a listed float has the top exponent, or is -0, which some 8-bit types use for NaN."""
    size, sign = work.word_bytes, 1 << 8 * work.word_bytes - 1
    top, found = sign - (sign >> work.exponent_bits), False
    for i in range(work.count):
        word = lanes.load_word(new, work.positions[i], size)
        found |= (word & top == top) | (word == sign)
    return found
