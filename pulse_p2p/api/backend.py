"""What the HTTP app asks of whatever generates the tokens, and the events that it gets back."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

from msgspec import Struct

from pulse_p2p.api.replay import Experts
from pulse_p2p.api.requests import Generation, Question
from pulse_p2p.errors import PulseError, Unavailable
from pulse_p2p.weights.precision import Precision

if TYPE_CHECKING:  # vLLM's Python imports this module, and lacks the library for signatures
    from pulse_p2p.protocols.records.signed import Manifest

Json = dict[str, Any]
Finish = Literal["stop", "length", "tool_calls"]

LEAST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks
NO_MODEL = "no version is loaded; `pulse-p2p status` says why"


class Overloaded(Unavailable):
    """Too many requests are waiting. The client gets 429."""


class RunEnded(Unavailable):
    """No volunteer will answer again, so the client should not wait."""


class CheckFailed(Unavailable):
    """The gateway could not run the check of a reply, so asking again soon only wastes work."""


class LogitsNotFinite(PulseError):
    """The version is at fault, so another volunteer would do no better. The client gets 500."""

    def __init__(self) -> None:
        super().__init__("the model's logits are not finite, so no token can be drawn from them")


class Token(Struct, array_like=True, omit_defaults=True):
    """All but the id are filled in only if they were asked for."""

    id: int
    text: str = ""
    logprob: float | None = None  # None for a prompt's first token too
    offset: int = 0  # in the choice's text
    top: list["Token"] = []  # the likeliest tokens at this place, best first
    rank: int = 0  # of a prompt's token: 1 for the likeliest
    raw: bytes = b""  # the token's bytes, if they are not whole characters
    mask: bytes = b""  # the ids that it was drawn from, as `pack_mask` gives them
    # Those that read the token before this one. A choice's first token has them for the prompt.
    experts: Experts | None = None


class ToolCall(Struct):
    name: str
    arguments: str  # JSON


class Piece(Struct, array_like=True, omit_defaults=True):
    """What one token adds to a choice. With `is_prompt`, it holds the whole prompt instead.

    A token is drawn after its version has read the token before it. The keys and values of earlier
    tokens stay as they were computed, even across a switch of versions. So a choice's history is
    known from its `Start` events, and `read_by` reports the exceptions: it replaces that history
    with (version, token count) runs from the start of the prompt, and the current version read the
    rest. It is `[]` after everything was read again, and lists a cached prefix on a first piece.
    """

    choice: int
    text: str
    tokens: list[Token]
    finish: Finish | None = None
    stop_reason: int | str | None = None  # which of `stop` and `stop_token_ids` ended the choice
    is_prompt: bool = False
    reasoning: str = ""
    calls: list[ToolCall] = []
    read_by: list[tuple[int, int]] | None = None


class Start(Struct):
    """A reply's first event. A later one names the version of the pieces that follow it."""

    version: int
    step: int | None
    weights_id: bytes
    prompts: list[list[int]]
    fields: Json = {}  # more for the top level of the reply
    precision: Precision = Precision.FULL

    @classmethod
    def of(
        cls,
        manifest: "Manifest",
        prompts: list[list[int]],
        precision: Precision = Precision.FULL,
        **fields: Any,
    ) -> Self:
        return cls(manifest.version, manifest.step, manifest.weights_id, prompts, fields, precision)


Event = Start | list[Piece]


def version_fields(served: "Manifest | Start") -> Json:
    fingerprint = served.weights_id.hex()
    return {"system_fingerprint": fingerprint, "version": served.version, "step": served.step}


class Capacity(Struct, frozen=True, array_like=True):
    """What a backend can take. A gateway sends a volunteer only the jobs that fit."""

    slots: int  # choices that it generates at once; 0 while it cannot generate
    context: int | None = None  # tokens of a prompt and its reply, if fewer than the model's
    lacks: frozenset[str] = frozenset()  # names from `Generation.needs` that it cannot do
    precision: Precision = Precision.FULL


class _Generates(Protocol):
    def card(self) -> Json:
        """`version_fields` and `max_model_len`. Raises `Unavailable` if nothing is served."""

    async def run(self, request: Generation, send: Callable[[Event], None]) -> None:
        """Pass the reply's events to `send` until every choice ends. Cancel this to end it."""


class Backend(_Generates, Protocol):
    """What answers the HTTP routes: the built-in server, or a gateway.

    A client gets 400 for `BadInput`, 429 for `Overloaded` and 503 for other `Unavailable`.
    """

    async def ask(self, question: Question) -> Json:
        """The reply to one of the tokenizer's routes."""


class VolunteerBackend(_Generates, Protocol):
    """What does a volunteer's jobs: the built-in server, or an engine."""

    def capacity(self) -> Capacity:
        """It is called many times a second, so it must not block."""
