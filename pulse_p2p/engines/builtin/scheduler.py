"""The model's thread. It decides who runs at each step, and when the weights may change.

Other threads only queue calls for it, so there are no locks. A prompt that has the model to itself
runs on the plain path, where its reply is repeatable. Once it has company, it moves into the batch.
Whatever the batch cannot take stays on the plain path, and all take a step in turn.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import NamedTuple

import torch

from pulse_p2p.api.backend import NO_MODEL
from pulse_p2p.api.tokenizer import Texts
from pulse_p2p.common.units import show_duration
from pulse_p2p.engines.builtin.counts import Counts
from pulse_p2p.engines.builtin.paged import Paged
from pulse_p2p.engines.builtin.plain import Plain, Row
from pulse_p2p.engines.builtin.task import Task
from pulse_p2p.errors import Unavailable
from pulse_p2p.model.binding import Binding
from pulse_p2p.protocols.records.signed import Manifest

_RECHECK_S = 0.1


class Loaded(NamedTuple):
    manifest: Manifest
    texts: Texts
    binding: Binding


class _Switch(NamedTuple):
    change: Callable[[], None]
    keeps_requests: bool
    deadline: float
    done: Future[None]

    def must_wait_for(self, task: Task) -> bool:
        return not self.keeps_requests or task.job.version is not None


class Scheduler:
    def __init__(self, max_batch: int, drain_s: float) -> None:
        self.loaded: Loaded | None = None  # only a switch may set this and `batch`
        self.batch: Paged | None = None
        self.absence = NO_MODEL  # why nothing is loaded
        self.counts = Counts(max_batch)
        self._max_batch, self._drain_s = max_batch, drain_s
        self._thread = ThreadPoolExecutor(1, "pulse-p2p model")
        self._tasks: list[Task] = []  # in order of arrival
        self._plains: list[Plain] = []
        self._switch: _Switch | None = None
        self._is_ticking = False

    def submit(self, task: Task) -> None:
        self._soon(lambda: self._tasks.append(task))

    def cancel(self, task: Task) -> None:
        self._soon(task.end)

    def switch(
        self, change: Callable[[], None], *, keeps_requests: bool, gives_up: Callable[[], bool]
    ) -> None:
        """Call `change` between two steps, once the requests that cannot go on after it end."""
        switch = _Switch(change, keeps_requests, time.monotonic() + self._drain_s, Future())
        self._soon(lambda: setattr(self, "_switch", switch))
        while not wait([switch.done], _RECHECK_S).done:
            if gives_up() and switch.done.cancel():
                raise Unavailable("the run changed while requests were draining")
        switch.done.result()

    def unload(self, reason: str) -> None:
        """End every request, and refuse new ones until the next switch."""

        def unload() -> None:
            self.loaded, self.batch, self.absence = None, None, reason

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
            if not self.loaded:
                _end(self._tasks, Unavailable(self.absence))
            else:
                with torch.inference_mode():
                    self._admit(self.loaded)
                    self._count()
                    self._step(self.loaded)
        self._tasks = [task for task in self._tasks if not task.is_over]
        self._plains = [plain for plain in self._plains if plain.rows]
        self._count()
        self._is_ticking = bool(self._tasks or self._switch)
        if self._is_ticking:
            self._thread.submit(self._tick)  # behind any calls that came meanwhile

    def _count(self) -> None:
        self.counts.batch_size = sum(len(task.running) for task in self._tasks)
        self.counts.waiting = sum(not task.has_started for task in self._tasks)

    def _switch_if_due(self) -> None:
        if not (switch := self._switch) or switch.done.cancelled():
            self._switch = None
            return
        started = [task for task in self._tasks if task.has_started]
        in_the_way = [task for task in started if switch.must_wait_for(task) and not task.is_over]
        if in_the_way and self.loaded and time.monotonic() < switch.deadline:
            return
        if not switch.done.set_running_or_notify_cancel():
            return
        late = (
            f"this request did not finish within {show_duration(self._drain_s)} "
            "of a new version's arrival; send it again"
        )
        _end(in_the_way, Unavailable(late if self.loaded else self.absence))
        self._switch, began = None, time.monotonic()
        try:
            switch.change()
        except BaseException as error:
            switch.done.set_exception(error)
            return
        finally:
            self.counts.paused_s += time.monotonic() - began if self.counts.requests else 0
        self.absence = NO_MODEL
        for task in started:
            if self.loaded and not task.is_over:
                task.go_on(self.loaded.manifest)
        switch.done.set_result(None)

    def _admit(self, loaded: Loaded) -> None:
        """Start prompts in order of arrival. One with more rows than a batch holds runs alone."""
        model, size = loaded.binding.model, sum(len(task.running) for task in self._tasks)
        for task in self._tasks:
            is_held = not task.has_started and self._switch and self._switch.must_wait_for(task)
            if task.is_over or is_held:
                continue
            with _failing([task]):
                while task.wants_room or not task.has_started:
                    if size and task.waiting and size + len(task.waiting[0]) > self._max_batch:
                        return
                    if not task.has_started:
                        task.start(loaded.manifest, loaded.texts)
                        self.counts.requests += 1
                        self.counts.waited_s += time.monotonic() - task.queued_at
                        continue
                    is_slow, rows = task.scores_prompts, task.next_rows(model)
                    self._plains.append(Plain(model, rows, is_repeatable=task.is_repeatable))
                    size += len(rows)
                    if is_slow:  # scoring took a step's time, so let the others have one
                        return

    def _step(self, loaded: Loaded) -> None:
        plains = [plain for plain in self._plains if plain.rows]
        if self.batch and len(plains) + bool(self.batch.rows) > 1:
            for plain in plains:
                self.batch.take(plain)
        for plain in plains:
            if rows := plain.rows:
                with _failing(self._owners(rows)):
                    plain.step(self._advance)
        if self.batch and (rows := self.batch.rows):
            with _failing(self._owners(rows), self.batch.reset):
                outgrown = self.batch.step(self._advance)
                self._plains += [Plain(loaded.binding.model, [row]) for row in outgrown]

    def _advance(self, rows: list[Row], logits: torch.Tensor) -> None:
        by_row = dict(zip(rows, logits, strict=True))
        for task in self._tasks:
            with _failing([task]):
                self.counts.tokens += task.advance(by_row)

    def _owners(self, rows: list[Row]) -> Iterator[Task]:
        return (task for task in self._tasks if not set(task.running).isdisjoint(rows))


@contextmanager
def _failing(tasks: Iterable[Task], then: Callable[[], None] = lambda: None) -> Iterator[None]:
    """An error, such as a lack of memory, ends these tasks. The others, and later ones, go on."""
    try:
        yield
    except Exception as error:
        _end(tasks, error)
        then()


def _end(tasks: Iterable[Task], error: Exception) -> None:
    for task in tasks:
        task.end(error)
