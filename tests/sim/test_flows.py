"""Lanes and the governor, on modelled links."""

from collections import Counter
from statistics import quantiles

import pytest

from pulse_p2p.protocols.core.lanes import Lanes
from pulse_p2p.protocols.core.uplink import Uplink
from pulse_p2p.protocols.policy.governor import Governor
from pulse_p2p.sim.results import Outcome
from pulse_p2p.sim.scenario import load
from pulse_p2p.sim.sender import Sender


@pytest.fixture
def sent(monkeypatch):
    """For each part: the time, the wait that it met in its router, and its link's lanes."""
    found, send_part = [], Sender._send_part

    def note(self, end, flow):
        found.append((self._clock.now, flow._source.up.wait_s(self._clock.now), len(end.lanes)))
        send_part(self, end, flow)

    monkeypatch.setattr(Sender, "_send_part", note)
    return found


def last_s(name, **keys):
    return Outcome(load(name, keys), seed=0).result.last_by_version_s[-1]


def test_lanes_more_than_halve_the_time_under_loss(monkeypatch):
    keys = {"nodes": 4, "patch": "2 MB", "versions": 3}
    with_lanes_s = last_s("lab-wan-loss-1", **keys)
    monkeypatch.setattr(Lanes, "part_sent", lambda *_: None)
    assert with_lanes_s < last_s("lab-wan-loss-1", **keys) / 2


def test_a_clean_link_gets_no_lanes(sent):
    last_s("lab-wan", nodes=4, patch="5 MB", versions=2)
    assert {lanes for *_, lanes in sent} == {0}


def test_the_routers_queue_stays_short_at_little_cost(sent, monkeypatch):
    def measure():
        sent.clear()
        keys = {"nodes": 4, "rtt": "40 ms", "buffer": "500 ms", "publisher.up": "10 Mb/s"}
        time_s = last_s("lab-wan", patch="8 MB", versions=2, **keys)
        waits_s = [wait_s for at, wait_s, _ in sent if at > sent[-1][0] - time_s]
        return time_s, quantiles(waits_s, n=20)[-1]

    time_s, wait_s = measure()
    monkeypatch.setattr(Uplink, "governs", lambda *_: False)
    greedy_time_s, greedy_wait_s = measure()
    assert wait_s < 0.05 < greedy_wait_s
    assert time_s < 1.05 * greedy_time_s


def test_offers_measure_the_queue_so_that_few_pings_are_needed(monkeypatch):
    counts = Counter()

    def count(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (counts.update([name]), method(*args))[1])

    count(Uplink, "answered")
    count(Governor, "measured")
    last_s("lab-10mb", nodes=8, patch="4 MB")
    assert counts["measured"] > 2 * counts["answered"] > 0
