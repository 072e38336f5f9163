"""Try the limits in protocols/limits.md, each in a process capped at 4 GiB and 120 CPU-seconds.

    python -m scripts.check.limits [WORD...]

It tries what a trillion-parameter model needs, the limit itself, and input past it. No tensor data
is made: a model's description is what the limits bound. Time is the product's own; peak memory
includes the input. Limits on peers are tried by running their tests under the same caps.
"""

import os
import resource
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import zstandard

from pulse_p2p.codec import envelope
from pulse_p2p.codec.patch import MAX_FOOTER_BYTES, PATCH, Patch
from pulse_p2p.common.formats import digest_of
from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.messages import link
from pulse_p2p.protocols.records import signed as records
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.protocols.records.metainfo import MAX_CHUNKS
from pulse_p2p.store.base import BaseInfo
from pulse_p2p.store.keys import read_key
from pulse_p2p.weights import files, shard
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.parts import place_tensors
from pulse_p2p.weights.table import BLOCK_BYTES, MAX_BLOCKS, MAX_TENSORS, Layout, Table, Tensor

MEMORY_BYTES, CPU_S = 4 << 30, 120
ROOT = Path(__file__).parents[2]
TESTS = [  # of the limits that only a running program has
    "net/test_threats.py",
    "net/test_gossip.py",
    "net/test_relay.py",
    "node/test_hostile_peers.py",
    "node/test_mirror.py::test_errors_and_cut_bodies_are_retried",
    "cli/test_node.py::test_a_bad_setting_is_refused_by_name",
    "sim/test_scenario.py::test_a_mistake_is_refused_by_name",
    "serving/test_server.py -k cause or queue",
]

Job = Callable[[], object]
pack = msgspec.msgpack.encode


def trillion(dtype: str = "BF16") -> Layout:
    """A mixture of experts, with as many tensors as the largest have."""
    name = "model.layers.{}.mlp.experts.{}.down_proj.weight"
    return Layout(
        Tensor(name.format(*divmod(n, 2400)), dtype, (7168, 1024)) for n in range(140_000)
    )


def trillion_base(dtype: str) -> Job:
    layout = trillion(dtype)
    index = BaseInfo(Table(layout, bytes(32 * layout.block_count)), files.make_shards(layout))
    encoded = index.encode()

    def job() -> object:
        index = BaseInfo.decode(encoded)
        return place_tensors(index.files), index.table.weights_id, index.table.layout.blocks

    return job


def trillion_patch() -> Job:
    layout = trillion()
    return patch(zstandard.compress(patch_footer(layout.encoded, layout.block_count)))


def patch_footer(tensors: bytes, block_count: int, content: bytes = b"") -> bytes:
    ids = {"old_id": bytes(32), "new_id": bytes(32), "files": [["a.txt", bytes(32), content]]}
    return pack({**ids, "tensors": tensors, "record_sizes": bytes(4 * block_count)})


def patch(packed: bytes) -> Job:
    body = PATCH.header + packed + len(packed).to_bytes(8, "little")
    Path("patch").write_bytes(body + digest_of(body))
    return partial(Patch, Path("patch"))


def zeros_in_zstd(size_bytes: int) -> bytes:
    return zstandard.compress(bytes(size_bytes), 1)


def tensors(count: int) -> Job:
    return partial(Layout.decode, pack([(f"{n:07}", "U8", ()) for n in range(count)]))


def tensor(name: str = "w", shape: tuple[int, ...] = (1,)) -> Job:
    encoded = pack([(name, "U8", shape)])
    return lambda: Layout.decode(encoded).blocks


def header(text: bytes) -> Job:
    Path("a.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    return partial(Checkpoint, Path("a.safetensors"))


def file_list(count: int, total_bytes: int = 0, path_chars: int = 1) -> Job:
    listed = {f"{n:0{path_chars}}": b"" for n in range(1, count)} | {"0": bytes(total_bytes)}
    return partial(files.check_files, listed)


def shard_index(values: int) -> Job:
    content = b'{"weight_map": {}, "x": [' + b"[]," * (values // 2 - 2) + b"0]}"
    return partial(files.check_files, {"model.safetensors.index.json": content})


def manifest(patch_bytes: int = 1, index_bytes: int = 1, padding_bytes: int = 0) -> Job:
    def metainfo(size: int) -> list[object]:
        count = -(-size >> 18)
        return [size, 1 << 18, metainfo(32 * count) if count > 512 else bytes(32 * count)]

    counts = ["epoch", "time_ms", "version", "model_bytes", "base_version", "base_bytes"]
    fields: dict[str, object] = dict.fromkeys([*counts, "chain_bytes"], 0)
    fields |= dict.fromkeys(["run", "weights_id", "files_id"], bytes(32))
    fields |= {"patch": metainfo(patch_bytes), "base_index": metainfo(index_bytes)}
    body = pack(fields | {"padding": bytes(padding_bytes)})
    return partial(records.parse, b"PULSEMAN\x01" + body + bytes(64))


def message(frame: bytes) -> Job:
    return partial(link.decode_message, frame)


def run_tests(name: str) -> Job:
    import pytest

    def job() -> None:
        os.chdir(ROOT)
        assert pytest.main([*f"tests/{name}".split(" ", 2), "-p", "no:terminal"]) == 0

    return job


FITS: dict[str, Callable[[], Job]] = {
    "a trillion BF16 parameters: base info": lambda: trillion_base("BF16"),
    "a trillion FP32 parameters: base info": lambda: trillion_base("F32"),
    "a trillion BF16 parameters: patch footer": trillion_patch,
    "tensors": lambda: tensors(MAX_TENSORS),
    "blocks": lambda: tensor(shape=(MAX_BLOCKS, BLOCK_BYTES)),
    "name and dimensions": lambda: tensor("n" * 1024, (1,) * 64),
    "header bytes": lambda: header(b"{}".ljust(shard.MAX_HEADER_BYTES)),
    "files, their bytes and paths": lambda: file_list(files.MAX_FILES, files.MAX_FILES_BYTES, 255),
    "JSON values": lambda: shard_index(shard.MAX_JSON_VALUES),
    "patch footer": lambda: patch(
        zstandard.compress(patch_footer(pack([]), 0, bytes(MAX_FOOTER_BYTES - 200)), 1)
    ),
    "patch and base info sizes": lambda: manifest(MAX_CHUNKS << 18, records.MAX_BASE_INDEX_BYTES),
    **{f"tests/{name.partition('.py')[0]}": partial(run_tests, name) for name in TESTS},
}
REFUSED: dict[str, Callable[[], Job]] = {
    "tensors": lambda: tensors(MAX_TENSORS + 1),
    "tensors in a header": lambda: header(
        b"{%s}" % b",".join(b'"%d":0' % n for n in range(MAX_TENSORS + 1))
    ),
    "blocks": lambda: tensor(shape=(MAX_BLOCKS * BLOCK_BYTES + 1,)),
    "elements": lambda: tensor(shape=(2**62,) * 64),
    "name": lambda: tensor("n" * 1025),
    "dimensions": lambda: tensor(shape=(1,) * 65),
    "header bytes": lambda: header(b"{}".ljust(shard.MAX_HEADER_BYTES + 1)),
    "JSON values": lambda: shard_index(files.MAX_FILES_BYTES // 2),
    "JSON nesting": lambda: header(b'{"w":' + b"[" * 1_000_000),
    "files": lambda: file_list(files.MAX_FILES + 1),
    "files' bytes": lambda: file_list(1, files.MAX_FILES_BYTES + 1),
    "path": lambda: file_list(2, path_chars=256),
    "patch footer": lambda: patch(zeros_in_zstd(MAX_FOOTER_BYTES + 1)),
    "envelope": lambda: partial(envelope.unpack, b"\1\1" + zeros_in_zstd(1 << 28), BLOCK_BYTES),
    "patch size": lambda: manifest(patch_bytes=(MAX_CHUNKS << 18) + 1),
    "base info size": lambda: manifest(index_bytes=records.MAX_BASE_INDEX_BYTES + 1),
    "signed record": lambda: manifest(padding_bytes=records.MAX_RECORD_BYTES),
    "records in a message": lambda: message(pack([10, [b""] * (link.MAX_RECORDS + 1)])),
    "contacts in a message": lambda: message(pack([3, [[]] * (link.MAX_CONTACTS + 1)])),
    "msgpack nesting": lambda: message(b"\x92\x02" + b"\x91" * 2_000_000),
    "msgpack length": lambda: message(b"\x92\x0a\xdd\xff\xff\xff\xff"),
    "invite": lambda: partial(Invite.decode, "pulse:" + "a" * 100_000_000),
    "key file": lambda: partial(read_key, Path("/dev/zero")),
}


def attempt(name: str, prepare: Callable[[], Job], must_fit: bool) -> bool:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))
    job, refusal = prepare(), ""
    began = time.process_time()
    try:
        job()
    except BadInput as error:
        refusal = str(error)
    took_s, peak_mb = time.process_time() - began, resource.getrusage(0).ru_maxrss * 1024 / 1e6
    verdict = "refused" if refusal else "fits"
    print(f"{verdict:8}{name:44}{took_s:6.2f} s{peak_mb:7,.0f} MB  {refusal[:70]}", flush=True)
    return must_fit != bool(refusal)


def main() -> None:
    failed = []
    for trials, must_fit in ((FITS, True), (REFUSED, False)):
        for name, prepare in trials.items():
            if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
                continue
            with tempfile.TemporaryDirectory() as tmp:
                if not (child := os.fork()):
                    try:
                        os.chdir(tmp)
                        os._exit(not attempt(name, prepare, must_fit))
                    except BaseException:
                        traceback.print_exc()
                        os._exit(1)
                if os.waitpid(child, 0)[1]:
                    failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
