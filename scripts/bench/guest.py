"""Measure whether a volunteer keeps within --max-memory, and what `pause` gives back. Linux only.

    python -m scripts.bench.guest CHECKPOINT [--backend torch] [--precision 8bit] [--device cuda]

A real `serve --work` is first refused, and is then given the size that its refusal named. It fills
its cache for a gateway and scores a prompt. It is paused in the middle of a job, and must finish
that job when it resumes. Then it takes a usual step, a large one and a dense one, between requests.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch

from pulse_p2p.common.units import parse_bytes, show_bytes
from pulse_p2p.node import status
from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import Home
from pulse_p2p.store.state import SERVED
from pulse_p2p.weights.checkpoint import Checkpoint
from scripts.bench.made_up import write_step
from tests import commands
from tests.processes import LONG_PATIENCE_S, NodeProcess, eventually, run

STEPS = 101, 29, 1  # one weight in so many changes


class Bench:
    def __init__(self, root: Path, stack: ExitStack, options: argparse.Namespace) -> None:
        self.root, self.stack, self.options, self.folder = root, stack, options, options.checkpoint
        self.owner, self.home, self.numbers = (
            Home.create(root / "owner", []),
            root / "guest",
            count(),
        )
        publish(self.owner, Checkpoint(self.folder), cache=False)
        self.gateway = self.start(root / "owner", "gateway", "--check", 0, "--precision", "8bit")
        self.clients = stack.enter_context(ThreadPoolExecutor(options.prompts))
        self.flags = "--work", "--join", self.gateway.invite, "--backend", options.backend
        self.flags += "--precision", options.precision, "--device", options.device

    def start(self, home: Path, command: str, *flags: object) -> NodeProcess:
        process = NodeProcess(home, "--port", 0, *flags, command=command)
        return self.stack.enter_context(closing(process))

    def least_memory(self) -> str:
        flags = "--home", self.home, "--port", 0, "--listen", "none", "--max-memory", "1MB"
        said = run("serve", *self.flags, *flags).stderr.splitlines()[-1]
        print(f"{said}\nBy then it had fetched {show_bytes(Home(self.home).disk_bytes())}.")
        size = re.search(r"needs (\S+ \S+)", said)
        assert size and not Home(self.home).newest_held()
        return size[1]

    def ask(self, prompt_tokens: int, max_tokens: int, **fields: Any) -> Any:
        prompt = [next(self.numbers) % 200, *(at % 200 for at in range(1, prompt_tokens))]
        body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "logprobs": 0}
        url = f"{self.gateway.url}/completions"
        reply = httpx.post(url, json=body | fields, timeout=LONG_PATIENCE_S)
        assert reply.is_success, reply.text
        return reply.json()

    def step(self, every: int) -> int:
        write_step(self.folder, folder := self.root / f"step-{next(self.numbers)}", every)
        self.folder = folder
        return publish(self.owner, Checkpoint(folder), cache=False).version

    def figure(self, section: str, name: str) -> float:
        figures = status.sections(self.home)[section].figures
        return next(figure.value for figure in figures if figure.name == name)

    def in_use(self, server: NodeProcess) -> str:
        said = show_bytes(psutil.Process(server.process.pid).memory_info().rss)
        if self.options.device.startswith("cuda") and torch.cuda.is_available():
            free_bytes, total_bytes = torch.cuda.mem_get_info(self.options.device)
            said += f" (all users of the GPU: {show_bytes(total_bytes - free_bytes)})"
        return said

    def fill(self, server: NodeProcess) -> None:
        prompts = range(self.options.prompts)
        tokens = self.options.prompt_tokens
        list(self.clients.map(lambda _: self.ask(tokens, 4, n=4), prompts))
        print(f"after prompts, the peak is {show_bytes(peak_bytes(server))}")
        self.ask(tokens, 1, prompt_logprobs=0)
        print(f"after scoring, {show_bytes(peak_bytes(server))}")

    def take_steps(self, server: NodeProcess) -> None:
        for every in STEPS:
            version = self.step(every)
            self.ask(8, 4, n=4)
            server.wait_for("serving", LONG_PATIENCE_S, version=version)
            self.ask(8, 4, n=4)
            print(f"after a step of 1 in {every}, {show_bytes(peak_bytes(server))}")

    def pause(self, server: NodeProcess) -> None:
        job = self.clients.submit(self.ask, 8, self.options.reply_tokens)
        eventually(lambda: self.figure("work", "running") or job.done())
        before = self.in_use(server)
        took_s = timed(lambda: print(commands.cli("pause", "--home", self.home)))
        print(f"`pause` took {took_s:.2f} s, and left {self.in_use(server)} of {before}")
        eventually(lambda: not self.figure("work", "running"))
        assert not job.done(), "the job ended before the pause; raise --reply-tokens"
        refusal = httpx.post(f"{server.url}/completions", json={"prompt": "a"})
        assert refusal.status_code == 503 and "paused" in refusal.text, refusal.text
        server.wait_for("held", LONG_PATIENCE_S, version=(version := self.step(STEPS[0])))
        assert not server.find("serving", version=version)
        commands.cli("resume", "--home", self.home)
        print(f"after `resume`, it serves in {timed(self.serving):.2f} s")
        assert job.result()["usage"]["completion_tokens"] == self.options.reply_tokens

        commands.cli("pause", "--for", "3s", "--home", self.home)
        until = json.loads(commands.cli("status", "--home", self.home, "--json"))["pause"]["until"]
        self.ask(8, 1)
        print(f"after the end of `--for`, a reply comes in {time.time() - until:.2f} s")
        assert time.time() > until

    def serving(self) -> None:
        index = Home(self.home).index
        eventually(lambda: index.get(SERVED) is not None, LONG_PATIENCE_S)


def timed(job: Callable[[], object]) -> float:
    began = time.monotonic()
    job()
    return time.monotonic() - began


def peak_bytes(server: NodeProcess) -> int:
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--backend", default="torch")
    parser.add_argument("--precision", default="full")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--max-memory", help="by default, the least that `serve` accepts")
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=500)
    parser.add_argument("--reply-tokens", type=int, default=100, help="of the job that is paused")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        bench = Bench(Path(root), stack, options)
        cap = options.max_memory or bench.least_memory()
        server = bench.start(bench.home, "serve", *bench.flags, "--max-memory", cap)
        server.wait_for("serving", LONG_PATIENCE_S)
        print(next(line for line in server.log.read_text().splitlines() if "model runs" in line))
        print(f"after loading, the peak is {show_bytes(peak_bytes(server))}")
        bench.fill(server)
        bench.pause(server)
        bench.take_steps(server)
        share = (peak := peak_bytes(server)) / parse_bytes(cap)
        print(f"The peak was {show_bytes(peak)}, or {share:.0%} of --max-memory {cap}.")
    sys.exit(share > 1)


if __name__ == "__main__":
    main()
