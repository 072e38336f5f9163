"""What the benchmarks add to the demo's GRPO: sampling without volunteers, and pure BF16."""

from typing import Any

import torch

from pulse_p2p.tools.demo.grpo import Group, Trainer, log_chances_of
from pulse_p2p.tools.demo.task import Question, as_prompt


def sample(
    model: Any, tokenizer: Any, question: Question, *, answers: int = 6, answer_tokens: int = 16
) -> Group:
    """Sample a group of answers, using torch's global random generator."""
    prompt = tokenizer(as_prompt(question, tokenizer), return_tensors="pt").input_ids
    result = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        repetition_penalty=1.0,
        max_new_tokens=answer_tokens,
        num_return_sequences=answers,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = result.sequences[:, prompt.shape[1] :]
    log_chances = log_chances_of(torch.stack(result.logits, 1), tokens)
    return Group(question, prompt[0].tolist(), tokens.tolist(), log_chances.tolist())


class PureBf16Trainer(Trainer):
    """It has no masters: the optimizer's weights, gradients and moments are BF16.

    The FP32 model only mirrors them, since most CPUs multiply BF16 slowly.
    """

    def __init__(self, model: Any, tokenizer: Any, lr: float) -> None:
        super().__init__(model, tokenizer, lr)
        self._mirrored = [(each, each.detach().bfloat16()) for each in model.parameters()]
        self._optimizer.param_groups[0]["params"] = [rounded for _, rounded in self._mirrored]
        self._optimizer.register_step_pre_hook(self._round_gradients)
        self._optimizer.register_step_post_hook(self._mirror)
        self._mirror()

    def _round_gradients(self, *_: object) -> None:
        for weight, rounded in self._mirrored:
            rounded.grad = None if weight.grad is None else weight.grad.bfloat16()

    @torch.no_grad()
    def _mirror(self, *_: object) -> None:
        for weight, rounded in self._mirrored:
            weight.copy_(rounded)
