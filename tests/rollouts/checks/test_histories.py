"""Replies that span versions, on each kind of model."""

import copy
import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch
import trio
from msgspec.structs import replace

from pulse_p2p.api.backend import LogitsNotFinite, Start
from pulse_p2p.engines.builtin.server import ServedModel
from pulse_p2p.errors import PulseError
from pulse_p2p.rollouts.checks import forward, passes
from pulse_p2p.rollouts.checks.verifier import Verifier
from pulse_p2p.rollouts.core.verdicts import Reply, Verdict
from pulse_p2p.store.home import Home
from pulse_p2p.store.retention import prune
from tests.model.following import revoke_after
from tests.model.models import tiny
from tests.processes import PATIENCE_S, eventually
from tests.rollouts.checks.architectures import ARCHITECTURES
from tests.rollouts.checks.replies import Run, Volunteer, names, pieces, request_of

TWENTY = {3 * version: version for version in range(20)}
LONG = request_of(prompt="Once upon a time there was", max_tokens=60)


@pytest.fixture(autouse=True)
def short_slices(monkeypatch):
    monkeypatch.setattr(forward, "SLICE_TOKENS", 16)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("histories"), tiny(), versions=20, share=0.05)


@pytest.fixture
def passes_made(monkeypatch):
    """The rows and the tokens in each row of every pass, with no second look for the noise."""
    made, read = [], forward.Forward.read

    def recording(self, cursor, rows, end, *arguments, **options):
        made.append((len(rows), end - cursor.read))
        return read(self, cursor, rows, end, *arguments, **options)

    monkeypatch.setattr(forward.Forward, "read", recording)
    monkeypatch.setattr(Verifier, "_measure", lambda *_: None)
    return made


@pytest.fixture(scope="module")
def calibrated(run):
    request = request_of(n=32)
    assert run.check(request, run.answer(request, {0: 0})) == Verdict()
    return run


def saying(events, read_by):
    """A copy whose pieces all have `read_by(their step)`."""
    events = copy.deepcopy(events)
    for step, event in enumerate(event for event in events if isinstance(event, list)):
        for piece in event:
            piece.read_by = read_by(step)
    return events


def test_a_reply_over_twenty_versions_passes_only_with_its_true_history(run):
    kept, reread = run.answer(LONG, TWENTY), run.answer(LONG, TWENTY, rereads=set(TWENTY))
    assert run.check(LONG, kept) == run.check(LONG, reread) == Verdict()
    assert run.check(LONG, saying(kept, lambda step: [] if step in TWENTY else None)).fault
    assert run.check(LONG, saying(reread, lambda _: None)).fault


@pytest.mark.parametrize("max_batch", [1, 8])
def test_the_built_in_servers_reply_over_twenty_versions_passes(run, max_batch):
    home, events, steps = Home(run.training.home), [], itertools.count(1)
    request, may_switch = replace(LONG, max_tokens=100), threading.Semaphore(0)

    def hold(*_):
        """Every third step waits until the next switch is queued for the model's thread."""
        if next(steps) in range(3, 60, 3):
            may_switch.release()
            eventually(server._scheduler._thread._work_queue.qsize)

    with closing(ServedModel(home, max_batch=max_batch)) as server, ThreadPoolExecutor(1) as pool:
        server.switch(home.ledger.line[0])
        server._live.model.register_forward_hook(hold)
        made = pool.submit(trio.run, server.run, request, events.append)
        for version in range(1, 20):
            assert may_switch.acquire(timeout=PATIENCE_S)
            server.switch(home.ledger.line[version])
        made.result()
    assert [event.version for event in events if isinstance(event, Start)] == list(range(20))
    for choice in range(request.n):  # only a first piece may have a history: nothing is read again
        _, *later = (piece for piece in pieces(events) if piece.choice == choice)
        assert all(piece.read_by is None for piece in later)
    assert run.check(request, events) == Verdict()


def test_a_volunteer_that_only_says_that_it_switched_is_at_fault(run):
    honest, stale = run.answer(LONG, {0: 0, 30: 19}), run.answer(LONG, {0: 0, 30: 0})
    stale[31] = honest[31]
    assert run.check(LONG, honest) == Verdict() and run.check(LONG, stale).fault


def test_a_prefix_that_older_versions_cached_passes_only_if_it_is_declared(run):
    events = run.answer(LONG, {0: 18, 30: 19}, cached=[(0, 10), (5, 12)])
    assert run.check(LONG, events) == Verdict()
    assert run.check(LONG, saying(events, lambda _: None)).fault


def test_each_token_and_the_prompt_are_read_once_and_in_slices(calibrated, passes_made):
    assert calibrated.check(LONG, calibrated.answer(LONG, {0: 0, 10: 1})) == Verdict()
    assert sum(rows * count for rows, count in passes_made) == len(LONG.prompt) - 1 + 4 * 60
    assert max(count for _, count in passes_made) == 16


def test_short_choices_share_a_pass(calibrated, passes_made):
    request = request_of(n=8, stop_token_ids=list(range(60)))
    events = calibrated.answer(request, {0: 3})
    assert len({len(event) for event in events[1:]}) > 2  # they end at different lengths
    assert calibrated.check(request, events) == Verdict()
    assert [rows for rows, _ in passes_made] == [1, 8]


def test_a_history_that_would_cost_a_pass_for_each_token_is_refused_unread(calibrated, passes_made):
    events = calibrated.answer(LONG, {0: 19})
    verdict = calibrated.check(LONG, saying(events, lambda step: [(step % 19, 5)]))
    assert "more often than we can follow" in verdict.doubt and not passes_made
    assert calibrated.check(LONG, saying(events, lambda _: [])) == Verdict()
    assert sum(rows * count for rows, count in passes_made) == len(LONG.prompt) - 1 + 4 * 60


def test_replies_go_through_the_versions_together_if_their_caches_fit(
    calibrated, passes_made, monkeypatch
):
    requests = [request_of(seed=seed, n=2) for seed in range(3)]
    replies = [Reply(next(names), r, calibrated.answer(r, {0: 4, 6: 7}), True) for r in requests]
    visited, move_to = [], passes.Reader.move_to
    monkeypatch.setattr(
        passes.Reader, "move_to", lambda r, m, p: visited.append(m.version) or move_to(r, m, p)
    )
    assert calibrated.verifier.check(replies) == [Verdict()] * 3 and visited == [4, 7]
    monkeypatch.setattr(passes, "free_bytes", lambda _: 0)
    assert calibrated.verifier.check(replies) == [Verdict()] * 3 and visited == [4, 7] * 7


def test_several_devices_share_a_batch_and_one_cheat_spoils_no_other_reply(run):
    verifier = Verifier(run.training.home, ["cpu", "cpu"], max_lag=2)
    honest, hot = (run.answer(request_of(temperature=t), {0: 1, 5: 2}) for t in (1.0, 3.0))
    made = [("ann", honest), ("eve", hot), ("bob", honest), ("eve", honest)]
    ann, eve, bob, later = verifier.check([Reply(w, request_of(), e, True) for w, e in made])
    assert ann == bob == Verdict() and eve.fault and later.doubt
    assert all(reader._live.manifest for reader in verifier._readers)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture_passes_across_switches_and_a_cheat_does_not(tmp_path, kind):
    run = Run(tmp_path, ARCHITECTURES[kind](), dtype="float32")
    assert run.check(LONG, run.answer(LONG, {0: 0, 20: 1, 50: 2})) == Verdict()
    assert "sampler" in run.check(LONG, run.answer(replace(LONG, seed=8), {0: 2})).fault


@pytest.mark.parametrize("published", [torch.float32, torch.float16, torch.bfloat16])
def test_a_volunteer_may_compute_in_another_precision_than_the_checkpoints(tmp_path, published):
    run = Run(tmp_path, tiny(dtype=published, tie_word_embeddings=True), versions=2)
    for dtype in "float32", "float16", "bfloat16":
        volunteer = Volunteer(run.training.home, dtype)
        for fields in {"temperature": 0.0}, {"temperature": 0.05}, {"top_p": 0.9}:
            request = replace(LONG, logprobs_mode="processed_logprobs", **fields)
            events = volunteer.answer(request, {0: 0, 30: 1})
            assert run.check(request, events, name=dtype) == Verdict()


def test_long_rope_passes_on_both_sides_of_its_boundary_and_as_vllm_applies_it(tmp_path):
    run = Run(tmp_path, ARCHITECTURES["longrope"]())
    for length in 39, 40, 41, 70:
        request = request_of(prompt=list(range(length)))
        assert run.check(request, run.answer(request, {0: 2})) == Verdict()
    assert run.check(LONG, run.answer(LONG, {0: 2}, rereads={30})) == Verdict()
    config = run.volunteer.live.model.config
    config.original_max_position_embeddings = 2
    config.rope_parameters["original_max_position_embeddings"] = 2
    assert run.check(LONG, run.answer(LONG, {0: 2})) == Verdict()


def test_our_own_trouble_with_one_version_accuses_nobody_and_spares_the_others(tmp_path):
    run, request = Run(tmp_path, tiny()), request_of()
    replies = [Reply("ann", request, run.answer(request, {0: v}), True) for v in range(3)]
    with torch.no_grad():
        run.training.model.model.norm.weight.fill_(torch.finfo(torch.bfloat16).max)
    revoke_after(run.training.home, 1)
    overflowing = run.training.publish(share=0)
    claimed = copy.deepcopy(replies[2])
    claimed.events[0].weights_id = overflowing.weights_id
    *passed, revoked, overflowed = run.verifier.check([*replies, claimed])
    assert passed == [Verdict()] * 2 and math.isfinite(run.verifier.judge.noises["full"].level)
    assert isinstance(revoked, PulseError) and isinstance(overflowed, LogitsNotFinite)


def test_a_verifier_that_follows_the_run_needs_no_store_to_go_back(tmp_path):
    run = Run(tmp_path, tiny(), versions=1, share=0.005)
    for _ in range(8):
        run.verifier.follow()
        run.training.publish(share=0.005)
    run.volunteer.home.refresh()
    events = run.answer(LONG, {0: 0, 20: 3, 40: 7})
    assert run.check(LONG, run.answer(LONG, {0: 8})) == Verdict()
    (run.training.home / "items").rename(tmp_path / "away")
    assert run.check(LONG, events) == Verdict()


def test_a_reply_is_checked_after_the_home_has_pruned_its_versions(tmp_path):
    run = Run(tmp_path, tiny(), versions=2, share=0.005)
    events = run.answer(LONG, {0: 0, 20: 1})
    assert run.check(LONG, events) == Verdict()
    for _ in range(4):
        run.training.publish(share=0.005, base_every=1)
        run.verifier.follow()
    prune(home := Home(run.training.home))
    assert min(home.ledger.line) > 1
    assert run.check(LONG, events) == Verdict()
