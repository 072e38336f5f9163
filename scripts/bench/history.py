"""What a step costs in a home that keeps every version, early and late in a run.

python -m scripts.bench.history [--versions 10000]

Prints CPU milliseconds, each the median of 21 steps of a tiny model, so that only bookkeeping
counts. The versions in between are signed repeats of the same weights, which are quick to make.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import msgspec
import numpy as np

from pulse_p2p.owner.publish import publish
from pulse_p2p.protocols.records.metainfo import Metainfo
from pulse_p2p.protocols.records.signed import sign
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import checkout
from pulse_p2p.store.retention import prune
from pulse_p2p.weights.files import make_shards
from pulse_p2p.weights.snapshot import InMemory
from pulse_p2p.weights.table import Layout, Tensor

TENSOR = Tensor("w", "BF16", (512,))


def step(home: Home, base_every: int) -> None:
    weights = np.zeros(TENSOR.size_bytes, np.uint8)
    weights[:8] = np.random.default_rng().integers(256, size=8)
    publish(home, InMemory({TENSOR: weights}, make_shards(Layout([TENSOR]))), base_every=base_every)


def skip_to(home: Home, version: int) -> None:
    """Add manifests, each with a patch file of its own that nothing will read."""
    head, key, manifests = home.require(), home.publishing_key(), []
    assert key
    while head.version < version:
        patch = Metainfo(1, 4096, head.digest)
        home.item_path(patch.item).write_bytes(b"x")
        changes = {"version": head.version + 1, "previous": head.digest, "patch": patch}
        changes |= {"old_weights_id": head.weights_id, "base_index": None}
        manifests.append(head := sign(msgspec.structs.replace(head, **changes), key))
    home.index.add(manifests, [item for manifest in manifests for item in manifest.patch_items])
    step(home, base_every=1)


def measure(home: Home, out: Path) -> dict[str, float]:
    jobs: dict[str, Callable[[], object]] = {
        "publish": lambda: step(home, base_every=5),
        "checkout": lambda: checkout(home, home.require(), out / str(home.require().version)),
        "prune": lambda: prune(home),
        "disk use": home.disk_bytes,
        "open the home": lambda: Home(home.path).require(),
    }
    times = defaultdict(list)
    for _ in range(21):
        for name, job in jobs.items():
            start_s = time.process_time()
            job()
            times[name].append(1000 * (time.process_time() - start_s))
    return {name: median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--versions", type=int, default=10_000)
    versions = parser.parse_args().versions
    with tempfile.TemporaryDirectory() as folder:
        home = Home.create(Path(folder, "home"), [])
        home.index.set(state.KEEP_ALL(True))
        step(home, base_every=1)
        early = measure(home, Path(folder))
        skip_to(home, versions)
        late = measure(home, Path(folder))
    print(f"{'version':<14}{10:>9}{versions:>9}")
    for name in early:
        print(f"{name:<14}{early[name]:>9.2f}{late[name]:>9.2f}")


if __name__ == "__main__":
    main()
