"""The routes of an engine or its router that trainers call around their requests for tokens."""

import re
from collections.abc import Awaitable, Callable

import trio
from msgspec import Struct

from pulse_p2p.api.backend import Json
from pulse_p2p.api.requests import BadField, fields_of, taken
from pulse_p2p.errors import Unavailable

_UPDATE_TIMEOUT_S = 600.0  # to publish a large checkpoint, and for `serve` to load it
_POLL_S = 0.1

Answer = Callable[[bytes, str], Awaitable[Json]]  # is given the body, and the server's URL


class _Abort(Struct):
    rid: str = ""
    abort_all: bool = False


class _Update(Struct):
    weight_dir: str


class Companions:
    def __init__(self, card: Callable[[], Json]) -> None:
        self._card = card
        self.abortable: dict[trio.CancelScope, str] = {}  # requests to /generate, and their `rid`
        self.routes: dict[tuple[str, str], Answer] = {
            ("GET", "/workers"): self._workers,
            ("GET", "/v1/loads"): self._loads,
            ("POST", "/abort_request"): self._abort,
            ("POST", "/update_weights"): self._await_step,
            # Weights change between two steps of the model, and a session ends by going quiet.
            **{("POST", path): _agree for path in ("/pause", "/resume", "/finish_session")},
        }

    async def _workers(self, _: bytes, url: str) -> Json:
        """slime asks its router for the servers behind it, in order to abort their requests."""
        return {"workers": [{"id": "0", "url": url, "is_healthy": True}], "total": 1}

    async def _loads(self, _: bytes, __: str) -> Json:
        running = sum(not scope.cancel_called for scope in self.abortable)
        return {"loads": [{"num_running_reqs": running, "num_waiting_reqs": 0}]}

    async def _abort(self, body: bytes, _: str) -> Json:
        """Only requests to /generate are ended, since only its replies can say that they were."""
        abort = taken(fields_of(body), _Abort)
        for scope, rid in self.abortable.items():
            if abort.abort_all or (abort.rid and rid.startswith(abort.rid)):
                scope.cancel()
        return {}

    async def _await_step(self, body: bytes, _: str) -> Json:
        """prime-rl names a folder to load. We never read it, but wait until it is published."""
        folder = taken(fields_of(body), _Update).weight_dir
        if not (named := re.search(r"step_(\d{1,18})/?$", folder)):
            raise BadField(
                "weight_dir", "weight_dir must end in step_N, and be published by --watch"
            )
        with trio.move_on_after(_UPDATE_TIMEOUT_S):
            while (step := self._card()["step"]) is None or step < int(named[1]):
                await trio.sleep(_POLL_S)
            return {"status": "ok"}
        raise Unavailable(
            f"step {named[1]} has not arrived; is `pulse-p2p publish --watch` running?"
        )


async def _agree(_: bytes, __: str) -> Json:
    return {"status": "ok"}
