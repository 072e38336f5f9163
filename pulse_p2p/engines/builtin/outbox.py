"""Carries one request's outcomes from the model's thread to the event loop.

On a CPU the model keeps every core busy, and all its threads wait whenever the loop takes a core
from one of them. So the loop is woken for many tokens at once, unless a client is reading along.
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress

import trio

from pulse_p2p.api.backend import Event
from pulse_p2p.engines.builtin.task import Outcome

GATHER_S = 0.2  # as long as a volunteer gathers tokens for its gateway


class Outbox:
    """Make it on the event loop. A request's start, its first tokens and its end go at once."""

    def __init__(self, *, is_streamed: bool) -> None:
        self._sender, self._arrivals = trio.open_memory_channel[list[Outcome]](math.inf)
        self._loop = trio.lowlevel.current_trio_token()
        self._gather_s = 0.0 if is_streamed else GATHER_S
        self._gathered: list[Outcome] = []
        self._due_at = -math.inf

    def put(self, outcome: Outcome) -> None:
        """For the model's thread."""
        self._gathered.append(outcome)
        if isinstance(outcome, list):
            if (now := time.monotonic()) < self._due_at:
                return
            # All requests are due at the same moments, so that one waking serves them all.
            self._due_at = now - now % GATHER_S + self._gather_s
        with suppress(trio.RunFinishedError):
            self._loop.run_sync_soon(self._sender.send_nowait, self._gathered)
        self._gathered = []

    async def deliver(self, send: Callable[[Event], None]) -> None:
        """Returns at the request's end, or raises its error."""
        async for outcomes in self._arrivals:
            for outcome in outcomes:
                if outcome is None:
                    return
                if isinstance(outcome, Exception):
                    raise outcome
                send(outcome)
