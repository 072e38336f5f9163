"""Give a named invite, and withdraw one."""

from unicodedata import normalize

from msgspec.structs import replace

from pulse_p2p.errors import BadInput, printable
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.protocols.records.signed import (
    MAX_INVITEE_NAME_BYTES,
    MAX_TIME_MS,
    Invitee,
)
from pulse_p2p.protocols.trust import guestlist
from pulse_p2p.store import state
from pulse_p2p.store.guestlist import amend
from pulse_p2p.store.home import Home, now_ms
from pulse_p2p.store.keys import new_key, public_key


def invite(home: Home, name: str, expires_s: float | None = None) -> Invite:
    """Put a name on the list, and return the invite that the first node to use it will own."""
    name, seed = _tidy(name), new_key()
    if (
        not 0 < len(name.encode(errors="replace")) <= MAX_INVITEE_NAME_BYTES
        or printable(name) != name
    ):
        raise BadInput(
            f"an invite's name must be printable, and 1 to {MAX_INVITEE_NAME_BYTES} bytes"
        )
    expires_ms = None if expires_s is None else min(now_ms() + round(1000 * expires_s), MAX_TIME_MS)
    new = Invitee(name, public_key(seed), expires_ms=expires_ms)
    amend(home, lambda guests: guestlist.invited(guests, new, now_ms()))
    return replace(home.invite(home.index.get(state.ADDRESSES)), common=None, ticket=seed)


def revoke(home: Home, name: str) -> None:
    amend(home, lambda guests: guestlist.revoked(guests, _tidy(name)))


def _tidy(name: str) -> str:
    return normalize("NFC", name.strip())
