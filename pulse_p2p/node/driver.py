"""Gives the core trio's clock, and runs its errands as tasks."""

import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from pulse_p2p.errors import PulseError, describe
from pulse_p2p.protocols.core import Core, Driver, events

E = TypeVar("E", bound=events.Errand)
Work = Callable[[E], Awaitable[events.Event | None]]  # it may return an event in place of `Done`


class TrioDriver(Driver):
    """`tell` never awaits, so any task may call it, and the core sees one event at a time."""

    def __init__(self, core: Core, nursery: trio.Nursery) -> None:
        super().__init__(core)
        self.nursery = nursery
        self._timer = trio.CancelScope()

    def now(self) -> float:
        return trio.current_time()

    def wake_at(self, time: float) -> None:
        self._timer.deadline = time

    async def keep_time(self) -> None:
        while True:
            with self._timer:
                await trio.sleep(math.inf)
            self._timer = trio.CancelScope()
            self.tick()

    def on_errand(self, kind: type[E], work: Work[E]) -> None:
        """Run `work` in a task for each errand of this kind."""
        self.performers[kind] = lambda errand: self.start(errand, work)

    def start(self, errand: E, work: Work[E]) -> None:
        async def run() -> None:
            try:
                event = await work(errand) or events.Done(errand)
            except (PulseError, OSError) as error:
                event = events.Done(errand, describe(error))
            self.tell(event)

        self.nursery.start_soon(run)
