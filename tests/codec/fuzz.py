"""Check the codec against the reference decoder, on sound hunks and on mutated ones.

    NUMBA_BOUNDSCHECK=1 python -m tests.codec.fuzz ROUNDS [SEED]

The variable makes the kernel check every index, in its intrinsics too. A round takes
about 5 ms.
"""

import sys
from collections import Counter
from contextlib import suppress

import numpy as np

from pulse_p2p.codec.block import apply_hunk, encode_block, mode_name
from pulse_p2p.errors import Damaged
from pulse_p2p.weights.dtypes import DTYPES
from pulse_p2p.weights.table import BLOCK_BYTES
from tests.codec import reference
from tests.codec.updates import BF16, random_update, rl_update, unaligned

GUARD = 256


def mutate(rng, hunk):
    data = bytearray(hunk or b"\x03")
    # The stream is read from its end, so that is where the header is.
    at = max(len(data) - int(rng.geometric(rng.choice([0.2, 0.01]))), 0)
    match rng.integers(6):
        case 0 | 1:
            data[at] ^= 1 << int(rng.integers(8))
        case 2:
            del data[at : at + int(rng.integers(1, 9))]
        case 3:
            data[at:at] = rng.choice([0, 255, int(rng.integers(256))], 4).astype("u1").tobytes()
        case 4:
            data[0] = rng.integers(6)
        case 5:
            data[1:] = rng.bytes(int(rng.integers(40)))
    return bytes(data)


def decode_both_ways(old, hunk, dtype):
    """The new block or None, on which both decoders agree. Ours runs between guard bytes."""
    arena = np.full(old.size + 2 * GUARD + 1, 0xA5, np.uint8)
    block = arena[GUARD + 1 : -GUARD]
    block[:] = old if (is_in_place := len(hunk) % 2) else ~old
    try:
        apply_hunk(block, hunk, dtype, None if is_in_place else unaligned(old))
        ours = block.tobytes()
    except Damaged:
        ours = None
    assert (arena[: GUARD + 1] == 0xA5).all() and (arena[-GUARD:] == 0xA5).all()
    try:
        expected = reference.apply(old.tobytes(), hunk, dtype.name)
    except reference.Refused:
        expected = None
    assert ours == expected, (dtype.name, old.tobytes().hex(), hunk.hex())
    return ours


def run(rounds, seed=0):
    """How often each mode was seen, and how mutants fared."""
    rng, seen = np.random.default_rng(seed), Counter()
    for number in range(rounds):
        dtype = DTYPES[rng.choice(["BF16", "F16", "F32", "F8_E4M3", rng.choice(list(DTYPES))])]
        old, new = random_update(rng, dtype, most_words=400)
        if number % 100 == 99:  # long and uneven, so that the searches catch up with the scan
            dtype, (old, new) = BF16, rl_update(rng, int(rng.integers(12_000, 13_000)))
            new[2000:20_000] = old[2000:20_000]
        hunk = encode_block(unaligned(old), unaligned(new), dtype)
        assert decode_both_ways(old, hunk, dtype) == new.tobytes()
        seen[mode_name(hunk)] += 1
        shorter = old[: max(old.size - dtype.word_bytes * int(rng.integers(40)), dtype.word_bytes)]
        cases = [(old, mutate(rng, hunk)) for _ in range(6)]
        for block, mutant in [*cases, (shorter, hunk), (new, hunk)]:
            seen["refused" if decode_both_ways(block, mutant, dtype) is None else "decoded"] += 1
    return seen


def run_largest_blocks():
    """Reach the end of every array in the workspace. The reference decoder is too slow for it."""
    rng, dtype = np.random.default_rng(0), DTYPES["F8_E4M3"]
    old = rng.integers(0, 256, BLOCK_BYTES, np.uint8)
    for share in (0, 0.001, 0.8, 1):
        moved = rng.random(old.size) < share
        moved[-1] = True
        new = old + moved * rng.integers(1, 256, old.size, np.uint8)
        hunk, block = encode_block(old, new, dtype), np.empty_like(old)
        apply_hunk(block, hunk, dtype, old)
        assert np.array_equal(block, new)
        for mutant in (mutate(rng, hunk), b"\x04" + rng.bytes(BLOCK_BYTES - 1) + b"\x01"):
            with suppress(Damaged):
                apply_hunk(block, mutant, dtype)


if __name__ == "__main__":
    run_largest_blocks()
    print(dict(run(*map(int, sys.argv[1:]))))
