"""Makes, links and deletes items' files in a thread, since deleting a base can take seconds."""

from collections.abc import Callable
from contextlib import suppress

import trio


class Chores:
    """Runs chores in the order given. Whatever else touches an item's file must `wait` for them.

    A failure is ignored: pruning deletes what is left over, and a draft is only a head start.
    """

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._last: trio.Event | None = None
        self._pending: dict[bytes | None, trio.Event] = {}  # each item's last chore

    def add(self, item: bytes | None, chore: Callable[[], None]) -> None:
        before, done = self._last, trio.Event()
        self._last = self._pending[item] = done

        async def run() -> None:
            with trio.CancelScope(shield=True), suppress(OSError):  # a stopping node tidies up too
                if before is not None:
                    await before.wait()
                await trio.to_thread.run_sync(chore)
            done.set()
            if self._pending[item] is done:
                del self._pending[item]

        self._nursery.start_soon(run)

    def are_pending(self, item: bytes) -> bool:
        return item in self._pending

    async def wait(self, item: bytes) -> None:
        if item in self._pending:
            await self._pending[item].wait()
