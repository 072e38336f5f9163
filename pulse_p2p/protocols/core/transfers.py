"""Takes each item from empty to complete, and seeds it from then on.

An item is scanned, filled by the scheduler, and sealed. If damage turns up later, here or in
another process, it is scanned and filled again, so a repair fetches only the chunks that are wrong.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import chain
from typing import NamedTuple, cast

from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.core.arrivals import Arrivals
from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.peers import Peer
from pulse_p2p.protocols.messages.link import Part
from pulse_p2p.protocols.messages.transfer import Offer
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.policy.segments import Draft
from pulse_p2p.protocols.records.metainfo import Metainfo
from pulse_p2p.protocols.records.signed import Manifest, Step
from pulse_p2p.protocols.scheduler import Scheduler
from pulse_p2p.protocols.scheduler import events as scheduling

STALL_S = 10.0  # with no chunk and no offer; an item that has offers gets six times as long
RETRY_S = 2.0


class Priority(IntEnum):
    URGENT = 0  # the next patch, and the newest
    PATCH = 1
    BASE = 2
    HISTORY = 3


class Wish(NamedTuple):
    """How one item is to be shared."""

    manifest: Manifest
    blob: Metainfo | None  # None for the blocks of a base
    priority: Priority
    fetch: bool = False
    draft: Draft | None = None  # if the item is the draft of the version after `manifest`


@dataclass(eq=False, slots=True)
class Transfer:
    item: bytes
    wish: Wish
    progress_at: float
    chunk_count: int | None = None  # None until it has been scanned
    chunk_bytes: int = 1
    missing: set[int] = field(default_factory=set)
    was_complete: bool = False
    errand: events.Errand | None = None
    missing_before_scan: frozenset[int] = frozenset()
    sent_at: float = -math.inf


def patch_parts(inventory: Inventory, step: Step) -> Iterator[tuple[bytes, Wish]]:
    blobs = step.patch.layers() if step.patch else []
    end = step if isinstance(step, Manifest) else inventory.ledger.records[step.manifest]
    return _parts(inventory, cast(Manifest, end), step.patch_items, blobs)


def base_parts(inventory: Inventory, manifest: Manifest) -> Iterator[tuple[bytes, Wish]]:
    blobs = [*manifest.base_index.layers(), None] if manifest.base_index else []
    return _parts(inventory, manifest, manifest.base_items, blobs)


def origin_parts(inventory: Inventory, manifest: Manifest) -> Iterator[tuple[bytes, Wish]]:
    blobs = manifest.origin.patch.layers() if manifest.origin and manifest.is_base else []
    for item, wish in _parts(inventory, manifest, manifest.origin_items, blobs):
        yield item, wish._replace(priority=Priority.HISTORY)


def all_parts(inventory: Inventory, manifest: Manifest) -> Iterator[tuple[bytes, Wish]]:
    for step in inventory.steps_to(manifest):
        yield from patch_parts(inventory, step)
    for parts in (base_parts, origin_parts):
        yield from parts(inventory, manifest)


def _parts(
    inventory: Inventory, manifest: Manifest, items: list[bytes], blobs: Iterable[Metainfo | None]
) -> Iterator[tuple[bytes, Wish]]:
    """Each item holds the hashes of the next, so this stops after the first incomplete one."""
    for item, blob in zip(items, blobs, strict=True):
        yield item, Wish(manifest, blob, Priority.PATCH if blob else Priority.HISTORY)
        if item not in inventory.complete:
            return


class Transfers:
    def __init__(
        self,
        context: Context,
        inventory: Inventory,
        on_expel: Callable[[str, str | None], None],
        on_change: Callable[[], None],
        on_offer: Callable[[str], None],
    ) -> None:
        """`on_expel` is given a peer to drop and its offence. `on_change` calls for a review."""
        self.all: dict[bytes, Transfer] = {}
        self.errors: dict[bytes, str] = {}
        self.scheduler = Scheduler(
            context.rng,
            upload=context.config.upload,
            upload_bytes_per_s=context.config.max_up_bytes_per_s,
        )
        self._context, self._inventory = context, inventory
        self._on_expel, self._on_change, self._on_offer = on_expel, on_change, on_offer
        self._seeded: dict[bytes, Wish] = {}  # the complete items of the line
        self._wishes: dict[bytes, Wish] = {}
        self._incoming: dict[str, Arrivals] = {}
        self._linked_since = context.now
        patches = (item for each in inventory.ledger.line.values() for item in each.patch_items)
        self._left_over = set(patches).intersection(context.config.items_on_disk)  # by the last run
        self._retry = Timer(context, self._try_again)

    def update(
        self, versions: Iterable[Manifest], wishes: dict[bytes, Wish], *, only: bool
    ) -> None:
        """Share `wishes`, and seed what is complete of `versions`: `only` those, or those too."""
        inventory = self._inventory
        changed = {**wishes, **self._wishes, **(self.all if only else {})}
        if only:
            self._seeded = {}
        for manifest in versions:
            for item, wish in all_parts(inventory, manifest):
                if item in inventory.complete and item not in self._seeded:
                    changed[item] = self._seeded[item] = wish
        self._wishes = wishes
        # Until a base is held nothing is pruned, so parts of patches could add up.
        conditions = self._context.conditions
        is_on_budget = conditions.max_disk and not conditions.publishing_key
        while is_on_budget and self._left_over:
            if (item := self._left_over.pop()) not in wishes:
                self.discard(item)
        for item in changed:
            if wanted := wishes.get(item) or self._seeded.get(item):
                self._share(item, wanted)
                continue
            if is_on_budget and (transfer := self.all.get(item)) and transfer.wish.blob:
                self.discard(item)
            self._close(item)

    def fetching(self) -> list[Transfer]:
        """What we lack of signed versions. A draft is none, and no mirror has it."""
        transfers = (self.all[item] for item, wish in self._wishes.items() if wish.fetch)
        return [each for each in transfers if each.missing and not each.wish.draft]

    def missing_bytes(self) -> int:
        """What is still to arrive of the items that are being fetched."""
        return sum(
            max(len(t.missing) * t.chunk_bytes - self.arriving_bytes(t.item), 1)
            for t in self.fetching()
        )

    def arriving_bytes(self, item: bytes) -> int:
        """What we have of the item's chunks that are on their way."""
        begun = (each.begun(item).items() for each in self._incoming.values())
        return sum(dict(chain.from_iterable(begun)).values())

    def is_open(self, item: bytes) -> bool:
        return item in self.all and self.all[item].chunk_count is not None

    def missing(self, item: bytes) -> set[int]:
        return self.all[item].missing

    def got_bytes(self, item: bytes) -> int:
        if not (transfer := self.all.get(item)):
            return 0
        return ((transfer.chunk_count or 0) - len(transfer.missing)) * transfer.chunk_bytes

    def lacking_bytes(self, item: bytes, wish: Wish) -> int:
        size_bytes = wish.blob.size_bytes if wish.blob else wish.manifest.base_bytes
        return max(size_bytes - self.got_bytes(item), 0)

    def sent_at(self, items: Iterable[bytes]) -> float:
        """When a peer last took a chunk of one of these items."""
        times = (self.all[item].sent_at for item in items if item in self.all)
        return max(times, default=-math.inf)

    def progress_at(self, items: Iterable[bytes]) -> float:
        """When we last began to fetch one of these items, or stored a chunk of one."""
        times = (self.all[item].progress_at for item in items if item in self.all)
        return max(times, default=-math.inf)

    def is_stalled(self, items: Iterable[bytes]) -> bool:
        """Whether peers have had time to send some of these items, and have not."""
        transfers = [self.all[item] for item in items if item in self.all]
        if not transfers or not self._incoming or any(transfer.errand for transfer in transfers):
            return False
        moved_at = max(self._linked_since, self.progress_at(t.item for t in transfers))
        is_offered = any(self.scheduler.sources(t.item) for t in transfers if t.missing)
        return self._context.now - moved_at > STALL_S * (6 if is_offered else 1)

    def discard(self, item: bytes) -> None:
        """Delete what we have of an item, unless it is or was whole."""
        is_whole = self.is_open(item) and not self.all[item].missing
        if not (is_whole or item in self._inventory.complete or item in self._inventory.damaged):
            self._close(item)
            self._context.out.append(events.Discard(item))

    def joined(self, peer: Peer) -> None:
        if not self._incoming:
            self._linked_since = self._context.now
        self._incoming[peer.id] = Arrivals()
        self.schedule(scheduling.PeerUp(peer.id, peer.rtt_s, peer.relayed))

    def left(self, peer: Peer) -> None:
        del self._incoming[peer.id]
        self.schedule(scheduling.PeerDown(peer.id))

    def lanes_changed(self, peer: str, count: int) -> None:
        if arrivals := self._incoming.get(peer):
            arrivals.allow_for(count)
            self.schedule(scheduling.Widened(peer, count))

    def part_arrived(self, peer: str, part: Part) -> None:
        arrivals, item, index = self._incoming[peer], part.item, part.index
        parts = arrivals.add(part)
        arrived = scheduling.PartArrived(peer, item, index, len(part.data))
        self.scheduler.part_arrived(arrived, self._context.now)
        if not parts:
            if arrivals.is_overfull:  # which a lane that stalls can cause, so it is no offence
                self._on_expel(peer, None)
            return
        transfer = self.all.get(item)
        if transfer and transfer.wish.draft and not transfer.wish.fetch:
            return  # its file may be the finished patch by now
        if transfer and index in transfer.missing:
            self._context.out.append(events.Store(peer, item, index, parts))

    def stored(self, event: events.ChunkStored) -> None:
        self.schedule(event)
        if (transfer := self.all.get(event.item)) and event.index in transfer.missing:
            if not transfer.wish.blob and len(transfer.missing) == transfer.chunk_count:
                self._on_change()  # somebody supplies this base, so part of an older one can go
            transfer.missing.remove(event.index)
            transfer.progress_at = self._context.now
            if not transfer.missing:
                transfer.missing.clear()  # frees its table
                self._advance(transfer)

    def lost(self, event: events.ChunkLost) -> None:
        if self.is_open(event.item):
            self.all[event.item].missing.add(event.index)
            self.schedule(event)
            self._advance(self.all[event.item])

    def scanned(self, event: events.Scanned) -> None:
        transfer = self.all.get(event.errand.item)
        if not transfer or transfer.errand is not event.errand:
            return
        transfer.progress_at = self._context.now
        if transfer.chunk_count is None:
            blob, count = transfer.wish.blob, event.chunk_count
            block_bytes = max(transfer.wish.manifest.base_bytes // max(count, 1), 1)
            transfer.chunk_bytes = blob.chunk_bytes if blob else block_bytes
            transfer.chunk_count, transfer.missing = count, event.missing
            every = range(count)
            self._tell(transfer, frozenset(every) - event.missing if event.missing else every)
            if not blob:
                self._on_change()
        else:  # what was known to be missing may have been repaired while the scan ran
            for index in sorted(event.missing - transfer.missing_before_scan - transfer.missing):
                self.lost(events.ChunkLost(transfer.item, index))
        transfer.was_complete = not event.missing and transfer.item in self._inventory.complete
        self.done(event.errand, None)

    def done(
        self, errand: events.Scan | events.Seal | events.MarkDamaged, error: str | None
    ) -> None:
        if error or not isinstance(errand, events.Scan):
            self._on_change()
        if not (transfer := self.all.get(errand.item)) or transfer.errand is not errand:
            return
        transfer.errand = None
        if not error:
            self.errors.pop(errand.item, None)
            transfer.was_complete |= isinstance(errand, events.Seal)
            self._advance(transfer)
            return
        if self.errors.get(errand.item) != error:
            version = transfer.wish.manifest.version
            self._context.out.append(events.Warn(f"version {version}: {error}"))
        self.errors[errand.item] = error
        self._retry.after(RETRY_S)

    def schedule(self, event: scheduling.Event) -> None:
        expelled = []
        for action in self.scheduler.handle(event, self._context.now):
            if type(action) is scheduling.Disconnect:
                expelled.append(action)
                continue
            self._context.out.append(action)
            if type(action) is scheduling.Upload:
                self.all[action.item].sent_at = self._context.now
            elif type(action) is scheduling.Send and type(action.message) is Offer:
                self._on_offer(action.peer)
        for action in expelled:
            self._on_expel(action.peer, action.reason if action.offence else None)

    def _share(self, item: bytes, wish: Wish) -> None:
        if not (transfer := self.all.get(item)):
            transfer = self.all[item] = Transfer(item, wish, self._context.now)
        elif (wish.priority, wish.fetch) != (transfer.wish.priority, transfer.wish.fetch):
            if wish.fetch and not transfer.wish.fetch:
                transfer.progress_at = self._context.now
            transfer.wish = transfer.wish._replace(priority=wish.priority, fetch=wish.fetch)
            if transfer.chunk_count is not None:
                self._tell(transfer, frozenset())
        if wish.draft:
            self._grow(transfer, wish.draft)
        elif item not in self.errors:
            self._advance(transfer)

    def _grow(self, transfer: Transfer, draft: Draft) -> None:
        """A draft needs no scan: its publisher has all of it, and others start with nothing."""
        if not (added := range(transfer.chunk_count or 0, draft.chunk_count)):
            return
        self._context.out.append(events.OpenDraft(draft))
        transfer.chunk_count, transfer.chunk_bytes = draft.chunk_count, draft.chunk_bytes
        if self._context.conditions.publishing_key:
            self._tell(transfer, added)
        else:
            transfer.missing.update(added)
            self._tell(transfer, frozenset())

    def _tell(self, transfer: Transfer, held: frozenset[int] | range) -> None:
        wish = transfer.wish
        share = scheduling.Share(
            transfer.item,
            transfer.chunk_count or 0,
            transfer.chunk_bytes,
            wish.priority,
            held,
            origin=self._context.conditions.publishing_key is not None,
            fetch=wish.fetch,
            is_for_all=transfer.item in wish.manifest.patch_items + wish.manifest.base_items,
        )
        self.schedule(share)

    def _close(self, item: bytes) -> None:
        if self.all.pop(item, None):
            self.errors.pop(item, None)
            self.schedule(scheduling.Forget(item))
            self._context.out.append(events.Close(item))

    def _advance(self, transfer: Transfer) -> None:
        """Start the next errand that would bring the item and the inventory into agreement."""
        item, is_complete = transfer.item, transfer.item in self._inventory.complete
        if transfer.errand or transfer.wish.draft:  # the inventory never counts a draft
            return
        if transfer.chunk_count is None or (transfer.was_complete and not is_complete):
            transfer.errand = events.Scan(item, transfer.wish.manifest, transfer.wish.blob)
            transfer.missing_before_scan = frozenset(transfer.missing)
        elif transfer.missing and is_complete and not transfer.was_complete:
            self._close(item)  # another process has written it, so start again from the disk
            self._share(item, transfer.wish)
            return
        elif transfer.missing and is_complete:
            transfer.errand = events.MarkDamaged(item)
        elif not transfer.missing and not is_complete:
            transfer.errand = events.Seal(item)
        else:
            transfer.was_complete = is_complete
            return
        self._context.out.append(transfer.errand)

    def _try_again(self) -> None:
        for item in list(self.errors):
            self._advance(self.all[item])
