"""What to fetch: the cheapest way to the newest base, and from there to the version that we want.

A link can be slower than the run, so while a base is being downloaded, later patches get only a
small share of the link. Patches are fetched only while the disk budget leaves room for the next
base.

A review costs in proportion to how far behind the node is, and not to the length of the history.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import islice, starmap

from pulse_p2p.protocols.core.bases import EARLY_SHARE, Bases
from pulse_p2p.protocols.core.cadence import Cadence
from pulse_p2p.protocols.core.context import Context
from pulse_p2p.protocols.core.events import Warn
from pulse_p2p.protocols.core.obstacles import Needs, Obstacle, find_obstacle
from pulse_p2p.protocols.core.peers import Peer
from pulse_p2p.protocols.core.router import Router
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
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.policy.pace import AT_CAP
from pulse_p2p.protocols.policy.strides import LONGEST
from pulse_p2p.protocols.records.signed import Manifest, Step

PATCH_SHARE = 0.25  # of the bytes of a base that have arrived
PATCH_WINDOW = 64  # patches that are fetched at once
_NEARLY_THERE = 3  # with no more patches missing than this, the newest is as urgent as the next


class Planner:
    def __init__(
        self,
        context: Context,
        inventory: Inventory,
        members: dict[str, Peer],
        transfers: Transfers,
        storage: Storage,
    ) -> None:
        self.cadence = Cadence(context, inventory)
        self.router = Router(context, inventory, members, transfers, self.cadence)
        self.bases = Bases(context, inventory, transfers, storage, self.router.price)
        self.obstacle: Obstacle | None = None
        self.target: Manifest | None = None  # the head, unless we skip versions
        self.postponed_bytes = 0  # needed to hold the target, but not yet asked for
        self._context, self._inventory = context, inventory
        self._transfers, self._storage = transfers, storage
        self._wishes = Wishes(inventory)

    @property
    def is_waiting(self) -> bool:
        """Whether the plan can change with time alone."""
        is_short = self.obstacle is not None or self.target is not self._inventory.ledger.head
        return is_short or self.bases.is_waiting or self.router.is_searching

    def bottleneck(self) -> str:
        """The code, for a report, of what a node that is behind without an obstacle waits for."""
        transfers = self._transfers
        if self.bases.deriving:
            return "rebuilding"
        if self.bases.origins.errand:
            return "origin"
        if self._context.conditions.cap_share >= AT_CAP:
            return "rate_cap"
        is_offered = any(transfers.scheduler.sources(t.item) for t in transfers.fetching())
        return "downloading" if is_offered else "no_source"

    def room_for_draft(self, head: Manifest) -> float:
        """How much of the next patch may be fetched before its manifest. Call it after `review`."""
        conditions = self._context.conditions
        if self.obstacle or conditions.publishing_key or self.cadence.skipping:
            return 0
        if not self._inventory.holds(head):
            return 0
        return min(self._room_for_patches(head), conditions.free_bytes)

    def set_floor(self) -> None:
        keep_all = self._context.conditions.keep_all
        self._inventory.ledger.floor = 0 if keep_all else self.bases.lowest_useful_version()

    def review(self) -> dict[bytes, Wish]:
        """Every item that needs more than to be seeded at the usual priority."""
        inventory, self.bases.recipe, self.target = self._inventory, None, None
        wishes = self._wishes = Wishes(inventory)
        self.set_floor()
        head = inventory.ledger.head
        if head and not self._context.conditions.wants_weights:
            self._plan_index(head)
        elif head:
            self._plan(head)
            newest = [p for p in patch_parts(inventory, head) if p[0] in inventory.complete]
            wishes.add(newest, Priority.URGENT)
        for item in sorted(inventory.damaged):
            for manifest in inventory.versions_with(item)[:1]:
                parts = all_parts(inventory, manifest)
                wishes.add([part for part in parts if part[0] == item], Priority.PATCH)
        obstacle = find_obstacle(self._context.conditions, self._storage, self._needs(head))
        if obstacle and not self.obstacle:
            self._context.out.append(Warn(f"paused: {obstacle.text}"))
        self.obstacle, is_paused = obstacle, obstacle is not None and obstacle.pauses
        self.cadence.set_busy(not is_paused and any(wish.fetch for wish in wishes.values()))
        if is_paused:
            return {item: wish._replace(fetch=False) for item, wish in wishes.items()}
        return wishes

    def _plan(self, head: Manifest) -> None:
        inventory, router, wishes = self._inventory, self.router, self._wishes
        self.target = target = self.cadence.target(head)
        router.review(target)
        room_bytes = self._room_for_patches(head)
        base = inventory.ledger.line.get(target.base_version)
        download = self.bases.plan(base if base and base.is_base else None, room_bytes, wishes)
        to_base = self._lacking(self.bases.recipe.steps if self.bases.recipe else [])
        held = inventory.newest_held()
        start = max(target.base_version, held.version if held else 0)
        needed = wanted = to_base + self._lacking(router.route(target, start))
        if download and not inventory.holds(download):
            wanted = to_base + self._lacking(self._affordable_after(download, target))
        router.follow(wanted)
        for place, step in enumerate(wanted[:PATCH_WINDOW]):
            if (room_bytes := room_bytes - _patch_bytes([step])) < 0:
                break
            is_urgent = not place or (step is head and len(needed) <= _NEARLY_THERE)
            wishes.patch(step, Priority.URGENT if is_urgent else Priority.PATCH)
        self.postponed_bytes = _patch_bytes(s for s in needed if s.patch_items[-1] not in wishes)
        if download and download.blocks_item not in wishes:  # its index has yet to come
            self.postponed_bytes += download.base_bytes
        if self._context.conditions.keep_all and not self.bases.recipe:
            self._plan_archive()
        if self._context.config.bootstrap and room_bytes == math.inf and held is head:
            self._plan_stock(head)

    def _plan_index(self, head: Manifest) -> None:
        """A base's index has its table and config, which tell whether the model would fit."""
        if base := self._inventory.ledger.line.get(head.base_version):
            parts = base_parts(self._inventory, base)
            self._wishes.add((p for p in parts if p[0] != base.blocks_item), Priority.URGENT)

    def _lacking(self, steps: Iterable[Step]) -> list[Step]:
        return [step for step in steps if not self._inventory.has_patch(step)]

    def _affordable_after(self, base: Manifest, target: Manifest) -> Iterator[Step]:
        """The first steps after a base, as far as they may share the link with it."""
        got_bytes = self._transfers.got_bytes(base.blocks_item)
        share_bytes = PATCH_SHARE * max(got_bytes, EARLY_SHARE * base.base_bytes)
        reached = base.version
        for step in self.router.route(target, base.version):
            if step.start != reached or (share_bytes := share_bytes - _patch_bytes([step])) < 0:
                return
            reached = step.version
            yield step

    def _plan_stock(self, head: Manifest) -> None:
        """A node that comes back dials the bootstrap nodes first, so they keep the newest spans."""
        for manifest in self._inventory.ledger.ancestry(head, LONGEST):
            for span in self._lacking(self._inventory.spans_to(manifest)):
                self._wishes.patch(span, Priority.HISTORY)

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
        steps: list[Step] = [*inventory.ledger.line.values(), *inventory.spans.values()]
        stored_bytes = _patch_bytes(filter(inventory.has_patch, steps))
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


def _patch_bytes(steps: Iterable[Step]) -> int:
    return sum(step.patch.size_bytes for step in steps if step.patch)
