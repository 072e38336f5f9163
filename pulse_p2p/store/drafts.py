"""Patches that are still being encoded, as the publisher, the node and a server see them.

    drafts/DRAFT/patch    what there is of the patch file
    drafts/DRAFT/HASH     each signed segment

Nothing here is synced, and all of it may be deleted at any time. On a publisher `patch` is a hard
link to the file that is being written, and on a follower the finished item is a link to it.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from pulse_p2p.codec.envelope import pack, unpack
from pulse_p2p.codec.patch import PATCH
from pulse_p2p.common.disk import Handle
from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import PulseError
from pulse_p2p.node import status
from pulse_p2p.protocols.policy.segments import Draft, draft_chunk_bytes, segment_count
from pulse_p2p.protocols.records.metainfo import MAX_INLINE_CHUNKS, Metainfo
from pulse_p2p.protocols.records.signed import MAX_SEGMENT_BLOCKS, Manifest, Segment, parse, sign
from pulse_p2p.store.home import Home, now_ms
from pulse_p2p.store.items import Item
from pulse_p2p.weights.table import BlockRef, Layout

DRAFTS = "drafts"
FOLDERS = f"{DRAFTS}/{32 * '[0-9a-f]'}"  # a pattern that spares whatever a user keeps there
_PATCH = "patch"


class DraftFolder:
    def __init__(self, home: Home) -> None:
        self._home, self._path = home, home.path / DRAFTS
        self._known: set[Path] = set()

    def patch_path(self, draft: bytes) -> Path:
        return self._path / draft.hex() / _PATCH

    def add(self, segment: Segment, patch: Path | None = None) -> None:
        """Keep a segment. A publisher also gives the file that it is writing."""
        (folder := self._path / segment.item.hex()).mkdir(parents=True, exist_ok=True)
        if patch and not (folder / _PATCH).exists():
            os.link(patch, folder / _PATCH)
        (folder / segment.digest.hex()).write_bytes(segment.raw)

    def news(self) -> list[Segment]:
        """The segments that were added since the last call, in the order of their signing."""
        found = []
        with suppress(OSError, PulseError):  # they are being deleted, or are a later release's
            paths = {path for path in self._home.path.glob(f"{FOLDERS}/*") if path.name != _PATCH}
            self._known &= paths
            for path in paths - self._known:
                if digest_of(raw := path.read_bytes()).hex() == path.name:  # or it is half written
                    self._known.add(path)
                    found.append(parse(raw))
        segments = (record for record in found if isinstance(record, Segment))
        return sorted(segments, key=lambda segment: (segment.time_ms, segment.first_block))

    def promote(self, draft: bytes, patch: Metainfo) -> None:
        """Make a draft the start of a patch's item, unless we have some of that already."""
        source, item = self.patch_path(draft), self._home.item_path(patch.item)
        if not item.exists() and source.stat().st_size <= patch.size_bytes:
            try:
                os.link(source, item)
            except OSError:  # exFAT has no links
                shutil.copyfile(source, item)

    def clear(self, but: bytes | None = None) -> None:
        for folder in self._home.path.glob(FOLDERS):
            if not but or folder.name != but.hex():
                shutil.rmtree(folder, ignore_errors=True)


class DraftItem(Item):
    """Every chunk of a draft is whole."""

    def __init__(self, folder: DraftFolder, draft: Draft) -> None:
        super().__init__(
            draft.item, folder.patch_path(draft.item), draft.digests, draft.chunk_count
        )
        self._chunk_bytes = draft.chunk_bytes

    def size_bytes(self, number: int) -> int:
        return self._chunk_bytes

    def save(self, envelopes: dict[int, bytes]) -> None:
        file = Handle(self.path, write=True)
        for number, envelope in envelopes.items():
            file.write(number * self._chunk_bytes, unpack(envelope, self._chunk_bytes).data)

    def _load(self, number: int) -> bytes:
        raw = Handle(self.path).read_array(number * self._chunk_bytes, self._chunk_bytes)
        return pack(raw, None)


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
