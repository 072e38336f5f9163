import json
from itertools import permutations

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pulse_p2p.weights.cast import AsBf16, Matched, main_float, to_bf16
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.export import export
from pulse_p2p.weights.snapshot import hash_blocks
from tests.checkpoints import contents, write_chain
from tests.publishing.models import bits, logits, saved, tiny


def cast(path, out, keep=()):
    snapshot = AsBf16(Checkpoint(path), keep)
    export(snapshot, hash_blocks(snapshot).weights_id, out)
    return out


def test_every_kind_of_rounding_matches_torch():
    low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | low).ravel().view(np.float32)
    ours, is_nan = to_bf16(values), np.isnan(values)
    theirs = torch.from_numpy(values).bfloat16().view(torch.uint16).numpy()
    assert np.array_equal(ours[~is_nan], theirs[~is_nan])
    assert set(ours[is_nan]) == {0x7FC0}  # torch's own NaN varies with the code path


def test_floats_of_any_width_are_cast_and_the_rest_are_left(tmp_path):
    masters = {
        "several blocks": torch.randn(700_001),
        "double": torch.randn(140_001, dtype=torch.float64),
        "half": torch.randn(5, 3).half(),
        "scalar": torch.tensor(0.1),
        "empty": torch.empty(0, 3),
    }
    kept = {
        "proj.weight": torch.randn(4, 4).to(torch.float8_e4m3fn),
        "proj.weight_scale_inv": torch.rand(3),
        "proj.input_scale": torch.rand(()),
        "mixer.A_log": torch.rand(3),
        "steps": torch.arange(3),
        "router.weight": torch.rand(3),
    }
    save_file(masters | kept, tmp_path / "model.safetensors")
    out = cast(tmp_path / "model.safetensors", tmp_path / "out", keep=["router.*"])
    assert bits(out) == bits(kept | {name: tensor.bfloat16() for name, tensor in masters.items()})


@pytest.mark.parametrize(("old", "new"), [*permutations(["bfloat16", "float16", "float32"], 2)])
def test_an_origin_takes_the_names_and_types_of_its_run_as_torch_would_cast(tmp_path, old, new):
    weight = torch.randn(600_001).to(getattr(torch, old))
    origin = {"h.weight": weight, "grown": torch.zeros(2), "ids": torch.arange(2)}
    run = {"transformer.h.weight": weight.to(getattr(torch, new))}
    save_file(origin, tmp_path / "origin")
    save_file(run, tmp_path / "run")
    save_file(run | {"grown": torch.zeros(3), "ids": torch.zeros(2)}, tmp_path / "more")
    matched = Matched(Checkpoint(tmp_path / "origin"), Checkpoint(tmp_path / "more").layout)
    assert hash_blocks(matched).weights_id == hash_blocks(Checkpoint(tmp_path / "run")).weights_id


def test_a_sharded_folder_loads_as_the_models_own_bf16_save(tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path / "masters", max_shard_size="10kB")
    out, own = cast(tmp_path / "masters", tmp_path / "out"), saved(model, tmp_path / "own")
    assert contents(out).keys() == contents(tmp_path / "masters").keys()
    assert contents(out)["config.json"] == contents(own)["config.json"]
    assert torch.equal(logits(out), logits(own))
    index = json.loads((out / "model.safetensors.index.json").read_text())
    sizes = [tensor.nbytes for tensor in load_file(own / "model.safetensors").values()]
    assert index["metadata"]["total_size"] == sum(sizes)


def test_a_bf16_folder_is_left_byte_for_byte(tmp_path):
    (folder,) = write_chain(tmp_path, 1, shards=2)
    assert contents(cast(folder, tmp_path / "out")) == contents(folder)
    assert main_float(Checkpoint(folder).layout) == "BF16"
