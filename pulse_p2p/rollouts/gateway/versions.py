"""What the gateway needs to know of the run's versions, from its own view of the home."""

from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import trio

from pulse_p2p.api.backend import Json, version_fields
from pulse_p2p.api.files import SmallFiles
from pulse_p2p.api.requests import Question
from pulse_p2p.errors import BadInput, PulseError, Unavailable
from pulse_p2p.model.differences import CONFIG
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.rollouts.core.transcript import Limits
from pulse_p2p.store.home import Home
from pulse_p2p.weights.files import json_object

_MAX_CONFIGS = 16


class Versions:
    def __init__(self, path: Path) -> None:
        self.home = Home(path)
        self._seen: object = None
        self._limits: dict[bytes, Limits] = {}  # by the id of a version's small files
        self._small_files = SmallFiles(path)

    def news(self) -> dict[int, bytes] | None:
        """The weights id of each version, if they have changed since the last call."""
        ledger = self.home.ledger
        with suppress(PulseError):  # the node says what is wrong with the home
            self.home.refresh()
        if (seen := (ledger.epoch, ledger.head, len(ledger.line))) == self._seen:
            return None
        self._seen = seen
        return {version: manifest.weights_id for version, manifest in ledger.line.items()}

    def card(self) -> Json:
        if not (head := self.home.ledger.head):
            raise Unavailable("no version has been published")
        limits = self._limits.get(head.files_id, Limits())
        context = None if limits.context == Limits().context else limits.context
        return version_fields(head) | {"max_model_len": context}

    def lack(self, manifests: Iterable[Manifest]) -> bool:
        """Whether one of these is newer than all that the home holds."""
        newest = self.home.newest_held()
        return any(not newest or manifest.version > newest.version for manifest in manifests)

    def limits(self, manifest: Manifest) -> Limits:
        return self._limits.get(manifest.files_id, Limits())

    async def read_limits(self) -> None:
        """From the newest version's config, unless an earlier one had the same files."""
        if (newest := self.home.newest_held()) and newest.files_id not in self._limits:
            self._limits[newest.files_id] = await trio.to_thread.run_sync(self._read_limits, newest)
            if len(self._limits) > _MAX_CONFIGS:
                del self._limits[next(iter(self._limits))]

    async def answer(self, question: Question) -> Json:
        """The tokenizer's routes are answered here, since a volunteer's word could be false."""
        if not find_spec("transformers"):
            raise BadInput("to tokenize, the gateway needs transformers: pip install transformers")
        manifest = self.home.require(question.version)
        texts = await trio.to_thread.run_sync(self._small_files.texts, manifest)
        return await trio.to_thread.run_sync(texts.answer, question)

    def _read_limits(self, manifest: Manifest) -> Limits:
        config: Json = {}
        with suppress(PulseError, OSError):
            config = json_object(self._small_files.files(manifest).get(CONFIG, b"{}"), CONFIG)
        if isinstance(config.get("text_config"), dict):
            config = config["text_config"]
        stated = config.get("vocab_size"), config.get("max_position_embeddings")
        pairs = zip(stated, Limits(), strict=True)
        return Limits(*(n if isinstance(n, int) and n > 0 else usual for n, usual in pairs))
