"""Time a Subscriber's `prepare` against a bare apply, and its `commit` against `load_state_dict`.

    python -m scripts.bench.subscriber OLD NEW [--device cuda]

The run goes back and forth between two checkpoints, so that each round is one real update. The bare
apply changes weights in place and hashes them, from a patch that is open already. `load_state_dict`
has the full new weights in host memory already. Disk writes are counted on Linux only.
"""

import argparse
import operator
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from pulse_p2p import Subscriber
from pulse_p2p.codec.patch import Patch
from pulse_p2p.common.units import show_bytes
from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import Home
from pulse_p2p.weights import parallel
from scripts.bench.codec import apply_in_place, load

RATIOS = [
    ("prepare, 1", "bare apply, 1"),
    ("prepare, 2", "bare apply, 2"),
    ("prepare, 1", "prepare, 2"),
    ("bare apply, 1", "bare apply, 2"),
    ("commit", "load_state_dict"),
]


def written_bytes() -> int:
    counters = Path("/proc/self/io")
    lines = counters.read_text().splitlines() if counters.exists() else []
    return sum(int(line.split()[1]) for line in lines if line.startswith("write_bytes"))


def in_memory(folder: Path) -> dict[str, torch.Tensor]:
    shards = [load_file(shard) for shard in folder.glob("*.safetensors")]
    return {name: tensor.clone() for shard in shards for name, tensor in shard.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    folders = arguments.old, arguments.new
    versions, bare = [*map(load, folders)], {count: load(arguments.old) for count in (1, 2)}
    previous = None
    states = [in_memory(folder) for folder in folders]
    with torch.device(arguments.device):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(arguments.old))
    seconds: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, job: Callable[..., object], *inputs: object) -> object:
        start = time.perf_counter()
        result = job(*inputs)
        if arguments.device != "cpu":
            torch.accelerator.synchronize()
        seconds[name].append(time.perf_counter() - start)
        return result

    with tempfile.TemporaryDirectory() as scratch:
        home = Home.create(Path(scratch, "home"), [])
        with Subscriber(model, home.path) as subscriber:
            for version in range(arguments.rounds + 2):
                if version == 2:  # after the first load, and the first use of the kernel
                    seconds.clear()
                new = versions[version % 2]
                manifest = publish(home, new, previous=previous, cache=False)
                previous, before_bytes = (new, manifest.weights_id), written_bytes()
                for count, weights in bare.items():
                    parallel.threads.set(count)
                    timed(f"prepare, {count}", subscriber.prepare)
                    if manifest.patch:
                        patch = Patch(home.blob(manifest.patch).path)
                        timed(f"bare apply, {count}", apply_in_place, weights, patch)
                timed("commit", subscriber.commit)
                assert timed("audit", subscriber.audit) == []
                step_bytes = written_bytes() - before_bytes
                state, live = states[version % 2], model.state_dict()
                assert all(torch.equal(live[name].cpu(), state[name]) for name in state)
                # Not strict: a tied head is not in the checkpoint, so it is not copied twice.
                timed("load_state_dict", model.load_state_dict, state, False)
    for name, samples in seconds.items():
        low, median, high = (1000 * pick(samples) for pick in (min, statistics.median, max))
        print(f"{name:16}{median:8.1f} ms  ({low:.1f} to {high:.1f})")
    print(f"1 and 2 count threads; torch has {torch.get_num_threads()}")
    for above, below in RATIOS:
        ratios = map(operator.truediv, seconds[above], seconds[below])
        print(f"{above} / {below} = {statistics.median(ratios):.2f}")
    assert manifest.patch
    patch_bytes = manifest.patch.size_bytes
    print(f"a step writes {show_bytes(step_bytes)} besides its {show_bytes(patch_bytes)} patch")


if __name__ == "__main__":
    main()
