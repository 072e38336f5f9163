"""vLLM's fields and routes, and tool calls."""

import json
from contextlib import contextmanager

import pytest
import torch

from tests.engines.builtin.served import HELLO, IDS, seeded_generate
from tests.model.models import END, byte_tokenizer, needs_tool_parser, tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, on /v1/completions

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": "é"}}\n</tool_call>'
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}{{ m.tool_call_id }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.a }})"
    "{% endfor %}\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@contextmanager
def saying(server, text):
    """The model's likeliest tokens spell `text`, and then end."""
    script = iter(server.tokenizer.encode(text))

    def steer(_, __, logits):
        logits[..., next(script, END)] += 60

    with server.model.lm_head.register_forward_hook(steer):
        yield


def choice(server, prompt="Once", **fields):
    body = {"max_tokens": 8, "temperature": 0} | IDS | fields
    reply = server.http("/v1/completions", prompt=prompt, **body)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


def prompt_of(server, messages, **fields):
    reply = server.chat(messages, max_tokens=1, extra_body=IDS | fields)
    assert server.http("/tokenize", messages=messages, **fields).json()["tokens"] == (
        reply.prompt_token_ids
    )
    return server.tokenizer.decode(reply.prompt_token_ids)


def test_values_that_ask_for_nothing_change_nothing(server):
    neutral = {"min_p": 0, "repetition_penalty": 1, "tools": [], "min_tokens": 0, "top_k": -1}
    neutral |= {"response_format": {"type": "text"}, "use_beam_search": False, "bad_words": []}
    neutral |= {"best_of": 1, "length_penalty": 1.0, "echo": False, "guided_regex": None}
    options = {"seed": 1, "temperature": 1, "max_tokens": 6}
    for ask in server.complete, server.chat:
        assert ask(extra_body=neutral, **options).choices == ask(extra_body={}, **options).choices


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "structural_tag"}},
        {"use_beam_search": True},
        {"tool_choice": "required"},
        {"tools": TOOLS},  # this template has no place for them
        {"tools": [{"type": "web_search"}]},
        {"continue_final_message": True},
        {"min_tokens": 9, "max_tokens": 8},
        {"prompt_logprobs": 1, "stream": True},
        {"check": True},
        {"for_gateway": True},
        {"resume": [[1]]},
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields):
    reply = server.http("/v1/chat/completions", messages=HELLO, **fields)
    assert reply.status_code == 400 and next(iter(fields)) in reply.text


@pytest.mark.parametrize(
    "field", [{"min_p": 0.3}, {"top_p": 0.5}, {"top_k": 5}, {"repetition_penalty": 5.0}], ids=str
)
def test_truncations_and_the_repetition_penalty_are_those_of_transformers(server, field):
    options = {"prompt": list(range(100)), "seed": 3, "temperature": 0.9}
    made = seeded_generate(server.reference, list(range(100)), 3, temperature=0.9, **field)
    assert choice(server, **options, **field)["token_ids"] == made
    assert choice(server, **options)["token_ids"] != made


@pytest.mark.parametrize(
    ("said", "fields", "text", "count", "reason"),
    [
        ("ab.c", {"stop_token_ids": [13]}, "ab", 3, 13),
        ("ab.c", {"stop_token_ids": [13], "include_stop_str_in_output": True}, "ab.", 3, 13),
        ("abcd", {"stop": "bc", "include_stop_str_in_output": True}, "abc", 3, "bc"),
        ("a.b.c", {"stop": ".", "min_tokens": 2}, "a.b", 4, "."),
        ("a<end>b", {"ignore_eos": True, "stop": "b"}, "a", 3, "b"),
        (
            "a<end>b",
            {"ignore_eos": True, "stop": "b", "skip_special_tokens": False},
            "a<end>",
            3,
            "b",
        ),
    ],
)
def test_where_a_choice_stops(server, said, fields, text, count, reason):
    with saying(server, said):
        made = choice(server, **fields)
    assert (made["text"], len(made["token_ids"]), made["stop_reason"]) == (text, count, reason)


def test_min_tokens_rules_out_every_end_token(server):
    fields = {"logit_bias": {END: 100, 13: 90}, "stop_token_ids": [13], "min_tokens": 5}
    made = choice(server, **fields)["token_ids"]
    assert made[5:] == [END] and not {END, 13} & set(made[:5])


def test_prompt_logprobs_have_each_token_and_the_likeliest_with_their_ranks(server):
    reply = server.chat(max_tokens=1, extra_body=IDS | {"prompt_logprobs": 1})
    prompt, (first, *rest) = reply.prompt_token_ids, reply.prompt_logprobs
    assert choice(server, prompt, prompt_logprobs=1)["prompt_logprobs"] == [None, *rest]
    rows = server.reference(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    for token, entries, row in zip(prompt[1:], rest, rows, strict=True):
        assert first is None and set(map(int, entries)) == {token, row.argmax().item()}
        assert entries[str(token)] == {
            "logprob": pytest.approx(row[token].item(), abs=1e-4),
            "rank": (row >= row[token]).sum().item(),
            "decoded_token": server.tokenizer.decode([token]),
        }


def test_an_echo_with_logprobs_has_prompt_logprobs_too(server):
    asked = choice(server, prompt_logprobs=1)["prompt_logprobs"]
    assert choice(server, echo=True, logprobs=1)["prompt_logprobs"] == asked


def test_max_tokens_is_cut_at_the_context(start):
    server = start(model=tiny(max_position_embeddings=16))
    server.advance()
    made = choice(server, [1] * 10, ignore_eos=True)
    assert (len(made["token_ids"]), made["finish_reason"]) == (6, "length")
    assert choice(server, [1] * 16, max_tokens=0, echo=True)["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"n": 0}, "n", 400),
        ({"logit_bias": {"a": 1}}, "logit_bias", 400),
        ({"suffix": "b"}, "suffix", 400),
        ({"min_tokens": 99}, "min_tokens", 400),
        ({"min_tokens": 1, "stop_token_ids": list(range(256))}, "stop_token_ids", 400),
        ({"prompt": [1] * 5000}, "input_tokens", "context_length_exceeded"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_has_a_code_and_names_its_field(server, fields, param, code):
    reply = server.http("/v1/completions", **{"prompt": "a"} | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"], error["code"]) == (400, param, code)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"top_p": 0.5}, {"prompt_logprobs": 0, "max_tokens": 0}], ids=str
)
def test_logits_that_are_not_finite_fail_a_request(server, value, fields):
    def spoil(_, __, logits):
        logits[..., 7] = value

    with server.model.lm_head.register_forward_hook(spoil):
        reply = server.http("/v1/completions", prompt="ab", **fields)
    assert (reply.status_code, reply.json()["error"]["code"]) == (500, "logits_not_finite")


def test_processed_logprobs_are_those_of_the_distribution_that_was_drawn_from(server):
    fields = {"temperature": 0.6, "top_k": 3, "logit_bias": {9: 2}, "logprobs": 4, "seed": 1}
    raw, processed = (
        choice(server, [1, 2], logprobs_mode=mode, **fields)
        for mode in ("raw_logprobs", "processed_logprobs")
    )
    assert raw == choice(server, [1, 2], **fields) and raw["token_ids"] == processed["token_ids"]
    ids = torch.tensor([1, 2, *raw["token_ids"]])
    scores = server.reference(ids[None]).logits[0, 1:-1].detach()
    scores[:, 9] += 2
    scores[scores < scores.topk(3).values[:, -1:]] = -torch.inf
    expected = (scores / 0.6).log_softmax(-1).gather(1, ids[2:, None])[:, 0].tolist()
    assert processed["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    assert raw["logprobs"]["token_logprobs"] != pytest.approx(expected, abs=1e-3)


def test_a_reasoning_effort_reaches_the_template(start):
    server = start()
    server.training.tokenizer = byte_tokenizer("{{ reasoning_effort }} {{ enable_thinking }}")
    server.advance()
    assert prompt_of(server, HELLO, reasoning_effort="high") == "high True"
    assert prompt_of(server, HELLO, reasoning_effort="none") == "none False"
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert prompt_of(server, HELLO, reasoning_effort="low", **off) == "low False"


def test_the_end_token_of_the_config_the_generation_config_or_the_tokenizer_ends_a_choice(start):
    server = start(model=tiny(eos_token_id=0))
    server.training.model.generation_config.eos_token_id = [1, 2]
    server.advance()
    for end in 0, 1, 2, END:
        made = choice(server, logit_bias={end: 100})
        assert (made["token_ids"], made["finish_reason"]) == ([end], "stop")


def test_part_of_a_character_has_its_bytes(server):
    with saying(server, "€"):
        (made,) = server.chat(max_tokens=3, temperature=0, logprobs=True, top_logprobs=1).choices
    assert [entry.bytes for entry in made.logprobs.content] == [[226], [130], [172]]
    assert made.logprobs.content[0].top_logprobs[0].bytes == [226] and made.message.content == "€"


def test_a_chat_can_be_continued_and_a_developer_is_the_system(server):
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    off = {"add_generation_prompt": False}
    assert prompt_of(server, begun, **off) == "user: héllo\nassistant: Well\n"
    assert prompt_of(server, begun, continue_final_message=True, **off).endswith("assistant: Well")
    orders = [{"role": "developer", "content": "Be brief."}, *HELLO]
    assert prompt_of(server, orders, **off) == "system: Be brief.\nuser: héllo\n"


def test_special_tokens_are_added_to_a_text_and_not_to_a_chat_unless_asked(start):
    server = start()
    server.training.tokenizer.bos_token, server.training.tokenizer.add_bos_token = "<end>", True
    server.advance()
    assert choice(server, "!")["prompt_token_ids"] == [END, 0]
    assert choice(server, "!", add_special_tokens=False)["prompt_token_ids"] == [0]
    assert prompt_of(server, HELLO, add_special_tokens=True) == "<end>" + prompt_of(server, HELLO)


def test_the_tokenizers_routes(server):
    tokens = server.tokenizer.encode("hé<end>")
    reply = server.http("/tokenize", prompt="hé<end>", return_token_strs=True).json()
    strings = ["h", "Ã", "©", "<end>"]
    assert reply == {"tokens": tokens, "count": 4, "max_model_len": 4096, "token_strs": strings}
    assert server.http("/detokenize", tokens=tokens).json() == {"prompt": "hé<end>"}
    assert server.http("/detokenize", tokens=[2**40]).status_code == 400
    info = server.http("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<end>", server.tokenizer.chat_template)
    assert server.client.models.retrieve("tiny").max_model_len == 4096


def test_a_huge_prompt_is_refused_after_tokenizing_a_little_of_it(server, monkeypatch):
    tokenizer, lengths = server.scheduler.loaded.texts.tokenizer, []

    def encode(text, encode=tokenizer.encode, **options):
        lengths.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "encode", encode)
    reply = server.http("/v1/completions", prompt="a b " * 1_000_000)
    assert reply.status_code == 400 and sum(lengths) < 50_000
    assert reply.json()["error"]["code"] == "context_length_exceeded"


@pytest.fixture(scope="module", params=["llama", "qwen3"])  # transformers knows the second's format
def caller(start_shared, request):
    server = start_shared(tiny(request.param, head_dim=8))
    server.training.tokenizer = byte_tokenizer(TOOL_TEMPLATE)
    server.advance()
    return server


@needs_tool_parser
def test_a_tool_is_offered_called_and_answered(caller):
    options = {"tools": TOOLS, "temperature": 0, "model": "tiny", "messages": HELLO}
    with saying(caller, f"Sure.\n{CALL}\n{CALL}"):
        (whole,) = caller.client.chat.completions.create(**options).choices
    with (
        saying(caller, f"Sure.\n{CALL}\n{CALL}"),
        caller.client.chat.completions.stream(**options) as stream,
    ):
        (streamed,) = stream.get_final_completion().choices
    for made in whole, streamed:
        assert (made.finish_reason, made.message.content) == ("tool_calls", "Sure.")
        calls = [
            (c.function.name, json.loads(c.function.arguments)) for c in made.message.tool_calls
        ]
        assert calls == [("add", {"a": 1, "b": "é"})] * 2
    call = whole.message.tool_calls[0]
    history = [whole.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "3"}]
    prompt = prompt_of(caller, history, tools=TOOLS, add_generation_prompt=False)
    assert prompt == f"[add]assistant: Sure.add(1)add(1)tool{call.id}: 3"


@pytest.mark.parametrize(
    ("said", "options", "content", "call_count"),
    [
        (CALL * 2, {"parallel_tool_calls": False}, None, 1),
        (CALL, {"tool_choice": "none"}, CALL, 0),
        (CALL, {"max_tokens": 20}, CALL[:20], 0),
        ("a <tool_call>{oops</tool_call> b", {}, "a <tool_call>{oops</tool_call> b", 0),
        ('<tool_call>{"name": 1}</tool_call>', {}, '<tool_call>{"name": 1}</tool_call>', 0),
        ("1 < 2 <tool", {}, "1 < 2 <tool", 0),
    ],
)
@needs_tool_parser
def test_text_that_is_not_a_wanted_call_stays_text(caller, said, options, content, call_count):
    with saying(caller, said):
        message = caller.chat(tools=TOOLS, temperature=0, **options).choices[0].message
    assert (message.content, len(message.tool_calls or ())) == (content, call_count)
