import shutil

from pulse_p2p.common.disk import size_of
from pulse_p2p.protocols.core import transfers
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from tests.checkpoints import flip_bit
from tests.node.swarms import publish, until
from tests.runs import Run

LARGE = 6_000_000  # weights: 12 blocks


def pack_bytes(member, manifest):
    return size_of(member.node.home.item_path(manifest.blocks_item))


async def test_a_follower_makes_new_bases_itself_and_seeds_them(tmp_path, start):
    run = Run(tmp_path, weights=LARGE)
    first = await publish(run)
    publisher = await start("publisher")
    follower = await start("follower", publisher.invite)
    await follower.holds(0)
    for _ in range(3):
        base = await publish(run, 2, base_every=2)
        await until(lambda base=base: follower.node.home.has_base(base))
    assert follower.taken_bytes < 1.5 * first.base_bytes  # the patches are a quarter of it
    await until(lambda: list(follower.node.home.held()) == [4, 5, 6])  # the rest is pruned

    await publisher.stop()
    joiner = await start("joiner", follower.invite)
    await joiner.holds(6)
    assert joiner.held == [6]
    assert joiner.taken_bytes < 0.72 * base.model_bytes
    run.assert_exact(joiner.path)


async def test_a_joiner_takes_only_the_manifests_since_the_newest_base(tmp_path, start):
    run = Run(tmp_path, weights=2000)
    Home(run.path).index.set(state.KEEP_ALL(True))
    await publish(run, 85, base_every=40)
    joiner = await start("joiner", (await start("publisher")).invite)
    await joiner.holds(84)
    assert list(joiner.node.home.ledger.line) == [80, 81, 82, 83, 84]


async def test_an_archive_fetches_every_version(tmp_path, start):
    run = Run(tmp_path)
    Home(run.path).index.set(state.KEEP_ALL(True))
    await publish(run, 8, base_every=2)
    archive = await start(
        "archive", (await start("publisher")).invite, remember=[state.KEEP_ALL(True)]
    )
    await until(lambda: len(archive.node.home.held()) == 8)
    run.assert_exact(archive.path, 1)


async def away_while(run, start, count, **options):
    """A node that holds version 0, and comes back after `count` more."""
    await publish(run)
    publisher = await start("publisher")
    node = await start("node", publisher.invite)
    await node.holds(0)
    await node.stop()
    head = await publish(run, count, **options)
    node = await start("node")
    before_bytes = node.taken_bytes
    await node.holds(head.version)
    await until(lambda: not node.node.core.planner.bases.recipe)
    run.assert_exact(node.path)
    return node, (node.taken_bytes - before_bytes) / head.base_bytes


async def test_a_node_that_was_away_takes_the_chain_when_that_is_cheaper(tmp_path, start):
    node, bases = await away_while(Run(tmp_path, weights=LARGE), start, 4, base_every=3)
    assert node.held == [0, 1, 2, 3, 4]
    assert bases < 0.3


async def test_a_node_that_was_away_takes_the_base_when_that_is_cheaper(tmp_path, start):
    run = Run(tmp_path, weights=1_000_000, lr=1.0)  # every weight changes
    _, bases = await away_while(run, start, 6, base_every=6)
    assert bases < 1.5


async def test_a_node_moves_to_the_newer_base_when_its_chain_is_pruned(tmp_path, start):
    node, _ = await away_while(Run(tmp_path), start, 10, base_every=3)
    assert node.held == [0, 9, 10]


async def test_a_chain_that_nobody_supplies_gives_way_to_the_base(tmp_path, start, monkeypatch):
    monkeypatch.setattr(transfers, "STALL_S", 0.3)
    run = Run(tmp_path)
    await publish(run)
    publisher = await start("publisher")
    node = await start("node", publisher.invite)
    await node.holds(0)
    await node.stop()
    lost = await publish(run)
    await publish(run, 2, base_every=2)
    Home(run.path).index.remove((), lost.patch_items)
    Home(run.path).item_path(lost.patch_items[0]).unlink()
    node = await start("node")
    await node.holds(3)
    run.assert_exact(node.path)


async def test_a_join_that_training_outruns_rolls_its_blocks_forward(tmp_path, start, monkeypatch):
    run = Run(tmp_path, weights=2 * LARGE)
    first = await publish(run)
    monkeypatch.setattr(transfers, "STALL_S", 0.05)
    publisher = await start("publisher")
    joiner = await start("joiner", publisher.invite, max_down_bytes_per_s=4e6)
    await until(lambda: pack_bytes(joiner, first) > 0.4 * first.base_bytes)
    await joiner.stop()
    Home(run.path).index.set(state.MAX_DISK(1))  # so the new base replaces the old
    await publish(run, base_every=1)
    await until(lambda: first.blocks_item not in publisher.node.core.transfers.all)
    joiner = await start("joiner")
    await joiner.holds(1)
    assert joiner.held == [1]
    assert joiner.taken_bytes < 1.3 * first.base_bytes  # starting again would make it over 1.4
    run.assert_exact(joiner.path)


async def test_a_restart_keeps_a_partial_download(tmp_path, start):
    run = Run(tmp_path, weights=2 * LARGE)
    base = await publish(run)
    node = await start("node", (await start("publisher")).invite, max_down_bytes_per_s=6e6)
    await until(lambda: pack_bytes(node, base) > base.base_bytes / 2)
    await node.stop()
    node = await start("node")
    before_bytes = node.taken_bytes
    await node.holds(0)
    assert node.taken_bytes - before_bytes < 0.6 * base.base_bytes
    run.assert_exact(node.path)


async def test_a_checkpoint_from_before_the_base_spares_the_download(tmp_path, start):
    run = Run(tmp_path, weights=LARGE)
    head = await publish(run, 5, base_every=3)
    node = await start("node", (await start("publisher")).invite, have=run.folders[1])
    await node.holds(4)
    assert node.taken_bytes < 0.2 * head.base_bytes
    run.assert_exact(node.path)


async def test_a_checkpoint_that_partly_matches_gives_its_good_blocks(tmp_path, start):
    run = Run(tmp_path, weights=LARGE)
    base = await publish(run)
    mine = shutil.copytree(run.folders[0], tmp_path / "mine")
    flip_bit(mine / "model.safetensors", 5000)
    node = await start("node", (await start("publisher")).invite, have=mine)
    await node.holds(0)
    assert 0.05 * base.base_bytes < node.taken_bytes < 0.2 * base.base_bytes
    run.assert_exact(node.path)


async def test_a_blob_too_large_to_list_in_its_manifest_arrives(tmp_path, start, monkeypatch):
    for name in ("FIRST_FLIGHT_BYTES", "MAX_PATCH_CHUNK_BYTES"):
        monkeypatch.setattr(f"pulse_p2p.protocols.policy.chunking.{name}", 4096)
    run = Run(tmp_path, weights=2_500_000, lr=1.0)
    head = await publish(run, 2)
    assert len(head.patch.layers()) == 2
    node = await start("node", (await start("publisher")).invite)
    await node.holds(1)
    run.assert_exact(node.path)


async def test_versions_with_the_same_weights_all_arrive(tmp_path, start):
    run = Run(tmp_path, lr=0)
    await publish(run)
    node = await start("node", (await start("publisher")).invite)
    await node.holds(0)
    for version in range(1, 8):
        await publish(run, base_every=3)
        await node.holds(version)
    await until(
        lambda: not node.node.core.planner.bases.recipe and not node.node.core.storage.is_pruning
    )
    run.assert_exact(node.path)


async def test_a_join_finishes_when_its_base_and_chain_were_pruned_meanwhile(
    tmp_path, start, monkeypatch
):
    monkeypatch.setattr(transfers, "STALL_S", 0.3)
    run = Run(tmp_path, weights=2 * LARGE)
    first = await publish(run)
    publisher = await start("publisher")
    joiner = await start("joiner", publisher.invite, max_down_bytes_per_s=4e6)
    await until(lambda: pack_bytes(joiner, first) > 0.4 * first.base_bytes)
    await joiner.stop()
    await publish(run, 4, base_every=4)
    pruned = Home(run.path)
    pruned.index.set(state.MAX_DISK(1))
    await until(lambda: publisher.node.home.ledger.line.get(1) is None and 4 in publisher.held)

    joiner = await start("joiner")
    await joiner.holds(4)
    run.assert_exact(joiner.path)
