"""TRL's own GRPOTrainer, with its rollouts from a volunteer."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from pulse_p2p import PublishCallback, Publisher, PulseError, Rollouts, rollout_func
from pulse_p2p.store.home import Home
from pulse_p2p.trainers.trl.on_policy import _tokenized
from tests.model.models import END, byte_tokenizer, tiny
from tests.processes import LOOPBACK
from tests.publishing.models import steps
from tests.rollouts.client.gateways import FakeGateway
from tests.rollouts.volunteers import volunteer

pytestmark = pytest.mark.filterwarnings("ignore")

PROMPTS = [f"{n} + 2 =" for n in range(8)]


def new_trainer(folder, callbacks, rollouts=rollout_func, prompts=PROMPTS, **settings):
    def digits(completions, **fields):
        trainer.rewarded.append(fields)
        return [float(sum(map(str.isalnum, str(each)))) for each in completions]

    usual = {
        "output_dir": str(folder / "out"),
        "max_steps": 3,
        "save_strategy": "no",
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 8,
        "num_generations": 4,
        "max_completion_length": 4,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "disable_tqdm": True,
    }
    trainer = GRPOTrainer(
        tiny(dtype=torch.float32),
        digits,
        args=GRPOConfig(**usual | settings),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=byte_tokenizer(),
        callbacks=callbacks,
        rollout_func=rollouts,
    )
    trainer.rewarded = []
    return trainer


@contextmanager
def publishing(folder, every=1, **gateway):
    gateway = {"check": 0} | gateway
    callback = PublishCallback(folder / "run", every=every, listen=LOOPBACK, gateway=gateway)
    with callback.publisher:
        yield callback


@torch.no_grad()
def on_policy(prompts, trainer):
    """`rollout_func`, and a check of its logprobs against the trainer's weights of this moment."""
    made = rollout_func(prompts, trainer)
    assert made["prompt_ids"] == trainer.processing_class(prompts).input_ids
    for prompt, ids, claimed in zip(
        *map(made.get, ("prompt_ids", "completion_ids", "logprobs")), strict=True
    ):
        logits = trainer.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        ours = logits.log_softmax(-1)[range(len(ids)), ids]
        assert claimed == pytest.approx(ours.tolist(), abs=0.25)
    return made


def test_every_rollout_comes_from_the_current_weights_also_after_a_resume(tmp_path):
    with (
        publishing(tmp_path, every=2, api_key="secret", check=1.0) as callback,
        volunteer(tmp_path / "ann", callback.publisher.invite) as ann,
    ):
        first = new_trainer(tmp_path, [callback], on_policy, save_strategy="steps", save_steps=1)
        first.train()
        resumed = new_trainer(tmp_path, [callback], on_policy)
        resumed.train(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-2"))

    assert steps(tmp_path / "run") == [0, 1, 2, 3, 2, 3]
    assert [(job.version, job.n) for job in ann.jobs] == [(v, 4) for v in (0, 0, 1, 1, 2, 2, 4, 4)]
    ids = [Home(tmp_path / "run").require(version).weights_id for version in range(5)]
    assert len(set(ids[:4])) == 4
    assert ids[4] == ids[2]
    assert [fields["pulse_checked"] for fields in first.rewarded] == [[True] * 8] * 3
    assert len({worker for fields in first.rewarded for worker in fields["pulse_worker"]}) == 1


def test_chats_are_sampled_as_the_config_says_and_cut_into_requests_that_fit(tmp_path):
    chats = [[{"role": "user", "content": text}] for text in PROMPTS]
    sampling = {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.1}
    more = {"min_new_tokens": 2, "suppress_tokens": [7]}
    with (
        publishing(tmp_path) as callback,
        volunteer(tmp_path / "ann", callback.publisher.invite) as ann,
    ):
        trainer = new_trainer(
            tmp_path, [callback], prompts=chats, generation_kwargs=more, **sampling
        )
        made = rollout_func(
            [chats[0]] * 130 + [chats[1]], trainer
        )  # as `evaluate` would, untrained
        trainer.generation_kwargs["num_beams"] = 2
        with pytest.raises(PulseError, match="does not support the field `num_beams`"):
            rollout_func(chats[:1], trainer)
        with Publisher(tmp_path / "other", seed=False) as other:
            other.publish(tiny(seed=1))
            with (
                Rollouts(other, url=callback.publisher.gateway_url) as rollouts,
                pytest.raises(PulseError, match="another run's gateway"),
            ):
                rollouts.generate([1], max_tokens=1)

    job = ann.jobs[0]
    assert sorted(each.n for each in ann.jobs[:3]) == [1, 2, 128]
    assert {name: getattr(job, name) for name in sampling} == sampling
    assert (job.min_tokens, job.max_tokens, job.logit_bias) == (2, 4, {7: -100})
    assert job.stop_token_ids == [END]
    assert trainer.processing_class.decode(made["prompt_ids"][-1]) == "user: 1 + 2 =\nassistant:"
    assert len(made["completion_ids"]) == 131
    assert job.logprobs_mode == "processed_logprobs"  # as TRL expects of vLLM
    assert list(map(len, made["logprobs"])) == list(map(len, made["completion_ids"]))


def test_a_prompt_that_is_too_long_is_not_learnt_from_and_training_goes_on(tmp_path, monkeypatch):
    reported = []
    monkeypatch.setattr(Rollouts, "report", lambda _, *both: reported.append(both))
    with (
        publishing(tmp_path, check=1.0) as callback,
        volunteer(tmp_path / "ann", callback.publisher.invite),
    ):
        prompts = ["x" * 5000, "1 + 2 ="]
        trainer = new_trainer(tmp_path, [callback], prompts=prompts, max_steps=2, logging_steps=1)
        trainer.train()

    second = trainer.state.log_history[1]
    assert second["completions/min_length"] == 0 < second["completions/max_length"]
    assert (second["pulse/overlong_prompts"], second["pulse/checked_share"]) == (1, 1)
    assert (second["pulse/volunteers"], second["pulse/token_age_max"]) == (1, 0)
    assert second["pulse/wait_s"] > 0 and second["pulse/patch_bytes"] > 0
    assert len(reported) == 2
    for group, rewards in reported:
        assert rewards == [sum(map(str.isalnum, each.text)) for each in group.rollouts]


@pytest.mark.parametrize("rank", [1, 2])
def test_the_ranks_of_a_tensor_parallel_group_get_the_same_completions(tmp_path, monkeypatch, rank):
    """This process plays one of four ranks. scripts/check/trl_ranks.py runs real ones."""
    prompts = [[text] * 2 for text in ("a", "a", "b", "b")]
    ids = [byte_tokenizer()(share).input_ids for share in prompts]
    monkeypatch.setattr(
        "pulse_p2p.trainers.trl.on_policy.gather_object",
        lambda ours: ids if ours == [ids[rank]] else ours,
    )
    with (
        FakeGateway() as gateway,
        Publisher(tmp_path / "run", seed=False) as publisher,
    ):
        trainer = new_trainer(tmp_path, [PublishCallback(publisher)])
        trainer.accelerator = SimpleNamespace(
            process_index=rank, parallelism_config=SimpleNamespace(tp_size=2)
        )
        gateway.weights_id = lambda: publisher.stored.weights_id.hex()
        made = rollout_func(prompts[rank], trainer, url=gateway.url)
    assert [request["n"] for request in gateway.requests] == [2, 2]
    assert made["completion_ids"] == [[ids[rank][0][0], choice] for choice in range(2)]


def test_prompts_are_tokenized_as_trl_does(tmp_path):
    trainer = new_trainer(tmp_path, [])
    tokenizer = trainer.processing_class
    tokenizer.bos_token, tokenizer.add_bos_token = "<end>", True
    for prompt in ("1 + 2 =", [{"role": "user", "content": "1 + 2 ="}]):
        assert [_tokenized(prompt, trainer)] == trainer._tokenize_prompts([prompt])[0]
    # TRL 1.20 would add a second start token.
    assert _tokenized("<end>1 + 2 =", trainer) == _tokenized("1 + 2 =", trainer)


def test_without_a_volunteer_it_says_why_it_waits_and_then_gives_up(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("pulse_p2p.rollouts.client.connection._RETRY_S", 0)
    with publishing(tmp_path, max_wait_s=0.01) as callback:
        trainer = new_trainer(tmp_path, [callback], partial(rollout_func, timeout_s=1.5))
        with pytest.raises(PulseError, match=r"within 1.5 s: .* none is connected"):
            trainer.train()
    assert caplog.text.count("still waiting for rollouts") == 1


def test_what_volunteers_cannot_do_is_refused_by_name(tmp_path):
    with pytest.raises(PulseError, match=r"needs callbacks=\[PublishCallback"):
        rollout_func(PROMPTS, new_trainer(tmp_path, []))
    trainer = new_trainer(tmp_path, [PublishCallback(tmp_path / "run", seed=False)])
    with pytest.raises(PulseError, match=r"gateway=True.* or the `url`"):
        rollout_func(PROMPTS, trainer)
    with pytest.raises(PulseError, match="cannot reach localhost/v1"):
        rollout_func(PROMPTS, trainer, url="localhost/v1")  # without http://, nothing is dialled
    for name, value, cause in [
        ("generation_kwargs", {"max_new_tokens": None}, "max_completion_length"),
        ("tools", [print], "remove `tools`, or use pulse_p2p.AsyncGRPOTrainer"),
        ("use_vllm", True, "use_vllm=False"),
    ]:
        setattr(trainer, name, value)
        with pytest.raises(PulseError, match=cause):
            rollout_func(PROMPTS, trainer)


def test_8bit_volunteers_are_refused_since_trl_would_not_weigh_their_rollouts(tmp_path):
    with FakeGateway() as gateway, Publisher(tmp_path / "run", seed=False) as publisher:
        gateway.takes = "8bit"
        trainer = new_trainer(tmp_path, [PublishCallback(publisher)])
        with pytest.raises(PulseError, match=r"full`, or use pulse_p2p\.AsyncGRPOTrainer$"):
            rollout_func(["a", "a"], trainer, url=gateway.url)
