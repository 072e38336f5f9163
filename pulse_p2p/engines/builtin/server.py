"""The served model: the HTTP app's backend, and the follow loop's target.

New values are written into it between two steps, and the rows in flight keep their keys and values.
New tensors or a new config need a new model, which reads those rows again.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import trio

from pulse_p2p.api.backend import Capacity, Event, Json, version_fields
from pulse_p2p.api.requests import BadField, Generation, Question
from pulse_p2p.api.tokenizer import Texts
from pulse_p2p.engines.builtin.backends import choose
from pulse_p2p.engines.builtin.batch import Batch
from pulse_p2p.engines.builtin.scheduler import Scheduler
from pulse_p2p.engines.builtin.task import Loaded, Outcome, Task, check_version
from pulse_p2p.engines.choices import Backend
from pulse_p2p.errors import Unavailable
from pulse_p2p.model.differences import changed_file
from pulse_p2p.model.live import LiveModel, Move
from pulse_p2p.model.loading import explained
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.weights.precision import Precision


class ServedModel:
    """A gateway's requests go on across a switch of weights. With `keeps_requests`, all do.

    The exception is a request for one exact version, which the switch waits for.
    """

    def __init__(
        self,
        home: Home,
        *,
        backend: Backend = Backend.TORCH,
        precision: Precision = Precision.FULL,
        device: str | None = None,
        dtype: str = "auto",
        cache_bytes: int | None = None,
        max_batch: int = 32,
        keeps_requests: bool = False,
        drain_s: float = 30.0,
        host_copy: Path | None = None,
    ) -> None:
        self._home, self._keeps_requests = home, keeps_requests
        self._precision, self._cache_bytes = precision, cache_bytes
        recipe, self._open_runner = choose(backend, precision, device, dtype)
        self._live = LiveModel(home, recipe, host_copy=host_copy)
        self._scheduler = Scheduler(max_batch, drain_s)
        self.counts = self._scheduler.counts

    def card(self) -> Json:
        loaded = self._require()
        return version_fields(loaded.manifest) | {
            "max_model_len": loaded.context,
            "precision": loaded.precision,
        }

    def capacity(self) -> Capacity:
        if not (loaded := self._scheduler.loaded):
            return Capacity(0)
        context = loaded.context if loaded.context < loaded.texts.context else None
        return Capacity(self._scheduler.slots, context, loaded.lacks, loaded.precision)

    async def ask(self, question: Question) -> Json:
        loaded = self._require()
        check_version(question, loaded.manifest)
        answer = await trio.to_thread.run_sync(loaded.texts.answer, question)
        return answer | {"max_model_len": loaded.context} if "max_model_len" in answer else answer

    async def run(self, request: Generation, send: Callable[[Event], None]) -> None:
        if request.check:
            raise BadField("check", "only a gateway can `check` a reply")
        sender, outcomes = trio.open_memory_channel[Outcome](math.inf)
        loop = trio.lowlevel.current_trio_token()

        def from_model(outcome: Outcome) -> None:
            with suppress(trio.RunFinishedError):
                loop.run_sync_soon(sender.send_nowait, outcome)

        task = await trio.to_thread.run_sync(Task, request, self._require(), from_model)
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
            is_same_text = bool(old and not changed_file(self._live.files, move.files))
            texts = old.texts if old and is_same_text else Texts(move.files)
            has_same_tokens = bool(old and texts.has_tokens_of(old.texts))

            @cache
            def spares(task: Task) -> bool:
                if task.request.version is not None:
                    return False
                if task.request.for_gateway:
                    return has_same_tokens and task.reads_alike(texts)
                return self._keeps_requests and move.is_in_place and is_same_text

            gives_up = partial(self._is_disowned, manifest, *([old.manifest] if old else []))
            standing = {v for v in self._home.ledger.line if v <= manifest.version}
            change = partial(self._commit, move, texts, standing)
            self._scheduler.switch(change, spares=spares, gives_up=gives_up)
        self._live.settle()

    def withdraw(self, reason: str) -> None:
        self._scheduler.unload(reason)

    def close(self) -> None:
        self.withdraw("the server is stopping")

    def _is_disowned(self, *manifests: Manifest) -> bool:
        """A drain can be long, and must not delay a withdrawal."""
        self._home.refresh()
        return any(map(self._home.ledger.disowns, manifests))

    def _require(self) -> Loaded:
        if not (loaded := self._scheduler.loaded):
            raise Unavailable(self._scheduler.absence)
        return loaded

    def _commit(self, move: Move, texts: Texts, standing: set[int]) -> None:
        """This runs on the model's thread. Even if it fails, it serves what the model holds."""
        scheduler, old = self._scheduler, self._scheduler.loaded
        if scheduler.batch:
            scheduler.batch.prefixes.keep_only(standing)  # not what a revoked version read
        if scheduler.batch and not move.is_in_place:
            scheduler.batch.close()
            scheduler.batch = None  # the new model may need its memory
        try:
            self._live.commit(move)
        finally:
            if self._live.manifest == move.manifest:
                self._serve(move.manifest, texts)
            elif old and self._live.manifest == old.manifest:
                self._serve(old.manifest, old.texts)
            else:
                scheduler.loaded = scheduler.batch = None

    def _serve(self, manifest: Manifest, texts: Texts) -> None:
        scheduler, max_batch = self._scheduler, self.counts.max_batch
        if not scheduler.batch:
            runner = self._open_runner(
                self._live.model, max_batch, texts.context, self._cache_bytes
            )
            scheduler.batch = Batch(runner, max_batch)
        runner = scheduler.batch.runner
        lacks = frozenset(["routed_experts"] if texts.mixture and not runner.experts else [])
        context = min(texts.context, runner.room)
        scheduler.loaded = Loaded(manifest, texts, context, lacks, self._precision)
