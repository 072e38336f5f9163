#!/usr/bin/env python3
"""Measure the codec on one update, beside other systems' encodings and BLAKE3.

    sizes   a BF16 update's patch file, other encodings of it, and its entropy
    rates   encoding, applying and envelopes, in memory, on one thread and on two
    dtypes  the update cast or quantised to other types, against XOR + zstd (needs torch)

The other encodings are written from their public descriptions and have no headers or checksums,
which flatters them slightly. Ours is always the whole patch file.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from pulse_p2p.codec import envelope
from pulse_p2p.codec.block import apply_hunk
from pulse_p2p.codec.chain import Chain
from pulse_p2p.codec.diff import write_patch
from pulse_p2p.codec.patch import Patch
from pulse_p2p.common.formats import digest_of
from pulse_p2p.weights import parallel
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.dtypes import DTYPES
from pulse_p2p.weights.files import make_shards
from pulse_p2p.weights.finite import FiniteCheck
from pulse_p2p.weights.snapshot import InMemory, hash_blocks
from pulse_p2p.weights.table import BlockRef, Layout, Tensor

Words = np.ndarray[Any, Any]
Update = list[tuple[Words, Words]]  # each tensor's old and new words, as rows


def load(path: Path) -> InMemory:
    source = Checkpoint(path)
    arrays = {tensor: np.empty(tensor.size_bytes, np.uint8) for tensor in source.layout.tensors}
    snapshot = InMemory(arrays, source.files)
    for block in source.layout.blocks:
        snapshot.view(block)[:] = source.read(block)
    return snapshot


def as_update(old: InMemory, new: InMemory) -> Update:
    def rows(snapshot: InMemory, tensor: Tensor) -> Words:
        words = snapshot.arrays[tensor].view(f"<u{DTYPES[tensor.dtype].word_bytes}")
        return words.reshape(tensor.shape[0] if tensor.shape else 1, -1)

    return [(rows(old, t), rows(new, t)) for t in new.layout.tensors if t.size_bytes]


def patch_bytes(old: InMemory, new: InMemory) -> int:
    """The size of the patch file, once it has been shown to rebuild `new`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "patch"
        write_patch(path, old, new)
        if hash_blocks(Chain(old, [Patch(path)])).weights_id != hash_blocks(new).weights_id:
            raise SystemExit("the patch does not rebuild the new weights")
        return path.stat().st_size


def share_changed(update: Update) -> float:
    changed = sum(int(np.count_nonzero(old != new)) for old, new in update)
    return changed / sum(new.size for _, new in update)


def index_value_bytes(update: Update) -> int:
    """A flat int32 index and the new value of each change, uncompressed."""
    return sum(int(np.count_nonzero(old != new)) * (4 + new.itemsize) for old, new in update)


def xor_zstd_bytes(update: Update) -> int:
    """Each tensor's XOR in zstd level 1."""
    return sum(len(zstandard.compress((old ^ new).tobytes(), 1)) for old, new in update)


def pulse_bytes(update: Update) -> int:
    """Row gaps, column gaps and new values, in the narrowest types, in one zstd level 1 frame."""
    body = bytearray()
    for old, new in update:
        rows, columns = np.nonzero(old != new)
        if rows.size:
            row_gaps = np.ediff1d(rows, to_begin=rows[0])
            in_same_row = np.flatnonzero(row_gaps[1:] == 0) + 1
            column_gaps = columns.copy()
            column_gaps[in_same_row] -= columns[in_same_row - 1]
            for gaps, narrowest in (row_gaps, np.uint8), (column_gaps, np.uint16):
                width = np.promote_types(narrowest, np.min_scalar_type(gaps.max()))
                body += gaps.astype(width).tobytes()
            body += new[rows, columns].tobytes()
    return len(zstandard.compress(body, 1))


def entropy_bytes(update: Update) -> int:
    """What positions and steps cost given the old BF16 exponent, if their statistics were free.

    Change rates are counted by tensor, and steps over the whole model.
    """

    def log_sum(counts: Words) -> float:
        return float(np.sum(counts * np.log2(np.maximum(counts, 1))))

    def rank(words: Words) -> Words:
        magnitudes = (words & 0x7FFF).astype(np.int64)
        return np.where(words >> 15, -1 - magnitudes, magnitudes)

    bits, events = 0.0, []
    for old, new in update:
        changed, exponents = old != new, (old >> 7).astype(np.uint8)
        words = np.bincount(exponents.ravel(), minlength=256)
        moved = np.bincount(exponents[changed], minlength=256)
        bits += log_sum(words) - log_sum(moved) - log_sum(words - moved)
        events.append((rank(new[changed]) - rank(old[changed])) * 256 + exponents[changed])
    joint = np.concatenate(events)
    bits += log_sum(np.bincount(joint % 256)) - log_sum(np.unique_counts(joint).counts)
    return round(bits / 8)


def sizes(old: InMemory, new: InMemory) -> None:
    if {tensor.dtype for tensor in new.layout.tensors} != {"BF16"}:
        raise SystemExit("`sizes` compares BF16 updates; try `dtypes`")
    update, full, ours = as_update(old, new), new.layout.size_bytes, patch_bytes(old, new)
    share = share_changed(update)
    if not share:
        raise SystemExit(f"no weight changed; the patch file has {ours:,} bytes")
    print(f"{full:,} bytes, {share:.2%} of weights changed\n")
    print(f"{'encoding':16}{'bytes':>12}{'bits a change':>15}{'times smaller':>15}{'ours/it':>9}")
    for name, size in {
        "int32 + value": index_value_bytes(update),
        "PULSE": pulse_bytes(update),
        "XOR + zstd": xor_zstd_bytes(update),
        "our patch file": ours,
        "entropy": entropy_bytes(update),
    }.items():
        bits = 8 * size / (share * full / 2)
        print(f"{name:16}{size:12,}{bits:15.2f}{full / size:15.0f}{ours / size:9.3f}")


def apply_in_place(weights: InMemory, patch: Patch) -> list[bytes]:
    """The least that a follower must do: apply each hunk, and hash the block."""

    def apply(block: BlockRef) -> bytes:
        apply_hunk(data := weights.view(block), patch.hunk(block), block.dtype)
        return digest_of(data.data)

    return list(parallel.map_blocks(apply, patch.layout.blocks, "measuring"))


def rates(old: InMemory, new: InMemory, rounds: int = 7) -> None:
    """Each job's best time. Jobs take turns, so that a slow spell falls on all of them."""
    blocks, old_id = new.layout.blocks, hash_blocks(old).weights_id
    packed = {block: envelope.pack(new.read(block), block.dtype) for block in blocks}
    live = InMemory({tensor: data.copy() for tensor, data in old.arrays.items()}, old.files)

    def each_block(work: Callable[[BlockRef], object]) -> Callable[[], object]:
        return lambda: list(parallel.map_blocks(work, blocks, "measuring"))

    with tempfile.TemporaryDirectory() as folder:
        write_patch(Path(folder) / "patch", old, new)
        patch, again = Patch(Path(folder) / "patch"), Path(folder) / "again"
        jobs = {
            "BLAKE3 alone": lambda: hash_blocks(new),
            "encode and hash": lambda: write_patch(again, old, new, old_id=old_id),
            "the same, refusing NaN": lambda: write_patch(
                again, old, new, old_id=old_id, check=FiniteCheck(old, 0)
            ),
            "apply and verify": lambda: apply_in_place(live, patch),
            "the same, on a copy": lambda: hash_blocks(Chain(old, [patch])),
            "apply alone": each_block(lambda b: apply_hunk(live.view(b), patch.hunk(b), b.dtype)),
            "reading alone": each_block(lambda b: new.read(b).max()),
            "pack": each_block(lambda b: len(envelope.pack(new.read(b), b.dtype))),
            "unpack and hash": each_block(
                lambda b: digest_of(envelope.unpack(packed[b], b.size_bytes).data)
            ),
        }
        best_s = {(name, count): math.inf for count in (1, 2) for name in jobs}
        for _ in range(rounds):
            for name, count in best_s:
                again.unlink(missing_ok=True)
                if name.startswith("apply"):
                    for tensor, data in old.arrays.items():
                        live.arrays[tensor][:] = data
                parallel.threads.set(count)
                began = time.perf_counter()
                jobs[name]()
                best_s[name, count] = min(best_s[name, count], time.perf_counter() - began)

    full = new.layout.size_bytes
    print(f"{'job':20}{'GB/s':>7}{'of BLAKE3':>11}{'two threads':>13}{'two/one':>9}")
    for name in jobs:
        one, two = full / best_s[name, 1] / 1e9, full / best_s[name, 2] / 1e9
        ratio = best_s["BLAKE3 alone", 1] / best_s[name, 1]
        print(f"{name:20}{one:7.2f}{ratio:11.2f}{two:13.2f}{two / one:9.2f}")
    print(f"\nenvelopes are {sum(map(len, packed.values())) / full:.3f} of raw")


def converted(source: InMemory, dtype: str) -> InMemory:
    """Floats are cast. FP8 and INT8 scale each row by its largest weight, and keep FP32 scales."""
    import torch

    floats = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
    quantised = {"F8_E4M3": (torch.float8_e4m3fn, 448), "I8": (torch.int8, 127)}

    def convert(tensor: Tensor) -> Iterator[tuple[str, str, Any]]:
        values = torch.from_numpy(source.arrays[tensor]).view(floats[tensor.dtype])
        values = values.reshape(tensor.shape).float()
        if dtype in floats or values.ndim < 2:
            kept = dtype if dtype in floats else "BF16"
            yield tensor.name, kept, values.to(floats[kept])
            return
        target, largest = quantised[dtype]
        scales = values.abs().amax(-1, keepdim=True).clamp(min=1e-12) / largest
        values = values / scales
        yield tensor.name, dtype, (values.round() if dtype == "I8" else values).to(target)
        yield f"{tensor.name}_scale", "F32", scales

    arrays = {
        Tensor(name, kind, tuple(values.shape)): values.flatten().view(torch.uint8).numpy()
        for tensor in source.layout.tensors
        for name, kind, values in convert(tensor)
    }
    return InMemory(arrays, make_shards(Layout(arrays)))


def dtypes(old: InMemory, new: InMemory) -> None:
    print(f"{'dtype':9}{'model':>13}{'changed':>9}{'XOR + zstd':>13}{'ours':>13}{'ours/it':>9}")
    for dtype in "F32", "BF16", "F16", "F8_E4M3", "I8":
        before, after = converted(old, dtype), converted(new, dtype)
        update, ours = as_update(before, after), patch_bytes(before, after)
        full, share, xor = after.layout.size_bytes, share_changed(update), xor_zstd_bytes(update)
        print(f"{dtype:9}{full:13,}{share:9.2%}{xor:13,}{ours:13,}{ours / xor:9.2f}", flush=True)


def main() -> None:
    measures = {"sizes": sizes, "rates": rates, "dtypes": dtypes}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("old", type=Path, metavar="OLD")
    parser.add_argument("new", type=Path, metavar="NEW")
    parser.add_argument("--only", choices=measures, help="by default, sizes and then rates")
    options = parser.parse_args()
    old, new = load(options.old), load(options.new)
    if old.layout.tensors != new.layout.tensors:
        raise SystemExit("the two checkpoints must have the same tensors")
    for name in [options.only] if options.only else ["sizes", "rates"]:
        measures[name](old, new)
        print()


if __name__ == "__main__":
    main()
