"""Crossing between trio and threads, in both directions."""

import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Protocol, TypeVar

import trio

from pulse_p2p.net.tasks import background_tasks
from pulse_p2p.weights.parallel import progress

T = TypeVar("T")


async def in_thread(work: Callable[[], T]) -> T:
    """Run `work` in a thread. If we are cancelled, it stops after its current batch of blocks."""

    def run() -> T:
        progress.set(lambda *_: trio.from_thread.check_cancelled())
        return work()

    return await trio.to_thread.run_sync(run)


class TaskStatus(Protocol):
    """trio's own type, which the stubs that libp2p installs leave out."""

    def started(self) -> None: ...


class TrioThread:
    """Runs `task(task_status)` in a trio loop on a thread of its own, until `close`.

    The constructor returns once the task calls `task_status.started()`, or raises its error.
    """

    def __init__(self, task: Callable[..., Awaitable[None]], name: str) -> None:
        self._failure: BaseException | None = None
        started: Future[Callable[[], None]] = Future()

        async def run() -> None:
            async with background_tasks() as nursery:
                await nursery.start(task)
                token = trio.lowlevel.current_trio_token()
                started.set_result(lambda: token.run_sync_soon(nursery.cancel_scope.cancel))
                await trio.sleep_forever()

        def main() -> None:
            try:
                trio.run(run)
            except BaseException as error:  # handed to the thread's owner
                self._failure = error
                if not started.done():
                    started.set_exception(error)

        self._thread = threading.Thread(target=main, name=name, daemon=True)
        self._thread.start()
        self._cancel = started.result()

    def check(self) -> None:
        """Raise whatever stopped the task, if something did."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        with suppress(trio.RunFinishedError):
            self._cancel()
        self._thread.join()
