"""Seeded blocks and updates, from the realistic to the perverse."""

import numpy as np

from pulse_p2p.weights.dtypes import DTYPES

BF16 = DTYPES["BF16"]


def to_bf16(values):
    bits = values.astype("<f4").view("<u4")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")


def masters(rng, words, step_size=1e-6):
    """FP32 weights before and after an optimiser step whose size does not depend on theirs."""
    old = rng.normal(0, 0.05, words).astype("<f4")
    return old, old + rng.normal(0, step_size, words).astype("<f4")


def rl_update(rng, words, step_size=1e-6):
    return tuple(to_bf16(values).view(np.uint8) for values in masters(rng, words, step_size))


def special_words(dtype):
    """Both signs of zero, the smallest and largest subnormals, infinity and NaNs."""
    top = 1 << (8 * dtype.word_bytes - 1)
    unit = top >> dtype.exponent_bits
    positive = [0, 1, unit - 1, unit % top, top - unit, top - unit + 1, top - 1]
    return np.array(positive + [word | top for word in positive], f"<u{dtype.word_bytes}")


def random_update(rng, dtype, most_words=700):
    """Two blocks whose length, exponents, share of changes and steps all vary with the seed."""
    kind, bits = np.dtype(f"<u{dtype.word_bytes}"), 8 * dtype.word_bytes
    words = int(rng.choice([1, 2, 31, 32, 33, 64, 129, *rng.integers(1, most_words, 7)]))

    def noise(width):
        return rng.integers(0, 1 << min(width, bits), words, dtype=kind)

    def sometimes(share):
        return rng.random(words) < share

    spread = bits - dtype.exponent_bits + int(rng.integers(0, 6))
    old = noise(bits)[:1] + noise(spread)
    old = np.where(sometimes(rng.choice([0, 0.1])), rng.choice(special_words(dtype), words), old)
    steps = noise(int(rng.choice([0, 0, 1, 3, 6, 12, 64]))) + 1 << int(rng.choice([0, 0, 0, 3]))
    new = np.where(sometimes(0.5), old + steps, old - steps)
    new = np.where(sometimes(rng.choice([0, 0.05])), rng.choice(special_words(dtype), words), new)
    moved = sometimes(rng.choice([0.01, 0.05, 0.3, 0.8, 1]))
    if rng.random() < 0.3:
        moved[slice(*sorted(rng.integers(0, words, 2)))] = False
    return old.view(np.uint8), np.where(moved, new, old).view(np.uint8)


def unaligned(block, writable=False):
    copy = np.empty(block.size + 1, np.uint8)[1:]
    copy[:] = block
    copy.flags.writeable = writable
    return copy
