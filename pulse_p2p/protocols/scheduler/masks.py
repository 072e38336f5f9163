"""Sets of one page's chunks, as the bits of an integer. Each costs the same for any item's size."""

import random
from collections.abc import Iterable, Iterator

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.messages.transfer import PAGE_CHUNKS


def pack(mask: int) -> bytes:
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def unpack(packed: bytes) -> int:
    if len(packed) * 8 > PAGE_CHUNKS:
        raise BadInput("sent a mask longer than a page")
    return int.from_bytes(packed, "little")


def bits(mask: int) -> Iterator[int]:
    """The positions of the set bits, lowest first."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def first(mask: int, count: int) -> int:
    """The lowest `count` set bits."""
    rest = mask
    for _ in range(min(count, mask.bit_count())):
        rest &= rest - 1
    return mask ^ rest


def rarest(candidates: int, count: int, wants: Iterable[int], rng: random.Random) -> int:
    """The `count` candidates that occur in the most `wants`, with ties broken at random."""
    if candidates.bit_count() <= count:
        return candidates
    chosen = 0
    for digit in reversed(_tally(candidates, wants)):
        chosen, candidates = _narrow(chosen, candidates, digit, count)
    while chosen.bit_count() < count:
        coins = rng.getrandbits(candidates.bit_length())
        chosen, candidates = _narrow(chosen, candidates, coins, count)
    return chosen


def _tally(candidates: int, masks: Iterable[int]) -> list[int]:
    """Count for all positions at once: bit `i` of entry `k` is digit `k` of position `i`'s sum."""
    digits: list[int] = []
    for mask in masks:
        carry = mask & candidates
        for place, digit in enumerate(digits):
            if not carry:
                break
            digits[place], carry = digit ^ carry, digit & carry
        if carry:
            digits.append(carry)
    return digits


def _narrow(chosen: int, candidates: int, preferred: int, count: int) -> tuple[int, int]:
    """Choose all the preferred candidates if they fit, or else drop the others."""
    better = candidates & preferred
    if (chosen | better).bit_count() <= count:
        return chosen | better, candidates ^ better
    return chosen, better
