"""The trainer's rewards show who selects its replies. The rewards here are drawn, not earned."""

import random

import pytest

from pulse_p2p.rollouts.core import events as e
from pulse_p2p.rollouts.core.rewards import Rewards
from tests.rollouts.core.desk import Desk, Given, only, peer


def right(rng, chance):
    return float(rng.random() < chance)


def honest(rng, chance):
    return right(rng, chance)


def best_of_four(rng, chance):
    return max(right(rng, chance) for _ in range(4))


def worst_of_four(rng, chance):
    return min(right(rng, chance) for _ in range(4))


def forces_answers(rng, chance):
    return 1.0


def accused(seed, ways, requests, *, choices=8, weights=None, chance=None, drops_wrong=False):
    """Who is accused among volunteers 0, 1, 2... Prompts range from hard to easy."""
    rng, rewards, found = random.Random(seed), Rewards(), set()
    for number in range(requests):
        (who,), request = rng.choices(range(len(ways)), weights), str(number)
        usual = chance(number) if chance else 0.3
        own = rng.betavariate(3 * usual, 3 * (1 - usual))
        reward = sum(ways[who](rng, own) for _ in range(choices)) / choices
        rewards.dealt(request, str(who), "kind", number, number)
        if drops_wrong and who == 0 and reward < usual:
            rewards.given_up(request)
        rewards.ended(request, number)
        rewards.rewarded(request, reward)
        found |= {int(each.volunteer) for each in rewards.selectors(number)}
    return found


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("way", "options"),
    [
        (best_of_four, {}),
        (forces_answers, {}),
        (forces_answers, {"choices": 1}),
        (honest, {"drops_wrong": True}),
    ],
)
def test_a_volunteer_that_selects_is_found_within_500_requests(seed, way, options):
    assert accused(seed, [way, honest, honest], 500, **options) == {0}


@pytest.mark.parametrize(
    ("ways", "options"),
    [
        ([honest] * 3, {}),
        ([honest] * 3, {"choices": 1, "weights": [30, 1, 1]}),
        ([honest] * 40, {"choices": 1}),
        ([honest] * 3, {"chance": lambda number: 0.02 + 0.96 * (number % 300) / 300}),
        ([worst_of_four, honest, honest], {}),
    ],
)
def test_honest_volunteers_are_not_accused(ways, options):
    assert not accused(0, ways, 10_000, **options)


def test_two_volunteers_are_too_few_to_tell_which_one_is_odd():
    assert not accused(0, [forces_answers, honest], 1000)


@pytest.mark.parametrize("is_moved", [True, False])
def test_a_slow_volunteer_that_loses_its_long_and_wrong_jobs_is_not_accused(is_moved):
    rng, rewards = random.Random(0), Rewards()
    for number in range(5000):
        who, is_long = rng.choice(["slow", "ann", "bob"]), rng.random() < 0.6
        rewards.dealt(request := str(number), who, "kind", number, number)
        rewards.ended(request, number)
        if is_moved or not (is_long and who == "slow"):  # or else the client gave up on it
            rewards.rewarded(request, float(not is_long))
        assert not list(rewards.selectors(number))


def test_the_gateway_drops_a_selector_and_suspects_its_replies_since_then():
    desk, rng = Desk(proven=["eve", "ann", "bob"]), random.Random(0)
    for name in ("eve", "ann", "bob"):
        desk.offer(name, slots=1)
    while not (drops := only(e.Drop, desk.actions)):
        assert desk.count < 500
        for job in [only(Given, desk.submit(prompt=[rng.randrange(9)]))[0] for _ in range(3)]:
            desk.finish(job, 0, 1)
            desk(e.Rewarded(job.request, 1.0 if job.name == "eve" else right(rng, 0.2)))
        desk.wait(0.25)
    assert [(drop.volunteer, drop.suspect_since) for drop in drops] == [(peer("eve"), 0.0)]
