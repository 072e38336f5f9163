"""Read a stored base as a snapshot, or fill in its blocks from weights that we already have."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from pulse_p2p.codec.envelope import unpack
from pulse_p2p.common.disk import Handle
from pulse_p2p.common.formats import Format
from pulse_p2p.errors import Damaged, NewerFormat
from pulse_p2p.store.items import Blocks, PackFile
from pulse_p2p.weights.files import MAX_FILES, Files, check_files
from pulse_p2p.weights.parallel import map_blocks
from pulse_p2p.weights.snapshot import Snapshot
from pulse_p2p.weights.table import Block, BlockRef, Table

_Files = Annotated[dict[str, bytes], msgspec.Meta(max_length=MAX_FILES)]
_BASE_INFO = Format("base info", b"PULSEBAS", tuple[bytes, _Files], alias=2)


class BaseInfo(NamedTuple):
    """A base's block hashes and small files: like a torrent's info, all but the bulk data."""

    table: Table
    files: Files

    def encode(self) -> bytes:
        files = dict(sorted(self.files.items()))
        return _BASE_INFO.dump((self.table.encode(), files))

    @classmethod
    def decode(cls, encoded: bytes) -> "BaseInfo":
        table, files = _BASE_INFO.load(encoded)
        check_files(files)
        return cls(Table.decode(table), files)


class Base(Snapshot):
    def __init__(self, path: Path, info: BaseInfo) -> None:
        self.layout, self.files = info.table.layout, info.files
        self._file = Handle(path)
        self._pack = PackFile(path, self.layout)

    def read(self, block: BlockRef) -> Block:
        envelope = self._pack.envelope(self._file, self.layout.position(block))
        try:
            return unpack(envelope, block.size_bytes)
        except NewerFormat:  # we only store envelopes that we could open
            raise Damaged(f"{self._file.path} is damaged") from None


def adopt(blocks: Blocks, source: Snapshot, missing: Iterable[int]) -> list[int]:
    """Store each missing block whose hash matches in `source`, and return their numbers.

    `source` may be a chain, a half-fetched older base with patches on top, or a user's checkpoint.
    """
    layout = blocks.table.layout

    def take(block: BlockRef) -> bool:
        try:
            raw = source.read(block)
        except Damaged:
            return False
        if matches := blocks.matches(layout.position(block), raw):
            blocks.pack.add(block, raw)
        return matches

    wanted = [layout.blocks[i] for i in missing if layout.blocks[i].tensor in source.layout]
    taken = map_blocks(take, wanted, "making the base")
    return [layout.position(block) for block, ok in zip(wanted, taken, strict=True) if ok]
