#!/usr/bin/env python3
"""Make a chain of real RL checkpoints: GRPO on arithmetic questions, on the CPU.

Like a mixed-precision trainer, it keeps FP32 master weights under AdamW and saves them as BF16.
Each OUT/step_NNN is a Hugging Face folder. The benchmarks' two updates are the last steps of:

    scripts/make_chain.py typical --steps 24 --keep-from 23
    scripts/make_chain.py hot --steps 10 --keep-from 9 --lr 2e-5
"""

import argparse
import random
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

QUESTIONS_PER_STEP = 2
ANSWERS_PER_QUESTION = 6
ANSWER_TOKENS = 16
COST_PER_CHARACTER = 0.002


def ask(rng: random.Random) -> tuple[str, int]:
    x, y = rng.randint(10, 60), rng.randint(2, 39)
    left, right = x % 9 + 2, y % 9 + 2
    questions = {
        f"What is {x} + {y}?": x + y,
        f"What is {x + y} - {y}?": x,
        f"A box holds {x} pens and I add {y}. How many pens are there?": x + y,
        f"What is {left} times {right}?": left * right,
    }
    return rng.choice(list(questions.items()))


def grade(answer: str, truth: int) -> float:
    """1 if the last number in the answer is right, less a little for its length."""
    last_number = [int(digits) for digits in re.findall(r"\d+", answer)][-1:]
    return (last_number == [truth]) - COST_PER_CHARACTER * len(answer)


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


def learn_from(model: Any, tokenizer: Any, question: str, truth: int) -> float:
    """Sample a group of answers and add its policy gradient. Returns the group's mean reward."""
    turn = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    prompt = tokenizer(turn, return_tensors="pt")
    tokens = model.generate(
        **prompt,
        do_sample=True,
        top_k=0,
        max_new_tokens=ANSWER_TOKENS,
        num_return_sequences=ANSWERS_PER_QUESTION,
    )
    answers = tokens[:, prompt.input_ids.shape[1] :]
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    rewards = torch.tensor([grade(text, truth) for text in texts])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

    is_end = (answers == tokenizer.eos_token_id).long()
    sampled = is_end.cumsum(1) == is_end  # all up to the first end token; the rest is padding
    logits = model(tokens[:, :-1], logits_to_keep=answers.shape[1]).logits
    log_chances = logits.log_softmax(-1).gather(-1, answers.unsqueeze(-1)).squeeze(-1)
    gain = (advantages.unsqueeze(1) * log_chances * sampled).sum() / sampled.sum()
    (-gain / QUESTIONS_PER_STEP).backward()
    return rewards.mean().item()


def snapshot(model: torch.nn.Module, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    return {name: weight.detach().to(dtype) for name, weight in model.named_parameters()}


def share_changed(old: dict[str, torch.Tensor], new: dict[str, torch.Tensor]) -> float:
    flags = (old[name].view(torch.int16) != new[name].view(torch.int16) for name in new)
    return sum(int(changed.sum()) for changed in flags) / sum(map(torch.numel, new.values()))


def save(folder: Path, model: Any, tokenizer: Any, dtype: torch.dtype) -> None:
    model.config.dtype = dtype
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    save_file(snapshot(model, dtype), folder / "model.safetensors", metadata={"format": "pt"})


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("out", type=Path, metavar="OUT")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a model id")
    add("--steps", type=int, default=24)
    add("--keep-from", type=int, default=0, metavar="STEP", help="save no earlier step")
    add("--lr", type=float, default=3e-6)
    add("--masters", action="store_true", help="save the FP32 masters instead of their BF16 cast")
    add("--fresh", action="store_true", help="leave masters at their BF16 values, as in a new run")
    add("--seed", type=int, default=0)
    add("--threads", type=int, default=2)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    rng = random.Random(options.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    if not options.fresh:
        settle(model)
    optimizer = torch.optim.AdamW(
        model.parameters(), options.lr, betas=(0.9, 0.99), weight_decay=0.0, fused=True
    )

    for step in range(options.steps + 1):
        if step:
            old = snapshot(model, torch.bfloat16)
            rewards = [learn_from(model, tokenizer, *ask(rng)) for _ in range(QUESTIONS_PER_STEP)]
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            changed = share_changed(old, snapshot(model, torch.bfloat16))
            reward = sum(rewards) / len(rewards)
            print(f"step {step}: reward {reward:.2f}, {changed:.3%} of BF16 changed", flush=True)
        if step >= options.keep_from:
            dtype = torch.float32 if options.masters else torch.bfloat16
            save(options.out / f"step_{step:03d}", model, tokenizer, dtype)


if __name__ == "__main__":
    main()
