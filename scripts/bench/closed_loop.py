#!/usr/bin/env python3
"""Train twice with the same seeds, and compare every rollout, loss and final weight.

The first run is closed_loop.py, with worker processes behind the gateway. The second uses no part
of pulse-p2p's delivery or gateway: it copies the full weights into a sampling model every step, and
shares only the sampler with the workers.
"""

import argparse
import copy
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from pulse_p2p import Publisher
from pulse_p2p.api import seeded
from pulse_p2p.common.units import show_bytes
from pulse_p2p.engines.builtin.plain import Plain
from pulse_p2p.engines.builtin.runner import Read
from pulse_p2p.store.home import Home
from pulse_p2p.tools.demo.grpo import Group, Lesson, Trainer, cast, padded, share_changed
from pulse_p2p.tools.demo.models import load_model
from pulse_p2p.tools.demo.task import as_prompt, ask
from scripts import closed_loop

History = list[tuple[list[Group], Lesson]]


@contextmanager
def workers(count: int, folder: Path, invite: str) -> Iterator[None]:
    """One thread each, as here: the order of a sum can depend on the number of threads."""

    def watch(worker: subprocess.Popen[bytes]) -> None:
        worker.wait()
        if not leaving.is_set():  # the trainer could wait for ever
            print(f"a worker stopped with status {worker.returncode}", file=sys.stderr)
            os.kill(os.getpid(), signal.SIGINT)

    leaving, started = threading.Event(), []
    try:
        for number in range(count):
            command = closed_loop.serve_command(invite, folder / f"worker-{number}")
            command += ["--device", "cpu"]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            started.append(subprocess.Popen(command, env=environment, stdout=sys.stderr))
            threading.Thread(target=watch, args=[started[-1]], daemon=True).start()
        yield
    finally:
        leaving.set()
        for worker in started:
            worker.kill()
            worker.wait()


def through_the_swarm(name: str, steps: int, worker_count: int) -> tuple[History, Any]:
    model, tokenizer = load_model(name)
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder, "run")
        options = {"listen": [closed_loop.LOOPBACK], "gateway": {"check": 0.1, "device": "cpu"}}
        with (
            Publisher(home, tokenizer=tokenizer, **options) as publisher,
            workers(worker_count, Path(folder), publisher.invite),
        ):
            history = list(closed_loop.learn(model, tokenizer, publisher, steps))
        manifests = list(Home(home).ledger.line.values())
    patch_bytes = sum(manifest.patch.size_bytes for manifest in manifests[1:])
    full_bytes = steps * manifests[0].model_bytes
    print(f"{show_bytes(patch_bytes)} of patches, for {show_bytes(full_bytes)} of full copies")
    return history, model


def with_full_copies(name: str, steps: int) -> tuple[History, Any]:
    model, tokenizer = load_model(name)
    sampler = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=torch.bfloat16)
    sampler.eval()
    trainer, history = Trainer(model, tokenizer, closed_loop.LEARNING_RATE), []
    for step in range(steps):
        sampler.load_state_dict(model.state_dict())
        seeds = range(step * closed_loop.QUESTIONS, (step + 1) * closed_loop.QUESTIONS)
        groups = [roll_out(sampler, tokenizer, seed) for seed in seeds]
        history.append((groups, trainer.learn(groups)))
    return history, model


@torch.inference_mode()
def roll_out(model: Any, tokenizer: Any, seed: int) -> Group:
    question = ask(random.Random(seed))
    prompt, end = tokenizer.encode(as_prompt(question, tokenizer)), tokenizer.eos_token_id
    runner, running = Plain(model), list(range(closed_loop.ANSWERS))
    made: list[list[int]] = [[] for _ in running]
    logprobs: list[list[float]] = [[] for _ in running]
    logits = runner.read([Read(0, prompt, 1)]).float().expand(len(running), -1)
    for row in running[1:]:
        runner.fork(0, row, len(prompt))
    for count in range(1, closed_loop.ANSWER_TOKENS + 1):
        draws = [seeded.Draw(seed, row, len(prompt) + count - 1) for row in running]
        picked = seeded.pick(logits, draws).tolist()
        for row, token, scores in zip(running, picked, logits.log_softmax(-1), strict=True):
            made[row].append(token)
            logprobs[row].append(scores[token].item())
        running = [row for row in running if made[row][-1] != end]
        if not running or count == closed_loop.ANSWER_TOKENS:
            break
        logits = runner.read([Read(row, made[row][-1:], 1) for row in running]).float()
    return Group(question, prompt, padded(made, end), padded(logprobs, 0.0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=closed_loop.MODEL, help="a folder, a model id or 'tiny'")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)

    torch.manual_seed(0)
    ours, our_model = through_the_swarm(options.model, options.steps, options.workers)
    torch.manual_seed(0)
    theirs, their_model = with_full_copies(options.model, options.steps)
    torch.manual_seed(0)
    moved = share_changed(cast(load_model(options.model)[0]), cast(our_model))

    print(f"{'step':>4}{'loss, swarm':>26}{'loss, full copies':>26}  rollouts")
    for step, (our, their) in enumerate(zip(ours, theirs, strict=True), 1):
        verdict = "equal" if our[0] == their[0] else "DIFFERENT"
        print(f"{step:4}{our[1].loss!r:>26}{their[1].loss!r:>26}  {verdict}")
    pairs = zip(our_model.parameters(), their_model.parameters(), strict=True)
    differing = sum(int((a.view(torch.int32) != b.view(torch.int32)).sum()) for a, b in pairs)
    print(f"training changed {moved:.2%} of the BF16 weights")
    print(f"{differing} of {our_model.num_parameters():,} final FP32 masters differ")
    if differing or ours != theirs:
        sys.exit("the two runs are not the same")
    print("bit-identical")


if __name__ == "__main__":
    main()
