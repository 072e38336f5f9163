"""The forecast of a whole run, with few volunteers and small patches."""

import json

import pytest

from pulse_p2p.sim.results import Outcome
from pulse_p2p.sim.scenario import load
from tests.commands import cli, refusal

ALIKE = [{"tokens_per_s": 25, "slots": 8}]
SMALL = {"nodes": 10, "patch": "100 kB", "batch": 8, "steps": 30, "reply_tokens": 1500}


def forecast(**keys):
    keys = SMALL | {"volunteers": ALIKE, "max_tokens": 4000} | keys
    return Outcome(load("training-8b", keys), seed=0).result.training


def test_asynchronous_training_keeps_both_sides_busy_and_beats_lock_step():
    size = {"nodes": 21, "batch": 16}
    ours, lock_step = forecast(**size), forecast(**size, max_staleness=0, steps=6)
    assert ours.idle_share < 0.05 and ours.busy_share >= 0.9 and ours.wasted_share < 0.05
    assert 0 < ours.staleness_max <= 4 and ours.token_age_mean > ours.staleness_mean
    assert lock_step.step_s > 2 * ours.step_s
    assert lock_step.staleness_max == lock_step.token_age_mean == 0


def test_too_few_volunteers_make_what_arithmetic_says():
    found = forecast(nodes=4, reply_spread=1, steps=15)
    assert found.rollouts_per_hour == pytest.approx(4 * 8 * 3600 / (1500 / 25 + 2), rel=0.06)
    assert found.idle_share == pytest.approx(1 - 60 / found.step_s, abs=0.01)
    assert (found.feeds_trainer, found.bottleneck) == (False, "too few volunteers")


def test_a_slow_checker_is_named_as_the_bottleneck():
    found = forecast(check="100%", checker_tokens_per_s=1000, steps=15)
    assert (found.checked_share, found.bottleneck) == (1, "the checker")
    assert found.checker_load == pytest.approx(1, abs=0.15)


def test_slow_delivery_makes_rollouts_staler():
    assert forecast(apply="70 s").staleness_mean > forecast(apply="0 s").staleness_mean + 0.7


def test_volunteers_that_come_go_and_cheat_are_kept_busy():
    mixed = [{"share": "50%", "tokens_per_s": pace, "slots": 8} for pace in (10, 100)]
    keys = {"stay": "5 min", "cheats": "20%", "reply_tokens": 400, "max_tokens": 1024, "choices": 4}
    found = forecast(nodes=12, volunteers=mixed, batch=200, steps=6, **keys)
    counts = found.counts
    assert found.busy_share >= 0.9 and found.wasted_share <= 0.2
    assert counts["left"] and counts["dropped"] and counts["moved"]
    assert counts["from_cheats"] == counts["refused"] == 0


@pytest.fixture
def scenario(tmp_path):
    (tmp_path / "run.toml").write_text(
        """nodes = 1
        patch = "10 kB"
        publisher = { kind = "fibre" }
        lines = [{ up = "20 Mb/s", down = "100 Mb/s" }]
        [training]
        batch = 4
        steps = 18
        reply_tokens = 1000
        reply_spread = 1
        volunteers = [{ tokens_per_s = 20, slots = 8 }]
        """
    )
    return tmp_path / "run.toml"


def test_a_search_says_how_many_volunteers_are_needed(scenario, tmp_path):
    found = json.loads(cli("sim", scenario, "--least", "nodes", "--json"))
    assert found["least"] == "4"  # each makes 1.2 groups a minute
    assert [point["training"]["feeds_trainer"] for point in found["sweep"]] == [True, False]
    printed = cli("sim", scenario, "--least", "nodes", "--report", tmp_path / "r.html")
    for text in ("to keep the trainer fed are 4.", "rollouts an hour", "tokens thrown away"):
        assert text in printed and text in (tmp_path / "r.html").read_text()


def test_a_search_gives_up_when_more_volunteers_cannot_help(scenario):
    printed = cli("sim", scenario, "--least", "nodes", "--set", "max_staleness=0")
    assert "is not enough" in printed and printed.endswith("the bound on staleness.")


def test_mistakes_about_training_are_refused_in_one_line(scenario):
    assert "needs a [training] table" in refusal("sim", "lab-wan", "--least", "nodes")
    assert "missing key" in refusal("sim", "lab-wan", "--set", "batch=4")
    assert "did you mean `choices`" in refusal("sim", scenario, "--set", "training.choises=4")
    assert "at most `max_tokens`" in refusal("sim", scenario, "--set", "max_tokens=10")
