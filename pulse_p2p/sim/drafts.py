"""The segments that a simulated publisher signs while it encodes. Their hashes are of nothing."""

import random
from collections.abc import Iterator

from pulse_p2p.common.formats import DIGEST_BYTES
from pulse_p2p.protocols.policy.segments import draft_chunk_bytes, segment_count
from pulse_p2p.protocols.records.metainfo import MAX_INLINE_CHUNKS
from pulse_p2p.protocols.records.signed import MAX_SEGMENT_BLOCKS, Segment, sign
from pulse_p2p.sim.run import Run
from pulse_p2p.weights.table import BLOCK_BYTES


def draft(run: Run, patch_bytes: int, time_ms: int, rng: random.Random) -> Iterator[Segment]:
    """The segments of the next version's patch, in which every block changes equally."""
    parent, epoch = run.inventory.ledger.head, run.inventory.ledger.epoch
    assert parent and epoch
    count, chunk_bytes = segment_count(parent.model_bytes), draft_chunk_bytes(parent)
    chunks = range(0)
    for number in range(count):
        block_count = min(parent.model_bytes // BLOCK_BYTES // count, MAX_SEGMENT_BLOCKS)
        start, end = (patch_bytes * n // count for n in (number, number + 1))
        chunks = range(chunks.stop, end // chunk_bytes)[:MAX_INLINE_CHUNKS]
        segment = Segment(
            run=run.id,
            epoch=epoch.epoch,
            time_ms=time_ms,
            previous=parent.digest,
            first_block=number * block_count,
            offset=start,
            hunk_sizes=(min((end - start) // max(block_count, 1), BLOCK_BYTES),) * block_count,
            chunk_bytes=chunk_bytes,
            first_chunk=chunks.start,
            digests=rng.randbytes(len(chunks) * DIGEST_BYTES),
        )
        yield sign(segment, run.key)
