import itertools

import pytest

from pulse_p2p.protocols.scheduler import events as ev
from tests.protocols.scheduler.wire import ITEM, Wire, item_id, share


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
    assert all(node.deadline is None for node in wire.nodes.values())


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
