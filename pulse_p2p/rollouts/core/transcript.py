"""One job and its reply as they travel, and the rules that a reply must keep.

The gateway applies the rules because a reply is untrusted input. A volunteer applies them before it
sends anything, so that a fault in its model or engine costs it one job and not its good name.
"""

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple, SupportsBytes

import msgspec
from blake3 import blake3
from nacl.signing import SigningKey

from pulse_p2p.api.backend import Event, Piece, Start
from pulse_p2p.api.requests import MAX_TOP_LOGPROBS, Chat, Completion, Generation
from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records.addresses import peer_id_from_key
from pulse_p2p.protocols.records.signed import Epoch, Receipt, check_signature, parse, sign
from pulse_p2p.store.home import now_ms

MAX_REPLY_BYTES = 256 << 20
_SLACK_BYTES = 128 << 10  # for a chat template's tokens, and a tool call that comes all at once
_TOKEN_BYTES = 512  # on average, for each token and for each of its alternatives
_MAX_LOGPROB = 1e-3  # zero, rounded
_LENGTH = struct.Struct("!I")

_encode_event = msgspec.msgpack.Encoder().encode
_decode_event = msgspec.msgpack.Decoder(Event).decode
_decode_job = msgspec.json.Decoder(Completion | Chat).decode


class Limits(NamedTuple):
    """A model's, or generous ones while its config is not known."""

    vocab_size: int = 2**31
    context: int = 2**21


def read_job(data: bytes) -> Generation:
    """A job can only be a completion or a chat of text, so it names no route and no URL."""
    try:
        job: Generation = _decode_job(data)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"the job is not one that this release can do: {error}") from None
    return job


def choice_count(job: Generation) -> int:
    return job.n * (len(job.prompts) if isinstance(job, Completion) else 1)


def scores_prompts(job: Generation) -> bool:
    return job.echoes or job.prompt_logprobs is not None


class Transcript:
    """Every method raises `BadInput` for a reply that breaks a rule."""

    def __init__(self, job: Generation, data: bytes) -> None:
        self.job, self.data = job, data
        self._limits = Limits()
        self.start: Start | None = None
        self.token_count = 0
        given = job.resume or [[]] * choice_count(job)
        self._ids: list[list[int]] = [[] for _ in given]
        self._open = {choice: len(ids) for choice, ids in enumerate(given) if ids is not None}
        self._unscored = set(self._open) if scores_prompts(job) else set()
        self._has_logprobs = job.top_count is not None
        self._token_bytes = _TOKEN_BYTES * (1 + max(job.top_count or 0, job.prompt_logprobs or 0))
        self._room_bytes = _SLACK_BYTES + 8 * len(data) + len(given) * self._token_bytes
        self._size_bytes = 0
        self._unread = bytearray()
        self._hash = blake3()

    @property
    def open_count(self) -> int:
        """Of the choices that have not ended."""
        return len(self._open)

    @property
    def is_over(self) -> bool:
        return not self._open

    def write(self, event: Event) -> bytes:
        """The volunteer's way to add to the reply."""
        self._add(event)
        body = _encode_event(event)
        self._count(data := _LENGTH.pack(len(body)) + body)
        return data

    def read(self, data: bytes) -> Iterator[Event]:
        """The gateway's way. It may call `hold_to` after each `Start`."""
        unread, at = self._unread, 0
        unread += data
        while len(unread) >= (begin := at + _LENGTH.size):
            if (end := begin + _LENGTH.unpack_from(unread, at)[0]) > len(unread):
                break
            try:
                event: Event = _decode_event(unread[begin:end])
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                raise BadInput(f"its reply is malformed: {error}") from None
            self._add(event)
            at = end
            yield event
        del unread[:at]
        self._count(data)

    def hold_to(self, limits: Limits) -> None:
        self._limits, prompts = limits, self.start.prompts if self.start else []
        if any(min(ids) < 0 or max(ids) >= limits.vocab_size for ids in prompts):
            raise BadInput("its reply has a token that the model lacks")

    def sign(self, identity: SigningKey, epoch: Epoch) -> Receipt:
        return sign(self._receipt(epoch.run, epoch.epoch, now_ms(), identity.verify_key), identity)

    def check_receipt(self, raw: bytes, run: bytes, worker: str) -> None:
        given = parse(raw)
        if not isinstance(given, Receipt) or peer_id_from_key(given.worker) != worker:
            raise BadInput("its reply has no receipt in its own name")
        check_signature(given, given.worker)
        expected = self._receipt(run, given.epoch, given.time_ms, given.worker)
        if given != msgspec.structs.replace(expected, raw=raw):
            raise BadInput("it signed another reply than it sent")

    def _receipt(self, run: bytes, epoch: int, time_ms: int, worker: SupportsBytes) -> Receipt:
        if self._open or self._unread or not self.start:
            raise BadInput("its reply ends before its choices do")
        return Receipt(
            run=run,
            epoch=epoch,
            time_ms=time_ms,
            worker=bytes(worker),
            version=self.start.version,
            weights_id=self.start.weights_id,
            job=digest_of(self.data),
            reply=self._hash.digest(),
            tokens=digest_of(msgspec.json.encode([self.start.prompts, self._ids])),
        )

    def _count(self, data: bytes) -> None:
        self._hash.update(data)
        self._size_bytes += len(data)
        earned_bytes = self._room_bytes + self.token_count * self._token_bytes
        if self._size_bytes > min(earned_bytes, MAX_REPLY_BYTES):
            raise BadInput("its reply is larger than its tokens can explain")

    def _add(self, event: Event) -> None:
        if not self._open:
            raise BadInput("its reply goes on after its end")
        if isinstance(event, Start):
            if not self.start:
                self._check_prompts(event.prompts)
                self.start = event
        elif not self.start:
            raise BadInput("its reply does not begin by naming a version")
        else:
            for piece in event:
                self._add_piece(piece)

    def _check_prompts(self, prompts: list[list[int]]) -> None:
        job = self.job
        asked = job.prompts if isinstance(job, Completion) else [""]
        if len(prompts) != len(asked) or not all(
            ids and (isinstance(given, str) or given == ids)
            for given, ids in zip(asked, prompts, strict=True)
        ):
            raise BadInput("its reply is to other prompts")
        if scores_prompts(job):
            length = min(sum(map(len, prompts)), len(self.data) + _SLACK_BYTES // 8)
            self._room_bytes += job.n * length * self._token_bytes

    def _add_piece(self, piece: Piece) -> None:
        if (count := self._open.get(piece.choice)) is None:
            raise BadInput("its reply adds to a choice that is not open")
        if piece.is_prompt != (piece.choice in self._unscored):
            raise BadInput("its reply has a prompt's scores out of place")
        if piece.is_prompt:
            self._unscored.remove(piece.choice)
            return
        ids, vocab_size = self._ids[piece.choice], self._limits.vocab_size
        for token in piece.tokens:
            if not 0 <= token.id < vocab_size or len(token.top) > MAX_TOP_LOGPROBS:
                raise BadInput("its reply has a token that the model lacks")
            if self._has_logprobs and (
                token.logprob is None or not -math.inf < token.logprob <= _MAX_LOGPROB
            ):
                raise BadInput("its reply has a logprob that is missing or impossible")
            ids.append(token.id)
        self.token_count += len(piece.tokens)
        self._open[piece.choice] = count = count + len(piece.tokens)
        asked = self.job.max_tokens
        most = self._limits.context if asked is None else asked
        if count > most or (count == most and not piece.finish):
            raise BadInput("its reply has more tokens than were asked for")
        if piece.finish:
            if count < (asked or 0) if piece.finish == "length" else not piece.tokens:
                raise BadInput("its reply ends for a reason that is not true")
            del self._open[piece.choice]
