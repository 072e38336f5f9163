"""OpenAI's requests, with vLLM's extra fields. A field that we cannot honour is refused by name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from pulse_p2p.api.structured import (
    MAX_GRAMMAR_CHARS,
    ResponseFormat,
    Source,
    StructuredOutputs,
    forced_calls,
)
from pulse_p2p.errors import BadInput, Unavailable

MAX_CHOICES = 128  # prompts times n
MAX_TOP_LOGPROBS = 20
_GREEDY_BELOW = 1e-5  # dividing by a smaller temperature would overflow

_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
_Count = Annotated[int, Meta(ge=0)]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]

# Fields of OpenAI's or vLLM's that we lack, each with the values that ask for nothing.
_NEUTRAL: dict[str, list[object]] = {
    **{name: [[]] for name in ("bad_words", "logprob_token_ids", "documents", "functions")},
    **{name: [{}] for name in ("vllm_xargs", "kv_transfer_params")},
    **{name: [{}] for name in ("ec_transfer_params", "mm_processor_kwargs", "media_io_kwargs")},
    **{name: [False] for name in ("use_beam_search", "early_stopping", "watermarking", "echo")},
    **{name: [False] for name in ("return_prompt_text", "return_token_offsets")},
    **{name: [1] for name in ("best_of", "length_penalty", "stream_interval")},
    "priority": [0],
    **{name: ["none", "auto"] for name in ("tool_choice", "function_call")},
    "tools": [[]],
    "suffix": [""],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "include_reasoning": [True],
    "spaces_between_special_tokens": [True, False],  # only vLLM's slow tokenizers add any
    "return_mm_kwargs": [False],
    "mm_payload": ["tensors"],
}
_LABELS = {"request_id", "prompt_cache_key", "safety_identifier"}  # they only label a request
_GATEWAYS_OWN = {"for_gateway", "prompt_ids", "resume"}


class BadField(BadInput):
    """A request is refused because of one field, which the error's body names as `param`."""

    def __init__(self, param: str, message: str) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLong(BadField):
    """Harnesses know this error by its code, or by the words "maximum context length"."""

    def __init__(self, token_count: int, context: int) -> None:
        super().__init__(
            "input_tokens",
            f"This model's maximum context length is {context} tokens. However, your prompt "
            f"contains at least {token_count} input tokens, which leaves no room for a reply. "
            "Please reduce the length of the input prompt.",
        )


class SaidTooLong(Unavailable):
    """Volunteers say that a prompt is too long, and their gateway cannot count. It is no 400."""


class _Request(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    model: str = ""  # there is only one, so any name means it
    version: _Count | None = None


class _StreamOptions(Struct):
    include_usage: bool = False


class Generation(_Request, kw_only=True):
    """What completions and chats have in common."""

    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: _Count | None = None
    min_tokens: _Count = 0
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: dict[_Count, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] = []
    stop_token_ids: Annotated[list[_Count], Meta(max_length=1024)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: _TopCount | None = None
    # Processed logprobs are those of the distribution that was drawn from: after the bias, the
    # penalties, the temperature and the truncation. None means raw, unless a gateway fills it in.
    # A prompt's logprobs are always raw.
    logprobs_mode: LogprobsMode | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_weight_versions: bool = False
    return_sampling_mask: bool = False
    return_routed_experts: bool | Literal["packed"] = False  # the latter is prime-rl's encoding
    routed_experts_prompt_start: _Count = 0  # the first token whose experts are wanted
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""  # a prefix is shared only within one
    min_version: _Count | None = None
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    user: str = ""
    session_id: str | int = ""  # a gateway sends an episode's turns to one volunteer
    check: bool = False  # asks a gateway to check this reply
    # Only a gateway sets the rest. `prompt_ids` are the prompts as it has tokenized them. `resume`
    # has, for each choice, the tokens that are already made, or None if the choice has ended.
    for_gateway: bool = False
    prompt_ids: list[list[_Count]] | None = None
    resume: list[list[_Count] | None] | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise BadField("min_tokens", "min_tokens must be at most max_tokens")
        if self.stream and self.prompt_logprobs:
            raise BadField("prompt_logprobs", "prompt_logprobs cannot be streamed")
        if self.return_sampling_mask and not (self.truncates or self.is_greedy):
            raise BadField("return_sampling_mask", "a sampling mask needs top_k, top_p or min_p")
        if (source := self.grammar) and len(source.text) > MAX_GRAMMAR_CHARS:
            raise BadField(source.param, f"a grammar may have {MAX_GRAMMAR_CHARS:,} characters")

    @property
    def grammar(self) -> Source | None:
        """What every choice must keep to. This spells it out, so it is not for a hot path."""
        given = (each.source() for each in (self.response_format, self.structured_outputs) if each)
        first, second, *_ = *filter(None, given), None, None
        if second:
            raise BadField(second.param, "give only one of response_format and structured_outputs")
        return first

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def echoes(self) -> bool:
        return isinstance(self, Completion) and self.echo

    @property
    def prompt_top_count(self) -> int | None:
        """`top_count` for the prompt's tokens. None if their logprobs are not wanted."""
        if self.prompt_logprobs is None and self.echoes:
            return self.top_count
        return self.prompt_logprobs

    @property
    def wants_processed_logprobs(self) -> bool:
        return self.logprobs_mode == "processed_logprobs"

    @property
    def shifts_logits(self) -> bool:
        """Whether a bias, a penalty or `min_tokens` applies before the temperature."""
        penalises = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalises or self.logit_bias or self.min_tokens)

    @property
    def truncates(self) -> bool:
        return not self.is_greedy and bool(self.top_p < 1 or self.top_k > 0 or self.min_p)

    @property
    def needs(self) -> frozenset[str]:
        """Names what this asks for that some engines cannot do.

        A kind of logprobs is named only where the two kinds differ.
        """
        counts_tokens = self.presence_penalty or self.frequency_penalty
        shifts, truncates = self.shifts_logits, self.truncates
        kinds_differ = shifts or truncates or not (self.is_greedy or self.temperature == 1)
        is_processed = self.top_count is not None and self.wants_processed_logprobs
        is_raw = self.top_count is not None and not is_processed
        needed = {
            "prompt_scores": self.prompt_top_count is not None,
            "resumed_penalty": counts_tokens and self.resume,
            "raw_logprobs": is_raw and kinds_differ,
            "raw_logprobs_of_shifted_logits": is_raw and shifts,
            "processed_logprobs": is_processed and kinds_differ,
            "processed_logprobs_of_truncated_logits": is_processed and truncates,
            "temperature_above_2": self.temperature > 2,
            "temperature_near_0": not self.is_greedy and self.temperature < 0.01,
            "repetition_penalty": self.repetition_penalty != 1,
            "many_stop_tokens": len(self.stop_token_ids) > 100,
            "many_biases": len(self.logit_bias) > 1024,
            "alternatives": (self.top_count or 0) > 1,
            "grammar": self.grammar,
            "sampling_mask": self.return_sampling_mask,
            "routed_experts": self.return_routed_experts,
        }
        return frozenset(name for name, is_needed in needed.items() if is_needed)

    def limit(self, prompt_length: int, context: int) -> int:
        """How many tokens may follow a prompt: `max_tokens`, cut where the context ends."""
        room = context - prompt_length
        if room < (0 if self.max_tokens == 0 else 1):
            raise PromptTooLong(prompt_length, context)
        return room if self.max_tokens is None else min(room, self.max_tokens)

    def check_experts(self, prompt_length: int, *, is_mixture: bool) -> None:
        if self.return_routed_experts and not is_mixture:
            raise BadField("return_routed_experts", "this model is not a mixture of experts")
        if self.return_routed_experts and self.routed_experts_prompt_start >= prompt_length:
            name = "routed_experts_prompt_start"
            raise BadField(name, f"{name} must be less than the prompt's length")

    def expert_rows(self, prompt_length: int, made_count: int) -> int:
        """How many tokens' experts go with the token that follows `made_count` others."""
        return 1 if made_count else prompt_length - self.routed_experts_prompt_start

    @property
    def top_count(self) -> int | None:
        """How many alternatives go with each token's logprob. None if logprobs are not wanted."""
        raise NotImplementedError


class Completion(Generation, kw_only=True, tag=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: _Count | None = 16
    logprobs: _TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < len(self.prompts) * self.n <= MAX_CHOICES:
            raise BadField("n", f"the number of prompts times n must be from 1 to {MAX_CHOICES}")

    @property
    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        ids = [each for each in self.prompt if isinstance(each, int)]
        others = [each for each in self.prompt if not isinstance(each, int)]
        if ids and others:
            raise BadField("prompt", "the prompt mixes token ids with whole prompts")
        return [ids] if ids else others

    @property
    def top_count(self) -> int | None:
        return self.logprobs


class _Part(Struct):
    type: Literal["text"]
    text: str


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None
    type: Literal["function"] = "function"


class _Named(Struct):
    name: str


class _NamedTool(Struct):
    function: _Named
    type: Literal["function"] = "function"


class Message(Struct, omit_defaults=True):
    role: str
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError("only an assistant's message may lack `content`")


class Chat(Generation, kw_only=True, tag=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # a template writes its own
    reasoning_effort: _Effort | None = None
    chat_template_kwargs: dict[str, bool | int | str] = {}
    metadata: dict[str, str] = {}
    store: bool = False

    def __post_init__(self) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if not all(isinstance(tool.get("function"), dict) for tool in self.tools):
            raise BadField("tools", "each of the tools must have a `function`")
        super().__post_init__()
        if self.top_logprobs and not self.logprobs:
            raise BadField("top_logprobs", "top_logprobs needs logprobs to be true")
        if self.continue_final_message and self.add_generation_prompt:
            raise BadField(
                "continue_final_message",
                "continue_final_message needs add_generation_prompt to be false",
            )

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def grammar(self) -> Source | None:
        if not self.forces_call:
            return super().grammar
        functions = [tool["function"] for tool in self.tools]
        if is_named := isinstance(self.tool_choice, _NamedTool):
            functions = [f for f in functions if f.get("name") == self.tool_choice.function.name]
        if not functions or not all(isinstance(each.get("name"), str) for each in functions):
            raise BadField("tool_choice", "tool_choice asks for a function that `tools` lacks")
        return forced_calls(functions, allows_several=self.parallel_tool_calls and not is_named)

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    @property
    def template_variables(self) -> dict[str, bool | int | str]:
        """As in vLLM, an effort also turns thinking on or off, unless the client does that."""
        if not (effort := self.reasoning_effort):
            return self.chat_template_kwargs
        given = self.chat_template_kwargs
        return {"enable_thinking": effort != "none", **given, "reasoning_effort": effort}


class Tokenize(_Request, kw_only=True, tag=True):
    of: Completion | Chat  # the request whose prompt is wanted
    return_token_strs: bool = False


class Detokenize(_Request, kw_only=True, tag=True):
    tokens: list[_Count]


class TokenizerInfo(_Request, kw_only=True, tag=True):
    pass


Question = Tokenize | Detokenize | TokenizerInfo
R = TypeVar("R", bound=_Request)
S = TypeVar("S", bound=Struct)


def parse(body: bytes, kind: type[R]) -> R:
    fields = fields_of(body)
    if kind is Tokenize:
        strings = fields.pop("return_token_strs", None) or False
        request = convert(fields, Chat) if "messages" in fields else convert(fields, Completion)
        fields = {"of": request, "version": request.version, "return_token_strs": strings}
    return convert(fields, kind)


def fields_of(body: bytes) -> dict[str, Any]:
    with _explained():
        return msgspec.json.decode(body, type=dict[str, Any])


def taken(fields: dict[str, Any], kind: type[S]) -> S:
    """Removes the fields that `kind` has, and leaves the others."""
    own = {name: fields.pop(name, None) for name in kind.__struct_fields__}
    with _explained():
        return msgspec.convert({k: v for k, v in own.items() if v is not None}, kind)


def convert(fields: dict[str, Any], kind: type[R], **defaults: Any) -> R:
    """A field that is null or missing has its value in `defaults`, or else its usual one."""
    given = defaults
    for name, value in fields.items():
        if value is None or name in _LABELS:
            continue
        if name in kind.__struct_fields__ and name not in _GATEWAYS_OWN:
            given[name] = value
        elif value not in _NEUTRAL.get(name, []):
            raise BadField(name[:100], f"this server does not support the field `{name[:100]}`")
    with _explained():
        return msgspec.convert(given, kind, str_keys=True)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        if field := re.search(r" - at `(?:key` in `)?\$\.(\w+)[^`]*`$", str(error)):
            raise BadField(field[1], f"bad request: {error}") from None
        raise BadInput(f"bad request: {error}") from None
