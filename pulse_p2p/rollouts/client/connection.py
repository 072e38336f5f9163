"""HTTP to the gateway, on a thread of its own, so that rollouts arrive while the trainer computes.

Only the gateway itself can blame the client, with a 400 or by refusing the key. Anything else may
be a restart or a proxy's trouble, so the request is sent again until its timeout.
"""

import logging
import math
import random
import socket
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import httpx
import msgspec
import trio
from anyio.from_thread import start_blocking_portal
from msgspec import Struct

from pulse_p2p.common.sockets import allow_many_sockets
from pulse_p2p.errors import BadInput, PulseError, Unavailable, describe, printable

log = logging.getLogger(__name__)

T = TypeVar("T")

LOOK_EVERY_S = 1.0
_RETRY_S = 1.0  # on average, so that thousands of requests do not all come back together
_AFTER_WASTE = 8  # times the last pause, so that a request is generated about five times an hour
_WARN_EVERY_S = 30.0
_PROMPT_ANSWER_S = 10.0  # for connecting, and for the routes that involve no volunteer
_MAX_UNSENT_REWARDS = 1 << 16
_REWARDS_AT_ONCE = 1024  # well within the gateway's limit on a body
# A gateway whose machine restarts sends nothing on its old connections, so TCP has to probe them.
_KEEPALIVE_IDLE = getattr(socket, "TCP_KEEPIDLE", 0x10)  # macOS calls it TCP_KEEPALIVE
_KEEPALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, _KEEPALIVE_IDLE, 30),
]


class Overlong(BadInput):
    """A prompt leaves no room for a reply in the model's context. Other prompts are unaffected."""


class SaidOverlong(Overlong):
    """The same, but only on the volunteers' word, since the gateway cannot count the tokens."""


class _Trouble(Exception):
    """An attempt failed for a reason that may pass."""


class _Waste(_Trouble):
    """The same, but only after a volunteer had done the work."""


class _Volunteer(Struct):
    worker: str
    state: str
    suspect: list[str] = []


class Swarm(Struct):
    """The gateway's answer to `GET /v1/volunteers`."""

    volunteers: list[_Volunteer] = []
    version: int | None = None
    waiting: int = 0  # requests that wait for a volunteer or a check
    precision: str = "full"  # the lowest at which the gateway takes work

    @property
    def working_count(self) -> int:
        return sum(each.state in ("proven", "on probation") for each in self.volunteers)


class _Error(Struct):
    message: str
    type: str
    code: str | int | None = None


class _Refusal(Struct):
    error: _Error


class Connection:
    """`find_url` is asked again after trouble, since a gateway may come back on another port."""

    def __init__(
        self, find_url: Callable[[], str | None], api_key: str | None, timeout_s: float
    ) -> None:
        self.url = _checked(find_url())
        self.swarm = Swarm()  # as last heard
        self.is_answering = False
        self.suspects: dict[str, str] = {}  # the volunteer, by the id of the reply
        self.unsent_rewards = deque[dict[str, Any]](maxlen=_MAX_UNSENT_REWARDS)
        self._find_url, self._timeout_s = find_url, timeout_s
        # Unless it is told to close, Hypercorn keeps a socket for 75 s after we have hung up.
        self._headers = {"content-type": "application/json", "connection": "close"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._tls = httpx.create_ssl_context()
        self._warned_at = -math.inf
        self._attempts: set[trio.CancelScope] = set()
        # Both ends of a connection may be in this process, beside the volunteers' connections.
        self._sockets = trio.CapacityLimiter(max(allow_many_sockets() // 4, 1))
        self._thread = ExitStack()
        self._portal = self._thread.enter_context(
            start_blocking_portal("trio", name="pulse-p2p rollouts")
        )
        self._portal.start_task_soon(self._keep_looking)
        self.close = weakref.finalize(self, self._close)  # at the latest, when Python exits

    def start(self, task: Callable[[], Awaitable[T]]) -> Future[T]:
        """Runs `task` on the connection's thread. Cancelling the future cancels it."""
        if not self.close.alive:
            raise Unavailable("this Rollouts is closed")
        return self._portal.start_task_soon(task)

    async def post(
        self, route: str, body: bytes, read: Callable[[bytes], T], check: Callable[[], None]
    ) -> T:
        """Sends a request until `read` accepts a reply, or `check` raises a reason to give up."""
        deadline, pause_s = math.inf, _RETRY_S
        while True:
            try:
                async with self._sockets:
                    return await self._attempt(route, body, read)
            except _Trouble as trouble:
                check()
                now = trio.current_time()
                deadline = min(deadline, now + self._timeout_s)
                if now >= deadline:
                    waited = f"no rollouts came within {self._timeout_s:g} s"
                    raise Unavailable(f"{waited}: {trouble}") from None
                if now - self._warned_at >= _WARN_EVERY_S:
                    self._warned_at = now
                    log.warning("still waiting for rollouts: %s", trouble)
                pause_s = pause_s * _AFTER_WASTE if isinstance(trouble, _Waste) else _RETRY_S
            await trio.sleep(min(pause_s * random.SystemRandom().uniform(0.5, 1.5), deadline - now))

    async def look(self) -> None:
        """Brings `swarm` and `suspects` up to date, if the gateway answers."""
        self.is_answering = await self._look()

    async def _look(self) -> bool:
        with trio.move_on_after(_PROMPT_ANSWER_S), suppress(_Trouble, PulseError):
            self.swarm = await self._send("/volunteers", None, msgspec.json.Decoder(Swarm).decode)
            # The trainer's thread reads this, so it is replaced and not changed.
            self.suspects = self.suspects | {
                reply: each.worker for each in self.swarm.volunteers for reply in each.suspect
            }
            return True
        return False

    async def _keep_looking(self) -> None:
        heard_at = trio.current_time()
        while True:
            await self.look()
            if self.is_answering:
                heard_at = trio.current_time()
                await self._send_rewards()
            else:
                with suppress(PulseError, OSError):
                    self.url = _checked(await trio.to_thread.run_sync(self._find_url))
                if trio.current_time() - heard_at > max(self._timeout_s, _PROMPT_ANSWER_S):
                    for attempt in self._attempts:  # a gateway that hangs would keep them for ever
                        attempt.cancel()
            await trio.sleep(LOOK_EVERY_S)

    async def _send_rewards(self) -> None:
        unsent = self.unsent_rewards
        while rewards := [unsent.popleft() for _ in range(min(len(unsent), _REWARDS_AT_ONCE))]:
            try:
                with trio.fail_after(_PROMPT_ANSWER_S):
                    await self._send("/rewards", msgspec.json.encode({"rewards": rewards}), bytes)
            except (_Trouble, trio.TooSlowError):
                return unsent.extend(rewards)
            except PulseError as error:
                log.warning("rewards were not reported: %s", error)
        return None

    async def _attempt(self, route: str, body: bytes, read: Callable[[bytes], T]) -> T:
        with trio.CancelScope() as attempt:
            self._attempts.add(attempt)
            try:
                return await self._send(route, body, read)
            finally:
                self._attempts.remove(attempt)
        raise Unavailable(f"no rollouts came within {self._timeout_s:g} s: {self.url} is silent")

    async def _send(self, route: str, body: bytes | None, read: Callable[[bytes], T]) -> T:
        # Each request has a client of its own, as a pool's cost grows with the square of its size.
        async with httpx.AsyncClient(
            headers=self._headers,
            timeout=httpx.Timeout(None, connect=_PROMPT_ANSWER_S),
            transport=httpx.AsyncHTTPTransport(verify=self._tls, socket_options=_KEEPALIVE),
            trust_env=False,
        ) as http:
            try:
                method = "GET" if body is None else "POST"
                reply = await http.request(method, self.url + route, content=body)
            except (httpx.HTTPError, OSError) as error:
                raise _Trouble(f"cannot reach {self.url}: {describe(error)}") from None
        if not reply.is_success:
            raise self._meaning_of(reply)
        try:
            return read(reply.content)
        except msgspec.DecodeError as error:
            raise _Trouble(f"{self.url} sent no gateway's reply: {describe(error)}") from None

    def _meaning_of(self, reply: httpx.Response) -> Exception:
        status = reply.status_code
        try:
            error = msgspec.json.decode(reply.content, type=_Refusal).error
        except msgspec.DecodeError:
            return _Trouble(f"{self.url} answered with status {status}")
        reason = printable(error.message[:1000])
        if status == 413 or (status == 400 and error.code == "context_length_exceeded"):
            return Overlong(reason)
        if error.code == "said_too_long":
            return SaidOverlong(reason)
        if status in (400, 401):
            return BadInput(f"the gateway refused a request: {reason}")
        if error.code in ("check_failed", "logits_not_finite"):
            return _Waste(reason)
        return Unavailable(reason) if error.code == "run_ended" else _Trouble(reason)

    def _close(self) -> None:
        with self._thread:
            if self.is_answering:
                self._portal.call(self._send_rewards)
            self._portal.call(self._portal.stop, True)


def _checked(url: str | None) -> str:
    if url is None:
        raise BadInput("no gateway is running on this home; pass gateway=True, or the `url` of one")
    with suppress(httpx.InvalidURL):
        if (parsed := httpx.URL(url)).scheme in ("http", "https") and parsed.host:
            return url.rstrip("/").removesuffix("/v1") + "/v1"
    raise BadInput(f"cannot reach {url}: a gateway's URL is like http://127.0.0.1:8000/v1")
