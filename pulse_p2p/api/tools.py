"""Turns a choice's text into content, reasoning and tool calls, with transformers' parser."""

import json
from typing import Any

from pulse_p2p.api.backend import Piece, ToolCall
from pulse_p2p.api.requests import Chat
from pulse_p2p.errors import BadInput

_REASONING = "reasoning_content", "reasoning", "thinking"  # templates differ in their name for it
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# Few checkpoints have a response template yet. For the others, these say how a call is spelt.
_HERMES_CALL = {  # the commonest
    "open_pattern": r"\s*<tool_call>",
    "close": "</tool_call>",
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
_XML_CALL = {  # Qwen 3.5's
    "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    "close_pattern": r"</function>\s*</tool_call>",
    "content": "xml-inline",
    "content_args": {
        "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>"
    },
    "transform": _NAMED,
}
_GEMMA_CALL = {
    "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
    "close": "<tool_call|>",
    "content": "json",
    "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    "transform": _NAMED,
}


def _response_template(tokenizer: Any, request: Chat) -> dict[str, Any]:
    """The checkpoint's own, or else one for the format that its chat template writes."""
    if request.forces_call:
        return _template(_HERMES_CALL)
    if own := tokenizer.response_template:
        return dict(own)
    chat_template = tokenizer.get_chat_template(tools=request.tools)
    if "<|tool_call>" in chat_template:
        turn = ["<|turn>model\n", "<tool_response|>"]
        return _template(_GEMMA_CALL, turn, ("<|channel>thought\n", "<channel|>"))
    call = _XML_CALL if "<function=" in chat_template else _HERMES_CALL
    if "<|im_start|>" in chat_template:
        return _template(call, ["<|im_start|>assistant\n"], ("<think>", "</think>"))
    return _template(call)


def _template(
    call: dict[str, Any], turn: list[str] | None = None, thought: tuple[str, str] | None = None
) -> dict[str, Any]:
    """A prompt may open a thought, so the parser reads it from the last mark of a `turn`."""
    fields = {"tool_calls": call | {"repeats": True}, "content": {"content": "text"}}
    if thought:
        fields["reasoning"] = {"open": thought[0], "close": thought[1], "content": "text"}
    return {"fields": fields} | (
        {"start_anchor": turn} if turn else {"start_anchor_pattern": r"\Z"}
    )


class ToolParser:
    """A model in training writes malformed calls. From such a call on, its text is content."""

    def __init__(self, tokenizer: Any, request: Chat, prompt: list[int]) -> None:
        if not hasattr(tokenizer, "get_response_parser"):
            raise BadInput("`tools` needs a newer transformers on the server, such as 5.27")
        template = _response_template(tokenizer, request)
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
