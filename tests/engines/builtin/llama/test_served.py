from functools import partial

import pytest
import torch
import trio

from pulse_p2p.api.backend import Capacity
from pulse_p2p.engines.builtin.llama import runner as llama
from pulse_p2p.engines.choices import Backend
from pulse_p2p.rollouts.checks.verifier import Verifier
from pulse_p2p.rollouts.core.verdicts import Reply, Verdict
from tests.engines.builtin.llama.families import FAMILIES
from tests.engines.builtin.served import IDS, LONG, logprobs_of
from tests.engines.builtin.test_batching import crowd, generate, ids
from tests.rollouts.checks.replies import names, request_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]
CACHES = ["qwen3", "gemma3", "qwen3.5"]  # plain, with sliding windows, and with recurrent layers


@pytest.fixture
def serve(start):
    def serve(family, dtype=torch.float32, **options):
        server = start(model=FAMILIES[family](dtype=dtype), backend=Backend.LLAMA_CPP, **options)
        server.advance()
        return server

    return serve


def close_to(expected):
    return pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("family", CACHES)
@pytest.mark.parametrize("max_batch", [2, 6])
def test_requests_join_and_leave_without_changing_logprobs(monkeypatch, serve, family, max_batch):
    monkeypatch.setattr(llama.Llama, "slice_tokens", 16)
    server, requests = serve(family, max_batch=max_batch), crowd(12, 60, 30)
    reference = server.reference
    for each, choices in zip(requests, generate(server, *requests), strict=True):
        assert sorted(choices) == list(range(each.n))
        for tokens in choices.values():
            expected = logprobs_of(reference, each.prompt, ids(tokens))
            assert [token.logprob for token in tokens] == close_to(expected)
    assert max(server.sizes) == max_batch
    assert server.api.backend.capacity() == Capacity(max_batch)


@pytest.mark.parametrize("family", CACHES)
def test_an_episodes_next_turn_reads_only_what_is_new(serve, family):
    server, prompt = serve(family), list(range(80))
    first = server.complete(prompt, temperature=1, extra_body=LONG).choices[0]
    prompt += [*first.token_ids, 1, 2, 3]
    second = server.complete(prompt, temperature=1, extra_body=LONG).choices[0]
    assert server.scheduler.counts.reused_tokens == 87
    expected = logprobs_of(server.reference, prompt, second.token_ids)
    assert second.logprobs.token_logprobs == close_to(expected)


def test_a_prompt_is_scored_and_a_step_changes_its_scores(serve):
    server, prompt = serve("llama"), [each % 256 for each in range(700)]
    for _ in range(2):
        choice = server.complete(prompt, echo=True, max_tokens=0, extra_body=IDS).choices[0]
        expected = logprobs_of(server.reference, prompt[:1], prompt[1:])
        assert choice.logprobs.token_logprobs[1:] == close_to(expected)
        server.advance(share=0.2)


def test_it_tells_a_gateway_and_a_client_that_it_cannot_report_experts(serve):
    server = serve("qwen3-mixture")
    assert server.api.backend.capacity().lacks == {"routed_experts"}
    refused = server.http("/v1/completions", prompt="a", return_routed_experts=True)
    assert refused.status_code == 400 and "--backend torch" in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((name, torch.bfloat16) for name in FAMILIES),
        ("llama", torch.float16),
        ("llama", torch.float32),
    ],
)
def test_its_honest_replies_pass_the_full_checks_across_a_switch(serve, family, dtype):
    server = serve(family, dtype)
    backend, verifier = server.api.backend, Verifier(server.training.home, ["cpu"], max_lag=2)
    for asked in (request_of(n=4, max_tokens=60), request_of(max_tokens=60, top_p=0.9, logprobs=3)):
        events = []
        with server.interrupted(partial(trio.run, backend.run, asked, events.append), 20) as reply:
            server.advance()
        reply.result()
        assert len({event.version for event in events if not isinstance(event, list)}) == 2
        assert verifier.check([Reply(next(names), asked, events, True)]) == [Verdict()]
