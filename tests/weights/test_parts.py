"""Checkpoints that are more than one model in one folder, and formats that we cannot read."""

import json

import pytest

from pulse_p2p.errors import BadInput
from pulse_p2p.store.home import Home
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.parts import extra_tensors
from tests.checkpoints import CONFIG, contents, training, write_folder, write_parts, write_shard
from tests.commands import cli, refusal

TENSORS, OTHERS = next(training(2000)), next(training(2000, seed=1))
HEAD = {"v_head.weight": ("F32", [2], bytes(8))}
KINDS = ["value head", "modules", "pipeline"]


def publish_all(home, folders, *flags):
    cli("init", "--home", home)
    for folder in folders:
        cli("publish", folder, "--home", home, *flags)
    return Home(home).require()


@pytest.mark.parametrize("kind", KINDS)
def test_every_part_checks_out_and_only_the_trained_one_costs_bytes(tmp_path, kind):
    folders = write_parts(tmp_path, kind, 3)
    head = publish_all(home := tmp_path / "home", folders)
    assert head.patch.size_bytes < head.model_bytes / 50
    for version, folder in enumerate(folders):
        cli("checkout", version, "--home", home, "-o", tmp_path / f"out{version}")
        assert contents(tmp_path / f"out{version}") == contents(folder)
    changes = json.loads(cli("inspect", "--home", home, "--json"))["tensors"]
    assert 0 < sum(tensor["cost_bytes"] > 0 for tensor in changes) <= 3 < len(changes)
    cli("diff", folders[0], folders[2], "-o", tmp_path / "patch")
    cli("apply", folders[0], tmp_path / "patch", "-o", tmp_path / "applied")
    assert contents(tmp_path / "applied") == contents(folders[2])


def test_a_cast_keeps_each_tensor_in_its_part(tmp_path):
    folder = write_folder(tmp_path / "model", TENSORS)
    for name in ("2_Dense", "3_Dense"):
        write_folder(folder / name, {"a": HEAD["v_head.weight"], "b": ("U8", [1], b"x")}, shards=2)
    publish_all(tmp_path / "home", [folder], "--dtype", "bf16")
    cli("checkout", "--home", tmp_path / "home", "-o", tmp_path / "out")
    extra = extra_tensors(Checkpoint(tmp_path / "out").files)
    assert {(t.name, t.dtype) for t in extra} == {
        (f"{n}_Dense/model/{name}", dtype)
        for n in "23"
        for name, dtype in (("a", "BF16"), ("b", "U8"))
    }


def test_copies_and_a_trainers_leavings_stay_out(tmp_path):
    folder = write_folder(tmp_path / "model", TENSORS)
    write_shard(folder / "value_head.safetensors", HEAD)
    write_shard(folder / "backup.safetensors", OTHERS)
    write_shard(folder / "ema.safetensors", {f"module.{n}": t for n, t in OTHERS.items()})
    write_shard(folder / "optimizer.safetensors", {"state.0": HEAD["v_head.weight"]})
    for name, tensors in {"checkpoint-500": HEAD, ".git": HEAD, "best": OTHERS}.items():
        write_folder(folder / name, tensors)
    write_folder(folder / "best" / "projector", HEAD)
    (folder / "2026_01_Logs").mkdir()
    (folder / "2026_01_Logs" / "prompts.json").write_text("private")
    (folder / "latest").symlink_to(".")
    checkpoint = Checkpoint(folder)
    assert set(checkpoint.files) == {*CONFIG, "model.safetensors", "value_head.safetensors"}
    assert set(checkpoint.skipped) == {p.name for p in folder.iterdir()} - set(checkpoint.files)


def test_include_overrules_the_choice_either_way(tmp_path):
    folder = write_folder(tmp_path / "model", TENSORS)
    write_shard(folder / "value_head.safetensors", HEAD)
    write_folder(folder / "critic", OTHERS)
    publish_all(tmp_path / "home", [folder], "--include", "critic/*", "--include", "!value_*")
    cli("checkout", "--home", tmp_path / "home", "-o", tmp_path / "out")
    (folder / "value_head.safetensors").unlink()
    assert contents(tmp_path / "out") == contents(folder)


def test_a_tokenizer_with_a_version_suffix_is_data(tmp_path):
    folder = write_folder(tmp_path / "model", TENSORS, files={"tokenizer.model.v3": b"\n\x0e"})
    publish_all(tmp_path / "home", [folder])
    cli("checkout", "--home", tmp_path / "home", "-o", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(folder)


@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors"])
def test_a_subfolders_shard_map_cannot_lead_out_of_it(tmp_path, name):
    folder = write_folder(tmp_path / "model", TENSORS)
    (folder / "2_Dense").mkdir()
    shard_map = folder / "2_Dense" / "model.safetensors.index.json"
    shard_map.write_text(json.dumps({"weight_map": {"embed": name}}))
    for whole in (False, True):
        with pytest.raises(BadInput, match=shard_map.name):
            Checkpoint(folder, whole=whole)


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["model-Q4_K_M.gguf"], ["GGUF", "gguf_file="]),
        (["__0_0.distcp", ".metadata"], ["distributed checkpoint", "merge-weights"]),
        (["model_world_size_8_rank_0.pt", "optim_world_size_8_rank_0.pt"], ["verl", "hf_model"]),
        (["actor/model_world_size_8_rank_0.pt"], ["verl.model_merger"]),
    ],
)
def test_another_format_is_named_with_the_way_to_convert_it(tmp_path, names, advice):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"GGUF\x03\x00\x00\x00" + bytes(100))
    for path in (tmp_path, tmp_path / names[0]):
        assert all(words in refusal("hash", path) for words in advice)
