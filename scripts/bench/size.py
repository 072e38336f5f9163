"""Measures whether cost grows with a model's size or a chain's length. Linux only.

    python -m scripts.bench.size size OLD NEW [--gb 1.4 14] [--scratch DIR]
    python -m scripts.bench.size chain CHECKPOINT... [--versions 50] [--scratch DIR]

`size` tiles one real update until it has each size, and runs the commands on it. Every tile is
rotated by a different amount, so no two blocks are alike. It needs 3.7 times the size on disk.
`chain` publishes real checkpoints back and forth, within this process.
"""

import argparse
import itertools
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pulse_p2p.codec.standalone import apply_patch
from pulse_p2p.owner.cache import MAX_PATCHES
from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import checkout
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.export import FolderWriter
from pulse_p2p.weights.files import make_shards
from pulse_p2p.weights.snapshot import Snapshot
from pulse_p2p.weights.table import Layout, Tensor, blocks_of

ROTATION_BYTES = 8 * 37


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    anonymous_bytes: int = 0
    read_bytes: int = 0
    written_bytes: int = 0


def write_tiled(source: Checkpoint, tensors: Sequence[Tensor], tiles: int, out: Path) -> None:
    def tiled(tensor: Tensor, tile: int) -> Tensor:
        return Tensor(f"tile{tile:03}.{tensor.name}", tensor.dtype, tensor.shape)

    model = Snapshot()
    model.layout = Layout(tiled(tensor, tile) for tensor in tensors for tile in range(tiles))
    model.files = make_shards(model.layout, shard_bytes=model.layout.size_bytes // 3 + 1)
    writer = FolderWriter(out, model)
    for tensor in tensors:
        data = np.concatenate([source.read(block) for block in blocks_of(tensor)])
        for tile in range(tiles):
            rotated = np.roll(data, tile * ROTATION_BYTES)
            for block in blocks_of(tiled(tensor, tile)):
                writer.write(block, rotated[block.offset :][: block.size_bytes])


def command(*arguments: object) -> Cost:
    started, peak_kb = time.perf_counter(), 0
    words = [sys.executable, "-m", "pulse_p2p", *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak_kb = max([peak_kb, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
            time.sleep(0.05)
    if ended[1]:
        sys.exit(f"{arguments[0]} failed")
    return Cost(
        time.perf_counter() - started, ended[2].ru_utime + ended[2].ru_stime, 1024 * peak_kb
    )


def commands(
    update: Sequence[Checkpoint], tensors: Sequence[Tensor], tiles: int, scratch: Path | None
) -> dict[str, Cost]:
    """`apply` and `checkout` check the weights id themselves, so success means bit-exact."""
    with tempfile.TemporaryDirectory(dir=scratch) as root:
        old, new, patch, out, home = (Path(root, n) for n in ("old", "new", "patch", "out", "home"))
        for source, folder in zip(update, (old, new), strict=True):
            write_tiled(source, tensors, tiles, folder)
        costs = {"diff": command("diff", old, new, "-o", patch)}
        costs["apply"] = command("apply", old, patch, "-o", out)
        shutil.rmtree(out)
        Home.create(home, [])
        costs["publish, the base"] = command("publish", old, "--home", home)
        shutil.rmtree(old)
        costs["publish, a patch"] = command("publish", new, "--home", home)
        shutil.rmtree(new)
        costs["checkout"] = command("checkout", "--home", home, "-o", out)
        print(f"{tiles} tiles: a patch of {patch.stat().st_size / 1e6:.1f} MB", file=sys.stderr)
    return costs


def size(update: Sequence[Checkpoint], sizes_gb: Sequence[float], scratch: Path | None) -> None:
    layout = update[0].layout
    sample = [min((t for t in layout.tensors if len(t.shape) > 1), key=lambda t: t.size_bytes)]
    commands(update, sample, 1, scratch)  # compiles the kernels, if they are not cached
    start_up = commands(update, sample, 1, scratch)
    print("| Command | Size | Wall | CPU | CPU per GB, less start-up | Anonymous memory |")
    print("|---|---|---|---|---|---|")
    for name, cost in start_up.items():
        print(f"| {name} | one small tensor | {cost.wall_s:.2f} s | {cost.cpu_s:.2f} s | | |")
    for wanted_gb in sizes_gb:
        tiles = max(1, round(wanted_gb * 1e9 / layout.size_bytes))
        gb = tiles * layout.size_bytes / 1e9
        for name, cost in commands(update, layout.tensors, tiles, scratch).items():
            print(
                f"| {name} | {gb:.2f} GB | {cost.wall_s:.1f} s | {cost.cpu_s:.1f} s "
                f"| {(cost.cpu_s - start_up[name].cpu_s) / gb:.2f} s "
                f"| {cost.anonymous_bytes / 1e6:.0f} MB |",
                flush=True,
            )


def measured(job: Callable[..., object], *arguments: object, **options: object) -> Cost:
    def counters() -> np.ndarray:
        io = re.findall(r"[rw]char: (\d+)", Path("/proc/self/io").read_text())
        return np.array([time.perf_counter(), time.process_time(), 0, *map(int, io)])

    before = counters()
    job(*arguments, **options)
    return Cost(*(counters() - before))


def chain(checkpoints: Sequence[Checkpoint], versions: int, scratch: Path | None) -> None:
    def show(name: str, costs: Sequence[Cost], combine: Callable[..., float] = sum) -> None:
        cost = Cost(*map(combine, zip(*costs, strict=True)))
        read, written = (count / checkpoints[0].layout.size_bytes for count in cost[3:])
        print(f"| {name} | {cost.wall_s:.2f} s | {cost.cpu_s:.2f} s | {read:.2f} | {written:.2f} |")

    walk = itertools.islice(itertools.cycle([*checkpoints, *checkpoints[-2:0:-1]]), versions + 1)
    print("| Job | Wall | CPU | Models read | Models written |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=scratch) as root:
        home, out = Home.create(Path(root, "home"), []), Path(root, "out")
        costs = [measured(publish, home, each, base_every=versions + 1) for each in walk]
        show("publish version 1, which loads the kernels", costs[1:2])
        cycle = MAX_PATCHES + 1  # one of this many rewrites the cache
        for first in sorted({2, versions + 1 - cycle}):
            name = f"publish versions {first}-{first + cycle - 1}, mean"
            show(name, costs[first : first + cycle], statistics.mean)
        show(f"checkout {versions} from the base", [measured(checkout, home, home.require(), out)])

        costs, old = [], checkpoints[0]
        for manifest in list(home.held().values())[1:]:
            assert manifest.patch
            out = Path(root, str(manifest.version))
            costs.append(measured(apply_patch, old, home.blob(manifest.patch).path, out))
            shutil.rmtree(Path(root, str(manifest.version - 1)), ignore_errors=True)
            old = Checkpoint(out)
        show(f"{versions} separate applies", costs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmark", choices=["size", "chain"])
    parser.add_argument("checkpoints", nargs="+", type=Path)
    parser.add_argument("--gb", nargs="*", type=float, default=[1.4, 14])
    parser.add_argument("--versions", type=int, default=50)
    parser.add_argument("--scratch", type=Path)
    options = parser.parse_args()
    if len(checkpoints := list(map(Checkpoint, options.checkpoints))) < 2:
        parser.error("give at least two checkpoints")
    if options.benchmark == "size":
        size(checkpoints[-2:], options.gb, options.scratch)
    else:
        chain(checkpoints, options.versions, options.scratch)


if __name__ == "__main__":
    main()
