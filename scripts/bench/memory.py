"""Measure a server's memory and speed at full precision and in 8 bits, on both back ends.

    python -m scripts.bench.memory CHECKPOINT
    python -m scripts.bench.memory --layers 4    # a made-up model with Qwen2.5-7B's widths

Each step moves a random hundredth of the weights by their last bit. That is harder than training,
which moves mostly small weights, and often the same ones. Each row is a process of its own that
loads the model, follows the steps and generates. Linux only.
"""

import argparse
import multiprocessing
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path

import numpy as np
import torch
import transformers

from pulse_p2p.engines.builtin.backends import choose
from pulse_p2p.engines.builtin.runner import Read
from pulse_p2p.engines.choices import Backend
from pulse_p2p.model.live import LiveModel
from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import Home
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.files import CONFIG, make_shards
from pulse_p2p.weights.precision import Precision, held_bytes, working_bytes
from pulse_p2p.weights.snapshot import Snapshot
from pulse_p2p.weights.table import BLOCK_BYTES, Block, BlockRef, Layout, Tensor

QWEN_7B = {"vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944}
QWEN_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4, "dtype": "bfloat16"}
CHANGED_SHARE, PROMPT_TOKENS = 0.01, 64


class MadeUp(Snapshot):
    """Random weights that take no memory, since each block is a stretch of one pool."""

    def __init__(self, layers: int) -> None:
        config = transformers.Qwen2Config(num_hidden_layers=layers, **QWEN_7B)
        with torch.device("meta"):
            state = transformers.Qwen2ForCausalLM(config).state_dict()
        self.layout = Layout(Tensor(name, "BF16", tuple(t.shape)) for name, t in state.items())
        self.files = {**make_shards(self.layout), CONFIG: config.to_json_string().encode()}
        torch.manual_seed(0)
        self._pool = (0.02 * torch.randn(BLOCK_BYTES)).bfloat16().view(torch.uint8).numpy()

    def read(self, block: BlockRef) -> Block:
        start = 2 * chance(block, 0).integers(BLOCK_BYTES // 2)
        return self._pool[start : start + block.size_bytes].copy()


class Stepped(Snapshot):
    def __init__(self, start: Snapshot, steps: int) -> None:
        self.layout, self.files, self._start, self._steps = start.layout, start.files, start, steps

    def read(self, block: BlockRef) -> Block:
        words = np.require(self._start.read(block), requirements="W").view(np.uint16)
        for step in range(1, self._steps + 1):
            words[
                chance(block, step).integers(words.size, size=int(CHANGED_SHARE * words.size))
            ] ^= 1
        return words.view(np.uint8)


def chance(block: BlockRef, step: int) -> np.random.Generator:
    return np.random.default_rng([step, block.offset, *block.tensor.name.encode()])


def resident_gb(field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-9


def cpu_s(work: Callable[..., object], *arguments: object) -> float:
    began = time.process_time()
    work(*arguments)
    return time.process_time() - began


def measure(path: Path, backend: Backend, precision: Precision) -> None:
    transformers.utils.logging.disable_progress_bar()
    recipe, open_runner = choose(backend, precision, "cpu", "auto")
    live, bare_gb = LiveModel(home := Home(path), recipe), resident_gb()
    first, *others = home.ledger.line.values()
    start_s = cpu_s(live.move_to, first)
    runner, start_gb = open_runner(live.model, 16, 256, None), resident_gb("VmHWM")

    @torch.inference_mode()
    def tokens_per_s(rows: int, tokens: int, rounds: int) -> float:
        reads = [Read(row, list(range(100 * row, 100 * row + tokens)), 1) for row in range(rows)]
        took_s = min(cpu_s(runner.read, reads) for _ in range(rounds))
        for row in range(rows):
            runner.drop(row)
        return rows * tokens / took_s

    rates = tokens_per_s(1, 1, 4), tokens_per_s(16, 1, 3), tokens_per_s(1, PROMPT_TOKENS, 2)
    steps_s, pauses_s, steady_gb = [], [], []
    for version in others:
        began = time.process_time()
        pauses_s.append(cpu_s(live.commit, live.prepare(version)))
        live.settle()
        steps_s.append(time.process_time() - began)
        steady_gb.append(resident_gb())
    sizes = bare_gb, start_gb, max(steady_gb), resident_gb("VmHWM")
    times = start_s, statistics.median(steps_s), statistics.median(pauses_s)
    cells = (
        *(f"{gb:.2f}" for gb in sizes),
        *(f"{s:.2f}" for s in times),
        *(f"{r:.1f}" for r in rates),
    )
    print(f"| {backend} | {precision} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, nargs="?", help="in BF16")
    parser.add_argument("--layers", type=int, default=4, help="the whole 7B model has 28")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument(
        "--backend", type=Backend, nargs="+", default=[Backend.TORCH, Backend.LLAMA_CPP]
    )
    parser.add_argument("--precision", type=Precision, nargs="+", default=list(Precision))
    parser.add_argument("--scratch", type=Path, help="a folder on a disk, not in memory")
    options = parser.parse_args()
    start = Checkpoint(options.checkpoint) if options.checkpoint else MadeUp(options.layers)
    tensors = start.layout.tensors
    full, coded = (sum(held_bytes(t, precision) for t in tensors) / 1e9 for precision in Precision)
    print(
        f"{full:.2f} GB; in 8 bits {coded:.2f}, and at most {working_bytes(tensors) / 1e9:.2f} more"
    )
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
        home, previous = Home.create(Path(folder, "home"), []), None
        for step in range(options.steps + 1):
            version = publish(home, new := Stepped(start, step), previous=previous, cache=False)
            previous = new, version.weights_id
        print(
            "| | | GB: libraries | start's peak | steady | peak | CPU s: start | step | pause",
            "| tokens a CPU second: 1 row | 16 rows | a prompt |",
            flush=True,
        )
        for row in product(options.backend, options.precision):
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=(home.path, *row)
            )
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"{' '.join(row)} failed")


if __name__ == "__main__":
    main()
