"""GRPO with a LoRA adapter at several learning rates: the merged patches, and what merging loses.

    python -m scripts.bench.lora [--rates 1e-5 1e-4 1e-3] [--steps 16] [--rank 8]

Each logprob column is the mean absolute difference from the PEFT model's, in FP32, over the tokens
that it sampled for fresh questions:

    merged   the published BF16 weights, run in FP32, so that only their rounding counts
    origin   the model without its adapter: how far training has moved it
    BF16     the PEFT model itself run in BF16: what an engine's arithmetic adds in any case
"""

import argparse
import random
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, get_peft_model

from pulse_p2p import Publisher
from pulse_p2p.common.units import show_bytes
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import checkout
from pulse_p2p.tools.demo.grpo import Group, Trainer
from pulse_p2p.tools.demo.models import load_model
from pulse_p2p.tools.demo.task import ask
from scripts.bench.training import sample

TEST_QUESTIONS = 3


@torch.no_grad()
def logprobs(model: Any, groups: list[Group], end: int) -> torch.Tensor:
    """Of each sampled token, up to an answer's first end token."""
    found = []
    for group in groups:
        answers = torch.tensor(group.answers)
        tokens = torch.cat([torch.tensor(group.prompt).expand(len(answers), -1), answers], 1)
        logits = model(tokens[:, :-1], logits_to_keep=answers.shape[1]).logits.float()
        is_end = (answers == end).long()
        each = logits.log_softmax(-1).gather(-1, answers.unsqueeze(-1)).squeeze(-1)
        found.append(each[is_end.cumsum(1) == is_end])
    return torch.cat(found)


def measure(name: str, rate: float, steps: int, rank: int, folder: Path) -> str:
    torch.manual_seed(0)
    rng, (plain, tokenizer) = random.Random(0), load_model(name)
    model: Any = get_peft_model(
        plain, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    )
    trainer, sizes = Trainer(model, tokenizer, rate), []
    # The last version is a base, so that it has a patch from the origin.
    with Publisher(folder / "home", tokenizer=tokenizer, seed=False, base_every=steps) as publisher:
        publisher.find_origin(model)
        publisher.publish(model)
        for _ in range(steps):
            trainer.learn([sample(model, tokenizer, ask(rng))], on_policy=True)
            sizes.append(publisher.publish(model).patch_bytes or 0)
    last = (home := Home(folder / "home")).require()
    checkout(home, last, folder / "merged")

    test = (
        [sample(model, tokenizer, ask(rng)) for _ in range(TEST_QUESTIONS)],
        tokenizer.eos_token_id,
    )
    truth, merged = logprobs(model, *test), logprobs(load_model(str(folder / "merged"))[0], *test)
    with model.disable_adapter():
        origin = logprobs(model, *test)
    adapter_bytes = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    for weight in model.parameters():  # as PEFT holds them, the adapter stays in FP32
        weight.data = weight.data if weight.requires_grad else weight.data.bfloat16()
    others = merged, origin, logprobs(model, *test)
    from_origin = last.origin.patch.size_bytes if last.origin else 0
    shown = map(show_bytes, (median(sizes), max(sizes), from_origin, adapter_bytes))
    gaps = (f"{(other - truth).abs().mean():.4f}" for other in others)
    return row(f"{rate:g}", *shown, *gaps, len(truth))


def row(*cells: object) -> str:
    return "".join(f"{cell!s:>13}" for cell in cells)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-5, 1e-4, 1e-3])
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rank", type=int, default=8)
    options = parser.parse_args()
    sizes = "median patch", "largest", "from origin", "adapter"
    print(row("rate", *sizes, "merged", "origin", "BF16", "tokens"))
    for rate in options.rates:
        with TemporaryDirectory() as folder:
            line = measure(options.model, rate, options.steps, options.rank, Path(folder))
        print(line, flush=True)


if __name__ == "__main__":
    main()
