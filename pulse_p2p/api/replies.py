"""A request's events in OpenAI's shapes: all in one reply, or a chunk for each piece."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from pulse_p2p.api.backend import Finish, Json, Piece, Start, Token, version_fields
from pulse_p2p.api.replay import as_npy, as_packed, unpack_mask
from pulse_p2p.api.requests import Chat, Generation
from pulse_p2p.weights.precision import Precision


@dataclass
class Progress:
    """What a reply knows of one choice."""

    pieces: list[Piece] = field(default_factory=list)  # a stream keeps none, to spare the collector
    has_begun: bool = False
    finish: Finish | None = None
    versions: list[Json] = field(default_factory=list)  # which one made which of its tokens
    token_count: int = 0
    call_count: int = 0  # tool calls that have been sent


class Reply:
    """A chunk names the version that made its token. A whole reply names its first version.

    A stream may move between volunteers. Its `precision` is 8bit from its first such token on.
    """

    def __init__(self, request: Generation, model_name: str, start: Start) -> None:
        self._request, self._first, self._is_chat = request, start, isinstance(request, Chat)
        self._choices = [Progress() for _ in range(request.n * len(start.prompts))]
        self._names_versions = request.return_weight_versions
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head: Json = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": chat_object if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model_name,
        }
        self.restart(start)

    def restart(self, start: Start) -> None:
        self._head |= version_fields(start if self._request.stream else self._first) | start.fields
        if self._head.get("precision") != Precision.EIGHT_BIT:
            self._head["precision"] = start.precision
        self._label = f"v{start.version}-{start.weights_id.hex()}"  # as engines are labelled
        self._names_versions |= start.version != self._first.version

    def add(self, piece: Piece) -> None:
        self._count(piece).pieces.append(piece)

    def chunks(self, pieces: list[Piece]) -> list[Json]:
        return list(map(self._chunk, pieces))

    def last_chunks(self) -> list[Json]:
        wants_usage = self._request.stream_options.include_usage
        return [self._body([], False) | self._usage()] if wants_usage else []

    def whole(self) -> Json | list[Json]:
        body = self._body([self._choice(each.pieces, True) for each in self._choices], True)
        if (top_count := self._request.prompt_top_count) is not None:
            places = [body] if self._has_one_prompt else body["choices"]
            for place, choice in zip(places, self._choices, strict=False):
                scored = choice.pieces[0].tokens
                place["prompt_logprobs"] = _prompt_logprobs(scored, top_count)
        return body | self._usage()

    @property
    def _has_one_prompt(self) -> bool:
        """Whether what concerns the prompt goes at the top of the reply, and not in each choice."""
        return self._is_chat

    def _chunk(self, piece: Piece) -> Json:
        choice = self._count(piece)
        is_first, choice.has_begun = not choice.has_begun, True
        return self._body([self._choice([piece], is_first)], is_first)

    def _count(self, piece: Piece) -> Progress:
        choice = self._choices[piece.choice]
        choice.finish = piece.finish
        if piece.tokens and not piece.is_prompt:
            if not choice.versions or choice.versions[-1]["version"] != self._label:
                choice.versions.append({"version": self._label, "start": choice.token_count})
            choice.token_count += len(piece.tokens)
            choice.versions[-1]["end"] = choice.token_count
        return choice

    def _body(self, choices: list[Json], is_first: bool) -> Json:
        body = {**self._head, "choices": choices}
        if self._has_one_prompt and is_first and self._request.return_token_ids:
            body["prompt_token_ids"] = self._first.prompts[0]
        return body

    def _usage(self) -> Json:
        read = sum(map(len, self._first.prompts))
        made = sum(choice.token_count for choice in self._choices)
        counts = {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}
        return {"usage": counts}

    def _choice(self, pieces: Sequence[Piece], is_first: bool) -> Json:
        last = pieces[-1]
        choice: Json = {"index": last.choice, "finish_reason": last.finish, "logprobs": None}
        choice |= self._content(pieces, is_first)
        if self._request.return_sampling_mask or self._request.return_routed_experts:
            choice |= self._replay(pieces)
        if last.stop_reason is not None:
            choice["stop_reason"] = last.stop_reason
        if last.finish and self._names_versions:
            choice["weight_versions"] = self._choices[last.choice].versions
        return choice

    def _content(self, pieces: Sequence[Piece], is_first: bool) -> Json:
        request, text = self._request, "".join(piece.text for piece in pieces)
        choice: Json = {}
        if self._is_chat:
            choice["delta" if request.stream else "message"] = self._message(pieces, text, is_first)
        else:
            choice["text"] = text
        if request.top_count is not None:
            tokens = [t for p in pieces if request.echoes or not p.is_prompt for t in p.tokens]
            shape = self._chat_logprobs if self._is_chat else self._completion_logprobs
            choice["logprobs"] = shape(tokens)
        if request.return_token_ids:
            choice["token_ids"] = [t.id for p in pieces if not p.is_prompt for t in p.tokens]
            if is_first and not self._is_chat:
                choice["prompt_token_ids"] = self._first.prompts[pieces[0].choice // request.n]
        return choice

    def _replay(self, pieces: Sequence[Piece]) -> Json:
        request, number = self._request, pieces[0].choice
        tokens = [token for piece in pieces if not piece.is_prompt for token in piece.tokens]
        fields: Json = (
            {"sampling_mask": spelt_masks(tokens)} if request.return_sampling_mask else {}
        )
        if each := [token.experts.rows for token in tokens if token.experts]:
            rows = np.concatenate(each)
            read = len(self._first.prompts[number // request.n]) + self._choices[number].token_count
            is_packed = request.return_routed_experts == "packed"
            start = read - 1 - len(rows)  # no expert has read the last token
            fields["routed_experts"] = as_packed(rows, start) if is_packed else as_npy(rows)
        return fields

    def _message(self, pieces: Sequence[Piece], text: str, is_first: bool) -> Json:
        message: Json = {"role": "assistant", "content": text} if is_first else {"content": text}
        if reasoning := "".join(piece.reasoning for piece in pieces):
            message["reasoning"] = reasoning
        choice = self._choices[pieces[0].choice]
        for call in (call for piece in pieces for call in piece.calls):
            entry = {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": call}
            index = {"index": choice.call_count} if self._request.stream else {}
            message.setdefault("tool_calls", []).append(entry | index)
            message["content"] = text or None
            choice.call_count += 1
        return message

    def _name(self, token: Token) -> str:
        return f"token_id:{token.id}" if self._request.return_tokens_as_token_ids else token.text

    def _completion_logprobs(self, tokens: Sequence[Token]) -> Json:
        def alternatives(token: Token) -> Json:
            # Two tokens may be spelt alike. The chosen one wins, and otherwise the likelier.
            top = token.top[: self._request.top_count]
            return {self._name(each): each.logprob for each in (*top, *reversed(top), token)}

        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if t.logprob is None else alternatives(t) for t in tokens],
            "text_offset": [token.offset for token in tokens],
        }

    def _chat_logprobs(self, tokens: Sequence[Token]) -> Json:
        entry = self._entry
        return {"content": [entry(t) | {"top_logprobs": list(map(entry, t.top))} for t in tokens]}

    def _entry(self, token: Token) -> Json:
        spelt = list(token.raw or token.text.encode())
        return {"token": self._name(token), "logprob": token.logprob, "bytes": spelt}


class Asked(NamedTuple):
    """A request as a route has read it, and how that route spells the reply."""

    request: Generation
    reply: Callable[[Generation, str, Start], Reply] = Reply
    abort_id: str | None = None  # None if the client cannot abort it, except by hanging up


def spelt_masks(tokens: Sequence[Token]) -> list[msgspec.Raw]:
    """Each is already JSON, which takes a fifth of the memory of a list."""
    return [msgspec.Raw(msgspec.json.encode(unpack_mask(token.mask))) for token in tokens]


def _prompt_logprobs(tokens: Sequence[Token], top_count: int) -> list[Json | None]:
    def by_id(token: Token) -> Json:
        return {
            str(each.id): {"logprob": each.logprob, "rank": rank, "decoded_token": each.text}
            for rank, each in [(token.rank, token), *enumerate(token.top[:top_count], 1)]
        }

    return [None, *map(by_id, tokens[1:])]
