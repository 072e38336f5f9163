"""What a node does with the segments of a patch that is still being encoded."""

import random

import pytest
from msgspec.structs import replace

from pulse_p2p.protocols.core import drafts, events
from pulse_p2p.protocols.messages.link import Part
from pulse_p2p.protocols.messages.transfer import Offer, Want
from pulse_p2p.protocols.policy.chunking import FIRST_FLIGHT_BYTES
from pulse_p2p.protocols.records.signed import sign
from pulse_p2p.sim.drafts import draft
from tests.protocols.core.harness import Harness, id_of, key_of
from tests.protocols.runs import PaperRun

PATCH_BYTES = 40 * FIRST_FLIGHT_BYTES  # 40 chunks, in 4 segments


@pytest.fixture
def run():
    made = PaperRun(base_bytes=400_000_000, patch_bytes=PATCH_BYTES)
    made.publish(2)
    return made


@pytest.fixture
def node(run):
    return follower(run)


def follower(run, holding=(0, 1), **options):
    node = Harness(run.follower(holding), **options)
    node.learn(*run.manifests)
    return node


def segments_of(run, time_ms=1):
    return list(draft(run, PATCH_BYTES, time_ms, random.Random(time_ms)))


def gossip(node, *segments):
    """How many of them the node passes on."""
    for segment in segments:
        node.tell(events.Gossiped(id_of(1), segment.raw, drafts.TOPIC))
    return len(node.take(events.Forward))


def wanted(node, segment):
    """How many of a draft's chunks the node last asked for."""
    wants = [want.wanted for _, want in node.sent(Want) if want.item == segment.item]
    return int.from_bytes(wants[-1], "little").bit_count() if wants else 0


def test_a_draft_grows_as_far_as_its_hashes_are_known(run, node):
    first, second, third, _ = segments_of(run)
    assert (gossip(node, first), wanted(node, first)) == (1, 10)
    assert (gossip(node, third), wanted(node, first)) == (1, 0)
    assert (gossip(node, second), wanted(node, first)) == (1, 30)
    assert node.held()[-1:] == [1] and node.fetching() == {}


def test_the_patch_starts_with_the_chunks_of_its_draft(run, node):
    gossip(node, *(segments := segments_of(run))[:3])
    node.supply(segments[0].item, 0.5)
    node.learn(manifest := run.publish())
    assert node.core.transfers.missing(manifest.patch.item) == set(range(15, 40))
    assert not node.core.transfers.all[segments[0].item].wish.fetch


def test_a_chunk_that_comes_after_the_manifest_is_not_written_into_the_draft(run, node):
    gossip(node, first := segments_of(run)[0])
    node.hear(1, Offer(first.item, 0, b"", b"\x01", 1))
    node.learn(run.publish())
    node.hear(1, Part(first.item, 0, True, b"late"))
    assert node.take(events.Store) == node.take(events.Disconnect) == []


def test_only_true_new_segments_of_the_newest_draft_are_taken(run, node):
    earlier, later = segments_of(run, time_ms=1), segments_of(run, time_ms=2)
    forged = sign(later[1], key_of(9))
    astray = sign(replace(later[1], previous=bytes(32)), run.key)
    assert gossip(node, earlier[0], later[0]) == 2
    assert node.take(events.Close) == [events.Close(earlier[0].item)]
    assert gossip(node, earlier[1], later[0], forged, astray, run.manifests[1]) == 0
    assert wanted(node, later[0]) == 10 and node.take(events.Disconnect) == []


def test_a_segment_on_the_main_topic_never_reaches_old_nodes(run, node):
    node.tell(events.Gossiped(id_of(1), segments_of(run)[0].raw))
    assert node.take(events.Forward) == []


def test_an_abandoned_draft_is_deleted_and_cannot_be_replayed(run, node):
    gossip(node, *(segments := segments_of(run))[:2])
    node.supply(segments[0].item)
    node.wait(drafts.KEEP_S + 1)
    assert gossip(node, *segments) == 0
    assert segments[0].item not in node.core.transfers.all.keys() | node.disk.sizes.keys()


def test_a_new_key_ends_the_old_ones_draft(run, node):
    gossip(node, *(segments := segments_of(run))[:2])
    run.rotate_key(run.manifests[-1])
    node.learn(run.inventory.ledger.epoch)
    assert gossip(node, *segments) == 0
    assert node.take(events.DropDrafts)[-1] == events.DropDrafts(but=None)


@pytest.mark.parametrize(
    "options",
    [
        {"holding": [0]},
        {"conditions": {"free_bytes": 100_000}},
        {"conditions": {"max_disk": 2 * 400_000_000 + PATCH_BYTES + 100_000}},
        {"conditions": {"budget_is_spent": True}},
    ],
)
def test_a_node_that_is_behind_or_short_of_room_only_passes_segments_on(run, options):
    node, first = follower(run, **options), segments_of(run)[0]
    assert (gossip(node, first), wanted(node, first)) == (1, 0)


def test_a_publisher_offers_a_draft_only_to_peers_that_ask(run):
    node = Harness(run.inventory, conditions={"publishing_key": run.key})
    node.link(1)
    node.link(2)
    node.log.clear()
    node.tell(events.Drafted(first := segments_of(run)[0]))
    assert node.take(events.Gossip) == [events.Gossip(first.raw, drafts.TOPIC)]
    node.hear(2, Want(first.item, 0, b"\x03"))
    assert [peer for peer, _ in node.sent(Offer)] == [id_of(2)]


def test_a_wrong_chunk_of_a_draft_closes_the_link_but_bans_nobody(run, node):
    gossip(node, first := segments_of(run)[0])
    node.tell(events.ChunkRefused(id_of(1), first.item, 0))
    assert node.take(events.Disconnect) == [events.Disconnect(id_of(1), "", offence=False)]
