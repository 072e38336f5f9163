"""What the gateway needs to know of the run's versions, from its own view of the home."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import trio
from cachetools import LRUCache
from msgspec.structs import replace

from pulse_p2p.api.backend import Json, version_fields
from pulse_p2p.api.files import SmallFiles
from pulse_p2p.api.grammars.masks import BYTES, Grammars
from pulse_p2p.api.replay import Mixture
from pulse_p2p.api.requests import Generation, Question
from pulse_p2p.errors import BadInput, PulseError, Unavailable, describe
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.rollouts.core.policy import Run, Version
from pulse_p2p.rollouts.core.transcript import Limits, prompt_ids
from pulse_p2p.store.home import Home
from pulse_p2p.weights.files import CONFIG, json_object

_MAX_CONFIGS = 16


class Versions:
    def __init__(self, path: Path) -> None:
        self.home = Home(path)
        self._seen: object = None
        self._limits = LRUCache[bytes, Limits](_MAX_CONFIGS)  # by the id of a version's small files
        self._reading = trio.Lock()
        self._small_files, self._can_tokenize = SmallFiles(path), bool(find_spec("transformers"))
        self._grammars = Grammars(lambda: BYTES)

    def news(self) -> Run | None:
        """How the run stands, if that has changed since the last call."""
        home = self.home
        with suppress(PulseError):  # the node says what is wrong with the home
            home.refresh()
        ledger = home.ledger
        if (seen := (ledger.epoch, ledger.head, len(ledger.line), home.guests)) == self._seen:
            return None
        self._seen, limits, unknown = seen, dict(self._limits), Limits()
        line = {
            version: Version(each.weights_id, each.step, limits.get(each.files_id, unknown))
            for version, each in ledger.line.items()
        }
        return Run(home.run, line, home.guests, ledger.ending)

    def card(self) -> Json:
        if not (head := self.home.ledger.head):
            raise Unavailable("no version has been published")
        context = self._limits.get(head.files_id, Limits()).context
        return version_fields(head) | {"max_model_len": context}

    def must_read_for(self, request: Generation) -> bool:
        """Whether `read_limits` or `tokenized` may have something to do for it."""
        return bool(self._unread or request.grammar or None in prompt_ids(request))

    @property
    def _unread(self) -> Manifest | None:
        newest = self.home.newest_held()
        return newest if newest and newest.files_id not in self._limits else None

    async def read_limits(self) -> None:
        """From the newest version's config. After a failure, the next call tries again."""
        if newest := self._unread:
            async with self._reading:
                with suppress(PulseError, OSError):
                    if newest.files_id not in self._limits:
                        files = await trio.to_thread.run_sync(self._small_files.files, newest)
                        self._limits[newest.files_id] = _limits_in(files.get(CONFIG, b"{}"))
                        self._seen = None

    async def tokenized(self, request: Generation) -> Generation:
        """The request with its prompts' ids, so that no volunteer can answer another prompt.

        Without transformers or a version, the volunteers tokenize it. A grammar is tried here too,
        since a volunteer's refusal never blames the client.
        """
        manifest = self.home.ledger.line.get(-1 if request.version is None else request.version)
        if not (manifest and self.home.holds(manifest)):
            manifest = self.home.newest_held()
        grammar = request.grammar
        if (grammar or None in prompt_ids(request)) and manifest and self._can_tokenize:
            return await trio.to_thread.run_sync(self._tokenized, request, manifest)
        if grammar:
            await trio.to_thread.run_sync(self._grammars.open, grammar)
        return request

    async def answer(self, question: Question) -> Json:
        """The tokenizer's routes are answered here, since a volunteer's word could be false."""
        if not self._can_tokenize:
            raise BadInput("to tokenize, the gateway needs transformers: pip install transformers")
        manifest = self.home.require(question.version)
        texts = await trio.to_thread.run_sync(self._small_files.texts, manifest)
        return await trio.to_thread.run_sync(texts.answer, question)

    def _tokenized(self, request: Generation, manifest: Manifest) -> Generation:
        try:
            texts = self._small_files.texts(manifest)
        except (PulseError, OSError) as error:  # the version's fault, and not the client's
            raise Unavailable(f"cannot read the run's tokenizer: {describe(error)}") from None
        for number, prompt in enumerate(prompts := texts.prompts(request)):
            texts.limit(request, prompt)  # these two raise if the model cannot do the request
            texts.choice(request, number * request.n, prompt)
        texts.grammar(request)
        return replace(request, prompt_ids=prompts) if None in prompt_ids(request) else request


def _limits_in(data: bytes) -> Limits:
    config: Json = {}
    with suppress(BadInput):  # then no volunteer can load the version either
        config = json_object(data, CONFIG)
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    context = config.get("max_position_embeddings", config.get("n_positions"))
    stated = {"vocab_size": config.get("vocab_size"), "context": context}
    sizes = {name: n for name, n in stated.items() if isinstance(n, int) and n > 0}
    return Limits(**sizes, mixture=Mixture.of(config))
