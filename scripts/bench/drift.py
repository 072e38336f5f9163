#!/usr/bin/env python3
"""Follow a tiny model through many GRPO steps in three ways, and count the weights that are wrong.

    patches         a Publisher's, committed by a Subscriber
    BF16 deltas     the difference of two BF16 versions, sent in BF16 and added
    master deltas   the optimizer's FP32 update, sent in BF16 and added

No follower is ever given full weights again after the first version.
"""

import argparse
import copy
import random
import sys
import tempfile

import torch

from pulse_p2p import Publisher, Subscriber
from pulse_p2p.tools.demo.grpo import Trainer, cast, settle, share_changed
from pulse_p2p.tools.demo.models import tiny_model
from pulse_p2p.tools.demo.task import ask
from scripts.bench.training import sample

Weights = dict[str, torch.Tensor]


def add_difference(follower: Weights, old: Weights, new: Weights) -> None:
    for name, weight in follower.items():
        weight += (new[name] - old[name]).bfloat16()


def describe(follower: Weights, truth: Weights) -> str:
    wrong = round(share_changed(follower, truth) * sum(map(torch.numel, truth.values())))
    error = max((follower[name].float() - truth[name].float()).abs().max() for name in truth)
    return f"{wrong:>16,}{error:>10.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--lr", type=float, default=3e-6)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rng = random.Random(0)
    model, tokenizer = tiny_model(width=96, layers=2)
    settle(model)
    trainer = Trainer(model, tokenizer, options.lr)
    patched, by_versions, by_masters = copy.deepcopy(model).bfloat16(), cast(model), cast(model)

    print(
        f"{model.num_parameters():,} weights; each column gives the wrong ones and the worst error"
    )
    print(f"{'step':>5}{'patches':>26}{'BF16 deltas':>26}{'master deltas':>26}")
    with (
        tempfile.TemporaryDirectory() as home,
        Publisher(home, seed=False) as publisher,
        Subscriber(patched, home) as subscriber,
    ):
        for step in range(options.steps + 1):
            if step:
                old_masters, old = copy.deepcopy(cast(model, torch.float32)), cast(model)
                group = sample(model, tokenizer, ask(rng), answer_tokens=4)
                trainer.learn([group], on_policy=True)
                add_difference(by_versions, old, cast(model))
                add_difference(by_masters, old_masters, cast(model, torch.float32))
            subscriber.prepare(publisher.publish(model, step=step).version)
            subscriber.commit()
            if share_changed(cast(patched), cast(model)):
                sys.exit(f"the patched model is wrong at step {step}")
            if step in (1, 10, 100, options.steps):
                followers = cast(patched), by_versions, by_masters
                columns = "".join(describe(follower, cast(model)) for follower in followers)
                print(f"{step:5}{columns}", flush=True)


if __name__ == "__main__":
    main()
