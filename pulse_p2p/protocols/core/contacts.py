"""The peers that a node could dial, bounded, and ranked by how well it knows them.

Every address is kept with the IP of whoever told us of it, so that the host can refuse to dial our
own networks on a stranger's word, even after a restart.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records.addresses import peer_of

MAX_CONTACTS = 256
MAX_ADDRESSES_EACH = 6
_FIRST_RETRY_S = 1.0
_GONE_AFTER_FAILURES = 12  # about half an hour of retries

Remembered = Sequence[tuple[list[str], str, int]]
"""For each peer: its addresses, the IP that told us of them, and its standing."""


class Standing(IntEnum):
    """Strangers can make any number of the first two kinds, so those never displace the third."""

    HEARSAY = 0
    CALLED_US = 1
    ANSWERED = 2


@dataclass
class Contact:
    named: list[str] = field(default_factory=list)  # by the user, or an invite
    told: list[str] = field(default_factory=list)
    told_by_ip: str = ""
    standing: Standing = Standing.HEARSAY
    failures: int = 0
    tried_at: float = -math.inf
    punch_at: float = -math.inf  # a hole punch has failed, and is not worth trying before this
    is_stock: bool = False  # a libp2p host that is not one of our nodes

    def addresses(self) -> dict[str, str | None]:
        """Each with the IP on whose word we would dial it; None for the user's."""
        return {**dict.fromkeys(self.told, self.told_by_ip), **dict.fromkeys(self.named)}

    def due_at(self, longest_wait_s: float) -> float:
        wait_s = _FIRST_RETRY_S * 2.0 ** min(self.failures - 1, 16)
        return self.tried_at + min(wait_s, longest_wait_s)

    def worth(self) -> tuple[bool, bool, int, int]:
        return bool(self.named), self.failures < _GONE_AFTER_FAILURES, self.standing, -self.failures


class Contacts:
    def __init__(self, own_id: str, named: Iterable[str], remembered: Remembered) -> None:
        self.known: dict[str, Contact] = {}
        self._own_id = own_id
        for address in named:
            self.known.setdefault(peer_of(address), Contact()).named.append(address)
        self.known.pop(own_id, None)
        for addresses, told_by_ip, standing in remembered:
            self.learn([tuple(addresses)], told_by_ip, Standing(standing))

    def remembered(self) -> list[tuple[list[str], str, int]]:
        met = (contact for contact in self.known.values() if contact.told and contact.standing)
        return [(contact.told, contact.told_by_ip, int(contact.standing)) for contact in met]

    def named_address(self, peer_id: str) -> str | None:
        """An address of this peer that came from the user or an invite."""
        contact = self.known.get(peer_id)
        return contact.named[0] if contact and contact.named else None

    def learn(self, peers: Iterable[tuple[str, ...]], told_by_ip: str, standing: Standing) -> None:
        """Take note of some peers, each given as its addresses."""
        for addresses in peers:
            peer_id, usable = _usable(addresses)
            if not peer_id or peer_id == self._own_id:
                continue
            contact = self.known.get(peer_id) or self.known.setdefault(peer_id, Contact())
            if standing or contact.failures or not contact.told:  # hearsay replaces only what fails
                contact.told, contact.told_by_ip = usable, told_by_ip
                contact.standing = max(contact.standing, standing)
        if len(self.known) > MAX_CONTACTS:
            ranked = sorted(self.known, key=lambda peer_id: self.known[peer_id].worth())
            for peer_id in ranked[:-MAX_CONTACTS]:
                del self.known[peer_id]


@lru_cache(4 * MAX_CONTACTS)  # peers repeat their addresses, and parsing them is slow
def _usable(addresses: tuple[str, ...]) -> tuple[str | None, list[str]]:
    """The one peer that these addresses lead to, and those of them that are well formed."""
    by_peer: dict[str, list[str]] = {}
    for address in addresses:
        with suppress(BadInput):
            by_peer.setdefault(peer_of(address), []).append(address)
    if len(by_peer) != 1:
        return None, []
    ((peer_id, usable),) = by_peer.items()
    return peer_id, usable[:MAX_ADDRESSES_EACH]
