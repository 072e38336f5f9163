"""vLLM or SGLang as a volunteer's backend.

The engine only continues lists of token ids, through one route. The chat template, stop strings and
text are the built-in server's, so every volunteer reads a request in the same way, and nothing that
a gateway sends can reach another of the engine's routes.
"""

import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import httpx
import msgspec
import trio

from pulse_p2p.api.backend import Capacity, Event, Json, Piece, Start, Token, version_fields
from pulse_p2p.api.files import SmallFiles
from pulse_p2p.api.requests import Completion, Generation, Question
from pulse_p2p.api.text import Choice
from pulse_p2p.common.formats import digest_of
from pulse_p2p.engines.choices import EngineName, OnSwitch
from pulse_p2p.engines.dialects import Ask, Dialect, Drawn, SglangDialect, VllmDialect
from pulse_p2p.engines.engine import Engine, EngineSettings, label_of
from pulse_p2p.errors import BadInput, Unavailable, describe
from pulse_p2p.net.tasks import background_tasks
from pulse_p2p.protocols.records.signed import Manifest

if TYPE_CHECKING:
    from pulse_p2p.api.tokenizer import Texts

log = logging.getLogger(__name__)

_POLL_S, _UPDATE_S = 0.05, 30.0  # a job waits this long for an update to end
_PROBE_TEMPERATURE = 0.25


class _Mislabelled(Unavailable):
    """Tokens that we have already passed on came from another version than we said."""


@dataclass
class _Row:
    choice: Choice
    prompt: list[int]
    made: list[int]
    limit: int
    is_done: bool = False


class EngineBackend:
    """`engine` gives None until the node has started to drive it."""

    def __init__(
        self, home: Path, settings: EngineSettings, engine: Callable[[], Engine | None]
    ) -> None:
        if not find_spec("transformers"):
            raise Unavailable("--work needs transformers to tokenize: pip install transformers")
        self._engine, self._small_files = engine, SmallFiles(home)
        self._dialect: Dialect = (
            VllmDialect() if settings.name is EngineName.VLLM else SglangDialect()
        )
        self._drains = settings.on_switch is OnSwitch.DRAIN
        self._probed: tuple[Manifest, bool] | None = None
        self._probing = trio.Lock()
        self._http = httpx.AsyncClient(
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            timeout=httpx.Timeout(None, connect=10),  # the gateway recalls a job that stalls
            trust_env=False,
        )

    def card(self) -> Json:
        if not (manifest := self._loaded()):
            raise Unavailable("the engine has no version loaded")
        return version_fields(manifest)

    def capacity(self) -> Capacity:
        return Capacity(1024 if self._loaded() else 0)

    async def ask(self, question: Question) -> Json:
        raise Unavailable("a volunteer only generates")

    async def run(self, job: Generation, send: Callable[[Event], None]) -> None:
        """A job that an update interrupts goes on from its tokens so far, on the new version."""
        self._check_fields(job)
        manifest = await self._settled()
        texts = await trio.to_thread.run_sync(self._small_files.texts, manifest)
        prompts = await trio.to_thread.run_sync(texts.prompts, job)
        rows = _rows(job, prompts, texts)
        await self._check_logprobs(job, manifest)
        send(Start.of(manifest, prompts, seeded=False))
        for row in rows:
            if job.echoes:
                send([Piece(row.choice.number, texts.echo(job, row.prompt), [], is_prompt=True)])
            if not row.limit:
                send([Piece(row.choice.number, "", [], "length")])
                row.is_done = True
        while True:
            try:
                async with background_tasks(), trio.open_nursery() as nursery:
                    for row in rows:
                        nursery.start_soon(self._finish, job, row, manifest, texts, send)
                return
            except Unavailable as error:
                if isinstance(error, _Mislabelled) or self._loaded() is manifest:
                    raise
            old, manifest = manifest, await self._settled()
            self._check_fields(job, is_begun=True)
            if old.files_id != manifest.files_id:
                raise Unavailable("the model's files changed while it generated")
            send(Start.of(manifest, prompts, seeded=False))

    def _loaded(self) -> Manifest | None:
        return engine.loaded if (engine := self._engine()) else None

    async def _settled(self) -> Manifest:
        with trio.move_on_after(_UPDATE_S):
            while not (manifest := self._loaded()):
                await trio.sleep(_POLL_S)
            return manifest
        raise Unavailable("the engine has no version loaded")

    def _check_fields(self, job: Generation, *, is_begun: bool = False) -> None:
        """Another volunteer may be able to do what is refused here, and the gateway asks one."""
        counts_tokens = job.presence_penalty or job.frequency_penalty
        shifts_logits = (
            counts_tokens or job.repetition_penalty != 1 or job.logit_bias or job.min_tokens
        )
        if job.prompt_logprobs is not None or (job.echoes and job.top_count is not None):
            raise BadInput("a volunteer that runs an engine cannot score a prompt")
        if counts_tokens and (is_begun or job.resume):
            raise Unavailable("an engine cannot resume a reply that has a penalty")
        if self._dialect.PENALISES_LOGPROBS and job.top_count is not None and shifts_logits:
            raise BadInput(
                "SGLang cannot give the model's logprobs with penalties, bias or min_tokens"
            )

    async def _check_logprobs(self, job: Generation, manifest: Manifest) -> None:
        """An engine may report logprobs after the temperature, which would pass for cheating."""
        if job.top_count is None or job.is_greedy or job.temperature == 1:
            return
        async with self._probing:
            if not self._probed or self._probed[0] is not manifest:
                usual, cold = [await self._spread(t, manifest) for t in (1.0, _PROBE_TEMPERATURE)]
                self._probed = manifest, cold <= 2 * usual + 0.5
                if not self._probed[1]:
                    log.warning("jobs are being declined; %s", self._dialect.RAW_LOGPROBS)
        if not self._probed[1]:
            raise Unavailable(f"its logprobs include the temperature; {self._dialect.RAW_LOGPROBS}")

    async def _spread(self, temperature: float, manifest: Manifest) -> float:
        ask = Ask(Completion(prompt="", temperature=temperature, logprobs=20), [0], 0, 0, 1, [])
        async with aclosing(self._draw(ask, manifest)) as drawn:
            values = [sorted(each.top.values())[-20:] async for batch in drawn for each in batch]
        return values[0][-1] - values[0][0] if values and values[0] else 0.0

    async def _finish(
        self,
        job: Generation,
        row: _Row,
        manifest: Manifest,
        texts: "Texts",
        send: Callable[[Event], None],
    ) -> None:
        ends = sorted({*job.stop_token_ids, *(() if job.ignore_eos else texts.ends)})
        while not row.is_done:  # again if the engine stops at a token that is no end of ours
            count, ids = len(row.made), row.prompt + row.made
            place = f"{job.seed} {row.choice.number} {count}".encode()
            seed = int.from_bytes(digest_of(place)[:7])
            ask = Ask(job, ids, seed, max(job.min_tokens - count, 0), row.limit - count, ends)
            async with aclosing(self._draw(ask, manifest)) as drawn:
                async for batch in drawn:
                    if pieces := _add(row, batch, job, texts):
                        send(pieces)
                    if row.is_done:
                        return
            if len(row.made) == count:
                raise Unavailable("the engine made no token")

    async def _draw(self, ask: Ask, manifest: Manifest) -> AsyncGenerator[list[Drawn]]:
        """Closing this hangs up, which ends the engine's request."""
        engine, dialect, seen = self._engine(), self._dialect, 0
        assert engine
        headers = {"Authorization": f"Bearer {engine.api_key}"} if engine.api_key else None
        url, body = engine.url + dialect.ROUTE, dialect.body(ask)
        try:
            async with self._http.stream("POST", url, json=body, headers=headers) as reply:
                if not reply.is_success:
                    kind = BadInput if reply.status_code == 400 else Unavailable
                    text = (await reply.aread())[:300].decode(errors="replace")
                    raise kind(f"{engine.NAME} answered with {reply.status_code}: {text}")
                async for line in reply.aiter_lines():
                    if line.startswith("data: {"):
                        self._check_chunk(chunk := msgspec.json.decode(line[6:]), manifest, seen)
                        yield (batch := list(dialect.tokens(chunk, seen)))
                        seen += len(batch)
        except httpx.HTTPError as error:
            raise Unavailable(f"cannot reach {engine.NAME}: {describe(error)}") from None
        except (LookupError, TypeError, ValueError, msgspec.DecodeError) as error:
            raise Unavailable(f"cannot read {engine.NAME}'s answer: {describe(error)}") from None

    def _check_chunk(self, chunk: Json, manifest: Manifest, seen: int) -> None:
        if "error" in chunk:
            raise Unavailable(f"the engine failed: {str(chunk['error'])[:300]}")
        # While the engine drains, nothing is loaded, and its requests finish on the old weights.
        loaded = self._loaded()
        is_switched = loaded is not manifest and (loaded is not None or not self._drains)
        if is_switched or self._dialect.finish(chunk) == "abort":
            raise Unavailable("the engine is changing its weights")
        if self._dialect.labels(chunk) - {label_of(manifest)}:
            kind = _Mislabelled if seen else Unavailable
            raise kind("the engine answered from other weights than we loaded")


def _rows(job: Generation, prompts: list[list[int]], texts: "Texts") -> list[_Row]:
    rows = []
    for number, given in enumerate(job.resume or [[]] * (job.n * len(prompts))):
        if given is not None:
            prompt = prompts[number // job.n]
            limit, choice = texts.limit(job, prompt), texts.choice(job, number, prompt)
            if len(given) >= limit > 0 or any(
                choice.add(Token(t), is_last=False).finish for t in given
            ):
                raise BadInput("resume has a choice that has already ended")
            rows.append(_Row(choice, prompt, list(given), limit))
    return rows


def _add(row: _Row, batch: list[Drawn], job: Generation, texts: "Texts") -> list[Piece]:
    pieces: list[Piece] = []
    for drawn in batch:
        token = Token(drawn.id)
        if job.top_count is not None:
            token = texts.token(drawn.id, drawn.logprob)
            best = sorted(drawn.top.items(), key=lambda pair: -pair[1])[: job.top_count]
            token.top = [texts.token(*pair) for pair in best]
        row.made.append(drawn.id)
        pieces.append(row.choice.add(token, is_last=len(row.made) == row.limit))
        if pieces[-1].finish:
            row.is_done = True
            break
    return pieces
