"""What a home keeps: the two newest bases, and every version from the older of them on.

The older base's chain lets a node that was away catch up by patches. Over `max_disk` only the
newest base is kept; with `keep_all`, everything. Both are settings of the home, so that every
process that uses it agrees.
"""

from contextlib import suppress
from pathlib import Path

from pulse_p2p.disk import locked
from pulse_p2p.protocols.records import Manifest
from pulse_p2p.store.home import PUBLISH_LOCK, Home


def size_of(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def disk_bytes(home: Home) -> int:
    """What the patches and bases take."""
    return sum(map(size_of, home.items.iterdir()))


def prune(home: Home, *, wait: bool = True) -> int:
    """Delete what is not to be kept, and return the bytes freed."""
    busy = None if wait else "the home is being published to, or checked out"
    with locked(home.path / PUBLISH_LOCK, busy), locked(home.items, busy):
        # Files first: a node starts a download only after it has stored the manifest.
        files = {path.name: path for path in home.items.iterdir()}
        home.refresh()
        if home.index.get("keep_all") or (first := _first_to_keep(home)) is None:
            return 0
        ledger = home.ledger
        kept = [manifest for version, manifest in ledger.line.items() if version >= first]
        items = {item for manifest in kept for item in manifest.patch_items + manifest.base_items}
        digests = {record.digest for record in (*kept, *(ledger.fork or ()))}
        manifests = {d for d, record in ledger.records.items() if isinstance(record, Manifest)}
        home.index.remove(manifests - digests, (home.complete | home.damaged) - items)
        freed_bytes = 0
        for name in files.keys() - {item.hex() for item in items}:
            freed_bytes += size_of(files[name])
            files[name].unlink(missing_ok=True)
        home.refresh()
        return freed_bytes


def _first_to_keep(home: Home) -> int | None:
    bases = [version for version, manifest in home.ledger.line.items() if home.has_base(manifest)]
    if not bases:
        return None
    head, max_disk = home.ledger.line[bases[-1]], home.index.get("max_disk")
    # Leave room for the next base, which is made before the last one can go.
    tight = max_disk is not None and disk_bytes(home) + head.base_bytes > max_disk
    return bases[-1] if tight else bases[-2:][0]
