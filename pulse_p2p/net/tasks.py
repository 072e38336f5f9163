"""Small tools for trio tasks. Importing this does not import libp2p."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

T = TypeVar("T")
R = TypeVar("R")

STAGGER_S = 0.25  # RFC 8305's pause between one connection attempt and the next


class Bell:
    """Wakes one task. Rings that come while it is busy are remembered, as one."""

    def __init__(self) -> None:
        self._rung = trio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self) -> None:
        await self._rung.wait()
        self._rung = trio.Event()


@asynccontextmanager
async def background_tasks() -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks end with the body. The first error comes out bare, not in a group."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        _, errors = group.split(trio.Cancelled)  # an error outranks a cancellation
        first: BaseException = errors or group
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from first.__cause__


async def staggered(
    attempt: Callable[[T], Awaitable[R]],
    targets: Iterable[T],
    failure: type[Exception],
    discard: Callable[[R], None] = lambda _: None,
) -> R:
    """Tries each target a little after the one before, or at once if that one has failed.

    The first result wins and cancels the rest; any that come with it go to `discard`. If every
    attempt raises `failure`, so does this, with the first of those errors.
    """
    results: list[R] = []
    errors: list[Exception] = []

    async def run(target: T, failed: trio.Event) -> None:
        try:
            results.append(await attempt(target))
            race.cancel_scope.cancel()
        except failure as error:
            errors.append(error)
            failed.set()

    try:
        async with background_tasks(), trio.open_nursery() as race:
            for target in targets:
                failed = trio.Event()
                race.start_soon(run, target, failed)
                with trio.move_on_after(STAGGER_S):
                    await failed.wait()
        if not results:
            raise errors[0]
        return results.pop(0)
    finally:
        for result in results:
            discard(result)
