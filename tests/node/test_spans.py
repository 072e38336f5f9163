"""Spans between real nodes, with real weights."""

import msgspec
import pytest
import trio

from pulse_p2p.errors import Damaged
from pulse_p2p.model.follow import due
from pulse_p2p.owner import epochs
from pulse_p2p.owner.publish import make_spans_without_a_node
from pulse_p2p.protocols.records.signed import sign
from pulse_p2p.store.home import Home
from pulse_p2p.store.mirror import MirrorWriter
from pulse_p2p.store.rebuild import verify
from pulse_p2p.store.retention import prune
from tests.checkpoints import flip_bit
from tests.node.swarms import publish, until
from tests.node.test_mirror import serving
from tests.runs import Run


def publish_with_spans(run, count, **options):
    for _ in range(count):
        manifest = run.publish(**options)
        make_spans_without_a_node(Home(run.path), manifest)
    return Home(run.path)


async def away_for_16_versions(run, start):
    await publish(run)
    publisher = await start("publisher")
    follower = await start("follower", publisher.invite)
    await follower.holds(0)
    for member in (follower, publisher):
        await member.stop()
    return await trio.to_thread.run_sync(publish_with_spans, run, 16)


async def test_a_node_that_was_away_catches_up_by_spans_and_repairs_them(tmp_path, start):
    await away_for_16_versions(run := Run(tmp_path), start)
    publisher = await start("publisher")
    follower = await start("follower", publisher.invite)
    await follower.holds(16)
    assert len(follower.held) == 3
    run.assert_exact(follower.path)

    home = Home(follower.path)
    span = next(filter(home.has_patch, home.spans.values()))
    for path in (publisher.path, follower.path):  # so the publisher has to make it again
        flip_bit(Home(path).item_path(span.patch.item), 100)
        with pytest.raises(Damaged, match="-version span of version"):
            verify(Home(path))
    await until(lambda: 16 in Home(follower.path).held() and not Home(publisher.path).damaged)
    run.assert_exact(follower.path)


async def test_a_mirror_offers_spans(tmp_path, start):
    home = await away_for_16_versions(run := Run(tmp_path), start)
    MirrorWriter(home, tmp_path / "mirror").update()
    with serving(tmp_path / "mirror") as server:
        follower = await start("follower", mirrors=(server.url,))
        await follower.holds(16)
    assert len(follower.held) == 3
    run.assert_exact(follower.path)


async def test_a_neighbour_makes_the_span_for_a_node_that_skips(tmp_path, start):
    await publish(run := Run(tmp_path))
    publisher = await start("publisher")
    neighbour = await start("neighbour", publisher.invite)
    slow = await start("slow", neighbour.invite, every=4)
    await slow.holds(0)
    await slow.stop()
    await publish(run, 5)
    await until(lambda: neighbour.node.home.spans and 5 in neighbour.held)
    await publisher.stop()

    slow = await start("slow", neighbour.invite, every=4)
    await slow.holds(4)
    assert slow.held == [0, 4]
    run.assert_exact(slow.path, 4)
    await slow.says("one version in 4, as --every asks. It holds version 4, and the newest is 5.")
    assert not slow.summary().troubles


async def test_a_server_passes_over_the_versions_between_the_ones_that_it_follows(tmp_path, start):
    await publish(run := Run(tmp_path, weights=2000), 6)
    await start("publisher", every=3)
    home = Home(run.path)
    assert due(home, home.require(0)).version == 3
    assert due(home, home.require(3)) is None
    assert due(home, None).version == 5


def test_spans_are_pruned_with_their_versions(tmp_path):
    home = publish_with_spans(run := Run(tmp_path), 25, base_every=8)
    prune(home)
    assert {span.version for span in Home(run.path).spans.values()} == {16, 20, 24}
    assert {path.name for path in home.items.iterdir()} == {item.hex() for item in home.complete}
    run.assert_exact(run.path, 21)


def test_a_false_span_never_gives_wrong_weights_and_goes_with_its_key(tmp_path):
    home = publish_with_spans(run := Run(tmp_path), 9)
    short, long = home.spans_to(home.require(8))
    home.index.remove([short.digest, long.digest], ())
    home.index.add([sign(msgspec.structs.replace(long, patch=short.patch), home.publishing_key())])
    with pytest.raises(Damaged):
        run.assert_exact(run.path)

    epochs.rotate_key(Home(run.path), run.path / "owner.key")
    with pytest.raises(Damaged):
        run.assert_exact(run.path)
    run.assert_exact(run.path)
