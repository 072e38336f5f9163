"""The core's speed and its recovery from faults, in simulated time."""

import pytest

from pulse_p2p.sim import swarm
from pulse_p2p.sim.results import Outcome
from pulse_p2p.sim.scenario import load
from tests.sim import chaos

SMALL = {"nodes": 24, "patch": "2 MB", "versions": 1}


def simulate(name, **overrides):
    outcome = Outcome(load(name, overrides), seed=0)
    assert not outcome.result.stranded
    assert not any(node.tally.expelled_honest for node in outcome.nodes)
    return outcome


@pytest.mark.parametrize(
    ("name", "tcp", "budget"),
    [
        ("lab-10mb", "bbr", 1.25),
        ("lab-2mb", "bbr", 1.5),
        ("lab-wan", "bbr", 1.45),
        ("lab-wan-loss-1", "reno", 2.7),
        ("lab-wan-loss-5", "bbr", 1.9),
    ],
)
def test_sixteen_peers_finish_near_the_bound(name, tcp, budget):
    result = simulate(name, tcp=tcp).result
    assert 1 < result.last_s / result.bound_s < budget
    assert result.duplicate_ratio < (0.04 if "loss" in name else 0.03)  # loss makes it ask again
    assert result.control_ratio < 0.02


@pytest.mark.slow
def test_unequal_links_behind_nats_finish_near_the_bound():
    result = simulate("flash-crowd-1000", nodes=30, **{"publisher.up": "200 Mb/s"}).result
    assert 1 < result.last_s / result.bound_s < 1.6
    assert result.duplicate_ratio < 0.03


@pytest.mark.parametrize("conduct", ["lying", "stalling"])
@pytest.mark.slow
def test_half_of_all_peers_misbehaving_costs_under_three_times(conduct):
    clean, hostile = (
        simulate("volunteers", **SMALL),
        simulate("volunteers", **SMALL, **{conduct: "50%"}),
    )
    assert hostile.result.last_s < 3 * clean.result.last_s
    assert any(node.tally.expelled for node in hostile.nodes) == (conduct == "lying")


@pytest.mark.slow
def test_fifty_newcomers_do_not_hold_up_the_newest_patch():
    def founders_last_s(**overrides):
        outcome = simulate("lab-wan", patch="1 MB", versions=2, interval="6 s", **overrides)
        founders = [node for node in outcome.nodes if not node.member.newcomer]
        return max(node.completed_at[2] - 6 for node in founders), outcome.result.join

    calm_s, _ = founders_last_s(nodes=60, newcomers="83.3%", base="1 kB")
    crowded_s, join = founders_last_s(nodes=60, newcomers="83.3%", base="15 MB")
    assert join.times.p50_s > 6  # they were fetching the base all the while
    assert crowded_s < 2.5 * calm_s


def test_a_lone_source_fills_a_long_fast_link():
    keys = {"nodes": 1, "newcomers": "100%", "base": "300 MB", "publisher.up": "100 Mb/s"}
    join = simulate("lab-wan", patch="1 kB", **keys).result.join
    assert join.times.last_s < 1.35 * join.bound_s


@pytest.mark.parametrize(("lasts_s", "budget_s"), [(5, 7), (120, 5)])
def test_the_swarm_catches_up_soon_after_a_partition_heals(lasts_s, budget_s):
    cut = {"at": "0.3 s", "lasts": f"{lasts_s} s", "share": "50%"}
    result = simulate("lab-2mb", partitions=[cut]).result
    assert lasts_s < result.last_s < lasts_s + budget_s


def test_lag_does_not_grow_under_churn():
    keys = {"nodes": 12, "patch": "500 kB", "interval": "5 s", "downtime": "2 s", "apply": "1 s"}
    outcome = simulate("churn-200", **keys, restarting="25%")
    assert max(lag for _, lag in outcome.lag()) < 1.5
    assert outcome.lag()[-1][1] == pytest.approx(0, abs=1e-9)


@pytest.mark.slow
def test_nodes_that_no_one_can_link_to_are_reported_as_stranded():
    scenario = load("lab-2mb", {"nodes": 100, "patch": "1 kB", "outbound_only": "100%"})
    result = Outcome(scenario, 0).result
    assert 0 < result.stranded < 20
    assert result.nat_bound_s > result.bound_s


# In 477 and 537 nodes take spans, and in 1929 a revoked base must make room for the next.
@pytest.mark.parametrize("seed", [*range(25), 477, 537, 1929])
def test_mixed_faults_heal(seed):
    assert chaos.failures(seed) == []


@pytest.mark.parametrize(
    ("limit", "value", "seed", "broken"),
    [
        ("planner.PATCH_SHARE", 1e9, 0, "held no version"),
        ("bases.Bases._should_move", lambda *_: True, 20, "held no version"),
        ("storage.Storage._prune", lambda _: None, 20, "outgrew its disk budget"),
    ],
)
def test_the_fault_simulations_notice_when_a_slow_joiner_is_starved(
    monkeypatch, limit, value, seed, broken
):
    monkeypatch.setattr(f"pulse_p2p.protocols.core.{limit}", value)
    assert broken in " ".join(chaos.failures(seed))


def test_nodes_behind_nat_reach_each_other_through_the_relay():
    keys = {"nodes": 8, "patch": "200 kB", "outbound_only": "100%", "publisher.up": "100 kb/s"}
    alone, relayed = (simulate("lab-2mb", **keys, relay=relay) for relay in (False, True))
    assert relayed.result.last_s < alone.result.last_s / 2


@pytest.mark.slow
def test_small_patches_stay_quick_as_the_run_goes_on():
    scenario = load("lab-2mb", {"versions": 8})
    _, *traces = swarm.run(scenario, 0)
    first_s, last_s = (
        max(trace.completed_at[version] for trace in traces) - (version - 1) * scenario.interval
        for version in (1, 8)
    )
    assert last_s < 1.15 * first_s


@pytest.mark.slow
def test_a_link_with_07_of_the_rate_needed_stays_within_two_strides():
    lines = [
        {"up": "2 Mb/s", "down": "4 Mb/s", "share": "75%"},
        {"up": "2 Mb/s", "down": "14 kB/s", "share": "25%"},
    ]
    run = {"patch": "200 kB", "versions": 84, "interval": "10 s"}
    nodes = swarm.run(load("lab-2mb", {"nodes": 4, "lines": lines, **run}), seed=0)
    (slow,) = (node for node in nodes if node.member.down_bytes_per_s < 20_000)
    assert max(slow.completed_at[version] / 10 - version for version in range(37, 85)) < 24
