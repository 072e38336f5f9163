"""A run's origin: a checkpoint on the Hugging Face Hub, and a patch from it to one of the bases.

The Hub has a CDN, and a swarm has only home uplinks, so a joiner that takes the origin from there
spares the swarm nearly all of the base.
"""

import re

import msgspec

from pulse_p2p.common.formats import Count, Digest
from pulse_p2p.protocols.records.metainfo import MAX_INLINE_CHUNKS, Metainfo

MAX_PATCH_SHARE = 0.9  # of the base; a patch between unrelated weights is about as large as it
MAX_SHARD_NAMES_CHARS = 8 << 10  # so that the manifest fits a record; a usual name has 32

NAME_PART = r"\w[\w.-]{0,95}"
REPOSITORY = re.compile(rf"({NAME_PART}/)?{NAME_PART}", re.ASCII)  # the oldest have no owner
_COMMIT = re.compile("[0-9a-f]{40}")
_SHARD = re.compile(rf"({NAME_PART}/){{0,3}}{NAME_PART}\.safetensors", re.ASCII)


class HubFiles(msgspec.Struct, frozen=True):
    """The safetensors files of one commit."""

    repository: str
    commit: str
    shards: tuple[str, ...]

    @property
    def is_plain(self) -> bool:
        """Whether the names are safe in a path, an address and a terminal. Check before any use."""
        return bool(
            REPOSITORY.fullmatch(self.repository)
            and _COMMIT.fullmatch(self.commit)
            and 0 < sum(map(len, self.shards)) <= MAX_SHARD_NAMES_CHARS
            and all(map(_SHARD.fullmatch, self.shards))
        )

    def __str__(self) -> str:
        return f"{self.repository}@{self.commit[:12]}"


class Origin(msgspec.Struct, frozen=True):
    files: HubFiles
    size_bytes: Count  # of those files together
    weights_id: Digest  # of those files, before any cast
    patch: Metainfo


def origin_chunk_bytes(patch_bytes: int) -> int:
    """A chunk size that keeps the patch's hashes from crowding the manifest.

    A small patch has few chunks. A larger one has so many that their hashes travel as an item.
    """
    sizes = (kib << 10 for kib in (256, 128, 64, 32, 16))
    return next((size for size in sizes if patch_bytes > MAX_INLINE_CHUNKS * size), 64 << 10)
