#!/usr/bin/env python3
"""How many BF16 weights GRPO changes, per step and over k steps, varying one thing at a time.

Each run leaves FOLDER/RUN.json, and is not repeated while that exists. No checkpoint is saved.
The table and the plot show every run in FOLDER.
"""

import argparse
import json
import random
import time
from collections import deque
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from pulse_p2p.cli.output import print_table
from pulse_p2p.common.units import show_bytes
from pulse_p2p.model.tensors import describe_tensor
from pulse_p2p.tools.demo.grpo import Trainer, cast, settle, share_changed
from pulse_p2p.tools.demo.models import load_model
from pulse_p2p.tools.demo.task import ask, grade
from pulse_p2p.weights.snapshot import InMemory
from scripts.bench.codec import as_update, patch_bytes, pulse_bytes
from scripts.bench.training import PureBf16Trainer, sample

WARM_STEPS = 8  # Adam's first steps are its largest, so the k steps are counted from here
LONGEST_K = 32
ANSWERS, ANSWER_TOKENS = 4, 8
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Run(NamedTuple):
    model: str = "distilbert/distilgpt2"
    lr: float = 3e-6
    delay: int = 0  # steps between sampling a group and learning from it
    masters: str = "settled"  # or "fresh", as they were loaded, or "none", for pure BF16


RUNS = {
    "reference": Run(),
    "pure-bf16": Run(masters="none"),
    "lr-1e-6": Run(lr=1e-6),
    "lr-2e-5": Run(lr=2e-5),
    "delay-8": Run(delay=8),
    "smollm2": Run(model=SMOLLM2),
    "pure-bf16-lr-1e-6": Run(masters="none", lr=1e-6),
    "pure-bf16-lr-2e-5": Run(masters="none", lr=2e-5),
    "smollm2-pure-bf16": Run(model=SMOLLM2, masters="none"),
    "smollm2-fresh": Run(model=SMOLLM2, masters="fresh"),  # distilgpt2 comes as FP32
    "delay-32": Run(delay=32),
}
AUTHORS = {  # percent at k = 1, 8 and 32; docs/benchmarks.md says where from
    "authors: 7B, 3e-6": (0.86, 1.40, 1.96),
    "authors: 1.5B, 1e-6": (0.27, 0.37, 0.47),
    "authors: 1.5B, 3e-6": (0.57, 0.90, 1.23),
    "authors: 1.5B, 2e-5": (4.00, 6.52, 8.94),
}


def in_memory(weights: dict[str, torch.Tensor]) -> InMemory:
    arrays = {
        describe_tensor(name, w.dtype, w.shape): w.detach().view(-1).view(torch.uint8).numpy()
        for name, w in weights.items()
    }
    return InMemory(arrays, {})


def train(name: str, run: Run) -> dict[str, Any]:
    torch.manual_seed(0)
    rng = random.Random(0)
    model, tokenizer = load_model(run.model)
    if run.masters == "settled":
        settle(model)
    trainer = (PureBf16Trainer if run.masters == "none" else Trainer)(model, tokenizer, run.lr)
    torch.manual_seed(0)  # settling drew on it

    steps, per_step, over_k, rewards = WARM_STEPS + LONGEST_K, [], [], []
    waiting, new, ties = deque(), cast(model), 0
    for step in range(1, steps + 1):
        while len(waiting) <= min(run.delay, steps - step):
            question = ask(rng)
            waiting.append(
                sample(model, tokenizer, question, answers=ANSWERS, answer_tokens=ANSWER_TOKENS)
            )
        group = waiting.popleft()
        texts = tokenizer.batch_decode(group.answers, skip_special_tokens=True)
        ties += len({grade(text, group.question.truth) for text in texts}) == 1
        rewards.append(trainer.learn([group], on_policy=not run.delay).reward)
        old, new = new, cast(model)
        per_step.append(share_changed(old, new))
        if step == WARM_STEPS:
            anchor = new
        elif step > WARM_STEPS:
            over_k.append(share_changed(anchor, new))
        print(f"{name}, step {step}: {per_step[-1]:.3%} ({time.process_time():.0f} s)", flush=True)

    before, after = in_memory(old), in_memory(new)
    return {
        "per_step": per_step,
        "over_k": over_k,
        "rewards": rewards,
        "ties": ties,  # steps whose answers all got the same reward, and so had no gradient
        "full_bytes": after.layout.size_bytes,
        "patch_bytes": patch_bytes(before, after),
        "pulse_bytes": pulse_bytes(as_update(before, after)),
    }


def print_results(results: dict[str, Any]) -> None:
    ks = 1, 2, 4, 8, 16, 32
    rows = [("run", "step 1", "last 8", *(f"k={k}" for k in ks), "ties", "patch", "of PULSE's")]
    for name, found in results.items():
        per_step, over_k = found["per_step"], found["over_k"]
        shares = per_step[0], fmean(per_step[-8:]), *(over_k[k - 1] for k in ks)
        ours, theirs = found["patch_bytes"], found["pulse_bytes"]
        sizes = show_bytes(ours), f"{ours / theirs:.2f}"
        rows.append((name, *(f"{100 * share:.2f}" for share in shares), found["ties"], *sizes))
    print_table(rows)


def draw(results: dict[str, Any], path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.5, 3.8), layout="constrained")
    per_step, over_k = figure.subplots(1, 2, sharey=True)
    for (name, found), color in zip(results.items(), colormaps["tab20"].colors, strict=False):
        style = "--" if RUNS[name].masters == "none" else "-"
        for axes, shares in ((per_step, found["per_step"]), (over_k, found["over_k"])):
            axes.plot(range(1, len(shares) + 1), shares, style, color=color, label=name)
    for marker, (name, percents) in zip("ovs^", AUTHORS.items(), strict=True):
        shares = [percent / 100 for percent in percents]
        over_k.plot((1, 8, 32), shares, marker, color="black", fillstyle="none", label=name)
    per_step.set(title="Changed in each step", xlabel="step", yscale="log")
    over_k.set(title=f"Changed over k steps, from step {WARM_STEPS}", xlabel="k")
    per_step.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*over_k.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=list(RUNS), metavar="RUN")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.runs:
        if not (path := options.folder / f"{name}.json").exists():
            path.write_text(json.dumps(train(name, RUNS[name])))
    paths = {name: options.folder / f"{name}.json" for name in RUNS}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    print_results(results)
    if options.plot:
        draw(results, options.plot)


if __name__ == "__main__":
    main()
