#!/usr/bin/env python3
"""Make a chain of real RL checkpoints: GRPO on arithmetic questions, on the CPU.

Like a mixed-precision trainer, it keeps FP32 master weights under AdamW and saves them as BF16.
Each OUT/step_NNN is a Hugging Face folder. The benchmarks' two updates are the last steps of:

    python -m scripts.bench.make_chain typical --steps 24 --keep-from 23
    python -m scripts.bench.make_chain hot --steps 10 --keep-from 9 --lr 2e-5
"""

import argparse
import random
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from pulse_p2p.tools.demo.grpo import Trainer, cast, settle, share_changed
from pulse_p2p.tools.demo.models import load_model
from pulse_p2p.tools.demo.task import ask
from scripts.bench.training import sample

QUESTIONS_PER_STEP = 2


def save(folder: Path, model: Any, tokenizer: Any, dtype: torch.dtype) -> None:
    model.config.dtype = dtype
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    save_file(cast(model, dtype), folder / "model.safetensors", metadata={"format": "pt"})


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
    model, tokenizer = load_model(options.model)
    if not options.fresh:
        settle(model)
    trainer = Trainer(model, tokenizer, options.lr)

    for step in range(options.steps + 1):
        if step:
            old = cast(model)
            groups = [sample(model, tokenizer, ask(rng)) for _ in range(QUESTIONS_PER_STEP)]
            reward = trainer.learn(groups, on_policy=True).reward
            changed = share_changed(old, cast(model))
            print(f"step {step}: reward {reward:.2f}, {changed:.3%} of BF16 changed", flush=True)
        if step >= options.keep_from:
            dtype = torch.float32 if options.masters else torch.bfloat16
            save(options.out / f"step_{step:03d}", model, tokenizer, dtype)


if __name__ == "__main__":
    main()
