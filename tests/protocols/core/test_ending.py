import pytest

from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.core.ending import IDLE_S, MAX_STAY_S, MIN_STAY_S
from pulse_p2p.protocols.messages.link import Head
from tests.protocols.core.harness import Harness
from tests.protocols.runs import PaperRun


@pytest.fixture
def run():
    (run := PaperRun()).publish(3)
    return run


def after_the_end(run, holding=range(3), exit_at_end=True):
    node = Harness(run.follower(holding), exit_at_end=exit_at_end)
    node.learn(run.manifests[-1], run.end())
    assert node.take(events.Ended) == [events.Ended(2)]
    return node


def holds(node, run, version):
    node.hear(1, Head(1, 2, run.manifests[2].digest, False, version))


def has_left_after(node, seconds):
    node.wait(seconds)
    return bool(node.take(events.Finished))


def test_a_node_stays_unless_it_was_asked_to_leave(run):
    assert not has_left_after(after_the_end(run, exit_at_end=False), 2 * IDLE_S)


def test_a_node_stays_until_it_and_its_neighbours_hold_the_last_version(run):
    node = after_the_end(run, holding=range(2))
    holds(node, run, 1)
    assert not has_left_after(node, 2 * IDLE_S)
    node.supply_patches(run.manifests[2])
    assert not has_left_after(node, 2 * MIN_STAY_S)
    holds(node, run, 2)
    assert has_left_after(node, 1)


def test_a_neighbour_that_takes_nothing_is_not_waited_for(run):
    node = after_the_end(run)
    assert not has_left_after(node, IDLE_S - 1)
    assert has_left_after(node, 2)


def test_a_neighbour_that_keeps_taking_is_waited_for_but_not_for_ever(run):
    node = after_the_end(run)
    base = node.core.transfers.all[run.manifests[0].blocks_item]
    while not has_left_after(node, IDLE_S - 1):
        base.sent_at = node.time
    assert MAX_STAY_S <= node.time < MAX_STAY_S + IDLE_S


def test_a_version_after_the_end_is_ignored_and_a_new_epoch_reopens_the_run(run):
    node = after_the_end(run)
    node.learn(run.publish())
    assert (node.inventory.ledger.head.version, node.take(events.Disconnect)) == (2, [])
    run.rotate_key(run.manifests[2])
    node.learn(run.publish(), run.inventory.ledger.epoch)
    assert node.inventory.ledger.head.version == 3
    assert not has_left_after(node, 2 * IDLE_S)
