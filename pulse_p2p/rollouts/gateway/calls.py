"""A client's request, and each volunteer's attempt at it."""

import base64
import secrets
import time
from collections.abc import Callable

import msgspec
import trio
from msgspec.structs import replace

from pulse_p2p.api.backend import Event, Piece, Start
from pulse_p2p.api.requests import Chat, Generation
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.rollouts.core.events import Submitted
from pulse_p2p.rollouts.core.transcript import Transcript, choice_count, scores_prompts
from pulse_p2p.rollouts.gateway.evidence import Case


class Call:
    """With `needs_logprobs` every job asks for them, so a volunteer cannot tell which are checked.

    All its jobs have one seed. Another volunteer would draw the same tokens, so one that hangs up
    on a draw that it dislikes gains nothing.
    """

    def __init__(
        self, job: Generation, send: Callable[[Event], None], *, needs_logprobs: bool
    ) -> None:
        self.send = send
        self.ended = trio.Event()
        self.error: Exception | None = None
        self.is_streamed = job.stream and not scores_prompts(job)  # an echo cannot be resumed
        self._sent: list[list[int] | None] = [[] for _ in range(choice_count(job))]
        seed = secrets.randbits(63) if job.seed is None else job.seed
        self._job = replace(job, seed=seed, for_gateway=True, user="", model="")
        if isinstance(job, Chat):
            self._job = replace(self._job, metadata={}, logprobs=job.logprobs or needs_logprobs)
        elif needs_logprobs and job.top_count is None:
            self._job = replace(self._job, logprobs=0)

    def submitted(self, number: int) -> Submitted:
        job, sequences = self._job, len(self._sent)
        return Submitted(
            number, sequences, job.max_tokens, self.is_streamed, job.min_version, job.version
        )

    def rest(self, min_version: int) -> Generation:
        """The job that makes what the client does not have yet."""
        resume = [ids if ids is None else ids[:] for ids in self._sent]
        is_begun = any(ids != [] for ids in resume)
        return replace(self._job, min_version=min_version, resume=resume if is_begun else None)

    def give(self, pieces: list[Piece]) -> None:
        if self.is_streamed:
            for piece in pieces:
                if piece.finish:
                    self._sent[piece.choice] = None
                elif (ids := self._sent[piece.choice]) is not None:
                    ids += [token.id for token in piece.tokens]
        self.send(pieces)

    def end(self, error: Exception | None = None) -> None:
        self.error = error
        self.ended.set()


class Attempt:
    """If it `is_held`, the client gets nothing of it until it is released."""

    def __init__(self, call: Call, worker: str, min_version: int, *, is_held: bool) -> None:
        self.call, self.worker, self.is_held = call, worker, is_held
        job = call.rest(min_version)
        self.transcript = Transcript(job, msgspec.json.encode(job))
        self.is_running = True
        self.received = bytearray()
        self.events: list[Event] = []  # that the client does not have yet
        self.manifests: list[Manifest] = []  # one for each `Start`
        self.receipt: bytes | None = None
        self._start: Start | None = None  # that of the next pieces
        self._is_announced = False

    @property
    def is_seeded(self) -> bool:
        """An engine samples in its own way, and says so."""
        return not (start := self.transcript.start) or start.fields.get("seeded") is not False

    def begin(self, start: Start, manifest: Manifest) -> None:
        """The step comes from the manifest, and not from the volunteer."""
        self.manifests.append(manifest)
        self.events.append(replace(start, step=manifest.step))

    def pass_on(self, *, is_checked: bool = False) -> None:
        """Give the client all that has arrived, but the reply's end only once it is signed."""
        fields: dict[str, object] = {"worker": self.worker, "checked": is_checked}
        if not self.is_seeded:
            fields["engine"] = True
        if self.call.is_streamed:
            self._give(len(self.events) - self.transcript.is_over, fields)
        if self.receipt:
            fields["receipt"], self._is_announced = base64.b64encode(self.receipt).decode(), False
            self._give(len(self.events), fields)

    def case(self, reason: str) -> Case:
        job, reply = self.transcript.data.decode(), bytes(self.received)
        return Case(1, self.worker, reason, time.time(), job, reply, self.receipt)

    def _give(self, count: int, fields: dict[str, object]) -> None:
        """Pieces go in as few lists as they can, since each list is one write to the client."""
        pieces: list[Piece] = []
        for event in self.events[:count]:
            if isinstance(event, Start):
                self._flush(pieces, fields)
                pieces, self._start, self._is_announced = [], event, False
            else:
                pieces += event
        self._flush(pieces, fields)
        del self.events[:count]

    def _flush(self, pieces: list[Piece], fields: dict[str, object]) -> None:
        if pieces:
            if not self._is_announced:
                assert self._start
                self.call.send(replace(self._start, fields=dict(fields)))
                self._is_announced = True
            self.call.give(pieces)
