"""Start a new epoch: replace the publishing key, and say which manifest the run goes on from."""

from pathlib import Path

from nacl.signing import SigningKey

from pulse_p2p.disk import locked
from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.protocols.records import Epoch, Manifest, sign
from pulse_p2p.store.home import PUBLISH_LOCK, PUBLISHING_KEY, Home, now_ms
from pulse_p2p.store.keys import new_key, read_key, write_key

_HASH_DIGITS = 12  # as `log` shows them


def rotate_key(home: Home, owner_key: Path, after: str | None = None) -> Epoch:
    """`after` is the last manifest to keep, as a version or the start of its hash. Default: all."""
    if not owner_key.exists():
        raise BadInput(f"{owner_key} does not exist; name the run's owner key with --owner-key")
    owner = SigningKey(read_key(owner_key))
    if bytes(owner.verify_key) != home.run:
        raise BadInput(f"{owner_key} is not the owner key of the run {home.run.hex()[:12]}")
    with locked(home.path / PUBLISH_LOCK):
        home.refresh()
        ledger = home.ledger
        if not ledger.epoch or (ledger.epoch.previous and not ledger.head):
            raise Unavailable("this home has not yet heard of the run's head; let its node run")
        cut = ledger.head if after is None else _find(home, after)
        seed = new_key()
        epoch = Epoch(
            run=home.run,
            epoch=ledger.epoch.epoch + 1,
            time_ms=now_ms(),
            publishing_key=bytes(SigningKey(seed).verify_key),
            first_version=cut.version + 1 if cut else 0,
            previous=cut.digest if cut else None,
        )
        # The key first: after a crash in between, nothing was signed, and this can run again.
        write_key(home.path / PUBLISHING_KEY, seed)
        home.index.remove(home.damaged_records.difference(ledger.records), ())
        home.index.add([epoch := sign(epoch, owner)])
        home.damaged_records.clear()
        home.refresh()
        return epoch


def _find(home: Home, name: str) -> Manifest:
    by_version = {str(version): manifest for version, manifest in home.ledger.line.items()}
    if name in by_version:
        return by_version[name]
    for digest, record in home.ledger.records.items():
        is_named = len(name) >= _HASH_DIGITS and digest.hex().startswith(name.lower())
        if is_named and isinstance(record, Manifest):
            return record
    raise BadInput(f"no manifest here is {name!r}; `pulse-p2p log` lists versions and hashes")
