"""Set `serve --backend llama.cpp`, through HTTP, beside llama.cpp's own programs.

    python -m scripts.bench.llama_cpp rates CHECKPOINT --programs BIN --source LLAMA_CPP
    python -m scripts.bench.llama_cpp versions CHECKPOINT NEXT --programs BIN --source LLAMA_CPP

BIN holds `llama-batched-bench` and `llama-server`, built for this CPU, and LLAMA_CPP is the source
tree with their converter. Rates count the tokens made, over the time to read prompts and make them.

`rates` gives each client its own prompt. `versions` asks for 8 choices of one long prompt after
another, while the two checkpoints are published in turn. There llama-server is restarted for each
version, and the choices that this cuts off go on from where they were. It is also timed when it
first ends the prompt that it has begun, and so serves older versions.
"""

import argparse
import itertools
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import torch
from httpx_sse import connect_sse

from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import Home
from pulse_p2p.weights.checkpoint import Checkpoint
from scripts.bench.server import figure
from tests.processes import LONG_PATIENCE_S, NodeProcess, eventually, serving

CHOICES = 8
SAMPLING = {"temperature": 1.0, "ignore_eos": True}
THREADS = str(torch.get_num_threads())
http = httpx.Client(timeout=LONG_PATIENCE_S, trust_env=False)


def prompt_of(length: int) -> list[int]:
    return random.choices(range(100, 20_000), k=length)


def timed(call: Callable[[], object]) -> float:
    began = time.monotonic()
    call()
    return time.monotonic() - began


def convert(options: argparse.Namespace, checkpoint: Path, out: Path) -> Path:
    kind = {"full": "bf16", "8bit": "q8_0"}[options.precision]
    converter = sys.executable, options.source / "convert_hf_to_gguf.py", "--outtype", kind
    subprocess.run([*converter, "--outfile", out, checkpoint], check=True, capture_output=True)
    return out


def served_rate(server: NodeProcess, clients: int, length: int, tokens: int) -> float:
    def ask(prompt: list[int]) -> None:
        body = SAMPLING | {"prompt": prompt, "max_tokens": tokens, "logprobs": 0}
        reply = http.post(f"{server.url}/completions", json=body).json()
        assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == tokens

    prompts = [prompt_of(length) for _ in range(clients)]
    with ThreadPoolExecutor(clients) as pool:
        return clients * tokens / timed(lambda: list(pool.map(ask, prompts)))


def bare_rate(program: list[object], clients: int, length: int, tokens: int) -> float:
    sizes = "-npl", clients, "-npp", length, "-ntg", tokens, "-c", clients * (length + tokens + 256)
    command = [*program, *sizes, "-t", THREADS, "--output-format", "jsonl"]
    lines = subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout
    return clients * tokens / float(json.loads(lines[lines.index(b"{") :].splitlines()[0])["t"])


def rates(options: argparse.Namespace, folder: Path) -> None:
    checkpoint = options.checkpoints[0]
    model = convert(options, checkpoint, folder / "model.gguf")
    bench = [options.programs / "llama-batched-bench", "-m", model]
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(serving(checkpoint, "--backend", name, *options.flags))
            for name in options.backends
        }
        if options.before:  # `python -m` takes the package from the folder that it runs in
            servers["before"] = stack.enter_context(serving(checkpoint, cwd=options.before))
        ways = {name: partial(served_rate, server) for name, server in servers.items()}
        for way in ways.values():
            way(2, 8, 2)  # warms it up
        for flash in ("on", "off"):
            ways[f"batched-bench -fa {flash}"] = partial(bare_rate, [*bench, "-fa", flash])
        for case in options.cases:
            sizes = clients, length, tokens = list(map(int, case.split("x")))
            rounds = [[way(*sizes) for way in ways.values()] for _ in range(options.rounds)]
            medians = list(map(statistics.median, zip(*rounds, strict=True)))
            print(f"{clients} clients, prompts of {length} tokens, replies of {tokens}")
            for name, rate in zip(ways, medians, strict=True):
                print(f"  {name:22}{rate:7.1f} tokens/s (the first: {medians[0] / rate:.2f} times)")


class Restarted:
    """llama-server, which must be restarted to take a new version."""

    def __init__(self, options: argparse.Namespace, model: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        cells = CHOICES * (options.prompt + options.tokens)
        self._command = [options.programs / "llama-server", "--port", port, "-t", THREADS]
        self._command += ["--offline", "-np", CHOICES, "-c", cells, *options.server_flags.split()]
        self._url, self._is_up = f"http://127.0.0.1:{port}", threading.Event()
        self.waiting: Path | None = None  # a version for the next prompt
        self._start(model)

    def _start(self, model: Path) -> None:
        command = list(map(str, [*self._command, "-m", model]))
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        eventually(self._answers, LONG_PATIENCE_S)
        self._is_up.set()

    def _answers(self) -> bool:
        with suppress(httpx.TransportError):
            return http.get(f"{self._url}/health").is_success
        return False

    def stop(self) -> None:
        self._is_up.clear()
        self._process.kill()
        self._process.wait()

    def restart(self, model: Path) -> None:
        self.stop()
        self.waiting = None
        self._start(model)

    def restart_later(self, model: Path) -> None:
        self.waiting = model

    def choices(self, prompt: list[int], deadline: float, tokens: int) -> int:
        """The tokens made. It may never end them, if reading them again outlasts a version."""
        if self.waiting:
            self.restart(self.waiting)
        made: list[list[int]] = [[] for _ in range(CHOICES)]
        self._stream(prompt, made, tokens)
        while time.monotonic() < deadline and (left := [ids for ids in made if len(ids) < tokens]):
            if not any(made):  # the choices can still share one reading of the prompt
                self._stream(prompt, made, tokens)
                continue
            with ThreadPoolExecutor(CHOICES) as pool:
                list(pool.map(lambda ids: self._stream(prompt + ids, [ids], tokens), left))
        return sum(map(len, made))

    def _stream(self, prompt: list[int], made: list[list[int]], tokens: int) -> None:
        body = SAMPLING | {"prompt": prompt, "n_cmpl": len(made), "stream": True}
        body |= {"n_predict": tokens - len(made[0]), "n_probs": 1, "return_tokens": True}
        body |= {"samplers": ["temperature"]}  # by default it truncates
        assert self._is_up.wait(LONG_PATIENCE_S)
        url = f"{self._url}/completion"
        with suppress(httpx.TransportError), connect_sse(http, "POST", url, json=body) as stream:
            for event in map(json.loads, (each.data for each in stream.iter_sse())):
                made[event["index"]] += event["tokens"]


@contextmanager
def every(interval_s: float, switch: Callable[[int], object]) -> Iterator[None]:
    def repeat() -> None:
        for number in itertools.count(1):
            if is_over.wait(began + number * interval_s - time.monotonic()):
                return
            switch(number)

    is_over, began = threading.Event(), time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            is_over.set()
        repeating.result()


def versions(options: argparse.Namespace, folder: Path) -> None:
    def rate(ask: Callable[[list[int], float], int], switch: Callable[[int], object]) -> float:
        tokens, began = 0, time.monotonic()
        with every(options.every, switch):
            while (now := time.monotonic()) < (deadline := began + options.seconds):
                tokens += ask(prompt_of(options.prompt), deadline)
        return tokens / (now - began)

    def ask(prompt: list[int], _deadline: float) -> int:
        body = SAMPLING | {"prompt": prompt, "max_tokens": options.tokens, "logprobs": 0}
        reply = http.post(f"{ours.url}/completions", json=body | {"n": CHOICES}).json()
        assert reply["usage"]["completion_tokens"] == CHOICES * options.tokens
        return int(reply["usage"]["completion_tokens"])

    def converted(number: int) -> Path:
        began = time.monotonic()
        file = convert(options, checkpoints[number % 2], folder / f"{len(converting_s)}.gguf")
        converting_s.append(time.monotonic() - began)
        return file

    checkpoints, converting_s = options.checkpoints, list[float]()
    flags = "--backend", "llama.cpp", "--on-switch", "continue", *options.flags
    with serving(checkpoints[0], *flags) as ours:
        home = Home(ours.home)
        own = rate(ask, lambda number: publish(home, Checkpoint(checkpoints[number % 2])))
        switches = sum(event["event"] == "serving" for event in ours.events) - 1
        eventually(lambda: not figure(ours, "batch_size"), LONG_PATIENCE_S)
        pause_s = figure(ours, "paused_seconds_total") / switches
    print(f"serve: {own:.1f} tokens/s over {switches} switches")
    files = [converted(0), converted(1)]
    theirs = Restarted(options, files[0])
    try:
        reload_s = min(converting_s) + (load_s := timed(partial(theirs.restart, files[0])))
        print(f"a pause of {pause_s:.3f} s is {pause_s / reload_s:.1%} of converting and loading")
        print(f"those take {reload_s:.2f} s, of which loading takes {load_s:.2f} s")
        sources = {"converted": converted, "ready": lambda number: files[number % 2]}
        restarts = {"at once": theirs.restart, "between prompts": theirs.restart_later}
        for source, when in itertools.product(sources, restarts):
            theirs.restart(files[0])
            other = rate(
                partial(theirs.choices, tokens=options.tokens),
                lambda number, take=restarts[when], file=sources[source]: take(file(number)),
            )
            print(f"llama-server, files {source}, restarted {when}: {other:.1f} tokens/s", end=" ")
            print(f"({other / own:.2f} of serve)")
    finally:
        theirs.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("measure", choices=["rates", "versions"])
    add("checkpoints", type=Path, nargs="+")
    add("--programs", type=Path, required=True)
    add("--source", type=Path, required=True)
    add("--precision", choices=["full", "8bit"], default="full")
    add("--backends", nargs="+", default=["llama.cpp", "torch"])
    add("--before", type=Path, help="a checkout of another release, whose server is timed too")
    add("--cases", nargs="+", default=["16x32x64", "1x32x64"], help="CLIENTSxPROMPTxREPLY")
    add("--rounds", type=int, default=3)
    add("--prompt", type=int, default=1024, help="tokens, for versions")
    add("--tokens", type=int, default=128, help="in a choice, for versions")
    add("--seconds", type=float, default=60, help="of each way, for versions")
    add("--every", type=float, default=10, help="seconds between versions")
    add("--server-flags", default="", help="more for llama-server")
    options = parser.parse_args()
    options.flags = "--device", "cpu", "--precision", options.precision
    with tempfile.TemporaryDirectory() as folder:
        {"rates": rates, "versions": versions}[options.measure](options, Path(folder))


if __name__ == "__main__":
    main()
