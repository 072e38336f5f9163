"""What every external engine shares: the steps of an update, and going back after a failed one.

We label each version that we load, in the engine's `weight_version`, and believe that the engine
holds a version only while it shows the label that this process gave it. So a whole version is
loaded into an engine that has restarted, or that an earlier process left paused.

A gateway's jobs keep their keys and values across an update if the engine allows it. Its prefix
cache then cannot be emptied. That is safe only while nobody else uses the engine, since our own
requests are salted and others' are not. Otherwise we hang up, and the jobs are read again.
"""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

import httpx

from pulse_p2p.api.backend import Capacity, Json
from pulse_p2p.engines.choices import OnSwitch
from pulse_p2p.engines.drawing import Ask, Chunk
from pulse_p2p.engines.fit import config_in, misfit
from pulse_p2p.engines.folders import Folders
from pulse_p2p.engines.stints import Phase, Stint, Stints
from pulse_p2p.errors import BadInput, PulseError, Unavailable, Withdrawn, describe
from pulse_p2p.model.differences import needs_restart
from pulse_p2p.model.follow import check_leftover
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.weights.files import json_object

log = logging.getLogger(__name__)

LOAD_TIMEOUT_S = 1800.0  # a large model from a slow disk
PROBE_TIMEOUT_S = 60.0  # an engine answers between steps, and a long prefill is one step
# We only have an engine continue token ids, so it cannot score them. Its grammars differ from the
# checker's, and we do not ask it for masks or experts.
_ALL_LACK = frozenset({"prompt_scores", "grammar", "sampling_mask", "routed_experts"})
_LABEL = re.compile(r"v(\d{1,20})-[0-9a-f]{64}")


def label_of(manifest: Manifest) -> str:
    return f"v{manifest.version}-{manifest.weights_id.hex()}"


class Overdue(Unavailable):
    """The engine took a call, and has not answered yet."""


class NeedsRestart(BadInput):
    """A version changes `what`, which an engine reads only when it starts."""

    def __init__(self, what: str, name: str, folder: Path) -> None:
        super().__init__(
            f"it changes {what}, which a running {name} cannot take; restart {name} on {folder}"
        )
        self.what = what


@dataclass(frozen=True)
class EngineSettings:
    name: str  # of a module in external/
    url: str | None = None  # by default, the engine's usual port on this machine
    key: str | None = field(default=None, repr=False)  # for the routes that change the engine
    api_key: str | None = field(default=None, repr=False)  # for the other routes, if it differs
    on_switch: OnSwitch = OnSwitch.DRAIN
    drain_s: float = 30.0  # how long requests in flight have to finish
    every_folder: bool = False  # write each version's folder, even if the engine can do without
    host_copy: Path | None = None
    max_batch: int = 0  # choices at once for a gateway; 0 without --work

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[!-~]*", (self.key or "") + (self.api_key or "")):
            raise BadInput("the engine's key must be printable ASCII, without spaces")
        if not self.url:
            return
        with suppress(httpx.InvalidURL):
            if (url := httpx.URL(self.url)).scheme in ("http", "https") and url.host:
                return
        raise BadInput(f"{self.url!r} is not an engine's URL; write it like http://127.0.0.1:8000")


class Facts(NamedTuple):
    """What an engine says of itself. They hold until it restarts."""

    config: Json  # as much of its model's config as it shows
    context: int
    slots: int
    to_keep_caches: str | None  # what to change so that requests can keep their keys and values
    altered_by: Sequence[str] = ()  # options that change its logits by more than rounding does
    is_seeded: bool = False  # whether it draws with our sampler


class Counters(NamedTuple):
    first_tokens: int  # how many requests, from anyone, have had a token
    preemptions: int  # how often it has dropped a request's cache, unless its chunks say so


class Engine(ABC):
    """An engine's file sets the class variables, and fills in the methods at the end."""

    NAME: ClassVar[str]
    USUAL_URL: ClassVar[str]
    ROUTE: ClassVar[str]  # that continues token ids, as server-sent events
    HINTS: ClassVar[dict[tuple[str, int], str]] = {}  # the remedy, by HTTP method and status
    TAKES_PATCHES_IF: ClassVar[str] = ""  # when an update needs no whole folder, in words

    def __init__(self, home: Home, folders: Folders, settings: EngineSettings) -> None:
        self._home, self._folders, self._settings = home, folders, settings
        self._continues = settings.on_switch is OnSwitch.CONTINUE
        self.loaded: Manifest | None = None  # None during an update, and while we are unsure
        self._good: Manifest | None = None  # the version to go back to after a failure
        self._is_ours = False  # whether any node has labelled it since it started
        self.stints = Stints()
        self.limits: Capacity | None = None  # learnt once after each start, and only for --work
        self._facts = Facts({}, 0, 0, None)
        self._others: int | None = None  # others' requests, when the prefix cache was last emptied
        url = (settings.url or self.USUAL_URL).rstrip("/")
        self.url = url.removesuffix("/v1")  # users may give it as OpenAI clients want it
        self.api_key = settings.api_key or settings.key
        self._http = httpx.Client(
            base_url=self.url,
            limits=httpx.Limits(max_keepalive_connections=0),  # a stale one could fail an update
            trust_env=False,
        )

    @property
    def is_seeded(self) -> bool:
        return self._facts.is_seeded

    def served(self) -> Manifest | None:
        # This comes first, so that a version is withdrawn even while the engine cannot be reached.
        self._refuse_disowned_offers()
        try:
            ours = _LABEL.fullmatch(label := self.label())
        except PulseError:
            self.stints.lose()
            raise
        self._is_ours = bool(ours)
        if self.loaded and label == label_of(self.loaded):
            self._offer(self.loaded)
            return self.loaded
        self.loaded = None
        self.stints.lose()
        if ours:
            check_leftover(self._home, int(ours[1]), lambda known: label_of(known) == label)
        elif (version := self._folders.withdrawn_version()) is not None:
            raise Withdrawn(version)  # it was restarted, perhaps on that version's weights
        return None

    def withdraw(self, reason: str) -> None:
        self.stints.lose()
        self._folders.withdraw(reason)
        self._abort()
        self.loaded = self._good = None

    def decode_ahead(self) -> bool:
        """An engine that reloads whole folders has no copy in memory to decode against."""
        return False

    def switch(self, manifest: Manifest) -> None:
        if not self.loaded:
            self._facts, self.limits = self._describe(), None
        self._good = self._good or self._folders.linked()
        folder = self._write(manifest)
        old, new = self._folders.last(), self._folders.open(manifest)
        if old and new and (what := needs_restart(old, new)):
            if self._is_ours:
                raise NeedsRestart(what, self.NAME, folder)
            self._good = None  # it was restarted, and the old version no longer fits it
        config = config_in(str(folder))
        if config.get("quantization_config"):  # such a run is not checked, and needs those options
            self._facts = self._facts._replace(altered_by=())
        if not self.loaded and (what := misfit(self._facts.config, config)):
            raise BadInput(
                f"{self.NAME} serves another model ({what}), so it was left alone; "
                f"restart it on {folder}, or name another with --engine-url"
            )
        with self._updating(manifest) as keeps_caches:
            self._load(folder, manifest, keeps_caches)
        self._folders.link(manifest)

    @contextmanager
    def _updating(self, manifest: Manifest) -> Iterator[bool]:
        """The body changes the engine's weights, and is told whether to leave its caches alone.

        We resume only on a version that is known to be whole.
        """
        self.loaded = None
        try:
            if not (keeps_caches := self._hold_jobs()):
                self._hang_up_and(self._suspend if self._continues else self._drain)
            yield keeps_caches
            self._refuse_disowned(manifest)  # draining and loading take a while
            if keeps_caches:
                self.stints.wait_for_last_tokens()
            self._resume_on(manifest)
        except (PulseError, OSError) as error:
            if self._go_back(manifest):
                raise
            self.stints.lose()
            try:
                self._abort()
            except PulseError:  # it cannot be paused, most likely for the same reason
                raise error from None
            raise Unavailable(f"{describe(error)}; it stays paused until a version loads") from None

    def _hold_jobs(self) -> bool:
        """Stop the engine with the gateway's jobs in it, if they can keep their keys and values."""
        stints = self.stints
        if stints.phase is Phase.OPEN and not self._continues:
            stints.phase = Phase.CLOSING
            stints.wait_for_exact_jobs(self._settings.drain_s)
        was_steady, stints.phase = stints.steady(), Phase.UPDATING
        if not (was_steady and stints.streams) or self._others is None:
            return False
        self._freeze()
        stints.wait_for_last_tokens()
        if self._count_others() == self._others:
            return True
        self._resume()
        return False

    def _hang_up_and(self, pause: Callable[[], None]) -> None:
        self.stints.resets += 1
        pause()
        self._others = self._count_others()

    def _count_others(self) -> int | None:
        counted = self.counters()
        return counted.first_tokens - self.stints.first_tokens if counted else None

    def _resume_on(self, manifest: Manifest) -> None:
        self._begin_stint(manifest)  # before the first token that it draws
        self._resume()
        self.loaded = self._good = manifest
        with suppress(PulseError):  # `served` tries again, and reports it
            self._offer(manifest)

    def _begin_stint(self, manifest: Manifest) -> None:
        counted = self.counters()
        self.stints.current = Stint(manifest, counted.preemptions if counted else None)

    def _offer(self, manifest: Manifest) -> None:
        """Let jobs run. The engine must be known to hold this version."""
        if not self._settings.max_batch:
            return
        if not (self.limits and self.limits.slots):
            self.stints.lose()  # until we know that it can work
            self.limits = self.limits or self._capacity()
        if self.limits.slots:
            if not self.stints.current:
                self._begin_stint(manifest)
            self.stints.phase = Phase.OPEN

    def _capacity(self) -> Capacity:
        """An engine whose honest replies would fail the checks gets no jobs, but is updated."""
        facts = self._facts
        try:
            if facts.altered_by:
                raise BadInput(
                    f"a gateway would take {self.NAME}'s replies for a cheat's; "
                    f"restart it without {' and '.join(facts.altered_by)}"
                )
            # Its own sampler would take a resumed choice's tokens for a part of the prompt.
            lacks = (
                _ALL_LACK if facts.is_seeded else _ALL_LACK | {"resumed_penalty"} | self._lacks()
            )
        except BadInput as error:
            log.warning("this node takes no jobs: %s", describe(error))
            return Capacity(0)
        if remedy := facts.to_keep_caches:
            log.warning("%s will read every job again at each update; %s", self.NAME, remedy)
        return Capacity(min(facts.slots, self._settings.max_batch), facts.context, lacks)

    def _go_back(self, failed: Manifest) -> bool:
        self._home.refresh()
        if (good := self._good) and good != failed and not self._home.ledger.disowns(good):
            with suppress(PulseError, OSError):
                self._hang_up_and(self._suspend if self._continues else self._abort)
                self._load(self._write(good), good, keeps_caches=False)
                self._resume_on(good)
                self._folders.link(good)
        return self.loaded is not None

    def counters(self) -> Counters | None:
        """None unless jobs can keep their keys and values. Any thread may call this."""
        with suppress(Unavailable):
            if self._settings.max_batch and not self._facts.to_keep_caches:
                return self._count()
        return None

    def _refuse_disowned_offers(self) -> None:
        for offered in (self.loaded, self._settings.every_folder and self._folders.served()):
            if offered:
                self._refuse_disowned(offered)

    def _refuse_disowned(self, manifest: Manifest) -> None:
        self._home.refresh()
        if self._home.ledger.disowns(manifest):
            raise Withdrawn(manifest.version)

    def _write(self, manifest: Manifest) -> Path:
        return self._folders.write(manifest)

    def _call(self, route: str, body: object = None, *, timeout_s: float = LOAD_TIMEOUT_S) -> Json:
        """POST to a route that changes the engine."""
        return self._json(self._send("POST", route, body, self._settings.key, timeout_s))

    def _get(self, route: str) -> Json:
        return self._json(self._send("GET", route, None, self.api_key))

    def _metrics(self, *names: str) -> list[int]:
        """The total of each of these Prometheus counters, over all its labels."""
        text = self._send("GET", "/metrics", None, self.api_key).text
        found = (re.findall(rf"\n{name}(?:{{.*}})? ([\d.e+]+)", f"\n{text}") for name in names)
        return [round(sum(map(float, values))) for values in found]

    def _json(self, reply: httpx.Response) -> Json:
        return json_object(reply.content or b"{}", f"{self.NAME}'s answer to {reply.url.path}")

    def _send(
        self,
        method: str,
        route: str,
        body: object,
        key: str | None,
        timeout_s: float = PROBE_TIMEOUT_S,
    ) -> httpx.Response:
        timeout = httpx.Timeout(timeout_s, connect=10)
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
        return reply

    # Every engine has these.

    @abstractmethod
    def _describe(self) -> Facts:
        """This changes nothing in the engine. It raises if an update would spoil it."""

    @abstractmethod
    def label(self) -> str:
        """Any thread may call this."""

    @abstractmethod
    def _load(self, folder: Path, manifest: Manifest, keeps_caches: bool) -> None:
        """Load the folder, empty the caches unless they are kept, and set the label."""

    @abstractmethod
    def _abort(self) -> None:
        """Pause now, ending the requests in flight."""

    @abstractmethod
    def _resume(self) -> None: ...

    @abstractmethod
    def _lacks(self) -> frozenset[str]:
        """The names from `Generation.needs` that its own sampler cannot do.

        It is running when this is asked. Raises `BadInput` if it can do no job at all.
        """

    @abstractmethod
    def body(self, ask: Ask) -> Json:
        """What to send to `ROUTE`."""

    @abstractmethod
    def read(self, event: Json, seen: int) -> Chunk:
        """One event of the answer, after `seen` tokens in earlier ones."""

    # An engine may have gentler ways to pause.

    def _drain(self) -> None:
        """Pause once the requests in flight have finished, or have had `drain_s`."""
        self._abort()

    def _suspend(self) -> None:
        """Pause between two tokens, keeping the requests in flight but not their caches."""
        self._abort()

    # It needs both of these for jobs to keep their keys and values.

    def _freeze(self) -> None:
        """Pause between two tokens, keeping everything. Every token drawn so far must be sent."""
        raise NotImplementedError

    def _count(self) -> Counters | None:
        return None
