"""What to fetch: the cheapest way to the newest base, and then every patch after it.

A link can be slower than the run, so while a base is being downloaded, later patches get only a
small share of the link. Patches are fetched only while the disk budget leaves room for the next
base.

A review costs in proportion to how far behind the node is, and not to the length of the history.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import islice, starmap, takewhile

from pulse_p2p.protocols.core.bases import EARLY_SHARE, Bases
from pulse_p2p.protocols.core.context import Context
from pulse_p2p.protocols.core.events import Warn
from pulse_p2p.protocols.core.obstacles import Needs, Obstacle, find_obstacle
from pulse_p2p.protocols.core.storage import Storage
from pulse_p2p.protocols.core.transfers import (
    Priority,
    Transfers,
    Wish,
    all_parts,
    base_parts,
    patch_parts,
)
from pulse_p2p.protocols.core.wishes import Wishes
from pulse_p2p.protocols.inventory import Inventory
from pulse_p2p.protocols.pace import AT_CAP
from pulse_p2p.protocols.records import Manifest

PATCH_SHARE = 0.25  # of the bytes of a base that have arrived
PATCH_WINDOW = 64  # patches that are fetched at once
_NEARLY_THERE = 3  # with no more patches missing than this, the newest is as urgent as the next


class Planner:
    def __init__(
        self, context: Context, inventory: Inventory, transfers: Transfers, storage: Storage
    ) -> None:
        self.bases = Bases(context, inventory, transfers, storage)
        self.obstacle: Obstacle | None = None
        self.postponed_bytes = 0  # needed to hold the newest version, but not yet asked for
        self._context, self._inventory = context, inventory
        self._transfers, self._storage = transfers, storage
        self._wishes = Wishes(inventory)

    @property
    def is_waiting(self) -> bool:
        """Whether the plan can change with time alone."""
        return self.bases.is_waiting or self.obstacle is not None

    def bottleneck(self) -> str:
        """The code, for a report, of what a node that is behind without an obstacle waits for."""
        transfers = self._transfers
        if self.bases.deriving:
            return "rebuilding"
        if self.bases.origins.job:
            return "origin"
        if self._context.conditions.cap_share >= AT_CAP:
            return "rate_cap"
        is_offered = any(transfers.scheduler.sources(t.item) for t in transfers.fetching())
        return "downloading" if is_offered else "no_source"

    def room_for_draft(self, head: Manifest) -> float:
        """How much of the next patch may be fetched before its manifest. Call it after `review`."""
        conditions = self._context.conditions
        if self.obstacle or conditions.publishing_key or not self._inventory.holds(head):
            return 0
        return min(self._room_for_patches(head), conditions.free_bytes)

    def set_floor(self) -> None:
        keep_all = self._context.conditions.keep_all
        self._inventory.ledger.floor = 0 if keep_all else self.bases.lowest_useful_version()

    def review(self) -> dict[bytes, Wish]:
        """Every item that needs more than to be seeded at the usual priority."""
        inventory, self.bases.recipe = self._inventory, None
        wishes = self._wishes = Wishes(inventory)
        self.set_floor()
        if head := inventory.ledger.head:
            base = inventory.ledger.line.get(head.base_version)
            self._plan(head, base if base and base.is_base else None)
            newest = [p for p in patch_parts(inventory, head) if p[0] in inventory.complete]
            wishes.add(newest, Priority.URGENT)
        for item in sorted(inventory.damaged):
            for manifest in inventory.versions_with(item)[:1]:
                parts = all_parts(inventory, manifest)
                wishes.add([part for part in parts if part[0] == item], Priority.PATCH)
        obstacle = find_obstacle(self._context.conditions, self._storage, self._needs(head))
        if obstacle and not self.obstacle:
            self._context.out.append(Warn(f"paused: {obstacle.text}"))
        self.obstacle = obstacle
        if obstacle and obstacle.pauses:
            return {item: wish._replace(fetch=False) for item, wish in wishes.items()}
        return wishes

    def _plan(self, head: Manifest, base: Manifest | None) -> None:
        inventory = self._inventory
        room_bytes = self._room_for_patches(head)
        download = self.bases.plan(base, room_bytes, self._wishes)
        steps = self.bases.recipe.steps if self.bases.recipe else []
        steps = [manifest for manifest in steps if not inventory.has_patch(manifest)]
        newest_first = reversed(inventory.missing_patches().values())
        later = list(takewhile(lambda m: m.version > head.base_version, newest_first))[::-1]
        needed = wanted = steps + later
        if download and not inventory.holds(download):
            wanted = steps + list(self._affordable_after(download))
        for place, manifest in enumerate(wanted[:PATCH_WINDOW]):
            if (room_bytes := room_bytes - _patch_bytes([manifest])) < 0:
                break
            is_urgent = not place or (manifest is head and len(needed) <= _NEARLY_THERE)
            priority = Priority.URGENT if is_urgent else Priority.PATCH
            self._wishes.patch(manifest, priority)
        postponed = (m for m in needed if m.patch_items[-1] not in self._wishes)
        self.postponed_bytes = _patch_bytes(postponed)
        if download and download.blocks_item not in self._wishes:  # its index has yet to come
            self.postponed_bytes += download.base_bytes
        if self._context.conditions.keep_all and not self.bases.recipe:
            self._plan_archive()

    def _affordable_after(self, base: Manifest) -> Iterator[Manifest]:
        """The missing patches that may share the link with a base."""
        line, version = self._inventory.ledger.line, base.version + 1
        got_bytes = self._transfers.got_bytes(base.blocks_item)
        share_bytes = PATCH_SHARE * max(got_bytes, EARLY_SHARE * base.base_bytes)
        while (manifest := line.get(version)) and manifest.patch:
            if (share_bytes := share_bytes - manifest.patch.size_bytes) < 0:
                return
            if not self._inventory.has_patch(manifest):
                yield manifest
            version += 1

    def _plan_archive(self) -> None:
        inventory = self._inventory
        for manifest in islice(inventory.missing_patches().values(), PATCH_WINDOW):
            self._wishes.patch(manifest, Priority.HISTORY)
        for first in inventory.bases()[:1]:
            self._wishes.add(base_parts(inventory, first), Priority.HISTORY)

    def _room_for_patches(self, head: Manifest) -> float:
        """A base is made beside the last one, so the disk budget must have room for two."""
        inventory, conditions = self._inventory, self._context.conditions
        if conditions.max_disk is None or conditions.keep_all:
            return math.inf
        stored_bytes = _patch_bytes(filter(inventory.has_patch, inventory.ledger.line.values()))
        stored_bytes += sum(map(inventory.origin_bytes, inventory.bases()))
        return conditions.max_disk - 2 * head.base_bytes - stored_bytes

    def _needs(self, head: Manifest | None) -> Needs | None:
        fetched = ((item, wish) for item, wish in self._wishes.items() if wish.fetch)
        fetch_bytes = sum(starmap(self._transfers.lacking_bytes, fetched))
        recipe = self.bases.recipe
        if not head or not (fetch_bytes or self.postponed_bytes or recipe):
            return None
        will_derive = recipe and not recipe.is_download and not self.bases.deriving
        return Needs(head, fetch_bytes, head.base_bytes if will_derive else 0)


def _patch_bytes(manifests: Iterable[Manifest]) -> int:
    return sum(manifest.patch.size_bytes for manifest in manifests if manifest.patch)
