"""When a node starts from the run's origin, and when it falls back on the swarm."""

import msgspec
import pytest

from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.core.recipes import Source
from pulse_p2p.protocols.core.transfers import STALL_S
from pulse_p2p.protocols.records.metainfo import MAX_INLINE_CHUNKS
from pulse_p2p.protocols.records.origin import MAX_SHARD_NAMES_CHARS, HubFiles, origin_chunk_bytes
from pulse_p2p.protocols.records.signed import sign
from tests.protocols.core.harness import Harness
from tests.protocols.runs import PaperRun

RATIONED = {"conditions": {"budget_bytes_per_s": 1e6}}


def origin_run(count=1, patch_bytes=300_000):
    run = PaperRun(base_every=4)
    run.origin_patch_bytes = patch_bytes
    run.publish(count)
    return run


def joiner(run, *, cached, **config):
    node = Harness(run.follower(), **config)
    node.learn(*run.manifests)
    for errand in node.take(events.OpenOrigin):
        assert not errand.download
        node.tell(events.Done(errand) if cached else events.NotCached(errand))
    node.supply(node.inventory.bases()[-1].base_index.item)
    return node


def warnings(node):
    return [warning.text for warning in node.take(events.Warn)]


@pytest.mark.parametrize("config", [{}, {"private": True}, RATIONED])
def test_with_a_cached_origin_only_patches_are_fetched(config):
    run = origin_run(6)
    node, base = joiner(run, cached=True, **config), run.manifests[4]
    assert (node.fetched_bases(), node.fetched_patches()) == ([], [5])
    node.supply(base.origin.patch.item)
    node.supply_patches(run.manifests[5])
    assert [errand.recipe for errand in node.take(events.Derive)] == [(Source.ORIGIN, base, [])]
    assert (node.held(), warnings(node)) == ([4, 5], [])


@pytest.mark.parametrize("config", [{}, {"private": True, "origin": True}])
def test_the_hub_is_asked_once_the_patch_begins_to_arrive(config):
    run = origin_run()
    node, origin = joiner(run, cached=False, **config), run.manifests[0].origin
    node.wait(4)
    assert node.take(events.OpenOrigin) == []
    node.supply(origin.patch.item, 0.1)
    node.wait(4)
    (errand,) = node.take(events.OpenOrigin)
    node.supply(origin.patch.item)
    node.wait(20 * STALL_S)
    assert (errand.download, node.fetched_bases(), node.held()) == (True, [], [])
    assert node.core.planner.bottleneck() == "origin"
    node.tell(events.Done(errand))
    assert node.held() == [0]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"private": True}, "a private run contacts the Hub only with --origin"),
        ({"max_down_bytes_per_s": 1e6}, "limits"),
        (RATIONED, "limits"),
        ({"conditions": {"max_disk": 10**9}}, "limits"),
    ],
)
def test_a_node_that_may_not_download_says_so_once(config, words):
    node = joiner(origin_run(), cached=False, **config)
    node.wait(10)
    (line,) = warnings(node)
    assert words in line
    assert (node.fetched_bases(), node.take(events.OpenOrigin)) == ([0], [])


def test_a_node_that_declines_does_not_even_look():
    run = origin_run()
    node = joiner(run, cached=True, origin=False)
    assert (node.fetched_bases(), warnings(node)) == ([0], [])
    assert run.manifests[0].origin.patch.item not in node.fetching()


def test_a_patch_that_nobody_has_does_not_hold_up_the_base():
    node = joiner(origin_run(), cached=False)
    node.wait(STALL_S + 3)
    assert (node.fetched_bases(), node.take(events.OpenOrigin)) == ([0], [])


def test_a_publisher_cannot_have_one_repository_after_another_downloaded():
    run = origin_run()
    node = joiner(run, cached=False)
    node.supply(run.manifests[0].origin.patch.item)
    node.tell(events.Done(*node.take(events.OpenOrigin), "it is gated"))
    assert "lab/model@000000000000, so fetching from peers: it is gated" in warnings(node)[0]
    run.publish(4)
    node.learn(*run.manifests[1:4], renamed(run, repository="lab/other"))
    node.tell(events.NotCached(*node.take(events.OpenOrigin)))
    assert "already downloaded another" in warnings(node)[0]


def renamed(run, **changes):
    replace, base = msgspec.structs.replace, run.manifests[-1]
    origin = replace(base.origin, files=replace(base.origin.files, **changes))
    return sign(replace(base, origin=origin), run.key)


@pytest.mark.parametrize(
    "changes",
    [
        *({"repository": name} for name in ["/etc", "../x", "a/b/c", "https://a/b", "a/b\n", ""]),
        *({"commit": commit} for commit in ["main", "../" * 13 + "a"]),
        {"shards": ()},
        *({"shards": (name,)} for name in ["x.py", "../x.safetensors", "/x.safetensors", "*"]),
    ],
)
def test_a_name_that_is_not_plain_reaches_neither_the_driver_nor_the_terminal(changes):
    run = origin_run()
    node = Harness(run.follower())
    node.learn(base := renamed(run, **changes))
    node.supply(base.base_index.item)
    assert (node.fetched_bases(), node.take(events.OpenOrigin)) == ([0], [])
    assert [line.split(",")[0] for line in warnings(node)] == ["cannot start from the run's origin"]


@pytest.mark.parametrize(
    ("patch_bytes", "config", "carries"),
    [
        (50_000, {}, True),
        (50_000, {"upload": False}, False),
        (50_000, RATIONED, False),
        (3_000_000, {}, False),
    ],
)
def test_a_follower_steps_to_the_next_base_and_carries_its_patch(patch_bytes, config, carries):
    run = origin_run(4, patch_bytes)
    node = Harness(run.follower(holding=range(4)), **config)
    node.learn(base := run.publish())
    node.supply_patches(base)
    node.supply(base.base_index.item)
    assert [errand.recipe.source for errand in node.take(events.Derive)] == [Source.HELD]
    assert (base.origin.patch.item in node.fetching()) == carries
    assert node.take(events.OpenOrigin) == []


def test_the_largest_origin_fits_beside_the_largest_lists_of_hashes():
    for size_bytes in range(1 << 20, 1 << 30, 1 << 20):
        count = -(-size_bytes // origin_chunk_bytes(size_bytes))
        assert count <= 128 or count > MAX_INLINE_CHUNKS
    run = origin_run(5, 8 << 20)
    full = run._blob(128 << 20)
    run.manifests[-1] = msgspec.structs.replace(run.manifests[-1], patch=full, base_index=full)
    shards = ("a.safetensors",) * (MAX_SHARD_NAMES_CHARS // 13)
    assert HubFiles("a/b", "0" * 40, shards).is_plain
    assert len(renamed(run, shards=shards).patch.digests) == 32 * MAX_INLINE_CHUNKS
