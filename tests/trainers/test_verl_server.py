"""The part of verl's plug-in that needs no verl. scripts/check/verl_trainer.py runs the rest."""

import asyncio

import pytest

from pulse_p2p.errors import BadInput
from pulse_p2p.trainers.verl.server import Run, Server, weighs_logprobs
from tests.processes import eventually
from tests.rollouts.client.gateways import FakeGateway, refusal

BATCH_SIZE = 2


@pytest.fixture
def gateway(monkeypatch):
    monkeypatch.setattr("pulse_p2p.rollouts.client.connection.LOOK_EVERY_S", 0.02)
    with FakeGateway() as gateway:
        gateway.version = 10
        yield gateway


@pytest.fixture
def server(gateway):
    """A trainer that has resumed at step 3, in a run that had got as far as version 9."""
    server = Server(Run(gateway.url, None), BATCH_SIZE, max_staleness=2)
    server.published(10, 3)
    yield server
    server._rollouts.close()


def turn(server, prompt=(5,)):
    return asyncio.run(server.generate(list(prompt), {"session_id": "episode"}))


def publish(gateway, server, *versions):
    for version in versions:
        gateway.version = version
        server.published(version, version - 7)


def test_a_turn_names_the_steps_whose_weights_drew_it(gateway, server):
    gateway.hold = lambda _: publish(gateway, server, 11, 12)
    made = turn(server)
    assert (made.first_step, made.last_step, made.rollout.tokens) == (3, 5, [5, 0])
    assert gateway.requests[0]["session_id"] == "episode"


def test_turns_may_lag_but_not_from_before_a_resume_or_during_validation(gateway, server):
    turn(server)
    publish(gateway, server, 11, 12)
    turn(server)
    server.validate(True)
    turn(server)
    assert [request["min_version"] for request in gateway.requests] == [10, 11, 12]


def test_a_group_is_stale_by_its_last_turn_and_that_slows_the_pace(gateway, server):
    old, first = turn(server).note, turn(server).note
    assert asyncio.run(server.review({"old": [old]})) == (set(), 2 * BATCH_SIZE)
    publish(gateway, server, 11, 12, 13)
    long = [first, turn(server).note]
    assert asyncio.run(server.review({"old": [old], "long": long})) == ({"old"}, 2 * BATCH_SIZE - 1)
    server.take([long])
    wanted = {"pulse/dropped_stale": 1, "pulse/staleness_max": 0, "pulse/token_age_max": 3}
    assert wanted.items() <= server.stats().items()


def test_a_group_with_one_suspect_turn_is_discarded_and_one_already_used_is_logged(
    gateway, server, caplog
):
    used, fit, suspect = (turn(server).note for _ in range(3))
    server.take([[used]])
    gateway.suspect = ["cmpl-0", "cmpl-2"]
    assert asyncio.run(server.review({"a": [fit], "b": [fit, suspect]}))[0] == {"b"}
    assert {"pulse/dropped_suspect": 1, "pulse/used_suspect": 1}.items() <= server.stats().items()
    assert "version 10 is the last that learnt nothing" in caplog.text


def test_each_turn_is_reported_with_its_episodes_reward(gateway, server):
    server.report([([turn(server).note, turn(server).note], 0.5)])
    eventually(lambda: len(gateway.rewards) == 2)
    assert gateway.rewards == [{"id": f"cmpl-{n}", "values": [0.5]} for n in range(2)]


def test_a_long_prompt_is_counted_and_training_goes_on(server):
    assert turn(server, [1] * 101) is None
    server.report([])
    assert server.stats()["pulse/overlong_prompts"] == 1


def test_a_refusal_reaches_the_trainer_which_would_otherwise_try_other_prompts_for_ever(
    gateway, server
):
    gateway.faults = [refusal(400, "no such field")]
    with pytest.raises(BadInput, match="no such field"):
        turn(server)
    with pytest.raises(BadInput, match="no such field"):
        server.report([])


REINFORCE = {"loss_type": "reinforce"}


@pytest.mark.parametrize(
    ("correction", "loss", "is_taken"),
    [
        ({"rollout_is": "token"}, {"loss_mode": "gpg"}, True),
        ({"rollout_rs": "token_k1"}, {}, False),
        ({"bypass_mode": True}, {}, True),
        ({"bypass_mode": True, "rollout_is": "token"}, {"loss_mode": "gpg"}, False),
        ({"bypass_mode": True}, {"loss_mode": "bypass_mode", "rollout_correction": {}}, True),
        (
            {"bypass_mode": True},
            {"loss_mode": "bypass_mode", "rollout_correction": REINFORCE},
            False,
        ),
    ],
)
def test_8bit_rollouts_end_training_unless_the_loss_weighs_them(
    gateway, correction, loss, is_taken
):
    gateway.takes = gateway.precision = "8bit"
    server = Server(Run(gateway.url, None), 1, weighs_logprobs=weighs_logprobs(correction, loss))
    server.published(10, 3)
    with server._rollouts:
        if is_taken:
            assert turn(server).rollout.logprobs == [-1, -2]
            return
        for call in (lambda: turn(server), lambda: server.report([])):
            with pytest.raises(BadInput, match=r"8-bit volunteers; .* or set algorithm\.rollout"):
                call()
