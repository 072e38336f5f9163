"""A recent version, kept as plain files so that `publish` need not rebuild the head from its base.

Changing 0.5% of a model's weights changes nearly every page of its files, so even patching the copy
in place would write all of it to the disk at every step. Instead the copy is left behind, and the
patches since are applied as it is read. It is written again once those cost more than that would.

The copy is never synced or trusted. Its reader checks the weights id, and falls back on the base.
"""

import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pulse_p2p.codec.chain import Chain
from pulse_p2p.common.disk import require_space
from pulse_p2p.errors import BadInput, PulseError, describe
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import read_version
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.export import FolderWriter
from pulse_p2p.weights.parallel import map_blocks
from pulse_p2p.weights.snapshot import Snapshot

log = logging.getLogger(__name__)

T = TypeVar("T")

CACHE = "cache"
MAX_PATCHES = 5  # between the copy and the head: each costs a scan of the model, however small
MAX_PATCH_SHARE = 1 / 64  # of the model's size: decoding this much costs about as much as copying
_WEIGHTS_ID = state.Key[bytes | None]("cached_weights_id", bytes | None, None)


class Cache:
    """The cache during one publication, which holds the home's publishing lock."""

    def __init__(self, home: Home) -> None:
        self._home, self._path = home, home.path / CACHE
        self._lag_bytes: list[int] | None = None  # of each patch on top, if the copy was of use

    def read(self, head: Manifest, read: Callable[[Snapshot], T]) -> T:
        """Call `read` on the head's weights. It must raise `Damaged` unless they have their id."""
        at_hand = None
        with suppress(BadInput, FileNotFoundError):
            if weights_id := self._home.index.get(_WEIGHTS_ID):
                at_hand = Checkpoint(self._path, whole=True), weights_id

        def read_noting_lag(chain: Chain) -> T:
            is_cached = at_hand and chain.start is at_hand[0]
            self._lag_bytes = [patch.size_bytes for patch in chain.patches] if is_cached else None
            return read(chain)

        return read_version(self._home, head, at_hand, read_noting_lag)

    def update(self, signed: Manifest, weights: Snapshot, tmp: Path) -> None:
        """Copy the new head if that is due. It is already published, so failure is only logged."""
        try:
            if not self._may_lag(signed):
                self._replace(signed, weights, tmp / CACHE)
        except (PulseError, OSError) as error:
            cause = describe(error)
            log.warning("version %d is published, but not cached: %s", signed.version, cause)

    def _may_lag(self, signed: Manifest) -> bool:
        if self._lag_bytes is None or not signed.patch:
            return False
        sizes = [*self._lag_bytes, signed.patch.size_bytes]
        return len(sizes) <= MAX_PATCHES and sum(sizes) <= MAX_PATCH_SHARE * signed.model_bytes

    def _replace(self, signed: Manifest, weights: Snapshot, staging: Path) -> None:
        """The old copy goes first, so that the disk never needs room for two."""
        shutil.rmtree(self._path, ignore_errors=True)
        require_space(staging, signed.model_bytes)
        writer, blocks = FolderWriter(staging, weights), weights.layout.blocks
        list(map_blocks(lambda block: writer.write(block, weights.read(block)), blocks, "caching"))
        weights.check_unchanged()
        self._home.index.set(_WEIGHTS_ID(signed.weights_id))
        staging.rename(self._path)
