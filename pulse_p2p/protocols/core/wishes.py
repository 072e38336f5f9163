"""A plan while it is being made: the items to fetch or seed, and how urgent each is."""

from collections.abc import Iterable

from pulse_p2p.protocols.core.transfers import Priority, Wish, base_parts, patch_parts
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.signed import Manifest, Step


class Wishes(dict[bytes, Wish]):
    def __init__(self, inventory: Inventory) -> None:
        super().__init__()
        self._inventory = inventory

    def patch(self, step: Step, priority: Priority) -> None:
        self.add(patch_parts(self._inventory, step), priority)

    def base(self, base: Manifest, *, fetch: bool) -> None:
        for part in base_parts(self._inventory, base):
            if part[0] == base.blocks_item:
                self.add([part], Priority.BASE, fetch=fetch)
            else:
                self.add([part], Priority.URGENT if fetch else Priority.PATCH)

    def add(
        self, parts: Iterable[tuple[bytes, Wish]], priority: Priority, *, fetch: bool = True
    ) -> None:
        for item, wish in parts:
            # Two versions can have the same patch, or the same weights.
            twin = self.get(item, wish._replace(priority=priority))
            wanted = twin.fetch or (fetch and item not in self._inventory.complete)
            self[item] = twin._replace(priority=min(priority, twin.priority), fetch=wanted)
