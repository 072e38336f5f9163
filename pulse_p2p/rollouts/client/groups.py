"""A request's body, and the group of rollouts that its reply becomes."""

from base64 import b64decode
from collections.abc import Mapping, Sequence
from io import BytesIO
from itertools import chain, repeat
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from pulse_p2p.errors import BadInput

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or a chat's messages."""


class Rollout(Struct, kw_only=True):
    """One sampled reply. Each list has one entry for each token."""

    text: str
    tokens: list[int]  # with the end token, if there is one
    logprobs: list[float]  # of the distribution that was sampled from
    versions: list[int]  # of the weights that drew each token
    finish_reason: str  # "stop", "length" or "tool_calls"
    worker: str  # the volunteer's peer id
    checked: bool
    # These are None unless the request asked for them.
    tool_calls: list[dict[str, Any]] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    sampling_mask: list[list[int]] | None = None
    routed_experts: Any = None  # a numpy array by token, the prompt's too, then layer and choice


class Group(Struct, kw_only=True):
    """The rollouts for one prompt. One volunteer made them all."""

    rollouts: list[Rollout]
    prompt_tokens: list[int]
    row: Any = None  # what was given to `batches` or `groups` for it
    id: str  # of the gateway's reply
    first_version: int
    version: int  # the one that drew the group's last token; staleness counts from it
    weights_id: str  # of `first_version`
    precision: str  # "full" or "8bit"


def request_of(prompt: Prompt, fields: Mapping[str, Any]) -> tuple[str, bytes]:
    """The route and the body. `top_logprobs` is a count, whatever the kind of prompt."""
    body = {**fields, "return_token_ids": True, "return_weight_versions": True}
    body |= {"return_tokens_as_token_ids": True, "stream": False}
    if not isinstance(prompt, str | Sequence) or not prompt:
        raise BadInput(f"a prompt must be text, token ids or messages, not {prompt!r:.100}")
    if isinstance(prompt[0], Mapping):
        route, body = "/chat/completions", body | {"messages": prompt, "logprobs": True}
    elif isinstance(prompt, str) or isinstance(prompt[0], int):
        top_count = body.pop("top_logprobs", 0)
        route, body = "/completions", {"max_tokens": None} | body
        body |= {"prompt": prompt, "logprobs": top_count}
    else:
        raise BadInput(f"give one prompt at a time, not a list of {type(prompt[0]).__name__}")
    try:
        return route, msgspec.json.encode(body)
    except TypeError as error:
        raise BadInput(f"a request must be plain JSON: {error}") from None


class _Token(Struct):
    token: str
    logprob: float
    top_logprobs: list["_Token"] = []


class _Logprobs(Struct):
    token_logprobs: list[float] = []  # of a completion
    top_logprobs: msgspec.Raw = msgspec.Raw(b"[]")  # large, and seldom wanted
    content: list[_Token] = []  # of a chat


class _Message(Struct):
    content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _Stretch(Struct):
    version: str  # "v12-WEIGHTS_ID"
    start: int
    end: int


class _Choice(Struct):
    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: str
    weight_versions: list[_Stretch]
    text: str = ""
    message: _Message = msgspec.field(default_factory=_Message)
    prompt_token_ids: list[int] = []
    sampling_mask: list[list[int]] | None = None
    routed_experts: Any = None


class _Reply(Struct):
    id: str
    version: int
    system_fingerprint: str
    worker: str
    checked: bool
    choices: list[_Choice]
    prompt_token_ids: list[int] = []
    precision: str = "full"


def group_of(data: bytes, *, with_top: bool) -> Group:
    """Raises `msgspec.DecodeError` for anything but a gateway's whole reply."""
    reply = msgspec.json.decode(data, type=_Reply)
    rollouts = [_rollout(choice, reply, with_top) for choice in reply.choices]
    return Group(
        rollouts=rollouts,
        prompt_tokens=reply.prompt_token_ids or reply.choices[0].prompt_token_ids,
        id=reply.id,
        first_version=reply.version,
        version=max((max(r.versions) for r in rollouts if r.versions), default=reply.version),
        weights_id=reply.system_fingerprint,
        precision=reply.precision,
    )


def _rollout(choice: _Choice, reply: _Reply, with_top: bool) -> Rollout:
    versions = (
        repeat(int(each.version[1:].partition("-")[0]), each.end - each.start)
        for each in choice.weight_versions
    )
    logprobs = choice.logprobs
    return Rollout(
        text=choice.message.content or choice.text,
        tokens=choice.token_ids,
        logprobs=logprobs.token_logprobs or [each.logprob for each in logprobs.content],
        versions=list(chain.from_iterable(versions)),
        finish_reason=choice.finish_reason,
        worker=reply.worker,
        checked=reply.checked,
        tool_calls=choice.message.tool_calls,
        top_logprobs=_top_logprobs(logprobs) if with_top else None,
        sampling_mask=choice.sampling_mask,
        routed_experts=_array(choice.routed_experts),
    )


def _array(sent: Any) -> Any:
    """vLLM's encoding is a .npy file in base64. Any other that was asked for stays as it is."""
    return np.load(BytesIO(b64decode(sent))) if isinstance(sent, str) else sent


def _top_logprobs(logprobs: _Logprobs) -> list[dict[int, float]]:
    by_name = msgspec.json.decode(logprobs.top_logprobs, type=list[dict[str, float]]) or [
        {each.token: each.logprob for each in (*token.top_logprobs, token)}
        for token in logprobs.content
    ]
    return [
        {int(name.removeprefix("token_id:")): logprob for name, logprob in top.items()}
        for top in by_name
    ]
