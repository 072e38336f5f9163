"""A patch spreads while it is still being encoded."""

import os

import pytest

from pulse_p2p.errors import NotFinite, Unavailable
from pulse_p2p.owner.publish import publish as sign_version
from pulse_p2p.protocols.core import drafts
from pulse_p2p.store.drafts import DRAFTS
from pulse_p2p.store.home import Home
from pulse_p2p.weights.checkpoint import Checkpoint
from tests.checkpoints import diverge
from tests.drafts import MODEL, halfway, small_segments  # noqa: F401
from tests.node.swarms import publish, until
from tests.runs import Run

pytestmark = pytest.mark.usefixtures("small_segments")


@pytest.fixture
async def swarm(tmp_path, start):
    run = Run(tmp_path, **MODEL)
    await publish(run)
    publisher = await start("publisher")
    node = await start("node", publisher.invite)
    await node.holds(0)
    return run, publisher, node


def drafted_bytes(member):
    """What a node has of a draft, once that is all that it knows of."""
    drafts = [t for t in member.node.core.transfers.all.values() if t.wish.draft and not t.missing]
    return sum(member.node.core.transfers.got_bytes(draft.item) for draft in drafts)


def refuse_link(*_):
    raise PermissionError


@pytest.mark.parametrize("has_links", [True, False])
async def test_what_came_before_the_manifest_is_not_fetched_again(swarm, has_links, monkeypatch):
    run, publisher, node = swarm
    with halfway(run.publish) as job:
        early_bytes = await until(lambda: drafted_bytes(node))
        assert Home(node.path).ledger.head.version == Home(run.path).ledger.head.version == 0
        if not has_links:
            monkeypatch.setattr(os, "link", refuse_link)
        before_bytes = node.taken_bytes
    await node.holds(1)
    patch = job.result().patch
    assert early_bytes > patch.size_bytes / 3
    assert node.taken_bytes - before_bytes < 2 * (patch.size_bytes - early_bytes) - 20_000
    run.assert_exact(node.path)
    for member in (publisher, node):
        await member.stop()
        assert not any((member.path / DRAFTS).iterdir())


async def test_a_failed_publish_signs_no_version_and_leaves_nothing(swarm, monkeypatch, caplog):
    run, publisher, node = swarm
    monkeypatch.setattr(drafts, "KEEP_S", 0.5)
    with halfway(run.publish, Unavailable("the disk is full")) as job:
        await until(lambda: drafted_bytes(node))
    assert isinstance(job.exception(), Unavailable)
    for member in (publisher, node):
        await until(lambda: not any((member.path / DRAFTS).iterdir()))  # noqa: B023
        home = Home(member.path)
        assert {path.name for path in home.items.iterdir()} == {
            item.hex() for item in home.ledger.head.base_items
        }
    assert not caplog.records


async def test_the_chunks_of_an_abandoned_draft_never_become_the_patch(swarm, monkeypatch):
    run, _, node = swarm
    with halfway(run.publish, Unavailable("the disk is full")):
        await until(lambda: drafted_bytes(node))
    monkeypatch.setattr(os, "link", refuse_link)  # so the next attempt has no draft
    await publish(run)
    await node.holds(1)
    run.assert_exact(node.path)


async def test_a_step_that_diverges_after_its_draft_began_never_becomes_a_version(swarm):
    run, _, node = swarm
    diverge((folder := run.next_checkpoint()) / "model.safetensors")
    with halfway(lambda: sign_version(Home(run.path), Checkpoint(folder), cache=False)) as job:
        await until(lambda: drafted_bytes(node))
    assert isinstance(job.exception(), NotFinite)
    assert (await publish(run)).version == 1
    await node.holds(1)
    run.assert_exact(node.path)


async def test_a_node_deletes_what_a_crash_left_but_nothing_of_the_users(tmp_path, start):
    folder = Run(tmp_path).path / DRAFTS
    for name in ("ab" * 16, "letters"):
        (folder / name).mkdir(parents=True)
        (folder / name / "patch").touch()
    await start("publisher")
    assert [path.name for path in folder.iterdir()] == ["letters"]


def test_without_a_node_there_is_no_draft(tmp_path):
    Run(tmp_path, **MODEL).publish(2)
    assert not (tmp_path / "publisher" / DRAFTS).exists()
