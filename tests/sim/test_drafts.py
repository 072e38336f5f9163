"""Delivery that overlaps encoding, in simulated time."""

from tests.sim.test_budgets import simulate

SWARM = {"nodes": 6, "patch": "3 MB", "weights": "2 GB"}


def test_encoding_and_delivery_take_little_more_than_the_slower_of_them():
    delivery_s = simulate("lab-10mb", **SWARM).result.last_s
    both_s = simulate("lab-10mb", **SWARM, encode=f"{0.7 * delivery_s:.2f} s").result.last_s
    assert delivery_s < both_s < 1.35 * delivery_s


def test_liars_and_restarts_do_not_stop_a_version_that_had_a_draft():
    faults = {"lying": "30%", "restarting": "50%", "interval": "3 s", "downtime": "1 s"}
    assert simulate("lab-wan", **SWARM, **faults, encode="1.4 s").result.last_s < 20
