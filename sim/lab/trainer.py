"""Publishes versions whose patches have a scenario's sizes, and checks what nodes made of them.

The model has a tensor for each size, and starts as zeros, so its base costs nothing unless
`base_bytes` of noise are added. Each version fills one tensor with noise, which no codec can
shrink.
"""

import hashlib
import random
from pathlib import Path

from pulse_p2p.errors import Damaged
from pulse_p2p.owner.publish import publish
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.sim.scenario import Scenario
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import checkout
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.shard import make_header
from pulse_p2p.weights.table import Tensor

from .setup import MAX_VERSIONS


class Trainer:
    def __init__(self, scenario: Scenario, home: Home, base_bytes: int = 0) -> None:
        self.home = home
        self.manifests: list[Manifest] = []
        self._scenario = scenario
        sizes = map(scenario.patch_bytes, range(1, scenario.versions + 1))
        self._tensors = {f"w{size}": bytes(size) for size in sizes}
        if base_bytes:
            self._tensors["base"] = random.randbytes(base_bytes)
        self._file = home.path.with_name("model.safetensors")
        self._digests: list[bytes] = []

    def publish(self) -> Manifest:
        if version := len(self.manifests):
            size_bytes = self._scenario.patch_bytes(version)
            self._tensors[f"w{size_bytes}"] = random.randbytes(size_bytes)
        tensors = dict(sorted(self._tensors.items()))
        header = make_header(Tensor(name, "U8", (len(data),)) for name, data in tensors.items())
        self._file.write_bytes(b"".join([header, *tensors.values()]))
        self._digests.append(digest_of_file(self._file))
        manifest = publish(self.home, Checkpoint(self._file), base_every=MAX_VERSIONS + 1)
        self.manifests.append(manifest)
        return manifest

    def patch_path(self, version: int) -> Path:
        return self.home.item_path(self.manifests[version].patch_items[-1])

    def check(self, path: Path) -> None:
        """Check out every version from a node's home, and compare it with what was published."""
        home = Home(path)
        for version, digest in enumerate(self._digests):
            self._file.unlink()
            checkout(home, home.require(version), self._file)
            if digest_of_file(self._file) != digest:
                raise Damaged(f"version {version} on {path.name} is not what was published")


def digest_of_file(path: Path) -> bytes:
    """By another hash than the one that nodes rely on."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
