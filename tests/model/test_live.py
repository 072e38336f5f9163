import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pulse_p2p.errors import BadInput
from pulse_p2p.model import binding
from pulse_p2p.model.live import LiveModel
from pulse_p2p.model.loading import Recipe
from pulse_p2p.store.home import Home
from tests.model.models import Training, load, tiny, tiny_vision

CPU = Recipe(torch.device("cpu"))


def assert_holds(live, expected):
    torch.testing.assert_close(live.model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def visit(live, training, *numbers):
    versions = Home(training.home).ledger.line
    for number in numbers:
        live.move_to(versions[number])
        assert live.manifest == versions[number]
        assert_holds(live, load(training.folders[number]))


def test_it_has_each_versions_bits_in_any_order_and_goes_back_without_the_store(tmp_path):
    training = Training(tmp_path, tiny())
    for share in 0.03, 0.03, 1.0, 0.03, 0.03:
        training.publish(share=share)
    training.model = tiny(num_hidden_layers=1)
    training.publish()
    live = LiveModel(Home(training.home), CPU, kept=2)
    visit(live, training, 5, 4, 0, 3)
    (training.home / "items").rename(tmp_path / "away")
    visit(live, training, 1, 3, 2)


def test_it_reaches_a_version_that_it_passed_over_and_keeps_many_small_ways_back(tmp_path):
    training = Training(tmp_path, tiny())
    for _ in range(8):
        training.publish(share=0.005)
    live = LiveModel(Home(training.home), CPU, kept=1)
    visit(live, training, 0, 5, 2, 3, 4, 5, 6, 7)
    (training.home / "items").rename(tmp_path / "away")
    visit(live, training, 0, 7)


def test_only_a_setting_that_matters_builds_another_model_and_only_at_the_commit(tmp_path):
    training = Training(tmp_path, tiny())
    live = LiveModel(Home(training.home), CPU)
    live.move_to(training.publish())
    first, training.model.config.use_cache = live.model, False
    live.move_to(training.publish())
    training.model.config.rms_norm_eps = 0.1
    move = live.prepare(training.publish())
    assert live.model is first and not move.is_in_place
    assert_holds(live, load(training.folders[1]))
    live.commit(move)
    assert live.model.config.rms_norm_eps == 0.1
    assert_holds(live, training.model)


def test_a_vision_model_is_built_updated_in_place_and_continues_text(tmp_path):
    training, ids = Training(tmp_path, tiny_vision()), torch.tensor([[5, 6, 7]])
    live = LiveModel(Home(training.home), CPU)
    live.move_to(training.publish())
    first, training.model.config.text_config.use_cache = live.model, False
    live.move_to(training.publish())
    expected = transformers.AutoModelForImageTextToText.from_pretrained(training.folders[1])
    assert_holds(live, expected)
    assert live.model is first and torch.equal(first(ids).logits, expected(ids).logits)


def test_a_model_that_cannot_continue_text_is_refused(tmp_path):
    config = transformers.T5Config(d_model=8, d_ff=8, d_kv=4, num_layers=1, vocab_size=16)
    training = Training(tmp_path, transformers.T5ForConditionalGeneration(config))
    with pytest.raises(BadInput, match="no causal language model for 't5'"):
        LiveModel(Home(training.home), CPU).move_to(training.publish())


def test_a_version_that_cannot_be_loaded_does_not_bar_the_way_to_the_next(tmp_path):
    training = Training(tmp_path, tiny())
    training.publish()
    training.publish(lambda folder: (folder / "config.json").write_text('{"model_type": "new"}'))
    training.publish()
    visit(LiveModel(Home(training.home), CPU, kept=2), training, 0, 2)


def test_it_recovers_after_a_device_took_neither_the_new_model_nor_the_old(tmp_path, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    training = Training(tmp_path, tiny())
    training.publish()
    training.publish()
    training.model.config.rms_norm_eps = 0.1
    rebuilt, live = training.publish(), LiveModel(Home(training.home), CPU, kept=2)
    visit(live, training, 0, 1)
    move = live.prepare(rebuilt)
    with monkeypatch.context() as patch, pytest.raises(BadInput, match="OutOfMemory"):
        patch.setattr(transformers.PreTrainedModel, "to", full)
        live.commit(move)
    assert live.manifest is None
    visit(live, training, 0, 2)


def test_a_failed_commit_that_untied_the_head_is_undone_there_too(tmp_path, monkeypatch):
    def with_own_head(folder):
        tensors = load_file(path := folder / "model.safetensors")
        save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] * 2}, path)

    def copy_and_fail(*arguments):
        monkeypatch.undo()
        binding.Binding._copy(*arguments)
        raise torch.OutOfMemoryError

    training = Training(tmp_path, tiny(tie_word_embeddings=True))
    tied, untied = training.publish(), training.publish(with_own_head)
    live = LiveModel(Home(training.home), load(training.folders[0]))
    live.move_to(tied)
    monkeypatch.setattr(binding.Binding, "_copy", copy_and_fail)
    with pytest.raises(torch.OutOfMemoryError):
        live.move_to(untied)
    assert live.manifest == tied
    assert_holds(live, load(training.folders[0]))
