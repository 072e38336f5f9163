import json
import subprocess

import numpy as np
import pytest

from pulse_p2p.store.home import Home
from tests.checkpoints import CONFIG, contents, training, write_folder
from tests.processes import COMMAND, PATIENCE_S, cli, refusal, run


@pytest.fixture
def home(tmp_path):
    return Home.create(tmp_path / "home", []).path


def test_fp32_masters_get_a_hint_and_the_cast_needs_no_torch(home, tmp_path, monkeypatch):
    values = np.array([1, -2.5, 1 + 2**-8, 1 + 3 * 2**-8], "<f4")  # the last two are ties
    files = {"config.json": b'{"torch_dtype": "float32"}', "optimizer.pt": b""}
    folder = write_folder(tmp_path / "masters", {"w": ("F32", [4], values.tobytes())}, files=files)
    (tmp_path / "torch.py").write_text("raise ImportError")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    cast, plain = (run("publish", folder, "--home", home, *f) for f in (["--dtype", "bf16"], []))
    assert cast.stderr == "skipped: optimizer.pt\n"
    assert "--dtype bf16" in plain.stderr
    cli("checkout", 0, "--home", home, "-o", tmp_path / "out")
    out = contents(tmp_path / "out")
    assert out["config.json"] == b'{"torch_dtype": "bfloat16"}'
    assert out["model.safetensors"].endswith(bytes.fromhex("803f 20c0 803f 823f"))


def test_a_watcher_publishes_until_it_is_stopped_and_has_the_home_to_itself(home, tmp_path):
    out, weights = tmp_path / "out", training(2000)
    flags = ["publish", "--watch", out, "--home", home, "--json"]
    with subprocess.Popen([*COMMAND, *flags], stdout=subprocess.PIPE) as watcher:
        try:
            for version, step in enumerate((5, 10)):
                folder = write_folder(out / f"checkpoint-{step}", next(weights))
                (folder / "trainer_state.json").write_text("{}")
                event = json.loads(watcher.stdout.readline())
                assert (event["event"], event["version"]) == ("published", version)
                assert event["step"] == step
            assert "another `publish --watch`" in refusal(*flags)
        finally:
            watcher.terminate()
        assert watcher.wait(PATIENCE_S) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "either a CHECKPOINT or --watch"),
        (["--watch", "out", "--step", "1"], "leave out --step"),
        (["--watch", __file__], "not a folder"),
        (["folder", "--dtype", "fp8"], "'bf16'"),
    ],
)
def test_flags_that_make_no_sense_are_refused(home, flags, cause):
    assert cause in refusal("publish", "--home", home, *flags)


def test_weights_alone_get_the_config_and_tokenizer_that_they_lack(home, tmp_path):
    weights = training(2000)
    model = write_folder(tmp_path / "model", next(weights), shards=2)
    own = {"config.json": b'{"model_type": "own"}'}
    for step, files in enumerate([{}, own]):
        bare = write_folder(tmp_path / f"step_{step}", next(weights), files=files)
        cli("publish", bare, "--config", model, "--home", home)
        cli("checkout", step, "--home", home, "-o", out := tmp_path / f"out-{step}")
        assert contents(out) == CONFIG | contents(bare)
    assert "config.json" in refusal(
        "publish", bare, "--config", tmp_path / "step_0", "--home", home
    )
