"""Folders as users really have them, and files that are damaged or hostile."""

import json
import os

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

from pulse_p2p.errors import BadInput, Incomplete
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.export import export
from pulse_p2p.weights.files import make_shards
from pulse_p2p.weights.snapshot import InMemory, hash_blocks
from pulse_p2p.weights.table import Layout, Tensor
from tests.checkpoints import CONFIG, contents, training, write_folder, write_shard

TENSORS, OTHERS = next(training(2000)), next(training(2000, seed=1))
INDEX = "model.safetensors.index.json"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def id_of(path):
    return hash_blocks(Checkpoint(path)).weights_id


@pytest.fixture
def plain(tmp_path):
    return write_folder(tmp_path / "plain", TENSORS)


@pytest.fixture
def sharded(tmp_path):
    return write_folder(tmp_path / "sharded", TENSORS, shards=2)


def test_sharding_and_order_do_not_affect_the_id(plain, sharded, tmp_path):
    backwards = write_shard(tmp_path / "one.safetensors", dict(reversed(TENSORS.items())))
    assert id_of(plain) == id_of(sharded) == id_of(backwards)
    assert id_of(plain) != id_of(write_folder(tmp_path / "others", OTHERS))


@pytest.mark.parametrize("old_shards_remain", [True, False])
def test_a_single_file_wins_over_an_index_as_in_transformers(plain, tmp_path, old_shards_remain):
    folder = write_folder(tmp_path / "both", OTHERS, shards=2)
    write_shard(folder / "model.safetensors", TENSORS)
    for name in () if old_shards_remain else SHARDS:
        (folder / name).unlink()
    assert id_of(folder) == id_of(plain)
    assert Checkpoint(folder).skipped == [*(SHARDS if old_shards_remain else ()), INDEX]


def test_a_second_set_of_weights_is_named_as_skipped(plain, sharded):
    write_shard(sharded / "consolidated.safetensors", OTHERS)
    write_shard(sharded / "model.fp16.safetensors", OTHERS)
    assert id_of(sharded) == id_of(plain)
    assert Checkpoint(sharded).skipped == ["consolidated.safetensors", "model.fp16.safetensors"]


def test_the_config_may_name_the_weights(plain, tmp_path):
    files = {"config.json": b'{"transformers_weights": "mine.safetensors"}'}
    folder = write_folder(tmp_path / "named", OTHERS, files=files)
    write_shard(folder / "mine.safetensors", TENSORS)
    assert id_of(folder) == id_of(plain)


def test_two_unnamed_sets_of_weights_are_ambiguous(tmp_path):
    write_shard(tmp_path / "best.safetensors", TENSORS)
    write_shard(tmp_path / "last.safetensors", OTHERS)
    with pytest.raises(BadInput, match=r"both best.safetensors and last.safetensors hold"):
        Checkpoint(tmp_path)


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4000\n"


@pytest.mark.parametrize(
    ("name", "spoil", "cause"),
    [
        (SHARDS[1], None, "missing"),
        (INDEX, None, "numbered shards but no"),
        (SHARDS[1], lambda data: data[:-1], "cut short"),
        (SHARDS[1], lambda data: data[:20], "cut short within its header"),
        (SHARDS[1], lambda _: b"", "cut short"),
        (SHARDS[0], lambda _: LFS, "git lfs pull"),
        ("tokenizer.json", lambda _: LFS, "git lfs pull"),
        (INDEX, lambda data: data.replace(b'"mlp"', b'"gone"'), "'gone', which no shard holds"),
    ],
)
def test_a_part_that_may_yet_come_is_named(sharded, name, spoil, cause):
    data = (sharded / name).read_bytes()
    (sharded / name).unlink()
    if spoil:
        (sharded / name).write_bytes(spoil(data))
    with pytest.raises(Incomplete, match=cause) as refusal:
        Checkpoint(sharded)
    assert name in str(refusal.value)


def test_a_cache_snapshot_with_an_odd_path_reads_as_a_plain_folder(sharded, tmp_path):
    snapshot = tmp_path / "modèles [à moi]" / "snapshots"
    snapshot.mkdir(parents=True)
    for file in sharded.iterdir():
        (snapshot / file.name).symlink_to(f"../../sharded/{file.name}")
    out = tmp_path / "sortie é"
    export(Checkpoint(snapshot), id_of(sharded), out)
    assert contents(out) == contents(sharded)
    assert not any(path.is_symlink() for path in out.iterdir())
    (sharded / SHARDS[0]).unlink()
    with pytest.raises(Incomplete, match=f"{SHARDS[0]} is missing"):
        Checkpoint(snapshot)


def test_a_trainers_other_files_are_skipped_unless_included(plain):
    others = [".env", "modeling.py", "optimizer.pt", "pytorch_model.bin", "rng_state.pth"]
    others += ["tf_model.h5", "trainer_state.json", "training_args.bin"]
    for name in others:
        (plain / name).write_text("secret")
    (plain / "onnx").mkdir()
    (plain / "onnx" / "config.json").write_text("{}")
    os.mkfifo(plain / "pipe.json")
    checkpoint = Checkpoint(plain)
    assert set(checkpoint.files) == {*CONFIG, "model.safetensors"}
    assert checkpoint.skipped == sorted([*others, "onnx", "pipe.json"])
    assert Checkpoint(plain, ["*.py"]).files.keys() - checkpoint.files.keys() == {"modeling.py"}
    with pytest.raises(BadInput, match="neither a file nor a folder"):
        Checkpoint(plain / "pipe.json")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "adapter_model.bin"])
def test_a_pickle_gets_a_message_on_how_to_convert_it(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04\x00\x00\x08\x08" + bytes(100))
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(BadInput, match=r"pickle.*save_pretrained"):
            Checkpoint(path)


def test_an_adapter_in_safetensors_just_works(tmp_path, plain):
    folder = tmp_path / "adapter"
    folder.mkdir()
    for place in (folder, plain):
        write_shard(place / "adapter_model.safetensors", OTHERS)
        (place / "adapter_config.json").write_text('{"r": 8}')
    export(Checkpoint(folder), id_of(folder), tmp_path / "out")
    assert contents(tmp_path / "out") == contents(folder)
    assert Checkpoint(plain).skipped == ["adapter_config.json", "adapter_model.safetensors"]


def test_a_delta_folder_does_not_pass_for_weights(sharded):
    index = json.loads((sharded / INDEX).read_text()) | {"metadata": {"delta_encoding": "xor"}}
    (sharded / INDEX).write_text(json.dumps(index))
    with pytest.raises(BadInput, match="a delta"):
        Checkpoint(sharded)


def test_a_change_during_the_read_is_noticed(plain):
    checkpoint = Checkpoint(plain)
    write_shard(plain / "new", OTHERS).replace(plain / "model.safetensors")
    with pytest.raises(Incomplete, match="changed while it was being read"):
        hash_blocks(checkpoint)


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


BAD_HEADERS = {
    "not JSON": b"{'a': 1}",
    "not UTF-8": b'{"\xff": 1}',
    "not an object": b"[]",
    "deeply nested": b'{"a":' + b"[" * 100_000,
    "deeply nested metadata": b'{"__metadata__":' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    "no entry": {"a": 4},
    "no dtype": {"a": {"shape": [4], "data_offsets": [0, 4]}},
    "unknown dtype": {"a": entry("F128")},
    "negative size": {"a": entry(shape=[-2, -2])},
    "fractional size": {"a": entry(shape=[4.5])},
    "overflowing size": {"a": entry(shape=[2**62, 4])},
    "exabytes": {"a": entry(shape=[2**60], offsets=[0, 2**60])},
    "half a byte": {"a": entry("F4", [7])},
    "wrong size": {"a": entry("F32")},
    "backwards": {"a": entry(offsets=[4, 0])},
    "before the start": {"a": entry(offsets=[-4, 0])},
    "past the end": {"a": entry(shape=[8], offsets=[0, 8])},
    "a gap": {"a": entry(shape=[2], offsets=[2, 4])},
    "an overlap": {"a": entry(), "b": entry()},
    "trailing bytes": {"a": entry(shape=[2], offsets=[0, 2])},
    "bad metadata": {"__metadata__": {"step": 1}, "a": entry()},
}


@pytest.mark.parametrize("kind", BAD_HEADERS)
def test_a_header_that_safetensors_refuses_is_refused(tmp_path, kind):
    header = BAD_HEADERS[kind]
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    data = len(text).to_bytes(8, "little") + text + bytes(4)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)
    (tmp_path / "bad.safetensors").write_bytes(data)
    with pytest.raises(BadInput):
        Checkpoint(tmp_path / "bad.safetensors")


def test_any_flipped_header_bit_is_refused_or_read_as_safetensors_reads_it(tmp_path):
    path = write_shard(tmp_path / "a.safetensors", {"w": ("F16", [2, 1], b"abcd")})
    good = path.read_bytes()
    for position in range(8 * (len(good) - 4)):
        data = bytearray(good)
        data[position // 8] ^= 1 << position % 8
        path.write_bytes(data)
        try:
            expected = [
                (n, t["dtype"], t["shape"]) for n, t in safetensors.deserialize(bytes(data))
            ]
        except safetensors.SafetensorError:
            expected = None
        try:
            found = [(t.name, t.dtype, list(t.shape)) for t in Checkpoint(path).layout.tensors]
        except BadInput:
            found = None
        assert found == expected, data


@pytest.mark.parametrize(
    "index",
    [
        b"",
        b"[]",
        b"[" * 100_000,
        b'{"weight_map": []}',
        b'{"weight_map": {}}',
        b'{"weight_map": {"a": 1}}',
        b'{"weight_map": {"a": "config.json"}}',
        b'{"weight_map": {"embed": "../plain/model.safetensors"}}',
        b'{"weight_map": {"embed": "\\u0000"}}',
    ],
    ids=lambda index: repr(index[:50]),
)
def test_a_bad_index_is_refused(plain, sharded, index):
    (sharded / INDEX).write_bytes(index)
    with pytest.raises(BadInput, match=INDEX):
        Checkpoint(sharded)


def test_safetensors_reads_what_we_write_and_we_read_what_it_writes(tmp_path):
    arrays = {
        "odd é": np.arange(3, dtype="u1"),
        "wide": np.arange(6.0).reshape(2, 3),
        "scalar": np.array(1, "f2"),
        "empty": np.empty((0, 2), "i4"),
    }
    save_file(arrays, tmp_path / "theirs.safetensors")
    theirs = Checkpoint(tmp_path / "theirs.safetensors")
    raw = {t: arrays[t.name].reshape(-1).view("u1") for t in theirs.layout.tensors}
    ours = InMemory(raw, make_shards(theirs.layout, shard_bytes=16))
    export(ours, hash_blocks(theirs).weights_id, tmp_path / "ours")
    shards = list((tmp_path / "ours").glob("*.safetensors"))
    loaded = {name: array for shard in shards for name, array in load_file(shard).items()}
    assert len(shards) > 1
    np.testing.assert_equal(loaded, arrays)


def test_a_layout_past_the_limits_is_refused_before_it_is_listed():
    with pytest.raises(BadInput, match="a model may have"):
        Layout([Tensor("a", "U8", (2**60,))])
