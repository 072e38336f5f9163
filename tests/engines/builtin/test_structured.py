"""A random model keeps to a grammar, since the sampler gives it no other tokens."""

import json
import math
import re

import pytest

from tests.engines.builtin.served import HELLO
from tests.engines.builtin.test_fields import TOOL_TEMPLATE, choice
from tests.model.models import byte_tokenizer, needs_tool_parser, tiny

OBJECT = {
    "type": "object",
    "properties": {"n": {"$ref": "#/$defs/digit"}},
    "required": ["n"],
    "additionalProperties": False,
    "$defs": {"digit": {"enum": [1, 2, 3]}},
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": OBJECT}} for n in ("a", "b")]
DRAWN = {"temperature": 1, "seed": 1, "max_tokens": 200}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": "[0-9]{3}-é"}, "[0-9]{3}-é"),
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"json": OBJECT, "disable_any_whitespace": True}, r'\{"n": [123]\}'),
    ],
)
def test_a_choice_keeps_to_its_constraint_and_then_ends(server, constraint, pattern):
    made = choice(server, structured_outputs=constraint, min_tokens=5, **DRAWN)
    assert re.fullmatch(pattern, made["text"]) and made["finish_reason"] == "stop"


def test_a_response_format_gives_json_in_every_choice(server):
    no_spaces = {str(server.tokenizer.encode(each)[0]): -100 for each in " \n\r\t"}
    schema = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": OBJECT}}
    reply = server.chat(response_format=schema, n=4, logit_bias=no_spaces, **DRAWN)
    assert all(json.loads(each.message.content)["n"] in (1, 2, 3) for each in reply.choices)
    any_object = choice(server, response_format={"type": "json_object"}, logit_bias=no_spaces)
    assert any_object["text"].startswith(('{"', "{}"))
    sglangs = server.http("/generate", text="a", sampling_params={"regex": "ab"}).json()
    assert sglangs["text"] == "ab"


def test_processed_logprobs_are_among_the_allowed_tokens(server):
    asked = {"logprobs": 3, "logprobs_mode": "processed_logprobs"} | DRAWN
    made = choice(server, structured_outputs={"choice": ["a", "b"]}, **asked)["logprobs"]
    assert sum(math.exp(made["top_logprobs"][0][each]) for each in "ab") == pytest.approx(1)
    assert made["token_logprobs"][1] == 0


@needs_tool_parser
def test_a_call_can_be_forced(start):
    server = start(model=tiny())
    server.training.tokenizer = byte_tokenizer(TOOL_TEMPLATE)
    server.training.tokenizer.add_tokens(["<tool_call>"])
    server.training.model.resize_token_embeddings(258, mean_resizing=False)
    server.advance()
    named = {"type": "function", "function": {"name": "b"}}
    for forced, names in (named, "b"), ("required", "ab"):
        asked = {"tools": TOOLS, "tool_choice": forced, "parallel_tool_calls": False} | DRAWN
        reply = server.http("/v1/chat/completions", messages=HELLO, return_token_ids=True, **asked)
        (made,) = reply.json()["choices"]
        (call,) = made["message"]["tool_calls"]
        assert (made["finish_reason"], made["token_ids"][0]) == ("tool_calls", 257)
        assert call["function"]["name"] in names
        assert json.loads(call["function"]["arguments"])["n"] in (1, 2, 3)
