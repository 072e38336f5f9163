import random
from concurrent.futures import Future
from functools import partial
from unittest import mock

import pytest
import torch
import trio
from msgspec.structs import replace

from pulse_p2p.api import seeded
from pulse_p2p.api.backend import Capacity
from pulse_p2p.api.requests import Completion
from pulse_p2p.engines.builtin import batch, packed, widening
from pulse_p2p.engines.builtin.packed import Packed
from pulse_p2p.engines.builtin.task import Task
from pulse_p2p.errors import Unavailable
from tests.devices import DEVICES
from tests.engines.builtin.served import ENDLESS, LONG, logprobs_of
from tests.model.models import tiny, tiny_vision
from tests.processes import PATIENCE_S, eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, on /v1/completions
BAMBA = {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
request = partial(Completion, logprobs=0, ignore_eos=True, max_tokens=12)


def generate(server, *requests):
    """Each arrives when the one before has made a token. Gives each one's tokens by choice."""
    scheduler, results = server.scheduler, [({}, Future()) for _ in requests]

    def take(number, outcome):
        choices, done = results[number]
        if isinstance(outcome, list):
            if not choices and number + 1 < len(requests):
                submit(number + 1)
            for piece in outcome:
                choices.setdefault(piece.choice, []).extend(piece.tokens)
            server.sizes.append(scheduler.counts.batch_size)
        elif outcome is None or isinstance(outcome, Exception):
            done.set_result(outcome)

    def submit(number):
        scheduler.submit(Task(requests[number], scheduler.loaded, partial(take, number)))

    server.sizes = []
    submit(0)
    assert [done.result(PATIENCE_S) for _, done in results] == [None] * len(requests)
    return [choices for choices, _ in results]


def ids(tokens):
    return [token.id for token in tokens]


def assert_true_to_the_model(server, requests):
    reference = server.reference
    for each, choices in zip(requests, generate(server, *requests), strict=True):
        assert sorted(choices) == list(range(each.n))
        for tokens in choices.values():
            expected = logprobs_of(reference, each.prompt, ids(tokens))
            assert len(tokens) == each.max_tokens
            assert [token.logprob for token in tokens] == pytest.approx(expected, abs=2e-3)


def crowd(count, longest, most_tokens, seed=0):
    draw = random.Random(seed)
    return [
        request(
            prompt=draw.choices(range(256), k=draw.choice([1, 2, draw.randint(3, longest)])),
            n=draw.choice([1, 1, 3]),
            max_tokens=draw.randint(1, most_tokens),
        )
        for _ in range(count)
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "settings", "is_batched"),
    [
        ("llama", {}, True),
        ("mistral", {"sliding_window": 6}, True),
        ("gemma3_text", {"sliding_window": 6, "sliding_window_pattern": 2, "head_dim": 8}, True),
        ("gemma2", {"sliding_window": 6, "head_dim": 8, "attn_logit_softcapping": 1.0}, True),
        ("gpt2", {}, True),
        ("mixtral", {"num_local_experts": 3}, True),
        ("qwen3_vl", {}, True),
        ("bamba", BAMBA, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
        ("mamba", {"state_size": 4}, False),
    ],
)
def test_requests_join_and_leave_without_changing_logprobs(
    monkeypatch, start, kind, settings, is_batched, device
):
    monkeypatch.setattr(packed, "_CPU_SLICE_TOKENS", 16)
    make = tiny_vision if kind == "qwen3_vl" else partial(tiny, kind, **settings)
    server = start(model=make(dtype=torch.float32), max_batch=6, device=device)
    server.advance()
    assert_true_to_the_model(server, [request(prompt=list(range(9))), *crowd(6, 40, 10)])
    assert isinstance(server.scheduler.batch.runner, Packed) == is_batched
    assert 3 < max(server.sizes) <= 6


@pytest.fixture
def cramped(start, monkeypatch):
    """Its cache holds 128 tokens, and it lets rows in that will not fit to their end."""
    monkeypatch.setattr(packed, "_room", lambda *_: 128)
    monkeypatch.setattr(packed, "_CPU_SLICE_TOKENS", 16)
    monkeypatch.setattr(batch, "_HEADROOM_TOKENS", 1)
    server = start(model=tiny(dtype=torch.float32), max_batch=8)
    server.advance()
    return server


def test_rows_wait_for_a_full_cache_and_leave_it_empty(cramped):
    longest = request(prompt=[1] * 108, max_tokens=20)
    assert_true_to_the_model(cramped, [*crowd(8, 60, 40, seed=1), longest])
    batch = cramped.scheduler.batch
    eventually(lambda: not batch.rows)
    cramped.scheduler._soon(lambda: batch.prefixes.keep_only([])).result()
    assert batch.runner.free == 128


def test_one_request_for_long_choices_stays_within_the_reserved_cache(cramped):
    caches = []
    with cramped.model.register_forward_hook(lambda _, __, out: caches.append(list(out))):
        assert_true_to_the_model(cramped, [request(prompt=[1] * 30, n=8, max_tokens=50, seed=1)])
    assert max(cramped.sizes) == 8 and all(each == ["logits"] for each in caches)


def test_a_cache_smaller_than_the_context_is_the_stated_limit(cramped):
    backend = cramped.api.backend
    assert backend.capacity() == Capacity(8, 128) and backend.card()["max_model_len"] == 128
    assert cramped.http("/tokenize", prompt="a").json()["max_model_len"] == 128
    (cut,) = cramped.complete([1] * 120, max_tokens=20, extra_body=LONG).choices
    assert (len(cut.token_ids), cut.finish_reason) == (8, "length")
    refused = cramped.http("/v1/completions", prompt=[2] * 150)
    assert refused.json()["error"]["code"] == "context_length_exceeded"
    with pytest.raises(Unavailable, match="holds only 128"):  # so that another volunteer goes on
        trio.run(backend.run, request(prompt=[1] * 120, for_gateway=True), lambda _: None)


def test_a_gateway_is_offered_only_the_slots_that_memory_and_other_clients_leave(cramped):
    def slots_during(asked):
        with cramped.interrupted(partial(trio.run, backend.run, asked, lambda _: None), 2):
            slots = backend.capacity().slots
            cramped.scheduler._soon(lambda: None)
        return slots

    backend = cramped.api.backend
    assert slots_during(request(prompt=[1], n=3, max_tokens=4)) == 5
    assert slots_during(request(prompt=[1], n=3, max_tokens=4, for_gateway=True)) == 8
    assert slots_during(request(prompt=[1] * 60, for_gateway=True)) == 2


def test_a_model_whose_requests_take_turns_offers_slots_for_one_job(start):
    server = start(model=tiny("mamba", state_size=4))
    server.advance()
    backend = server.api.backend
    assert backend.capacity().slots == 1
    trio.run(backend.run, request(prompt=[1], n=4, for_gateway=True), lambda _: None)
    assert backend.capacity().slots == 4


def test_a_model_whose_requests_take_turns_keeps_within_its_cap(start):
    model = tiny("lfm2", dtype=torch.float32, layer_types=["conv", "full_attention"])
    server, free = start(model=model, cache_bytes=100 * 128), []  # a token takes 128 bytes
    server.advance()
    runner = server.scheduler.batch.runner
    with server.model.register_forward_hook(lambda *_: free.append(runner.free)):
        assert_true_to_the_model(server, [request(prompt=[1] * 30, n=4, max_tokens=30, seed=1)])
    assert runner.room == 100 and 0 <= min(free) < 10


def test_choices_start_as_there_is_room_for_them_and_share_the_prompt(start):
    server, read = start(model=tiny(dtype=torch.float32), max_batch=3), []
    server.advance()
    requests = [request(prompt=[1], max_tokens=5), request(prompt=[2] * 100, n=3)]
    with server.model.model.embed_tokens.register_forward_hook(
        lambda _, inputs, __: read.append(inputs[0].numel())
    ):
        assert_true_to_the_model(server, requests)
    assert read[:3] == [1, 1 + 100, 1 + 2] and sum(read) < 2 * 100 and max(server.sizes) == 3


def test_a_batch_takes_one_pass_a_token_and_reads_each_prompt_once(server):
    read = []
    with server.model.model.embed_tokens.register_forward_hook(
        lambda _, inputs, __: read.append(inputs[0].numel())
    ):
        generate(server, *(request(prompt=[n] * 50, n=4) for n in range(3)))
    assert len(read) < 12 + 6 and sum(read) <= 3 * (50 + 4 * 12)


def test_a_short_request_overtakes_a_long_one_whose_client_then_frees_its_place(server):
    with server.complete(stream=True, **ENDLESS) as stream:
        next(stream)
        before = server.scheduler.counts.tokens
        assert server.complete(max_tokens=5).usage.completion_tokens == 5
    server.complete(n=32, temperature=1, max_tokens=1)  # it needs every place
    assert server.scheduler.counts.tokens - before < 3000


def test_a_seed_gives_the_same_draws_directly_and_for_a_gateway(server):
    asked = request(prompt=[1, 2], n=2, seed=7, top_p=0.9)
    assert generate(server, asked) == generate(server, replace(asked, for_gateway=True))


def test_with_a_batch_of_one_load_changes_no_bit_of_a_reply(start):
    server = start(max_batch=1)
    server.advance()
    requests = [
        request(prompt=["ab", "c" * n], n=2, seed=n, top_p=0.9, max_tokens=5) for n in (1, 2, 3)
    ]
    assert generate(server, *requests) == [generate(server, each)[0] for each in requests]


def test_requests_that_draw_together_keep_their_own_seeds_and_settings(server):
    settings = [{}, {}, {"top_p": 0.5}, {"top_p": 0.5}, {"top_k": 2}, {"frequency_penalty": 2}]
    requests = [request(prompt=[n] * (n + 1), seed=n, **each) for n, each in enumerate(settings)]
    together = [ids(choices[0]) for choices in generate(server, *requests)]
    assert together == [ids(generate(server, each)[0][0]) for each in requests]


def test_one_rows_broken_logits_spare_the_requests_that_draw_with_it(server):
    def spoil_the_short_prompt(reads, **options):
        logits = read(reads, **options)
        logits[[len(reads) > 1 and len(each.row.prompt) == 1 for each in reads]] = torch.nan
        return logits

    read = (runner := server.scheduler.batch.runner).read
    spared = partial(server.complete, [1, 2], temperature=1, extra_body=LONG)
    with mock.patch.object(runner, "read", spoil_the_short_prompt):
        with server.interrupted(spared, 2) as reply:
            spoilt = server.http("/v1/completions", prompt=[1], logprobs=2)
        assert (spoilt.status_code, len(reply.result().choices[0].token_ids)) == (500, 8)


def test_a_gateways_request_can_be_checked_and_resumed_in_any_batch(server):
    asked = request(prompt=[5, 6, 7], n=3, seed=11, for_gateway=True)
    (whole,) = generate(server, asked)
    for choice, tokens in whole.items():
        with torch.inference_mode():
            logits = server.reference(torch.tensor([[5, 6, 7, *ids(tokens)]])).logits[0, 2:-1]
        draws = [seeded.Draw(11, choice, 3 + at) for at in range(12)]
        assert seeded.pick(logits, draws).tolist() == ids(tokens)
    resumed = replace(asked, resume=[ids(whole[0][:5]), None, []])
    _, rest = generate(server, request(prompt="other"), resumed)
    assert {n: ids(made) for n, made in rest.items()} == {0: ids(whole[0][5:]), 2: ids(whole[2])}


def test_widening_half_precision_changes_only_rounding(monkeypatch):
    monkeypatch.setattr(widening, "IS_NEEDED", True)
    monkeypatch.setattr(widening, "_SLICE_VALUES", 200)
    monkeypatch.setattr(widening, "_MIN_TOKENS", 4)
    model = tiny(attention_bias=True, initializer_range=0.1)
    torch.nn.init.normal_(model.model.layers[0].self_attn.v_proj.bias)
    with widening.widened(model, 8) as mode:
        wide = logprobs_of(model, [1, 2], list(range(6)))
    assert mode and wide == pytest.approx(logprobs_of(model, [1, 2], list(range(6))), abs=0.05)


def test_a_failed_step_ends_only_the_requests_in_it(server):
    def fail(_, inputs, __):
        if inputs[0].numel() > 100:
            raise torch.OutOfMemoryError("no room")

    with server.model.model.embed_tokens.register_forward_hook(fail):
        failed = server.http("/v1/completions", prompt=["a" * 200, "b"])
    assert failed.status_code == 500 and "no room" in failed.text
    assert_true_to_the_model(server, crowd(3, 10, 5))
