"""How a signed record vouches for every chunk of a blob, so that each can be verified alone.

A parcel lists its chunks' hashes. That spares the round trip that fetching the list would add at
every hop. A list too long to gossip becomes a blob itself, with a parcel of its own.
"""

from typing import Annotated

import msgspec

from pulse_p2p.formats import DIGEST_BYTES, digest_of
from pulse_p2p.protocols.transfer import ITEM_ID_BYTES

MAX_INLINE_CHUNKS = 512  # 16 KiB, so a manifest with two parcels fits one gossip message
MAX_CHUNKS = 1 << 24  # 4 TiB in the largest chunks


class Parcel(msgspec.Struct, frozen=True, array_like=True):
    size_bytes: Annotated[int, msgspec.Meta(ge=1)]
    chunk_bytes: Annotated[int, msgspec.Meta(ge=1 << 12, le=1 << 20)]
    digests: "bytes | Parcel"

    def __post_init__(self) -> None:
        inline = isinstance(self.digests, bytes)
        listed = len(self.digests) if isinstance(self.digests, bytes) else self.digests.size_bytes
        count = self.chunk_count
        if listed != count * DIGEST_BYTES or inline != (count <= MAX_INLINE_CHUNKS):
            raise ValueError("a parcel's hashes do not match its size")
        if count > MAX_CHUNKS:
            raise ValueError(f"a parcel has over {MAX_CHUNKS:,} chunks")

    @property
    def chunk_count(self) -> int:
        return -(-self.size_bytes // self.chunk_bytes)

    @property
    def item(self) -> bytes:
        return digest_of(msgspec.msgpack.encode(self))[:ITEM_ID_BYTES]

    def layers(self) -> list["Parcel"]:
        """This parcel, after those of its lists: the order in which they must be fetched."""
        return [self] if isinstance(self.digests, bytes) else [*self.digests.layers(), self]
