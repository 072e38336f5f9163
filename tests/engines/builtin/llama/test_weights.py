import copy

import pytest
import torch
from safetensors.torch import save_file

from pulse_p2p.engines.builtin.llama import library, weights
from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.weights.precision import Precision
from tests.devices import DEVICES
from tests.engines.builtin.llama.families import FAMILIES, wide
from tests.engines.builtin.llama.running import Running, errors, true_logits
from tests.model.models import Training

pytestmark = pytest.mark.slow


def skip_unless_built_for(device):
    if device != "cpu" and not library.devices():
        pytest.skip("this build of llama.cpp has no accelerator")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_logits_of_transformers(tmp_path, family, device):
    skip_unless_built_for(device)
    training = Training(tmp_path, FAMILIES[family](dtype=torch.float32))
    running = Running(training.home, training.publish(), device=device)
    found = errors(running.logits(), true_logits(training.model))
    # Its keys and values are in FP16. That may flip a rare token's choice of experts.
    assert found.median() < 0.003 and found.quantile(0.9) < 0.01


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("family", FAMILIES)
def test_after_steps_the_weights_are_those_of_a_fresh_start(tmp_path, family, precision):
    training = Training(tmp_path, FAMILIES[family]())
    running = Running(training.home, first := training.publish(), precision)
    model, at_first = running.live.model.loaded, running.tensors()
    for share in (0.002, 0.02, 1, 0.002):
        running.move_to(last := training.publish(share=share))
    assert running.live.model.loaded is model
    assert running.tensors() == Running(training.home, last, precision).tensors() != at_first
    found = errors(running.logits(), true_logits(copy.deepcopy(training.model).float()))
    assert found.median() < {Precision.FULL: 0.03, Precision.EIGHT_BIT: 0.1}[precision]
    running.move_to(first)
    assert running.tensors() == at_first


@pytest.mark.parametrize("precision", Precision)
def test_weights_that_the_host_cannot_address_are_written_too(tmp_path, monkeypatch, precision):
    training = Training(tmp_path, FAMILIES["qwen3-mixture"]())
    first, second = training.publish(), training.publish(share=0.002)
    expected = Running(training.home, second, precision).logits()
    monkeypatch.setattr(library, "_is_host", lambda buffer: False)
    running = Running(training.home, first, precision)
    running.move_to(second)
    assert torch.equal(running.logits(), expected)


def test_a_tied_head_gets_its_own_tensor_where_llama_cpp_would_copy_it(tmp_path, monkeypatch):
    training = Training(tmp_path, FAMILIES["llama"]())
    first, second = training.publish(), training.publish()
    expected = Running(training.home, second).logits()
    monkeypatch.setattr(library, "shares_tied_head", lambda: False)
    running = Running(training.home, first)
    running.move_to(second)
    assert torch.equal(running.logits(), expected)


@pytest.mark.parametrize(
    "family", [name for name in FAMILIES if "mix" in name or "pictures" in name]
)
def test_a_trainers_live_names_give_the_same_model_as_the_saved_ones(tmp_path, family):
    def save_live(folder):
        state = {name: each.clone() for name, each in training.model.state_dict().items()}
        save_file(state, folder / "model.safetensors")

    training = Training(tmp_path, FAMILIES[family]())
    saved, live = training.publish(), training.publish(save_live, share=0)
    assert torch.equal(*(Running(training.home, each).logits() for each in (saved, live)))


def test_fp16_weights_stay_in_fp16(tmp_path):
    training = Training(tmp_path, wide(dtype=torch.float16))
    running = Running(training.home, training.publish())
    head = running.tensors()["output.weight"]
    assert head == training.model.lm_head.weight.detach().numpy().tobytes()
    assert errors(running.logits(), true_logits(training.model.float())).median() < 0.005


def test_a_commit_that_fails_leaves_the_version_before(tmp_path, monkeypatch):
    def fail_once(*arguments):
        monkeypatch.undo()
        raise MemoryError

    training = Training(tmp_path, wide())
    running = Running(training.home, first := training.publish())
    before, second = running.tensors(), training.publish(share=1)
    monkeypatch.setattr(weights, "_store_all", fail_once)
    with pytest.raises(MemoryError):
        running.move_to(second)
    assert (running.live.manifest, running.tensors()) == (first, before)
    running.move_to(second)
    assert running.tensors() == Running(training.home, second).tensors()


def test_if_a_larger_model_does_not_fit_the_old_one_returns(tmp_path, monkeypatch):
    def refuse(*arguments):
        monkeypatch.undo()
        raise Unavailable("out of memory")

    training = Training(tmp_path, wide())
    running = Running(training.home, first := training.publish())
    before, training.model = running.tensors(), wide(num_hidden_layers=3)
    larger = training.publish()
    monkeypatch.setattr(library, "Model", refuse)
    with pytest.raises(Unavailable):
        running.move_to(larger)
    assert (running.live.manifest, running.tensors()) == (first, before)
    running.move_to(larger)
    assert "blk.2.attn_q.weight" in running.tensors()


def test_weights_that_disagree_with_their_config_get_one_line(tmp_path):
    training = Training(tmp_path, wide())
    training.model.config.intermediate_size = 128
    with pytest.raises(Unavailable, match=r"^llama.cpp could not load the model: .*wrong shape.*$"):
        Running(training.home, training.publish())


def test_a_device_that_this_build_lacks_is_named():
    with pytest.raises(BadInput, match="has no device 'tpu'; it has cpu"):
        library.usable_device("tpu")
