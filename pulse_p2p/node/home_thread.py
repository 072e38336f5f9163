"""Slow work on a home, done in a thread so that the node's links never wait for it."""

from collections.abc import Callable
from functools import cached_property

import trio

from pulse_p2p.node.threads import in_thread
from pulse_p2p.store.home import Home


class HomeThread:
    """Runs one function at a time, on a `Home` of its own, since a `Home` belongs to one thread."""

    def __init__(self, home: Home) -> None:
        self._nodes_home, self._turn = home, trio.Lock()

    async def run(self, work: Callable[[Home], object]) -> None:
        def run() -> None:
            self._home.refresh()
            work(self._home)

        async with self._turn:
            await write_to(self._nodes_home, run)

    @cached_property
    def _home(self) -> Home:
        return Home(self._nodes_home.path)


async def write_to(home: Home, write: Callable[[], object]) -> None:
    """Call `write` in a thread, and then show `home` whatever it changed."""
    try:
        await in_thread(write)
    finally:
        home.refresh()
