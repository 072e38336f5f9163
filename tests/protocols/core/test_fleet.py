"""Heartbeats and reports, when clocks are wrong and peers invent nodes."""

import pytest

from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.core.fleet import EXPLAIN_AFTER_S, HEARTBEAT_S, MIN_LISTED
from pulse_p2p.protocols.core.spread import OPEN_VERSIONS, Spread
from pulse_p2p.protocols.messages.link import Records, Reported, decode_message, encode_message
from pulse_p2p.protocols.records.signed import MAX_TIME_MS, Heartbeat, Report, parse, sign
from tests.protocols.core.harness import Harness, id_of, key_of
from tests.protocols.runs import PaperRun


@pytest.fixture
def run():
    run = PaperRun()
    run.publish()
    return run


@pytest.fixture
def publisher(run):
    node = Harness(run.inventory, conditions={"publishing_key": run.key})
    for number in range(1, 5):
        node.link(number)
    return node


def report(run, number, hops=1, time_ms=1, **said):
    key = key_of(number)
    body = Report(run=run.id, epoch=0, time_ms=time_ms, node=bytes(key.verify_key), **said)
    return Reported(sign(body, key).raw, hops)


def heartbeat(run, time_ms):
    return Records([sign(Heartbeat(run=run.id, epoch=0, time_ms=time_ms), run.key).raw])


def test_a_peer_that_invents_nodes_gets_a_share_of_the_list_and_slows_nobody(run, publisher):
    for number in range(1000, 1504):
        publisher.hear(1, report(run, number))
        publisher.wait(0.2)
    for number in (2, 3, 4):
        publisher.hear(number, report(run, number, hops=0))
    publisher.wait(HEARTBEAT_S)
    listed = {listing.peer_id for listing in publisher.core.fleet.listings.values()}
    assert len(listed) == MIN_LISTED + 3 and listed > {id_of(2), id_of(3), id_of(4)}
    assert run.inventory.ledger.heartbeat.report_every_s <= 4


def test_a_large_fleet_behind_several_neighbours_is_listed_whole(run, publisher):
    for number in range(600):
        publisher.hear(1 + number % 4, report(run, 1000 + number))
        publisher.wait(0.1)
    publisher.wait(HEARTBEAT_S)
    assert len(publisher.core.fleet.listings) == 600
    assert run.inventory.ledger.heartbeat.report_every_s == 120


def test_a_flood_from_one_link_does_not_keep_other_reports_from_being_passed_on(run):
    node = Harness(run.follower([0]), report=False)
    for number in (1, 2, 3):
        node.link(number)
    node.hear(1, heartbeat(run, 10**12))
    for _ in range(400):
        node.hear(2, report(run, 99))
    assert len(node.sent(Reported)) == 100
    node.hear(3, report(run, 3, hops=0))
    assert node.sent(Reported) == [(id_of(1), report(run, 3))]


def test_passing_off_another_nodes_report_as_ones_own_is_an_offence(run, publisher):
    publisher.hear(1, report(run, 99, hops=0))
    assert "as its own" in publisher.take(events.Disconnect)[0].reason


def test_heartbeats_are_heard_after_the_publishers_clock_is_set_back(run, publisher):
    before = run.inventory.ledger.heartbeat
    publisher.unix_offset_s -= 86400
    publisher.set()
    publisher.wait(HEARTBEAT_S)
    assert run.inventory.ledger.heartbeat.time_ms > before.time_ms


def test_a_heartbeat_from_the_end_of_time_is_named_and_stops_nothing(run, publisher):
    publisher.hear(1, heartbeat(run, MAX_TIME_MS))
    publisher.wait(3 * HEARTBEAT_S)
    assert ["rotate-key" in warning.text for warning in publisher.take(events.Warn)] == [True]
    publisher.log.clear()
    run.publish()
    publisher.set()
    assert len(publisher.take(events.Gossip)) == 1


@pytest.mark.parametrize(("skew_s", "age_s"), [(3600, 0), (-200, 0), (-7200, 7200)])
def test_a_wrong_clock_is_told_from_a_replayed_heartbeat(run, skew_s, age_s):
    node = Harness(run.follower([0]))
    node.link(1)
    node.hear(1, heartbeat(run, 1000 * (10**9 + skew_s)))
    assert node.time - node.core.heads.heartbeat_at == age_s


def reports_of(node):
    return [parse(message.report) for _, message in node.sent(Reported)]


@pytest.fixture
def lagging(run):
    """A follower that has just learnt of version 1, and may report every second."""
    node = Harness(run.follower([0]))
    node.link(1)
    beat = Heartbeat(run=run.id, epoch=0, time_ms=10**12, report_every_s=1)
    node.hear(1, Records([sign(beat, run.key).raw]))
    node.learn(run.publish())
    return node


@pytest.mark.parametrize(
    ("conditions", "reason"),
    [
        ({"budget_is_spent": True}, "data_budget"),
        ({"max_disk": 13_000_000}, "disk_limit"),
        ({"free_bytes": 10}, "disk_full"),
        ({"trouble": "failing"}, "failing"),
        ({"cap_share": 0.9}, "rate_cap"),
        ({"cap_share": 0.1}, "no_source"),
    ],
)
def test_a_report_says_what_holds_a_node_up_until_it_is_over(run, lagging, conditions, reason):
    lagging.set(**conditions)
    lagging.wait(EXPLAIN_AFTER_S + 2)
    assert [said.reason for said in reports_of(lagging)] == ["", reason]
    lagging.set(budget_is_spent=False, max_disk=None, free_bytes=1e12, trouble="")
    lagging.supply_patches(run.manifests[1])
    lagging.wait(3)
    assert [(said.held, said.reason) for said in reports_of(lagging)][-1] == (1, "")


def test_a_prompt_download_costs_one_report_which_says_since_when_it_is_held(run, lagging):
    lagging.set(cap_share=1)
    lagging.wait(EXPLAIN_AFTER_S - 1)
    lagging.supply_patches(run.manifests[1])
    lagging.wait(61)
    said = [(each.held, each.held_for_ms, each.reason) for each in reports_of(lagging)]
    assert said == [(0, 0, ""), (1, 0, ""), (1, 60_000, "")]


def test_a_report_is_made_again_if_its_link_was_lost(run, lagging):
    lagging.set(budget_is_spent=True)
    lagging.wait(2)
    lagging.tell(events.LinkDown(id_of(1)))
    lagging.log.clear()
    lagging.link(1)
    lagging.wait(3)
    assert [said.reason for said in reports_of(lagging)] == ["data_budget"]


def test_the_largest_report_fits_its_message(run):
    counts = dict.fromkeys(["held", "served", "held_for_ms"], 2**62)
    texts = {"name": "\U0010ffff" * 64, "reason": "\U0010ffff" * 16, "software": "9" * 32}
    largest = report(run, 1, time_ms=MAX_TIME_MS, **counts, **texts)
    assert decode_message(encode_message(largest)) == largest


def test_passing_on_a_malformed_report_is_an_offence(run, publisher):
    raw = report(run, 1, reason="abc").report.replace(b"\xa3abc", b"\x07")
    publisher.hear(2, Reported(raw, 1))
    assert "malformed" in publisher.take(events.Disconnect)[0].reason
    assert not publisher.core.fleet.listings


def lost(publisher):
    return {each.peer_id for each in publisher.core.fleet.listings.values() if each.is_lost}


def test_a_neighbour_is_lost_when_its_link_closes_and_until_it_reports_again(run, publisher):
    publisher.hear(1, report(run, 1, hops=0))
    publisher.hear(1, report(run, 9))
    publisher.tell(events.LinkDown(id_of(1)))
    assert lost(publisher) == {id_of(1)}
    publisher.hear(2, report(run, 1, time_ms=2))
    assert lost(publisher) == set()


def test_the_publisher_hears_at_once_of_a_distant_node_that_stops(run, publisher):
    middle = Harness(run.follower([0]), report=False)
    for number in (1, 9):
        middle.link(number)
    middle.hear(1, heartbeat(run, 10**12))
    middle.hear(9, report(run, 9, hops=0))
    middle.tell(events.LinkDown(id_of(9)))
    (_, first), (_, notice) = middle.sent(Reported)
    publisher.hear(1, first)
    publisher.hear(1, notice)
    assert lost(publisher) == {id_of(9)}
    publisher.hear(2, report(run, 9, time_ms=2))
    publisher.hear(1, notice)  # an old report's loss says nothing of the node now
    assert lost(publisher) == set()


def test_a_node_that_only_lost_one_link_says_so_through_another(run, lagging):
    lagging.link(2)
    lagging.wait(0.1)
    lagging.log.clear()
    lagging.tell(events.LinkDown(id_of(1)))
    lagging.wait(30)
    assert [(peer, said.hops) for peer, said in lagging.sent(Reported)] == [(id_of(2), 0)]


def test_a_versions_spread_leaves_out_the_wait_for_a_report_and_nodes_that_joined(run, publisher):
    publisher.unix_offset_s = 50  # version 1 is signed at 60 s
    publisher.set()
    for number in (11, 12):
        publisher.hear(1, report(run, number, held=0))
    publisher.wait(10)
    manifest = run.publish()
    publisher.wait(30)
    publisher.hear(1, report(run, 11, time_ms=2, held=1, held_for_ms=26_000))
    publisher.hear(1, report(run, 12, time_ms=2, held=1, held_for_ms=29_500))
    publisher.hear(1, report(run, 12, time_ms=3, held=1, held_for_ms=0))  # it counts once
    publisher.hear(1, report(run, 14, time_ms=2, held=1, held_for_ms=0))
    fleet = publisher.core.fleet
    assert fleet.take_spreads() == {manifest.digest: Spread(2, 0.5, 4.0, 4.0, expected=2)}
    assert fleet.take_spreads() == {}


def test_a_versions_spread_counts_the_nodes_that_lack_it_until_they_catch_up(run, publisher):
    publisher.unix_offset_s = 50
    publisher.set()
    for number in (11, 12, 13):
        publisher.hear(1, report(run, number, held=0))
    publisher.hear(1, report(run, 14, held=0, reason="skip_every"))
    publisher.wait(10)
    first, fleet = run.publish(), publisher.core.fleet
    publisher.wait(3)
    publisher.hear(1, report(run, 11, time_ms=2, held=1, held_for_ms=2852))
    assert fleet.take_spreads() == {first.digest: Spread(1, None, None, None, 2, 3)}
    run.publish()
    publisher.wait(87)
    publisher.hear(1, report(run, 12, time_ms=2, held=2, held_for_ms=0))
    assert fleet.take_spreads()[first.digest] == Spread(2, 90, None, None, 1, 3)
    run.publish(OPEN_VERSIONS)
    publisher.hear(1, report(run, 13, time_ms=2, held=1, held_for_ms=0))
    assert first.digest not in fleet.take_spreads()


def test_in_a_large_fleet_a_node_that_has_yet_to_report_is_not_taken_to_lack_it(run, publisher):
    publisher.unix_offset_s = 20
    publisher.set()
    for number in range(200):
        publisher.hear(1 + number % 4, report(run, 1000 + number, held=0))
    publisher.wait(40)
    assert run.inventory.ledger.heartbeat.report_every_s == 40
    manifest = run.publish()
    publisher.wait(2)
    for number in range(10):
        publisher.hear(1, report(run, 1000 + number, time_ms=2, held=1, held_for_ms=1000))
        publisher.hear(2, report(run, 1100 + number, time_ms=2, held=0, reason="rate_cap"))
    assert publisher.core.fleet.take_spreads() == {manifest.digest: Spread(10, 1, 1, None, 10, 200)}
