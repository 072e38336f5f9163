"""An ordinary TRL script with the callback and `rollout_func`: HOME MODEL STEPS CHECK_SHARE.

It prints JSON events, and begins to train when it reads a line.
"""

import json
import sys
import time
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from pulse_p2p import PublishCallback, rollout_func
from pulse_p2p.tools.demo.models import load_model
from pulse_p2p.tools.demo.task import Question, as_prompt, is_right

QUESTIONS_PER_STEP, ANSWERS, ANSWER_TOKENS = 2, 8, 12
LEARNING_RATE = 2e-5


def emit(event: str, **facts: object) -> None:
    print(json.dumps({"event": event, "time": time.time(), **facts}), flush=True)


class Report(TrainerCallback):
    def __init__(self, invite: str | None) -> None:
        self._invite = invite

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Training would begin with the first volunteer, but the lab wants all of them there."""
        emit("ready", invite=self._invite)
        sys.stdin.readline()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "reward" in (logs := kwargs["logs"]):
            parts = {name: logs[f"rewards/{name}/mean"] for name in ("right", "finished")}
            emit("learnt", step=state.global_step, reward=logs["reward"], **parts)


def main(home: str, model_name: str, steps: str, check_share: str) -> None:
    torch.manual_seed(0)
    model, tokenizer = load_model(model_name)
    pairs = product(range(1, 10), repeat=2)
    sums = [Question(f"What is {x} + {y}? Answer briefly.", x + y) for x, y in pairs]
    rows = [{"prompt": as_prompt(each, tokenizer), "truth": each.truth} for each in sums]

    def right(completions: list[str], truth: list[int], **_: Any) -> list[float]:
        return list(map(float, map(is_right, completions, truth)))

    def finished(completion_ids: list[list[int]], **fields: Any) -> list[float]:
        workers, checked = Counter(fields["pulse_worker"]), sum(fields["pulse_checked"])
        emit("rollouts", step=trainer.state.global_step + 1, workers=workers, checked=checked)
        return [float(ids[-1] == tokenizer.eos_token_id) for ids in completion_ids]

    settings = GRPOConfig(
        output_dir=str(Path(home).with_name("trl")),
        max_steps=int(steps),
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        per_device_train_batch_size=QUESTIONS_PER_STEP * ANSWERS,
        num_generations=ANSWERS,
        max_completion_length=ANSWER_TOKENS,
        reward_weights=[0.5, 0.5],
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    gateway = {"check": float(check_share), "device": "cpu"}
    publishing = PublishCallback(home, gateway=gateway, origin=False)  # all crosses the links
    trainer = GRPOTrainer(
        model,
        [right, finished],
        args=settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[publishing, Report(publishing.publisher.invite)],
        rollout_func=rollout_func,
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    emit("done")
    sys.stdin.readline()


if __name__ == "__main__":
    main(*sys.argv[1:])
