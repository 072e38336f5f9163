"""Work on many blocks at once, in order, in bounded memory, and with progress."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import TypeVar

from pulse_p2p.weights.table import BlockRef

T = TypeVar("T")

# A container or `taskset` may allow fewer cores than the machine has. macOS has no such limit.
_ALLOWED = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
_CORES = min(8, _ALLOWED or 1)  # more would only queue for memory bandwidth

threads: ContextVar[int] = ContextVar("threads", default=_CORES)

progress: ContextVar[Callable[[str, int, int], None]] = ContextVar(
    "progress", default=lambda _label, _done_bytes, _total_bytes: None
)
"""Called after each batch, on the caller's thread. It may raise, which cancels the pass."""

_BATCH_BYTES = 8 << 20  # handing work to a thread takes longer than hashing one block
_BATCH_BLOCKS = 512


def map_blocks(
    work: Callable[[BlockRef], T], blocks: Sequence[BlockRef], label: str
) -> Iterator[T]:
    """Yield `work(block)` for each block, in order, with at most two batches queued per thread."""
    total_bytes, done_bytes = sum(block.size_bytes for block in blocks), 0
    report, thread_count = progress.get(), threads.get()
    batches = _batches(blocks)
    running: deque[tuple[Future[list[T]], int]] = deque()
    pool = ThreadPoolExecutor(thread_count, "blocks")
    try:
        while True:
            while len(running) < 2 * thread_count and (batch := next(batches, None)):
                running.append((pool.submit(list, map(work, batch[0])), batch[1]))
            if not running:
                return
            results, size_bytes = running.popleft()
            yield from results.result()
            done_bytes += size_bytes
            report(label, done_bytes, total_bytes)
    finally:
        pool.shutdown(cancel_futures=True)


def _batches(blocks: Sequence[BlockRef]) -> Iterator[tuple[Sequence[BlockRef], int]]:
    start = size_bytes = 0
    for end, block in enumerate(blocks, 1):
        size_bytes += block.size_bytes
        if size_bytes >= _BATCH_BYTES or end - start == _BATCH_BLOCKS or end == len(blocks):
            yield blocks[start:end], size_bytes
            start, size_bytes = end, 0
