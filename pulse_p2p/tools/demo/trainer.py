"""The demo's trainer: `python -m THIS HOME [MODEL]`. It takes orders, one a line, on stdin."""

import json
import random
import sys
import time
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import torch

from pulse_p2p.errors import PulseError, describe
from pulse_p2p.publishing.publisher import Publisher
from pulse_p2p.rollouts.client import Rollouts
from pulse_p2p.tools.demo.grpo import Group, Trainer, cast, settle, share_changed
from pulse_p2p.tools.demo.models import TINY, load_model
from pulse_p2p.tools.demo.novice import SUMS, novice
from pulse_p2p.tools.demo.processes import LOOPBACK
from pulse_p2p.tools.demo.show import ANSWERS, NODES
from pulse_p2p.tools.demo.task import as_prompt, ask, grade, is_right
from pulse_p2p.tools.demo.warm import warm_codec

_LEARNING_RATE = 4e-6
_ANSWER_TOKENS = 16
_TIMEOUT_S = 120.0  # the volunteers are already running, so a longer wait means that they failed


def main(home: str, model_name: str = TINY) -> None:
    torch.manual_seed(0)
    rows: Iterator[dict[str, Any]]
    if model_name == TINY:
        model, tokenizer = novice()
        rows = cycle({"prompt": each.text, "question": each} for each in SUMS)
        trainer, batch_size = Trainer(model, tokenizer, _LEARNING_RATE, is_right), len(SUMS)
    else:
        (model, tokenizer), rng = load_model(model_name), random.Random(0)
        questions = iter(lambda: ask(rng), None)
        rows = ({"prompt": as_prompt(each, tokenizer), "question": each} for each in questions)
        trainer, batch_size = Trainer(model, tokenizer, _LEARNING_RATE, grade), NODES
    settle(model)
    step, weights = 0, cast(model)

    gateway = {"check": 0.1, "device": "cpu"}
    sampling: dict[str, Any] = {"n": ANSWERS, "max_tokens": _ANSWER_TOKENS}
    with (
        Publisher(home, tokenizer=tokenizer, listen=[LOOPBACK], gateway=gateway) as run,
        Rollouts(run, max_staleness=0, timeout_s=_TIMEOUT_S, **sampling) as rollouts,
    ):
        batches = rollouts.batches(rows, batch_size)
        _emit("ready", invite=run.invite, weights=sum(map(torch.numel, weights.values())))
        for order in sys.stdin:
            if order == "train\n":
                batch = next(batches)
                groups = [Group.of(each, each.row["question"], tokenizer) for each in batch]
                for made, group in zip(batch, groups, strict=True):
                    rollouts.report(made, trainer.rewards(group))
                reward = trainer.learn(groups).reward
                step, old, weights = step + 1, weights, cast(model)
                answers = [rollout for each in batch for rollout in each.rollouts]
                _emit(
                    "trained",
                    reward=reward,
                    rollouts=len(answers),
                    checked=sum(each.checked for each in answers),
                    volunteers=len({each.worker for each in answers}),
                    changed=share_changed(old, weights),
                )
            else:
                warm_codec()
                started = time.time()
                published = run.publish(model, step=step)
                facts = {"weights_id": published.weights_id, "patch_bytes": published.patch_bytes}
                _emit("published", started=started, version=published.version, **facts)


def _emit(event: str, **facts: object) -> None:
    print(json.dumps({"event": event, **facts}), flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (PulseError, OSError) as error:
        sys.exit(describe(error))
