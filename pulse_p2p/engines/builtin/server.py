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
from pulse_p2p.model.binding import Update
from pulse_p2p.model.differences import CONFIG, changed_file
from pulse_p2p.model.host_copy import HostCopy
from pulse_p2p.model.loading import build, explained, usable_device
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.weights.files import Files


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
        self._home, self._dtype, self._device = home, dtype, usable_device(device)
        self._host, self._keeps_requests = HostCopy(host_copy), keeps_requests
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
        return self._host.decode_ahead(self._home)

    def switch(self, manifest: Manifest) -> None:
        changes, old = self._host.changes_to(self._home, manifest), self._scheduler.loaded
        files, old_files = changes.files, self._host.weights.files
        with explained():
            texts = old.texts if old and not changed_file(old_files, files) else Texts(files)
            is_same_model = not changed_file(_config_of(old_files), _config_of(files))
            if old and is_same_model and changes.keeps_tensors:
                new = Loaded(manifest, texts, old.binding)
                change = partial(self._update, new, new.binding.prepare(changes))
                keeps_requests = self._keeps_requests and texts is old.texts
            else:
                binding = build(texts.config, changes, self._dtype, self._device)
                change = partial(self._replace, Loaded(manifest, texts, binding))
                keeps_requests = False
            gives_up = partial(self._is_disowned, manifest, *([old.manifest] if old else []))
            self._scheduler.switch(change, keeps_requests=keeps_requests, gives_up=gives_up)
        self._host.apply(changes)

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

    def _update(self, new: Loaded, update: Update) -> None:
        try:
            new.binding.commit(update)
        except BaseException:
            if not new.binding.is_current:
                self._scheduler.loaded = self._scheduler.batch = None
            raise
        self._scheduler.loaded = new

    def _replace(self, new: Loaded) -> None:
        old, self._scheduler.batch = self._scheduler.loaded, None
        try:
            if old:
                old.binding.model.cpu()
            self._install(new)
        except RuntimeError:  # it does not fit
            new.binding.model.cpu()
            self._scheduler.loaded = None
            if old:
                self._install(old)
            raise

    def _install(self, loaded: Loaded) -> None:
        model, max_batch = loaded.binding.model.to(self._device), self.counts.max_batch
        if max_batch > 1:
            self._scheduler.batch = open_batch(model, max_batch, loaded.texts.context)
        self._scheduler.loaded = loaded


def _config_of(files: Files) -> Files:
    return {CONFIG: files.get(CONFIG, b"{}")}
