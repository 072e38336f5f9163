"""One request on its way through the model: its rows, the tokens drawn for them, and its events."""

import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from pulse_p2p.api.backend import Event, Piece, Start, Token
from pulse_p2p.api.replay import Experts
from pulse_p2p.api.requests import Generation, Question
from pulse_p2p.api.sampling import Sampler, Turn
from pulse_p2p.api.text import Choice
from pulse_p2p.api.tokenizer import Texts
from pulse_p2p.engines.builtin.rows import Reuse, Row
from pulse_p2p.engines.builtin.runner import Runner
from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.weights.precision import Precision

Outcome = Event | Exception | None  # None or an exception comes last


class Loaded(NamedTuple):
    manifest: Manifest
    texts: Texts
    context: int  # the model's, or less if the cache is smaller
    lacks: frozenset[str]  # names from `Generation.needs`
    precision: Precision


def check_version(request: Generation | Question, served: Manifest) -> None:
    if request.version not in (None, served.version):
        is_routed = isinstance(request, Generation) and request.for_gateway
        kind = Unavailable if is_routed else BadInput  # another volunteer may have the version
        raise kind(f"version {request.version} was asked for, but {served.version} is served")
    if isinstance(request, Generation) and served.version < (request.min_version or 0):
        raise Unavailable(f"min_version is {request.min_version}, but {served.version} is served")


def _reuse(request: Generation) -> Reuse | None:
    """A gateway and direct clients share nothing, or one could time the other's prompts.

    A prefix rounds differently from a fresh reading, so a direct request that must be repeatable
    takes none. Nor does one that scores its prompt, since that is read whole in any case.
    """
    is_repeatable = not request.for_gateway and (request.is_greedy or request.seed is not None)
    if is_repeatable or request.prompt_top_count is not None:
        return None
    allows_lag = request.for_gateway and request.version is None
    scope = request.for_gateway, request.cache_salt
    return Reuse(scope, request.min_version if allows_lag else None)


class Task:
    """Made on any thread, which tokenizes the request. Then it belongs to the model's thread."""

    def __init__(
        self, request: Generation, loaded: Loaded, send: Callable[[Outcome], None]
    ) -> None:
        self.request, self._send = request, send
        self.is_over = False
        self._named: Manifest | None = None  # by the last `Start`
        self._prepare(loaded)
        self.queued_at = time.monotonic()

    def _prepare(self, loaded: Loaded) -> None:
        request, texts = self.request, loaded.texts
        self._texts, self._sampler = texts, Sampler(request, texts)
        self._prompts = [list(prompt) for prompt in texts.prompts(request)]
        # A gateway would not believe a reply that was cut short by our own limit.
        context = texts.context if request.for_gateway else loaded.context
        is_exact = request.is_greedy and not request.for_gateway
        self.rows: dict[Row, list[Choice]] = {}  # those that have not ended
        row, reuse = None, _reuse(request)
        for choice, prompt, made, _ in texts.open_choices(request, self._prompts):
            is_same = row is not None and row.prompt is prompt and row.made == made
            if row is None or not (is_same and request.is_greedy):  # greedy choices share a row
                row = Row(prompt, made, request.limit(len(prompt), context), is_exact, reuse)
            self.rows.setdefault(row, []).append(choice)
        if loaded.lacks and (lacking := request.needs & loaded.lacks):
            remedy = "if its back end is llama.cpp, start it with --backend torch"
            raise BadInput(f"this server cannot give {min(lacking)} of this model; {remedy}")
        shows_prompts = request.echoes or request.prompt_logprobs is not None
        is_new = not any(request.resume or [])
        self._unshown = set(map(id, self._prompts)) if shows_prompts and is_new else set()

    @property
    def has_started(self) -> bool:
        return self._named is not None

    def reads_alike(self, texts: Texts) -> bool:
        """Whether another version's files give this request the same prompts and limits."""
        try:
            return texts is self._texts or (
                texts.prompts(self.request) == self._prompts
                and all(texts.limit(self.request, row.prompt) == row.limit for row in self.rows)
            )
        except BadInput:
            return False

    def refresh(self, loaded: Loaded) -> None:
        """Call this before the task starts, since the version may have changed while it waited."""
        check_version(self.request, loaded.manifest)
        if loaded.texts is not self._texts:
            self._prepare(loaded)

    def announce(self, loaded: Loaded) -> None:
        """Call this before a version reads any of the task's rows."""
        if self._named is None:
            for row in self.rows:
                row.told = ((loaded.manifest.version, 0),)
        if self._named is not loaded.manifest:
            self._named, self._texts = loaded.manifest, loaded.texts
            self._send(Start.of(loaded.manifest, self._prompts, loaded.precision))

    def must_show(self, prompt: list[int]) -> bool:
        return id(prompt) in self._unshown

    def show(self, prompt: list[int], logits: Iterable[torch.Tensor]) -> None:
        """Send a prompt back, with its scores if they are wanted. Only then is `logits` read."""
        self._unshown.remove(id(prompt))
        text, tokens = self._texts.echo(self.request, prompt), self._sampler.score(prompt, logits)
        choices = [each for row in self.rows if row.prompt is prompt for each in self.rows[row]]
        self._send([Piece(choice.number, text, tokens, is_prompt=True) for choice in choices])

    def skip(self, row: Row) -> None:
        """End a row that may have no tokens."""
        row.is_done = True
        self._give([Piece(choice.number, "", [], "length") for choice in self.rows[row]])

    def turns(self, ready: Container[Row]) -> Iterator[tuple[Turn, list[Row]]]:
        """For each prompt, those of its rows that are ready for a token."""
        by_prompt: dict[int, list[Row]] = defaultdict(list)
        for row in filter(ready.__contains__, self.rows):
            by_prompt[id(row.prompt)].append(row)
        for rows in by_prompt.values():
            made = {self.rows[row][0].number: row.made for row in rows}
            yield Turn(self._sampler, rows[0].prompt, made), rows

    def advance(self, tokens: Mapping[Row, Token], runner: Runner) -> int:
        """Add to this task's rows the tokens that were drawn for them. Returns how many."""
        pieces: list[Piece] = []
        for row in filter(tokens.__contains__, self.rows):
            token = tokens[row]
            if self.request.return_routed_experts:
                token.experts = self._experts(row, runner)
            row.made.append(token.id)
            read_by = row.tell()
            for choice in self.rows[row]:
                pieces.append(piece := choice.add(token, is_last=len(row.made) == row.limit))
                piece.read_by, row.is_done = read_by, piece.finish is not None
            row.has_finished = row.is_done
        if pieces:
            self._give(pieces)
        return len(pieces)

    def end(self, error: Exception | None = None) -> None:
        if not self.is_over:
            for row in self.rows:
                row.is_done = True
            self.is_over, self.rows = True, {}
            self._send(error)

    def _experts(self, row: Row, runner: Runner) -> Experts:
        assert runner.experts and self._texts.mixture
        count = self.request.expert_rows(len(row.prompt), len(row.made))
        return Experts(self._texts.mixture, runner.experts(row, count).tobytes())

    def _give(self, pieces: list[Piece]) -> None:
        self._send(pieces)
        self.rows = {row: choices for row, choices in self.rows.items() if not row.is_done}
        if not self.rows:
            self.end()
