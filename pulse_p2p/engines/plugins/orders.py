"""What a request tells our sampler inside vLLM, and how its answer is read.

A logits processor can only change logits. So ours draws the token itself, and replaces the row with
the logprobs that the request wants, with the sign of that token's flipped. vLLM is asked for the
greedy token, which is then ours, and with `processed_logits` it reports the row's values unchanged.
A row from which nothing could be drawn is negative throughout.
"""

import math
from collections.abc import Collection
from typing import Self

import msgspec

from pulse_p2p.api.requests import MAX_TOP_LOGPROBS, Completion, Generation

FIELD = "pulse_p2p"  # in a request's `vllm_xargs`
LOGPROBS_MODE = "processed_logits"
MAX_LOGPROBS = MAX_TOP_LOGPROBS + 1  # the drawn token takes the first place

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "min_tokens", "stop_token_ids"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logprobs_mode"),
)


class Rules(msgspec.Struct):
    """How to draw. Rows that have the same rules are drawn together."""

    request: Completion  # with only its sampling fields
    ends: list[int]  # the model's end tokens

    @classmethod
    def of(cls, request: Generation, ends: Collection[int]) -> Self:
        fields = {name: getattr(request, name) for name in _SAMPLING}
        return cls(Completion(prompt="", max_tokens=None, **fields), sorted(ends))


class Order(msgspec.Struct):
    rules: Rules
    seed: int
    choice: int
    prompt_length: int  # any more ids in vLLM's prompt are the choice's own, as it was resumed

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)


def logprob_in(value: float) -> float:
    """The drawn token's logprob, from the value that vLLM reports. NaN if none was drawn."""
    return -value if value >= 0 else math.nan
