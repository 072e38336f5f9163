"""An ordinary TRL script, on the home of a running gateway: HOME MODEL STEPS WAY.

WAY is "asynchronous" or "synchronous". It prints JSON events, and trains once it has read a line.
"""

import ctypes
import json
import signal
import sys
import time
from itertools import product
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import AsyncGRPOConfig, GRPOConfig, GRPOTrainer

from pulse_p2p import AsyncGRPOTrainer, PublishCallback, rollout_func
from pulse_p2p.tools.demo.models import load_model
from pulse_p2p.tools.demo.task import Question, as_prompt, is_right

QUESTIONS_PER_STEP, ANSWERS, ANSWER_TOKENS = 2, 8, 12
STEP_TOKENS = 192  # AsyncGRPOTrainer sizes its steps in tokens, and this is about two questions
LEARNING_RATE = 2e-5
_PR_SET_PDEATHSIG = 1


def emit(event: str, **facts: object) -> None:
    print(json.dumps({"event": event, "time": time.time(), **facts}), flush=True)


def reward(
    completions: list[Any], completion_ids: list[list[int]], truth: list[int], **_: Any
) -> list[float]:
    """Half for being right, and half for finishing before the limit."""
    return [
        (is_right(messages[-1]["content"], number) + (len(ids) < ANSWER_TOKENS)) / 2
        for messages, ids, number in zip(completions, completion_ids, truth, strict=True)
    ]


class Report(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Training would begin with the first volunteer, but the lab wants all of them there."""
        emit("ready")
        sys.stdin.readline()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        emit("began")

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in (logs := kwargs["logs"]):
            ours = {k.removeprefix("pulse/"): v for k, v in logs.items() if k.startswith("pulse/")}
            emit("learnt", step=state.global_step, reward=logs.get("reward"), **ours)


def main(home: str, model_name: str, steps: str, way: str) -> None:
    torch.manual_seed(0)
    model, tokenizer = load_model(model_name)
    question = as_prompt(Question("{{ m.content }}", 0), tokenizer)
    tokenizer.chat_template = (  # without a system message, which is longer than a question
        f"{{% for m in messages %}}{{% if m.role == 'user' %}}{question}"
        "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    pairs = product(range(1, 10), repeat=2)
    sums = {f"What is {x} + {y}? Answer briefly.": x + y for x, y in pairs}
    rows = [{"prompt": [{"role": "user", "content": k}], "truth": v} for k, v in sums.items()]
    settings = {
        "output_dir": str(Path(home).with_name("trl")),
        "max_steps": int(steps),
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "num_generations": ANSWERS,
        "max_completion_length": ANSWER_TOKENS,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    shared = {
        "train_dataset": Dataset.from_list(rows).shuffle(seed=0),
        "processing_class": tokenizer,
        # With no origin, the whole model crosses the links.
        "callbacks": [PublishCallback(home, seed=False, origin=False), Report()],
    }
    if way == "asynchronous":
        config = AsyncGRPOConfig(token_budget=STEP_TOKENS, **settings)
        trainer = AsyncGRPOTrainer(model, reward, config, **shared)
    else:
        config = GRPOConfig(per_device_train_batch_size=QUESTIONS_PER_STEP * ANSWERS, **settings)
        trainer = GRPOTrainer(model, reward, config, rollout_func=rollout_func, **shared)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    emit("done")
    sys.stdin.readline()


if __name__ == "__main__":
    main(*sys.argv[1:])
elif __name__ == "__mp_main__":  # TRL's rollout process, which must not outlive the lab either
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
