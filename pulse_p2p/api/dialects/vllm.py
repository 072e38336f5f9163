"""vLLM's tokens in, tokens out: a completion whose settings are nested in `sampling_params`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from msgspec import Struct

from pulse_p2p.api.backend import Json, Piece, Start, Token
from pulse_p2p.api.replies import Asked, Reply
from pulse_p2p.api.requests import Completion, Generation, convert, fields_of, taken

_INNER_WORKINGS = "detokenize", "output_kind", "flat_logprobs", "skip_clone"


class _Envelope(Struct):
    token_ids: list[int]
    sampling_params: dict[str, Any]
    output_mode: Literal["tokens", "text"] = "tokens"


def read(body: bytes, **defaults: Any) -> Asked:
    envelope = taken(fields := fields_of(body), _Envelope)
    fields |= {k: v for k, v in envelope.sampling_params.items() if k not in _INNER_WORKINGS}
    has_text = envelope.output_mode == "text"
    fields |= {"prompt": [envelope.token_ids], "return_tokens_as_token_ids": not has_text}
    request = convert(fields, Completion, max_tokens=None, **defaults)
    return Asked(request, partial(_TokensReply, has_text=has_text))


class _TokensReply(Reply):
    def __init__(self, request: Generation, model_name: str, start: Start, has_text: bool) -> None:
        self._has_text = has_text
        super().__init__(request, model_name, start)
        del self._head["object"]
        self._head["output_mode"] = "text" if has_text else "tokens"

    @property
    def _has_one_prompt(self) -> bool:
        return True

    def _body(self, choices: list[Json], is_first: bool) -> Json:
        return super()._body(choices, is_first) | {"request_id": self._head["id"]}

    def _content(self, pieces: Sequence[Piece], is_first: bool) -> Json:
        made = [piece for piece in pieces if not piece.is_prompt]
        tokens = [token for piece in made for token in piece.tokens]
        content: Json = {"token_ids": [token.id for token in tokens]}
        if self._request.top_count is not None:
            content["logprobs"] = self._chat_logprobs(tokens)
        return content | ({"text": "".join(p.text for p in made)} if self._has_text else {})

    def _entry(self, token: Token) -> Json:
        """Older clients read `token`, and newer ones `token_id`."""
        if self._has_text:
            return super()._entry(token) | {"token_id": token.id}
        return {"token": self._name(token), "token_id": token.id, "logprob": token.logprob}
