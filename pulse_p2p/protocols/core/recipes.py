"""The cheapest way to get a base.

A base can be downloaded. It can also be made here, by applying patches to something at hand: a held
version, the user's own checkpoint, the blocks that we have of an older base, or the run's origin.
"""

from collections.abc import Callable
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

from pulse_p2p.protocols.inventory import Inventory
from pulse_p2p.protocols.records import Manifest

MAX_LOOK_BACK = 1024  # versions; beyond two longest chains, nobody keeps the patches


class Source(IntEnum):
    HELD = 0
    CHECKPOINT = 1
    PARTIAL_BASE = 2
    ORIGIN = 3  # with its patch, which leads to a base


class Recipe(NamedTuple):
    """Take `source`, which is the version `start`, and apply the patches of `steps`."""

    source: Source
    start: Manifest
    steps: list[Manifest]

    @property
    def is_download(self) -> bool:
        return self.source is Source.PARTIAL_BASE and not self.steps


def cheapest_recipe(
    inventory: Inventory,
    base: Manifest,
    got_bytes: dict[bytes, int],
    checkpoint_id: bytes | None,
    origin_cost_bytes: Callable[[Manifest], float | None],
    max_patch_bytes: float,
) -> Recipe:
    """The recipe that leaves the fewest bytes to fetch, with at most `max_patch_bytes` of patches.

    `got_bytes` says how much we have of partial bases, by the hash of their manifests.
    """
    path: list[Manifest] = []
    costs: list[tuple[float, Source, int]] = []
    patch_bytes = 0
    for distance, manifest in enumerate(islice(inventory.ledger.ancestors(base), MAX_LOOK_BACK)):
        path.append(manifest)
        if inventory.holds(manifest):
            costs.append((patch_bytes, Source.HELD, distance))
            break
        if manifest.weights_id == checkpoint_id:
            costs.append((patch_bytes, Source.CHECKPOINT, distance))
        if manifest is base or manifest.digest in got_bytes:
            lacking_bytes = max(base.base_bytes - got_bytes.get(manifest.digest, 0), 1)
            costs.append((patch_bytes + lacking_bytes, Source.PARTIAL_BASE, distance))
        if manifest.origin_items and (cost_bytes := origin_cost_bytes(manifest)) is not None:
            costs.append((patch_bytes + cost_bytes, Source.ORIGIN, distance))
        if not manifest.patch:
            break
        patch_bytes += 0 if inventory.has_patch(manifest) else manifest.patch.size_bytes
        if patch_bytes > max(min(max_patch_bytes, base.base_bytes), 0):
            break
    _, source, distance = min(costs)
    return Recipe(source, path[distance], path[:distance][::-1])


def lowest_useful_version(inventory: Inventory, partial: Manifest | None, look_far: bool) -> int:
    """How far back manifests are worth fetching: to the oldest start that a recipe could have."""
    ledger = inventory.ledger
    if not (head := ledger.head):
        return 0
    base = ledger.line.get(head.base_version)
    if base and inventory.has_base(base):
        return base.version
    if held := inventory.newest_held():
        oldest = held.version
    else:  # what we have may be waiting for the manifests that link it to a new epoch
        manifests = (r for r in ledger.records.values() if isinstance(r, Manifest))
        starts = (m.version for m in manifests if m is partial or inventory.has_base(m))
        oldest = min(starts, default=head.base_version)
    return min(head.base_version, max(0 if look_far else oldest, head.version - MAX_LOOK_BACK))
