"""What happens to the store as a whole: saving records, reporting held versions, and pruning."""

from collections.abc import Callable, Iterable

from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.events import Held, Prune, Save
from pulse_p2p.protocols.core.transfers import Transfers
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.signed import Manifest, Record

PAUSE_S = 3.0  # after a failed write
_PRUNE_AGAIN_S = 1.0  # pruning is put off while the home is published to, or checked out
_IN_DEMAND_S = 120.0  # an old base is kept for this long after a peer last took a block of it


class Storage:
    def __init__(
        self,
        context: Context,
        inventory: Inventory,
        transfers: Transfers,
        on_change: Callable[[], None],
    ) -> None:
        self.error: str | None = None  # until a write succeeds
        self.is_pruning = False
        self._context, self._inventory = context, inventory
        self._transfers, self._on_change = transfers, on_change
        self._unsaved: list[Record] = []
        self._saving: Save | None = None
        self._paused_until = self._prune_at = 0.0
        self._pruned_for: object = None
        self._reported = {manifest.digest for manifest in list(inventory.held().values())[:-1]}
        self._timer = Timer(context, self._resume)

    @property
    def is_saving(self) -> bool:
        return bool(self._unsaved)

    @property
    def is_paused(self) -> bool:
        """Nothing is fetched after a failed write, or for a manifest that could not be saved."""
        return self._context.now < self._paused_until or self.is_saving

    def save(self, record: Record) -> None:
        self._unsaved.append(record)
        self._timer.after()

    def saved(self, errand: Save, error: str | None) -> None:
        self._saving = None
        if error:
            self.write_failed(error)
            return
        del self._unsaved[: len(errand.records)]
        self.error = None
        self._timer.after()

    def write_failed(self, reason: str) -> None:
        self.error, self._paused_until = reason, self._context.now + PAUSE_S
        self._timer.at(self._paused_until)
        self._on_change()

    def pruned(self, error: str | None) -> None:
        self.is_pruning = False
        if error:
            self._pruned_for, self._prune_at = None, self._context.now + _PRUNE_AGAIN_S
            self._timer.at(self._prune_at)
        self._on_change()

    def review(self, versions: Iterable[Manifest], *, only: bool) -> None:
        """`versions` have changed. With `only`, they are the whole line."""
        if only:
            self._reported &= self._inventory.ledger.records.keys()
        for manifest in sorted(filter(self._inventory.holds, versions), key=lambda m: m.version):
            if manifest.digest not in self._reported:
                self._reported.add(manifest.digest)
                self._context.out.append(Held(manifest))
        if not (self._context.conditions.keep_all or self.is_pruning):
            self._prune()

    def _resume(self) -> None:
        if self._context.now < self._paused_until:
            self._timer.at(self._paused_until)
        elif self._unsaved and not self._saving:
            self._saving = Save(self._unsaved[:], sync=not self._may_skip_sync())
            self._context.out.append(self._saving)
        self._on_change()

    def _may_skip_sync(self) -> bool:
        """A new version's manifest is not synced by itself, so that fetching can start sooner.

        That is safe only if the version cannot be held until one of its items is sealed.
        """
        ledger, complete = self._inventory.ledger, self._inventory.complete
        if not (head := ledger.head) or ledger.fork or self._unsaved != [head]:
            return False
        items = *head.patch_items, *head.base_items
        return not any(item in complete or self._transfers.is_open(item) for item in items)

    def _prune(self) -> None:
        """Prune when a base is added, and under a disk budget at every version."""
        context, inventory = self._context, self._inventory
        bases = list(filter(inventory.has_base, inventory.bases()))
        max_disk, epoch = context.conditions.max_disk, inventory.ledger.epoch
        may_hold_revoked = max_disk and epoch and epoch.epoch > 0  # those are not on the line
        first = next(iter(inventory.ledger.line), None)
        if not bases or (bases[-1].version == first and not may_hold_revoked):
            return
        in_demand = self._in_demand(bases[:-1])
        growth = max_disk and (max_disk, inventory.ledger.head, inventory.newest_held())
        occasion = bases[-1], in_demand, growth
        if occasion != self._pruned_for and context.now >= self._prune_at:
            self._pruned_for, self.is_pruning = occasion, True
            context.out.append(Prune(in_demand))

    def _in_demand(self, bases: list[Manifest]) -> int | None:
        """The oldest base that a peer is still asking for, or else the one that we sent last."""
        transfers, since = self._transfers, self._context.now - _IN_DEMAND_S
        recent = [base for base in bases if transfers.sent_at(base.base_items) > since]
        wanted = (base for base in recent if transfers.scheduler.is_wanted(base.blocks_item))
        last = max(recent, key=lambda base: transfers.sent_at(base.base_items), default=None)
        return base.version if (base := next(wanted, last)) else None
