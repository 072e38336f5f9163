"""The cheapest way to get a base.

A base can be downloaded. It can also be made here, by applying patches to something at hand: a held
version, the user's own checkpoint, the blocks that we have of an older base, or the run's origin.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.policy.routes import Price, Route, routes_to
from pulse_p2p.protocols.records.signed import Manifest, Step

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
    steps: list[Step]

    @property
    def is_download(self) -> bool:
        return self.source is Source.PARTIAL_BASE and not self.steps


def cheapest_recipe(
    inventory: Inventory,
    base: Manifest,
    got_bytes: dict[bytes, int],
    checkpoint_id: bytes | None,
    origin_cost_bytes: Callable[[Manifest], float | None],
    price: Price,
    max_patch_bytes: float,
) -> Recipe:
    """The recipe that leaves the fewest bytes to fetch, with at most `max_patch_bytes` of patches.

    `got_bytes` says how much we have of partial bases, by the hash of their manifests.
    """
    choices: list[tuple[float, Source, Manifest, Route]] = []
    for route in routes_to(inventory, base, price):
        if route.cost > max(min(max_patch_bytes, base.base_bytes), 0):
            break
        if not (start := route.start):
            continue
        if inventory.holds(start):
            choices.append((route.cost, Source.HELD, start, route))
            break
        if start.weights_id == checkpoint_id:
            choices.append((route.cost, Source.CHECKPOINT, start, route))
        if start is base or start.digest in got_bytes:
            lacking_bytes = max(base.base_bytes - got_bytes.get(start.digest, 0), 1)
            choices.append((route.cost + lacking_bytes, Source.PARTIAL_BASE, start, route))
        if start.origin_items and (cost_bytes := origin_cost_bytes(start)) is not None:
            choices.append((route.cost + cost_bytes, Source.ORIGIN, start, route))
    _, source, start, route = min(choices, key=lambda choice: choice[:2])
    return Recipe(source, start, route.steps)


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
