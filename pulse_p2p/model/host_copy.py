"""One version in host memory, and the changes that lead from it to another.

Finding the changes only reads the copy, and verifies their result by its weights id. They are
applied to the copy only after the model or engine has them, so the copy can undo a failed update.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pulse_p2p.codec.block import NOWHERE
from pulse_p2p.codec.chain import Chain
from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import Damaged
from pulse_p2p.model.head_start import HeadStart
from pulse_p2p.model.stored import Arrays, Elements, Shelf, Stored, StoredTensor, elements, whole
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import read_version
from pulse_p2p.weights.files import Files
from pulse_p2p.weights.parallel import map_blocks
from pulse_p2p.weights.precision import CHANGES_SHARE, EARLY_SHARE
from pulse_p2p.weights.snapshot import Snapshot, hash_blocks
from pulse_p2p.weights.table import Block, BlockRef, Positions, Table, Tensor, blocks_of

SPARSE_SHARE = 1 / 8  # with more of a tensor changed, copying it whole beats scattering


class Change(NamedTuple):
    """New values for a tensor: at these rising flat indices or, without any, for all of it."""

    indices: Positions | None
    held: Elements | StoredTensor

    @property
    def values(self) -> Elements:
        held = self.held
        return held if isinstance(held, np.ndarray) else elements(whole(held), held.tensor)

    @property
    def size_bytes(self) -> int:
        return self.values.nbytes + (0 if self.indices is None else self.indices.nbytes)

    def apply(self, data: Block) -> None:
        where = slice(None) if self.indices is None else self.indices
        data.view(self.values.dtype)[where] = self.values


@dataclass(frozen=True)
class Changes:
    manifest: Manifest
    table: Table
    files: Files
    old: Arrays  # empty if there was no intact copy
    changed: Mapping[Tensor, Change]
    is_on_disk: bool = False  # whether the copy is, so that each tensor takes memory when read

    @property
    def keeps_tensors(self) -> bool:
        """Whether the old version has the same names, dtypes and shapes."""
        return self.old.keys() == set(self.table.layout.tensors)

    @property
    def size_bytes(self) -> int:
        return sum(change.size_bytes for change in self.changed.values())

    def overwritten(self) -> dict[Tensor, Change]:
        """The changes that would undo these. Call it before they are applied."""
        undone = {}
        for tensor, (where, _) in self.changed.items():
            old = elements(self.old[tensor], tensor)
            if where is None:
                undone[tensor] = Change(None, old.copy())
            else:
                undone[tensor] = Change(_narrow(where, tensor), old[where])
        return undone

    def new(self, tensor: Tensor) -> Block:
        """A tensor's new bytes, for reading only."""
        if not (change := self.changed.get(tensor)):
            return self.old[tensor]
        if change.indices is None:
            return change.values.view(np.uint8)
        change.apply(data := self.old[tensor] if self.is_on_disk else self.old[tensor].copy())
        return data


class HostCopy:
    """With a `folder`, the copy is an unnamed file there, and takes little memory.

    Large changes then go to a file too. With only `overflow`, they go there and the copy does not.
    """

    def __init__(self, folder: Path | None = None, overflow: Path | None = None) -> None:
        self.manifest: Manifest | None = None
        self.weights = Stored({}, {})
        self._folder, self._overflow = folder, folder or overflow
        self._head_start: HeadStart[Decoded] | None = None

    @property
    def at_hand(self) -> tuple[Snapshot, bytes] | None:
        return (self.weights, self.manifest.weights_id) if self.manifest else None

    def decode_ahead(self, home: Home) -> bool:
        """Work a little on the next version before it is held. False if there is nothing to do."""
        if self.manifest and not self._head_start:
            room_bytes = (
                EARLY_SHARE * self.weights.layout.size_bytes if self._overflow else math.inf
            )
            self._head_start = HeadStart(
                home, self.manifest, self.weights, lambda new: self.begin(new).decode, room_bytes
            )
        return bool(self._head_start and self._head_start.advance())

    def changes_to(self, home: Home, target: Manifest) -> Changes:
        return read_version(home, target, self.at_hand, lambda new: self._prepare(new, target))

    def apply(self, changes: Changes) -> None:
        self._head_start, tensors = None, {}
        for tensor in changes.table.layout.tensors:
            change = changes.changed.get(tensor)
            if tensor not in changes.old:
                assert change and isinstance(change.held, StoredTensor)
                tensors[tensor] = change.held
                continue
            tensors[tensor] = stored = self.weights.tensors[tensor]
            if change and change.indices is None:
                stored.write(0, change.values.view(np.uint8))
            elif change and change.indices is not None:
                stored.scatter(change.indices, change.values)
        self.weights, self.manifest = Stored(tensors, changes.files), changes.manifest

    def begin(self, new: Chain) -> "Preparation":
        """Start on the changes to `new`. They are void once others are applied to this copy."""
        # If `new` patches our copy, the final hash checks the copy too. If not, check it here.
        is_patched = new.start is self.weights
        old = self.weights if is_patched or self._is_intact() else Stored({}, {})
        added = Shelf(self._folder).rooms([t for t in new.layout.tensors if t not in old.layout])
        return Preparation(new, old, added, is_patched, bool(self._folder), self._overflow)

    def _prepare(self, new: Chain, target: Manifest) -> Changes:
        preparation, blocks = self.begin(new), new.layout.blocks
        early = self._head_start.decoded if self._head_start else {}
        if early and preparation.is_patched and len(new.patches) == 1:
            rest = map_blocks(
                preparation.decode, [b for b in blocks if b not in early], "preparing"
            )
            with suppress(Damaged):  # they came from a draft that the publisher gave up
                return preparation.finish(target, (early.get(b) or next(rest) for b in blocks))
        return preparation.finish(target)

    def _is_intact(self) -> bool:
        expected = self.manifest and self.manifest.weights_id
        return hash_blocks(self.weights).weights_id == expected


class Decoded(NamedTuple):
    """A new block's hash, how many of its elements changed, and their new values."""

    digest: bytes
    changes: int
    indices: Positions | None  # in the tensor; None if `values` is the whole block
    values: Elements

    @property
    def size_bytes(self) -> int:
        return Change(self.indices, self.values).size_bytes


@dataclass(frozen=True)
class Preparation:
    """Finds the changes block by block. Nothing in them can be trusted until `finish` returns."""

    new: Chain
    old: Stored
    added: Mapping[Tensor, StoredTensor]  # room for the tensors that `old` lacks
    is_patched: bool  # whether `new` starts from `old`, so that its hunks say what changed
    is_on_disk: bool  # whether `old` is
    overflow: Path | None  # the folder for large changes

    def decode(self, block: BlockRef) -> Decoded:
        """Any thread may decode any block, in any order, and more than once."""
        tensor, (data, where) = block.tensor, self.new.trace(block)
        values = elements(data, tensor)
        if tensor in self.added:
            self.added[tensor].write(block.offset, data)
            where = NOWHERE
        elif where is None or not self.is_patched:
            where = np.flatnonzero(values != elements(self.old.read(block), tensor))
        if where.size > SPARSE_SHARE * values.size:
            return Decoded(digest_of(data.data), where.size, None, values)
        indices, values = where + block.offset // values.itemsize, values[where]
        return Decoded(digest_of(data.data), where.size, indices, values)

    def finish(self, target: Manifest, decoded: Iterable[Decoded] | None = None) -> Changes:
        """Check the weights id. `decoded` has every block in order; by default, decode them now."""
        layout, digests = self.new.layout, bytearray()
        if decoded is None:
            decoded = map_blocks(self.decode, layout.blocks, "preparing")
        changed = {t: Change(None, stored) for t, stored in self.added.items()}

        def joined() -> Iterator[tuple[Tensor, Change]]:
            parts: list[Decoded] = []
            for block, part in zip(layout.blocks, decoded, strict=True):
                digests.extend(part.digest)
                parts.append(part)
                if block.offset + block.size_bytes == block.tensor.size_bytes:
                    if any(part.changes for part in parts):
                        yield block.tensor, _join(parts, block.tensor, self.old)
                    parts = []

        changed |= self._within_memory(joined()) if self.overflow else joined()
        table = Table(layout, bytes(digests))
        if table.weights_id != target.weights_id:
            raise Damaged(f"the rebuilt weights do not have the id {target.weights_id.hex()}")
        return Changes(target, table, self.new.files, self.old.arrays, changed, self.is_on_disk)

    def _within_memory(
        self, changes: Iterator[tuple[Tensor, Change]]
    ) -> Iterator[tuple[Tensor, Change]]:
        """The same changes. Those past a share of the model become whole tensors on disk."""
        shelf, free_bytes = Shelf(self.overflow), CHANGES_SHARE * self.new.layout.size_bytes
        for tensor, change in changes:
            if change.indices is not None:
                change = change._replace(indices=_narrow(change.indices, tensor))
            if change.size_bytes <= free_bytes:
                free_bytes -= change.size_bytes
                yield tensor, change
                continue
            if change.indices is None:
                data = change.values.view(np.uint8)
            else:
                old = self.old.arrays[tensor]  # from a file, that is a copy already
                change.apply(data := old if self.is_on_disk else old.copy())
            (room := shelf.rooms([tensor])[tensor]).write(0, data)
            yield tensor, Change(None, room)


def _narrow(indices: Positions, tensor: Tensor) -> Any:
    """For changes that are kept in numbers, or where memory is short."""
    return indices.astype(np.int32 if tensor.size_bytes < 2**31 else np.int64)


def _join(parts: Sequence[Decoded], tensor: Tensor, old: Stored) -> Change:
    """One tensor's change, from those of its blocks."""
    if len(parts) == 1:
        return Change(parts[0].indices, parts[0].values)
    blocks, itemsize = blocks_of(tensor), parts[0].values.itemsize
    if sum(part.changes for part in parts) > SPARSE_SHARE * tensor.size_bytes / itemsize:
        new = elements(old.arrays[tensor], tensor).copy()
        for block, (_, _, where, values) in zip(blocks, parts, strict=True):
            start = block.offset // itemsize
            new[slice(start, start + values.size) if where is None else where] = values
        return Change(None, new)
    pairs = []
    for block, (_, _, where, values) in zip(blocks, parts, strict=True):
        if where is None:
            differs = values != elements(old.read(block), tensor)
            where, values = block.offset // itemsize + np.flatnonzero(differs), values[differs]
        pairs.append((where, values))
    return Change(*map(np.concatenate, zip(*pairs, strict=True)))
