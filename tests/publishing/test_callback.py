"""TRL's own GRPOTrainer, on a model small enough to train in a moment."""

import pytest
import torch
import transformers
from datasets import Dataset
from safetensors.torch import load_file
from trl import GRPOConfig, GRPOTrainer

from pulse_p2p import PublishCallback, Publisher, PulseError
from pulse_p2p.publishing.checkpoints import CheckpointPublisher
from pulse_p2p.publishing.watch import QUIET_S, Watcher
from pulse_p2p.store.home import Home
from tests.publishing.models import bits, checked_out, logits, steps, tiny, tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")


def digit_sum(completions, **_):
    return [float(sum(map(int, filter(str.isdigit, text)))) for text in completions]


def train(folder, *callbacks, max_steps=4, resume=None):
    settings = GRPOConfig(
        output_dir=str(folder),
        max_steps=max_steps,
        save_steps=1,
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=3,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(
        tiny(tie_word_embeddings=True),
        digit_sum,
        args=settings,
        train_dataset=Dataset.from_dict({"prompt": [f"{n} + 2 =" for n in range(8)]}),
        processing_class=tokenizer(),
        callbacks=list(callbacks),
    ).train(resume_from_checkpoint=resume)


def trainers_own(folder, step):
    masters = load_file(folder / f"checkpoint-{step}" / "model.safetensors")
    return bits({name: tensor.bfloat16() for name, tensor in masters.items()})


def test_grpo_publishes_every_step_and_carries_on_after_a_resume(home, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    train(first, PublishCallback(home, seed=False))
    with Publisher(home, seed=False) as publisher:
        train(second, PublishCallback(publisher), max_steps=5, resume=str(first / "checkpoint-3"))

    assert steps(home) == [0, 1, 2, 3, 4, 4, 5]
    assert len({Home(home).require(version).weights_id for version in range(5)}) == 5
    saves = [*((first, step) for step in (1, 2, 3, 4)), (second, 4), (second, 5)]
    for version, (folder, step) in enumerate(saves, 1):
        assert bits(checked_out(home, version)) == trainers_own(folder, step)
    assert logits(checked_out(home)).dtype == torch.bfloat16
    assert transformers.AutoTokenizer.from_pretrained(checked_out(home))("+ =").input_ids == [3, 4]


def test_every_third_step_and_the_last_match_the_trainers_folders(home, tmp_path):
    train(tmp_path / "out", PublishCallback(home, seed=False, every=3))
    assert steps(home) == [0, 3, 4]

    other = Home.create(tmp_path / "other", [])
    watcher = Watcher(CheckpointPublisher(other, print, to_bf16=True), tmp_path / "out")
    for poll in range(5):
        watcher.poll(poll * QUIET_S)
    watched = {manifest.step: manifest.weights_id for manifest in other.held().values()}
    assert list(watched) == [1, 2, 3, 4]
    assert [Home(home).require(version).weights_id for version in (1, 2)] == [
        watched[3],
        watched[4],
    ]


def test_a_run_that_is_stopped_early_publishes_its_last_step(home, tmp_path):
    class Stop(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 2

    train(tmp_path / "out", PublishCallback(home, seed=False, every=10), Stop())
    assert steps(home) == [0, 2]
    assert bits(checked_out(home)) == trainers_own(tmp_path / "out", 2)


def test_training_stops_with_the_tensors_name_once_a_step_diverges(home, tmp_path):
    class Diverge(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.model.norm.weight.data[0] = torch.nan

    with pytest.raises(PulseError, match=r"'model\.norm\.weight' has become NaN"):
        train(tmp_path / "out", Diverge(), PublishCallback(home, seed=False), max_steps=2)
    assert steps(home) == [0, 1]
