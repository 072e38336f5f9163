"""GRPO: given a group of answers to a question, move towards those that beat the group."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
import torch

from pulse_p2p.rollouts import client
from pulse_p2p.tools.demo.task import Question, grade

T = TypeVar("T")

_CLIP = 0.2  # how far the chance of a token may move from the one with which it was sampled


class Group(msgspec.Struct, frozen=True):
    """The rollouts for one question. Answers are padded with end tokens to one length."""

    question: Question
    prompt: list[int]
    answers: list[list[int]]
    log_chances: list[list[float]]

    @classmethod
    def of(cls, made: client.Group, question: Question, tokenizer: Any) -> Self:
        answers = padded([each.tokens for each in made.rollouts], tokenizer.eos_token_id)
        log_chances = padded([each.logprobs for each in made.rollouts], 0.0)
        return cls(question, made.prompt_tokens, answers, log_chances)


class Lesson(NamedTuple):
    loss: float
    reward: float


def padded(rows: Sequence[list[T]], filler: T) -> list[list[T]]:
    length = max(map(len, rows))
    return [row + [filler] * (length - len(row)) for row in rows]


class Trainer:
    """AdamW on an FP32 model, whose weights are the masters of a mixed-precision run."""

    def __init__(
        self, model: Any, tokenizer: Any, lr: float, grade: Callable[[str, int], float] = grade
    ) -> None:
        self._model, self._tokenizer, self._grade = model, tokenizer, grade
        self._optimizer = torch.optim.AdamW(
            model.parameters(), lr, betas=(0.9, 0.99), weight_decay=0.0, fused=True
        )

    def learn(self, groups: Sequence[Group], *, on_policy: bool = False) -> Lesson:
        """Take one step. `on_policy` says that this very model sampled the groups."""
        lessons = [self._add_gradient(group, len(groups), on_policy) for group in groups]
        torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._model.zero_grad()
        return Lesson(*(sum(values) / len(groups) for values in zip(*lessons, strict=True)))

    def rewards(self, group: Group) -> list[float]:
        texts = self._tokenizer.batch_decode(group.answers, skip_special_tokens=True)
        return [float(self._grade(text, group.question.truth)) for text in texts]

    def _add_gradient(self, group: Group, group_count: int, on_policy: bool) -> Lesson:
        answers, rewards = torch.tensor(group.answers), torch.tensor(self.rewards(group))
        advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4)).unsqueeze(1)

        tokens = torch.cat([torch.tensor(group.prompt).expand(len(answers), -1), answers], 1)
        logits = self._model(tokens[:, :-1], logits_to_keep=answers.shape[1]).logits
        log_chances = log_chances_of(logits[:, -answers.shape[1] :], answers)
        as_sampled = log_chances.detach() if on_policy else torch.tensor(group.log_chances)
        ratios = (log_chances - as_sampled).exp()
        gains = torch.minimum(advantages * ratios, advantages * ratios.clamp(1 - _CLIP, 1 + _CLIP))

        is_end = (answers == self._tokenizer.eos_token_id).long()
        sampled = is_end.cumsum(1) == is_end  # all up to the first end token; the rest is padding
        loss = -gains.where(sampled, 0).sum() / sampled.sum()
        (loss / group_count).backward()
        return Lesson(loss.item(), rewards.mean().item())


@torch.no_grad()
def settle(model: torch.nn.Module) -> None:
    """Scatter each master weight over the interval that rounds to its BF16 value.

    Late in a run that is where they lie. Loaded from BF16 they sit at the centres, far from any
    rounding boundary, and the first hundreds of patches are smaller than they will be later.
    """
    for weight in model.parameters():
        rounded = weight.bfloat16().float()
        low_bits = torch.randint(-0x7FFF, 0x8000, weight.shape, dtype=torch.int32)
        scattered = (rounded.view(torch.int32) + low_bits).view(torch.float32)
        weight.copy_(scattered.where(scattered.bfloat16() == rounded, rounded))


def cast(model: torch.nn.Module, dtype: torch.dtype = torch.bfloat16) -> dict[str, torch.Tensor]:
    return {name: weight.detach().to(dtype) for name, weight in model.named_parameters()}


def share_changed(old: dict[str, torch.Tensor], new: dict[str, torch.Tensor]) -> float:
    """The share of weights whose bits differ between two BF16 casts."""
    flags = (old[name].view(torch.int16) != new[name].view(torch.int16) for name in new)
    changed = sum(int(each.count_nonzero()) for each in flags)
    return changed / sum(map(torch.numel, new.values()))


def log_chances_of(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).gather(-1, tokens.unsqueeze(-1)).squeeze(-1)
