"""The size of the chunks that a patch is cut into, and of the parts in which a chunk is sent."""

import math

from pulse_p2p.protocols.records.metainfo import MAX_INLINE_CHUNKS

KIB = 1024

FIRST_FLIGHT_BYTES = 12 * KIB  # with its headers, it fits the ten packets that TCP starts with
MAX_PATCH_CHUNK_BYTES = 256 * KIB
CHUNK_COST_BYTES = 140  # tuned: it gives 16 KiB chunks for a patch of 1.5 MB, and 32 KiB for 2 MB
AMPLE_CHUNK_BYTES = 32 * KIB  # larger ones save little CPU, and take a lossy flow over a second

MIN_PART_BYTES = 16 * KIB  # 13 ms of a 10 Mb/s uplink: the longest that a message waits
FIRST_PART_BYTES, MAX_PART_BYTES = 32 * KIB, 256 * KIB
PART_S = 0.008  # on a faster link, parts grow until one takes about this long


def chunk_bytes_for(size_bytes: int) -> int:
    """The chunk size for a patch: near the square root of a small one's size.

    A chunk is passed on only once it is whole, so each hop costs time in proportion to its size,
    while messages and hashes cost in proportion to their number. If it can be, that is few
    enough for the manifest to list the hashes.
    """
    chunk_bytes = FIRST_FLIGHT_BYTES
    best_bytes = min(math.sqrt(size_bytes * CHUNK_COST_BYTES), AMPLE_CHUNK_BYTES)
    least_bytes = max(best_bytes, size_bytes / MAX_INLINE_CHUNKS)
    while chunk_bytes < min(least_bytes, MAX_PATCH_CHUNK_BYTES):
        chunk_bytes = 1 << chunk_bytes.bit_length()  # the next power of two
    return chunk_bytes


def next_part_bytes(left_bytes: int, usual_bytes: int) -> int:
    """The size of the next part of a chunk. A small remainder goes with the last one."""
    return left_bytes if left_bytes <= usual_bytes * 5 // 4 else usual_bytes


class PartSizes:
    """Fits one link's parts to its speed, so that a message never waits long behind one."""

    def __init__(self) -> None:
        self._part_bytes = FIRST_PART_BYTES
        self._slowest_s = 0.0  # among the parts of the chunk that is being sent

    def next_bytes(self, left_bytes: int, most_bytes: int = MAX_PART_BYTES) -> int:
        return next_part_bytes(left_bytes, min(self._part_bytes, most_bytes))

    def part_sent(self, took_s: float) -> None:
        self._slowest_s = max(self._slowest_s, took_s)
        if took_s > 2 * PART_S:
            self._part_bytes = max(self._part_bytes // 2, MIN_PART_BYTES)

    def chunk_sent(self, size_bytes: int) -> None:
        """Parts grow only after a whole chunk has left quickly, as an idle socket takes any one."""
        is_worth_it = size_bytes > 2 * self._part_bytes or self._part_bytes < FIRST_PART_BYTES
        if self._slowest_s < PART_S and is_worth_it:
            self._part_bytes = min(self._part_bytes * 2, MAX_PART_BYTES)
        self._slowest_s = 0.0
