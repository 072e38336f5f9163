"""A simulated node's store: which chunks it has, and how many bytes they take."""

from typing import NamedTuple

from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.core.recipes import Source
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.policy.retention import to_keep
from pulse_p2p.protocols.records.signed import Manifest, Span
from pulse_p2p.sim.run import BLOCK_WIRE_BYTES


class Shape(NamedTuple):
    """The sizes of an item."""

    size_bytes: int
    chunk_bytes: int
    is_patch: bool
    is_span: bool = False

    @property
    def chunk_count(self) -> int:
        return -(-self.size_bytes // self.chunk_bytes)

    def size_of(self, index: int) -> int:
        return min(self.chunk_bytes, self.size_bytes - index * self.chunk_bytes)


class Disk:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory
        self.shapes: dict[bytes, Shape] = {}  # of the items that have been scanned
        self.sizes: dict[bytes, int] = {}  # the bytes that we have of each
        self.most_bytes = 0
        self._partial: dict[bytes, set[int]] = {}
        self._drafts: set[bytes] = set()

    def scan(self, errand: events.Scan, *, boasting: bool) -> events.Scanned:
        blob, is_patch = errand.blob, errand.item not in errand.manifest.base_items
        sizes = (blob.size_bytes, blob.chunk_bytes) if blob else None
        is_span = errand.item not in errand.manifest.items
        shape = Shape(*sizes or (errand.manifest.base_bytes, BLOCK_WIRE_BYTES), is_patch, is_span)
        self.shapes[errand.item] = shape
        if boasting or errand.item in self.inventory.complete:
            self.sizes[errand.item] = shape.size_bytes
            return events.Scanned(errand, shape.chunk_count, set())
        missing = set(range(shape.chunk_count)).difference(self._partial.get(errand.item, ()))
        return events.Scanned(errand, shape.chunk_count, missing)

    def open_draft(self, action: events.OpenDraft) -> None:
        item, chunk_bytes, _ = draft = action.draft
        self._drafts.add(item)
        self.shapes[item] = Shape(draft.chunk_count * chunk_bytes, chunk_bytes, is_patch=True)

    def promote(self, action: events.Promote) -> None:
        """The patch gets each chunk that the draft's chunks cover. They may differ in size."""
        patch, drafted_bytes = action.patch, self.shapes[action.draft].chunk_bytes
        drafted = self._partial.get(action.draft, set())
        self.delete(action.draft)
        shape = self.shapes[patch.item] = Shape(patch.size_bytes, patch.chunk_bytes, is_patch=True)
        for index in range(shape.chunk_count):
            start, end = index * shape.chunk_bytes, (index + 1) * shape.chunk_bytes
            if drafted.issuperset(range(start // drafted_bytes, -(-end // drafted_bytes))):
                self.write(patch.item, index)

    def drop_drafts(self, action: events.DropDrafts) -> None:
        for item in self._drafts - {action.but}:
            self._drafts.remove(item)
            self.delete(item)

    def write(self, item: bytes, index: int) -> int:
        """Returns the chunk's size."""
        size_bytes = self.shapes[item].size_of(index)
        self._partial.setdefault(item, set()).add(index)
        self.sizes[item] = self.sizes.get(item, 0) + size_bytes
        return size_bytes

    def seal(self, item: bytes) -> None:
        self._partial.pop(item, None)
        self.inventory.mark(item, True)
        self._measure()

    def remake(self, span: Span) -> None:
        for layer in span.patch.layers():
            self.sizes[layer.item] = layer.size_bytes
            self.seal(layer.item)

    def derive(self, errand: events.Derive) -> list[int]:
        made = errand.blocks
        if errand.recipe.source is Source.PARTIAL_BASE:
            made = sorted(
                self._partial.get(errand.recipe.start.blocks_item, set()).intersection(made)
            )
        for index in made:
            self.write(errand.base.blocks_item, index)
        return made

    def delete(self, item: bytes) -> None:
        self._measure()
        self._partial.pop(item, None)
        self.sizes.pop(item, None)
        self.inventory.mark(item, None)

    def prune(self, max_disk: int | None, in_demand: int | None) -> None:
        inventory, ledger = self.inventory, self.inventory.ledger
        if keep := to_keep(inventory, max_disk, in_demand):
            manifests = (d for d, r in ledger.records.items() if isinstance(r, Manifest))
            if unwanted := [digest for digest in manifests if digest not in keep.records]:
                ledger.forget(unwanted)
            inventory.forget_spans(inventory.spans.keys() - keep.records)
            for item in (self.sizes.keys() | inventory.complete) - keep.items - self._drafts:
                self.delete(item)

    def _measure(self) -> None:
        self.most_bytes = max(self.most_bytes, sum(self.sizes.values()))
