from functools import partial

import openai
import pytest
import torch

from tests.engines.builtin.served import ENDLESS, LONG, logprobs_of
from tests.model.following import revoke_after
from tests.model.models import byte_tokenizer, load, tiny

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, on /v1/completions


@pytest.fixture
def continuing(start):
    """It serves version 0, and holds version 1."""
    server = start(model=tiny(dtype=torch.float32), keeps_requests=True)
    server.manifests = [server.advance(), server.training.publish()]
    return server


def scored(server, version, prompt, tokens):
    model = load(server.training.folders[version])
    return pytest.approx(logprobs_of(model, prompt, tokens), abs=1e-3)


@pytest.mark.parametrize("prompts", [[[1, 2, 3]], [[1, 2, 3], [4, 5]]], ids=["alone", "batched"])
def test_continue_names_the_version_of_each_token_and_leaves_no_old_prefix(continuing, prompts):
    server = continuing
    ask = partial(server.complete, prompts, temperature=1, extra_body=LONG)
    with server.interrupted(ask, steps=3) as reply:
        assert server.node.step() == 1
    old, new = (f"v{each.version}-{each.weights_id.hex()}" for each in server.manifests)
    assert reply.result().version == 0
    for prompt, choice in zip(prompts, reply.result().choices, strict=True):
        runs = [{"version": old, "start": 0, "end": 3}, {"version": new, "start": 3, "end": 8}]
        assert choice.weight_versions == runs
        logprobs, tokens = choice.logprobs.token_logprobs, choice.token_ids
        assert logprobs[:3] == scored(server, 0, prompt, tokens[:3])
        assert logprobs[3:] != scored(server, 0, prompt + tokens[:3], tokens[3:])
    for prompt, choice in zip(prompts, ask().choices, strict=True):
        assert choice.logprobs.token_logprobs == scored(server, 1, prompt, choice.token_ids)
    figures = {each.name: each.value for each in server.scheduler.counts.section().figures}
    assert figures["paused_seconds_total"] > 0 and figures["queue_wait_seconds_total"] > 0
    assert (figures["tokens_total"], figures["requests_total"]) == (16 * len(prompts), 2)


def test_each_chunk_names_the_version_that_made_it(continuing):
    server = continuing
    with server.interrupted(lambda: list(server.complete(stream=True, extra_body=LONG)), 3) as made:
        server.node.step()
    assert [chunk.version for chunk in made.result()] == [0] * 3 + [1] * 5
    assert [run["end"] for run in made.result()[-1].choices[0].weight_versions] == [3, 8]


@pytest.mark.parametrize("cause", ["version", "tokenizer"])
def test_a_request_drains_if_it_names_a_version_or_the_tokenizer_changes(continuing, cause):
    server, extra = continuing, LONG | ({"version": 0} if cause == "version" else {})
    if cause == "tokenizer":
        server.training.tokenizer = byte_tokenizer("{{ messages }}")
        server.training.publish()
    with server.interrupted(partial(server.complete, [1, 2], extra_body=extra), 3) as reply:
        assert server.node.step() > 0
    (choice,) = reply.result().choices
    assert choice.logprobs.token_logprobs == scored(server, 0, [1, 2], choice.token_ids)
    assert len(choice.token_ids) == 8 and "weight_versions" not in choice.to_dict()


def test_a_pinned_server_stays_and_refuses_other_versions(start):
    server = start(pin=1)
    server.training.publish()
    assert server.node.step() is None
    server.advance()
    server.training.publish()
    assert server.node.step() == 1 == server.complete(extra_body={"version": 1}).version
    for path in "/v1/completions", "/tokenize":
        refused = server.http(path, prompt="a", version=2)
        assert refused.status_code == 400 and "but 1 is served" in refused.text
    assert server.http("/v1/completions", prompt="a", min_version=2).status_code == 503


def test_a_withdrawn_version_gets_503_until_the_next_good_one(start):
    server = start()
    server.advance()
    stream = server.complete(stream=True, **ENDLESS)
    revoke_after(server.training.home, "none")
    assert server.node.step() is None and server.node.withdrawn == [0]
    with pytest.raises(openai.APIError, match="no longer part of the run"):
        list(stream)
    for reply in server.http("/health"), server.http("/v1/completions", prompt="a"):
        assert reply.status_code == 503 and "no longer part of the run" in reply.text
    assert not list(server.client.models.list())
    manifest = server.advance()
    reply = server.complete()
    assert reply.system_fingerprint == manifest.weights_id.hex()
    assert server.http("/health").status_code == 200


def test_a_drain_does_not_delay_a_withdrawal(start, monkeypatch):
    server = start()
    server.advance()
    server.training.publish()
    stream, switch = server.complete(stream=True, **ENDLESS), server.scheduler.switch

    def revoke_and_switch(*arguments, **options):
        revoke_after(server.training.home, "none")
        switch(*arguments, **options)

    monkeypatch.setattr(server.scheduler, "switch", revoke_and_switch)
    assert server.node.step() is None and server.node.withdrawn == [0]
    with pytest.raises(openai.APIError, match="no longer part of the run"):
        list(stream)
