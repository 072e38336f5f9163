"""One request to an engine, to continue a list of token ids, and the chunks of its answer."""

from typing import NamedTuple

from pulse_p2p.api.backend import Json
from pulse_p2p.api.requests import Generation
from pulse_p2p.engines.plugins.orders import Order


class Ask(NamedTuple):
    request: Generation  # only its sampling fields count
    ids: list[int]
    seed: int
    min_tokens: int
    max_tokens: int
    ends: list[int]
    cache_salt: str
    order: Order | None = None  # for our sampler, if the engine draws with it

    def sampling(self) -> Json:
        """Every field is stated, or the engine would take a default from the model's files."""
        request = self.request
        return {
            "temperature": 0.0 if request.is_greedy else request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k if request.top_k > 0 else -1,
            "min_p": request.min_p,
            "presence_penalty": request.presence_penalty,
            "frequency_penalty": request.frequency_penalty,
            "repetition_penalty": request.repetition_penalty,
            "logit_bias": request.logit_bias or None,
            "ignore_eos": request.ignore_eos,
            "stop_token_ids": self.ends,
        }


class Drawn(NamedTuple):
    id: int
    logprob: float | None
    top: dict[int, float]  # the likeliest tokens, and perhaps this one


class Chunk(NamedTuple):
    tokens: list[Drawn]  # only those that no earlier chunk had
    labels: list[str] | None = None  # of every token so far, if the engine says
    preemptions: int = 0  # how often it has read this request again, if it says


def labels_of(weight_versions: list[Json] | None) -> list[str] | None:
    """One label for each token, from the ranges that vLLM and SGLang give with a last chunk."""
    if not weight_versions:
        return None
    return [each["version"] for each in weight_versions for _ in range(each["start"], each["end"])]
