"""How a patch that is being written is cut into segments, and how they join into a draft."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from pulse_p2p.common.formats import DIGEST_BYTES
from pulse_p2p.protocols.policy.chunking import chunk_bytes_for
from pulse_p2p.protocols.records.signed import Manifest, Segment

MAX_SEGMENTS = 1024  # of one draft: enough for a trillion parameters
USUAL_SEGMENTS = 32  # sending starts after the first, so this many lose 3% of the overlap
MIN_WEIGHT_BYTES = 128 << 20  # about 50 ms of encoding
MIN_SEGMENTS = 4  # a smaller model is encoded in less time than gossip takes
_USUAL_RATIO = 500  # of a model's size to a patch's


class Draft(NamedTuple):
    """An item that grows: a patch's first chunks, as far as we have their hashes."""

    item: bytes
    chunk_bytes: int
    digests: bytes = b""

    @property
    def chunk_count(self) -> int:
        return len(self.digests) // DIGEST_BYTES

    def extended(self, segments: Iterable[Segment]) -> Self:
        """Segments that come after a gap are left out until it is filled."""
        draft, by_start = self, {each.first_chunk: each for each in segments if each.digests}
        while segment := by_start.get(draft.chunk_count):
            draft = draft._replace(digests=draft.digests + segment.digests)
        return draft


def segment_count(model_bytes: int) -> int:
    """How many equal shares of the weights get a segment each. 0 if a draft would not help."""
    count = min(model_bytes // MIN_WEIGHT_BYTES, USUAL_SEGMENTS)
    return count if count >= MIN_SEGMENTS else 0


def draft_chunk_bytes(parent: Manifest) -> int:
    """A guess at the finished patch's chunk size. If it is too small, a few chunks come twice."""
    guess_bytes = parent.patch.size_bytes if parent.patch else parent.model_bytes // _USUAL_RATIO
    return chunk_bytes_for(guess_bytes)
