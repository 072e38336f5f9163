"""Keeps the disk off the path on which a patch's chunks are passed on.

A verified chunk is served from memory until a thread has written it. Each batch is synced as it is
written, so the sync that a version must wait for before it is held has only the last few chunks.
"""

from collections.abc import Callable, Iterable

import trio

from pulse_p2p.common.disk import sync
from pulse_p2p.store.items import Item

_BATCH_S = 0.2  # a thread and a sync for every chunk would cost more CPU than receiving it


class WriteBehind:
    """One download of one item. `on_lost` is given the chunks that could not be written."""

    def __init__(
        self, item: Item, nursery: trio.Nursery, on_lost: Callable[[Iterable[int], OSError], None]
    ) -> None:
        self._item = item
        self.unwritten: dict[int, bytes] = {}
        self.size_bytes = 0
        self._nursery, self._on_lost = nursery, on_lost
        self._writing = trio.Lock()
        self._is_due = False  # a task will write the next batch
        self._is_named = False  # the file's name is durable
        self._failure: OSError | None = None

    def add(self, index: int, envelope: bytes) -> None:
        if not self._is_due:
            self._is_due = True
            self._nursery.start_soon(self._write_soon)
        self.size_bytes += len(envelope) - len(self.unwritten.get(index, b""))
        self.unwritten[index] = envelope

    async def finish(self) -> None:
        """Return once the whole file is durable. Raises `OSError` if any chunk was lost."""
        await self._write()
        if self._failure:
            raise self._failure

    async def _write_soon(self) -> None:
        await trio.sleep(_BATCH_S)
        self._is_due = False
        if self.unwritten:
            await self._write()

    async def _write(self) -> None:
        async with self._writing:
            if self._failure:
                return
            batch = dict(self.unwritten)
            try:
                await trio.to_thread.run_sync(self._save, batch)
            except OSError as error:
                self._failure, lost = error, self.unwritten
                self.unwritten, self.size_bytes = {}, 0
                self._on_lost(lost, error)
                return
            for index in batch:
                self.size_bytes -= len(self.unwritten.pop(index))

    def _save(self, batch: dict[int, bytes]) -> None:
        self._item.save(batch)
        sync(self._item.path)
        if not self._is_named:
            sync(self._item.path.parent)
            self._is_named = True
