import json

import numpy as np
import pytest

from pulse_p2p.codec.explain import explain
from pulse_p2p.codec.patch import Patch
from pulse_p2p.codec.standalone import diff_checkpoints
from pulse_p2p.errors import BadInput
from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import Home
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.dtypes import DTYPES
from tests.checkpoints import training, write_folder
from tests.commands import cli, refusal


def differing(old, new):
    word = f"u{DTYPES[old[0]].word_bytes}"
    return int((np.frombuffer(old[2], word) != np.frombuffer(new[2], word)).sum())


def make_patch(root, old, new):
    pair = [Checkpoint(write_folder(root / n, t)) for n, t in (("old", old), ("new", new))]
    diff_checkpoints(*pair, root / "patch")
    return pair


@pytest.fixture
def update():
    steps = training()
    return next(steps), next(steps)


def test_a_patch_and_its_version_count_each_tensors_changes(update, tmp_path):
    old, new = update
    home = Home.create(tmp_path / "home", [])
    for checkpoint in make_patch(tmp_path, old, new):
        publish(home, checkpoint, step=7)
    of_patch = json.loads(cli("inspect", tmp_path / "patch", "--json"))
    of_version = json.loads(cli("inspect", "--home", home.path, "--json"))
    counts = {name: differing(old[name], new[name]) for name in old}
    assert {tensor["name"]: tensor["changed"] for tensor in of_patch["tensors"]} == counts
    assert of_patch["size_bytes"] == (tmp_path / "patch").stat().st_size
    assert 0 < sum(t["cost_bytes"] for t in of_patch["tensors"]) < of_patch["size_bytes"]
    assert of_version == of_patch | {"version": 1, "step": 7, "removed": []}

    of_base = json.loads(cli("inspect", 0, "--home", home.path, "--json"))
    assert (of_base["old_weights_id"], of_base["changed"]) == (None, 100_007)
    assert "version 9 is not held" in refusal("inspect", 9, "--home", home.path)


def test_the_table_puts_the_dearest_first_and_keeps_names_as_text(update, tmp_path):
    old, new = update
    make_patch(tmp_path, old | {"gone": old["norm"]}, new | {"\x1b[2Jnew": old["mlp"]})
    text = cli("inspect", tmp_path / "patch", "--old", tmp_path / "old")
    summary, table = text.split("\n\n")
    assert "removed    gone" in summary
    assert table.splitlines()[1].split()[:5] == [
        "\\x1b[2Jnew",
        "BF16",
        "50000",
        "50,000",
        "100.00%",
    ]
    assert "\x1b" not in text


@pytest.mark.parametrize("dtype", ["BF16", "F16", "F32", "F64", "F8_E4M3", "I8", "I32"])
@pytest.mark.parametrize("count", [1, 255, 256, 257, 3000, 50_000])
def test_a_count_read_from_a_record_is_right_or_absent(tmp_path, dtype, count):
    rng, word = np.random.default_rng(count), f"<u{DTYPES[dtype].word_bytes}"
    before = np.frombuffer(rng.bytes(50_000 * DTYPES[dtype].word_bytes), word)
    after = before.copy()
    after[rng.permutation(50_000)[:count]] += 1
    old, new = make_patch(
        tmp_path, *({"w": (dtype, [50_000], a.tobytes())} for a in (before, after))
    )
    patch = Patch(tmp_path / "patch")
    may_be_absent = dtype in ("F64", "I32") or count == 50_000
    assert explain(patch).changed in ((count, None) if may_be_absent else (count,))
    assert explain(patch, old).changed == count
    with pytest.raises(BadInput):
        explain(patch, new)


def test_what_is_not_a_patch_is_refused(tmp_path):
    assert "neither a patch file nor a version" in refusal("inspect", tmp_path)
    assert "not a pulse-p2p patch" in refusal("inspect", __file__)
