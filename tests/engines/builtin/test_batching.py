import random
from concurrent.futures import Future
from functools import partial

import pytest
import torch
from msgspec.structs import replace

from pulse_p2p.api import seeded
from pulse_p2p.api.requests import Completion
from pulse_p2p.engines.builtin import paged, widening
from pulse_p2p.engines.builtin.task import Task
from tests.engines.builtin.served import ENDLESS, logprobs_of, needs_gpu
from tests.model.models import tiny
from tests.processes import PATIENCE_S

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, on /v1/completions
job = partial(Completion, logprobs=0, ignore_eos=True, max_tokens=12)


def generate(server, *jobs):
    """Each job arrives when the one before has made a token. Gives each one's tokens by choice."""
    scheduler, results = server.scheduler, [({}, Future()) for _ in jobs]

    def take(number, outcome):
        choices, done = results[number]
        if isinstance(outcome, list):
            if not choices and number + 1 < len(jobs):
                submit(number + 1)
            for piece in outcome:
                choices.setdefault(piece.choice, []).extend(piece.tokens)
            server.sizes.append(scheduler.counts.batch_size)
        elif outcome is None or isinstance(outcome, Exception):
            done.set_result(outcome)

    def submit(number):
        scheduler.submit(Task(jobs[number], scheduler.loaded.texts, partial(take, number)))

    server.sizes = []
    submit(0)
    assert [done.result(PATIENCE_S) for _, done in results] == [None] * len(jobs)
    return [choices for choices, _ in results]


def ids(tokens):
    return [token.id for token in tokens]


def assert_true_to_the_model(server, jobs):
    for each, choices in zip(jobs, generate(server, *jobs), strict=True):
        assert sorted(choices) == list(range(each.n))
        for tokens in choices.values():
            expected = logprobs_of(server.model, each.prompt, ids(tokens))
            assert len(tokens) == each.max_tokens
            assert [token.logprob for token in tokens] == pytest.approx(expected, abs=2e-3)


def crowd(count, longest, most_tokens, seed=0):
    draw = random.Random(seed)
    return [
        job(
            prompt=draw.choices(range(256), k=draw.choice([1, 2, draw.randint(3, longest)])),
            n=draw.choice([1, 1, 3]),
            max_tokens=draw.randint(1, most_tokens),
        )
        for _ in range(count)
    ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    ("kind", "settings", "is_batched"),
    [
        ("llama", {}, True),
        ("mistral", {"sliding_window": 6}, True),
        ("gemma3_text", {"sliding_window": 6, "sliding_window_pattern": 2, "head_dim": 8}, True),
        ("mixtral", {"num_local_experts": 3}, True),
        ("mamba", {"state_size": 4}, False),
    ],
)
def test_requests_join_and_leave_without_changing_logprobs(
    start, kind, settings, is_batched, device
):
    server = start(model=tiny(kind, dtype=torch.float32, **settings), max_batch=6, device=device)
    server.advance()
    assert_true_to_the_model(server, [job(prompt=list(range(9))), *crowd(6, 40, 10)])
    assert bool(server.scheduler.batch) == is_batched and 3 < max(server.sizes) <= 6


def test_rows_wait_for_a_full_cache_or_go_on_outside_it(start, monkeypatch):
    monkeypatch.setattr(paged, "_sizes", lambda *_: (128, 16))
    server = start(model=tiny(dtype=torch.float32), max_batch=8)
    server.advance()
    too_long = [job(prompt=[1] * 120, max_tokens=20), job(prompt=[2] * 150, n=2)]
    assert_true_to_the_model(server, [*crowd(8, 60, 40, seed=1), *too_long])


def test_a_batch_takes_one_pass_a_token_and_reads_each_prompt_once(server):
    read = []
    with server.model.model.embed_tokens.register_forward_hook(
        lambda _, inputs, __: read.append(inputs[0].numel())
    ):
        generate(server, *(job(prompt=[n] * 50, n=4) for n in range(3)))
    assert len(read) < 12 + 6 and sum(read) <= 3 * (50 + 4 * 12)


def test_a_short_request_overtakes_a_long_one_whose_client_then_frees_its_place(server):
    with server.complete(stream=True, **ENDLESS) as stream:
        next(stream)
        before = server.scheduler.counts.tokens
        assert server.complete(max_tokens=5).usage.completion_tokens == 5
    server.complete(n=32, temperature=1, max_tokens=1)  # it needs every place
    assert server.scheduler.counts.tokens - before < 3000


def test_a_seed_gives_the_same_draws_directly_and_for_a_gateway(server):
    asked = job(prompt=[1, 2], n=2, seed=7, top_p=0.9)
    assert generate(server, asked) == generate(server, replace(asked, for_gateway=True))


def test_with_a_batch_of_one_load_changes_no_bit_of_a_reply(start):
    server = start(max_batch=1)
    server.advance()
    jobs = [job(prompt=["ab", "c" * n], n=2, seed=n, top_p=0.9, max_tokens=5) for n in (1, 2, 3)]
    assert generate(server, *jobs) == [generate(server, each)[0] for each in jobs]


def test_a_gateways_job_can_be_checked_and_resumed_in_any_batch(server):
    asked = job(prompt=[5, 6, 7], n=3, seed=11, for_gateway=True)
    (whole,) = generate(server, asked)
    for choice, tokens in whole.items():
        with torch.inference_mode():
            logits = server.model(torch.tensor([[5, 6, 7, *ids(tokens)]])).logits[0, 2:-1]
        draws = [seeded.Draw(11, choice, 3 + at) for at in range(12)]
        assert seeded.pick(logits, draws).tolist() == ids(tokens)
    resumed = replace(asked, resume=[ids(whole[0][:5]), None, []])
    _, rest = generate(server, job(prompt="other"), resumed)
    assert {n: ids(made) for n, made in rest.items()} == {0: ids(whole[0][5:]), 2: ids(whole[2])}


def test_widening_half_precision_changes_only_rounding(monkeypatch):
    monkeypatch.setattr(widening, "IS_NEEDED", True)
    monkeypatch.setattr(widening, "_SLICE_VALUES", 200)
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
