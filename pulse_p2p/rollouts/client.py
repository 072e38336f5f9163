"""Gets a batch of rollouts from a gateway, all made by one version.

The gateway gives each request to one volunteer, so the batch goes as many requests at once.
"""

import logging
import math
import resource
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import httpx
import msgspec
import trio

from pulse_p2p.errors import BadInput, Unavailable, describe, printable
from pulse_p2p.net.tasks import background_tasks

log = logging.getLogger(__name__)

TIMEOUT_S = 3600.0  # a volunteer's first download can take this long
_RETRY_S = 1.0
_WARN_EVERY_S = 30.0
_MAX_AT_ONCE = 1024  # well within a gateway's queue
_TIMEOUTS = httpx.Timeout(None, connect=30)  # the gateway bounds every other wait


class Rollout(msgspec.Struct):
    tokens: list[int]  # with the end token, if there is one
    logprobs: list[float]  # the model's own, before temperature and truncation
    worker: str
    checked: bool


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float]


class _Choice(msgspec.Struct):
    token_ids: list[int]
    logprobs: _Logprobs


class _Reply(msgspec.Struct):
    system_fingerprint: str
    worker: str
    checked: bool
    choices: list[_Choice]


class Client:
    """`timeout_s` is how long a request is sent again while no volunteer can take it."""

    def __init__(self, url: str, api_key: str | None = None, timeout_s: float = TIMEOUT_S) -> None:
        self._url, self._timeout_s = url.rstrip("/"), timeout_s
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._tls = httpx.create_ssl_context()
        self._warned_at = -math.inf

    def roll_out(
        self, requests: Sequence[Mapping[str, Any]], version: int, weights_id: str
    ) -> list[list[Rollout]]:
        """The choices for each request, which has the fields of /v1/completions."""
        fields = {"version": version, "logprobs": 0, "return_token_ids": True}
        return trio.run(self._ask_all, [{**each, **fields} for each in requests], weights_id)

    async def _ask_all(self, bodies: list[dict[str, Any]], weights_id: str) -> list[list[Rollout]]:
        groups: dict[int, list[Rollout]] = {}
        unasked, done = iter(enumerate(bodies)), trio.Event()

        async def keep_asking() -> None:
            # One client for each connection, since a pool's cost grows with the square of its size.
            async with httpx.AsyncClient(
                headers=self._headers, timeout=_TIMEOUTS, verify=self._tls, trust_env=False
            ) as http:
                for number, body in unasked:
                    groups[number] = self._read(await self._ask(http, body), weights_id)
                    if len(groups) == len(bodies):
                        done.set()

        # Both ends of a connection may be in this process, beside the volunteers' connections.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        async with background_tasks() as nursery:
            for _ in range(min(len(bodies), max(files, 1), _MAX_AT_ONCE)):
                nursery.start_soon(keep_asking)
            if bodies:
                await done.wait()
        return [groups[number] for number in range(len(bodies))]

    async def _ask(self, http: httpx.AsyncClient, body: dict[str, Any]) -> bytes:
        deadline = trio.current_time() + self._timeout_s
        while True:
            try:
                reply = await http.post(f"{self._url}/completions", json=body)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                raise Unavailable(f"cannot reach {self._url}: {describe(error)}") from None
            if reply.is_success:
                return reply.content
            reason, now = _reason(reply), trio.current_time()
            if reply.status_code not in (429, 503):
                raise BadInput(f"the gateway refused a request for rollouts: {reason}")
            if now >= deadline:
                raise Unavailable(f"no rollouts came within {self._timeout_s:g} s: {reason}")
            if now - self._warned_at >= _WARN_EVERY_S:
                self._warned_at = now
                log.warning("still waiting for rollouts: %s", reason)
            await trio.sleep(_RETRY_S)

    def _read(self, data: bytes, weights_id: str) -> list[Rollout]:
        try:
            reply = msgspec.json.decode(data, type=_Reply)
        except msgspec.DecodeError as error:
            raise BadInput(f"{self._url} is not a gateway: {describe(error)}") from None
        if reply.system_fingerprint != weights_id:
            raise BadInput(f"{self._url} answered with other weights; is it another run's gateway?")
        return [
            Rollout(choice.token_ids, choice.logprobs.token_logprobs, reply.worker, reply.checked)
            for choice in reply.choices
        ]


def _reason(reply: httpx.Response) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return printable(reply.json()["error"]["message"][:1000])
    return f"status {reply.status_code}"
