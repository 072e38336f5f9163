"""Which base to get, and whether to download it or make it here.

A download that is well under way is finished, even if a newer base appears, or a link that is
slower than the run would never finish one. It is given up only when nobody supplies it and
somebody supplies the newer one.
"""

from pulse_p2p.protocols.core.context import Context
from pulse_p2p.protocols.core.events import Derive
from pulse_p2p.protocols.core.obstacles import budget_is_too_small
from pulse_p2p.protocols.core.origins import Origins
from pulse_p2p.protocols.core.recipes import Recipe, Source, cheapest_recipe, lowest_useful_version
from pulse_p2p.protocols.core.storage import Storage
from pulse_p2p.protocols.core.transfers import Transfers
from pulse_p2p.protocols.core.wishes import Wishes
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.policy.routes import Price
from pulse_p2p.protocols.records.signed import Manifest, Span

# A node that has at most this share of a base moves to a newer one, but only so many times.
EARLY_SHARE, MAX_EARLY_MOVES = 0.1, 2


class Bases:
    def __init__(
        self,
        context: Context,
        inventory: Inventory,
        transfers: Transfers,
        storage: Storage,
        price: Price,
    ) -> None:
        self.recipe: Recipe | None = None  # for the newest base, until we have it
        self.deriving: Derive | None = None
        self.origins = Origins(context, inventory, transfers)
        self._context, self._inventory = context, inventory
        self._transfers, self._storage, self._price = transfers, storage, price
        self._derived: object = None  # the last attempt, which is not made again
        self._move_count = 0
        on_disk = context.config.items_on_disk
        partial = (m for m in reversed(inventory.bases()) if m.blocks_item in on_disk)
        self._begun = next(partial, None)  # the base that we have downloaded some of

    @property
    def is_waiting(self) -> bool:
        return bool(self.recipe or self._begun)

    def lowest_useful_version(self) -> int:
        has_checkpoint = self._context.config.checkpoint_id is not None
        return lowest_useful_version(self._inventory, self._begun, has_checkpoint)

    def plan(self, base: Manifest | None, room_bytes: float, wishes: Wishes) -> Manifest | None:
        """Returns the base whose blocks are to be downloaded, if any."""
        inventory, transfers = self._inventory, self._transfers
        if self.deriving:
            wishes.base(self.deriving.base, fetch=False)
        begun = download = self._review_begun(base)
        if begun and begun is not base:
            wishes.base(begun, fetch=True)
            if not transfers.is_stalled(begun.base_items):
                return begun
        if not base:
            return download
        if inventory.has_base(base):
            wishes.base(base, fetch=False)
            self.origins.carry(base, wishes)
            return None
        # Rolling one base forward beside a held one would take the room of three.
        partial = [base] if inventory.newest_held() or not begun else [base, begun]
        got_bytes = {m.digest: transfers.got_bytes(m.blocks_item) for m in partial}
        starts = got_bytes, self._context.config.checkpoint_id, self.origins.cost_bytes
        self.recipe = cheapest_recipe(inventory, base, *starts, self._price, room_bytes)
        fetch = self._follow(self.recipe, base, wishes)
        wishes.base(base, fetch=fetch)
        if fetch:
            self._begun = begun or base
        return base if fetch else None

    def _review_begun(self, newest: Manifest | None) -> Manifest | None:
        """Give up the base that we began to download, if there is no point in finishing it."""
        inventory, begun = self._inventory, self._begun
        if not begun or self.deriving:
            return begun
        if inventory.has_base(begun):
            self._begun, self._move_count = None, 0
        elif inventory.ledger.disowns(begun):
            self._give_up(begun)
        elif newest and newest.blocks_item != begun.blocks_item:
            if self._should_move(begun, newest):
                self._move_count += 1
                self._give_up(begun)
        elif newest:
            self._begun = newest  # two versions can have the same weights
        return self._begun

    def _should_move(self, begun: Manifest, newest: Manifest) -> bool:
        inventory, transfers = self._inventory, self._transfers
        if (held := inventory.newest_held()) and held.version >= begun.version:
            return True
        got_bytes = transfers.got_bytes(begun.blocks_item)
        got_bytes += transfers.arriving_bytes(begun.blocks_item)
        has_little = got_bytes <= EARLY_SHARE * begun.base_bytes
        if inventory.complete.issuperset(begun.base_items[:-1]):
            has_little &= transfers.is_open(begun.blocks_item)  # or we can't tell what we have
        if not transfers.is_stalled(begun.base_items):
            return has_little and self._move_count < MAX_EARLY_MOVES
        item = newest.blocks_item
        return has_little or bool(transfers.got_bytes(item) or transfers.scheduler.sources(item))

    def _give_up(self, base: Manifest) -> None:
        self._begun = None
        self._transfers.discard(base.blocks_item)

    def _follow(self, recipe: Recipe, base: Manifest, wishes: Wishes) -> bool:
        """Start to make the base here if that can be done. Returns whether to download it."""
        context, transfers = self._context, self._transfers
        if recipe.is_download and not context.config.checkpoint_id:
            return True
        items, has_start = [item for step in recipe.steps for item in step.patch_items], True
        if recipe.source is Source.ORIGIN:
            items += recipe.start.origin_items
            has_start = self.origins.prepare(recipe.start, wishes)
        if not self._inventory.complete.issuperset(items):
            spans = (step for step in recipe.steps if isinstance(step, Span))
            # If nobody has a span, the router gives up on it, and patches are tried next.
            return all(map(self._inventory.has_patch, spans)) and transfers.is_stalled(items)
        if not has_start or self.deriving or not transfers.is_open(base.blocks_item):
            return False
        if self._derived == (attempt := (base.digest, recipe.source, recipe.start.digest)):
            return True  # for whatever could not be made
        has_room = base.base_bytes <= context.conditions.free_bytes and not self._storage.is_pruning
        if (
            has_room
            and not self._storage.is_paused
            and not budget_is_too_small(context.conditions, base)
        ):
            self._derived = attempt
            self.deriving = Derive(base, recipe, sorted(transfers.missing(base.blocks_item)))
            context.out.append(self.deriving)
        return False
