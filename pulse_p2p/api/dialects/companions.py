"""The routes of an engine or its router that trainers call around their requests for tokens."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from msgspec import Struct

from pulse_p2p.api.backend import Json
from pulse_p2p.api.requests import BadField, fields_of, taken
from pulse_p2p.errors import Unavailable

_UPDATE_TIMEOUT_S = 600.0  # to publish a large checkpoint, and for `serve` to load it
_POLL_S = 0.1
_STEP = re.compile(r"\D(\d{1,18})/?$")  # as in prime-rl's step_7 and slime's weight_v000007
# Weights change between two steps of the model, a session ends by going quiet, and this server is
# its own router.
_NEEDLESS = (
    *("/pause", "/resume", "/pause_generation", "/continue_generation"),
    *("/finish_session", "/workers"),
)

Answer = Callable[[bytes, str], Awaitable[Json]]  # is given the body, and the server's URL


class _Abort(Struct):
    rid: str = ""
    abort_all: bool = False


class Companions:
    def __init__(self, card: Callable[[], Json]) -> None:
        self._card = card
        self.abortable: dict[trio.CancelScope, str] = {}  # requests to /generate, and their `rid`
        self.routes: dict[tuple[str, str], Answer] = {
            ("GET", "/workers"): self._workers,
            ("GET", "/v1/loads"): self._loads,
            ("POST", "/abort_request"): self._abort,
            ("GET", "/get_server_info"): self._server_info,
            ("POST", "/update_weights"): partial(self._await_step, "weight_dir"),
            ("POST", "/update_weights_from_disk"): partial(self._await_step, "model_path"),
            ("GET", "/flush_cache"): _agree,
            **{("POST", path): _agree for path in _NEEDLESS},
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

    async def _server_info(self, _: bytes, __: str) -> Json:
        """slime makes sure that it will not have to put this server to sleep."""
        return {"enable_memory_saver": False}

    async def _await_step(self, field: str, body: bytes, _: str) -> Json:
        """A trainer names a folder to load. We never read it, but wait until it is published."""
        folder = fields_of(body).get(field)
        if not (isinstance(folder, str) and (named := _STEP.search(folder[-64:]))):
            raise BadField(field, f"{field} must end in a step, and be published by --watch")
        wanted, before = int(named[1]), self._card()["version"]
        with trio.move_on_after(_UPDATE_TIMEOUT_S):
            while not _has_arrived(wanted, self._card(), before):
                await trio.sleep(_POLL_S)
            return {"status": "ok", "success": True}
        raise Unavailable(f"step {wanted} has not arrived; is `pulse-p2p publish --watch` running?")


def _has_arrived(step: int, card: Json, version_before: int) -> bool:
    """The trainer may be a step further on. A much later step is from before it resumed."""
    ahead = -1 if card["step"] is None else card["step"] - step
    return ahead in (0, 1) or (ahead > 1 and card["version"] != version_before)


async def _agree(_: bytes, __: str) -> Json:
    return {"status": "ok"}
