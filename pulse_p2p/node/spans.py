"""Carries out the core's jobs for spans, in a thread and beside the node's other work on disk."""

from collections.abc import Callable
from functools import cache

from pulse_p2p.node.driver import TrioDriver
from pulse_p2p.node.threads import in_thread
from pulse_p2p.protocols.core import events
from pulse_p2p.store.home import Home
from pulse_p2p.store.spans import make_spans, remake_span


def make_spans_for(driver: TrioDriver, home: Home) -> None:
    own_home = cache(lambda: Home(home.path))  # a `Home` belongs to one thread at a time

    async def run(work: Callable[[Home], None]) -> None:
        def in_own_home() -> None:
            own_home().refresh()
            work(own_home())

        try:
            await in_thread(in_own_home)
        finally:
            home.refresh()

    driver.on_job(events.MakeSpans, lambda job: run(lambda h: make_spans(h, job.end, job.starts)))
    driver.on_job(events.RemakeSpan, lambda job: run(lambda h: remake_span(h, job.span)))
