"""The demo's own model: a tiny one that knows nine sums, but would mostly rather not answer.

RL takes steps so small that few BF16 weights change. Such steps can make a model do more often what
it can already do, but would teach one with random weights nothing within a demo. So it first gets a
few seconds of ordinary training.
"""

import random
from typing import Any

import torch

from pulse_p2p.tools.demo.models import tiny_model
from pulse_p2p.tools.demo.task import Question

SUMS = [Question(f"{x}+{y}=", x + y) for x in (1, 2, 3) for y in (1, 2, 3)]
_EXCUSES = "no idea", "pass", "who knows"
_SHARE_ANSWERED = 0.3
_STEPS, _LEARNING_RATE = 40, 1e-4
_SHARPNESS = 3  # a trained model's logits are about this much wider than a random one's


def novice() -> tuple[Any, Any]:
    model, tokenizer = tiny_model()
    model.model.norm.weight.data *= _SHARPNESS
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, (0.8, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.02, _STEPS)
    rng = random.Random(0)
    for _ in range(_STEPS):
        answered = _loss(model, tokenizer, [str(each.truth) for each in SUMS])
        excused = _loss(model, tokenizer, [rng.choice(_EXCUSES) for _ in SUMS])
        torch.autograd.backward(_SHARE_ANSWERED * answered + (1 - _SHARE_ANSWERED) * excused)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model, tokenizer


def _loss(model: Any, tokenizer: Any, answers: list[str]) -> torch.Tensor:
    """Minus the mean log of the chance of giving these answers to the sums."""
    prompts = torch.tensor([tokenizer.encode(each.text) for each in SUMS])
    rows = [torch.tensor([*tokenizer.encode(each), tokenizer.eos_token_id]) for each in answers]
    targets = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    tokens = torch.cat([prompts, targets.clamp(min=0)[:, :-1]], dim=1)
    logits = model(tokens, logits_to_keep=targets.shape[1]).logits
    total = torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="sum")
    return total / len(SUMS)
