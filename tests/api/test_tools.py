import pytest

from pulse_p2p.api.backend import Piece, ToolCall
from pulse_p2p.api.requests import Chat, Message
from pulse_p2p.api.tools import ToolParser
from tests.model.models import byte_tokenizer, needs_tool_parser

PARAMETERS = {"type": "object", "properties": {"a": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]
FORMATS = {  # what the chat template has, how the prompt ends, and what the model writes
    "hermes": (
        "<|im_start|>",
        "<|im_start|>assistant\n",
        '<think>hm</think><tool_call>\n{"name": "add", "arguments": {"a": "x"}}\n</tool_call>',
    ),
    "xml": (
        "<|im_start|><function=",
        "<|im_start|>assistant\n<think>",
        "hm</think>\n<tool_call>\n<function=add>\n<parameter=a>\nx\n</parameter>\n</function>\n"
        "</tool_call>",
    ),
    "gemma": (
        "<|tool_call>",
        "<|turn>model\n",
        '<|channel>thought\nhm<channel|><|tool_call>call:add{a:<|"|>x<|"|>}<tool_call|>',
    ),
}


@pytest.mark.parametrize(("template", "prompt", "text"), FORMATS.values(), ids=FORMATS)
@needs_tool_parser
def test_a_call_is_read_in_the_format_of_the_chat_template(template, prompt, text):
    tokenizer, request = byte_tokenizer(template), Chat(messages=[Message("user", "")], tools=TOOLS)
    parser = ToolParser(tokenizer, request, tokenizer.encode(prompt))
    pieces = [parser.parse(Piece(0, letter, [])) for letter in text]
    pieces.append(parser.parse(Piece(0, "", [], "stop")))
    assert ["".join(p.reasoning for p in pieces), "".join(p.text for p in pieces)] == ["hm", ""]
    assert [call for p in pieces for call in p.calls] == [ToolCall("add", '{"a": "x"}')]
    assert pieces[-1].finish == "tool_calls"
