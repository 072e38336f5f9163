"""One job on its way through the model."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pulse_p2p.api.backend import Event, Piece, Start, Token
from pulse_p2p.api.requests import Generation, Question
from pulse_p2p.api.sampling import Sampler
from pulse_p2p.api.text import Choice
from pulse_p2p.api.tokenizer import Texts
from pulse_p2p.engines.builtin.plain import Row
from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.protocols.records.signed import Manifest

Outcome = Event | Exception | None  # None or an exception comes last


class _Output(NamedTuple):
    """What a row is generating."""

    prompt_number: int
    choices: list[Choice]  # greedy choices are all the same, so they share a row


def check_version(request: Generation | Question, served: Manifest) -> None:
    if request.version not in (None, served.version):
        raise BadInput(f"version {request.version} was asked for, but {served.version} is served")
    if isinstance(request, Generation) and served.version < (request.min_version or 0):
        raise Unavailable(f"min_version is {request.min_version}, but {served.version} is served")


class Task:
    """Made on any thread, which tokenizes the job. After that it belongs to the model's thread."""

    def __init__(self, job: Generation, texts: Texts, send: Callable[[Outcome], None]) -> None:
        self.job, self._send = job, send
        self.has_started = self.is_over = False
        self.running: list[Row] = []
        self._read(texts)
        self.queued_at = time.monotonic()

    def _read(self, texts: Texts) -> None:
        job, self._texts, self._sampler = self.job, texts, Sampler(self.job, texts)
        self._prompts = texts.prompts(job)
        self._limits = [texts.limit(job, prompt) for prompt in self._prompts]
        if job.resume is not None and len(job.resume) != job.n * len(self._prompts):
            raise BadInput("resume must have one entry for each choice")
        self._outputs: dict[Row, _Output] = {}
        self._unread = set() if any(job.resume or []) else set(range(len(self._prompts)))
        self.waiting = deque(rows for n in range(len(self._prompts)) for rows in self._groups(n))

    def _groups(self, prompt_number: int) -> list[list[Row]]:
        """A prompt's rows, grouped by the tokens that they start with."""
        job, prompt, limit = self.job, self._prompts[prompt_number], self._limits[prompt_number]
        groups: dict[tuple[int, ...], list[Row]] = {}
        for number in range(prompt_number * job.n, (prompt_number + 1) * job.n):
            if (given := job.resume[number] if job.resume else []) is None:
                continue
            choice = self._texts.choice(job, number, prompt)
            again = (choice.add(Token(t), is_last=at == limit) for at, t in enumerate(given, 1))
            if any(piece.finish for piece in again):
                raise BadInput("resume has a choice that has already ended")
            rows = groups.setdefault(tuple(given), [])
            if not (rows and job.is_greedy):
                rows.append(Row(prompt + given))
            self._outputs.setdefault(rows[-1], _Output(prompt_number, [])).choices.append(choice)
        return list(groups.values())

    @property
    def is_repeatable(self) -> bool:
        """Whether a client may expect the same reply again."""
        return (self.job.is_greedy or self.job.seed is not None) and not self.job.for_gateway

    @property
    def wants_room(self) -> bool:
        """Prompts take turns if the reply should be repeatable, since batching changes rounding."""
        return bool(self.waiting) and not (self.is_repeatable and self.running)

    @property
    def scores_prompts(self) -> bool:
        return bool(self._unread) and (self.job.echoes or self.job.prompt_logprobs is not None)

    def start(self, manifest: Manifest, texts: Texts) -> None:
        check_version(self.job, manifest)
        if texts is not self._texts:  # the tokenizer changed while this waited
            self._read(texts)
        self.has_started = True
        self._send(Start.of(manifest, self._prompts))
        self._end_if_done()

    def go_on(self, manifest: Manifest) -> None:
        """The weights have changed. Rows keep their cache, unless a gateway may check them.

        It could not check a token that two versions had a part in, so those rows are read again.
        """
        self._send(Start.of(manifest, self._prompts))
        while self.job.for_gateway and self.running:
            old = self.running.pop()
            new, old.is_done = Row(old.tokens[:]), True
            self._outputs[new] = self._outputs.pop(old)
            self.waiting.appendleft([new])

    def next_rows(self, model: Any) -> list[Row]:
        """Begin the next prompt. There are no rows to run if it only had to be scored."""
        rows = self.waiting.popleft()
        prompt_number = self._outputs[rows[0]].prompt_number
        numbers = [choice.number for row in rows for choice in self._outputs[row].choices]
        if self.scores_prompts and prompt_number in self._unread:
            prompt = self._prompts[prompt_number]
            text, tokens = self._texts.echo(self.job, prompt), self._sampler.score(model, prompt)
            self._send([Piece(number, text, tokens, is_prompt=True) for number in numbers])
        self._unread.discard(prompt_number)
        if not self._limits[prompt_number]:
            self._send([Piece(number, "", [], "length") for number in numbers])
            rows = []
        self.running += rows
        self._end_if_done()
        return rows

    def advance(self, logits: dict[Row, torch.Tensor]) -> int:
        """Add a token to each of this task's rows that has logits. Returns how many were made."""
        by_prompt: dict[int, list[Row]] = {}
        for row in self.running:
            if row in logits:
                by_prompt.setdefault(self._outputs[row].prompt_number, []).append(row)
        pieces: list[Piece] = []
        for number, rows in by_prompt.items():
            prompt, end = self._prompts[number], len(self._prompts[number]) + self._limits[number]
            made = {self._outputs[r].choices[0].number: r.tokens[len(prompt) :] for r in rows}
            tokens = self._sampler.pick(torch.stack([logits[row] for row in rows]), prompt, made)
            for row, token in zip(rows, tokens, strict=True):
                row.tokens.append(token.id)
                is_last = len(row.tokens) == end
                pieces += [each.add(token, is_last=is_last) for each in self._outputs[row].choices]
                row.is_done = pieces[-1].finish is not None
        if pieces:
            self._send(pieces)
            self.running = [row for row in self.running if not row.is_done]
            self._end_if_done()
        return len(pieces)

    def end(self, error: Exception | None = None) -> None:
        if not self.is_over:
            for row in self.running:
                row.is_done = True
            self.is_over, self.running, self.waiting = True, [], deque()
            self._send(error)

    def _end_if_done(self) -> None:
        if not (self.running or self.waiting):
            self.end()
