"""A home's copy of the guest list. Commands and the node both change it, always under one lock."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace
from nacl.signing import SigningKey

from pulse_p2p.common.disk import locked
from pulse_p2p.protocols.records.signed import (
    MAX_TIME_MS,
    Claim,
    Epoch,
    GuestList,
    Record,
    sign,
)
from pulse_p2p.protocols.trust import guestlist
from pulse_p2p.store import state
from pulse_p2p.store.home import IDENTITY_KEY, Home, now_ms
from pulse_p2p.store.keys import ensure_key, public_key

_LOCK = "guests.lock"


def bind(home: Home, claims: Iterable[Claim]) -> None:
    amend(home, lambda guests: guestlist.bound(guests, claims, now_ms()))


def save(home: Home, records: Iterable[Record], *, sync: bool = True) -> None:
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
    home.index.add(others, sync=sync)


@contextmanager
def carried_over(home: Home, epoch: Epoch, key: SigningKey) -> Iterator[list[state.Change]]:
    """The list under a new epoch's key, to be stored with that epoch while the body runs."""
    with locked(home.path / _LOCK):
        guests = home.stored_guests()
        yield [_signed(home, guests, epoch, key)] if guests else []


def amend(home: Home, change: Callable[[GuestList], GuestList]) -> None:
    """Sign and store the list that `change` returns, if it differs."""
    with locked(home.path / _LOCK):
        home.refresh()
        key, epoch = home.signer()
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
        common=public_key(common) if common else guests.common,
    )
    return state.GUEST_LIST(sign(guests, key).raw)


def _node(home: Home) -> bytes:
    return public_key(ensure_key(home.path / IDENTITY_KEY))
