"""TRL's own AsyncGRPOTrainer and rollout process, with the swarm in the place of vLLM."""

import json
import queue
import random
from itertools import cycle
from statistics import mean
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("trl", minversion="1.21")

from datasets import Dataset
from peft import LoraConfig
from trl import AsyncGRPOConfig, chat_template_utils
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, TreeRow, unpad_tree

from pulse_p2p import AsyncGRPOTrainer, PublishCallback, PulseError, Rollouts
from pulse_p2p.rollouts.client.tally import Provenance
from pulse_p2p.store.home import Home
from pulse_p2p.trainers.trl.cpu import use_portable_attention
from pulse_p2p.trainers.trl.loop import Sample
from pulse_p2p.trainers.trl.samples import Samples
from tests.model.models import END, byte_tokenizer, tiny
from tests.processes import LOOPBACK
from tests.publishing.models import steps
from tests.rollouts.client.gateways import FakeGateway
from tests.rollouts.volunteers import volunteer

pytestmark = pytest.mark.filterwarnings("ignore")


def letters(completions, **_):
    """With a little noise, since TRL gives up once whole groups have equal rewards."""
    counts = [sum(c.isascii() and c.isalpha() for c in each[-1]["content"]) for each in completions]
    return [count + random.random() / 100 for count in counts]


def new_trainer(folder, callback, texts=("1 + 2 =",), settings=(), kind=AsyncGRPOTrainer, **more):
    usual = {
        "output_dir": str(folder / "out"),
        "max_steps": 2,
        "save_strategy": "no",
        "learning_rate": 1e-2,
        "max_completion_length": 4,
        "token_budget": 128,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "disable_tqdm": True,
    }
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in texts]
    return kind(
        tiny(dtype=torch.float32),
        args=AsyncGRPOConfig(**usual | dict(settings)),
        train_dataset=Dataset.from_list(rows),
        callbacks=[callback] if callback else [],
        **{"reward_funcs": letters, "processing_class": byte_tokenizer()} | more,
    )


@pytest.mark.slow
def test_it_raises_the_reward_on_a_volunteers_rollouts_and_resumes(tmp_path):
    callback = PublishCallback(tmp_path / "run", listen=LOOPBACK, gateway={"api_key": "secret"})
    texts = ["x" * 5000, *(f"{n} + 2 =" for n in range(20))]
    settings = {"max_steps": 20, "temperature": 0.8, "max_staleness": 2, "learning_rate": 5e-3}
    saving = {"save_strategy": "steps", "save_steps": 20}
    with callback.publisher, volunteer(tmp_path / "ann", callback.publisher.invite) as ann:
        trainer = new_trainer(tmp_path, callback, texts, settings | saving)
        trainer.train()
        first_jobs = ann.jobs[:]
        resumed = new_trainer(tmp_path, callback, texts, {"max_steps": 21, "top_k": 5})
        resumed.train(resume_from_checkpoint=True)

    logs = trainer.state.log_history[:-1]
    rewards = [each["reward"] for each in logs if "reward" in each]
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 0.5
    assert logs[0]["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=0.05)
    assert max(each.get("pulse/staleness_max", 0) for each in logs) in (1, 2)
    assert sum(each["pulse/overlong_prompts"] for each in logs) >= 1
    assert logs[-1]["pulse/volunteers"] == 1 and logs[-1]["pulse/patch_bytes"] > 0
    assert logs[0]["pulse/checked_share"] == 1 and logs[0]["pulse/wait_s"] > 0
    assert {job.n for job in first_jobs} == {8}
    assert steps(tmp_path / "run") == [*range(21), 20, 21]
    assert min(job.min_version for job in ann.jobs if job.top_k == 5) == 21
    replayed = resumed.state.log_history[-2]  # its ratios are over the five likeliest tokens
    assert replayed["sampling/sampler_mass"] == pytest.approx(1, abs=0.01)
    assert replayed["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_it_replays_the_sampling_mask_of_a_truncation(tmp_path):
    callback = PublishCallback(tmp_path / "run", listen=LOOPBACK, gateway=True)
    settings = {"max_steps": 1, "temperature": 0.8, "top_k": 8, "top_p": 0.9}
    with callback.publisher, volunteer(tmp_path / "ann", callback.publisher.invite) as ann:
        trainer = new_trainer(tmp_path, callback, [f"{n} + 2 =" for n in range(20)], settings)
        trainer.train()
    assert all(job.return_sampling_mask for job in ann.jobs)
    ratio = trainer.state.log_history[0]["sampling/importance_sampling_ratio/mean"]
    assert ratio == pytest.approx(1, abs=0.05)


class Counter:
    def reset(self, **_):
        self.total = 0

    def add(self, amount: int) -> int:
        """Adds to the total.

        Args:
            amount: How much.
        """
        self.total += amount
        return self.total

    def get_reward(self):
        return float(self.total)


@pytest.mark.slow
def test_an_episodes_turns_share_a_session_and_its_reward(tmp_path):
    """A random model calls no tool, so the gateway's replies are scripted."""
    tokenizer, amounts = byte_tokenizer(chat_template_utils.qwen2_5_chat_template), cycle([1, 2, 3])
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_end|>"]})

    def reply(prompt, _):
        if "<tool_response>" in tokenizer.decode(prompt):
            return tokenizer.encode("ok<|im_end|>")
        call = json.dumps({"name": "add", "arguments": {"amount": next(amounts)}})
        return tokenizer.encode(f"<tool_call>\n{call}\n</tool_call><|im_end|>")

    callback = PublishCallback(tmp_path / "run", seed=False)
    with FakeGateway() as gateway, callback.publisher:
        gateway.tokens, gateway.context = reply, 4096
        gateway.takes = gateway.precision = "8bit"  # which TRL's loss corrects for
        gateway.weights_id = lambda: callback.publisher.stored.weights_id.hex()
        settings = {"max_steps": 1, "token_budget": 1500, "score_centering": False}
        trainer = new_trainer(
            tmp_path,
            callback,
            ["Add."] * 8,
            settings | {"num_generations": 2},
            reward_funcs=None,
            environment_factory=Counter,
            processing_class=tokenizer,
            url=gateway.url,
        )
        trainer.model.resize_token_embeddings(END + 2)
        trainer.train()

    assert trainer.state.log_history[0]["rollout/turns_mean"] == 2
    rewards = {each["id"]: each["values"] for each in gateway.rewards}
    scored = [request for request in gateway.requests if request.get("id") in rewards]
    sessions = {request["session_id"] for request in scored}
    assert len(sessions) >= 2
    for session in sessions:
        first, second = (request for request in scored if request["session_id"] == session)
        assert rewards[first["id"]] == rewards[second["id"]]
        assert f"<tool_response>\n{rewards[first['id']][0]:g}\n" in tokenizer.decode(
            second["prompt"]
        )


@pytest.mark.slow
def test_an_adapter_is_published_merged(tmp_path):
    callback = PublishCallback(tmp_path / "run", listen=LOOPBACK, gateway={"check": 0})
    lora, texts = LoraConfig(target_modules="all-linear"), [f"{n} + 2 =" for n in range(8)]
    with callback.publisher, volunteer(tmp_path / "ann", callback.publisher.invite):
        trainer = new_trainer(tmp_path, callback, texts, {"max_staleness": 0}, peft_config=lora)
        trainer.train()
    assert len({Home(tmp_path / "run").require(version).weights_id for version in range(3)}) == 3
    assert trainer.state.log_history[1]["pulse/staleness_max"] == 0


def test_what_it_cannot_work_with_is_refused_by_name(tmp_path):
    class Other(AsyncGRPOTrainer):
        loop_cls = AsyncRolloutLoop

    callback = PublishCallback(tmp_path / "run", seed=False)
    with pytest.raises(PulseError, match=r"needs callbacks=\[PublishCallback"):
        new_trainer(tmp_path, None)
    with pytest.raises(PulseError, match="`loop_cls` must derive"):
        new_trainer(tmp_path, callback, kind=Other)
    with pytest.raises(PulseError, match=r"gateway=True.* or the `url`"):
        new_trainer(tmp_path, callback).train()


def test_the_trainer_gets_no_suspect_or_stale_sample_and_the_loop_may_replace_them():
    def sample(group, version):
        unused = dict.fromkeys(Sample.__dataclass_fields__)
        made = Provenance([f"cmpl-{group}"], 0, {version: 1}, version, {})
        given = {"input_ids": [0] * 10, "group_id": group, "model_version": version, "made": made}
        return Sample(**unused | given)

    worker = SimpleNamespace(rollout_buffer=queue.Queue(), token_allowance=SimpleNamespace())
    with FakeGateway() as gateway:
        gateway.version, gateway.suspect = 5, ["cmpl-1"]
        with Rollouts(gateway.url, max_staleness=2) as rollouts:
            samples = Samples(worker, rollouts, batch_tokens=100)
            assert worker.token_allowance.value == 200
            for item in (sample(0, 5), sample(1, 4), sample(2, 2)):
                worker.rollout_buffer.put(item)
            assert (samples.get(1), samples.get(1), samples.get(1).group_id) == (2, 1, 0)
            with pytest.raises(queue.Empty):
                samples.get(0)
            stats = rollouts.stats()
    assert (stats["pulse/dropped_stale"], stats["pulse/dropped_suspect"]) == (1, 1)
    assert worker.token_allowance.value == 210  # what went stale was too much to ask for


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("mistral", {"sliding_window": 3})])
def test_attention_over_a_tree_equals_attention_over_each_sample_alone(kind, settings):
    model, row = tiny(kind, dtype=torch.float32, **settings), TreeRow()
    samples = [[1, 2, 3, 4, 5], [1, 2, 3, 6, 7], [1, 2, 3, 6, 8, 9], [7, 7, 7]]
    alone = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids in samples])
    for ids in samples:
        zeros, no_top = np.zeros(len(ids), int), np.zeros((len(ids), 0))
        sample = {"input_ids": np.array(ids), "completion_mask": zeros + 1, "old_log_probs": zeros}
        sample |= {
            "sampling_mask_counts": zeros,
            "sampler_ids": no_top,
            "sampler_log_probs": no_top,
        }
        row.add(sample | {"group_id": 0, "advantage": 0})
    packed = {name: each[None] for name, each in row.pack().items()}
    use_portable_attention(model)
    logits = model(packed["input_ids"], position_ids=packed["position_ids"], **unpad_tree(packed))
    torch.testing.assert_close(logits.logits[0, packed["token_index"][0]], alone, atol=1e-4, rtol=0)
