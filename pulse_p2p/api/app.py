"""The HTTP routes, the key and the limits, as a Starlette app in front of a backend.

A reply's pieces wait in memory for the client, so a slow reader never holds up the model. A client
that hangs up ends its request.
"""

import hmac
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import msgspec
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from pulse_p2p.api.backend import (
    NO_MODEL,
    Backend,
    CheckFailed,
    Event,
    Json,
    LogitsNotFinite,
    Overloaded,
    RunEnded,
    Start,
)
from pulse_p2p.api.dialects import sglang, vllm
from pulse_p2p.api.dialects.companions import Answer, Companions
from pulse_p2p.api.replies import Asked, Reply
from pulse_p2p.api.requests import (
    BadField,
    Chat,
    Completion,
    Detokenize,
    Generation,
    PromptTooLong,
    Question,
    SaidTooLong,
    Tokenize,
    TokenizerInfo,
    parse,
)
from pulse_p2p.errors import BadInput, Unavailable, describe
from pulse_p2p.net.tasks import background_tasks
from pulse_p2p.weights.precision import Precision

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 4 << 20  # half a million token ids
_CLIENT_TIMEOUT_S = 60.0  # to send a body, or to take one part of a reply
_SSE_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_SESSION_HEADERS = "x-session-id", "x-smg-routing-key"  # as the engines' routers name them
_CODES: dict[type, str] = {
    PromptTooLong: "context_length_exceeded",
    SaidTooLong: "said_too_long",
    LogitsNotFinite: "logits_not_finite",
    CheckFailed: "check_failed",
    RunEnded: "run_ended",
}
_encode = msgspec.json.encode


class Api:
    """Answers 503 until `backend` is set, and 429 while `max_requests` are being answered."""

    def __init__(self, name: str, *, key: str | None = None, max_requests: int = 96) -> None:
        self.backend: Backend | None = None
        self._name, self._key, self._max_requests = name, key, max_requests
        self._admitted, self._started = 0, int(time.time())
        self._companions = Companions(lambda: self._backend().card())
        posts = {
            "/v1/completions": partial(self._generate, lambda b: Asked(parse(b, Completion))),
            "/v1/chat/completions": partial(self._generate, lambda b: Asked(parse(b, Chat))),
            "/inference/v1/generate": partial(self._generate, vllm.read),
            "/skyrl/v1/generate": partial(
                self._generate, partial(vllm.read, return_routed_experts="packed")
            ),
            "/generate": partial(self._generate, sglang.read),
            "/tokenize": partial(self._ask, Tokenize),
            "/detokenize": partial(self._ask, Detokenize),
        }
        self.app = Starlette(
            routes=[
                *(Route(path, _Raw(answer), methods=["POST"]) for path, answer in posts.items()),
                Route("/tokenizer_info", _Raw(partial(self._ask, TokenizerInfo)), methods=["GET"]),
                Route("/v1/models", self._models),
                Route("/v1/models/{name:path}", self._models),
                Route("/health", self._health),
                Route("/health_generate", self._health),
                *(
                    Route(path, _Raw(partial(self._accompany, answer)), methods=[method])
                    for (method, path), answer in self._companions.routes.items()
                ),
            ],
            exception_handlers={HTTPException: _on_error},
        )

    def add_route(self, method: str, path: str, answer: Callable[[bytes], Awaitable[Json]]) -> None:
        """`answer` is given the body. The key, the limits and the errors are the usual ones."""

        async def route(http: Request, send: Send) -> None:
            with self._admission(http):
                await _json(await answer(await _read_body(http)))(http.scope, http.receive, send)

        self.app.router.routes.append(Route(path, _Raw(route), methods=[method]))

    async def _generate(self, read: Callable[[bytes], Asked], http: Request, send: Send) -> None:
        with self._admission(http):
            request = (asked := read(await _read_body(http))).request
            for header in _SESSION_HEADERS:
                request.session_id = request.session_id or http.headers.get(header, "")
            sender, events = trio.open_memory_channel[Event | HTTPException](math.inf)
            async with background_tasks() as nursery:
                nursery.start_soon(_until_gone, http.receive, nursery.cancel_scope)
                nursery.start_soon(self._run, asked, sender)
                start = await anext(events, None) or self._start_of_aborted(request)
                if isinstance(start, HTTPException):
                    raise start
                assert isinstance(start, Start)
                reply = asked.reply(request, self._name, start)
                if request.stream:
                    await _stream(reply, events, send)
                else:
                    await _json(await _gather(reply, events))(http.scope, http.receive, send)

    async def _run(
        self, asked: Asked, events: trio.MemorySendChannel[Event | HTTPException]
    ) -> None:
        with events, trio.CancelScope() as scope:
            if asked.abort_id is not None:
                self._companions.abortable[scope] = asked.abort_id
            try:
                await self._backend().run(asked.request, events.send_nowait)
            except Exception as error:
                events.send_nowait(_refusal(error))
            finally:
                self._companions.abortable.pop(scope, None)

    def _start_of_aborted(self, request: Generation) -> Start:
        assert isinstance(request, Completion)
        card = self._backend().card()
        prompts = [[] if isinstance(each, str) else each for each in request.prompts]
        weights_id = bytes.fromhex(card["system_fingerprint"])
        precision = card.get("precision", Precision.FULL)
        return Start(card["version"], card["step"], weights_id, prompts, precision=precision)

    async def _accompany(self, answer: Answer, http: Request, send: Send) -> None:
        """These take no place in the queue, since a client must be able to abort a full one."""
        self._check_key(http)
        with _refusals():
            body = await answer(await _read_body(http), str(http.base_url).rstrip("/"))
            await _json(body)(http.scope, http.receive, send)

    async def _ask(self, kind: type[Question], http: Request, send: Send) -> None:
        with self._admission(http):
            answer = await self._backend().ask(parse(await _read_body(http) or b"{}", kind))
            await _json(answer)(http.scope, http.receive, send)

    async def _health(self, _: Request) -> Response:
        self._card()
        return _json({"status": "ok"})

    async def _models(self, http: Request) -> Response:
        self._check_key(http)
        if http.path_params:
            return _json(self._card())
        with suppress(HTTPException):
            return _json({"object": "list", "data": [self._card()]})
        return _json({"object": "list", "data": []})

    def _card(self) -> Json:
        card = {"id": self._name, "object": "model", "created": self._started, "owned_by": "user"}
        try:
            return card | self._backend().card()
        except Unavailable as error:
            raise _refusal(error) from None

    def _backend(self) -> Backend:
        if not self.backend:
            raise Unavailable(NO_MODEL)
        return self.backend

    @contextmanager
    def _admission(self, http: Request) -> Iterator[None]:
        self._check_key(http)
        if self._admitted >= self._max_requests:
            raise HTTPException(429, "too many requests are waiting; try again soon")
        self._admitted += 1
        try:
            with _refusals():
                yield
        finally:
            self._admitted -= 1

    def _check_key(self, http: Request) -> None:
        scheme, _, given = http.headers.get("authorization", "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer"
            and hmac.compare_digest(given.encode("latin-1"), self._key.encode())
        ):
            raise HTTPException(401, "the API key is missing or wrong")


class _Raw:
    """Gives a handler the connection itself, which Starlette does for classes but not functions."""

    def __init__(self, answer: Callable[[Request, Send], Awaitable[None]]) -> None:
        self._answer = answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            if message.get("more_body") and scope["http_version"] == "1.1":
                return await send(message)  # a stream's hot path; `asgi.bind` sets its time limit
            # Hypercorn reports a disconnect during the last send, before it closes the connection.
            is_last = "body" in message and not message.get("more_body")
            with trio.CancelScope(shield=is_last), trio.fail_after(_CLIENT_TIMEOUT_S):
                return await send(message)

        await self._answer(Request(scope, receive), send_in_time)


async def _gather(reply: Reply, events: AsyncIterator[Event | HTTPException]) -> Json | list[Json]:
    async for event in events:
        if isinstance(event, HTTPException):
            raise event
        if isinstance(event, Start):
            reply.restart(event)
        else:
            for piece in event:
                reply.add(piece)
    return reply.whole()


async def _stream(reply: Reply, events: AsyncIterator[Event | HTTPException], send: Send) -> None:
    async def write(*chunks: bytes, more: bool = True) -> None:
        body = b"".join(b"data: %b\n\n" % chunk for chunk in chunks)
        await send({"type": "http.response.body", "body": body, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
    async for event in events:
        if isinstance(event, HTTPException):
            return await write(_encode(_error_body(event)), more=False)
        if isinstance(event, Start):
            reply.restart(event)
        elif chunks := reply.chunks(event):
            await write(*map(_encode, chunks))
    return await write(*map(_encode, reply.last_chunks()), b"[DONE]", more=False)


async def _read_body(http: Request) -> bytes:
    body = bytearray()
    with trio.fail_after(_CLIENT_TIMEOUT_S):
        while True:
            if (message := await http.receive())["type"] == "http.disconnect":
                raise ClientDisconnect
            body += message.get("body", b"")
            if len(body) > MAX_BODY_BYTES:
                raise HTTPException(413, f"a request may have {MAX_BODY_BYTES >> 20} MiB")
            if not message.get("more_body"):
                return bytes(body)


async def _until_gone(receive: Receive, scope: trio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


class _Refusal(HTTPException):
    def __init__(self, status: int, cause: Exception) -> None:
        super().__init__(status, describe(cause))
        self.cause = cause


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (BadInput, Unavailable) as error:
        raise _refusal(error) from None
    except (ClientDisconnect, trio.TooSlowError):
        pass


def _refusal(error: Exception) -> HTTPException:
    for kind, status in (BadInput, 400), (Overloaded, 429), (Unavailable, 503):
        if isinstance(error, kind):
            return _Refusal(status, error)
    log.warning("a request failed: %s", describe(error))  # such as for lack of memory
    return _Refusal(500, error)


def _json(body: Json | list[Json], status: int = 200) -> Response:
    return Response(_encode(body), status, media_type="application/json")


def _error_body(error: HTTPException) -> Json:
    """As in vLLM, `code` is the status. An error that clients act on has a name there instead."""
    cause = error.cause if isinstance(error, _Refusal) else error
    param = cause.param if isinstance(cause, BadField) else None
    code = _CODES.get(type(cause), error.status_code)
    kind = "server_error" if error.status_code >= 500 else "invalid_request_error"
    return {"error": {"message": error.detail, "type": kind, "param": param, "code": code}}


async def _on_error(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _json(_error_body(error), error.status_code)
