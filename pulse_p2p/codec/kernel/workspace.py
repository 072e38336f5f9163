"""The kernel's only mutable state: one numpy struct for each call, which numba passes as a pointer.

With nothing to allocate, the kernel compiles without numba's reference counting. A workspace is
6.5 MB, of which a sparse BF16 block touches under 1 MB.
"""

from typing import Any

import numpy as np

MAX_BYTES = 1 << 20  # of a block, and of the stream that codes it
MAX_CLASSES = 16  # a table of 16 bytes is one shuffle instruction on x86 and on Arm
TILE = 32  # words in one vector operation; no part of the format
COLUMNS = TILE // 4  # see `lanes.running_sums`
STRIPE = 8 * TILE  # words that are read at a time: about the gap between changes in an RL update
SUMS = 4  # adding up a tile of bytes first gives this many partial sums
AHEAD = 16  # the changes by which a loop prefetches ahead of itself
OCTAVES = 33  # the bit lengths that a gap or step can have
ENDLESS = 1 << 62  # in `tile_starts`, a tile that has not been measured
MAX_TILES = MAX_BYTES // TILE

WORKSPACE = np.dtype(
    [
        # What Python sets and reads, in this order.
        ("result", "i8"),
        ("words", "i8"),
        ("word_bytes", "i8"),
        ("exponent_bits", "i8"),
        ("mode", "i8"),
        ("stream_bytes", "i8"),
        ("is_suspect", "i8"),  # whether a changed word may now be NaN or infinite
        ("count", "i8"),  # of positions
        ("exception", "i8"),  # numba's record of a failed bounds check
        # The pass over the block.
        ("is_copying", "i8"),  # whether the decoder writes the new block apart from the old
        ("scanned", "i8"),  # the words read so far, rounded up to a stripe
        # The hunk's header.
        ("lowest", "i8"),  # the exponent of class 0
        ("classes", "i8"),
        ("zero_bits", "i8"),  # low bits that are 0 in every step, from class `first_coarse` up
        ("first_coarse", "i8"),
        # The entropy coder.
        ("state", "i8"),
        ("cursor", "i8"),
        ("stream", "u1", MAX_BYTES + 64),
        # By word and by tile, padded so that a vector may start at any of them.
        ("exponents", "u1", MAX_BYTES + 4 * TILE),
        ("positions", "i4", MAX_BYTES + AHEAD),
        ("tallies", "i8", MAX_CLASSES * SUMS),  # of words, by class
        # A vector is slow to store across two cache lines. With this, each array so far starts on a
        # line, as do `tile_starts[1:]` and `running`.
        ("padding", "u1", 48),
        ("tile_starts", "i8", MAX_TILES + 1 + TILE),  # the hazard of all words before each tile
        ("running", "i4", COLUMNS + TILE),  # the same within one tile, by word
        # By class.
        ("gap_levels", "i8", MAX_CLASSES),
        ("step_levels", "i8", MAX_CLASSES),
        ("hazard_bytes", "u1", 3 * MAX_CLASSES),  # low bytes, then middle, then high
        # The encoder's statistics.
        ("hits", "i8", MAX_CLASSES),
        ("misses", "i8", MAX_CLASSES),
        ("used_bits", "i8", MAX_CLASSES),  # of steps
        ("by_exponent", "i8", 256 + MAX_CLASSES),
        ("octave_counts", "i8", (MAX_CLASSES, OCTAVES)),  # of values by class and bit length
        ("octave_sums", "i8", (MAX_CLASSES, OCTAVES)),
    ],
    align=True,
)

Work = Any  # one element of that dtype
