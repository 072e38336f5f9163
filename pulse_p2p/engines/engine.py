"""What vLLM and SGLang share: loading a folder, and going back to the last good one.

We label each version that we load, in the engine's `weight_version`, and believe that the engine
holds a version only while it shows the label that this process gave it. So a whole version is
loaded into an engine that has restarted, or that an earlier process left paused.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import httpx

from pulse_p2p.engines.choices import EngineName, OnSwitch
from pulse_p2p.engines.folders import Folders
from pulse_p2p.errors import BadInput, PulseError, Unavailable, Withdrawn, describe
from pulse_p2p.model.differences import needs_restart
from pulse_p2p.model.follow import check_leftover
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.weights.files import json_object

LOAD_TIMEOUT_S = 1800.0  # a large model from a slow disk
PROBE_TIMEOUT_S = 60.0  # an engine answers between steps, and a long prefill is one step
_LABEL = re.compile(r"v(\d{1,20})-[0-9a-f]{64}")


def label_of(manifest: Manifest) -> str:
    return f"v{manifest.version}-{manifest.weights_id.hex()}"


class Overdue(Unavailable):
    """The engine took a call, and has not answered yet."""


@dataclass(frozen=True)
class EngineSettings:
    name: EngineName
    url: str | None = None  # by default, the engine's usual port on this machine
    key: str | None = field(default=None, repr=False)  # for the routes that change the engine
    api_key: str | None = field(default=None, repr=False)  # for the other routes, if it differs
    on_switch: OnSwitch = OnSwitch.DRAIN
    drain_s: float = 30.0  # how long requests in flight have to finish
    every_folder: bool = False  # write each version's folder, even if the engine can do without
    host_copy: Path | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[!-~]*", (self.key or "") + (self.api_key or "")):
            raise BadInput("the engine's key must be printable ASCII, without spaces")
        if not self.url:
            return
        with suppress(httpx.InvalidURL):
            if (url := httpx.URL(self.url)).scheme in ("http", "https") and url.host:
                return
        raise BadInput(f"{self.url!r} is not an engine's URL; write it like http://127.0.0.1:8000")


class Engine(ABC):
    NAME: ClassVar[str]
    USUAL_URL: ClassVar[str]
    HINTS: ClassVar[dict[tuple[str, int], str]]  # the remedy, by HTTP method and status

    def __init__(self, home: Home, folders: Folders, settings: EngineSettings) -> None:
        self._home, self._folders, self._settings = home, folders, settings
        self._continues = settings.on_switch is OnSwitch.CONTINUE
        self.loaded: Manifest | None = None  # None during an update, and while we are unsure
        self._good: Manifest | None = None  # the version to go back to after a failure
        self._is_ours = False  # whether any node has labelled it since it started
        url = (settings.url or self.USUAL_URL).rstrip("/")
        self.url = url.removesuffix("/v1")  # users may give it as OpenAI clients want it
        self.api_key = settings.api_key or settings.key
        self._http = httpx.Client(
            base_url=self.url,
            limits=httpx.Limits(max_keepalive_connections=0),  # a stale one could fail an update
            trust_env=False,
        )

    def served(self) -> Manifest | None:
        # This comes first, so that a version is withdrawn even while the engine cannot be reached.
        for offered in (self.loaded, self._settings.every_folder and self._folders.served()):
            if offered:
                self._refuse_disowned(offered)
        ours = _LABEL.fullmatch(label := self._label())
        self._is_ours = bool(ours)
        if self.loaded and label == label_of(self.loaded):
            return self.loaded
        self.loaded = None
        if ours:
            check_leftover(self._home, int(ours[1]), lambda known: label_of(known) == label)
        elif (version := self._folders.withdrawn_version()) is not None:
            raise Withdrawn(version)  # it was restarted, perhaps on that version's weights
        return None

    def withdraw(self, reason: str) -> None:
        self._folders.withdraw(reason)
        self._abort()
        self.loaded = self._good = None

    def decode_ahead(self) -> bool:
        """An engine that reloads whole folders has no copy in memory to decode against."""
        return False

    def switch(self, manifest: Manifest) -> None:
        self._good = self._good or self._folders.linked()
        folder = self._write(manifest)
        old, new = self._folders.last(), self._folders.open(manifest)
        if old and new and (what := needs_restart(old, new)):
            if self._is_ours:
                raise BadInput(
                    f"it changes {what}, which a running {self.NAME} cannot take; "
                    f"restart {self.NAME} on {folder}"
                )
            self._good = None  # it was restarted, and the old version no longer fits it
        with self._updating(manifest):
            self._reload(folder, manifest)
        self._folders.link(manifest)

    @contextmanager
    def _updating(self, manifest: Manifest) -> Iterator[None]:
        """The body changes the engine's weights. We resume only on a version known to be whole."""
        self.loaded = None
        try:
            yield
            self._refuse_disowned(manifest)  # draining and loading take a while
            self._resume()
        except (PulseError, OSError) as error:
            if self._go_back(manifest):
                raise
            try:
                self._abort()
            except PulseError:  # it cannot be paused, most likely for the same reason
                raise error from None
            raise Unavailable(f"{describe(error)}; it stays paused until a version loads") from None
        self.loaded = self._good = manifest

    def _go_back(self, failed: Manifest) -> bool:
        self._home.refresh()
        if (good := self._good) and good != failed and not self._home.ledger.disowns(good):
            with suppress(PulseError, OSError):
                (self._suspend if self._continues else self._abort)()
                self._reload(self._write(good), good)
                self._resume()
                self.loaded = good
                self._folders.link(good)
        return self.loaded is not None

    def _refuse_disowned(self, manifest: Manifest) -> None:
        self._home.refresh()
        if self._home.ledger.disowns(manifest):
            raise Withdrawn(manifest.version)

    def _write(self, manifest: Manifest) -> Path:
        return self._folders.write(manifest)

    def _call(
        self, route: str, body: object = None, *, get: bool = False, timeout_s: float | None = None
    ) -> dict[str, Any]:
        timeout_s = timeout_s or (PROBE_TIMEOUT_S if get else LOAD_TIMEOUT_S)
        method, timeout = "GET" if get else "POST", httpx.Timeout(timeout_s, connect=10)
        key = self.api_key if get else self._settings.key
        headers = {"Authorization": f"Bearer {key}"} if key else None
        try:
            reply = self._http.request(method, route, json=body, headers=headers, timeout=timeout)
        except httpx.ReadTimeout:
            raise Overdue(f"{self.NAME} did not answer {route} in time") from None
        except httpx.HTTPError as error:
            where = self._http.base_url.netloc.decode()
            raise Unavailable(f"cannot reach {self.NAME} at {where}: {describe(error)}") from None
        if not reply.is_success:
            cause = self.HINTS.get((method, reply.status_code), reply.text[:300])
            raise Unavailable(f"{self.NAME} answered {route} with {reply.status_code}: {cause}")
        return json_object(reply.content or b"{}", f"{self.NAME}'s answer to {route}")

    @abstractmethod
    def _label(self) -> str: ...

    @abstractmethod
    def _reload(self, folder: Path, manifest: Manifest) -> None:
        """Drain or suspend, load the folder, clear the caches and label it. It may stay paused."""

    @abstractmethod
    def _suspend(self) -> None:
        """Pause between two tokens, keeping the requests in flight but not their caches."""

    @abstractmethod
    def _abort(self) -> None:
        """Pause now, ending the requests in flight."""

    @abstractmethod
    def _resume(self) -> None: ...
