"""Many prompts at once, handed out in batches as they finish.

All of this runs in the caller's thread, and only while the caller is asking for a batch. So the
prompts may come from any iterator, and it is never read behind the caller's back.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Protocol, Self

from pulse_p2p.errors import BadInput
from pulse_p2p.rollouts.client.connection import Overlong, SaidOverlong
from pulse_p2p.rollouts.client.groups import Group
from pulse_p2p.rollouts.client.pace import Pace
from pulse_p2p.rollouts.client.tally import Loss, Provenance, Tally

log = logging.getLogger(__name__)

_POLL_S = 0.005
_MAX_OVERLONG_IN_A_ROW = 1000  # an endless supply of them would otherwise hang the trainer
_NO_ROW = object()


def are_all_overlong(in_a_row: int, running_count: int) -> bool:
    """Refusals come at once and replies take minutes, so a large batch may begin with many."""
    return in_a_row >= max(_MAX_OVERLONG_IN_A_ROW, 10 * running_count)


class Source(Protocol):
    """The part of `Rollouts` that is used here."""

    max_staleness: int
    tally: Tally

    @property
    def version(self) -> int: ...

    def start(self, row: Any) -> Future[Group]: ...

    def look(self) -> Future[None]: ...

    def has_room(self, batch_size: int) -> bool: ...

    def fields_of(self, row: Any) -> Mapping[str, Any]: ...

    def why_unfit(self, made: Provenance, *, may_be_stale: bool = False) -> Loss | None: ...


class Batches:
    """Lists of `size` groups, for `for` or `async for`. Only the last may be shorter.

    Each row gives exactly one group, unless its prompt is too long: one that has gone stale, or
    whose volunteer was dropped, is generated again.
    """

    def __init__(self, source: Source, rows: Iterable[Any], size: int) -> None:
        if size < 1:
            raise BadInput(f"a batch must have 1 or more groups, not {size}")
        self._source, self._rows, self._size = source, iter(rows), size
        self._pace = Pace(source.max_staleness)
        self._running: dict[Future[Group], Any] = {}  # with their rows
        self._finished = deque[Future[Group]]()  # the connection's thread appends to it
        self._ready: list[tuple[Group, Provenance]] = []
        self._again = deque[Any]()  # rows
        self._overlong_count = 0  # in a row
        self._look: Future[None] | None = None
        self._taken_at: float | None = None
        self._polled_at: float | None = None
        self._is_over = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Group]:
        while (batch := self.poll(time.monotonic())) is None:
            time.sleep(_POLL_S)
        if not batch:
            raise StopIteration
        return batch

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Group]:
        while (batch := self.poll(time.monotonic())) is None:
            await asyncio.sleep(_POLL_S)
        if not batch:
            raise StopAsyncIteration
        return batch

    def close(self) -> None:
        """Recalls the work that is under way. So does dropping the last reference to this."""
        self._is_over = True
        for future in self._running:
            future.cancel()

    def __del__(self) -> None:
        if hasattr(self, "_running"):
            self.close()

    def poll(self, now: float) -> list[Group] | None:
        """The next batch, None if it is not ready, or an empty list after the last."""
        if self._is_over:
            return []
        self._note_time(now)
        try:
            self._collect()
            self._start_more()
        except Exception:
            self.close()
            raise
        if not self._has_batch():
            return None
        # The batch is judged by the gateway's latest word on versions and suspects.
        self._look = self._look or self._source.look()
        if not self._look.done():
            return None
        self._look = None
        self._discard_unfit()
        if not self._has_batch():
            return None
        self._ready.sort(key=lambda each: each[0].version)  # the oldest are closest to going stale
        batch, self._ready = self._ready[: self._size], self._ready[self._size :]
        for _, made in batch:
            self._source.tally.used(made, self._source.version)
        self._taken_at, self._polled_at = now, None
        return [group for group, _ in batch]

    def _note_time(self, now: float) -> None:
        if self._polled_at is not None:
            self._source.tally.waited(now - self._polled_at)
            if not self._has_batch() and self._source.has_room(self._size):
                self._pace.waited(now - self._polled_at)
        elif self._taken_at is not None:
            self._pace.stepped(now - self._taken_at)
        self._polled_at = now

    def _has_batch(self) -> bool:
        return len(self._ready) >= self._size or not (self._running or self._again)

    def _collect(self) -> None:
        while self._finished:
            row = self._running.pop(future := self._finished.popleft())
            try:
                group = future.result()
            except Overlong as error:
                self._skip(error)
            else:
                group.row, self._overlong_count = row, 0
                self._ready.append((group, Provenance.of([group])))

    def _skip(self, error: Overlong) -> None:
        self._source.tally.lost("overlong_prompts")
        is_certain = not isinstance(error, SaidOverlong)  # a volunteer's word must not end training
        self._overlong_count += is_certain
        if self._overlong_count == 1 or not is_certain:
            log.warning("a prompt was skipped: %s", error)
        elif are_all_overlong(self._overlong_count, len(self._running)):
            raise BadInput(f"{self._overlong_count} prompts in a row were too long: {error}")

    def _start_more(self) -> None:
        limit = math.floor(self._pace.limit * self._size)
        for _ in range(limit - len(self._running) - len(self._ready)):
            row = self._again.popleft() if self._again else next(self._rows, _NO_ROW)
            if row is _NO_ROW:
                return
            future = self._source.start(row)
            self._running[future] = row
            future.add_done_callback(self._finished.append)

    def _discard_unfit(self) -> None:
        fit = []
        for group, made in self._ready:
            names_version = "version" in self._source.fields_of(group.row)
            if not (why := self._source.why_unfit(made, may_be_stale=names_version)):
                fit.append((group, made))
                continue
            self._source.tally.lost(why)
            self._again.append(group.row)
            if why == "dropped_stale":
                self._pace.went_stale(1 / self._size)
        self._ready = fit


class Groups:
    """One group at a time, for `for` or `async for`."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Group]:
        return (group for (group,) in self._batches)

    def __aiter__(self) -> AsyncIterator[Group]:
        return (group async for (group,) in self._batches)
