"""A reader of mirrors that follows the pages in protocols/, and imports nothing of pulse-p2p.

It shows that the pages and the product agree. It reads sound input only, from its oldest base.
"""

import json
import math
import re

import zstandard
from blake3 import blake3
from msgspec.msgpack import decode, encode
from nacl.signing import VerifyKey

from tests.codec import reference

BLOCK = 1 << 20


def hashed(data):
    return blake3(data).digest()


def body(data, magic):
    assert data[:9] == magic + b"\x01"
    return decode(data[9:])


def signed(raw, magic, key):
    VerifyKey(key).verify(raw[:-64], raw[-64:])
    return body(raw[:-64], magic)


def pieces(size, step):
    return [min(step, size - start) for start in range(0, size, step)]


def chunks(site, item, sizes, hashes):
    bundles = sorted((site / "items" / item.hex()).glob("*"), key=lambda path: int(path.name))
    envelopes = [packed for path in bundles for packed in body(path.read_bytes(), b"PULSEBUN")]
    found = [reference.open_envelope(*pair) for pair in zip(envelopes, sizes, strict=True)]
    assert b"".join(map(hashed, found)) == hashes
    return found


def blob(site, metainfo):
    size, chunk_size, hashes = metainfo
    hashes = hashes if isinstance(hashes, bytes) else blob(site, hashes)
    return b"".join(chunks(site, hashed(encode(metainfo))[:16], pieces(size, chunk_size), hashes))


def blocks_of(layout):
    """(name, dtype, shape, number within the tensor) to size, in order."""
    found = {}
    for name, dtype, shape in decode(layout):
        bits = 8 if dtype == "BOOL" else int(re.search(r"\d+", dtype)[0])
        for number, size in enumerate(pieces(math.prod(shape) * bits // 8, BLOCK)):
            found[name, dtype, tuple(shape), number] = size
    return found


def read_base(site, manifest):
    table, files = body(blob(site, manifest["base_index"]), b"PULSEBAS")
    layout, hashes = body(table, b"PULSETAB")
    sizes = blocks_of(layout)
    found = chunks(site, manifest["weights_id"][:16], sizes.values(), hashes)
    return layout, dict(zip(sizes, found, strict=True)), files


def apply_patch(data, old_blocks, old_files):
    assert data[:9] == b"PULSEPAT\x01" and hashed(data[:-32]) == data[-32:]
    length = int.from_bytes(data[-40:-32], "little")
    index = decode(zstandard.decompress(data[-40 - length : -40]))
    sizes, blocks, start = blocks_of(index["tensors"]), {}, 9
    for number, (block, size) in enumerate(sizes.items()):
        end = start + int.from_bytes(index["record_sizes"][number :: len(sizes)], "little")
        old = old_blocks.get(block, bytes(size))
        blocks[block], start = reference.apply(old, data[start:end], block[1]), end
    known = [*old_files.values(), *(new for _, _, new in index["files"] if new is not None)]
    by_hash = {hashed(content): content for content in known}
    return index["tensors"], blocks, {path: by_hash[digest] for path, digest, _ in index["files"]}


def as_folder(blocks, files):
    folder = dict(files)
    for path in (path for path in files if path.endswith(".safetensors")):
        header = json.loads(files[path][8:])
        for name in sorted(
            header.keys() - {"__metadata__"}, key=lambda n: header[n]["data_offsets"]
        ):
            folder[path] += b"".join(data for block, data in blocks.items() if block[0] == name)
    return folder


def read_mirror(site, run):
    """Each version's files."""
    raw_epoch, raw_head = body((site / "head").read_bytes(), b"PULSEMIR")["records"]
    line = [signed(raw_head, b"PULSEMAN", signed(raw_epoch, b"PULSEEPO", run)["publishing_key"])]
    while (previous := line[0].get("previous")) and (site / "records" / previous.hex()).exists():
        raw = (site / "records" / previous.hex()).read_bytes()
        assert hashed(raw) == previous
        line.insert(0, body(raw[:-64], b"PULSEMAN"))
    versions, blocks, files = {}, None, None
    for manifest in line:
        ways = [read_base(site, manifest)] if "base_index" in manifest else []
        if versions:
            ways.append(apply_patch(blob(site, manifest["patch"]), blocks, files))
        for layout, blocks, files in ways:
            table = encode([layout, b"".join(map(hashed, blocks.values()))])
            assert hashed(b"PULSETAB\x01" + table) == manifest["weights_id"]
            listing = [[path, hashed(files[path])] for path in sorted(files)]
            assert hashed(encode(listing)) == manifest["files_id"]
        versions[manifest["version"]] = as_folder(blocks, files)
    return versions
