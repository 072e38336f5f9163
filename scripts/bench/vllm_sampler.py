"""What our sampler costs inside a real vLLM, in tokens a second.

    python -m scripts.bench.vllm_sampler MODEL_FOLDER [--tokens 48] -- VLLM_COMMAND [MORE_ARGUMENTS]

It starts vLLM as `node --start-engine --work` does, in a network namespace that has only loopback.
Requests for vLLM's own sampler and for ours then take turns on that one engine.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import httpx

from pulse_p2p.api.requests import Completion
from pulse_p2p.engines.plugins.orders import FIELD, Order, Rules
from pulse_p2p.engines.started.launch import Launch
from pulse_p2p.engines.started.process import Process
from scripts.check.namespace import isolate
from tests.processes import LONG_PATIENCE_S, eventually

KEY, PROMPT = "key", [*range(100, 116)]
CASES = [(1, {}), (16, {}), (16, {"top_p": 0.9})]


def bodies(choices: int, sampling: dict) -> dict[str, list[dict]]:
    rules = Rules.of(Completion(prompt="", logprobs_mode="processed_logprobs", **sampling), [])
    orders = (Order(rules, 1, choice, len(PROMPT)).encode() for choice in range(choices))
    return {
        "vLLM's": [sampling | {"seed": choice} for choice in range(choices)],
        "ours": [{"temperature": 0, "vllm_xargs": {FIELD: order}} for order in orders],
    }


def tokens_per_s(client: httpx.Client, requests: list[dict], tokens: int) -> float:
    def count(fields: dict) -> int:
        usual = {"prompt": PROMPT, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0}
        reply = client.post("/v1/completions", json=usual | fields).raise_for_status()
        return reply.json()["usage"]["completion_tokens"]

    began_at = time.monotonic()
    with ThreadPoolExecutor(len(requests)) as pool:
        return sum(pool.map(count, requests)) / (time.monotonic() - began_at)


def measure(client: httpx.Client, options: argparse.Namespace) -> None:
    print("| Choices | Sampling | vLLM's sampler | Ours |\n|---:|---|---:|---:|")
    for choices, sampling in CASES:
        kinds = bodies(choices, sampling := {"temperature": 0.8} | sampling).values()
        for requests in kinds:
            tokens_per_s(client, requests, 2)  # vLLM compiles its sampler at the first use
        rounds = [
            [tokens_per_s(client, requests, options.tokens) for requests in kinds]
            for _ in range(options.rounds)
        ]
        theirs, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {choices} | {sampling} | {theirs:.1f} | {ours:.1f} |", flush=True)


def is_up(client: httpx.Client, vllm: Process) -> bool:
    assert vllm.wait() is None, vllm.cause()
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("model", type=Path)
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory() as folder:
        launch = Launch(options.command[0], options.command[1:], None, 16, Path(folder))
        with closing(launch.start(options.model, KEY, is_sparse=False)) as vllm:
            client = httpx.Client(base_url=launch.url, timeout=LONG_PATIENCE_S, trust_env=False)
            client.headers["Authorization"] = f"Bearer {KEY}"
            eventually(lambda: is_up(client, vllm), LONG_PATIENCE_S)
            measure(client, options)


if __name__ == "__main__":
    main()
