"""What a patch does to each tensor, and what that costs."""

from collections import Counter

import msgspec
import numpy as np

from pulse_p2p.codec import planes
from pulse_p2p.codec.block import apply_hunk, mode_name
from pulse_p2p.codec.modes import DIFFERENCE, EXPONENT, SPARSE
from pulse_p2p.codec.patch import Patch
from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import Damaged
from pulse_p2p.weights.dtypes import DTYPES
from pulse_p2p.weights.parallel import map_blocks
from pulse_p2p.weights.snapshot import Snapshot
from pulse_p2p.weights.table import Block, BlockRef, Table, Tensor


class TensorCost(msgspec.Struct):
    name: str
    dtype: str
    shape: tuple[int, ...]
    values: int  # types under 8 bits are counted in bytes
    changed: int | None = 0  # None if it cannot be counted without the old weights
    cost_bytes: int = 0
    modes: Counter[str] = msgspec.field(default_factory=Counter)  # its blocks, by hunk mode

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorCost":
        values = tensor.size_bytes // DTYPES[tensor.dtype].word_bytes
        return cls(tensor.name, tensor.dtype, tensor.shape, values)

    def add(self, changed: int | None, cost_bytes: int, mode: str) -> None:
        self.changed = None if changed is None or self.changed is None else self.changed + changed
        self.cost_bytes += cost_bytes
        self.modes[mode] += 1


class Explanation(msgspec.Struct, kw_only=True):
    """What `inspect --json` prints."""

    version: int | None = None
    step: int | None = None
    old_weights_id: str | None
    weights_id: str
    model_bytes: int
    size_bytes: int  # of the patch, or of the base if there is no patch
    values: int = 0
    changed: int | None = None
    files_bytes: int  # configs, tokenizers and headers that it brings whole, before compression
    removed: list[str] | None = None  # None if the old weights were not given
    tensors: list[TensorCost]

    def __post_init__(self) -> None:
        counts = [tensor.changed for tensor in self.tensors]
        self.values = sum(tensor.values for tensor in self.tensors)
        self.changed = None if None in counts else sum(filter(None, counts))


def explain(patch: Patch, old: Snapshot | None = None) -> Explanation:
    """With `old`, every change is counted, and the result is checked against the patch's id."""

    def examine(block: BlockRef) -> tuple[int | None, int, str, bytes]:
        hunk = patch.hunk(block)
        changed, digest = _replay(block, hunk, old) if old else (_stated(block, hunk), b"")
        return changed, len(hunk), mode_name(hunk), digest

    layout, digests = patch.layout, bytearray()
    costs = {tensor: TensorCost.of(tensor) for tensor in layout.tensors}
    results = map_blocks(examine, layout.blocks, "inspecting")
    for block, (changed, cost_bytes, mode, digest) in zip(layout.blocks, results, strict=True):
        costs[block.tensor].add(changed, cost_bytes, mode)
        digests += digest
    if old and Table(layout, bytes(digests)).weights_id != patch.new_id:
        raise Damaged(f"the old weights are not {patch.old_id.hex()[:12]}, which the patch needs")
    names = {tensor.name for tensor in layout.tensors}
    return Explanation(
        old_weights_id=patch.old_id.hex(),
        weights_id=patch.new_id.hex(),
        model_bytes=layout.size_bytes,
        size_bytes=patch.size_bytes,
        files_bytes=sum(map(len, patch.contents.values())),
        removed=[t.name for t in old.layout.tensors if t.name not in names] if old else None,
        tensors=list(costs.values()),
    )


def _replay(block: BlockRef, hunk: bytes, old: Snapshot) -> tuple[int, bytes]:
    is_new = block.tensor not in old.layout
    before = np.zeros(block.size_bytes, np.uint8) if is_new else old.read(block)
    after = before.copy()
    apply_hunk(after, hunk, block.dtype)
    everything = block.size_bytes // block.dtype.word_bytes
    return everything if is_new else _nonzero(before ^ after, block), digest_of(after.data)


def _stated(block: BlockRef, hunk: bytes) -> int | None:
    """How many values a hunk changes, if that can be read without the old block."""
    dtype = block.dtype
    if not hunk:
        return 0
    if hunk[0] == DIFFERENCE:
        return _nonzero(planes.decode(memoryview(hunk)[1:], block.size_bytes), block)
    counts_values = dtype.word_bytes == 1 or 0 < dtype.exponent_bits <= 8
    if hunk[0] in (SPARSE, EXPONENT) and counts_values:
        return _gap_count(hunk[1:], dtype.exponent_bits + 4 if hunk[0] == EXPONENT else 0)
    return None


def _gap_count(stream: bytes, window_bits: int) -> int:
    """The first number in a stream, after its window of classes; see protocols/hunks.md."""
    top = max(len(stream) - 5, 0) // 4 * 4
    state = int.from_bytes(stream[top:], "little")

    def bits(count: int) -> int:
        nonlocal state, top
        state, value = divmod(state, 1 << count)
        if state < 1 << 31 and top:
            state, top = state << 32 | int.from_bytes(stream[top - 4 : top], "little"), top - 4
        return value

    if window_bits:
        bits(window_bits)
    length = 8
    while length < 31 and bits(1):
        length += 1
    return (1 << length) + bits(length) - (1 << 8) + 1


def _nonzero(difference: Block, block: BlockRef) -> int:
    return int(np.count_nonzero(difference.view(f"u{block.dtype.word_bytes}")))
