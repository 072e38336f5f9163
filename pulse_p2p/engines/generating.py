"""An external engine as a volunteer's backend.

The engine only continues lists of token ids, through one route. The chat template, stop strings and
text are the built-in server's, so every volunteer reads a request in the same way, and nothing that
a gateway sends can reach another of the engine's routes.
"""

import math
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import httpx
import msgspec
import trio

from pulse_p2p.api.backend import (
    Capacity,
    Event,
    Json,
    version_fields,
)
from pulse_p2p.api.files import SmallFiles
from pulse_p2p.api.requests import Generation
from pulse_p2p.common.releases import require_supported
from pulse_p2p.engines.engine import Engine, label_of
from pulse_p2p.engines.job import POLL_S, Job, Look
from pulse_p2p.engines.stints import Phase, Stint
from pulse_p2p.errors import PulseError, Unavailable

_LOOK_S = 0.2  # the least time between two looks at the engine, which all jobs share
_NOT_LOADED = "the engine has no version loaded"


class EngineBackend:
    """`engine` gives None until the node has started to drive it."""

    def __init__(self, home: Path, engine: Callable[[], Engine | None]) -> None:
        if not find_spec("transformers"):
            raise Unavailable("--work needs transformers to tokenize: pip install transformers")
        require_supported("transformers")
        self._engine, self._small_files = engine, SmallFiles(home)
        self._looking, self._looked_at = trio.Lock(), -math.inf
        self._last_look: Look | None = None
        self._http = httpx.AsyncClient(
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            timeout=httpx.Timeout(None, connect=10),  # the gateway recalls a job that stalls
            trust_env=False,
        )

    def card(self) -> Json:
        if not (stint := self._offered()):
            raise Unavailable(_NOT_LOADED)
        return version_fields(stint.manifest)

    def capacity(self) -> Capacity:
        engine = self._engine()
        limits = (engine.limits if engine else None) or Capacity(0)
        return limits if self._offered() else msgspec.structs.replace(limits, slots=0)

    def _offered(self) -> Stint | None:
        engine = self._engine()
        return engine.stints.current if engine and engine.stints.phase is Phase.OPEN else None

    async def run(self, request: Generation, send: Callable[[Event], None]) -> None:
        """What the engine cannot do raises `Unavailable`, since another volunteer may do it."""
        if not (engine := self._engine()):
            raise Unavailable(_NOT_LOADED)
        stints = engine.stints
        while stints.phase in (Phase.CLOSING, Phase.UPDATING):
            await trio.sleep(POLL_S)
        losses, stint, limits = stints.losses, stints.current, engine.limits
        if not (stint and limits):
            raise Unavailable(_NOT_LOADED)
        if lacking := request.needs & limits.lacks:
            raise Unavailable(f"this {engine.NAME} cannot give {', '.join(sorted(lacking))}")
        stints.loop, is_exact = trio.lowlevel.current_trio_token(), request.version is not None
        stints.exact_jobs += is_exact
        try:
            texts = await trio.to_thread.run_sync(self._small_files.texts, stint.manifest)
            job = await trio.to_thread.run_sync(
                Job, engine, self._http, self._look, request, texts, send
            )
            await job.run(losses, limits.context or texts.context)
        finally:
            stints.exact_jobs -= is_exact

    async def _look(self, engine: Engine) -> Look | None:
        """Ask the engine about itself, no earlier than now. None if an update got in the way."""
        asked_at = trio.current_time()
        async with self._looking:
            if self._looked_at <= asked_at:
                await trio.sleep_until(self._looked_at + _LOOK_S)
                began_at = trio.current_time()
                look = await trio.to_thread.run_sync(_look_at, engine, abandon_on_cancel=True)  # type: ignore[call-arg]
                self._looked_at, self._last_look = began_at, look
            return self._last_look


def _look_at(engine: Engine) -> Look | None:
    if not (stint := engine.stints.steady()):
        return None
    try:
        label, counted = engine.label(), engine.counters()
    except PulseError:
        label, counted = None, None
    if engine.stints.steady() is not stint:
        return None
    if label != label_of(stint.manifest):
        engine.stints.lose()
        return None
    return Look(counted.preemptions if counted else None)
