import random

import pytest

from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.policy.retention import to_keep
from tests.protocols.runs import PaperRun


def answers(inventory):
    return (
        list(inventory.held().items()),
        inventory.newest_held(),
        inventory.bases(),
        list(inventory.missing_patches()),
    )


@pytest.mark.parametrize("seed", range(20))
def test_answers_kept_in_place_equal_those_worked_out_afresh(seed):
    rng, run = random.Random(seed), PaperRun(base_every=4)
    inventory, items = run.follower(), []
    for _ in range(120):
        if not items or rng.random() < 0.2:
            inventory.ledger.offer((manifest := run.publish()).raw)
            items += manifest.patch_items + manifest.base_items
        else:
            inventory.mark(rng.choice(items[-8:]), rng.choice([True] * 12 + [False, None]))
        if rng.random() < 0.5:
            afresh = Inventory(inventory.ledger)
            afresh.complete = inventory.complete
            assert answers(inventory) == answers(afresh)
    assert list(inventory.ledger.line) == list(range(len(run.manifests)))


def test_a_step_touches_only_its_own_version():
    run = PaperRun(base_every=10)
    run.publish(100)
    assert run.inventory.take_news() is None
    head = run.publish()
    assert {manifest.version for manifest in run.inventory.take_news()} == {head.version}


def kept_bases(run, max_disk=None, in_demand=None):
    keep = to_keep(run.inventory, max_disk, in_demand)
    return [m.version for m in run.manifests if m.is_base and m.blocks_item in keep.items]


def test_two_bases_are_kept_and_a_third_while_a_peer_downloads_it():
    run = PaperRun(base_every=5, base_bytes=10**6, patch_bytes=1000)
    run.publish(17)
    assert kept_bases(run) == [10, 15]
    assert kept_bases(run, in_demand=0) == [0, 10, 15]
    assert kept_bases(run, max_disk=3_500_000, in_demand=0) == [10, 15]


def test_a_tight_budget_keeps_one_base_and_the_patches_that_fit_before_it():
    run = PaperRun(base_every=5, base_bytes=10**6, patch_bytes=1000)
    run.publish(17)
    assert kept_bases(run, max_disk=2_500_000) == [15]
    keep = to_keep(run.inventory, 2_006_000, None)
    assert [m.version for m in run.manifests if m.digest in keep.records] == [13, 14, 15, 16]


def test_nothing_is_pruned_before_a_base_is_held():
    run = PaperRun()
    follower = run.follower()
    follower.ledger.offer(run.publish().raw)
    assert to_keep(follower, None, None) is None
