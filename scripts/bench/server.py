"""Measure the built-in server, as a process on loopback with `openai` clients.

    python -m scripts.bench.server throughput CHECKPOINT
    python -m scripts.bench.server switching CHECKPOINT NEXT_CHECKPOINT

`throughput` gives the same prompts to the server and to transformers' continuous batching. It also
checks that a short request overtakes a long one. `switching` publishes the two checkpoints in turn
while long requests run under `--on-switch continue`.
"""

import argparse
import itertools
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import openai
import psutil
import torch
import transformers

from pulse_p2p.node import status
from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import Home
from pulse_p2p.weights.checkpoint import Checkpoint
from tests.processes import LONG_PATIENCE_S, NodeProcess, eventually, serving


class Rate(NamedTuple):
    per_s: float
    per_cpu_s: float


def question(number: int) -> str:
    return (
        f"A farmer has {number + 12} sheep and buys {3 * number + 5} more. Explain how many he has."
    )


def connect(server: NodeProcess) -> Callable[..., Any]:
    client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)

    def complete(prompt: Any, max_tokens: int, stream: bool = False, **fields: Any) -> Any:
        extra = {"ignore_eos": True, "logprobs": 0, "return_token_ids": True} | fields
        return client.completions.create(
            model="any", prompt=prompt, max_tokens=max_tokens, stream=stream, extra_body=extra
        )

    return complete


def timed(process: psutil.Process, make_tokens: Callable[[], int]) -> Rate:
    began, cpu_s = time.monotonic(), sum(process.cpu_times()[:2])
    count = make_tokens()
    return Rate(count / (time.monotonic() - began), count / (sum(process.cpu_times()[:2]) - cpu_s))


def through(server: NodeProcess, prompts: list[str], tokens: int) -> Rate:
    """One client for each prompt."""
    ask = partial(connect(server), max_tokens=tokens)
    with ThreadPoolExecutor(len(prompts)) as clients:
        return timed(
            psutil.Process(server.process.pid),
            lambda: sum(reply.usage.completion_tokens for reply in clients.map(ask, prompts)),
        )


def directly(manager: Any, prompts: list[list[int]], tokens: int) -> Rate:
    def generate() -> int:
        manager.add_requests(prompts, max_new_tokens=tokens)
        return sum(len(manager.get_result(timeout=600).generated_tokens) for _ in prompts)

    return timed(psutil.Process(), generate)


def overtakes(server: NodeProcess) -> bool:
    """Whether 5 tokens come back while a request for 500 is still running."""
    ask, counted = connect(server), partial(figure, server, "batch_size")
    with ask(question(0), 500, stream=True) as long:
        next(long)
        began = time.monotonic()
        ask(question(1), 5)
        print(f"5 tokens, sent during 500, took {time.monotonic() - began:.2f} s")
        return bool(eventually(lambda: counted() == 1, LONG_PATIENCE_S))


def figure(server: NodeProcess, name: str) -> float:
    return next(f.value for f in status.sections(server.home)["serving"].figures if f.name == name)


def throughput(options: argparse.Namespace) -> bool:
    folder, tokens = options.checkpoints[0], options.tokens
    prompts = [question(number) for number in range(options.clients)]
    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompts).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=options.dtype)
    model.to(options.device)
    sampling = transformers.GenerationConfig(do_sample=True, top_k=0, eos_token_id=-1)
    sizes = transformers.ContinuousBatchingConfig(
        page_size=32,
        num_blocks=len(ids) * (2 + tokens // 32) * 2,
        max_batch_tokens=512,
        allow_block_sharing=False,
        auto_switch_to_flash=False,
        return_logprobs=True,
    )
    rates: dict[str, list[Rate]] = {"serve": [], "transformers": []}
    with (
        serving(folder, *options.flags) as server,
        model.continuous_batching_context_manager(
            sampling, continuous_batching_config=sizes
        ) as manager,
    ):
        through(server, prompts[:2], 2), directly(manager, ids[:2], 2)  # warms both up
        for _ in range(options.rounds):
            rates["serve"].append(through(server, prompts, tokens))
            rates["transformers"].append(directly(manager, ids, tokens))
            print(
                {name: f"{each[-1].per_cpu_s:.1f} per CPU-second" for name, each in rates.items()}
            )
        is_fair = overtakes(server)
        print(f"the server holds {psutil.Process(server.process.pid).memory_info().rss:,} bytes")
    medians = {
        name: Rate(*map(statistics.median, zip(*r, strict=True))) for name, r in rates.items()
    }
    for name, rate in medians.items():
        wall, cpu = (a / b for a, b in zip(medians["serve"], rate, strict=True))
        print(
            f"{name:13}{rate.per_s:7.1f} tokens/s (serve: {wall:.2f} times)"
            f"{rate.per_cpu_s:7.1f} per CPU-second (serve: {cpu:.2f} times)"
        )
    return is_fair


def switching(options: argparse.Namespace) -> bool:
    flags = *options.flags, "--on-switch", "continue", "--drain", "1s"
    with (
        serving(options.checkpoints[0], *flags) as server,
        ThreadPoolExecutor(options.clients) as clients,
    ):
        ask = partial(connect(server), max_tokens=options.long_tokens, return_weight_versions=True)
        home, began = Home(server.home), time.monotonic()
        requests = [clients.submit(ask, question(number)) for number in range(options.clients)]
        for number in itertools.count(1):
            if not wait(requests, began + number * options.every - time.monotonic()).not_done:
                break
            publish(home, Checkpoint(options.checkpoints[number % len(options.checkpoints)]))
        took_s = time.monotonic() - began
        eventually(lambda: not figure(server, "batch_size"), LONG_PATIENCE_S)
        paused_s = figure(server, "paused_seconds_total")
        switches = sum(event["event"] == "serving" for event in server.events) - 1
    whole = [each.result().choices[0] for each in requests if not each.exception()]
    whole = [choice for choice in whole if len(choice.token_ids) == options.long_tokens]
    print(f"{len(whole)} of {len(requests)} requests finished, in {took_s:.1f} s")
    print("versions in a reply:", sorted({len(choice.weight_versions) for choice in whole}))
    print(f"{switches} switches paused it for {paused_s:.3f} s, or {paused_s / took_s:.2%}")
    return len(whole) == len(requests) and switches > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["throughput", "switching"])
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64, help="in a reply, for throughput")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--long-tokens", type=int, default=200, help="in a reply, for switching")
    parser.add_argument("--every", type=float, default=5, help="seconds between versions")
    options = parser.parse_args()
    options.flags = "--device", options.device, "--dtype", options.dtype
    warnings.filterwarnings("ignore", "deprecated")  # openai, on /v1/completions
    print(f"torch {torch.__version__}, threads: {torch.get_num_threads()}")
    sys.exit(not {"throughput": throughput, "switching": switching}[options.measure](options))


if __name__ == "__main__":
    main()
