"""What a node fetches, makes and prunes. A base is 7 MB in 10 blocks, and a patch is 100 kB."""

import sys

import pytest

from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.core.planner import PATCH_WINDOW
from pulse_p2p.protocols.core.recipes import Source
from pulse_p2p.protocols.core.transfers import STALL_S, Priority
from pulse_p2p.protocols.messages.transfer import Take, Want
from pulse_p2p.protocols.policy.rebase import MAX_CHAIN
from tests.protocols.core.harness import Harness, id_of
from tests.protocols.runs import PaperRun


def following(run, count=1, **options):
    """A node that holds the run's first `count` versions."""
    run.publish(count)
    node = Harness(run.follower(range(count)), **options)
    node.log.clear()
    return node


def joining(run, count=1, **options):
    run.publish(count)
    node = Harness(run.follower(), **options)
    node.learn(*run.manifests)
    return node


def advance(run, node, count=1):
    run.publish(count)
    node.learn(*run.manifests[-count:])
    return run.manifests[-1]


@pytest.mark.parametrize(("count", "has_patch"), [(1, False), (1, True), (2, False)])
def test_only_a_lone_manifest_whose_patch_is_still_to_be_sealed_skips_its_sync(count, has_patch):
    node = following(run := PaperRun())
    node.link(1)
    run.publish(count)
    if has_patch:
        node.disk.seal(run.manifests[-1].patch.item)
    node.slow.add(events.Save)
    node.learn(*run.manifests[1:])
    assert [save.sync for save in node.take(events.Save)] == [has_patch or count > 1]


def test_nothing_is_fetched_until_its_manifest_is_saved():
    node = following(run := PaperRun())
    node.slow.add(events.Save)
    advance(run, node)
    assert node.fetching() == {}
    node.finish(*node.take(events.Save))
    assert node.fetched_patches() == [1]


def test_versions_are_held_in_order_whichever_patch_comes_first():
    node = following(run := PaperRun())
    advance(run, node, 3)
    node.supply_patches(*run.manifests[:0:-1])
    assert node.held() == [1, 2, 3]


@pytest.mark.parametrize(("lag", "urgent"), [(3, [1, 3]), (4, [1]), (100, [1])])
def test_the_next_patch_is_urgent_and_so_is_the_newest_when_it_is_near(lag, urgent):
    node = following(run := PaperRun(base_every=1000))
    advance(run, node, lag)
    wishes = node.fetching().values()
    assert [w.manifest.version for w in wishes if w.priority is Priority.URGENT] == urgent
    assert len(wishes) == min(lag, PATCH_WINDOW)
    assert node.core.planner.postponed_bytes == 100_000 * (lag - len(wishes))


def test_a_follower_makes_a_new_base_itself():
    node = following(run := PaperRun(base_every=2), 2)
    base = advance(run, node)
    node.supply_patches(base)
    node.supply(base.base_index.item)
    [errand] = node.take(events.Derive)
    assert (errand.recipe.source, errand.recipe.steps) == (Source.HELD, [])
    assert node.inventory.has_base(base)


def test_a_base_that_cannot_be_made_is_downloaded():
    node = following(run := PaperRun(base_every=2), 2)
    node.slow.add(events.Derive)
    base = advance(run, node)
    node.supply_patches(base)
    node.supply(base.base_index.item)
    assert node.fetched_bases() == []
    node.tell(events.Done(*node.take(events.Derive), "no memory"))
    assert node.fetched_bases() == [2]
    assert "no memory" in node.take(events.Warn)[0].text


@pytest.mark.parametrize(("away", "patches", "bases"), [(60, 60, []), (80, 0, [80])])
def test_a_node_that_was_away_takes_the_cheaper_of_chain_and_base(away, patches, bases):
    node = following(run := PaperRun(base_every=away))
    node.supply(advance(run, node, away).base_index.item)
    assert (len(node.fetched_patches()), node.fetched_bases()) == (patches, bases)


def test_a_checkpoint_of_an_earlier_version_is_rolled_forward():
    run = PaperRun(base_every=4)
    base = run.publish(5)
    node = Harness(run.follower(), checkpoint_id=run.manifests[2].weights_id)
    node.learn(*run.manifests)
    assert node.fetched_patches() == [3, 4]
    node.supply_patches(*run.manifests[3:])
    node.supply(base.base_index.item)
    assert node.take(events.Derive)[0].recipe.source is Source.CHECKPOINT


def test_a_chain_that_nobody_supplies_gives_way_to_the_base():
    node = following(run := PaperRun(base_every=3))
    node.supply(advance(run, node, 3).base_index.item)
    node.wait(STALL_S - 1)
    assert node.fetched_bases() == []
    node.wait(4)
    assert node.fetched_bases() == [3]


def test_patches_get_a_quarter_of_the_link_until_the_base_is_held():
    node = joining(run := PaperRun(base_every=1000), 40)
    assert node.fetched_patches() == [1]
    node.supply_base(run.manifests[0], 0.5)
    node.wait(2)
    assert node.fetched_patches() == list(range(1, 9))  # a quarter of 3.5 MB
    node.supply_base(run.manifests[0])
    assert (node.held(), len(node.fetched_patches())) == ([0], 39)


def test_a_joiner_finishes_its_base_though_newer_ones_appear():
    node = joining(run := PaperRun(base_every=2))
    for tenths in range(2, 11):
        assert node.held() == []
        node.supply_base(run.manifests[0], tenths / 10)
        advance(run, node, 2)
        node.wait(STALL_S / 2)
    assert node.held() == [0]


def test_a_joiner_that_has_barely_begun_moves_to_a_newer_base_but_not_for_ever():
    node = joining(run := PaperRun(base_every=1))
    for _ in range(3):
        node.supply_base(run.manifests[-1], 0.1)
        advance(run, node)
    assert node.fetched_bases() == [2]
    assert node.take(events.Discard) == [events.Discard(m.blocks_item) for m in run.manifests[:2]]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_base_that_nobody_supplies_any_more_is_rolled_forward(restarts):
    node = joining(run := PaperRun(base_every=2))
    node.supply_base(run.manifests[0], 0.6)
    base = advance(run, node, 2)
    if restarts:
        node = Harness(node.inventory, disk=node.disk)
        node.link(1)
    node.wait(STALL_S + 3)
    node.supply_patches(*run.manifests[1:])
    node.supply(base.base_index.item)
    assert len(node.core.transfers.missing(base.blocks_item)) == 4
    assert node.fetched_bases() == [2]
    assert run.manifests[0].blocks_item not in node.disk.sizes


@pytest.mark.parametrize("trouble", ["alone", "budget"])
def test_a_partial_base_is_kept_while_the_trouble_is_our_own(trouble):
    node = joining(run := PaperRun(base_every=2))
    node.supply_base(run.manifests[0], 0.6)
    node.set(budget_is_spent=trouble == "budget")
    advance(run, node, 2)
    if trouble == "alone":
        node.tell(events.LinkDown(id_of(1)))
    node.wait(3600)
    node.set(budget_is_spent=False)
    node.link(2)
    node.wait(3)
    assert (node.fetched_bases(), node.take(events.Discard)) == ([0], [])


def test_a_node_that_wants_no_weights_yet_fetches_only_the_index_of_the_base():
    node = joining(run := PaperRun(), 3, conditions={"wants_weights": False})
    index = run.manifests[0].base_index.item
    assert list(node.fetching()) == [index]
    node.supply(index)
    assert node.fetching() == {}
    node.set(wants_weights=True)
    assert node.fetched_bases() == [0]


def test_a_disk_budget_leaves_room_for_the_next_base():
    node = following(run := PaperRun(base_every=1000), conditions={"max_disk": 14_550_000})
    advance(run, node, 8)
    assert node.fetched_patches() == [1, 2, 3, 4, 5]
    assert "needs at least 14.8 MB" in node.core.planner.obstacle.text


@pytest.mark.parametrize(("max_disk", "is_kept"), [(None, True), (14_550_000, False)])
def test_under_a_disk_budget_a_restart_drops_part_of_a_patch_that_must_wait(max_disk, is_kept):
    node = following(run := PaperRun(base_every=1000))
    advance(run, node, 8)
    first, last = (run.manifests[version].patch.item for version in (1, 8))
    for item in (first, last):
        node.supply(item, 0.5)
    node = Harness(node.inventory, disk=node.disk, conditions={"max_disk": max_disk})
    assert (first in node.disk.sizes, last in node.disk.sizes) == (True, is_kept)


def test_part_of_a_stalled_base_goes_with_the_first_block_of_a_newer_one():
    node = following(run := PaperRun(base_every=100))
    older = advance(run, node, 100)
    node.supply_base(older, 0.6)
    newer = advance(run, node, 100)
    node.wait(STALL_S + 3)
    assert older.blocks_item in node.disk.sizes
    node.supply_base(newer, 0.1)
    assert older.blocks_item not in node.disk.sizes


@pytest.mark.parametrize(
    ("conditions", "cause"),
    [
        ({"max_disk": 13_000_000}, "raise --max-disk"),
        ({"free_bytes": 5_000_000}, "its disk has 5 MB free"),
        ({"budget_is_spent": True}, "raise --monthly-data"),
    ],
)
def test_an_obstacle_pauses_a_download_until_it_is_gone(conditions, cause):
    node = joining(run := PaperRun())
    node.supply_base(run.manifests[0], 0.1)
    node.set(**conditions)
    node.wait(10)
    assert node.fetching() == {}
    assert [cause in warning.text for warning in node.take(events.Warn)] == [True]
    node.set(max_disk=None, free_bytes=1e12, budget_is_spent=False)
    assert (node.fetched_bases(), node.core.planner.obstacle) == ([0], None)


def test_a_failed_write_is_reported_until_one_succeeds():
    node = following(run := PaperRun())
    head = advance(run, node)
    node.tell(events.StoreFailed("the disk is full", (head.patch.item, 0)))
    assert node.fetching() == {}
    node.wait(10)
    assert (node.fetched_patches(), node.core.planner.obstacle.text) == ([1], "the disk is full")
    node.supply_patches(head)
    assert node.core.planner.obstacle is None


def test_a_chunk_that_is_repaired_during_the_scan_stays_repaired():
    node = following(run := PaperRun(), 2)
    item = run.manifests[1].patch.item
    node.slow.add(events.Scan)
    node.tell(events.ChunkLost(item, 0))
    [scan] = node.take(events.Scan)
    node.tell(events.ChunkStored(None, item, 0))
    node.tell(events.Scanned(scan, run.manifests[1].patch.chunk_count, {0, 3}))
    assert node.core.transfers.missing(item) == {3}


def test_an_old_base_is_kept_while_a_peer_downloads_it():
    node = following(run := PaperRun(base_every=1))
    first = run.manifests[0]
    for _ in range(4):
        base = advance(run, node)
        node.hear(1, Want(first.blocks_item, 0, b"\x01"))
        node.hear(1, Take(first.blocks_item, 0, b"", b"\x01", 0))
        node.tell(events.Uploaded(id_of(1), first.blocks_item, 0, 700_000))
        node.supply_patches(base)
        node.supply(base.base_index.item)
    assert list(node.inventory.held()) == [0, 3, 4]
    node.wait(200)
    node.set()
    assert list(node.inventory.held()) == [3, 4]


@pytest.mark.parametrize(
    ("base_bytes", "patch_bytes", "length"),
    [(7_000_000, 100_000, 61), (7_000_000, 7_000_000, 32), (7_000_000, 1, 427)],
)
def test_a_base_is_due_once_its_chain_costs_a_joiner_as_much(base_bytes, patch_bytes, length):
    run = PaperRun(base_bytes=base_bytes, patch_bytes=patch_bytes)
    run.publish(length + 1)
    assert [m.version for m in run.manifests if m.is_base] == [0, length]
    assert length <= MAX_CHAIN


def test_a_step_costs_the_same_however_long_the_history_is():
    def calls_in_a_step(count):
        run = PaperRun(base_every=100, patch_bytes=1000)
        node, calls = following(run, count, conditions={"keep_all": True}), []
        node.link(1)
        head = run.publish()
        sys.setprofile(lambda *_: calls.append(None))
        try:
            node.learn(head)
            node.supply_patches(head)
            node.wait(5)
            node.set()
        finally:
            sys.setprofile(None)
        assert node.held() == [count]
        return len(calls)

    assert calls_in_a_step(1510) <= 1.05 * calls_in_a_step(10)
