"""A node's disk flips bits, loses power and fills up."""

import os
import shutil

import pytest

from pulse_p2p.protocols.messages.link import Part
from pulse_p2p.protocols.messages.transfer import Offer, Take, Want, Withdraw
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.verify import find_damage
from tests.checkpoints import flip_bit
from tests.node.strangers import meet
from tests.node.swarms import publish, until
from tests.runs import Run
from tests.store.disks import PowerCuts, full_disks
from tests.store.homes import assert_sound, damage_record


async def follower_of(run, start, head):
    publisher = await start("publisher")
    node = await start("node", publisher.invite)
    await until(lambda: head.version in node.held and not node.node.core.planner.bases.recipe)
    return publisher, node


@pytest.mark.parametrize("what", ["patch", "base"])
async def test_a_flipped_bit_is_repaired_by_fetching_only_its_chunk(tmp_path, start, what):
    run = Run(tmp_path, weights=3_000_000, lr=1e-4)
    base, head = await publish(run), await publish(run)
    _, node = await follower_of(run, start, head)
    home, before_bytes = Home(node.path), node.taken_bytes
    item = home.blob(head.patch) if what == "patch" else home.blocks(base)
    flip_bit(item.path, item.path.stat().st_size // 2)
    [index] = set(range(item.chunk_count)) - set(item.scan())
    assert "(1 of" in find_damage(home, [base, head])[0]
    await until(lambda: home.refresh() and 1 in home.held())
    assert item.chunk_count > 5
    assert node.taken_bytes - before_bytes < 1.05 * len(item.read(index)) + 10_000
    run.assert_exact(node.path)


@pytest.mark.parametrize("what", ["patch", "base"])
async def test_a_flipped_bit_is_found_on_upload_and_never_served(tmp_path, start, nursery, what):
    run = Run(tmp_path, weights=2000)
    base, head = await publish(run), await publish(run)
    _, node = await follower_of(run, start, head)
    item = Home(node.path).blob(head.patch) if what == "patch" else Home(node.path).blocks(base)
    sound = item.read(0)
    flip_bit(item.path, item.path.read_bytes().index(sound[2:]) + 20)
    stranger, answers = await meet(nursery, node), []
    while not any(isinstance(answer, Part) for answer in answers):
        await stranger.send(Want(item.id, 0, b"\x01"))
        await stranger.expect(Offer)
        await stranger.send(Take(item.id, 0, b"", b"\x01", 0))
        answers.append(await stranger.expect(Part | Withdraw))
    assert answers == [
        Withdraw(item.id, 0, b"\x01"),
        Part(item.id, 0, True, sound, 0, answers[1].serial),
    ]


@pytest.mark.parametrize("which", ["epoch", "middle", "head"])
async def test_a_damaged_record_is_fetched_again(tmp_path, start, which):
    run = Run(tmp_path, weights=2000)
    head = await publish(run, 3)
    _, node = await follower_of(run, start, head)
    await node.stop()
    ledger = Home(node.path).ledger
    damage_record(node.path, {"epoch": ledger.epoch, "middle": ledger.line[1], "head": head}[which])
    assert 2 not in Home(node.path).held()
    await (await start("node")).holds(2)
    assert_sound(Home(node.path), run.folders)


class Scene:
    """A home at `disk` that has yet to download two versions, or to make a base from a patch."""

    async def set_up(self, tmp_path, start, job):
        self.run, self.disk, self._start = Run(tmp_path, weights=400), tmp_path / "node", start
        first = await publish(self.run)
        self.publisher, node = await follower_of(self.run, start, first)
        await node.stop()
        self.head = await publish(self.run, base_every=1 if job == "making a base" else None)
        home = Home(self.disk)
        home.index.set(state.BOOTSTRAP([]), state.PEERS([]))  # so that it starts alone
        if job == "download":
            home.index.remove(home.ledger.records, home.complete)
            for path in home.items.iterdir():
                path.unlink()
        return self

    def is_done(self, node):
        return node.node.home.complete >= {*self.head.patch_items, *self.head.base_items} and (
            1 in node.node.home.held()
        )

    async def finish(self, node):
        await node.node.host.dial(self.publisher.address)
        await until(lambda: self.is_done(node))
        await node.stop()
        assert_sound(Home(node.path), self.run.folders)


@pytest.fixture(params=["download", "making a base"])
async def scene(request, tmp_path, start, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    return await Scene().set_up(tmp_path, start, request.param)


async def test_a_power_cut_at_any_moment_leaves_a_home_that_finishes_the_job(
    scene, start, tmp_path
):
    node, held = await start("node"), Home(scene.disk).held().keys()
    with PowerCuts(scene.disk).watching() as cuts:
        await scene.finish(node)
    assert len(cuts.images) > 10
    for path, ended in cuts.each(tmp_path / "after"):
        assert Home(path).held().keys() >= ({0, 1} if ended else held)
        assert_sound(Home(path), scene.run.folders)
        await scene.finish(await start(path))


async def test_a_disk_that_fills_at_any_write_only_pauses_the_job(scene, start, monkeypatch):
    for name in ("storage.PAUSE_S", "transfers.RETRY_S"):
        monkeypatch.setattr(f"pulse_p2p.protocols.core.{name}", 0.02)
    for number, full in enumerate(full_disks()):
        node = await start(shutil.copytree(scene.disk, f"{scene.disk}-{number}"))
        with full.filling(node.path):
            await node.node.host.dial(scene.publisher.address)
            await until(lambda full=full, node=node: full.refused or scene.is_done(node))
            assert_sound(Home(node.path), scene.run.folders)
        await scene.finish(node)
    assert number > 5
