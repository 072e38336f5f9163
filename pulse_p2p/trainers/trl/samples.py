"""The queue from TRL's rollout process, as the trainer reads it.

TRL lets only `max_staleness` steps' worth of rollouts be under way, which starves the trainer when
a rollout takes longer than that. Here `Pace` sets the amount, in tokens. Samples leave one at a
time, so that each is judged when the trainer takes it.
"""

import heapq
import itertools
import queue
import time
from contextlib import suppress
from typing import Any

from pulse_p2p.rollouts.client import Rollouts
from pulse_p2p.rollouts.client.pace import Pace
from pulse_p2p.trainers.trl.loop import OVERLONG, Sample

_POLL_S = 0.02


class Samples:
    """As in TRL's queue, a group's number stands for a group that will not be learnt from."""

    def __init__(self, worker: Any, rollouts: Rollouts, batch_tokens: int) -> None:
        self.rollouts = rollouts
        self._arriving, self._allowance = worker.rollout_buffer, worker.token_allowance
        self._pace = Pace(rollouts.max_staleness)
        self._ready: list[tuple[int, int, Sample]] = []  # a heap, with the oldest version first
        self._numbers = itertools.count()
        self._skipped: list[int] = []
        self._last_judged: object = None
        self._version: int | None = None
        # A batch is what the trainer takes between two versions. Until then, its size is a guess.
        self._batch_tokens, self._batch_groups = batch_tokens, 1
        self._earlier_tokens = 0  # in the batches before this one, or discarded
        self._tokens = self._groups = 0
        self._began_at = self._waited_s = 0.0
        self._allow()

    def get(self, timeout: float) -> Sample | int:
        self._began_at = self._began_at or time.monotonic()
        deadline = time.monotonic() + timeout
        self._receive(0)
        while not (self._skipped or self._ready):
            if (before := time.monotonic()) >= deadline:
                self.rollouts.check_publisher()
                raise queue.Empty
            self._allow(at_least=self._tokens + 1)
            self._receive(_POLL_S)
            self._note_wait(time.monotonic() - before)
        return self._skipped.pop() if self._skipped else self._judged(heapq.heappop(self._ready)[2])

    def get_nowait(self) -> Sample | int:
        """TRL calls this only to move samples into a queue of its own."""
        raise queue.Empty

    def qsize(self) -> int:
        return len(self._ready)

    def note_version(self, version: int) -> None:
        if version == self._version:
            return
        if self._tokens:
            self._pace.stepped(time.monotonic() - self._began_at - self._waited_s)
            self._batch_tokens, self._batch_groups = self._tokens, max(self._groups, 1)
        self._earlier_tokens += self._tokens
        self._version, self._tokens, self._groups = version, 0, 0
        self._began_at = self._waited_s = 0.0
        self._allow()

    def _allow(self, at_least: int = 0) -> None:
        more = max(round(self._pace.limit * self._batch_tokens), at_least)
        self._allowance.value = self._earlier_tokens + more

    def _note_wait(self, duration_s: float) -> None:
        self._waited_s += duration_s
        self.rollouts.tally.waited(duration_s)
        if self.rollouts.has_room(self._batch_groups):
            self._pace.waited(duration_s)

    def _receive(self, timeout_s: float) -> None:
        with suppress(queue.Empty):
            while True:
                item, timeout_s = self._arriving.get(timeout=timeout_s), 0
                if isinstance(item, Sample):
                    heapq.heappush(self._ready, (item.model_version, next(self._numbers), item))
                elif item == OVERLONG:
                    self.rollouts.tally.lost("overlong_prompts")
                else:
                    self._skipped.append(item)

    def _judged(self, sample: Sample) -> Sample | int:
        why, tokens = self.rollouts.why_unfit(sample.made), len(sample.input_ids)
        is_new = self._last_judged != (sample.group_id, why)  # a group's samples come together
        self._last_judged = sample.group_id, why
        if not why:
            self._tokens, self._groups = self._tokens + tokens, self._groups + is_new
            if is_new:
                self.rollouts.tally.used(sample.made, self.rollouts.version)
            return sample
        if is_new:
            self.rollouts.tally.lost(why)
        if why == "dropped_stale":
            self._pace.went_stale(tokens / self._batch_tokens)
        self._earlier_tokens += tokens
        self._allow()
        return int(sample.group_id)
