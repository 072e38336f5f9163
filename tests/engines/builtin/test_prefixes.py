"""What a request may reuse of those before it. The tokens that are read show what it did."""

import pytest
import torch
import trio

from pulse_p2p.api.requests import Completion
from pulse_p2p.engines.builtin import packed
from tests.engines.builtin.served import logprobs_of
from tests.model.models import tiny

FIRST = list(range(40))
GATEWAYS = {"for_gateway": True, "min_version": 0, "seed": 1}


def turn(server, prompt, **fields):
    """How many of the prompt's tokens were not read, and the pieces of the first choice."""
    backend, events = server.api.backend, []
    before = backend.counts.read_tokens
    usual = {"max_tokens": 4, "ignore_eos": True, "logprobs": 0}
    trio.run(backend.run, request := Completion(prompt=prompt, **usual | fields), events.append)
    read = backend.counts.read_tokens - before - request.n * (request.max_tokens - 1)
    pieces = [p for event in events if isinstance(event, list) for p in event if not p.choice]
    return len(prompt) - read, pieces


def continued(prompt, pieces):
    return [*prompt, *(piece.tokens[0].id for piece in pieces), 7, 8, 9]


def test_a_later_turn_reads_only_what_is_new_and_gets_the_same_logprobs(server):
    salt = {"cache_salt": "later", "n": 2}
    prompt = continued(FIRST, turn(server, FIRST, **salt)[1])
    reused, pieces = turn(server, prompt, **salt)
    assert (reused, pieces[0].read_by) == (43, None)
    ids, logprobs = zip(*((p.tokens[0].id, p.tokens[0].logprob) for p in pieces), strict=True)
    assert logprobs == pytest.approx(logprobs_of(server.reference, prompt, list(ids)), abs=1e-4)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (GATEWAYS, {}),
        ({}, GATEWAYS),
        ({}, {"cache_salt": "another"}),
        ({}, {"seed": 1}),
        ({}, {"temperature": 0}),
    ],
)
def test_what_must_stay_apart_or_be_repeatable_reuses_nothing(server, request, first, second):
    salt = {"cache_salt": request.node.name}
    prompt = continued(FIRST, turn(server, FIRST, **salt | first)[1])
    assert turn(server, prompt, **salt | second)[0] == 0


def test_an_older_versions_prefix_is_only_for_a_later_turn_within_its_lag(start):
    server = start()
    server.advance()
    cases = [GATEWAYS, GATEWAYS | {"min_version": 1}, GATEWAYS | {"version": 1}, {}]
    cases = [case | {"cache_salt": str(n)} for n, case in enumerate(cases)]
    old = [case | {"min_version": 0, "version": None} for case in cases]
    prompts = [continued(FIRST, turn(server, FIRST, **case)[1]) for case in old]
    server.advance()
    assert turn(server, FIRST[:20] + [99] * 30, **cases[0])[0] == 0  # another episode
    turns = [turn(server, prompt, **case) for prompt, case in zip(prompts, cases, strict=True)]
    assert [(n, pieces[0].read_by) for n, pieces in turns] == [(43, [(0, 43)]), *[(0, None)] * 3]
    server.advance()
    prompt = continued(prompts[0], turns[0][1])
    assert turn(server, prompt, **cases[0])[1][0].read_by == [(0, 43), (1, 7)]
    served = server.api.backend.served()
    server.api.backend.withdraw("it was revoked")
    server.api.backend.switch(served)
    assert turn(server, [*prompt, 1], **cases[0])[0] == 0


def test_prefixes_give_way_to_requests_and_the_least_used_goes_first(start, monkeypatch):
    monkeypatch.setattr(packed, "_room", lambda *_: 128)
    server = start(model=tiny(dtype=torch.float32))
    server.advance()
    prompts = [[n] * 40 for n in range(3)]
    assert [turn(server, prompts[n])[0] for n in (0, 1, 0)] == [0, 0, 39]
    assert turn(server, prompts[2])[0] == 0
    assert [turn(server, prompts[n])[0] for n in (0, 1)] == [39, 0]
    reused, pieces = turn(server, [5] * 20, max_tokens=108)
    assert reused == 0 and not any(piece.read_by is not None for piece in pieces)
