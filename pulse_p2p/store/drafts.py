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

from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import PulseError
from pulse_p2p.protocols.policy.segments import Draft
from pulse_p2p.protocols.records.metainfo import Metainfo
from pulse_p2p.protocols.records.signed import Segment, parse
from pulse_p2p.store.home import Home
from pulse_p2p.store.items import Blob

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


class DraftItem(Blob):
    """The start of a patch, as far as it is signed. Every chunk of it is whole."""

    def __init__(self, folder: DraftFolder, draft: Draft) -> None:
        path, size_bytes = folder.patch_path(draft.item), draft.chunk_count * draft.chunk_bytes
        super().__init__(draft.item, path, draft.digests, size_bytes, draft.chunk_bytes)
