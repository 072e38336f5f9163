"""One version in host memory, and the changes that lead from it to another.

Finding the changes only reads the copy, and verifies their result by its weights id. They are
applied to the copy only after the model or engine has them, so the copy can undo a failed update.
"""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from pulse_p2p.codec.block import NOWHERE
from pulse_p2p.codec.chain import Chain
from pulse_p2p.common.disk import require_space
from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import Damaged
from pulse_p2p.model.head_start import HeadStart
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import read_version
from pulse_p2p.weights.dtypes import DTYPES
from pulse_p2p.weights.files import Files
from pulse_p2p.weights.parallel import map_blocks
from pulse_p2p.weights.snapshot import InMemory, Snapshot, hash_blocks
from pulse_p2p.weights.table import BLOCK_BYTES, Block, BlockRef, Positions, Table, Tensor

SPARSE_SHARE = 1 / 8  # with more of a tensor changed, copying it whole beats scattering
_ALIGNMENT = 64

Elements = npt.NDArray[np.unsignedinteger[Any]]


def elements(data: Block, tensor: Tensor) -> Elements:
    """Bytes as the bit patterns of a tensor's elements. Packed types stay bytes."""
    return data.view(f"<u{max(1, DTYPES[tensor.dtype].element_bits // 8)}")


class Change(NamedTuple):
    """New values for a tensor: at these rising flat indices or, without any, for all of it."""

    indices: Positions | None
    values: Elements

    def apply(self, data: Block) -> None:
        where = slice(None) if self.indices is None else self.indices
        data.view(self.values.dtype)[where] = self.values


@dataclass(frozen=True)
class Changes:
    manifest: Manifest
    table: Table
    files: Files
    old: Mapping[Tensor, Block]  # empty if there was no intact copy
    changed: Mapping[Tensor, Change]

    @property
    def keeps_tensors(self) -> bool:
        """Whether the old version has the same names, dtypes and shapes."""
        return self.old.keys() == set(self.table.layout.tensors)

    @property
    def size_bytes(self) -> int:
        return sum(part.nbytes for c in self.changed.values() for part in c if part is not None)

    def overwritten(self) -> dict[Tensor, Change]:
        """The changes that would undo these. Call it before they are applied."""
        undone = {}
        for tensor, (where, _) in self.changed.items():
            old = elements(self.old[tensor], tensor)
            if where is None:
                undone[tensor] = Change(None, old.copy())
            else:  # many of these are kept, so the indices are as narrow as they can be
                narrow: Any = where.astype(np.int32 if old.size < 2**31 else np.int64)
                undone[tensor] = Change(narrow, old[where])
        return undone

    def new(self, tensor: Tensor) -> Block:
        """A tensor's new bytes, for reading only."""
        if not (change := self.changed.get(tensor)):
            return self.old[tensor]
        if change.indices is None:
            return change.values.view(np.uint8)
        change.apply(data := self.old[tensor].copy())
        return data


class HostCopy:
    """With a `folder`, the copy is an unnamed file there, which the system may page out."""

    def __init__(self, folder: Path | None = None) -> None:
        self.manifest: Manifest | None = None
        self.weights = InMemory({}, {})
        self._folder = folder
        self._head_start: HeadStart[Decoded] | None = None

    @property
    def at_hand(self) -> tuple[Snapshot, bytes] | None:
        return (self.weights, self.manifest.weights_id) if self.manifest else None

    def decode_ahead(self, home: Home) -> bool:
        """Work a little on the next version before it is held. False if there is nothing to do."""
        if self.manifest and not self._head_start:
            self._head_start = HeadStart(
                home, self.manifest, self.weights, lambda new: self.begin(new).decode
            )
        return bool(self._head_start and self._head_start.advance())

    def changes_to(self, home: Home, target: Manifest) -> Changes:
        return read_version(home, target, self.at_hand, lambda new: self._prepare(new, target))

    def apply(self, changes: Changes) -> None:
        self._head_start, arrays = None, {}
        for tensor in changes.table.layout.tensors:
            if tensor not in changes.old:
                arrays[tensor] = changes.new(tensor)
                continue
            arrays[tensor] = changes.old[tensor]
            if change := changes.changed.get(tensor):
                change.apply(arrays[tensor])
        self.weights, self.manifest = InMemory(arrays, changes.files), changes.manifest

    def begin(self, new: Chain) -> "Preparation":
        """Start on the changes to `new`. They are void once others are applied to this copy."""
        # If `new` patches our copy, the final hash checks the copy too. If not, check it here.
        is_patched = new.start is self.weights
        old = self.weights.arrays if is_patched or self._is_intact() else {}
        added = self._allocate([tensor for tensor in new.layout.tensors if tensor not in old])
        return Preparation(new, old, added, is_patched)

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

    def _allocate(self, tensors: Sequence[Tensor]) -> dict[Tensor, Block]:
        if not self._folder or not any(tensor.size_bytes for tensor in tensors):
            return {tensor: np.empty(tensor.size_bytes, np.uint8) for tensor in tensors}
        *starts, end = accumulate(
            (tensor.size_bytes + -tensor.size_bytes % _ALIGNMENT for tensor in tensors), initial=0
        )
        self._folder.mkdir(parents=True, exist_ok=True)
        require_space(self._folder, end)
        with tempfile.TemporaryFile(dir=self._folder) as file:
            arena = np.asarray(np.memmap(file, np.uint8, "w+", shape=end))
        return {t: arena[at : at + t.size_bytes] for t, at in zip(tensors, starts, strict=True)}


class Decoded(NamedTuple):
    """A new block's hash, how many of its elements changed, and their new values."""

    digest: bytes
    changes: int
    indices: Positions | None  # in the tensor; None if `values` is the whole block
    values: Elements


@dataclass(frozen=True)
class Preparation:
    """Finds the changes block by block. Nothing in them can be trusted until `finish` returns."""

    new: Chain
    old: Mapping[Tensor, Block]
    added: Mapping[Tensor, Block]  # room for the tensors that `old` lacks
    is_patched: bool  # whether `new` starts from `old`, so that its hunks say what changed

    def decode(self, block: BlockRef) -> Decoded:
        """Any thread may decode any block, in any order, and more than once."""
        tensor, (data, where) = block.tensor, self.new.trace(block)
        values, place = elements(data, tensor), slice(block.offset, block.offset + block.size_bytes)
        if tensor in self.added:
            self.added[tensor][place], where = data, NOWHERE
        elif where is None or not self.is_patched:
            where = np.flatnonzero(values != elements(self.old[tensor][place], tensor))
        if where.size > SPARSE_SHARE * values.size:
            return Decoded(digest_of(data.data), where.size, None, values)
        indices, values = where + block.offset // values.itemsize, values[where]
        return Decoded(digest_of(data.data), where.size, indices, values)

    def finish(self, target: Manifest, decoded: Iterable[Decoded] | None = None) -> Changes:
        """Check the weights id. `decoded` has every block in order; by default, decode them now."""
        layout, digests = self.new.layout, bytearray()
        if decoded is None:
            decoded = map_blocks(self.decode, layout.blocks, "preparing")
        changed = {t: Change(None, elements(data, t)) for t, data in self.added.items()}
        parts: list[Decoded] = []
        for block, part in zip(layout.blocks, decoded, strict=True):
            digests += part.digest
            parts.append(part)
            if block.offset + block.size_bytes == block.tensor.size_bytes:
                if any(part.changes for part in parts):
                    changed[block.tensor] = _join(parts, self.old[block.tensor])
                parts = []
        table = Table(layout, bytes(digests))
        if table.weights_id != target.weights_id:
            raise Damaged(f"the rebuilt weights do not have the id {target.weights_id.hex()}")
        return Changes(target, table, self.new.files, self.old, changed)


def _join(parts: Sequence[Decoded], old: Block) -> Change:
    """One tensor's change, from those of its blocks."""
    if len(parts) == 1:
        return Change(parts[0].indices, parts[0].values)
    whole = old.view(parts[0].values.dtype)
    starts = range(0, whole.size, BLOCK_BYTES // whole.itemsize)
    if sum(part.changes for part in parts) > SPARSE_SHARE * whole.size:
        whole = whole.copy()
        for start, (_, _, where, values) in zip(starts, parts, strict=True):
            whole[slice(start, start + values.size) if where is None else where] = values
        return Change(None, whole)
    pairs = []
    for start, (_, _, where, values) in zip(starts, parts, strict=True):
        if where is None:
            differs = values != whole[start : start + values.size]
            where, values = start + np.flatnonzero(differs), values[differs]
        pairs.append((where, values))
    return Change(*map(np.concatenate, zip(*pairs, strict=True)))
