"""The model's thread. It decides which requests start, and when the weights may change.

Other threads only queue calls for it, so there are no locks. Choices start one by one, in order of
arrival, as the batch has room for them.

A switch of weights waits for the requests that cannot go on after it, and ends them at a deadline.
A gateway's request for the version in use has no deadline: it could be finished nowhere once that
version is gone, and the gateway can recall it. Until it ends, all requests run as if no switch
were due.
"""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass

import torch

from pulse_p2p.api.backend import NO_MODEL, Token
from pulse_p2p.api.sampling import Turn, pick
from pulse_p2p.common.units import show_duration
from pulse_p2p.engines.builtin.batch import Batch
from pulse_p2p.engines.builtin.counts import Counts
from pulse_p2p.engines.builtin.rows import Row
from pulse_p2p.engines.builtin.task import Loaded, Task
from pulse_p2p.errors import Unavailable

_RECHECK_S = 0.1
_SIZE_SAMPLES = 64  # the rows that ended last, by which we judge how many the cache can hold


@dataclass
class _Switch:
    change: Callable[[], None]
    spares: Callable[[Task], bool]
    done: Future[None]
    deadline: float | None = None  # set while requests drain


class Scheduler:
    def __init__(self, max_batch: int, drain_s: float) -> None:
        self.loaded: Loaded | None = None  # only a switch may set this and `batch`
        self.batch: Batch | None = None
        self.absence = NO_MODEL  # why nothing is loaded
        self.counts = Counts(max_batch)
        self.slots = 0  # how many choices a gateway can have generated at once
        self._drain_s = drain_s
        self._thread = ThreadPoolExecutor(1, "pulse-p2p model")
        self._tasks: list[Task] = []  # in order of arrival
        self._sizes: deque[float] = deque(maxlen=_SIZE_SAMPLES)
        self._job_choices = 1  # for each prompt of the gateway's latest job
        self._switch: _Switch | None = None
        self._is_ticking = False

    def submit(self, task: Task) -> None:
        self._soon(lambda: self._tasks.append(task))

    def cancel(self, task: Task) -> None:
        self._soon(task.end)

    def switch(
        self,
        change: Callable[[], None],
        *,
        spares: Callable[[Task], bool],
        gives_up: Callable[[], bool],
    ) -> None:
        """Call `change` between two steps, once only the requests that it `spares` are running."""
        switch = _Switch(change, spares, Future())
        self._soon(lambda: setattr(self, "_switch", switch))
        while not wait([switch.done], _RECHECK_S).done:
            if gives_up() and switch.done.cancel():
                raise Unavailable("the run changed while requests were draining")
        switch.done.result()

    def unload(self, reason: str) -> None:
        """End every request, and refuse new ones until the next switch."""

        def unload() -> None:
            self.loaded, self.batch, self.absence, self.slots = None, None, reason, 0
            _end(self._tasks, Unavailable(reason))

        self._soon(unload).result()

    def _soon(self, call: Callable[[], None]) -> Future[None]:
        def call_and_wake() -> None:
            call()
            if not self._is_ticking:
                self._is_ticking = True
                self._thread.submit(self._tick)

        return self._thread.submit(call_and_wake)

    def _tick(self) -> None:
        with _failing(self._tasks):
            self._switch_if_due()
            if self.loaded and self.batch:
                self._step(self.loaded, self.batch)
            else:
                _end(self._tasks, Unavailable(self.absence))
        self._tasks = [task for task in self._tasks if not task.is_over]
        if self.batch:
            self.batch.drop_done()
        self._count()
        self._is_ticking = bool(self._tasks or self._switch)
        if self._is_ticking:
            self._thread.submit(self._tick)  # behind any calls that came meanwhile

    @torch.inference_mode()
    def _step(self, loaded: Loaded, batch: Batch) -> None:
        batch.make_room(loaded.manifest.version)
        self._admit(loaded, batch)
        batch.drop_done()
        self._count()
        if not (reads := batch.schedule()):
            return
        readers = [task for task in self._tasks if not reads.keys().isdisjoint(task.rows)]
        with _failing(readers):
            for task in readers:
                task.announce(loaded)
            tokens = _draw(readers, batch.run(reads))
            self.counts.read_tokens += sum(len(read.tokens) for read in reads.values())
            for task in readers:
                with _failing([task]):
                    rows = list(task.rows)
                    self.counts.tokens += task.advance(tokens, batch.runner)
                    self._sizes += (_size(task, row) for row in rows if row.is_done)

    def _admit(self, loaded: Loaded, batch: Batch) -> None:
        has_scored = False
        for task in self._tasks:
            if task.is_over or self._must_wait(task):
                continue
            with _failing([task]):
                if not task.has_started:
                    task.refresh(loaded)
                for row in [row for row in task.rows if row not in batch.rows]:
                    if len(row) > (room := batch.runner.room):
                        raise Unavailable(f"this server's memory holds only {room:,} tokens")
                    # Scoring a prompt takes a step's time, so the other rows get a step in between.
                    if (has_scored and task.must_show(row.prompt)) or not batch.admit(row):
                        return
                    self.counts.reused_tokens += batch.runner.held(row)
                    has_scored |= task.must_show(row.prompt)
                    self._begin(task, row, loaded, batch)
                if not task.rows:
                    task.end()

    def _begin(self, task: Task, row: Row, loaded: Loaded, batch: Batch) -> None:
        if not task.has_started:
            self.counts.requests += 1
            self.counts.waited_s += time.monotonic() - task.queued_at
        task.announce(loaded)
        if task.must_show(row.prompt):
            with closing(batch.logits_of(row.prompt)) as logits:
                task.show(row.prompt, logits)
        if not row.limit:
            task.skip(row)

    def _count(self) -> None:
        rows = self.batch.rows if self.batch else {}
        self.counts.batch_size = len(rows)
        self.counts.waiting = sum(not task.has_started for task in self._tasks)
        sizes = [_size(task, row) for task in self._tasks for row in task.rows if row in rows]
        usual_size = max(statistics.fmean(each or [1]) for each in (sizes, self._sizes))
        batch = self.batch
        fitting = min(max(1, int(batch.runner.room / usual_size)), batch.max_rows) if batch else 0
        jobs = [task.request for task in self._tasks if task.request.for_gateway]
        self._job_choices = jobs[-1].n if jobs else self._job_choices
        if batch and not batch.runner.mixes_prompts:  # further jobs would only slow the first
            fitting = min(fitting, self._job_choices)
        taken = sum(len(task.rows) for task in self._tasks if not task.request.for_gateway)
        self.slots = max(0, fitting - taken)

    def _must_wait(self, task: Task) -> bool:
        """A request that a draining switch would have to wait for starts only after it."""
        switch = self._switch
        return bool(switch and switch.deadline and not (task.has_started or switch.spares(task)))

    def _switch_if_due(self) -> None:
        if not (switch := self._switch) or switch.done.cancelled():
            self._switch = None
            return
        live = [task for task in self._tasks if not task.is_over]
        if self.loaded and any(_pins(task, self.loaded) for task in live):
            switch.deadline = None
            return
        switch.deadline = switch.deadline or time.monotonic() + self._drain_s
        in_the_way = [task for task in live if task.has_started and not switch.spares(task)]
        if in_the_way and time.monotonic() < switch.deadline:
            return
        if not switch.done.set_running_or_notify_cancel():
            return
        late = (
            f"this request did not finish within {show_duration(self._drain_s)} "
            "of a new version's arrival; send it again"
        )
        _end(in_the_way, Unavailable(late))
        self._switch, began = None, time.monotonic()
        try:
            switch.change()
        except BaseException as error:
            switch.done.set_exception(error)
            return
        finally:
            self.counts.paused_s += time.monotonic() - began if self.counts.requests else 0
        self.absence = NO_MODEL
        self._count()
        switch.done.set_result(None)


def _draw(tasks: Iterable[Task], logits: dict[Row, torch.Tensor]) -> dict[Row, Token]:
    """Requests that sample alike draw together. If that fails, each learns its own fate alone."""
    kinds: dict[Hashable, list[tuple[Task, Turn, list[Row]]]] = defaultdict(list)
    for task in tasks:
        for turn, rows in task.turns(logits):
            kinds[turn.sampler.kind or rows[0]].append((task, turn, rows))
    tokens: dict[Row, Token] = {}
    groups = list(kinds.values())
    while groups:
        group = groups.pop()
        rows = [row for _, _, own in group for row in own]
        try:
            picked = pick(torch.stack([logits[row] for row in rows]), [each[1] for each in group])
            tokens.update(zip(rows, picked, strict=True))
        except Exception as error:
            if len(group) == 1:
                group[0][0].end(error)
            else:
                groups += ([each] for each in group)
    return tokens


def _pins(task: Task, loaded: Loaded) -> bool:
    return task.request.for_gateway and task.request.version == loaded.manifest.version


def _size(task: Task, row: Row) -> float:
    """The row's part of the cache, in which the choices share their prompt."""
    return len(row.prompt) / task.request.n + len(row.made)


@contextmanager
def _failing(tasks: Iterable[Task]) -> Iterator[None]:
    """An error, such as a lack of memory, ends these tasks. The others, and later ones, go on."""
    try:
        yield
    except Exception as error:
        _end(tasks, error)


def _end(tasks: Iterable[Task], error: Exception) -> None:
    for task in tasks:
        task.end(error)
