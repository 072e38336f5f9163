import itertools
import math
import random

import pytest

from pulse_p2p.protocols.messages.transfer import Offer, Take, Want, Withdraw
from pulse_p2p.protocols.scheduler import Scheduler, limits, masks
from pulse_p2p.protocols.scheduler import events as ev
from tests.protocols.scheduler.wire import ITEM, Wire, item_id, sent, share


def mesh(*names):
    wire = Wire(*names)
    for a, b in itertools.combinations(names, 2):
        wire.link(a, b)
    return wire


def chunks(count, item=ITEM):
    return [(item, index) for index in range(count)]


@pytest.mark.parametrize("count", [0, 1, 100, 1024, 1025, 5000])
def test_every_peer_gets_every_chunk_once(count):
    wire = mesh("seed", "a", "b", "c")
    wire.post("seed", share(count, full=True, origin=True))
    for name in "abc":
        wire.post(name, share(count))
    wire.run(5)
    assert all(sorted(wire.stored[name]) == chunks(count) for name in "abc")
    assert not wire.expelled
    assert all(node.deadline == math.inf for node in wire.nodes.values())


@pytest.mark.parametrize("order", [("seed", "a"), ("a", "seed")])
@pytest.mark.parametrize("gap_s", [0, 0.5, 30])
def test_either_side_may_learn_of_an_item_first(order, gap_s):
    wire = mesh("seed", "a")
    for name in order:
        wire.post(name, share(20, full=name == "seed", origin=name == "seed"))
        wire.run(gap_s)
    assert sorted(wire.stored["a"]) == chunks(20)


def test_three_bad_peers_and_one_good_are_enough():
    wire = mesh("liar", "staller", "sleeper", "good", "a")
    wire.lying, wire.stalling = {"liar"}, {"staller", "sleeper"}
    for name in wire.nodes:
        wire.post(name, share(50, full=name != "a"))
    wire.run(3)
    assert sorted(wire.stored["a"]) == chunks(50)
    assert [(by, whom) for by, whom, _ in wire.expelled] == [("a", "liar")]


def test_a_joiner_gets_hundreds_of_patches_though_the_most_urgent_are_nowhere():
    wire = mesh("donor", "a")
    for number in range(200):
        if number >= 40:
            wire.post("donor", share(2, full=True, item=item_id(number), priority=number))
        wire.post("a", share(2, item=item_id(number), priority=number))
    wire.run(60)
    assert len(set(wire.stored["a"])) == 2 * 160


def test_a_lost_chunk_is_fetched_again():
    wire = mesh("seed", "a")
    for name in wire.nodes:
        wire.post(name, share(10, full=True))
    wire.post("a", ev.ChunkLost(ITEM, 7))
    wire.run()
    assert wire.stored["a"] == [(ITEM, 7)]


def test_the_publisher_hands_out_each_chunk_once_before_it_repeats_any():
    wire = mesh("seed", *"abcdef")
    for name in "abcdef":
        wire.post(name, share(200))
    wire.post("seed", share(200, full=True, origin=True))
    wire.run(5)
    takes = [m for receiver, m in wire.messages if receiver == "seed" and isinstance(m, Take)]
    from_seed = [index for take in takes for index in masks.bits(masks.unpack(take.taken))]
    assert sorted(from_seed[:200]) == list(range(200))


def test_the_more_urgent_item_goes_first():
    wire = Wire("seed", "a")
    for name in wire.nodes:
        wire.post(name, share(100, full=name == "seed", item=item_id(2), priority=1))
        wire.post(name, share(100, full=name == "seed"))
    wire.link("seed", "a")
    wire.run(5)
    assert {item for item, _ in wire.stored["a"][-80:]} == {item_id(2)}


def test_a_download_only_node_fetches_and_never_offers():
    wire = Wire("seed", "a", "b")
    wire.nodes["a"] = Scheduler(random.Random(0), upload=False)
    wire.link("seed", "a")
    wire.link("a", "b")
    for name in wire.nodes:
        wire.post(name, share(10, full=name == "seed"))
    wire.run(5)
    assert (len(wire.stored["a"]), len(wire.stored["b"])) == (10, 0)


def test_fetching_can_wait_and_resume():
    wire = mesh("seed", "a")
    wire.post("seed", share(10, full=True, origin=True))
    wire.post("a", share(10, held=frozenset({0, 9}), fetch=False))
    wire.run(5)
    assert not wire.stored["a"]
    wire.post("a", share(10))
    wire.run(5)
    assert sorted(index for _, index in wire.stored["a"]) == list(range(1, 9))


def test_sources_are_the_peers_that_offered_what_is_lacking():
    wire = mesh("full", "empty", "a")
    wire.stalling = {"full"}
    for name in wire.nodes:
        wire.post(name, share(10, full=name == "full"))
    wire.run()
    assert [wire.nodes[name].sources(ITEM) for name in ("a", "full")] == [1, 0]


def test_a_new_link_costs_the_same_however_much_is_held_or_lacking():
    scheduler = Scheduler(random.Random(0))
    for number in range(500):
        scheduler.handle(share(300, full=True, item=item_id(number)), 0)
    assert not scheduler.handle(ev.PeerUp("a", 0.01), 0)
    scheduler.handle(share(2_000_000, item=item_id(999)), 0)
    assert len(scheduler.handle(ev.PeerUp("b", 0.01), 0)) == limits.WANTED_PAGES_PER_ITEM


def test_a_chunk_that_cannot_be_read_is_withdrawn():
    scheduler = Scheduler(random.Random(0))
    for event in (
        share(1, full=True),
        ev.PeerUp("a", 0.01),
        ev.Received("a", Want(ITEM, 0, b"\x01")),
        ev.Received("a", Take(ITEM, 0, b"", b"\x01", 0)),
        ev.ChunkLost(ITEM, 0),
    ):
        scheduler.handle(event, 0)
    actions = scheduler.handle(ev.Uploaded("a", ITEM, 0, 0), 0)
    assert sent(actions, Withdraw) == [Withdraw(ITEM, 0, b"\x01")]


def test_a_capped_uplink_is_shared_by_few_peers_at_a_time():
    def offers(**options):
        scheduler = Scheduler(random.Random(0), **options)
        for number in range(50):
            scheduler.handle(ev.PeerUp(str(number), 0.01), 0)
        actions = scheduler.handle(share(500, full=True, origin=True), 0)
        return len(sent(actions, Offer))

    assert offers(upload_bytes_per_s=100_000) == limits.MIN_BUSY_PEERS < offers()


@pytest.mark.parametrize(("stalling", "relayed_count"), [(set(), 0), ({"near"}, 100)])
def test_a_relay_carries_only_what_direct_links_do_not(stalling, relayed_count):
    wire = Wire("far", "near", "queue")
    wire.stalling = stalling
    wire.link("far", "queue", relayed=True)
    wire.link("near", "queue")
    for name in wire.nodes:
        wire.post(name, share(100, full=name != "queue"))
    wire.run(10)
    assert len(set(wire.stored["queue"])) == 100
    assert wire.carried["far", "queue"] == relayed_count


def test_neighbours_fetch_through_a_relay_at_once_and_only_once():
    wire = Wire("seed", "a", "b")
    wire.link("a", "b")
    for name in ("a", "b"):
        wire.link("seed", name, relayed=True)
        wire.post(name, share(100))
    wire.post("seed", share(100, full=True, origin=True))
    wire.run(0.5)
    assert [len(set(wire.stored[name])) for name in ("a", "b")] == [100, 100]
    assert wire.carried["seed", "a"] + wire.carried["seed", "b"] < 120
