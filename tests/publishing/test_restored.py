"""A publisher's home that is restored from a backup, while the swarm has gone on without it."""

import shutil

import pytest
import trio

from pulse_p2p.node import status
from pulse_p2p.owner import signing
from pulse_p2p.owner.epochs import rotate_key
from pulse_p2p.store.home import OWNER_KEY, Home
from tests.node.swarms import publish, start_member, until
from tests.runs import Run


@pytest.fixture
def run(tmp_path):
    """The run is at version 10 in `swarm`, which has pruned 2, and back at 1 in its own home."""
    run = Run(tmp_path, weights=2000)
    run.publish(2)
    backup = shutil.copytree(run.path, tmp_path / "backup")
    run.publish(9, base_every=3)
    run.swarm = run.path.rename(tmp_path / "swarm")
    for key in run.swarm.glob("*.key"):
        key.unlink()
    backup.rename(run.path)
    assert 2 not in Home(run.swarm).ledger.line
    return run


async def test_publishing_waits_for_its_node_to_hear_the_true_head(run, nursery, caplog):
    publisher = await start_member(nursery, run.root, "publisher")
    async with trio.open_nursery() as both:
        both.start_soon(publish, run)
        await until((run.path / "tmp").exists)
        swarm = await start_member(nursery, run.root, "swarm", publisher.invite)
    await swarm.holds(11)
    run.assert_exact(swarm.path, 11)
    assert not caplog.messages


async def test_a_version_signed_too_early_shows_until_the_next_one(run, nursery, caplog):
    assert (await publish(run)).version == 2
    assert "copied or restored after it signed version 1" in caplog.text
    home = Home(run.path)
    assert signing.left_behind(home) is None  # it cannot know yet

    swarm = await start_member(nursery, run.root, "swarm")
    publisher = await start_member(nursery, run.root, "publisher", swarm.invite)
    await publisher.holds(10)
    home.refresh()
    assert "signed version 2" in signing.left_behind(home)
    assert "after version 10" in signing.left_behind(home)

    assert (await publish(run)).version == 11
    assert "peers ignored this home's version 2" in caplog.text
    await swarm.holds(11)
    run.assert_exact(swarm.path, 11)
    assert signing.left_behind(Home(run.path)) is None


def test_a_new_epoch_also_ends_the_trouble(run):
    run.publish()
    home = Home(run.path)
    home.index.add([Home(run.swarm).ledger.head])
    home.refresh()
    assert signing.left_behind(home)
    rotate_key(home, run.path / OWNER_KEY)
    assert signing.left_behind(home) is None


def test_a_node_that_hears_nobody_delays_one_version_only(run, monkeypatch, caplog):
    monkeypatch.setattr(signing, "LISTEN_S", 0)
    with status.claim(run.path):
        run.publish(2)
    assert len(caplog.messages) == 1


async def test_a_home_that_was_only_moved_is_confirmed_by_its_peers(tmp_path, nursery, caplog):
    run = Run(tmp_path, weights=2000)
    await publish(run, 2)
    moved = shutil.copytree(run.path, tmp_path / "moved")
    publisher = await start_member(nursery, tmp_path, "moved")
    await start_member(nursery, tmp_path, "follower", publisher.invite)
    assert (await publish(run, home=moved)).version == 2
    assert not caplog.messages
