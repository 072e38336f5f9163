"""Measure what updates cost a long rollout, through a real gateway and volunteer on loopback.

    python -m scripts.bench.long_rollout [--model NAME] [--tokens N] [--check]

The same request is made twice: once while a version is published every five seconds, and once with
none. The volunteer has default flags. It gets half of the cores, and the trainer and its gateway
get the rest, since they would be on another machine. With `--check`, the request is made only under
updates, and the gateway checks it.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import httpx
import torch
import transformers

from pulse_p2p import Publisher
from pulse_p2p.node import status
from tests.processes import LONG_PATIENCE_S, LOOPBACK, NodeProcess

MOST_SLOWDOWN = 1.15
_CHANGED_SHARE = 0.01


@torch.no_grad()
def train(model: Any) -> None:
    """Stands in for a step of training: one weight in a hundred changes in its last bit."""
    for weight in model.parameters():
        bits = weight.view(-1).view(torch.int16)
        bits[torch.randint(len(bits), [int(len(bits) * _CHANGED_SHARE)])] ^= 1


def roll_out(publisher: Publisher, choices: int, tokens: int) -> tuple[float, dict[str, Any]]:
    body = {"prompt": list(range(100, 300)), "n": choices, "max_tokens": tokens, "seed": 1}
    body |= {"ignore_eos": True, "logprobs": 0, "return_weight_versions": True}
    began = time.monotonic()
    reply = httpx.post(
        f"{publisher.gateway_url}/completions",
        json=body,
        headers={"authorization": f"Bearer {publisher.gateway_key}"},
        timeout=10 * LONG_PATIENCE_S,
        trust_env=False,
    )
    if not reply.is_success or reply.json()["usage"]["completion_tokens"] != choices * tokens:
        sys.exit(f"the rollout did not finish: {reply.text[:500]}")
    return time.monotonic() - began, reply.json()


def serving_figures(volunteer: NodeProcess) -> dict[str, float]:
    time.sleep(1.5)  # they are written once a second
    return {each.name: each.value for each in status.sections(volunteer.home)["serving"].figures}


def measure(options: Any, model: Any, publisher: Publisher, volunteer: NodeProcess) -> bool:
    roll_out(publisher, 1, 2)  # waits for the volunteer's session, and warms it up
    ask = partial(roll_out, publisher, options.choices, options.tokens)
    with ThreadPoolExecutor(1) as client:
        asked, began = client.submit(ask), time.monotonic()
        for step in count(1):
            if wait([asked], began + step * options.every - time.monotonic()).done:
                break
            if options.check and step > options.versions:
                break  # the rest of the wait is for the check
            train(model)
            publisher.publish(model, step=step)
        took_s, reply = asked.result()
    spanned = min(len(choice["weight_versions"]) for choice in reply["choices"])
    figures = serving_figures(volunteer)
    jobs, paused_s = figures["requests_total"] - 1, figures["paused_seconds_total"]
    print(f"with updates: {took_s:.1f} s over {spanned} versions")
    print(f"the volunteer started {jobs:.0f} job(s) for it, and paused for {paused_s:.2f} s")
    if spanned < options.versions:
        print(f"that is fewer than {options.versions} versions; ask for more --tokens")
    if options.check:
        print(f"checked: {reply['checked']}")
        return bool(reply["checked"]) and spanned >= options.versions
    publisher.wait(peers=1)
    slowdown = took_s / (quiet_s := ask()[0])
    print(f"with none: {quiet_s:.1f} s, so updates made it {slowdown:.2f} times as long")
    return slowdown <= MOST_SLOWDOWN and spanned >= options.versions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--choices", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=2100, help="in each choice")
    parser.add_argument("--every", type=float, default=5, help="seconds between versions")
    parser.add_argument("--versions", type=int, default=20, help="that the rollout must span")
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    cores = sorted(os.sched_getaffinity(0))
    theirs, ours = cores[len(cores) // 2 :], cores[: len(cores) // 2] or cores
    os.sched_setaffinity(0, ours)
    torch.set_num_threads(len(ours))
    settings: dict[str, Any] = {"listen": [LOOPBACK], "gateway": {"check": float(options.check)}}
    with (
        tempfile.TemporaryDirectory() as root,
        Publisher(Path(root, "run"), tokenizer=tokenizer, **settings) as run,
    ):
        run.publish(model, step=0)
        run.wait()
        os.sched_setaffinity(0, theirs)  # a child inherits it
        volunteer = NodeProcess(
            Path(root, "volunteer"),
            *("--join", run.invite, "--work", "--port", 0),
            command="serve",
            env=os.environ | {"OMP_NUM_THREADS": str(len(theirs))},
        )
        os.sched_setaffinity(0, ours)
        with closing(volunteer):
            volunteer.wait_for("serving", LONG_PATIENCE_S)
            sys.exit(not measure(options, model, run, volunteer))


if __name__ == "__main__":
    main()
