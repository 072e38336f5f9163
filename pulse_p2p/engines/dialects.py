"""How vLLM and SGLang are asked to continue a list of token ids, and how they answer."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple, Protocol

from pulse_p2p.api.backend import Json
from pulse_p2p.api.requests import Generation


class Drawn(NamedTuple):
    id: int
    logprob: float | None
    top: dict[int, float]  # the likeliest tokens, and perhaps this one


class Ask(NamedTuple):
    job: Generation  # only its sampling fields count
    ids: list[int]
    seed: int
    min_tokens: int
    max_tokens: int
    ends: list[int]

    def sampling(self) -> Json:
        """Every field is stated, or the engine would take a default from the model's files."""
        job = self.job
        return {
            "temperature": 0.0 if job.is_greedy else job.temperature,
            "top_p": job.top_p,
            "top_k": job.top_k if job.top_k > 0 else -1,
            "min_p": job.min_p,
            "presence_penalty": job.presence_penalty,
            "frequency_penalty": job.frequency_penalty,
            "repetition_penalty": job.repetition_penalty,
            "logit_bias": job.logit_bias or None,
            "ignore_eos": job.ignore_eos,
            "stop_token_ids": self.ends,
        }


class Dialect(Protocol):
    ROUTE: ClassVar[str]
    RAW_LOGPROBS: ClassVar[str]  # how to make it give the model's own logprobs
    PENALISES_LOGPROBS: ClassVar[bool]

    def body(self, ask: Ask) -> Json: ...

    def labels(self, chunk: Json) -> set[str]:
        """The weight versions that a chunk names."""

    def tokens(self, chunk: Json, seen: int) -> Iterator[Drawn]:
        """Those of a chunk that come after the `seen` of earlier chunks."""

    def finish(self, chunk: Json) -> str | None: ...


class VllmDialect:
    ROUTE: ClassVar = "/v1/completions"
    RAW_LOGPROBS: ClassVar = "restart vLLM without --logprobs-mode"
    PENALISES_LOGPROBS: ClassVar = False

    def body(self, ask: Ask) -> Json:
        return ask.sampling() | {
            "prompt": ask.ids,
            "seed": ask.seed,
            "min_tokens": ask.min_tokens,
            "max_tokens": ask.max_tokens,
            "logprobs": ask.job.top_count,
            "stream": True,
            "watermarking": False,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "return_weight_versions": True,
        }

    def labels(self, chunk: Json) -> set[str]:
        spans = (span for part in chunk["choices"] for span in part.get("weight_versions") or ())
        return {span["version"] for span in spans}

    def tokens(self, chunk: Json, seen: int) -> Iterator[Drawn]:
        for part in chunk["choices"]:
            scores = part.get("logprobs")
            for at, token in enumerate(part["token_ids"] or ()):
                tops = (scores["top_logprobs"][at] if scores else None) or {}
                top = {int(name.removeprefix("token_id:")): value for name, value in tops.items()}
                yield Drawn(token, scores["token_logprobs"][at] if scores else None, top)

    def finish(self, chunk: Json) -> str | None:
        return next((part.get("finish_reason") for part in chunk["choices"]), None)


class SglangDialect:
    ROUTE: ClassVar = "/generate"
    RAW_LOGPROBS: ClassVar = "restart SGLang with SGLANG_RETURN_ORIGINAL_LOGPROB=1"
    PENALISES_LOGPROBS: ClassVar = True

    def body(self, ask: Ask) -> Json:
        lengths = {"min_new_tokens": ask.min_tokens, "max_new_tokens": ask.max_tokens}
        return {
            "input_ids": ask.ids,
            "sampling_params": ask.sampling() | lengths | {"sampling_seed": ask.seed},
            "return_logprob": ask.job.top_count is not None,
            "top_logprobs_num": ask.job.top_count or 0,
            "stream": True,
        }

    def labels(self, chunk: Json) -> set[str]:
        return {chunk["meta_info"]["weight_version"]}

    def tokens(self, chunk: Json, seen: int) -> Iterator[Drawn]:
        """A chunk repeats all the tokens so far, unless SGLang streams incrementally."""
        meta, ids = chunk["meta_info"], chunk["output_ids"]
        scores, tops = meta.get("output_token_logprobs"), meta.get("output_top_logprobs")
        for at in range(seen if len(ids) >= meta["completion_tokens"] else 0, len(ids)):
            top = {token: value for value, token, _ in (tops[at] if tops else None) or ()}
            yield Drawn(ids[at], scores[at][0] if scores else None, top)

    def finish(self, chunk: Json) -> str | None:
        return reason["type"] if (reason := chunk["meta_info"]["finish_reason"]) else None
