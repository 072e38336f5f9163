import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count, repeat

import msgspec
import numpy as np
import pytest

from pulse_p2p import Overlong, PulseError, Rollouts
from pulse_p2p.api.replay import as_npy
from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.trainers.verl.server import Run
from tests.processes import eventually
from tests.rollouts.client.gateways import FakeGateway, answer, refusal

TOO_LONG = [1] * 101


@pytest.fixture
def gateway(monkeypatch):
    monkeypatch.setattr("pulse_p2p.rollouts.client.connection._RETRY_S", 0.01)
    monkeypatch.setattr("pulse_p2p.rollouts.client.connection.LOOK_EVERY_S", 0.02)
    with FakeGateway() as gateway:
        yield gateway


@pytest.fixture
def rollouts(gateway):
    with Rollouts(gateway.url, n=2, max_staleness=2, timeout_s=60) as rollouts:
        yield rollouts


def test_a_rollout_says_who_made_it_and_which_version_drew_each_token(gateway, rollouts):
    gateway.hold = lambda _: setattr(gateway, "version", 7)
    group = rollouts.generate([5], session_id="episode", temperature=0.6)
    assert (group.first_version, group.version, group.prompt_tokens) == (0, 7, [5])
    second = group.rollouts[1]
    assert (second.tokens, second.logprobs, second.versions) == ([5, 1], [-1, -2], [0, 7])
    assert (second.worker, second.checked) == ("ann", True)
    assert {"session_id": "episode", "temperature": 0.6}.items() <= gateway.requests[0].items()


@pytest.mark.parametrize(
    "fault",
    [
        b"",
        b"not HTTP",
        answer(200, '{"id": "cm', length=500),
        answer(200, '{"id": "cm'),
        answer(200, "<h1>Please sign in</h1>"),
        *(answer(status, "<h1>proxy</h1>") for status in (400, 403, 404, 502, 504)),
        *(refusal(status) for status in (429, 500, 503)),
    ],
)
def test_trouble_that_is_not_the_clients_fault_is_waited_out(gateway, rollouts, fault):
    gateway.faults = [fault] * 2
    assert rollouts.generate([5]).rollouts[0].tokens == [5, 0]
    assert len(gateway.requests) == 3


def test_a_gateway_that_restarts_is_waited_for(gateway, rollouts, caplog):
    gateway.__exit__()
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(next, rollouts.batches([[1], [2]], 2))
        eventually(lambda: "still waiting for rollouts: cannot reach" in caplog.text)
        gateway.__enter__()
        assert sorted(group.row for group in batch.result()) == [[1], [2]]


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (refusal(400, "the cause"), BadInput),
        (refusal(401, "the cause"), BadInput),
        (refusal(400, "the cause", "context_length_exceeded"), Overlong),
        (refusal(503, "the cause", "run_ended"), Unavailable),
    ],
)
def test_the_gateways_own_verdict_is_raised_at_once(gateway, rollouts, fault, error):
    gateway.faults = [fault]
    with pytest.raises(error, match="the cause"):
        rollouts.generate([5])


def test_waiting_ends_at_the_timeout_with_the_last_reason(gateway):
    gateway.faults = [refusal(503, "nobody is here")] * 1000
    with (
        Rollouts(gateway.url, timeout_s=0.05) as rollouts,
        pytest.raises(Unavailable, match=r"within 0\.05 s: nobody is here"),
    ):
        next(rollouts.batches([[1]], 1))


def test_a_request_whose_reply_cannot_be_checked_is_seldom_generated_again(gateway):
    gateway.faults = [refusal(503, "out of memory", "check_failed")] * 1000
    with (
        Rollouts(gateway.url, timeout_s=0.5) as rollouts,
        pytest.raises(Unavailable, match="out of memory"),
    ):
        rollouts.generate([5])
    assert len(gateway.requests) <= 4


def test_a_gateway_that_hangs_is_given_up_on(gateway, monkeypatch):
    monkeypatch.setattr("pulse_p2p.rollouts.client.connection._PROMPT_ANSWER_S", 0.1)
    with Rollouts(gateway.url, timeout_s=0.1) as rollouts:
        gateway._server.shutdown()  # its port still accepts connections
        with pytest.raises(Unavailable, match="is silent"):
            rollouts.generate([5])


def test_each_row_comes_back_once_and_a_long_prompt_is_skipped(rollouts, caplog):
    rows = [{"prompt": [n], "answer": n, "sampling": {"n": 3}} for n in range(7)]
    batches = list(rollouts.batches([TOO_LONG, *rows], 3))
    assert list(map(len, batches)) == [3, 3, 1]
    groups = sorted((g for batch in batches for g in batch), key=lambda g: g.prompt_tokens)
    assert [(group.row, len(group.rollouts)) for group in groups] == [(row, 3) for row in rows]
    assert rollouts.stats()["pulse/overlong_prompts"] == 1
    assert "a prompt was skipped: the prompt is too long" in caplog.text


def test_an_endless_supply_of_long_prompts_is_an_error(rollouts, monkeypatch):
    monkeypatch.setattr("pulse_p2p.rollouts.client.batches._MAX_OVERLONG_IN_A_ROW", 50)
    with pytest.raises(BadInput, match="50 prompts in a row were too long"):
        next(rollouts.batches(repeat(TOO_LONG), 1))


def test_prompts_that_only_volunteers_call_too_long_are_skipped_and_never_end_training(
    gateway, rollouts, monkeypatch
):
    monkeypatch.setattr("pulse_p2p.rollouts.client.batches.are_all_overlong", lambda *_: True)
    gateway.faults = [refusal(503, "a volunteer declined it", "said_too_long")] * 3
    assert len(list(rollouts.groups([[n] for n in range(5)]))) == 2
    assert len(gateway.requests) == 5 and rollouts.stats()["pulse/overlong_prompts"] == 3


def test_long_prompts_that_are_refused_before_any_reply_comes_are_no_error(
    gateway, rollouts, monkeypatch
):
    monkeypatch.setattr("pulse_p2p.rollouts.client.batches._MAX_OVERLONG_IN_A_ROW", 2)
    gateway.hold = lambda _: eventually(lambda: len(gateway.requests) == 12)
    rows = [[1], [2], [3], [4], [5], *[TOO_LONG] * 6, [6]]
    assert len(next(rollouts.batches(rows, 3))) == 3


def test_a_version_that_fails_to_be_published_ends_the_wait_for_its_rollouts(gateway):
    class Failing:
        gateway_url, gateway_key, stored = gateway.url, None, None

        @property
        def version(self):
            if gateway.requests:
                raise BadInput("a weight is NaN")
            return 1

    gateway.faults = [refusal(503)] * 1000
    with (
        Rollouts(Failing(), max_staleness=0, timeout_s=5) as rollouts,
        pytest.raises(BadInput, match="NaN"),
    ):
        rollouts.generate([5])


def test_a_slow_group_holds_up_no_other_and_is_not_stale_for_being_slow(gateway, rollouts):
    released = threading.Event()
    gateway.hold = lambda request: request["prompt"] == [0] and released.wait(60)
    groups = iter(rollouts.groups([[0], [1]]))
    assert next(groups).row == [1]
    eventually(lambda: len(gateway.requests) == 2)
    gateway.version = 10
    released.set()
    assert next(groups).rollouts[0].versions == [0, 10]
    stats = rollouts.stats()
    assert (stats["pulse/dropped_stale"], stats["pulse/staleness_max"]) == (0, 0)
    assert (stats["pulse/token_age_max"], stats["pulse/token_age_mean"]) == (10, 2.5)


def after_the_first_of_two(gateway, rollouts):
    batches = rollouts.batches([[0], [1]], 1)
    (first,) = next(batches)
    eventually(lambda: batches._ready or batches._finished)
    return first, batches


def test_a_group_that_went_stale_is_generated_again(gateway, rollouts):
    first, batches = after_the_first_of_two(gateway, rollouts)
    gateway.version = 3
    ((second,),) = batches
    assert (second.version, sorted([first.row, second.row])) == (3, [[0], [1]])
    assert gateway.requests[-1]["min_version"] == 2
    assert rollouts.stats()["pulse/dropped_stale"] == 1


def test_suspects_are_discarded_if_they_can_be_and_otherwise_logged(gateway, rollouts, caplog):
    first, batches = after_the_first_of_two(gateway, rollouts)
    gateway.suspect = ["cmpl-0", "cmpl-1"]
    ((second,),) = batches
    assert second.id == "cmpl-2"
    assert (rollouts.is_suspect(first), rollouts.is_suspect(second)) == (True, False)
    stats = rollouts.stats()
    assert (stats["pulse/dropped_suspect"], stats["pulse/used_suspect"]) == (1, 1)
    assert caplog.text.count(first.id) == 1


def test_on_policy_nothing_is_asked_for_before_its_version_exists(gateway):
    with Rollouts(gateway.url, max_staleness=0) as rollouts:
        batches = rollouts.batches(([n] for n in count()), 2)
        for version in range(3):
            gateway.version = version
            rollouts.look().result()
            assert [group.first_version for group in next(batches)] == [version] * 2
    assert [request["min_version"] for request in gateway.requests] == [0, 0, 1, 1, 2, 2]


def test_rewards_reach_the_gateway_by_the_close_but_unscored_ones_do_not(gateway, rollouts):
    first, second = rollouts.generate([1]), rollouts.generate([2])
    with pytest.raises(BadInput, match="1 rewards were given for 2 rollouts"):
        rollouts.report(first, [1])
    rollouts.report(first, [1, 0.5])
    rollouts.report(second, [1, None])
    rollouts.close()
    assert gateway.rewards == [{"id": first.id, "values": [1, 0.5]}]
    with pytest.raises(PulseError, match="closed"):
        rollouts.generate([1])


def test_under_asyncio_the_loop_goes_on_running(gateway, rollouts):
    released = threading.Event()
    gateway.hold = lambda _: released.wait(60)

    async def main():
        asyncio.get_running_loop().call_later(0.05, released.set)
        rows = [group.row async for group in rollouts.groups([[1], [2]])]
        return sorted(rows), (await rollouts.agenerate([3])).prompt_tokens

    assert asyncio.run(main()) == ([[1], [2]], [3])


@pytest.mark.parametrize("row", [[], 5, ["a", "b"], {"question": "a"}, [1, object()]])
def test_what_is_no_prompt_is_refused_in_one_line(rollouts, row):
    with pytest.raises(BadInput, match=r"prompt|JSON"):
        next(rollouts.batches([row], 1))


def test_it_needs_no_torch_and_does_not_keep_python_from_exiting(gateway):
    program = (
        "import sys; sys.modules['torch'] = None; import pulse_p2p;"
        f"batches = pulse_p2p.Rollouts('{gateway.url}').batches([[1]] * 9, 1); next(batches)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


def test_routed_experts_come_as_an_array(gateway, rollouts):
    rows = np.arange(12, dtype="u1").reshape(2, 3, 2)
    choice = {"token_ids": [1], "logprobs": {}, "finish_reason": "length", "weight_versions": []}
    reply = {"id": "a", "worker": "ann", "checked": True, "version": 0, "system_fingerprint": "00"}
    reply["choices"] = [choice | {"routed_experts": as_npy(rows)}]
    gateway.faults = [answer(200, msgspec.json.encode(reply).decode())]
    (rollout,) = rollouts.generate([5, 6], return_routed_experts=True).rollouts
    assert np.array_equal(rollout.routed_experts, rows)


def test_8bit_rollouts_are_marked_and_a_loop_that_does_not_weigh_them_refuses(gateway, rollouts):
    with Rollouts(gateway.url, weighs_logprobs=False) as plain:
        assert plain.generate([5]).precision == "full"
        gateway.precision = "8bit"  # as after a restart with another flag
        with pytest.raises(BadInput, match="8-bit volunteers; run the gateway with `--precision"):
            next(plain.batches([[5]], 1))
    gateway.takes, gateway.requests = "8bit", []
    with Rollouts(gateway.url, weighs_logprobs=False) as plain, pytest.raises(BadInput):
        plain.generate([5])
    assert not gateway.requests and rollouts.generate([5]).precision == "8bit"


def test_a_restarted_trainer_starts_nothing_on_the_versions_from_before(gateway):
    run = Run(gateway.url, None, version=10)
    with Rollouts(run, max_staleness=4) as rollouts:
        for run.version in (10, 11, 14):
            rollouts.generate([5])
    assert [request["min_version"] for request in gateway.requests] == [10, 10, 12]
