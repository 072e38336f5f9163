"""Make the patch between two snapshots, reading each of them once."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pulse_p2p.codec.block import encode_block
from pulse_p2p.codec.patch import FileEntry, Footer, PatchWriter
from pulse_p2p.common.formats import digest_of
from pulse_p2p.weights.finite import FiniteCheck
from pulse_p2p.weights.parallel import map_blocks
from pulse_p2p.weights.snapshot import Snapshot
from pulse_p2p.weights.table import BlockRef, Table


class Difference(NamedTuple):
    old_id: bytes
    new: Table


def write_patch(
    path: Path,
    old: Snapshot,
    new: Snapshot,
    *,
    old_id: bytes | None = None,
    is_file: bool = False,
    check: FiniteCheck | None = None,
    on_hunk: Callable[[BlockRef, int], None] = lambda _block, _hunk_bytes: None,
) -> Difference:
    """Write the new file `path`. Pass `old_id` only if `old` is known to match: it saves a hash."""
    old_digests: dict[BlockRef, bytes] = {}

    def encode(block: BlockRef) -> tuple[bytes, bytes]:
        before = old.read(block) if block.tensor in old.layout else None
        if before is not None and old_id is None:
            old_digests[block] = digest_of(before.data)
        after = new.read(block)
        on_suspect = partial(check, block, after, before) if check else None
        # Encoding first leaves `after` in cache for hashing.
        hunk = encode_block(before, after, block.dtype, on_suspect)
        return digest_of(after.data), hunk

    def old_digest(block: BlockRef) -> bytes:
        return old_digests.get(block) or digest_of(old.read(block).data)

    writer, digests = PatchWriter(path), bytearray()
    blocks = new.layout.blocks
    for block, (digest, hunk) in zip(blocks, map_blocks(encode, blocks, "encoding"), strict=True):
        digests += digest
        writer.add(hunk)
        on_hunk(block, len(hunk))
    table = Table(new.layout, bytes(digests))
    old_id = old_id or Table(old.layout, b"".join(map(old_digest, old.layout.blocks))).weights_id
    old.check_unchanged()
    new.check_unchanged()

    known = set(old.files.values())
    files = [
        FileEntry(name, digest_of(content), None if content in known else content)
        for name, content in sorted(new.files.items())
    ]
    sizes = writer.hunk_sizes()
    writer.finish(Footer(old_id, table.weights_id, new.layout.encoded, sizes, files, is_file))
    return Difference(old_id, table)
