import itertools

import pytest
import trio
from msgspec.structs import replace

from pulse_p2p.api.backend import Start
from pulse_p2p.api.requests import Chat, Message
from pulse_p2p.engines.builtin.server import ServedModel
from pulse_p2p.rollouts.checks.verifier import Verifier
from pulse_p2p.rollouts.core.verdicts import Reply, Verdict
from pulse_p2p.store.home import Home
from tests.model.models import END, TEMPLATE, Training, byte_tokenizer, needs_tool_parser, tiny
from tests.rollouts.checks.replies import names, pieces, request_of

seeds = itertools.count()
PROCESSED = {"logprobs_mode": "processed_logprobs", "logprobs": 20}


class Run:
    """Three versions, the built-in server as a volunteer, and a verifier."""

    def __init__(self, root):
        self.training = Training(root, tiny(), byte_tokenizer("{# tools #}" + TEMPLATE))
        for _ in range(3):
            self.training.publish(share=0.2)
        self.home = Home(self.training.home)
        self.versions = list(self.home.ledger.line.values())
        self.server = ServedModel(self.home, max_batch=1)
        self.verifier = Verifier(self.home.path, ["cpu"], max_lag=2)

    def answer(self, request, version=2):
        if self.server.served() != self.versions[version]:
            self.server.switch(self.versions[version])
        trio.run(self.server.run, request, (events := []).append)
        return events

    def check(self, request, events, versions=(2,), is_seeded=True, name=None):
        """The reply's `Start` events are made to name `versions`."""
        named = (self.versions[each] for each in versions)
        events = [Start.of(next(named), e.prompts) if isinstance(e, Start) else e for e in events]
        return self.verifier.check([Reply(name or next(names), request, events, is_seeded)])[0]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("checks"))
    yield run
    run.server.close()


def chat_of(**fields):
    messages = [Message("user", "Hello")]
    return Chat(messages=messages, max_tokens=12, logprobs=True, for_gateway=True, seed=7, **fields)


@pytest.mark.parametrize(
    "asked",
    [
        request_of(prompt=["a", "bc"], n=2, logprobs=3),
        request_of(temperature=0.0, repetition_penalty=1.3),
        request_of(temperature=0.7, top_p=0.8, top_k=10, min_p=0.02),
        request_of(top_k=1),
        request_of(frequency_penalty=1.0, logit_bias={END: 9.0}, min_tokens=3, ignore_eos=False),
        request_of(stop=["e", "!"], stop_token_ids=list(range(20))),
        request_of(echo=True, max_tokens=0, logprobs=2),
        request_of(prompt_logprobs=1, max_tokens=2),
        request_of(resume=[[5, 6, 7], None, [], [9]]),
        request_of(logprobs=None),
        request_of(temperature=0.6, top_p=0.8, **PROCESSED),
        request_of(temperature=0.01, top_k=3, presence_penalty=0.5, **PROCESSED),
        request_of(temperature=0.0, min_tokens=5, repetition_penalty=1.3, **PROCESSED),
        request_of(temperature=5.0, min_p=0.5, echo=True, **PROCESSED),
        chat_of(top_logprobs=2),
    ],
)
def test_an_honest_reply_passes(run, asked):
    events = run.answer(asked)
    assert run.check(asked, events) == run.check(asked, events, is_seeded=False) == Verdict()


def test_a_reply_that_was_cut_off_passes(run):
    request = request_of()
    assert run.check(request, run.answer(request)[:4]) == Verdict()


@pytest.mark.parametrize(
    ("instead", "fault"),
    [
        ({"temperature": 0.5}, "sampler"),
        ({"seed": 8}, "sampler"),
        ({"top_k": 2}, "sampler"),
        ({"prompt": "Once upom"}, "another prompt"),
        ({"max_tokens": 11}, "ends for a reason"),
    ],
)
def test_a_reply_to_another_request_is_a_fault(run, instead, fault):
    assert fault in run.check(request_of(), run.answer(request_of(**instead))).fault


def test_a_changed_prompt_is_a_fault_even_if_the_reply_names_the_true_one(run):
    start, *_ = run.answer(request_of(max_tokens=1))
    assert run.check(request_of(), [start, *run.answer(request_of(prompt="Once upom"))[1:]]).fault


def test_each_reply_is_checked_on_the_version_that_it_names(run):
    request = request_of()
    replies = [run.answer(request, version) for version in range(3)]
    for made, named in (2, 2), (1, 1), (0, 0), (2, 0), (0, 1), (2, 2):
        assert bool(run.check(request, replies[made], [named]).fault) == (made != named)


def test_a_reply_may_go_on_with_a_newer_version(run):
    request = request_of(n=1)
    first = run.answer(request, 1)[:7]
    events = first + run.answer(replace(request, resume=[[p.tokens[0].id for p in pieces(first)]]))
    pieces(events)[6].read_by = []
    assert run.check(request, events, [1, 2]) == Verdict()
    assert "older version" in run.check(request, events, [2, 1]).fault


def invent_logprob(piece):
    piece.tokens[0].logprob *= 2


def invent_alternatives(piece):
    for token in piece.tokens[0].top:
        token.logprob -= 3


def invent_token(piece):
    piece.tokens[0].top[0].id = 10**6


def invent_text(piece):
    piece.text = "42"


@pytest.mark.parametrize("forge", [invent_logprob, invent_alternatives, invent_token, invent_text])
def test_whatever_is_invented_is_a_fault(run, forge):
    events = run.answer(request := request_of(logprobs=2))
    for piece in pieces(events):
        forge(piece)
    assert run.check(request, events).fault


@needs_tool_parser
def test_text_that_a_tool_parser_may_have_changed_is_only_a_doubt(run):
    events = run.answer(request := chat_of(tools=[{"function": {"name": "add"}}]))
    assert run.check(request, events) == Verdict()
    invent_text(pieces(events)[0])
    assert run.check(request, events) == Verdict(doubt="its text is not that of its tokens")


def test_a_prompts_scores_are_checked(run):
    events = run.answer(
        request := request_of(prompt="Once upon a time there was", echo=True, max_tokens=0)
    )
    for token in pieces(events)[0].tokens[1:]:
        token.logprob /= 2
    assert "logprobs" in run.check(request, events).fault


@pytest.mark.parametrize("is_seeded", [True, False])
def test_a_forced_end_token_is_a_fault_even_with_its_true_logprob(run, is_seeded):
    request = request_of(prompt=list("abcdefghijklmnop"), n=1, ignore_eos=False)
    verdicts = (
        run.check(each, run.answer(replace(each, logit_bias={END: 100.0})), [2], is_seeded, "lazy")
        for each in (replace(request, prompt=prompt, seed=next(seeds)) for prompt in request.prompt)
    )
    assert any(verdict.fault for verdict in verdicts)


def test_an_engine_may_use_its_own_sampler_but_not_another_temperature(run):
    request = request_of(n=16, max_tokens=16)
    assert run.check(request, run.answer(replace(request, seed=8)), is_seeded=False) == Verdict()
    colder = run.answer(replace(request, temperature=0.5))
    assert "lower temperature" in run.check(request, colder, is_seeded=False).fault


def test_an_engine_may_not_ignore_a_truncation(run):
    assert (
        "sampler"
        in run.check(request_of(top_p=0.3), run.answer(request_of()), is_seeded=False).fault
    )


def test_one_kind_of_logprobs_does_not_pass_for_the_other(run):
    raw = request_of(temperature=0.6, top_k=5, logprobs=0)
    processed = replace(raw, logprobs_mode="processed_logprobs")
    assert "logprobs" in run.check(processed, run.answer(raw)).fault
    assert "logprobs" in run.check(raw, run.answer(processed)).fault


def test_a_likely_alternative_may_not_be_said_to_be_cut_off(run):
    events = run.answer(request := request_of(top_p=0.95, **PROCESSED))
    for token in (top for piece in pieces(events) for top in piece.tokens[0].top):
        token.logprob = -9999.0
    assert "logprobs" in run.check(request, events).fault


def test_one_wrong_position_that_many_choices_share_is_only_a_doubt(run):
    events = run.answer(request := request_of(n=64, max_tokens=1))
    for piece in pieces(events):
        piece.tokens[0].logprob -= 20
    assert run.check(request, events).doubt


def test_a_reply_that_is_cut_at_the_context_passes(run):
    request = request_of(prompt=[5] * 4090, n=1, max_tokens=8)
    events = run.answer(request)
    assert len(pieces(events)) == 6 and run.check(request, events) == Verdict()
