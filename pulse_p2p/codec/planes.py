"""Byte planes in zstd: the coding of whole blocks, in envelopes and records alike.

A float's exponent is predictable and its mantissa is noise, but as stored they share bytes.
Rotating each word left by one bit moves the sign below the mantissa and leaves the exponent at
the top. The words' first bytes, second bytes and so on are then laid end to end, and zstd gives
each such plane a Huffman code of its own, or copies it if it is noise.

Nothing here imports numba, so that a node that only seeds stays small.
"""

import threading
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from pulse_p2p.errors import Damaged
from pulse_p2p.weights.dtypes import Dtype

Bytes = NDArray[np.uint8]
Words = NDArray[np.unsignedinteger[Any]]

STORED = 0x00
ROTATED = 0x10  # added to the word size in the layout byte
LAYOUTS = {flag | word_bytes for flag in (0, ROTATED) for word_bytes in (1, 2, 4, 8)}

# Weights hold few real repeats, and chance ones cost more bytes and time than the literals that
# they replace. The smallest hash table and the longest match still find runs.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, min_match=7
)


class _Contexts(threading.local):
    """zstd contexts are costly to make and not thread-safe, so each thread keeps its own."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def encode(raw: Bytes, dtype: Dtype | None) -> bytes:
    """A layout byte, then `raw` in no more than its own size. No dtype: do not try to compress."""
    if dtype is not None:
        rotated = dtype.exponent_bits == 8
        words = raw.view(f"<u{dtype.word_bytes}")
        frame = _compress(_rotate_left(words, 1) if rotated else words)
        if len(frame) < raw.size:
            return bytes([dtype.word_bytes | ROTATED * rotated]) + frame
    return bytes([STORED]) + raw.data


def decode(coded: memoryview, size_bytes: int) -> Bytes:
    """The `size_bytes` bytes that `encode` was given, in a new array."""
    if len(coded) == 1 + size_bytes and coded[0] == STORED:
        return np.frombuffer(coded[1:], np.uint8).copy()
    if not coded or coded[0] not in LAYOUTS or size_bytes % (coded[0] & ~ROTATED):
        raise Damaged(f"a compressed block does not have a layout for {size_bytes} bytes")
    word_bytes = coded[0] & ~ROTATED
    planes = _decompress(coded[1:], size_bytes).reshape(word_bytes, -1)
    words = planes[-1].astype(f"<u{word_bytes}")
    for plane in planes[-2::-1]:
        words <<= 8
        words |= plane
    if coded[0] & ROTATED:
        words = _rotate_left(words, 8 * word_bytes - 1)
    return words.view(np.uint8)


def _rotate_left(words: Words, bits: int) -> Words:
    rotated = words << bits
    rotated |= words >> (8 * words.itemsize - bits)
    return rotated


def _compress(words: Words) -> bytes:
    stream = _contexts.compressor.compressobj(size=words.nbytes)
    parts = []
    for shift in range(0, 8 * words.itemsize, 8):
        if shift:
            parts.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
        parts.append(stream.compress((words >> shift if shift else words).astype(np.uint8).data))
    return b"".join([*parts, stream.flush()])


def _decompress(frame: memoryview, size_bytes: int) -> Bytes:
    try:
        # zstandard allocates whatever size the frame claims, so the claim is checked first.
        if zstandard.frame_content_size(frame) != size_bytes:
            raise Damaged(f"a compressed block does not hold the {size_bytes} bytes expected")
        raw = _contexts.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise Damaged(f"a compressed block does not decode ({error})") from None
    return np.frombuffer(raw, np.uint8)
