"""The real huggingface_hub client, against a stand-in for the Hub on loopback."""

import pytest

from pulse_p2p.errors import BadInput
from pulse_p2p.net.hub import locate
from tests.checkpoints import contents, write_chain
from tests.hubs import COMMIT, serving_hub
from tests.processes import cli, refusal, run

CLUTTER = ["pytorch_model.bin", "tf_model.h5", "onnx/config.json", "consolidated.safetensors"]


@pytest.fixture
def hub(tmp_path):
    (folder,) = write_chain(tmp_path, 1, shards=2, weights=2000)
    files = contents(folder) | {name: name.encode() for name in CLUTTER}
    files["q4/model.safetensors"] = files["model-00001-of-00002.safetensors"]
    with serving_hub(files, tmp_path / "cache") as server:
        server.folder = folder
        yield server


def test_a_model_id_fetches_only_its_checkpoint_and_says_when_it_is_the_caches(hub):
    weights_id = cli("hash", "lab/toy", env=hub.env)
    assert weights_id == cli("hash", hub.folder)
    assert hub.asked == contents(hub.folder).keys()

    env = hub.env | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    hub.commit, hub.answers = "d1" * 20, 1  # it names a new commit, and then fails
    assert "cannot download lab/toy" in refusal("hash", "lab/toy", env=env)
    done = run("hash", "lab/toy@main", env=env)
    assert done.stdout.strip() == weights_id
    (line,) = done.stderr.splitlines()
    assert f"cached commit {COMMIT[:12]}" in line
    assert "429" in line


def test_a_model_with_only_a_pickle_is_refused_before_it_is_downloaded(hub):
    hub.files = {"config.json": b"{}", "pytorch_model.bin": b"PK"}
    env = hub.env | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    assert "save_pretrained" in refusal("hash", "lab/toy", env=env)
    assert hub.asked == {"config.json"}


@pytest.mark.parametrize("setting", [{}, {"HF_HUB_OFFLINE": "1"}])
def test_a_mistyped_path_that_looks_like_an_id_does_not_exist(hub, setting):
    assert "rnus/step_1 does not exist" in refusal("hash", "rnus/step_1", env=hub.env | setting)


@pytest.mark.parametrize(
    "name", ["step_9", "runs/step_9", "./lab/toy", "a/b/c", "lab/toy.safetensors", "lab/toy/"]
)
def test_what_is_plainly_a_path_is_never_looked_up(tmp_path, monkeypatch, name):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.HfApi", lambda: pytest.fail("the Hub was asked"))
    with pytest.raises(BadInput, match=f"^{name} does not exist"):
        locate(name)


def test_a_folder_wins_over_an_id(tmp_path, monkeypatch):
    (tmp_path / "lab" / "toy").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert locate("lab/toy").resolve() == tmp_path / "lab" / "toy"
