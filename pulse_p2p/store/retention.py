"""Deletes what protocols/policy/retention.py does not keep.

`keep_all` and `max_disk` are settings of the home, so that every process that uses it agrees.
"""

from pulse_p2p.common.disk import locked, size_of
from pulse_p2p.protocols.policy.retention import to_keep
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store import state
from pulse_p2p.store.home import PUBLISH_LOCK, Home, now_ms

HOLD_S = 300
_HELD = state.Key("held_from", tuple[int, int], (0, 0))  # a version, and until when in Unix ms


def hold(home: Home, version: int) -> None:
    """Keep this version and all after it for `HOLD_S`. It lapses, since its holder may crash."""
    home.index.set(_HELD((version, now_ms() + 1000 * HOLD_S)))


def prune(home: Home, *, wait: bool = True) -> int:
    """Delete what is not to be kept, and return the bytes freed."""
    busy = None if wait else "the home is being published to"
    with locked(home.path / PUBLISH_LOCK, busy):
        if home.index.get(state.KEEP_ALL):
            return 0
        # List the files before reading the index. A node stores a manifest before it starts to
        # download its items, so a new download is either unlisted or known to be wanted.
        files = {path.name: path for path in home.items.iterdir()}
        home.refresh()
        max_disk, in_demand = home.index.get(state.MAX_DISK), home.index.get(state.IN_DEMAND)
        held_from, until_ms = home.index.get(_HELD)
        needed = held_from if now_ms() < until_ms else None
        if not (keep := to_keep(home, max_disk, in_demand, needed)):
            return 0
        digests, items = keep
        manifests = {d for d, record in home.ledger.records.items() if isinstance(record, Manifest)}
        manifests |= home.damaged_before(digests) | home.spans.keys()
        home.index.remove(manifests - digests, (home.complete | home.damaged) - items)
        freed_bytes = 0
        for name in files.keys() - {item.hex() for item in items}:
            freed_bytes += size_of(files[name])
            files[name].unlink(missing_ok=True)
        home.refresh()
        return freed_bytes
