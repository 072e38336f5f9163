"""A job's reply as it travels, and the rules that it must keep.

This is the one validator of replies. A gateway gives its client only events that have passed here.
A volunteer applies the same rules before it sends anything, so that a fault in its model or engine
costs it one job and not its good name.
"""

import math
import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple, SupportsBytes

import msgspec
from blake3 import blake3
from nacl.signing import SigningKey

from pulse_p2p.api.backend import LEAST_LOGPROB, Event, Piece, Start, Token
from pulse_p2p.api.replay import MAX_MASK_IDS, Mixture, unpack_mask
from pulse_p2p.api.requests import BadField, Chat, Completion, Generation
from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records.addresses import peer_id_from_key
from pulse_p2p.protocols.records.signed import Epoch, Receipt, check_signature, parse, sign
from pulse_p2p.weights.precision import Precision

MAX_REPLY_BYTES = 256 << 20
ENGINE_FIELDS = {"seeded": False}  # in the `Start` of a volunteer that has a sampler of its own
_SLACK_BYTES = 128 << 10  # for a chat template's tokens, and a tool call that comes all at once
_TOKEN_BYTES = 512  # on average, for each token and for each of its alternatives
_ID_BYTES = 5  # the most that msgpack takes for a token id
_MASK_BYTES = 1 << 20  # a mask takes at most a byte for each token in the vocabulary
_EXPERT_BYTES = 4096  # for each token that is read, while the model's layers are not known
_UNKNOWN_SIZE = 2**31
_MAX_LOGPROB = 1e-3  # zero, rounded
_LENGTH = struct.Struct("!I")

_encode_event = msgspec.msgpack.Encoder().encode
_decode_event = msgspec.msgpack.Decoder(Event).decode
_decode_job = msgspec.json.Decoder(Completion | Chat).decode


class Limits(NamedTuple):
    """A model's, as far as its config is known."""

    vocab_size: int = _UNKNOWN_SIZE
    context: int | None = None
    mixture: Mixture | None = None

    def check(self, request: Generation) -> None:
        """Raises if the model cannot do a request."""
        prompts = [ids for ids in prompt_ids(request) if ids is not None]
        for ids in prompts:
            if not ids:
                raise BadField("prompt", "the prompt is empty")
            if self.context:
                request.limit(len(ids), self.context)
            is_dense = self.vocab_size != _UNKNOWN_SIZE and not self.mixture
            request.check_experts(len(ids), is_mixture=not is_dense)
        if not all(map(self.has, (*prompts, list(request.logit_bias), request.stop_token_ids))):
            raise BadInput(f"token ids must be from 0 to {self.vocab_size - 1}")

    def has(self, ids: Sequence[int]) -> bool:
        return not ids or (min(ids) >= 0 and max(ids) < self.vocab_size)


def read_job(data: bytes) -> Generation:
    """A job can only be a completion or a chat of text, so it names no route and no URL."""
    try:
        request: Generation = _decode_job(data)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"the job is not one that this release can do: {error}") from None
    return request


def run_label(run: bytes) -> bytes:
    """What a receipt calls its run. Receipts are passed around, and the id would make an invite."""
    return blake3(run, derive_key_context="pulse-p2p receipt").digest()


def prompt_ids(request: Generation) -> Sequence[list[int] | None]:
    """The ids of each prompt, or None for text that nobody has tokenized yet."""
    given = request.prompts if isinstance(request, Completion) else [""]
    return request.prompt_ids or [None if isinstance(each, str) else each for each in given]


def scores_prompts(request: Generation) -> bool:
    return request.echoes or request.prompt_logprobs is not None


def framed(event: Event) -> bytes:
    body = _encode_event(event)
    return _LENGTH.pack(len(body)) + body


def split_events(reply: bytearray, at: int = 0) -> Iterator[tuple[Event, int]]:
    """Each whole event from an offset on, with the offset at which it ends."""
    while len(reply) >= (begin := at + _LENGTH.size):
        if (at := begin + _LENGTH.unpack_from(reply, at)[0]) > len(reply):
            return
        try:
            event: Event = _decode_event(reply[begin:at])
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise BadInput(f"its reply is malformed: {error}") from None
        yield event, at


class Transcript:
    """`data` is `asked` as it was sent. Every method raises `BadInput` if a rule is broken."""

    def __init__(self, asked: Generation, data: bytes, limits: Limits) -> None:
        self.asked, self.data, self.limits = asked, data, limits
        self.received = bytearray()  # a tenth of the size of the events that it decodes to
        self.start: Start | None = None  # the first
        self.version = -1  # of the latest `Start`
        self.token_count = 0
        self._prompts = prompt_ids(asked)
        given = asked.resume or [[]] * (asked.n * len(self._prompts))
        self._ids = [array("I") for _ in given]
        # How many tokens each choice has, until it ends.
        self.open = {choice: len(ids) for choice, ids in enumerate(given) if ids is not None}
        self._unscored = set(self.open) if scores_prompts(asked) else set()
        self._top_count = asked.top_count
        self._prompt_top_count = max(asked.prompt_top_count or 0, asked.top_count or 0)
        self._token_bytes = _TOKEN_BYTES * (1 + self._prompt_top_count)
        self._mixture, self._mask_ids = limits.mixture, 0
        self._expert_bytes = limits.mixture.row_bytes if limits.mixture else _EXPERT_BYTES
        if asked.return_routed_experts:
            self._token_bytes += self._expert_bytes
        if asked.return_sampling_mask:
            self._token_bytes += min(limits.vocab_size, _MASK_BYTES)
        self._room_bytes = _SLACK_BYTES + 8 * len(data) + len(given) * self._token_bytes
        self._size_bytes = self._read_bytes = 0
        self._hash = blake3()

    @property
    def is_engine(self) -> bool:
        return self.start is not None and self.start.fields == ENGINE_FIELDS

    @property
    def precision(self) -> Precision:
        return self.start.precision if self.start else Precision.FULL

    def write(self, event: Event) -> bytes:
        """The volunteer's way to add to the reply."""
        self._add(event)
        self._count(data := framed(event))
        return data

    def read(self, data: bytes) -> list[Event]:
        """The gateway's way. It returns the events that these bytes complete."""
        self.received += data
        events = []
        for event, end in split_events(self.received, self._read_bytes):
            self._add(event)
            self._read_bytes = end
            events.append(event)
        self._count(data)
        return events

    def sign(self, identity: SigningKey, epoch: Epoch, time_ms: int) -> Receipt:
        receipt = self._receipt(run_label(epoch.run), epoch.epoch, time_ms, identity.verify_key)
        return sign(receipt, identity)

    def check_receipt(self, raw: bytes, label: bytes, volunteer: str) -> None:
        given = parse(raw)
        if not isinstance(given, Receipt) or peer_id_from_key(given.worker) != volunteer:
            raise BadInput("its reply has no receipt in its own name")
        check_signature(given, given.worker)
        expected = self._receipt(label, given.epoch, given.time_ms, given.worker)
        if given != msgspec.structs.replace(expected, raw=raw):
            raise BadInput("it signed another reply than it sent")

    def _receipt(self, run: bytes, epoch: int, time_ms: int, key: SupportsBytes) -> Receipt:
        if self.open or len(self.received) > self._read_bytes or not self.start:
            raise BadInput("its reply ends before its choices do")
        choices = [ids.tolist() for ids in self._ids]
        return Receipt(
            run=run,
            epoch=epoch,
            time_ms=time_ms,
            worker=bytes(key),
            version=self.start.version,
            weights_id=self.start.weights_id,
            job=digest_of(self.data),
            reply=self._hash.digest(),
            tokens=digest_of(msgspec.json.encode([self.start.prompts, choices])),
        )

    def _count(self, data: bytes) -> None:
        self._hash.update(data)
        self._size_bytes += len(data)
        earned_bytes = self._room_bytes + self.token_count * self._token_bytes
        if self._size_bytes > min(earned_bytes, MAX_REPLY_BYTES):
            raise BadInput("its reply is larger than its tokens can explain")

    def _add(self, event: Event) -> None:
        if not self.open:
            raise BadInput("its reply goes on after its end")
        if isinstance(event, Start):
            self._add_start(event)
        elif not self.start:
            raise BadInput("its reply does not begin by naming a version")
        else:
            for piece in event:
                self._add_piece(piece, self.start.prompts)

    def _add_start(self, start: Start) -> None:
        length = sum(map(len, start.prompts))
        if not self.start:
            self._check_prompts(start.prompts)
            if self.asked.return_routed_experts:
                self._room_bytes += self.asked.n * length * self._expert_bytes
            if scores_prompts(self.asked):
                scored = min(length, len(self.data) + _SLACK_BYTES // 8)
                self._room_bytes += self.asked.n * scored * self._token_bytes
        first = self.start = self.start or start
        if start.prompts != first.prompts:
            raise BadInput("its reply is to other prompts")
        if start.fields != first.fields or start.fields not in ({}, ENGINE_FIELDS):
            raise BadInput("its reply changes or misnames its sampler")
        if start.precision != first.precision:
            raise BadInput("its reply changes its precision")
        if start.version < max(self.version, 0):
            raise BadInput("it went back to an older version within one reply")
        if start is not first and start.version > self.version:
            self._room_bytes += _TOKEN_BYTES + _ID_BYTES * length
        self.version = start.version

    def _check_prompts(self, prompts: list[list[int]]) -> None:
        if len(prompts) != len(self._prompts) or not all(
            ids and given in (None, ids) for given, ids in zip(self._prompts, prompts, strict=True)
        ):
            raise BadInput("its reply is to other prompts")
        if not all(map(self.limits.has, prompts)):
            raise BadInput("its reply has a token that the model lacks")

    def _add_piece(self, piece: Piece, prompts: list[list[int]]) -> None:
        if (count := self.open.get(piece.choice)) is None:
            raise BadInput("its reply adds to a choice that is not open")
        if piece.is_prompt != (piece.choice in self._unscored):
            raise BadInput("its reply has a prompt's scores out of place")
        if (piece.calls or piece.reasoning or piece.finish == "tool_calls") and not (
            isinstance(self.asked, Chat) and self.asked.tools
        ):
            raise BadInput("its reply calls a tool, though it was given none")
        prompt = prompts[piece.choice // self.asked.n]
        if piece.read_by is not None:
            self._check_read_by(piece.read_by, len(prompt) + count)
        if piece.is_prompt:
            self._check_scored_prompt(piece, prompt)
            self._unscored.remove(piece.choice)
            return
        for at, token in enumerate(piece.tokens, count):
            self._check_token(token, self._top_count, is_drawn=True)
            if token.mask or self.asked.return_sampling_mask:
                self._check_mask(token)
            if token.experts or self.asked.return_routed_experts:
                self._check_experts(token, self.asked.expert_rows(len(prompt), at))
            self._ids[piece.choice].append(token.id)
        self.token_count += len(piece.tokens)
        self.open[piece.choice] = count = count + len(piece.tokens)
        self._check_ending(piece, count, len(prompt))
        if piece.finish:
            del self.open[piece.choice]

    def _check_token(self, token: Token, top_count: int | None, *, is_drawn: bool = False) -> None:
        """`top_count` is None if no logprob was asked for."""
        if not is_drawn and (token.mask or token.experts):
            raise BadInput("its reply has a sampling mask or experts out of place")
        if not 0 <= token.id < self.limits.vocab_size:
            raise BadInput("its reply has a token that the model lacks")
        if (logprob := token.logprob) is None:
            is_possible = top_count is None
        else:
            is_possible = LEAST_LOGPROB <= logprob <= _MAX_LOGPROB
        if not is_possible:
            raise BadInput("its reply has a logprob that is missing or impossible")
        if not (0 <= token.offset <= MAX_REPLY_BYTES and 0 <= token.rank <= self.limits.vocab_size):
            raise BadInput("its reply has an offset or a rank that is impossible")
        if token.top:
            if len(token.top) > (top_count or 0):
                raise BadInput("its reply has more alternatives than were asked for")
            for alternative in token.top:
                self._check_token(alternative, 0)

    def _check_mask(self, token: Token) -> None:
        ids = unpack_mask(token.mask)
        if not self.asked.return_sampling_mask or token.id not in ids:
            raise BadInput("its reply has a sampling mask that is not its token's")
        if ids[-1] >= self.limits.vocab_size or (self.asked.is_greedy and ids[1:]):
            raise BadInput("its reply has a sampling mask that is impossible")
        self._mask_ids += len(ids)
        if self._mask_ids > MAX_MASK_IDS:
            raise BadInput("its reply has larger sampling masks than are allowed")

    def _check_experts(self, token: Token, row_count: int) -> None:
        if not (self.asked.return_routed_experts and (experts := token.experts)):
            raise BadInput("its reply has experts that are missing or were not asked for")
        mixture = self._mixture = self._mixture or experts.mixture
        is_shaped = experts.mixture == mixture and len(experts.ids) == row_count * mixture.row_bytes
        if not (
            is_shaped
            and row_count
            and 0 <= experts.rows.min() <= experts.rows.max() < mixture.count
        ):
            raise BadInput("its reply has experts that the model lacks")

    def _check_scored_prompt(self, piece: Piece, prompt: list[int]) -> None:
        is_scored = self.asked.prompt_top_count is not None
        if piece.finish or piece.stop_reason is not None:
            raise BadInput("its reply ends for a reason that is not true")
        if (is_scored or piece.tokens) and [token.id for token in piece.tokens] != prompt:
            raise BadInput("its reply is to other prompts")
        for at, token in enumerate(piece.tokens):  # nothing predicts the first
            self._check_token(token, self._prompt_top_count if at and is_scored else None)

    def _check_read_by(self, read_by: list[tuple[int, int]], length: int) -> None:
        asked, versions = self.asked, [version for version, _ in read_by]
        bounded = [asked.version or asked.min_version or 0, *versions, self.version]
        if (read_by and bounded != sorted(bounded)) or any(count < 1 for _, count in read_by):
            raise BadInput("its reply builds on a version that the job does not allow")
        if sum(count for _, count in read_by) > length:
            raise BadInput("its reply builds on tokens that it does not have")

    def _check_ending(self, piece: Piece, count: int, prompt_length: int) -> None:
        asked, context = self.asked, self.limits.context
        most = math.inf if asked.max_tokens is None else asked.max_tokens
        if context:
            most = min(most, context - prompt_length)
        if count > most or (count == most and not piece.finish):
            raise BadInput("its reply has more tokens than were asked for")
        if piece.finish == "length":  # an unknown context may have ended anywhere
            is_true = count == most or (bool(piece.tokens) and not context)
        else:
            is_true = not piece.finish or bool(piece.tokens)
        if (reason := piece.stop_reason) is not None:
            is_true &= bool(piece.finish) and reason in (*asked.stops, *asked.stop_token_ids)
        if not is_true:
            raise BadInput("its reply ends for a reason that is not true")
