"""Turns a choice's text into content, reasoning and tool calls, with transformers' parser."""

import json
from typing import Any

from pulse_p2p.api.backend import Piece, ToolCall
from pulse_p2p.api.requests import Chat
from pulse_p2p.errors import BadInput

_REASONING = "reasoning_content", "reasoning", "thinking"  # templates differ in their name for it
# For a model that transformers has no response template for: Hermes' format, the commonest.
_HERMES = {
    "start_anchor_pattern": r"\Z",
    "fields": {
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"content": "text"},
    },
}


class ToolParser:
    """A model in training writes malformed calls. From such a call on, its text is content."""

    def __init__(self, tokenizer: Any, config: Any, request: Chat, prompt: list[int]) -> None:
        if not hasattr(tokenizer, "get_response_parser"):
            raise BadInput("`tools` needs a newer transformers on the server, such as 5.27")
        from transformers.cli.serving.utils import get_response_template  # slow to import

        template = get_response_template(tokenizer, config) or _HERMES
        self._parser = tokenizer.get_response_parser(template, prefix=prompt, tools=request.tools)
        self._request, self._has_called = request, False
        self._held = ""  # text that the parser has taken and not given back

    def parse(self, piece: Piece) -> Piece:
        text, piece.text, self._held = piece.text, "", self._held + piece.text
        if self._parser:
            try:
                self._take(self._parser.feed(text), piece)
                if piece.finish:
                    self._take(self._parser.finalize()[1], piece)
            except (ValueError, LookupError, TypeError, RecursionError):
                self._parser = None
        if not self._parser:
            piece.text, self._held = piece.text + self._held, ""
        if piece.finish == "stop" and self._has_called:
            piece.finish = "tool_calls"
        return piece

    def _take(self, events: list[dict[str, Any]], piece: Piece) -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            if kind == "region_chunk" and field in ("content", *_REASONING):
                self._held = self._held.partition(event["text"])[2]
                if field == "content":
                    piece.text += event["text"]
                else:
                    piece.reasoning += event["text"]
            elif kind == "region_close" and field == "tool_calls":
                value = event["value"]
                calls = [_call(each) for each in (value if isinstance(value, list) else [value])]
                if not self._request.parallel_tool_calls:
                    calls = [] if self._has_called else calls[:1]
                piece.calls += calls
                self._held, self._has_called = "", True


def _call(parsed: dict[str, Any]) -> ToolCall:
    name, arguments = parsed["function"]["name"], parsed["function"]["arguments"]
    if not isinstance(name, str):
        raise TypeError("a tool's name is text")
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    (name + text).encode()  # JSON can spell half a surrogate pair, which no reply can carry
    return ToolCall(name, text)
