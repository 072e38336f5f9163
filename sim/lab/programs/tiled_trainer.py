"""Publishes real steps of a Llama, tiled into a larger one: HOME LAYERS CHECKPOINT.

The MLP of each layer is all of the real model's MLPs side by side, so the tensors are as few and as
large as a large model's, and change as real ones do. The result runs, but its output is nonsense.
An order loads a checkpoint, and the line after it publishes that. An empty order ends the run,
and asks what this machine's limits are.
"""

import json
import re
import shutil
import sys
import time
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path

import numpy as np
import torch
from blake3 import blake3
from safetensors.torch import load_file

from pulse_p2p import Publisher
from pulse_p2p.protocols.policy import segments, strides

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_MLP_AXES = {"gate_proj": 0, "up_proj": 0, "down_proj": 1}


def emit(event: str, **facts: object) -> None:
    print(json.dumps({"event": event, **facts}), flush=True)


def tiled_weights(folder: Path, layers: int, depth: int) -> dict[str, torch.Tensor]:
    """The layers share their MLP's memory here, but not in the publisher's copies or a server."""
    real = load_file(folder / "model.safetensors")
    kept = (name for name in real if not (layer := _LAYER.match(name)) or int(layer[1]) < layers)
    weights = {name: real[name].clone() for name in kept}
    for part, axis in _MLP_AXES.items():
        names = [f"model.layers.{layer}.mlp.{part}.weight" for layer in range(depth)]
        weights |= dict.fromkeys(names[:layers], torch.cat([real[name] for name in names], axis))
    return weights


def tile_files(source: Path, layers: int, out: Path) -> int:
    """Returns how many layers the real model has."""
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((out / "config.json").read_text())
    depth: int = config["num_hidden_layers"]
    if layers > depth:
        sys.exit(f"the model has only {depth} layers")
    config |= {
        "num_hidden_layers": layers,
        "intermediate_size": depth * config["intermediate_size"],
    }
    (out / "config.json").write_text(json.dumps(config))
    return depth


def limits_s(weights: dict[str, torch.Tensor]) -> dict[str, float]:
    """The time that one core takes to copy, hash and read this many bytes, at its best."""
    distinct = {tensor.data_ptr(): tensor for tensor in weights.values()}.values()
    data = torch.cat([tensor.view(torch.uint8).ravel() for tensor in distinct]).numpy()
    spare, scale = data.copy(), sum(tensor.nbytes for tensor in weights.values()) / data.size

    def timed(job: Callable[[], object]) -> float:
        began = time.perf_counter()
        job()
        return time.perf_counter() - began

    jobs: dict[str, Callable[[], object]] = {
        "copy_s": lambda: np.copyto(spare, data),
        "hash_s": lambda: blake3(data.data).digest(),
        "read_s": data.max,
    }
    return {name: scale * min(timed(job) for _ in range(3)) for name, job in jobs.items()}


def main(home: Path, layers: int, first: Path) -> None:
    files, usual_bytes = home.with_name("files"), segments.MIN_WEIGHT_BYTES
    # Spans are made in the lull between real steps, and here there is none.
    strides.newest_ends = lambda inventory: []
    depth = tile_files(first, layers, files)
    with Publisher(home, config=files) as publisher:
        for step, order in enumerate(takewhile(bool, map(json.loads, sys.stdin))):
            segments.MIN_WEIGHT_BYTES = usual_bytes if order["overlaps"] else sys.maxsize
            weights = tiled_weights(Path(order["checkpoint"]), layers, depth)
            emit("loaded", version=step)
            sys.stdin.readline()
            began_at = time.time()
            publication = publisher.publish(weights, step)
            copied_at, version = time.time(), publication.version
            times = {"began_at": began_at, "copied_at": copied_at, "signed_at": time.time()}
            emit("published", version=version, invite=publisher.invite, **times)
    emit("limits", **limits_s(weights))
    sys.stdin.read()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
