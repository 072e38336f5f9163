"""Publishes real steps of a model whose layers are repeated: HOME TILES CHECKPOINT.

For each order it loads a checkpoint, publishes it, and prints when each part of that ended.
"""

import json
import re
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from blake3 import blake3
from safetensors.torch import load_file

from pulse_p2p import Publisher
from pulse_p2p.protocols import segments

_LAYER = re.compile(r"(?<=\.layers\.)\d+")


def emit(event: str, **facts: object) -> None:
    print(json.dumps({"event": event, **facts}), flush=True)


def tiled_weights(folder: Path, tiles: int, depth: int) -> dict[str, torch.Tensor]:
    """The tiles share their memory here, though not in the publisher's copies or in a server."""
    weights: dict[str, torch.Tensor] = {}
    for shard in folder.glob("*.safetensors"):
        for name, mapped in load_file(shard).items():
            tensor, layer = mapped.clone(), _LAYER.search(name)
            places = range(int(layer[0]), tiles * depth, depth) if layer else [0]
            weights |= {_LAYER.sub(str(place), name): tensor for place in places}
    return weights


def tile_files(source: Path, tiles: int, out: Path) -> int:
    """Returns how many layers one tile has."""
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors*"))
    config = json.loads((out / "config.json").read_text())
    depth: int = config["num_hidden_layers"]
    (out / "config.json").write_text(json.dumps(config | {"num_hidden_layers": tiles * depth}))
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


def main(home: Path, tiles: int, first: Path) -> None:
    depth, usual_bytes = (
        tile_files(first, tiles, home.with_name("files")),
        segments.MIN_WEIGHT_BYTES,
    )
    emit("limits", **limits_s(tiled_weights(first, tiles, depth)))
    with Publisher(home, config=home.with_name("files")) as publisher:
        for step, order in enumerate(map(json.loads, sys.stdin)):
            segments.MIN_WEIGHT_BYTES = usual_bytes if order["overlaps"] else sys.maxsize
            weights = tiled_weights(Path(order["checkpoint"]), tiles, depth)
            began_at = time.time()
            publication = publisher.publish(weights, step)
            copied_at, version = time.time(), publication.version
            times = {"began_at": began_at, "copied_at": copied_at, "signed_at": time.time()}
            emit("published", version=version, invite=publisher.invite, **times)
            del weights


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
