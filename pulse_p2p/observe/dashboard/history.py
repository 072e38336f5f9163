"""One point for each recent version: its patch's size, what it changed, and how fast it spread."""

import time
from contextlib import suppress
from pathlib import Path

import msgspec

from pulse_p2p.codec.explain import explain
from pulse_p2p.errors import PulseError
from pulse_p2p.node import status
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import open_patches

MAX_POINTS = status.MAX_SPREADS
_READING_S = 0.25  # of each request, after which older patches are left for the next
_MIN_COUNTED = 0.99  # of the values; a dense hunk does not say how many it changes


class Point(msgspec.Struct):
    version: int
    step: int | None
    patch_bytes: int | None
    changed: float | None  # the share of the model's values
    spread: status.Spread | None


class History:
    """Remembers the versions that are pruned while it watches."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._home: Home | None = None
        self._manifests: list[Manifest] = []
        self._changed: dict[bytes, float | None] = {}

    def points(self) -> list[Point]:
        if not (self._home or Home.has_run(self._path)):  # a bootstrap node's home
            return []
        home = self._home = self._home or Home(self._path)
        home.refresh()
        line = list(home.ledger.line.values())[-MAX_POINTS:]
        pruned = [m for m in self._manifests if line and m.version < line[0].version]
        self._manifests = (pruned + line)[-MAX_POINTS:]
        self._count_changes(home)
        spreads = status.spreads(self._path)
        return [
            Point(
                manifest.version,
                manifest.step,
                manifest.patch.size_bytes if manifest.patch else None,
                self._changed.get(manifest.digest),
                spreads.get(manifest.digest.hex()),
            )
            for manifest in self._manifests
        ]

    def _count_changes(self, home: Home) -> None:
        before, self._changed, stop_at = self._changed, {}, time.monotonic() + _READING_S
        for manifest in reversed(self._manifests):
            if manifest.digest in before:
                self._changed[manifest.digest] = before[manifest.digest]
            elif time.monotonic() < stop_at and home.has_patch(manifest):
                self._changed[manifest.digest] = _share_changed(home, manifest)


def _share_changed(home: Home, manifest: Manifest) -> float | None:
    """From the counts in the patch's hunks, so no weights are read."""
    with suppress(PulseError, OSError):  # it is damaged, or was pruned just now
        told = explain(open_patches(home, [manifest])[0])
        counted = [tensor for tensor in told.tensors if tensor.changed is not None]
        if (values := sum(tensor.values for tensor in counted)) > _MIN_COUNTED * told.values:
            return sum(tensor.changed or 0 for tensor in counted) / values
    return None
