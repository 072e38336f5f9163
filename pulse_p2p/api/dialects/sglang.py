"""SGLang's /generate: a completion under other names, with one object for each choice."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from pulse_p2p.api.backend import Json, Piece, Start, Token
from pulse_p2p.api.replay import as_int32, unpack_mask
from pulse_p2p.api.replies import Asked, Progress, Reply, spelt_masks
from pulse_p2p.api.requests import BadField, Completion, Generation, convert, fields_of, taken

_OUR_NAMES = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
    "extra_key": "cache_salt",
    "routed_experts_start_len": "routed_experts_prompt_start",
}
_GRAMMARS = {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}
_SLIMES_MASK = {"return_top_p_token_ids": True}  # in `custom_params`, for slime's patched SGLang
# SGLang's logprobs are from after the temperature, whichever server gives them.
_DEFAULTS = {"max_tokens": 128, "logprobs_mode": "processed_logprobs"}
# Each chunk of a stream repeats the choice so far. To keep the total linear, a choice must grow by
# this share between chunks.
_GROWTH = 1 / 32


class _Envelope(Struct):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: dict[str, Any] = {}
    rid: str = ""
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1  # from where a prompt's logprobs are wanted
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = False
    return_prompt_token_ids: bool = False
    log_metrics: bool = True


def read(body: bytes) -> Asked:
    envelope = taken(fields := fields_of(body), _Envelope)
    if (envelope.text is None) == (envelope.input_ids is None):
        raise BadField("input_ids", "give one of `text` and `input_ids`")
    given = {_OUR_NAMES.get(k, k): v for k, v in (fields | envelope.sampling_params).items()}
    given["prompt"] = envelope.input_ids if envelope.text is None else envelope.text
    grammars = {ours: given.pop(theirs, None) for theirs, ours in _GRAMMARS.items()}
    given.setdefault("structured_outputs", grammars if any(grammars.values()) else None)
    if envelope.return_logprob or given.get("return_sampling_mask"):
        given["logprobs"] = envelope.top_logprobs_num
    if envelope.return_logprob and envelope.logprob_start_len >= 0:
        given["prompt_logprobs"] = envelope.top_logprobs_num
    if is_slimes := given.get("custom_params") == _SLIMES_MASK:
        del given["custom_params"]
    request = convert(_DEFAULTS | given, Completion, max_tokens=None)
    request.return_sampling_mask |= is_slimes and (request.truncates or request.is_greedy)
    return Asked(request, partial(_Outputs, envelope=envelope, is_slimes=is_slimes), envelope.rid)


class _Outputs(Reply):
    """A choice that has not ended when the events do was aborted."""

    def __init__(
        self,
        request: Generation,
        model_name: str,
        start: Start,
        envelope: _Envelope,
        is_slimes: bool,
    ) -> None:
        super().__init__(request, model_name, start)
        assert isinstance(request, Completion)
        is_one_prompt = request.prompts == [request.prompt]
        self._envelope, self._is_batch = envelope, request.n > 1 or not is_one_prompt
        self._is_slimes, self._sent_counts = is_slimes, [0] * len(self._choices)

    def chunks(self, pieces: list[Piece]) -> list[Json]:
        for piece in pieces:
            self.add(piece)
        chunks = []
        for number in dict.fromkeys(piece.choice for piece in pieces):
            choice = self._choices[number]
            if choice.finish or choice.token_count > self._sent_counts[number] * (1 + _GROWTH):
                self._sent_counts[number] = choice.token_count
                chunks.append(self._output(number, None))
        return chunks

    def last_chunks(self) -> list[Json]:
        aborted = [number for number, choice in enumerate(self._choices) if not choice.finish]
        return [self._output(number, {"type": "abort"}) for number in aborted]

    def whole(self) -> Json | list[Json]:
        outputs = [self._output(n, {"type": "abort"}) for n in range(len(self._choices))]
        return outputs if self._is_batch else outputs[0]

    def _output(self, number: int, if_unfinished: Json | None) -> Json:
        request, envelope, choice = self._request, self._envelope, self._choices[number]
        prompt = self._first.prompts[number // request.n]
        made = [piece for piece in choice.pieces if not piece.is_prompt]
        tokens = [token for piece in made for token in piece.tokens]
        meta = {k: v for k, v in self._head.items() if k not in ("object", "created", "model")}
        meta |= {
            "finish_reason": _finish_reason(choice) if choice.finish else if_unfinished,
            "prompt_tokens": len(prompt),
            "completion_tokens": len(tokens),
            "weight_version": choice.versions[-1]["version"] if choice.versions else self._label,
            "weight_versions": choice.versions,
        }
        if envelope.return_logprob:
            scored = [token for piece in choice.pieces if piece.is_prompt for token in piece.tokens]
            meta |= self._logprobs("input", scored[envelope.logprob_start_len :])
            meta |= self._logprobs("output", tokens) | {"output_token_logprobs_length": len(tokens)}
        if request.return_sampling_mask:
            meta |= self._masks(tokens)
        if rows := [token.experts.rows for token in tokens if token.experts]:
            meta["routed_experts"] = as_int32(rows)
            meta["routed_experts_start_len"] = request.routed_experts_prompt_start
        output: Json = {"text": "".join(piece.text for piece in made), "meta_info": meta}
        output["output_ids"] = [token.id for token in tokens]
        if envelope.return_prompt_token_ids:
            output["prompt_token_ids"] = prompt
        return output | ({"index": number} if self._is_batch and request.stream else {})

    def _masks(self, tokens: Sequence[Token]) -> Json:
        if self._is_slimes:
            masks = [np.array(unpack_mask(token.mask), np.int32) for token in tokens]
            offsets = list(accumulate(map(len, masks), initial=0))
            return {"top_p_token_ids": as_int32(masks), "top_p_token_offsets": as_int32([offsets])}
        return {
            "output_token_sampling_mask": spelt_masks(tokens),
            "output_token_sampling_mask_length": len(tokens),
            "output_token_sampling_logprobs": [token.logprob for token in tokens],
        }

    def _logprobs(self, side: str, tokens: Sequence[Token]) -> Json:
        def triple(token: Token) -> tuple[float | None, int, str | None]:
            has_text = self._envelope.return_text_in_logprobs
            return token.logprob, token.id, token.text if has_text else None

        fields: Json = {f"{side}_token_logprobs": list(map(triple, tokens))}
        if self._request.top_count:
            fields[f"{side}_top_logprobs"] = [list(map(triple, t.top)) or None for t in tokens]
        return fields


def _finish_reason(choice: Progress) -> Json:
    if choice.finish == "length":
        return {"type": "length", "length": choice.token_count}
    last = choice.pieces[-1]
    matched = last.tokens[-1].id if last.stop_reason is None else last.stop_reason
    return {"type": "stop", "matched": matched}
