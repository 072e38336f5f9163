"""The served model: the HTTP app's backend, and the follow loop's target.

New values are scattered into it. New tensors or a new config need a new model, which is built on
the host while the old one serves, and then takes its place on the device.
"""

import gc
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from pulse_p2p.api.backend import Capacity, Event, Json, version_fields
from pulse_p2p.api.requests import Generation, Question
from pulse_p2p.api.tokenizer import Texts
from pulse_p2p.engines.builtin.paged import open_batch
from pulse_p2p.engines.builtin.scheduler import Loaded, Scheduler
from pulse_p2p.engines.builtin.task import Outcome, Task, check_version
from pulse_p2p.errors import Unavailable
from pulse_p2p.model.differences import changed_file
from pulse_p2p.model.live import LiveModel, Move
from pulse_p2p.model.loading import Recipe, explained, usable_device
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home


class ServedModel:
    """With `keeps_requests`, requests in flight go on across a switch of weights."""

    def __init__(
        self,
        home: Home,
        *,
        device: str | None = None,
        dtype: str = "auto",
        max_batch: int = 32,
        keeps_requests: bool = False,
        drain_s: float = 30.0,
        host_copy: Path | None = None,
    ) -> None:
        self._home, self._keeps_requests = home, keeps_requests
        self._live = LiveModel(home, Recipe(usable_device(device), dtype), host_copy=host_copy)
        self._scheduler = Scheduler(max_batch, drain_s)
        self.counts = self._scheduler.counts

    def card(self) -> Json:
        loaded = self._require()
        return version_fields(loaded.manifest) | {"max_model_len": loaded.texts.context}

    def capacity(self) -> Capacity:
        return Capacity(self.counts.max_batch if self._scheduler.loaded else 0)

    async def ask(self, question: Question) -> Json:
        loaded = self._require()
        check_version(question, loaded.manifest)
        return await trio.to_thread.run_sync(loaded.texts.answer, question)

    async def run(self, job: Generation, send: Callable[[Event], None]) -> None:
        sender, outcomes = trio.open_memory_channel[Outcome](math.inf)
        loop = trio.lowlevel.current_trio_token()

        def from_model(outcome: Outcome) -> None:
            with suppress(trio.RunFinishedError):
                loop.run_sync_soon(sender.send_nowait, outcome)

        task = await trio.to_thread.run_sync(Task, job, self._require().texts, from_model)
        self._scheduler.submit(task)
        try:
            while (outcome := await outcomes.receive()) is not None:
                if isinstance(outcome, Exception):
                    raise outcome
                send(outcome)
        finally:
            self._scheduler.cancel(task)

    def served(self) -> Manifest | None:
        return loaded.manifest if (loaded := self._scheduler.loaded) else None

    def decode_ahead(self) -> bool:
        return self._live.decode_ahead()

    def switch(self, manifest: Manifest) -> None:
        move, old = self._live.prepare(manifest), self._scheduler.loaded
        with explained():
            is_same_text = old and not changed_file(self._live.files, move.files)
            texts = old.texts if old and is_same_text else Texts(move.files)
            change = partial(self._commit, move, Loaded(manifest, texts, move.binding))
            keeps_requests = self._keeps_requests and move.is_in_place and bool(is_same_text)
            gives_up = partial(self._is_disowned, manifest, *([old.manifest] if old else []))
            self._scheduler.switch(change, keeps_requests=keeps_requests, gives_up=gives_up)
        self._live.settle()

    def withdraw(self, reason: str) -> None:
        self._scheduler.unload(reason)

    def close(self) -> None:
        self.withdraw("the server is stopping")
        gc.collect()  # transformers' batch prints a traceback if it is freed as Python exits

    def _is_disowned(self, *manifests: Manifest) -> bool:
        """A drain can be long, and must not delay a withdrawal."""
        self._home.refresh()
        return any(map(self._home.ledger.disowns, manifests))

    def _require(self) -> Loaded:
        if not (loaded := self._scheduler.loaded):
            raise Unavailable(self._scheduler.absence)
        return loaded

    def _commit(self, move: Move, new: Loaded) -> None:
        scheduler, old = self._scheduler, self._scheduler.loaded
        if not move.is_in_place:
            scheduler.batch = None  # the new model may need its memory
        try:
            self._live.commit(move)
        finally:
            loaded = next((e for e in (new, old) if e and e.manifest == self._live.manifest), None)
            if not loaded:
                scheduler.batch = None
            elif not (old and move.is_in_place) and (max_batch := self.counts.max_batch) > 1:
                scheduler.batch = open_batch(self._live.model, max_batch, loaded.texts.context)
            scheduler.loaded = loaded
