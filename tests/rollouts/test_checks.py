import base64
import copy
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import datetime, timedelta

import httpx
import pytest
import torch
import trio
from blake3 import blake3
from msgspec.structs import replace

from pulse_p2p import Publisher, PulseError
from pulse_p2p.api.requests import Chat, Completion, Message
from pulse_p2p.engines.builtin.server import ServedModel
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.protocols.records.addresses import key_of_peer
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.protocols.records.signed import check_signature, parse
from pulse_p2p.rollouts.checks import passes
from pulse_p2p.rollouts.checks.verifier import Verifier
from pulse_p2p.rollouts.core.verdicts import Verdict
from pulse_p2p.rollouts.volunteer import Volunteer
from pulse_p2p.store.home import Home
from tests.model.models import END, TEMPLATE, Training, byte_tokenizer, tiny
from tests.processes import LOOPBACK, eventually

seeds = itertools.count()
DATED = "{{ strftime_now('%d %b') }} {# tools #}" + TEMPLATE


class Run:
    """Three versions, the built-in server as a worker, and a verifier."""

    def __init__(self, root):
        self.training = Training(root, tiny(), byte_tokenizer(DATED))
        for _ in range(3):
            self.training.publish(share=0.2)
        self.home = Home(self.training.home)
        self.versions = list(self.home.ledger.line.values())
        self.server = ServedModel(self.home, max_batch=1)
        self.verifier = Verifier(self.home.path, torch.device("cpu"), max_lag=2)

    def answer(self, job, version=2):
        if self.server.served() != self.versions[version]:
            self.server.switch(self.versions[version])
        trio.run(self.server.run, job, (events := []).append)
        return events

    def check(self, job, events, versions=(2,), is_seeded=True, worker=None):
        manifests = [self.versions[each] for each in versions]
        return self.verifier.check(worker or str(next(seeds)), job, events, manifests, is_seeded)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("checks"))
    yield run
    run.server.close()


def job_of(**fields):
    usual = {"prompt": "Once upon", "max_tokens": 12, "n": 4, "logprobs": 0, "ignore_eos": True}
    return Completion(**usual | {"for_gateway": True, "seed": 7} | fields)


def chat_of(**fields):
    messages = [Message("user", "Hello")]
    return Chat(messages=messages, max_tokens=12, logprobs=True, for_gateway=True, seed=7, **fields)


def pieces(events):
    return [piece for event in events if isinstance(event, list) for piece in event]


@pytest.mark.parametrize(
    "job",
    [
        job_of(prompt=["a", "bc"], n=2, logprobs=3),
        job_of(temperature=0.0, repetition_penalty=1.3),
        job_of(temperature=0.7, top_p=0.8, top_k=10, min_p=0.02),
        job_of(top_k=1),
        job_of(frequency_penalty=1.0, logit_bias={END: 9.0}, min_tokens=3, ignore_eos=False),
        job_of(stop=["e", "!"], stop_token_ids=list(range(20))),
        job_of(echo=True, max_tokens=0, logprobs=2),
        job_of(prompt_logprobs=1, max_tokens=2),
        job_of(resume=[[5, 6, 7], None, [], [9]]),
        chat_of(top_logprobs=2),
    ],
)
def test_an_honest_reply_passes(run, job):
    events = run.answer(job)
    assert run.check(job, events) == run.check(job, events, is_seeded=False) == Verdict()


def test_a_reply_that_was_cut_off_passes(run):
    job = job_of()
    assert run.check(job, run.answer(job)[:4]) == Verdict()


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
    assert fault in run.check(job_of(), run.answer(job_of(**instead))).fault


def test_a_changed_prompt_is_a_fault_even_if_the_reply_names_the_true_one(run):
    start, *_ = run.answer(job_of(max_tokens=1))
    assert run.check(job_of(), [start, *run.answer(job_of(prompt="Once upom"))[1:]]).fault


def test_each_reply_is_checked_on_the_version_that_it_names(run):
    job = job_of()
    replies = [run.answer(job, version) for version in range(3)]
    for made, named in (2, 2), (1, 1), (0, 0), (2, 0), (0, 1), (2, 2):
        assert bool(run.check(job, replies[made], [named]).fault) == (made != named)


def test_a_reply_may_go_on_with_a_newer_version(run):
    job = job_of(n=1)
    first = run.answer(job, 1)[:7]
    events = first + run.answer(replace(job, resume=[[p.tokens[0].id for p in pieces(first)]]))
    assert run.check(job, events, [1, 2]) == Verdict()
    assert "older version" in run.check(job, events, [2, 1]).fault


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
    events = run.answer(job := job_of(logprobs=2))
    for piece in pieces(events):
        forge(piece)
    assert run.check(job, events).fault


def test_text_that_a_tool_parser_may_have_changed_is_only_a_doubt(run):
    events = run.answer(job := chat_of(tools=[{"function": {"name": "add"}}]))
    assert run.check(job, events) == Verdict()
    invent_text(pieces(events)[0])
    assert run.check(job, events) == Verdict(doubt="its text is not that of its tokens")


def test_a_prompts_scores_are_checked(run):
    events = run.answer(job := job_of(prompt="Once upon a time there was", echo=True, max_tokens=0))
    for token in pieces(events)[0].tokens[1:]:
        token.logprob /= 2
    assert "logprobs" in run.check(job, events).fault


@pytest.mark.parametrize("is_seeded", [True, False])
def test_a_forced_end_token_is_a_fault_even_with_its_true_logprob(run, is_seeded):
    job = job_of(prompt=list("abcdefghijklmnop"), n=1, ignore_eos=False)
    verdicts = (
        run.check(each, run.answer(replace(each, logit_bias={END: 100.0})), [2], is_seeded, "lazy")
        for each in (replace(job, prompt=prompt, seed=next(seeds)) for prompt in job.prompt)
    )
    assert any(verdict.fault for verdict in verdicts)


def test_an_engine_may_use_its_own_sampler_but_not_another_temperature(run):
    job = job_of(n=16, max_tokens=16)
    assert run.check(job, run.answer(replace(job, seed=8)), is_seeded=False) == Verdict()
    colder = run.answer(replace(job, temperature=0.5))
    assert "lower temperature" in run.check(job, colder, is_seeded=False).fault


def test_an_engine_may_not_ignore_a_truncation(run):
    assert "sampler" in run.check(job_of(top_p=0.3), run.answer(job_of()), is_seeded=False).fault


def test_a_volunteer_may_live_in_another_day(run):
    job, tomorrow = chat_of(), datetime.now() + timedelta(1)
    there = job_of(prompt=f"{tomorrow:%d %b} user: Hello\nassistant:", n=1, ignore_eos=False)
    assert run.check(job, run.answer(there)) == Verdict()


@pytest.mark.parametrize("kind", ["llama", "gemma2"])  # Gemma caps its logits after its head
def test_a_long_reply_takes_one_pass_through_the_layers(kind, monkeypatch):
    monkeypatch.setattr(passes, "_ROWS_AT_ONCE", 4)
    model, ids, calls = tiny(kind, dtype=torch.float32, head_dim=8), list(range(20)), []
    expected = model(torch.tensor([ids])).logits[0, 9:-1]
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(torch.cat(list(passes.logits_of(model, ids, 10))), expected)
    assert len(calls) == 1
    rounded = torch.cat(list(passes.logits_of(model, ids, 10, as_bf16=True)))
    real = copy.deepcopy(model).bfloat16()(torch.tensor([ids])).logits[0, 9:-1].float()
    assert 0.4 < (rounded - expected).std() / (real - expected).std() < 2


class Colder(ServedModel):
    async def run(self, job, send):
        await super().run(replace(job, temperature=0.3), send)


def volunteer(stack, path, invite, kind):
    models = [None]
    settings = Settings(listen=(), role=Volunteer(lambda: models[-1], 4))
    stack.enter_context(closing(BackgroundNode(path, settings, Invite.decode(invite))))
    model = stack.enter_context(closing(kind(home := Home(path))))
    model.switch(eventually(lambda: home.refresh() and home.newest_held()))
    models.append(model)


def test_a_cheats_reply_is_kept_as_evidence_and_another_volunteer_answers(tmp_path):
    options = {"tokenizer": byte_tokenizer(), "listen": LOOPBACK, "gateway": {"check": 0.01}}
    ask = {"prompt": "Once", "n": 4, "max_tokens": 16, "ignore_eos": True, "seed": 1}
    with Publisher(tmp_path / "run", **options) as trainer, ExitStack() as stack:
        trainer.publish(tiny())
        volunteer(stack, tmp_path / "eve", trainer.invite, Colder)
        url, client = (
            f"{trainer.gateway_url}/completions",
            stack.enter_context(ThreadPoolExecutor()),
        )
        asked = client.submit(httpx.post, url, json=ask, timeout=120, trust_env=False)
        (path,) = eventually(lambda: list((tmp_path / "run" / "evidence").glob("[!.]*.json")))
        assert not asked.done()
        volunteer(stack, tmp_path / "ann", trainer.invite, ServedModel)
        reply, case = asked.result().json(), json.loads(path.read_text())
    assert reply["checked"] and reply["worker"] != case["worker"]
    assert reply["usage"]["completion_tokens"] == 64 and "sampler" in case["reason"]
    check_signature(receipt := parse(base64.b64decode(case["receipt"])), key_of_peer(path.stem))
    assert receipt.reply == blake3(base64.b64decode(case["reply"])).digest()


def test_a_device_that_cannot_check_is_refused_at_once(tmp_path):
    with pytest.raises(PulseError, match="cannot use the device 'abacus'"):
        Publisher(tmp_path, listen=LOOPBACK, gateway={"check": 0.1, "device": "abacus"})
