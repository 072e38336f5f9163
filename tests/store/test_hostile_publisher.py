"""Versions that are validly signed, by someone who means harm."""

import json
import pickle

import msgspec
import numpy as np
import pytest

from pulse_p2p.codec import patch
from pulse_p2p.engines.folders import Folders, claimed
from pulse_p2p.errors import BadInput
from pulse_p2p.owner import publish
from pulse_p2p.protocols.records.signed import sign
from pulse_p2p.store import base
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import checkout
from pulse_p2p.weights.snapshot import InMemory
from pulse_p2p.weights.table import Tensor
from tests.checkpoints import contents

ARRAYS = {Tensor("w", "U8", (4,)): np.arange(4, dtype=np.uint8)}


def header(length=None, **tensors):
    entries = {n: {"dtype": "U8", "shape": s, "data_offsets": o} for n, (s, o) in tensors.items()}
    text = json.dumps(entries).encode()
    return (length or len(text)).to_bytes(8, "little") + text


def index_naming(name):
    return json.dumps({"weight_map": {"w": name}}).encode()


SHARD, SOUND = "model.safetensors", header(w=([4], [0, 4]))
CODE = {
    "python": {"modeling_x.py": b"import os"},
    "python in a folder": {"custom_generate/generate.py": b"import os"},
    "pickle": {"pytorch_model.bin": pickle.dumps(1)},
    "pickle named as data": {"tokenizer.model": pickle.dumps(1)},
    "library": {"x.so": b""},
    "hidden": {".vscode/tasks.json": b"{}"},
    "capitals": {"X.PY": b""},
}
NEVER = {
    "parent": {"../escaped.json": b"{}"},
    "deep parent": {"a/../../../escaped.json": b"{}"},
    "absolute": {"/proc/self/cwd/escaped.json": b"{}"},
    "backslash": {"..\\escaped.json": b"{}"},
    "terminal escape": {"\x1b[2J.json": b"{}"},
    "nul": {"x.py\0.json": b"{}"},
    "file as folder": {"a.json": b"{}", "a.json/b.json": b"{}"},
    "twins": {"a.json": b"{}", "A.json": b"[]"},
    "index leading out": {f"{SHARD}.index.json": index_naming("../other.safetensors")},
    "index leading to text": {"pytorch_model.bin.index.json": index_naming("a.txt"), "a.txt": b"."},
    "too many": {f"{n}.txt": b"" for n in range(10_001)},
    "far offset": {SHARD: header(w=([4], [2**40, 2**40 + 4]))},
    "negative offset": {SHARD: header(w=([4], [-4, 0]))},
    "overlap": {SHARD: header(w=([4], [0, 4]), v=([4], [0, 4]))},
    "other shape": {SHARD: header(w=([2**50], [0, 2**50]))},
    "missing tensor": {SHARD: header()},
    "wrong length": {SHARD: header(9, w=([4], [0, 4]))},
    "shard that is a pickle": {"adapter_model.safetensors": pickle.dumps(1)},
}


@pytest.fixture
def sign_version(tmp_path, monkeypatch):
    """Publishes files unchecked, as a base or as a patch on a sound version."""
    home = Home.create(tmp_path / "home", [])
    monkeypatch.setattr(publish, "check_files", lambda files: None)
    monkeypatch.chdir(tmp_path)

    def sign_version(files, as_patch=False, arrays=ARRAYS):
        if as_patch:
            publish.publish(home, InMemory(ARRAYS, {SHARD: SOUND}), cache=False)
        return home, publish.publish(home, InMemory(arrays, {SHARD: SOUND} | files), cache=False)

    return sign_version


def assert_refused(home, manifest, cause=None, **options):
    """By `checkout` and by a node's --out alike, with nothing written anywhere."""
    root = home.path.parent
    with pytest.raises(BadInput, match=cause) as refusal:
        checkout(home, manifest, root / "deep" / "out", **options)
    with claimed(root / "served"), pytest.raises(BadInput, match=cause):
        Folders(home, root / "served", **options).switch(manifest)
    assert str(refusal.value).isprintable()
    assert all(path.startswith("home/") for path in contents(root).keys() - {"served/.lock"})


@pytest.mark.parametrize("kind", CODE)
def test_code_and_pickles_are_written_only_if_the_volunteer_allows_it(sign_version, kind, tmp_path):
    home, manifest = sign_version(CODE[kind], as_patch=True)
    assert_refused(home, manifest, "--allow-code")
    checkout(home, manifest, tmp_path / "out", allow_code=True)
    assert contents(tmp_path / "out").items() >= CODE[kind].items()


@pytest.mark.parametrize("as_patch", [False, True], ids=["base", "patch"])
@pytest.mark.parametrize("kind", NEVER)
def test_a_hostile_file_list_or_header_writes_nothing(sign_version, kind, as_patch):
    assert_refused(*sign_version(NEVER[kind], as_patch), allow_code=True)


@pytest.mark.parametrize("field", ["weights_id", "files_id", "old_weights_id"])
def test_a_patch_that_is_not_what_its_manifest_says_writes_nothing(sign_version, field):
    home, true = sign_version({}, as_patch=True)
    lie = sign(msgspec.structs.replace(true, **{field: bytes(32)}), home.publishing_key())
    home.index.remove([true.digest], ())
    home.index.add([lie])
    assert_refused(Home(home.path), lie, "match its manifest")


@pytest.mark.parametrize("record", [b"\x00\x00abcd", b"\x02" + b"\xff" * 40, b"\x09"])
def test_a_patch_that_gives_other_weights_writes_nothing(sign_version, monkeypatch, record):
    add = patch.PatchWriter.add
    monkeypatch.setattr(patch.PatchWriter, "add", lambda writer, _: add(writer, record))
    assert_refused(*sign_version({}, as_patch=True))


@pytest.mark.parametrize(
    "tamper",
    [
        lambda table, files: (table[:-1] + b"?", files),
        lambda table, files: (table, files | {"extra.json": b"{}"}),
        lambda table, files: (table[:40], files),
        lambda table, files: (b"PULSETAB\x01\x92\xc4\x05\xdd\xff\xff\xff\xff\xc4\x00", files),
    ],
    ids=["other hashes", "other files", "cut short", "four billion tensors"],
)
def test_a_base_info_that_is_not_what_its_manifest_says_writes_nothing(
    sign_version, monkeypatch, tamper
):
    def encode(index):
        return base._BASE_INFO.dump(tamper(index.table.encode(), dict(index.files)))

    monkeypatch.setattr(base.BaseInfo, "encode", encode)
    assert_refused(*sign_version({}))
