"""Run every test and benchmark that needs a GPU. scripts/gpu installs, and then calls this.

The benchmarks use a Llama with random weights, so nothing is downloaded. Each step has a share of
the ten minutes, and inherits what earlier steps left of theirs. One that overruns is stopped and
reported, and the rest still run. With `--device cpu`, the same steps run on a tiny model.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

LIMIT_S = 570  # which leaves time to start and to stop


class Step(NamedTuple):
    name: str
    weight: int  # its share of the time
    words: list[object]  # after `python -m`


def steps(device: str, out: Path, backends: list[str]) -> Iterator[Step]:
    old, new, on, is_rehearsal = out / "0", out / "1", ["--device", device], device == "cpu"
    width, layers, vocabulary = (128, 2, 1024) if is_rehearsal else (1024, 16, 49152)
    shape = ["--width", width, "--layers", layers, "--vocabulary", vocabulary]
    yield Step("a model", 1, ["scripts.bench.made_up", out, *shape])
    yield Step("tests", 5, ["pytest", "-q", "-m", "gpu", "-rs"])
    yield Step("Publisher", 2, ["scripts.bench.publisher", old, *on, "--steps", 3])
    yield Step("Subscriber", 2, ["scripts.bench.subscriber", old, new, *on, "--rounds", 3])
    yield Step("throughput", 3, ["scripts.bench.server", "throughput", old, *on, "--rounds", 1])
    pace = ["--every", 1, "--long-tokens", 600]
    yield Step("switching", 2, ["scripts.bench.server", "switching", old, new, *on, *pace])
    if sys.platform == "linux":
        for backend in backends:
            way = ["--backend", backend, "--precision", "8bit", "--max-memory", "8GB"]
            words = ["scripts.bench.guest", old, *on, *way, "--reply-tokens", 2000]
            yield Step(f"8 bits and pause in {backend}", 3, words)


def usable_backends(device: str) -> list[str]:
    """llama.cpp is asked in another process, since it would keep some of the GPU's memory."""
    ask = f"import pulse_p2p.engines.builtin.llama.library as it; it.usable_device({device!r})"
    command = [sys.executable, "-c", ask]
    if find_spec("llama_cpp") and not subprocess.run(command, capture_output=True).returncode:
        return ["torch", "llama.cpp"]
    print(f"llama.cpp is left out, since no build of it for {device} is installed.")
    return ["torch"]


def run(step: Step, device: str, limit_s: float) -> str:
    command = [sys.executable, "-m", *map(str, step.words)]
    print(f"\n== {step.name}: python -m {' '.join(command[2:])}", flush=True)
    environment = os.environ | {"TEST_DEVICE": device}
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            return "FAILED" if process.wait(limit_s) else "passed"
        except subprocess.TimeoutExpired:
            return "OUT OF TIME"
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)  # with the servers that it started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cuda:1 or mps")
    parser.add_argument(
        "--only", metavar="WORD", default="", help="the steps with this in their name"
    )
    options, end_at = parser.parse_args(), time.monotonic() + LIMIT_S
    best = torch.accelerator.current_accelerator(check_available=True)
    device = options.device or (best and best.type)
    if device != "cpu" and not (best and device.partition(":")[0] == best.type):
        sys.exit(f"torch {torch.__version__} finds no {device or 'GPU'} here, so nothing was run.")
    print(f"torch {torch.__version__} on {device}")
    results = []
    with tempfile.TemporaryDirectory() as out:
        first, *rest = steps(device, Path(out), usable_backends(device))
        chosen = [first, *(step for step in rest if options.only in step.name)]
        for at, step in enumerate(chosen):
            began, share = time.monotonic(), step.weight / sum(each.weight for each in chosen[at:])
            verdict = run(step, device, share * (end_at - began))
            results.append((step.name, verdict, time.monotonic() - began))
    print()
    for name, verdict, took_s in results:
        print(f"{name:32}{verdict:12}{took_s:4.0f} s")
    if device == "cpu":
        print("This was a rehearsal on the CPU. It shows nothing about a GPU.")
    sys.exit(any(verdict != "passed" for _, verdict, _ in results))


if __name__ == "__main__":
    main()
