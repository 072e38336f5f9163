"""Signs a patch in segments while it is being encoded, so that the node can share it at once."""

from pathlib import Path

from pulse_p2p.codec.patch import PATCH
from pulse_p2p.common.disk import Handle
from pulse_p2p.common.formats import digest_of
from pulse_p2p.node import status
from pulse_p2p.protocols.policy.segments import draft_chunk_bytes, segment_count
from pulse_p2p.protocols.records.metainfo import MAX_INLINE_CHUNKS
from pulse_p2p.protocols.records.signed import MAX_SEGMENT_BLOCKS, Manifest, Segment, sign
from pulse_p2p.store.drafts import DraftFolder
from pulse_p2p.store.home import Home, now_ms
from pulse_p2p.weights.table import BlockRef, Layout


class Announcer:
    """Signs the segments of the patch at `path` as its hunks are written, for the node to share."""

    def __init__(self, home: Home, parent: Manifest, layout: Layout, path: Path) -> None:
        self._home, self._parent, self._layout, self._path = home, parent, layout, path
        self._count = segment_count(layout.size_bytes) if status.is_running(home.path) else 0
        self._began_ms, self._chunk_bytes = now_ms(), draft_chunk_bytes(parent)
        self._weight_bytes = self._shares_done = 0
        self._first_block = self._first_chunk = 0  # of the next segment
        self._offset = len(PATCH.header)
        self._sizes: list[int] = []

    def wrote(self, block: BlockRef, hunk_bytes: int) -> None:
        if not self._count:
            return
        self._sizes.append(hunk_bytes)
        self._weight_bytes += block.size_bytes
        shares_done = self._weight_bytes * self._count // self._layout.size_bytes
        if shares_done > self._shares_done or len(self._sizes) == MAX_SEGMENT_BLOCKS:
            self._shares_done = shares_done
            try:
                self._announce()
            except OSError:  # such as a disk without links; the version does not need a draft
                self._count = 0

    def _announce(self) -> None:
        home, file, chunk_bytes = self._home, Handle(self._path), self._chunk_bytes
        epoch, key = home.ledger.epoch, home.publishing_key()
        if not epoch or not key:  # the key was rotated meanwhile, so this publish will fail
            return
        end = self._offset + sum(self._sizes)
        chunks = range(self._first_chunk, end // chunk_bytes)[:MAX_INLINE_CHUNKS]
        segment = Segment(
            run=home.run,
            epoch=epoch.epoch,
            time_ms=self._began_ms,
            previous=self._parent.digest,
            first_block=self._first_block,
            offset=self._offset,
            hunk_sizes=tuple(self._sizes),
            chunk_bytes=chunk_bytes,
            first_chunk=chunks.start,
            digests=b"".join(digest_of(file.read(n * chunk_bytes, chunk_bytes)) for n in chunks),
        )
        DraftFolder(home).add(sign(segment, key), self._path)
        self._first_block += len(self._sizes)
        self._first_chunk, self._offset, self._sizes = chunks.stop, end, []
