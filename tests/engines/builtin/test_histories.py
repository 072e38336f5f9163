"""A gateway's requests under default flags, across switches, against a replay with transformers."""

import inspect
import itertools
import json
import queue
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial

import pytest
import torch

from pulse_p2p.api.backend import Start
from pulse_p2p.api.requests import Completion
from pulse_p2p.engines.builtin import batch, packed
from pulse_p2p.engines.builtin.batch import Batch
from pulse_p2p.engines.builtin.task import Task
from pulse_p2p.errors import Unavailable
from pulse_p2p.model.loading import cache_name
from tests.model.models import byte_tokenizer, tiny
from tests.processes import PATIENCE_S, eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # openai, on /v1/completions
request = partial(Completion, logprobs=0, ignore_eos=True, max_tokens=8, seed=1, for_gateway=True)


@pytest.fixture
def serving(start, monkeypatch):
    """Starts a server that reads 16 tokens of prompt in a step, and ends a drain at once."""

    def serving(kind="llama", settings=(), **options):
        model = tiny(kind, dtype=torch.float32, **dict(settings))
        server = start(model=model, drain_s=0, **options)
        server.advance()
        return server

    monkeypatch.setattr(packed, "_CPU_SLICE_TOKENS", 16)
    return serving


def submit(server, requests):
    """They all arrive before the same step. Gives each one's events, and its error or None."""
    scheduler, replies = server.scheduler, [([], Future()) for _ in requests]

    def take(events, done, outcome):
        is_last = outcome is None or isinstance(outcome, Exception)
        done.set_result(outcome) if is_last else events.append(outcome)

    pairs = zip(requests, replies, strict=True)
    tasks = [Task(each, scheduler.loaded, partial(take, *reply)) for each, reply in pairs]
    scheduler._soon(lambda: scheduler._tasks.extend(tasks))
    return replies


def across(server, requests, steps, **publishing):
    """Each request's events, when a new version arrives after each of these steps."""
    counter, held, run = itertools.count(1), queue.Queue(), Batch.run

    def run_and_hold(self, reads):
        logits = run(self, reads)
        if next(counter) in steps:
            held.put(None)
            eventually(server.scheduler._thread._work_queue.qsize)
        return logits

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(Batch, "run", run_and_hold)
        replies = submit(server, requests)
        for _ in steps:
            held.get(timeout=PATIENCE_S)
            server.advance(**publishing)
        assert [done.result(PATIENCE_S) for _, done in replies] == [None] * len(replies)
    return [events for events, _ in replies]


def replayed(server, asked, events):
    """Checks each logprob by the rules in `Piece`. Gives each choice's (version, `read_by`)."""
    model_of, choices, told = cache(server.checkpoint), {}, {}

    @torch.inference_mode()
    def read(version, state, end):
        model = model_of(version)
        name = cache_name(inspect.signature(model.forward).parameters)
        kept = {name: state["cache"]} if state["held"] else {}
        output = model(torch.tensor([state["ids"][state["held"] : end]]), use_cache=True, **kept)
        state["cache"] = output.get(name)
        state["held"] = 0 if state["cache"] is None else end
        return output.logits[0, -1].log_softmax(-1)

    for event in events:
        if isinstance(event, Start):
            start = event
            continue
        for piece in (piece for piece in event if not piece.is_prompt):
            given = asked.resume[piece.choice] if asked.resume else []
            ids = start.prompts[piece.choice // asked.n] + given
            state = choices.setdefault(piece.choice, {"ids": ids, "held": 0})
            if piece.read_by is not None:
                state["held"] = 0
                for version, count in piece.read_by:
                    read(version, state, state["held"] + count)
            (token,) = piece.tokens
            logprobs = read(start.version, state, len(state["ids"]))
            assert token.logprob == pytest.approx(logprobs[token.id].item(), abs=1e-3)
            state["ids"].append(token.id)
            told.setdefault(piece.choice, []).append((start.version, piece.read_by))
    return told


def histories(server, asked, steps, **publishing):
    return replayed(server, asked, across(server, [asked], steps, **publishing)[0])


def for_both(history):
    return {0: history, 1: history}


def kept(*counts):
    """The history of a choice that made so many tokens with each version, and was read once."""
    return [(version, None) for version, count in enumerate(counts) for _ in range(count)]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 4}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("mamba", {"state_size": 4}),
    ],
)
def test_forked_choices_keep_their_cache_across_switches(serving, kind, settings):
    asked = request(prompt=[1, 2, 3], n=2, prompt_logprobs=0)
    told = histories(serving(kind, settings), asked, [1, 2, 5])
    assert told == for_both(kept(1, 1, 3, 3))


def test_a_prompt_that_several_versions_read_names_them_in_every_choice(serving):
    told = histories(serving(), request(prompt=list(range(60)), n=2, max_tokens=2), [1, 3])
    assert told == for_both([(2, [(0, 16), (1, 32)]), (2, None)])


def test_a_choice_that_starts_after_a_switch_is_read_by_the_new_version(serving):
    server = serving(max_batch=2)
    asked = request(prompt=[1, 2, 3], n=2)
    _, events = across(server, [request(prompt=[9], max_tokens=4), asked], [2])
    assert replayed(server, asked, events) == {0: kept(2, 6), 1: [(1, []), *kept(0, 7)]}


def test_resumed_choices_share_only_a_prompt_that_the_version_in_use_read(serving):
    asked = request(prompt=[1, 2, 3], n=4, resume=[[4], None, [5, 6], [7]], max_tokens=5)
    told = histories(serving(), asked, [2])
    assert told == {0: kept(2, 2), 2: kept(1, 2), 3: [(1, []), *kept(0, 3)]}


def test_choices_that_a_full_cache_turns_out_say_that_they_were_read_again(serving, monkeypatch):
    monkeypatch.setattr(packed, "_room", lambda *_: 64)
    monkeypatch.setattr(batch, "_HEADROOM_TOKENS", 1)
    told = histories(serving(), request(prompt=[1] * 20, n=3, max_tokens=30), [5, 20, 32])
    again = [read_by for each in told.values() for _, read_by in each if read_by is not None]
    assert [] in again and [(2, 16)] in again and {len(each) for each in told.values()} == {30}


def test_a_model_without_a_cache_says_that_each_version_read_everything(serving):
    told = histories(serving("openai-gpt"), request(prompt=[1, 2], n=2, max_tokens=4), [2])
    assert told == for_both([*kept(2), (1, []), (1, None)])


def test_a_new_model_reads_the_choices_again(serving):
    server = serving()
    server.training.model.config.rms_norm_eps = 0.1
    told = histories(server, request(prompt="ab", n=2), [3])
    assert told == for_both([*kept(3), (1, []), *kept(0, 4)])


def test_small_files_that_do_not_concern_a_request_cost_it_nothing(serving):
    def edit(folder):
        path = folder / "generation_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"max_new_tokens": 9}))

    server = serving()
    server.training.tokenizer = byte_tokenizer("{{ messages }}")
    assert histories(server, request(prompt="ab"), [3], edit=edit) == {0: kept(3, 5)}


@pytest.mark.parametrize("change", ["prompt", "end token"])
def test_a_request_that_a_new_tokenizer_would_read_differently_is_ended(serving, change):
    server = serving()
    if change == "prompt":
        server.training.tokenizer.bos_token, server.training.tokenizer.add_bos_token = "<end>", True
    else:
        server.training.model.generation_config.eos_token_id = 5
    ((events, done),) = submit(server, [request(prompt="ab", max_tokens=4000)])
    eventually(lambda: events)
    server.advance()
    assert isinstance(done.result(PATIENCE_S), Unavailable)
    assert [event.version for event in events if isinstance(event, Start)] == [0]


def test_a_switch_waits_for_a_gateways_exact_version_and_holds_up_nobody_meanwhile(serving):
    server = serving()
    ((events, done),) = submit(server, [request(prompt="ab", max_tokens=4000, version=0)])
    with ThreadPoolExecutor(1) as pool:
        switched = pool.submit(server.advance)
        eventually(lambda: server.scheduler._switch)
        assert server.complete().version == 0 and not done.done()
        server.scheduler.cancel(server.scheduler._tasks[0])
        assert switched.result(PATIENCE_S).version == 1
    ((_, late),) = submit(server, [request(prompt="ab", version=0)])
    assert type(late.result(PATIENCE_S)) is Unavailable
    assert [event.version for event in events if isinstance(event, Start)] == [0]
