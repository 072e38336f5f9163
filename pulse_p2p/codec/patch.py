"""The patch file: a hunk for each block, then a footer, so that it is written in a single pass.

    header | hunks | zstd(footer) | length of that, u64 | BLAKE3 of everything before

The footer names both weights ids, the new tensors, each hunk's size, and the new files.
"""

from functools import cached_property
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import zstandard
from blake3 import blake3

from pulse_p2p.common.disk import Handle
from pulse_p2p.common.formats import DIGEST_BYTES, Digest, Format, decode, digest_of
from pulse_p2p.errors import BadInput, Damaged
from pulse_p2p.weights.files import MAX_FILES, MAX_FILES_BYTES, Files, check_files
from pulse_p2p.weights.table import BLOCK_BYTES, BlockRef, Layout

MAX_FOOTER_BYTES = MAX_FILES_BYTES + (128 << 20)
MAX_HUNK_BYTES = 2 * BLOCK_BYTES
_LENGTH_BYTES = 8
_TRAILER_BYTES = _LENGTH_BYTES + DIGEST_BYTES


class FileEntry(msgspec.Struct, frozen=True, array_like=True):
    path: str
    digest: Digest
    content: bytes | None  # None if a file of the old version has it


class Footer(msgspec.Struct, frozen=True, omit_defaults=True):
    old_id: Digest
    new_id: Digest
    tensors: bytes
    # A u32 for each block, laid out as four byte planes because they compress better.
    hunk_sizes: bytes = msgspec.field(name="record_sizes")
    files: Annotated[list[FileEntry], msgspec.Meta(max_length=MAX_FILES)]
    is_file: bool = False  # the new checkpoint is one safetensors file, not a folder


PATCH = Format("patch", b"PULSEPAT", Footer, alias=2)


class PatchWriter:
    def __init__(self, path: Path) -> None:
        self._file = Handle(path, write=True)
        self._checksum = blake3()
        self._end = 0
        self._sizes: list[int] = []
        self._append(PATCH.header)

    def add(self, hunk: bytes) -> None:
        self._sizes.append(len(hunk))
        self._append(hunk)

    def hunk_sizes(self) -> bytes:
        return np.array(self._sizes, "<u4").view(np.uint8).reshape(-1, 4).T.tobytes()

    def finish(self, footer: Footer) -> None:
        encoded = msgspec.msgpack.encode(footer)
        # The best level costs milliseconds on a usual footer, but seconds on a new tokenizer.
        packed = zstandard.compress(encoded, 15 if len(encoded) < 1 << 16 else 3)
        self._append(packed + len(packed).to_bytes(_LENGTH_BYTES, "little"))
        self._append(self._checksum.digest())

    def _append(self, data: bytes) -> None:
        self._file.write(self._end, data)
        self._checksum.update(data)
        self._end += len(data)


class Patch:
    """A patch file whose checksum and footer were checked. Hunks are read as they are needed."""

    def __init__(self, path: Path) -> None:
        self._file = Handle(path)
        self.path = path
        self.size_bytes = self._file.size_bytes
        PATCH.check(self._file.read(0, min(self.size_bytes, len(PATCH.header))), str(path))
        self._check_checksum()
        footer, hunks_end = self._read_footer()
        self.old_id, self.new_id, self.is_file = footer.old_id, footer.new_id, footer.is_file
        self.layout = Layout.decode(footer.tensors)
        self._entries = footer.files
        if len(footer.hunk_sizes) != 4 * self.layout.block_count:
            raise self._damaged("its footer does not list every block")
        planes = np.frombuffer(footer.hunk_sizes, np.uint8).reshape(4, -1)
        sizes = planes.T.copy().view("<u4").ravel()
        self._offsets = np.cumsum(np.append(len(PATCH.header), sizes), dtype=np.int64)
        if self._offsets[-1] != hunks_end or sizes.max(initial=0) > MAX_HUNK_BYTES:
            raise self._damaged("its footer does not match its hunks")

    def hunk(self, block: BlockRef) -> bytes:
        """What turns the old block into the new one; empty if they are the same."""
        position = self.layout.position(block)
        start, end = self._offsets.item(position), self._offsets.item(position + 1)
        return self._file.read(start, end - start) if end > start else b""

    @cached_property
    def contents(self) -> dict[bytes, bytes]:
        """The files that this patch brings, by hash."""
        return {digest_of(e.content): e.content for e in self._entries if e.content is not None}

    def files(self, contents: dict[bytes, bytes]) -> Files:
        """The new version's files. `contents` has, by hash, every file of the chain so far."""
        for entry in self._entries:
            if entry.digest not in contents:
                raise BadInput(
                    f"the patch reuses the old checkpoint's {entry.path[:255]!r}, which is "
                    "missing or different here; apply it to the files that it was made from"
                )
        files = {entry.path: contents[entry.digest] for entry in self._entries}
        # Many names can share one large content, so limit the total before anyone hashes it.
        check_files(files)
        return files

    def _check_checksum(self) -> None:
        end = self.size_bytes - DIGEST_BYTES
        if end < len(PATCH.header) + _LENGTH_BYTES:
            raise self._damaged("it is cut short")
        checksum = blake3()
        for offset in range(0, end, BLOCK_BYTES):
            checksum.update(self._file.read(offset, min(BLOCK_BYTES, end - offset)))
        if checksum.digest() != self._file.read(end, DIGEST_BYTES):
            raise self._damaged("its checksum does not match")

    def _read_footer(self) -> tuple[Footer, int]:
        end = self.size_bytes - _TRAILER_BYTES
        length = int.from_bytes(self._file.read(end, _LENGTH_BYTES), "little")
        if length > min(end - len(PATCH.header), MAX_FOOTER_BYTES):
            raise self._damaged("its footer has an impossible length")
        packed = self._file.read(end - length, length)
        try:
            if not 0 <= zstandard.frame_content_size(packed) <= MAX_FOOTER_BYTES:
                raise self._damaged(f"its footer is over {MAX_FOOTER_BYTES >> 20} MiB")
            encoded = zstandard.decompress(packed)
        except zstandard.ZstdError:
            raise self._damaged("its footer does not decompress") from None
        return decode(encoded, Footer, f"the footer of {self.path}"), end - length

    def _damaged(self, cause: str) -> Damaged:
        return Damaged(f"the patch {self.path} is damaged: {cause}")
