"""Stolen keys, forks and lost homes, in a live swarm."""

import shutil

import msgspec
import pytest

from pulse_p2p.errors import PulseError
from pulse_p2p.owner.epochs import rotate_key
from pulse_p2p.protocols.messages.link import Head
from pulse_p2p.protocols.records.metainfo import Metainfo
from pulse_p2p.protocols.records.signed import sign
from pulse_p2p.store import state
from pulse_p2p.store.home import IDENTITY_KEY, OWNER_KEY, PUBLISHING_KEY, Home
from tests.node.strangers import meet
from tests.node.swarms import publish, until
from tests.runs import Run


def copy_of(run, name):
    """A backup, or a thief's copy."""
    ignore = shutil.ignore_patterns(IDENTITY_KEY, "status.*", "fleet.*")
    return shutil.copytree(run.path, run.root / name, ignore=ignore)


def rotate(run, after=None):
    return rotate_key(Home(run.path), run.path / OWNER_KEY, after)


async def follows(member, manifest):
    await until(lambda: member.node.home.newest_held() == manifest)


async def test_nodes_follow_a_new_publishing_key_without_a_new_base(tmp_path, start):
    run = Run(tmp_path, weights=2000)
    await publish(run, 2)
    publisher = await start("publisher")
    node = await start("node", publisher.invite)
    await node.holds(1)
    offline = (run.path / OWNER_KEY).rename(tmp_path / "offline.key")
    await publish(run)
    rotate_key(Home(run.path), offline)
    head = await publish(run)
    await follows(node, head)
    assert (head.epoch, head.version, head.is_base, node.held) == (1, 3, False, [0, 1, 2, 3])
    await until(lambda: (beat := node.node.home.ledger.heartbeat) and beat.epoch == 1)
    joiner = await start("joiner", node.invite)
    await joiner.holds(3)
    run.assert_exact(joiner.path, 1)


@pytest.mark.parametrize("thiefs_bases", [None, 1], ids=["patches", "bases"])
async def test_revocation_moves_nodes_off_a_thiefs_versions(tmp_path, start, nursery, thiefs_bases):
    run = Run(tmp_path, weights=2000)
    await publish(run, 2)
    stolen = copy_of(run, "thief")
    thief = await start("thief")
    node = await start("node", thief.invite)
    for _ in range(3):  # enough bases for the node to prune all that was honest
        await follows(node, await publish(run, home=stolen, base_every=thiefs_bases))
    await until(lambda: not thiefs_bases or 1 not in node.node.home.ledger.line)
    await thief.stop()

    rotate(run, after="1")
    head = await publish(run)
    await node.node.host.dial((await start("publisher")).address)
    await follows(node, head)
    run.assert_exact(node.path, 2)
    stranger = await meet(nursery, node)
    await stranger.tell(Home(stolen).ledger.epoch, await publish(run, home=stolen))
    await stranger.send(Head(0, 9, None, False, None))
    await until(lambda: stranger.as_seen.head)
    assert Home(node.path).ledger.head == node.node.home.ledger.head == head


NOWHERE = Metainfo(100, 4096, bytes(32))
NONSENSE = {
    "a base whose blocks are a patch": lambda true: {
        "base_version": true.version,
        "base_index": NOWHERE,
        "weights_id": true.patch.item * 2,
    },
    "a patch as a base's index": lambda true: {
        "base_version": true.version,
        "base_index": true.patch,
    },
    "the last version there is": lambda true: {"version": 2**62, "base_version": 2**62 - 1},
    "exabytes": lambda true: {"base_version": 2, "base_index": NOWHERE, "base_bytes": 2**62},
}


@pytest.mark.parametrize("kind", NONSENSE)
async def test_a_thiefs_nonsense_does_not_stop_a_node_from_hearing_the_owner(tmp_path, start, kind):
    run = Run(tmp_path, weights=2000)
    await publish(run, 2)
    stolen = copy_of(run, "thief")
    thief = await start("thief")
    node = await start("node", thief.invite)
    await node.holds(1)
    await thief.stop()
    true, home = await publish(run, home=stolen), Home(stolen)
    lie = sign(msgspec.structs.replace(true, **NONSENSE[kind](true)), home.publishing_key())
    home.index.remove([true.digest], ())
    home.index.add([lie])
    await node.node.host.dial((await start("thief")).address)
    await until(lambda: node.node.home.ledger.head == lie)
    core = node.node.core
    await until(lambda: not core.storage.is_saving)  # then it plans, and fetches what it can
    await until(lambda: not any(t.wish.blob == true.patch for t in core.transfers.fetching()))
    assert node.summary().activity

    rotate(run)
    await node.node.host.dial((await start("publisher")).address)
    await follows(node, await publish(run))
    run.assert_exact(node.path)


async def test_an_invite_shuts_out_the_epochs_before_it(tmp_path, start, nursery):
    run = Run(tmp_path, weights=2000)
    await publish(run)
    await publish(run, home=copy_of(run, "thief"))
    rotate(run)
    thief = await start("thief")
    node = await start("node", Home(run.path).invite([thief.address]))
    await until(lambda: [peer for peer in node.node.core.peers.members.values() if peer.head])
    await (await meet(nursery, node)).tell_and_wait(*Home(thief.path).ledger.records.values())
    assert node.node.home.ledger.records == {}
    await node.node.host.dial((await start("publisher")).address)
    await follows(node, await publish(run))


@pytest.mark.parametrize("lead", [1, 3], ids=["level", "one branch longer"])
async def test_a_fork_halts_every_node_until_a_new_epoch(tmp_path, start, lead):
    run = Run(tmp_path, weights=2000)
    await publish(run, 2)
    backup = copy_of(run, "backup")
    theirs, ours = await publish(run, home=backup), await publish(run, lead)
    publisher, restored = await start("publisher"), await start("backup")
    left, right = await start("left", publisher.invite), await start("right", restored.invite)
    await follows(left, ours)
    await follows(right, theirs)

    await left.node.host.dial(right.address)
    for member in (publisher, restored, left, right):
        await member.says("Halted: two different records were signed for version 2")
    assert (Home(left.path).ledger.head, Home(right.path).ledger.head) == (ours, theirs)
    with pytest.raises(PulseError, match=r"forked.*rotate-key"):
        await publish(run)
    late = await start("late", left.invite)  # it gets the proof, and is still served
    await late.says("Halted")
    await until(lambda: late.held)

    rotate(run)
    head = await publish(run)
    for member in (restored, left, right, late):
        await follows(member, head)
        assert member.summary().forked_at is None
    run.assert_exact(right.path)


async def test_two_epochs_of_one_number_are_a_fork_too(tmp_path, start):
    run = Run(tmp_path, weights=2000)
    await publish(run)
    backup = copy_of(run, "backup")
    rotate_key(Home(backup), backup / OWNER_KEY)
    rotate(run)
    await publish(run)
    publisher = await start("publisher")
    restored = await start("backup", publisher.invite)
    for member in (publisher, restored):
        await member.says("Halted")
    assert rotate(run).epoch == 2
    await follows(restored, await publish(run))


@pytest.mark.parametrize("has_weights", [True, False])
async def test_a_publisher_that_lost_its_home_recovers_from_the_swarm(tmp_path, start, has_weights):
    run = Run(tmp_path, weights=2000)
    last = await publish(run, 3)
    publisher = await start("publisher")
    node = await start("node", publisher.invite)
    await node.holds(2)
    await publisher.stop()
    lost = run.path.rename(tmp_path / "lost")

    run.path.mkdir()
    for name in (OWNER_KEY, PUBLISHING_KEY):
        shutil.copy(lost / name, run.path)
    with pytest.raises(PulseError, match="to recover that run"):
        Home.create(run.path, [])
    publisher = await start(
        "publisher", node.invite, remember=[] if has_weights else [state.MAX_DISK(1)]
    )
    await until(lambda: Home(run.path).ledger.head == last)
    await until(lambda: not has_weights or 2 in publisher.held)
    with pytest.raises(PulseError, match="rotate-key"):  # the swarm may not have seen all it signed
        await publish(run)
    rotate(run)
    head = await publish(run)
    assert (head.epoch, head.version, head.is_base) == (1, 3, not has_weights)
    await follows(node, head)
    run.assert_exact(node.path)
