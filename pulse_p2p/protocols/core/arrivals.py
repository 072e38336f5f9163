"""Puts the parts that come from one peer together into chunks.

On a link without lanes they come in order, one chunk after another. Lanes overtake each other, so
with them several chunks may be unfinished at once.
"""

from dataclasses import dataclass, field

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.messages.link import MAX_ENVELOPE_BYTES, Part

# What the link's own connection, and each lane, lets a peer leave unfinished. A lane that waits for
# a lost packet holds up the block or two that it has parts of.
ROOM_BYTES = 2 * MAX_ENVELOPE_BYTES
_PART_COST_BYTES = 128  # so that tiny parts cannot take much more room than they are counted for
_MIXED_UP = "mixed up the parts of its chunks"


@dataclass(slots=True)
class _Chunk:
    item: bytes
    index: int
    parts: dict[int, bytes] = field(default_factory=dict)  # by offset
    got_bytes: int = 0
    size_bytes: int | None = None  # known from its last part


class Arrivals:
    def __init__(self) -> None:
        self._chunks: dict[int, _Chunk] = {}  # by serial
        self._held_bytes = 0
        self._room_bytes = ROOM_BYTES

    @property
    def is_overfull(self) -> bool:
        return self._held_bytes > self._room_bytes

    def allow_for(self, lane_count: int) -> None:
        self._room_bytes = max(self._room_bytes, (1 + lane_count) * ROOM_BYTES)

    def begun(self, item: bytes) -> dict[int, int]:
        """How many bytes we have of each unfinished chunk of an item, by index."""
        return {each.index: each.got_bytes for each in self._chunks.values() if each.item == item}

    def add(self, part: Part) -> list[bytes] | None:
        """Returns the chunk's parts in order, once it is whole."""
        end = part.offset + len(part.data)
        if end > MAX_ENVELOPE_BYTES:
            raise BadInput("sent a chunk that is too long")
        if not (chunk := self._chunks.get(part.serial)):
            chunk = self._chunks[part.serial] = _Chunk(part.item, part.index)
        is_same_chunk = chunk.index == part.index and chunk.item == part.item
        if not (part.data and is_same_chunk) or part.offset in chunk.parts:
            raise BadInput(_MIXED_UP)
        chunk.parts[part.offset] = part.data
        chunk.got_bytes += len(part.data)
        self._held_bytes += len(part.data) + _PART_COST_BYTES
        if part.last:
            chunk.size_bytes = end
        if chunk.size_bytes is None or chunk.got_bytes < chunk.size_bytes:
            return None
        del self._chunks[part.serial]
        self._held_bytes -= chunk.got_bytes + len(chunk.parts) * _PART_COST_BYTES
        parts, offset = [], 0
        while data := chunk.parts.pop(offset, None):
            parts.append(data)
            offset += len(data)
        if chunk.parts or offset != chunk.size_bytes:
            raise BadInput(_MIXED_UP)
        return parts
