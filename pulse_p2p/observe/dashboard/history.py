"""One point for each recent version: its patch's size, what it changed, and how fast it spread."""

import time
from contextlib import suppress

import msgspec

from pulse_p2p.codec.explain import explain
from pulse_p2p.errors import PulseError
from pulse_p2p.node import status
from pulse_p2p.observe.health import Observer
from pulse_p2p.protocols.core.spread import Spread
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
    spread: Spread | None
    restores: int | None  # the earlier version, if this one is a rollback


class History:
    """Remembers the versions that are pruned while it watches."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._home: Home | None = None
        self._manifests: list[Manifest] = []
        self._changed: dict[bytes, float | None] = {}

    def points(self) -> list[Point]:
        if (home := self._observer.home()) is not self._home:
            self._home, self._manifests = home, []
        if not home:  # a bootstrap node's
            return []
        home.refresh()
        line = list(home.ledger.line.values())[-MAX_POINTS:]
        pruned = [m for m in self._manifests if line and m.version < line[0].version]
        self._manifests = (pruned + line)[-MAX_POINTS:]
        self._count_changes(home)
        spreads = status.spreads(home.path)
        return [
            Point(
                manifest.version,
                manifest.step,
                manifest.patch.size_bytes if manifest.patch else None,
                self._changed.get(manifest.digest),
                spreads.get(manifest.digest.hex()),
                manifest.restores,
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
    """The share of values that a patch changes, by its own counts, so no weights are read."""
    with suppress(PulseError, OSError):  # it is damaged, or was pruned just now
        told = explain(open_patches(home, [manifest])[0])
        counted = [tensor for tensor in told.tensors if tensor.changed is not None]
        if (values := sum(tensor.values for tensor in counted)) > _MIN_COUNTED * told.values:
            return sum(tensor.changed or 0 for tensor in counted) / values
    return None
