"""One job on an external engine, across as many updates as it takes.

A token is held back until we know which weights made it, and two things can put that in doubt.
The engine may have restarted on other weights, so we read its label after each stream's first
token. It may also run short of memory, drop a request's keys and values, and compute them again
with the newest weights. So once a stream has outlived an update, we read the engine's count of such
preemptions after its tokens. If that has moved, we discard them and have the choice read again.
"""

import math
import secrets
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import httpx
import msgspec
import trio
from httpx_sse import aconnect_sse

from pulse_p2p.api.backend import (
    Event,
    Json,
    LogitsNotFinite,
    Piece,
    Start,
    Token,
)
from pulse_p2p.api.requests import Generation
from pulse_p2p.common.formats import digest_of
from pulse_p2p.engines.drawing import Ask, Chunk, Drawn
from pulse_p2p.engines.engine import Engine, label_of
from pulse_p2p.engines.plugins.orders import Order, Rules
from pulse_p2p.engines.stints import Stint
from pulse_p2p.errors import Unavailable, describe
from pulse_p2p.net.tasks import Bell, background_tasks

if TYPE_CHECKING:
    from pulse_p2p.api.tokenizer import OpenChoice, Texts

POLL_S = 0.02  # at the phase, which another thread moves


class Look(NamedTuple):
    """The engine has just shown the label that we gave it."""

    preemptions: int | None


@dataclass
class _Stream:
    """One request to the engine. It can outlive updates, if the engine keeps its caches."""

    stint: Stint  # in which it was opened, and had its first token
    resets: int
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    unsent: list[tuple[Stint, Drawn]] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # one for each token so far, as we reckon
    stated: list[str] | None = None  # the same, as the engine states them
    preemptions: int = 0
    sent_count: int = 0
    is_over: bool = False


@dataclass
class _Row:
    open: "OpenChoice"
    stream: _Stream | None = None
    is_done: bool = False

    def hang_up(self) -> None:
        """This ends the engine's request, and discards the tokens that were not sent."""
        if self.stream:
            self.stream.scope.cancel()
        self.stream = None


class _Held(NamedTuple):
    row: _Row
    stream: _Stream
    tokens: list[tuple[Stint, Drawn]]

    @property
    def is_mixed(self) -> bool:
        """Whether its stream has outlived an update."""
        return self.tokens[-1][0] is not self.stream.stint


class Job:
    """Making one blocks, since it tokenizes the request."""

    def __init__(
        self,
        engine: Engine,
        http: httpx.AsyncClient,
        look: Callable[[Engine], Awaitable[Look | None]],
        request: Generation,
        texts: "Texts",
        send: Callable[[Event], None],
    ) -> None:
        self._engine, self._stints, self._http, self._look = engine, engine.stints, http, look
        self._request, self._texts, self._send = request, texts, send
        self._prompts = texts.prompts(request)
        self._rows = [_Row(each) for each in texts.open_choices(request, self._prompts)]
        self._ends = sorted({*request.stop_token_ids, *(() if request.ignore_eos else texts.ends)})
        self._seed = secrets.randbits(63) if request.seed is None else request.seed
        self._rules = Rules.of(request, texts.ends) if engine.is_seeded else None
        self._announced: list[int] = []  # the version of each `Start` so far
        self._bell = Bell()

    async def run(self, losses: int, context: int) -> None:
        async with background_tasks() as nursery:
            while not all(row.is_done for row in self._rows):
                for row in self._rows:
                    self._tend(row, context, nursery)
                with trio.move_on_after(POLL_S):
                    await self._bell.wait()
                held = await self._vouch()
                if self._stints.losses != losses:
                    raise Unavailable(f"{self._engine.NAME} stopped, or lost its version")
                self._pass_on(held)

    def _tend(self, row: _Row, context: int, nursery: trio.Nursery) -> None:
        """Give an open choice a stream, unless it has one that is still of use."""
        resets, stint = self._stints.resets, self._stints.steady()
        if stream := row.stream:
            # If an update comes before the first token, we cannot know who read how much.
            is_late = not stream.labels and stint is not stream.stint
            if stream.resets != resets or is_late or (stream.is_over and not stream.unsent):
                row.hang_up()
        if row.stream or row.is_done or not stint:
            return
        self._check_version(stint)
        if row.open.limit:
            ask = self._ask(row.open, context, stint)
            row.stream = _Stream(stint, resets)
            nursery.start_soon(self._keep_reading, row.stream, ask)
        else:
            self._announce(stint)
            self._send([Piece(row.open.choice.number, "", [], "length")])
            row.is_done = True

    def _ask(self, choice: "OpenChoice", context: int, stint: Stint) -> Ask:
        request, name, number = self._request, self._engine.NAME, choice.choice.number
        count, ids = len(choice.made), choice.prompt + choice.made
        if count and not self._rules and (request.presence_penalty or request.frequency_penalty):
            raise Unavailable(f"{name} cannot resume a reply that has a penalty")
        if len(ids) >= context:
            raise Unavailable(
                f"this {name} holds only {context:,} tokens of a prompt and its reply"
            )
        most = min(choice.limit - count, context - len(ids))
        least = min(max(request.min_tokens - count, 0), most)
        place = f"{self._seed} {number} {count}".encode()
        seed = int.from_bytes(digest_of(place)[:7])
        salt = digest_of(f"{stint.salt} {request.cache_salt}".encode()).hex()
        order = Order(self._rules, self._seed, number, len(choice.prompt)) if self._rules else None
        return Ask(request, ids, seed, least, most, self._ends, salt, order)

    async def _keep_reading(self, stream: _Stream, ask: Ask) -> None:
        try:
            with stream.scope:
                await self._read(stream, ask)
        except Unavailable:
            if self._stints.steady() is stream.stint:  # or an update was the cause
                raise
        finally:
            self._stints.streams -= bool(stream.labels)
        stream.is_over = True
        self._bell.ring()

    async def _read(self, stream: _Stream, ask: Ask) -> None:
        engine, name = self._engine, self._engine.NAME
        headers = {"Authorization": f"Bearer {engine.api_key}"} if engine.api_key else {}
        url, body = engine.url + engine.ROUTE, engine.body(ask)
        try:
            async with aconnect_sse(self._http, "POST", url, json=body, headers=headers) as source:
                if not (reply := source.response).is_success:
                    text = (await reply.aread())[:300].decode(errors="replace")
                    raise Unavailable(f"{name} answered with {reply.status_code}: {text}")
                async with aclosing(source.aiter_sse()) as events:
                    async for event in events:
                        if event.data == "[DONE]":
                            continue
                        if "error" in (fields := msgspec.json.decode(event.data)):
                            raise Unavailable(f"{name} failed: {str(fields['error'])[:300]}")
                        if not self._take(stream, engine.read(fields, len(stream.labels))):
                            stream.scope.cancel()
                            await trio.lowlevel.checkpoint()
        except httpx.HTTPError as error:
            if isinstance(error, httpx.ConnectError):
                self._stints.lose()
            raise Unavailable(f"cannot reach {name}: {describe(error)}") from None
        except (LookupError, TypeError, ValueError, msgspec.DecodeError) as error:
            raise Unavailable(f"cannot read {name}'s answer: {describe(error)}") from None
        if not stream.labels:
            raise Unavailable(f"{name} made no token")

    def _take(self, stream: _Stream, chunk: Chunk) -> bool:
        """Note a chunk's tokens under the current stint. False if the stream is of no more use."""
        stints, stint = self._stints, self._stints.current
        stints.chunks += 1
        is_first = bool(chunk.tokens) and not stream.labels
        stints.first_tokens += is_first
        is_reread = is_first or chunk.preemptions != stream.preemptions
        if not stint or stream.resets != stints.resets or (is_reread and stint is not stream.stint):
            return False
        stints.streams += is_first
        stream.unsent += [(stint, drawn) for drawn in chunk.tokens]
        stream.labels += [label_of(stint.manifest)] * len(chunk.tokens)
        stream.stated, stream.preemptions = chunk.labels or stream.stated, chunk.preemptions
        self._bell.ring()
        return True

    async def _vouch(self) -> list[_Held]:
        """The tokens that have arrived so far, if we can be sure which weights made them."""
        streams = ((row, row.stream) for row in self._rows if row.stream)
        held = [_Held(row, stream, stream.unsent[:]) for row, stream in streams if stream.unsent]
        if all(each.stream.sent_count and not each.is_mixed for each in held):
            return held
        if not (look := await self._look(self._engine)):
            return []
        for each in held:
            before = each.stream.stint.preemptions
            is_preempted = each.is_mixed and (before is None or look.preemptions != before)
            if is_preempted or each.stream.resets != self._stints.resets:
                each.row.hang_up()
        return [each for each in held if each.row.stream]

    def _pass_on(self, held: list[_Held]) -> None:
        ready: dict[Stint, list[tuple[_Row, _Stream, Drawn]]] = {}
        for row, stream, tokens in held:
            if any(a != b for a, b in zip(stream.stated or (), stream.labels, strict=False)):
                raise Unavailable(f"{self._engine.NAME} says that it used other weights")
            for stint, drawn in tokens:
                ready.setdefault(stint, []).append((row, stream, drawn))
            del stream.unsent[: len(tokens)]
        for stint in sorted(ready, key=lambda stint: stint.began_at):
            if pieces := [self._add(*each) for each in ready[stint] if not each[0].is_done]:
                self._announce(stint)
                self._send(pieces)

    def _add(self, row: _Row, stream: _Stream, drawn: Drawn) -> Piece:
        token, top_count, made = Token(drawn.id), self._request.top_count, row.open.made
        is_missing = drawn.logprob is None and top_count is not None
        if is_missing or not math.isfinite(drawn.logprob or 0):
            raise LogitsNotFinite
        if top_count is not None:
            token = self._texts.token(drawn.id, drawn.logprob)
            best = sorted(drawn.top.items(), key=lambda pair: -pair[1])[:top_count]
            token.top = [self._texts.token(*pair) for pair in best]
        has_history = made or set(self._announced) - {stream.stint.manifest.version}
        piece = row.open.choice.add(token, is_last=len(made) + 1 == row.open.limit)
        if has_history and not stream.sent_count:
            piece.read_by = []
        made.append(drawn.id)
        stream.sent_count += 1
        if piece.finish:
            row.is_done = True
            row.hang_up()
        return piece

    def _announce(self, stint: Stint) -> None:
        """Name the version of the pieces that follow. Echoed prompts follow the first `Start`."""
        self._check_version(stint)
        if self._announced[-1:] == [stint.manifest.version]:
            return
        fields: Json = {} if self._rules else {"seeded": False}
        self._send(Start.of(stint.manifest, self._prompts, **fields))
        if self._request.echoes and not self._announced:
            for each in (row.open for row in self._rows):
                text = self._texts.echo(self._request, each.prompt)
                self._send([Piece(each.choice.number, text, [], is_prompt=True)])
        self._announced.append(stint.manifest.version)

    def _check_version(self, stint: Stint) -> None:
        request, version = self._request, stint.manifest.version
        if request.version not in (None, version) or version < (request.min_version or 0):
            raise Unavailable(
                f"{self._engine.NAME} holds version {version}, which was not asked for"
            )
