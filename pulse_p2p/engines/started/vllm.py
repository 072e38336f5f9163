"""A vLLM that the node runs itself. It is started only in `switch`, on the version that is due.

So it never serves a checkpoint of its own, and whatever stops it (a crash, a pause, a version with
another config) is mended in the same way: it serves nothing, and the follow loop switches it again.
"""

import dataclasses
import logging
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx

from pulse_p2p.common.memory import free_bytes
from pulse_p2p.common.units import show_bytes, show_duration
from pulse_p2p.engines.engine import LOAD_TIMEOUT_S, EngineSettings, NeedsRestart
from pulse_p2p.engines.external.vllm import Vllm
from pulse_p2p.engines.folders import Folders
from pulse_p2p.engines.started.launch import Launch
from pulse_p2p.engines.started.process import Process
from pulse_p2p.errors import PulseError, Unavailable, Withdrawn, describe
from pulse_p2p.model.host_copy import HostCopy
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.store.pause import current_pause

log = logging.getLogger(__name__)

FIRST_RETRY_S, MAX_RETRY_S = 1.0, 600.0  # a start costs a minute of the machine's time
STEADY_S = 600.0  # a failure after this long is retried at once again
SILENCE_S = 180.0  # it is taken to hang if it has not shown its label for this long
_POLL_S = 0.1
_ROOM_FOR_A_COPY = 1.25  # times the model's size


class StartedVllm(Vllm):
    """`check` raises if the node is stopping, and is called while vLLM starts."""

    TAKES_PATCHES_IF = "vLLM is 0.35 or later"

    def __init__(
        self,
        home: Home,
        folders: Folders,
        settings: EngineSettings,
        launch: Launch,
        emit: Callable[..., None],
        check: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        key = settings.key or secrets.token_urlsafe()
        super().__init__(home, folders, dataclasses.replace(settings, key=key))
        self._launch, self._emit, self._check, self._clock = launch, emit, check, clock
        self._key = key
        self._process: Process | None = None
        self._trouble = ""  # why it last failed
        self._give_up_at = math.inf  # set while it does not answer
        self._started_at = self._retry_at = self._retry_s = 0.0

    def served(self) -> Manifest | None:
        if self._process:
            give_up_at = min(self._give_up_at, self._clock() + SILENCE_S)
            self._give_up_at = math.inf
            try:
                return super().served()
            except Withdrawn:
                raise
            except PulseError as error:
                if not self._process.is_over and self._clock() < give_up_at:
                    self._give_up_at = give_up_at
                    raise
                self._fail("stopped", error)
        self._refuse_disowned_offers()
        if self._clock() < self._retry_at:
            raise Unavailable(self._trouble)
        return None

    def switch(self, manifest: Manifest) -> None:
        if self._process:
            try:
                self._update(manifest)
                return
            except NeedsRestart as error:
                log.info("restarting vLLM: version %d changes %s", manifest.version, error.what)
                self.stints.lose()
                with suppress(Unavailable):
                    self._drain()
                self.close()
        self._start(manifest)
        self._update(manifest)

    def withdraw(self, reason: str) -> None:
        if not self._process:
            self._folders.withdraw(reason)
            return
        try:
            super().withdraw(reason)
        except Unavailable:  # it could not be paused
            self.close()

    def release(self, _reason: str) -> None:
        """For a pause. Only stopping it gives back all its memory, on every kind of device."""
        self.close()
        self._retry_at = self._retry_s = 0.0

    def close(self) -> None:
        self.stints.lose()
        self.loaded = self._good = None
        self._is_ours, self._host = False, HostCopy(self._settings.host_copy)
        process, self._process, self._give_up_at = self._process, None, math.inf
        if process:
            process.close()

    def _update(self, manifest: Manifest) -> None:
        """An engine that a failure has left with no version is not worth keeping."""
        try:
            super().switch(manifest)
        except (PulseError, OSError) as error:
            if not (self.loaded or isinstance(error, NeedsRestart)):
                self._fail("could not load a version", error)
            raise

    def _start(self, manifest: Manifest) -> None:
        folder, self._started_at = self._write(manifest), self._clock()
        log.info("starting vLLM on version %d; its log is %s", manifest.version, self._launch.log)
        try:
            self._run(folder, manifest)
        except _Abandoned:
            self.close()
            raise
        except (PulseError, OSError) as error:
            self._fail("could not start", error)
            raise Unavailable(self._trouble) from None
        if not self._settings.max_batch:
            self._emit("api", url=f"{self.url}/v1")

    def _run(self, folder: Path, manifest: Manifest) -> None:
        is_sparse = self._launch.has_sparse_disk and self._has_room_for_copies(manifest)
        self._process = self._launch.start(folder, self._key, is_sparse=is_sparse)
        self.url = self._launch.url
        self._http.base_url = httpx.URL(self.url)
        while not self._is_up():
            if self._process.wait(_POLL_S) is not None:
                raise Unavailable("it has ended")
            if self._clock() >= self._started_at + LOAD_TIMEOUT_S:
                raise Unavailable(f"it was not ready after {show_duration(LOAD_TIMEOUT_S)}")
            self._check()
            self._home.refresh()
            if self._home.ledger.disowns(manifest) or current_pause(self._home.index):
                raise _Abandoned("vLLM was stopped while it started")
        self._process.end_if(self._has_lost_its_engine)

    def _has_room_for_copies(self, manifest: Manifest) -> bool:
        """With sparse_disk, both vLLM and the node keep the weights in host memory."""
        count = 1 if self._settings.host_copy else 2
        needed_bytes = count * _ROOM_FOR_A_COPY * manifest.model_bytes
        if not (has_room := free_bytes() >= needed_bytes):
            log.warning(
                "sparse updates need %s of memory, so each switch writes the whole model to disk; "
                "--min-interval makes that less",
                show_bytes(needed_bytes),
            )
        return has_room

    def _is_up(self) -> bool:
        """We ask without the key, which shows that the guard is in place."""
        try:
            status = self._http.get("/weight_info", timeout=1).status_code
        except httpx.HTTPError:
            return False
        if status != httpx.codes.UNAUTHORIZED:
            raise Unavailable("it left its development routes open to strangers")
        return True

    def _has_lost_its_engine(self) -> bool:
        """If its engine dies during a call, its server neither answers that call nor exits."""
        headers = {"Authorization": f"Bearer {self._key}"}
        try:
            reply = self._http.get("/health", headers=headers)
        except httpx.HTTPError as error:
            return isinstance(error, httpx.ConnectError)
        return reply.status_code == httpx.codes.SERVICE_UNAVAILABLE

    def _fail(self, what: str, error: BaseException) -> None:
        """Stop it, and wait longer each time before the next start. Its own words come first."""
        process = self._process
        cause = process.cause() if process and process.is_over else describe(error)
        self.close()
        if self._clock() >= self._started_at + STEADY_S:
            self._retry_s = 0.0
        self._retry_s = min(max(2 * self._retry_s, FIRST_RETRY_S), MAX_RETRY_S)
        self._retry_at = self._clock() + self._retry_s
        self._trouble = f"vLLM {what}, and will be started again: {cause} (see {self._launch.log})"


class _Abandoned(Unavailable):
    """The version is no longer wanted, which is no fault of vLLM's."""
