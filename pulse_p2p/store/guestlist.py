"""A home's copy of the guest list. Commands and the node both change it, always under one lock."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from unicodedata import normalize

from msgspec.structs import replace
from nacl.signing import SigningKey

from pulse_p2p.common.disk import locked
from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.protocols.records.signed import (
    MAX_INVITEE_NAME_BYTES,
    MAX_TIME_MS,
    Claim,
    Epoch,
    GuestList,
    Invitee,
    Record,
    sign,
)
from pulse_p2p.protocols.trust import guestlist
from pulse_p2p.store import state
from pulse_p2p.store.home import IDENTITY_KEY, Home, now_ms
from pulse_p2p.store.keys import ensure_key, new_key

_LOCK = "guests.lock"


def invite(home: Home, name: str, expires_s: float | None = None) -> Invite:
    """Put a name on the list, and return the invite that the first node to use it will own."""
    name, seed = _tidy(name), new_key()
    if (
        not 0 < len(name.encode(errors="replace")) <= MAX_INVITEE_NAME_BYTES
        or not name.isprintable()
    ):
        raise BadInput(
            f"an invite's name must be printable, and 1 to {MAX_INVITEE_NAME_BYTES} bytes"
        )
    expires_ms = None if expires_s is None else min(now_ms() + round(1000 * expires_s), MAX_TIME_MS)
    new = Invitee(name, _public(seed), expires_ms=expires_ms)
    _amend(home, lambda guests: guestlist.invited(guests, new, now_ms()))
    return replace(home.invite(home.index.get(state.ADDRESSES)), common=None, ticket=seed)


def revoke(home: Home, name: str) -> None:
    _amend(home, lambda guests: guestlist.revoked(guests, _tidy(name)))


def bind(home: Home, claims: Iterable[Claim]) -> None:
    _amend(home, lambda guests: guestlist.bound(guests, claims, now_ms()))


def save(home: Home, records: Iterable[Record]) -> None:
    """Store records from peers. A list goes first, as versions after a revocation depend on it.

    It uses only the home's index, so any thread may call it.
    """
    others = []
    for record in records:
        if not isinstance(record, GuestList):
            others.append(record)
            continue
        with locked(home.path / _LOCK):
            if guestlist.is_newer(record, home.stored_guests()):
                home.index.set(state.GUEST_LIST(record.raw))
    home.index.add(others)


@contextmanager
def carried_over(home: Home, epoch: Epoch, key: SigningKey) -> Iterator[list[state.Change]]:
    """The list under a new epoch's key, to be stored with that epoch while the body runs."""
    with locked(home.path / _LOCK):
        guests = home.stored_guests()
        yield [_signed(home, guests, epoch, key)] if guests else []


def _amend(home: Home, change: Callable[[GuestList], GuestList]) -> None:
    with locked(home.path / _LOCK):
        home.refresh()
        key, epoch = home.publishing_key(), home.ledger.epoch
        if not (key and epoch):
            raise BadInput(f"{home.path} does not hold this run's current publishing key")
        empty = GuestList(run=home.run, epoch=epoch.epoch, time_ms=0, publisher=_node(home))
        before = home.stored_guests() or empty
        if (after := change(before)) != before:
            home.index.set(_signed(home, after, epoch, key))
    home.refresh()


def _signed(home: Home, guests: GuestList, epoch: Epoch, key: SigningKey) -> state.Change:
    # The newest list counts, even if our clock was set back.
    earliest_ms = guests.time_ms + 1 if guests.epoch == epoch.epoch else 0
    common = home.index.get(state.COMMON_TICKET)
    guests = replace(
        guests,
        epoch=epoch.epoch,
        time_ms=min(max(now_ms(), earliest_ms), MAX_TIME_MS),
        publisher=_node(home),
        common=_public(common) if common else guests.common,
    )
    return state.GUEST_LIST(sign(guests, key).raw)


def _node(home: Home) -> bytes:
    return _public(ensure_key(home.path / IDENTITY_KEY))


def _public(seed: bytes) -> bytes:
    return bytes(SigningKey(seed).verify_key)


def _tidy(name: str) -> str:
    return normalize("NFC", name.strip())
