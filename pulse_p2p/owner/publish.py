"""Append a version to a run.

To survive a crash, items are made durable first, and then one transaction stores the manifest and
marks them complete. A node announces only what that transaction has stored.
"""

import logging
import operator
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pulse_p2p.codec.diff import write_patch
from pulse_p2p.common.disk import Handle, clear, install, locked, require_space, scratch
from pulse_p2p.errors import BadInput, Damaged, PulseError, Unavailable, describe
from pulse_p2p.node import status
from pulse_p2p.owner import signing
from pulse_p2p.owner.announcer import Announcer
from pulse_p2p.owner.cache import Cache
from pulse_p2p.protocols.policy import strides
from pulse_p2p.protocols.policy.chunking import chunk_bytes_for
from pulse_p2p.protocols.policy.rebase import base_is_due
from pulse_p2p.protocols.records.metainfo import ITEM_ID_BYTES, Metainfo
from pulse_p2p.protocols.records.origin import Origin, origin_chunk_bytes
from pulse_p2p.protocols.records.signed import MAX_STEP, Manifest, sign
from pulse_p2p.store import state
from pulse_p2p.store.base import BaseInfo
from pulse_p2p.store.blobs import install_blob, metainfo_of
from pulse_p2p.store.home import PUBLISH_LOCK, Home, now_ms
from pulse_p2p.store.items import PackFile
from pulse_p2p.store.origin import origin_is_due, write_origin_patch
from pulse_p2p.store.rebuild import check_rebuilt
from pulse_p2p.store.retention import prune
from pulse_p2p.store.spans import make_spans
from pulse_p2p.weights.files import check_files, files_id
from pulse_p2p.weights.finite import FiniteCheck
from pulse_p2p.weights.snapshot import Snapshot, Tapped, hash_blocks
from pulse_p2p.weights.table import Table

log = logging.getLogger(__name__)


def publish(
    home: Home,
    new: Snapshot,
    *,
    step: int | None = None,
    base_every: int | None = None,
    previous: tuple[Snapshot, bytes] | None = None,
    cache: bool = True,
    restores: Manifest | None = None,
) -> Manifest:
    """Sign `new` as the next version, and return once it is durable.

    A patch needs the head's weights. They come from `previous`, a snapshot that the caller has
    kept with its weights id; else from the cache; else from the chain. With `cache`, a recent
    version is left there for the next call, whose cost then does not depend on the chain's length.
    In a rollback, `restores` is the earlier version that `new` must prove to be.

    Raises `NotFinite` if a weight has become NaN or infinite. After an error nothing was published.
    """
    step = check_step(step)
    check_files(new.files)
    home.check_no_keys(new.files)
    stored: Manifest | None = None
    try:
        with locked(home.path / PUBLISH_LOCK), scratch(home.path / "tmp") as tmp:
            home.refresh()
            signing.catch_up(home)
            version, cached = _NextVersion(home, tmp, new, base_every, restores), Cache(home)
            manifest = version.sign(version.encode(previous, cached), step)
            home.index.add([manifest], manifest.items, signing.signed(home, manifest))
            stored = manifest
            home.refresh()
            if cache:
                cached.update(stored, new, tmp)
        if stored.is_base:
            prune(home)
    except (PulseError, OSError) as error:
        if not stored:
            raise
        cause = describe(error)
        log.warning("version %d is published, but tidying up failed: %s", stored.version, cause)
    return stored


def make_spans_without_a_node(home: Home, end: Manifest) -> None:
    """A run that is only mirrored gets its spans from the command that publishes."""
    if status.is_running(home.path) or home.index.get(state.MAX_DISK) is not None:
        return
    try:
        if starts := strides.lacking_starts(home, end):
            make_spans(home, end, starts)
    except (PulseError, OSError) as error:
        log.warning("version %d is published, but has no spans: %s", end.version, describe(error))


def check_step(step: int | None) -> int | None:
    """The step as a plain integer. A trainer may pass one of numpy's or torch's."""
    with suppress(TypeError):
        if step is None or 0 <= (step := operator.index(step)) <= MAX_STEP:
            return step
    raise BadInput(f"the step must be a whole number between 0 and {MAX_STEP}, not {step!r}")


class _NextVersion:
    """The next version while it is being written in `tmp`."""

    def __init__(
        self,
        home: Home,
        tmp: Path,
        new: Snapshot,
        base_every: int | None,
        restores: Manifest | None,
    ) -> None:
        self._home, self._tmp, self._new, self._restores = home, tmp, new, restores
        signing.check_may_sign(home)
        self._head = head = home.ledger.head
        # Without the head's weights (lost, or never fetched) the run goes on from a fresh base.
        self._parent = head if head and head.version in home.held() else None
        self._is_base = (
            not self._parent or base_is_due(self._parent, base_every) or origin_is_due(home)
        )
        require_space(tmp, new.layout.size_bytes * self._is_base)

    def encode(self, previous: tuple[Snapshot, bytes] | None, cache: Cache) -> Table:
        parent = self._parent
        if not parent:
            new, check = self._tapped(), self._check_against(None)
            return hash_blocks(Tapped(new, check) if check else new, "storing the base")
        if previous and (previous[1], files_id(previous[0].files)) == _ids(parent):
            return self._diff(previous[0], parent, trusted=True)
        return cache.read(parent, lambda old: self._diff(old, parent))

    def sign(self, table: Table, step: int | None) -> Manifest:
        home, head, parent, tmp = self._home, self._head, self._parent, self._tmp
        if restores := self._restores:
            if home.ledger.disowns(restores):
                raise Unavailable(f"version {restores.version} was revoked")
            check_rebuilt(restores, table.weights_id)
        key, epoch = home.signer()
        version = head.version + 1 if head else epoch.first_version
        patch = self._store(tmp / "patch") if parent else None
        origin: Origin | None = None
        if self._is_base:
            Handle(tmp / "info", write=True).write(0, BaseInfo(table, self._new.files).encode())
            base_index, base_version, chain_bytes = self._store(tmp / "info"), version, 0
            base_bytes = Handle(tmp / "blocks", write=True).size_bytes
            install(tmp / "blocks", home.item_path(table.weights_id[:ITEM_ID_BYTES]))
            if offer := write_origin_patch(home, tmp / "origin", self._new, table, base_bytes):
                origin = Origin(*offer, self._store(tmp / "origin", origin_chunk_bytes))
        else:
            assert parent and patch
            base_index, base_version, base_bytes = None, parent.base_version, parent.base_bytes
            chain_bytes = parent.chain_bytes + patch.size_bytes
        home.refresh()
        if (home.ledger.epoch, home.ledger.head, home.ledger.fork) != (epoch, head, None):
            raise Unavailable("the run changed while this version was encoded; publish it again")
        manifest = Manifest(
            run=home.run,
            epoch=epoch.epoch,
            time_ms=now_ms(),
            version=version,
            step=step,
            previous=head.digest if head else epoch.previous,
            old_weights_id=parent.weights_id if parent else None,
            weights_id=table.weights_id,
            files_id=files_id(self._new.files),
            model_bytes=table.layout.size_bytes,
            patch=patch,
            base_version=base_version,
            base_bytes=base_bytes,
            chain_bytes=chain_bytes,
            base_index=base_index,
            restores=restores.version if restores else None,
            origin=origin,
        )
        return sign(manifest, key)

    def _diff(self, old: Snapshot, parent: Manifest, *, trusted: bool = False) -> Table:
        self._new.check_unchanged()  # or that is why an attempt from the cache failed
        old_id = parent.weights_id if trusted else None
        path, new = self._tmp / "patch", self._tapped()
        announcer = Announcer(self._home, parent, new.layout, path)
        check = self._check_against(old)
        made = write_patch(path, old, new, old_id=old_id, check=check, on_hunk=announcer.wrote)
        if made.old_id != parent.weights_id:
            raise Damaged(f"the stored weights of version {parent.version} are damaged")
        return made.new

    def _check_against(self, old: Snapshot | None) -> FiniteCheck | None:
        """A rollback needs no check, since its weights were a version before."""
        last_version = self._head.version if self._head else None
        return None if self._restores else FiniteCheck(old, last_version)

    def _tapped(self) -> Snapshot:
        """The new version, wrapped so that reading it once also writes the base."""
        clear(self._tmp)  # an attempt from a damaged cache may have come before
        if self._is_base:
            return Tapped(self._new, PackFile(self._tmp / "blocks", self._new.layout).add)
        return self._new

    def _store(self, path: Path, chunking: Callable[[int], int] = chunk_bytes_for) -> Metainfo:
        return install_blob(self._home, path, metainfo_of(path, chunking))


def _ids(manifest: Manifest) -> tuple[bytes, bytes]:
    return manifest.weights_id, manifest.files_id
