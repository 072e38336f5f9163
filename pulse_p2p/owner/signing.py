"""What a home last signed, so that one restored from a backup does not repeat a version unawares.

A restored home believes that the run ends where its backup did. Only the swarm knows better, so
such a home listens before it signs. If it signs too early all the same, and peers still hold the
true version of that number, they see a fork. If they have pruned it, they see nothing wrong and
ignore ours, so it is this home that has to notice.
"""

import logging
import time

import msgspec

from pulse_p2p.errors import BadInput, Damaged, Unavailable
from pulse_p2p.node import status
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store import state
from pulse_p2p.store.home import PUBLISH_LOCK, Home

log = logging.getLogger(__name__)

LISTEN_S = 15.0  # for a node that has just started to reach its peers
_POLL_S = 0.1


class _Signed(msgspec.Struct, frozen=True):
    epoch: int
    version: int
    time_ms: int
    stamp_ns: int  # the lock file's ctime at that moment, which no copy of the file keeps


_LAST_SIGNED = state.Key[_Signed | None]("last_signed", _Signed | None, None)


def check_may_sign(home: Home) -> None:
    """Refuse unless this home is the one that may say how the run goes on."""
    check_not_ended(home)
    check_is_signer(home)


def check_is_signer(home: Home) -> None:
    """Refuse unless this home holds the publishing key and a whole, unforked history."""
    if home.damaged_records.difference(home.ledger.records):
        raise Damaged(
            f"a record in {home.path} is damaged, so a version could be signed twice; "
            "run a node to fetch it again, or start a new epoch with `pulse-p2p rotate-key`"
        )
    home.signer()
    if home.ledger.fork:
        raise Unavailable("the run has forked; start a new epoch with `pulse-p2p rotate-key`")


def check_not_ended(home: Home) -> None:
    if ending := home.ledger.ending:
        raise BadInput(f"{ending}; its owner can open it again with `pulse-p2p rotate-key`")


def signed(home: Home, manifest: Manifest) -> state.Change:
    """The change to store together with a manifest that this home has just signed."""
    (home.path / PUBLISH_LOCK).touch()
    return _LAST_SIGNED(_Signed(manifest.epoch, manifest.version, manifest.time_ms, _stamp(home)))


def catch_up(home: Home) -> None:
    """Call this before signing, under the publish lock. It warns if the head may be out of date."""
    last = _last_signed(home)
    if last and last.stamp_ns != _stamp(home) and not _hears_the_swarm(home, last):
        log.warning(
            "%s was copied or restored after it signed version %d, and no peer has confirmed that "
            "the run ends there; if it does not, peers will reject this version, "
            "so run `pulse-p2p node` on this home and check `pulse-p2p status`",
            home.path,
            last.version,
        )
    if last and left_behind(home):
        log.warning("peers ignored this home's version %d; carrying on from theirs", last.version)


def left_behind(home: Home) -> str | None:
    """If peers ignored the last version that this home signed, say so and give the remedy."""
    last, head = _last_signed(home), home.ledger.head
    if not last or not head or head.version <= last.version:
        return None
    # A later version that was signed before ours cannot descend from it.
    line = home.ledger.line.values()
    if not any(m.version > last.version and m.time_ms < last.time_ms for m in line):
        return None
    return (
        f"This home signed version {last.version} when the run was already past it, as a restored "
        f"backup does, so peers ignore it. Publish again to carry on after version {head.version}."
    )


def _hears_the_swarm(home: Home, last: _Signed) -> bool:
    """Wait for a later manifest than ours, or for peers that say that they hold none."""
    deadline = time.monotonic() + LISTEN_S
    while True:
        home.refresh()
        live, head = status.read(home.path / status.LIVE, status.Live), home.ledger.head
        held = [peer.held for peer in live.neighbours if peer.held is not None] if live else []
        if head and (max(held) <= head.version if held else head.version > last.version):
            return True
        if not status.is_running(home.path) or time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_S)


def _last_signed(home: Home) -> _Signed | None:
    """None once a new epoch has begun, since that settles which versions count."""
    last, epoch = home.index.get(_LAST_SIGNED), home.ledger.epoch
    return last if last and epoch and last.epoch == epoch.epoch else None


def _stamp(home: Home) -> int:
    return (home.path / PUBLISH_LOCK).stat().st_ctime_ns
