"""The served model: the HTTP app's backend, and the follow loop's target.

New values are written into it between two steps, and the rows in flight keep their keys and values.
New tensors or a new config need a new model, which reads those rows again.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
import trio

from pulse_p2p.api.backend import Capacity, Event, Json, version_fields
from pulse_p2p.api.requests import BadField, Generation, Question
from pulse_p2p.api.tokenizer import Texts
from pulse_p2p.common import memory
from pulse_p2p.engines.builtin.backends import choose
from pulse_p2p.engines.builtin.batch import Batch
from pulse_p2p.engines.builtin.outbox import Outbox
from pulse_p2p.engines.builtin.scheduler import Scheduler
from pulse_p2p.engines.builtin.sizing.plan import OnDisk, Plan
from pulse_p2p.engines.builtin.sizing.planner import Planner
from pulse_p2p.engines.builtin.task import Loaded, Task, check_version
from pulse_p2p.engines.choices import Backend
from pulse_p2p.errors import Unavailable
from pulse_p2p.model import openmp
from pulse_p2p.model.differences import changed_file
from pulse_p2p.model.live import LiveModel, Move
from pulse_p2p.model.loading import explained
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.store.pause import current_pause
from pulse_p2p.weights.parallel import progress
from pulse_p2p.weights.precision import Precision


class ServedModel:
    """A gateway's requests go on across a switch of weights. With `keeps_requests`, all do.

    The exception is a request for one exact version, which the switch waits for. A `planner`
    chooses the back end, precision, device, cache and host copy afresh for each load.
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
        planner: Planner | None = None,
    ) -> None:
        self._home, self._keeps_requests, self._planner = home, keeps_requests, planner
        self._dtype = dtype
        self._set_up(backend, precision, device, cache_bytes, host_copy)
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
        outbox = Outbox(is_streamed=request.stream)
        task = await trio.to_thread.run_sync(Task, request, self._require(), outbox.put)
        self._scheduler.submit(task)
        try:
            await outbox.deliver(send)
        finally:
            self._scheduler.cancel(task)

    def served(self) -> Manifest | None:
        return loaded.manifest if (loaded := self._scheduler.loaded) else None

    def decode_ahead(self) -> bool:
        return self._live.decode_ahead()

    def switch(self, manifest: Manifest) -> None:
        planner, loaded = self._planner, self._live.manifest
        if planner and loaded and planner.is_outgrown(loaded, manifest):
            self.release(f"version {manifest.version} is another model, which is being loaded")
        if planner and not self._live.manifest:
            self._follow_plan(planner.again(manifest), planner.folder)
        token = progress.set(self._stop_if_paused)
        try:
            self._move_to(manifest)
        finally:
            progress.reset(token)
            openmp.dismiss_team()
            memory.trim()

    def release(self, reason: str) -> None:
        """Withdraw, and free the model, its cache and its host copy until the next switch."""
        self.withdraw(reason)
        self._live = self._new_live()
        memory.give_back()
        if torch.accelerator.is_available():
            torch.get_device_module().empty_cache()

    def withdraw(self, reason: str) -> None:
        self._scheduler.unload(reason)

    def close(self) -> None:
        self.withdraw("the server is stopping")

    def _move_to(self, manifest: Manifest) -> None:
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

            gives_up = partial(self._must_give_up, manifest, *([old.manifest] if old else []))
            standing = {v for v in self._home.ledger.line if v <= manifest.version}
            change = partial(self._commit, move, texts, standing)
            self._scheduler.switch(change, spares=spares, gives_up=gives_up)
        self._live.settle()

    def _set_up(
        self,
        backend: Backend,
        precision: Precision,
        device: str | None,
        cache_bytes: int | None,
        host_copy: Path | None,
        overflow: Path | None = None,
    ) -> None:
        self._precision, self._cache_bytes = precision, cache_bytes
        recipe, self._open_runner = choose(backend, precision, device, self._dtype)
        self._new_live = partial(
            LiveModel, self._home, recipe, host_copy=host_copy, overflow=overflow
        )
        self._live = self._new_live()

    def _follow_plan(self, plan: Plan, folder: Path) -> None:
        host_copy = folder if plan.on_disk == OnDisk.HOST_COPY else None
        overflow = None if plan.on_disk == OnDisk.NOTHING else folder
        backend, device = plan.place.backend, plan.place.device
        self._set_up(backend, plan.precision, device, plan.cache_cap_bytes, host_copy, overflow)

    def _stop_if_paused(self, *_progress: object) -> None:
        """A first load is long, and must not delay a pause."""
        if not self._live.manifest and (pause := current_pause(self._home.index)):
            raise Unavailable(f"this server is {pause.text}")

    def _must_give_up(self, *manifests: Manifest) -> bool:
        """A drain can be long, and must not delay a withdrawal or a pause."""
        self._home.refresh()
        is_paused = current_pause(self._home.index) is not None
        return is_paused or any(map(self._home.ledger.disowns, manifests))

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
