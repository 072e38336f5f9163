"""The demo's trainer: `python -m THIS HOME [MODEL]`. It takes orders, one a line, on stdin."""

import json
import random
import sys
import time
from typing import Any

import torch

from pulse_p2p.errors import PulseError, describe
from pulse_p2p.publishing.publisher import Publication, Publisher
from pulse_p2p.rollouts.client import Rollouts
from pulse_p2p.tools.demo.grpo import Group, Trainer, cast, padded, settle, share_changed
from pulse_p2p.tools.demo.models import TINY, load_model
from pulse_p2p.tools.demo.processes import LOOPBACK
from pulse_p2p.tools.demo.show import ANSWERS, CHECK_SHARE, NODES
from pulse_p2p.tools.demo.task import Question, as_prompt, ask
from pulse_p2p.tools.demo.warm import warm_codec

_LEARNING_RATE = 3e-6
_ANSWER_TOKENS = 16
_TIMEOUT_S = 60.0  # beyond the gateway's own wait


def main(home: str, model_name: str = TINY) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    model, tokenizer = load_model(model_name)
    settle(model)
    trainer = Trainer(model, tokenizer, _LEARNING_RATE)
    step, weights, published = 0, cast(model), None

    gateway = {"check": CHECK_SHARE, "device": "cpu"}
    with Publisher(home, tokenizer=tokenizer, listen=[LOOPBACK], gateway=gateway) as publisher:
        assert publisher.gateway_url
        client = Rollouts(publisher, max_staleness=0, timeout_s=_TIMEOUT_S)
        _emit("ready", invite=publisher.invite, weights=sum(map(torch.numel, weights.values())))
        for order in sys.stdin:
            if order == "train\n" and published:
                questions = [ask(rng) for _ in range(NODES)]
                groups, checked = _roll_out(client, published, tokenizer, questions)
                reward = trainer.learn(groups).reward
                step, old, weights = step + 1, weights, cast(model)
                counts = {"rollouts": len(groups) * ANSWERS, "checked": checked}
                _emit("trained", changed=share_changed(old, weights), reward=reward, **counts)
            else:
                warm_codec()
                started = time.time()
                published = publisher.publish(model, step=step)
                facts = {"weights_id": published.weights_id, "patch_bytes": published.patch_bytes}
                _emit("published", started=started, version=published.version, **facts)


def _roll_out(
    client: Rollouts, published: Publication, tokenizer: Any, questions: list[Question]
) -> tuple[list[Group], int]:
    """The volunteers' answers to each question, and how many of those were checked."""
    assert published.version is not None and published.weights_id
    prompts = [tokenizer.encode(as_prompt(question, tokenizer)) for question in questions]
    rows = [
        {"prompt": each, "sampling": {"n": ANSWERS, "max_tokens": _ANSWER_TOKENS}}
        for each in prompts
    ]
    batch = sorted(next(client.batches(rows, len(rows))), key=lambda group: rows.index(group.row))
    replies = [group.rollouts for group in batch]
    groups = []
    for question, prompt, rollouts in zip(questions, prompts, replies, strict=True):
        answers = padded([each.tokens for each in rollouts], tokenizer.eos_token_id)
        logprobs = padded([each.logprobs for each in rollouts], 0.0)
        groups.append(Group(question, prompt, answers, logprobs))
    return groups, sum(each.checked for rollouts in replies for each in rollouts)


def _emit(event: str, **facts: object) -> None:
    print(json.dumps({"event": event, **facts}), flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (PulseError, OSError) as error:
        sys.exit(describe(error))
