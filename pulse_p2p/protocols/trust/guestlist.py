"""The rules of named invites: who is on a run's guest list, and how an invite binds to a node.

A *ticket* is a key pair. An invite carries its private half, and the list has its public half. A
node signs a `Claim` with the ticket, and the publisher writes the first claimant into the list.

Identities are free, so a private run cannot keep one person out by refusing their node. Once it has
a list, it admits only the nodes on it, and those that have the *common* ticket of a plain invite.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from pulse_p2p.errors import BadInput, PulseError
from pulse_p2p.protocols.records.signed import (
    MAX_INVITEES,
    Claim,
    GuestList,
    Invitee,
    check_signature,
    parse,
)


def is_newer(one: GuestList, other: GuestList | None) -> bool:
    return not other or (one.epoch, one.time_ms, one.raw) > (other.epoch, other.time_ms, other.raw)


def true_claims(claims: Iterable[bytes], run: bytes) -> Iterator[Claim]:
    """A false claim is no offence. It gains its sender nothing."""
    for raw in claims:
        with suppress(PulseError):
            if isinstance(claim := parse(raw), Claim) and claim.run == run:
                check_signature(claim, claim.ticket)
                yield claim


def admits(guests: GuestList, node: bytes, claims: Iterable[Claim]) -> bool:
    """Whether a private run shares its versions with this node."""
    if node == guests.publisher or node in guests.named:
        return True
    has_common = any((claim.node, claim.ticket) == (node, guests.common) for claim in claims)
    return has_common and node not in guests.revoked


def why_no_work(guests: GuestList | None, node: bytes, *, named_only: bool) -> str | None:
    if guests and node in guests.named:
        return None
    if guests and node in guests.revoked:
        return "its invite was revoked"
    return "it did not join with a named invite" if named_only else None


def status_of(invitee: Invitee, now_ms: int) -> str:
    if invitee.revoked:
        return "revoked"
    if invitee.node:
        return "used"
    return "expired" if invitee.expires_ms is not None and now_ms > invitee.expires_ms else "unused"


def would_bind(guests: GuestList, claim: Claim, now_ms: int) -> bool:
    invitee = guests.by_ticket.get(claim.ticket)
    is_open = invitee is not None and status_of(invitee, now_ms) == "unused"
    return is_open and claim.node not in guests.named


def bound(guests: GuestList, claims: Iterable[Claim], now_ms: int) -> GuestList:
    """The list with each unused invite given to its first claimant."""
    for claim in claims:
        if would_bind(guests, claim, now_ms):
            guests = _with(guests, replace(guests.by_ticket[claim.ticket], node=claim.node))
    return guests


def invited(guests: GuestList, new: Invitee, now_ms: int) -> GuestList:
    """The list with one more invite. It replaces any of that name that no node is using."""
    statuses = {invitee.name: status_of(invitee, now_ms) for invitee in guests.invitees}
    if statuses.get(new.name) == "used":
        raise BadInput(f"a node is using the invite {new.name!r}; revoke it, or pick another name")
    if new.name not in statuses and len(statuses) >= MAX_INVITEES:
        spent = next((name for name, s in statuses.items() if s in ("revoked", "expired")), None)
        if spent is None:
            raise BadInput(f"a run can have {MAX_INVITEES} named invites; revoke one first")
        guests = replace(guests, invitees=tuple(i for i in guests.invitees if i.name != spent))
    return _with(guests, new)


def revoked(guests: GuestList, name: str) -> GuestList:
    if not (invitee := next((i for i in guests.invitees if i.name == name), None)):
        raise BadInput(f"no invite is named {name!r}; `pulse-p2p invite --list` shows them")
    return _with(guests, replace(invitee, revoked=True))


def _with(guests: GuestList, changed: Invitee) -> GuestList:
    by_name = {invitee.name: invitee for invitee in (*guests.invitees, changed)}
    return replace(guests, invitees=tuple(by_name.values()))
