"""A blob's size, chunk size and chunk hashes, as in a torrent's metainfo.

A manifest carries these, so each chunk can be verified alone, and no hop spends a round trip on
fetching the hashes. A list too long to gossip becomes a blob itself, with metainfo of its own.
"""

from typing import Annotated

import msgspec

from pulse_p2p.common.formats import DIGEST_BYTES, digest_of

ITEM_ID_BYTES = 16
MAX_INLINE_CHUNKS = 512  # 16 KiB, so a manifest with two such lists fits one gossip message
MAX_CHUNKS = 1 << 24  # 4 TiB in the largest chunks

ChunkBytes = Annotated[int, msgspec.Meta(ge=1 << 12, le=1 << 20)]


class Metainfo(msgspec.Struct, frozen=True, array_like=True):
    size_bytes: Annotated[int, msgspec.Meta(ge=1)]
    chunk_bytes: ChunkBytes
    digests: "bytes | Metainfo"

    def __post_init__(self) -> None:
        inline = isinstance(self.digests, bytes)
        listed = len(self.digests) if isinstance(self.digests, bytes) else self.digests.size_bytes
        count = self.chunk_count
        if listed != count * DIGEST_BYTES or inline != self.lists_inline(count):
            raise ValueError("a metainfo's hashes do not match its size")
        if count > MAX_CHUNKS:
            raise ValueError(f"a metainfo has over {MAX_CHUNKS:,} chunks")

    @staticmethod
    def lists_inline(chunk_count: int) -> bool:
        return chunk_count <= MAX_INLINE_CHUNKS

    @property
    def chunk_count(self) -> int:
        return -(-self.size_bytes // self.chunk_bytes)

    @property
    def item(self) -> bytes:
        return digest_of(msgspec.msgpack.encode(self))[:ITEM_ID_BYTES]

    def layers(self) -> list["Metainfo"]:
        """This metainfo, after those of its lists: the order in which they must be fetched."""
        return [self] if isinstance(self.digests, bytes) else [*self.digests.layers(), self]


class Brief(Metainfo, frozen=True, array_like=True):
    """Its list is always a blob, which costs a round trip but keeps a record small."""

    @staticmethod
    def lists_inline(chunk_count: int) -> bool:
        return False
