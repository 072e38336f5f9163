"""Reads the hunks of a draft as the node stores its chunks, which come in any order."""

from collections import defaultdict, deque
from contextlib import suppress

from pulse_p2p.codec.patch import Patch
from pulse_p2p.common.disk import Handle
from pulse_p2p.common.formats import digest_at, digest_of
from pulse_p2p.errors import Damaged
from pulse_p2p.protocols.records.signed import Segment
from pulse_p2p.store.drafts import DraftFolder
from pulse_p2p.weights.table import BlockRef, Layout

_PROBE_BYTES = 16


class ArrivingPatch(Patch):
    """A patch with no footer yet. It is taken to keep the `layout` of the version before it.

    `ready` gains each block once, when all of its hunk has arrived and matches the signed hashes.
    """

    def __init__(self, folder: DraftFolder, first: Segment, layout: Layout) -> None:
        self.layout, self.began_ms = layout, first.time_ms
        self.ready: deque[BlockRef] = deque()
        self.path, self._chunk_bytes = folder.patch_path(first.item), first.chunk_bytes
        self._handle: Handle | None = None  # which keeps the file even once the node drops it
        self._extents: dict[BlockRef, range] = {}
        self._awaited: dict[int, bytes] = {}  # the hashes of the chunks that have not arrived
        self._arrived: set[int] = set()
        self._waiting: defaultdict[int, list[BlockRef]] = defaultdict(list)  # by chunk

    def add(self, segment: Segment) -> None:
        for number, chunk in enumerate(segment.chunks):
            self._awaited[chunk] = digest_at(segment.digests, number)
        start, blocks = segment.offset, self.layout.blocks[segment.first_block :]
        for block, size_bytes in zip(blocks, segment.hunk_sizes, strict=False):
            self._extents[block] = range(start, start := start + size_bytes)
            self._queue(block)

    def look(self) -> None:
        """Find the chunks that have arrived since the last call."""
        for chunk in [chunk for chunk in self._awaited if self._has(chunk)]:
            del self._awaited[chunk]
            self._arrived.add(chunk)
            for block in self._waiting.pop(chunk, ()):
                self._queue(block)

    def hunk(self, block: BlockRef) -> bytes:
        extent = self._extents[block]
        return self._read(extent.start, len(extent)) if extent else b""

    def _queue(self, block: BlockRef) -> None:
        """Make a block wait for the first chunk that it lacks, if any."""
        extent, size_bytes = self._extents[block], self._chunk_bytes
        chunks = range(extent.start // size_bytes, -(-extent.stop // size_bytes)) if extent else ()
        lacking = next((chunk for chunk in chunks if chunk not in self._arrived), None)
        (self.ready if lacking is None else self._waiting[lacking]).append(block)

    def _has(self, chunk: int) -> bool:
        """A gap in the file reads as zeros, which saves hashing it at every look."""
        start = chunk * self._chunk_bytes
        with suppress(Damaged, FileNotFoundError):
            if any(self._read(start, _PROBE_BYTES)):
                return digest_of(self._read(start, self._chunk_bytes)) == self._awaited[chunk]
        return False

    def _read(self, offset: int, size_bytes: int) -> bytes:
        self._handle = self._handle or Handle(self.path)
        return self._handle.read(offset, size_bytes)
