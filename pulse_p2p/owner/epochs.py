"""Start a new epoch, to replace the publishing key, to change the mirrors or to end the run."""

from collections.abc import Sequence
from pathlib import Path

from nacl.signing import SigningKey

from pulse_p2p.common.disk import locked
from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.owner import grants, signing
from pulse_p2p.protocols.records.signed import Epoch, Manifest, sign
from pulse_p2p.protocols.trust import mirror_urls
from pulse_p2p.store import guestlist, state
from pulse_p2p.store.home import OWNER_KEY, PUBLISH_LOCK, PUBLISHING_KEY, Home, now_ms
from pulse_p2p.store.keys import new_key, read_key, write_key

_HASH_DIGITS = 12  # as `log` shows them


def rotate_key(home: Home, owner_key: Path | None, after: str | None = None) -> Epoch:
    """`after` is the last manifest to keep: a version, the start of a hash, or "none"."""
    owner = _read_owner(home, owner_key)
    with locked(home.path / PUBLISH_LOCK):
        home.refresh()
        if not home.ledger.records and not home.damaged_records:
            raise Unavailable("this home has not yet heard from the run; let its node run")
        cut = _head(home) if after is None else _find(home, after.strip().lower())
        return _start_epoch(home, owner, cut, SigningKey(new_key()))


def end_run(home: Home, owner_key: Path | None) -> None:
    """End the run at its head. Only the publisher's home is sure to know which version that is."""
    with locked(home.path / PUBLISH_LOCK):
        home.refresh()
        if not home.ledger.has_ended:
            signing.catch_up(home)
            signing.check_may_sign(home)
            owner = _read_owner(home, owner_key)
            _start_epoch(home, owner, _head(home), home.publishing_key(), ends_run=True)


def change_mirrors(
    home: Home, owner_key: Path | None, add: Sequence[str] = (), remove: Sequence[str] = ()
) -> None:
    """Sign a new list of mirrors. Every version, the publishing key and the gateway carry on."""
    with locked(home.path / PUBLISH_LOCK):
        home.refresh()
        before, removed = home.mirrors(), [mirror_urls.spell(url) for url in remove]
        if unknown := [url for url in removed if url not in before]:
            raise BadInput(f"{unknown[0]} is not one of the run's mirrors")
        kept = [url for url in before if url not in removed]
        after = mirror_urls.checked([*kept, *add], private_run=bool(home.secret()))
        if after != before:
            signing.catch_up(home)
            signing.check_is_signer(home)
            owner, key = _read_owner(home, owner_key), home.publishing_key()
            ends_run = home.ledger.has_ended
            _start_epoch(home, owner, _head(home), key, ends_run=ends_run, mirrors=after)


def _read_owner(home: Home, path: Path | None) -> SigningKey:
    path = path or home.path / OWNER_KEY
    if not path.exists():
        raise BadInput(f"{path} does not exist; name the run's owner key with --owner-key")
    owner = SigningKey(read_key(path))
    if bytes(owner.verify_key) != home.run:
        raise BadInput(f"{path} is not the owner key of the run {home.run.hex()[:12]}")
    return owner


def _start_epoch(
    home: Home,
    owner: SigningKey,
    cut: Manifest | None,
    key: SigningKey | None,
    *,
    ends_run: bool = False,
    mirrors: tuple[str, ...] | None = None,
) -> Epoch:
    """An epoch that revokes nothing keeps the key, so that a crash leaves the home able to sign."""
    ledger, lost = home.ledger, home.damaged_records.difference(home.ledger.records)
    highest = max([ledger.lowest_epoch, *(record.epoch for record in ledger.records.values())])
    assert key
    epoch = Epoch(
        run=home.run,
        epoch=highest + 1 + len(lost),  # a record that we cannot read may have been an epoch
        time_ms=now_ms(),
        publishing_key=bytes(key.verify_key),
        first_version=cut.version + 1 if cut else 0,
        previous=cut.digest if cut else None,
        ends_run=ends_run,
        mirrors=home.mirrors() if mirrors is None else mirrors,
    )
    epoch = sign(epoch, owner)
    # The key first: after a crash in between, nobody has seen the epoch, so this can rerun.
    write_key(home.path / PUBLISHING_KEY, bytes(key))
    grant = [] if mirrors is None else grants.carried_over(home, epoch, key)
    with guestlist.carried_over(home, epoch, key) as guests:
        home.index.add([epoch], (), state.SIGNS(epoch.digest.hex()), *guests, *grant)
    home.index.remove(lost, ())
    home.refresh()
    return epoch


def _head(home: Home) -> Manifest | None:
    """The manifest to keep by default. Refuses if that would revoke versions unseen here."""
    epoch, head = home.ledger.epoch, home.ledger.head
    if not head and not (epoch and not epoch.previous and home.publishing_key()):
        raise Unavailable(
            "this home has not heard of the run's head; let its node run, "
            "or pass `--after none` to start again from version 0"
        )
    return head


def _find(home: Home, name: str) -> Manifest | None:
    if name == "none":
        return None
    by_version = {str(version): manifest for version, manifest in home.ledger.line.items()}
    if name in by_version:
        return by_version[name]
    for digest, record in home.ledger.records.items():
        is_named = len(name) >= _HASH_DIGITS and digest.hex().startswith(name)
        if is_named and isinstance(record, Manifest):
            return record
    raise BadInput(f"no manifest here is {name!r}; `pulse-p2p log` lists versions and hashes")
