"""Finds peers and keeps enough of them: bootstrap addresses, peer exchange, and memory.

Every address is stored with the IP of whoever told us of it, so that the host can refuse to dial
our own networks on a stranger's word, even after a restart.
"""

import logging
import random
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import trio

from pulse_p2p.errors import BadInput, Unavailable, describe
from pulse_p2p.net.addresses import parse_address, peer_of
from pulse_p2p.net.host import Host
from pulse_p2p.node.peer import Peer
from pulse_p2p.node.reach import Reach
from pulse_p2p.node.tasks import Bell
from pulse_p2p.protocols.messages import MAX_CONTACTS, GetPeers, Peers
from pulse_p2p.protocols.scheduler.limits import TARGET_PEERS

log = logging.getLogger(__name__)

MAX_KNOWN = 256
_MAX_ADDRESSES_EACH = 6
_MAX_DIALS = 8
_TICK_S = 0.5
_FIRST_RETRY_S, _MAX_RETRY_S = 1.0, 300.0
_MAX_RETRY_ALONE_S = 10.0  # with no peer at all, there is nothing better to do
_FIRST_ASK_S, _MAX_ASK_S = 0.5, 60.0
_SHUN_S = 600.0

Remembered = list[tuple[list[str], str]]
"""Addresses of one peer, and the IP that told us of them."""


@dataclass
class _Contact:
    addresses: list[str]
    told_by_ip: str | None  # None if the user named it
    has_answered: bool = False
    failures: int = 0
    failed_at: float = float("-inf")


class Discovery:
    def __init__(
        self,
        host: Host,
        reach: Reach,
        peers: dict[str, Peer],
        run: bytes | None,
        bootstrap: Iterable[str],
        remembered: Remembered,
    ) -> None:
        self.last_failure: str | None = None
        self._host, self._reach, self._peers, self._run = host, reach, peers, run
        self._known: dict[str, _Contact] = {}
        self._dialling: set[str] = set()
        self._asked: set[str] = set()
        self._shunned: dict[str, float] = {}
        self._bell = Bell()
        for address in bootstrap:
            contact = self._known.setdefault(peer_of(address), _Contact([], None))
            contact.addresses.append(address)
        self._known.pop(host.peer_id, None)
        for addresses, told_by_ip in remembered:
            self._learn(addresses, told_by_ip, has_answered=True)

    def remembered(self) -> Remembered:
        contacts = (contact for contact in self._known.values() if contact.has_answered)
        return [(c.addresses, c.told_by_ip) for c in contacts if c.told_by_ip]

    def named_address(self, peer_id: str) -> str | None:
        """An address of this peer that came from the user or an invite."""
        contact = self._known.get(peer_id)
        return contact.addresses[0] if contact and contact.told_by_ip is None else None

    def shuns(self, peer_id: str) -> bool:
        return self._shunned.get(peer_id, float("-inf")) > trio.current_time()

    def greet(self, peer: Peer) -> None:
        self.note_addresses(peer)
        if self._run and len(self._mates()) < TARGET_PEERS:
            self._ask(peer)

    def note_addresses(self, peer: Peer) -> None:
        if self._run and not peer.link.relayed:
            self._learn(peer.addresses, peer.link.ip, has_answered=True)

    def parted(self, peer: Peer) -> None:
        self._asked.discard(peer.id)
        if contact := self._known.get(peer.id):
            lasted = trio.current_time() - peer.opened_at > _MAX_RETRY_ALONE_S
            contact.failures, contact.failed_at = (
                1 + contact.failures * (not lasted),
                trio.current_time(),
            )
        if peer.offence:
            self._shunned[peer.id] = trio.current_time() + _SHUN_S
            if len(self._shunned) > MAX_KNOWN:
                del self._shunned[next(iter(self._shunned))]

    def introduce(self, asker: Peer) -> None:
        """Tell a peer of others in its run."""
        mates = [
            peer.addresses[:_MAX_ADDRESSES_EACH]
            for peer in self._peers.values()
            if peer is not asker and peer.addresses and peer.hello.run == asker.hello.run
        ]
        asker.send(Peers(random.sample(mates, min(MAX_CONTACTS, len(mates)))))

    def introduced(self, peer: Peer, message: Peers) -> None:
        if peer.id in self._asked:
            self._asked.remove(peer.id)
            for addresses in message.contacts:
                self._learn(addresses, peer.link.ip)
            self._bell.ring()

    async def run(self) -> None:
        ask_at, ask_every_s = 0.0, _FIRST_ASK_S
        async with trio.open_nursery() as nursery:
            while True:
                for peer_id in self._next_to_dial():
                    self._dialling.add(peer_id)
                    nursery.start_soon(self._dial, peer_id, self._known[peer_id])
                if not self._peers:
                    ask_at, ask_every_s = 0.0, _FIRST_ASK_S
                elif self._run and trio.current_time() >= ask_at and self._shortfall() > 0:
                    self._ask(random.choice(list(self._peers.values())))
                    ask_at = trio.current_time() + ask_every_s
                    ask_every_s = min(1.5 * ask_every_s, _MAX_ASK_S)
                await self._bell.wait_at_most(_TICK_S)

    def _mates(self) -> list[Peer]:
        return [peer for peer in self._peers.values() if peer.in_swarm]

    def _shortfall(self) -> int:
        """Some links must be of our own choosing, so that strangers cannot surround us."""
        mates = self._mates()
        dialled_count = sum(peer.link.dialled for peer in mates)
        return max(TARGET_PEERS - len(mates), TARGET_PEERS // 3 - dialled_count)

    def _next_to_dial(self) -> list[str]:
        now, longest_s = trio.current_time(), _MAX_RETRY_S if self._mates() else _MAX_RETRY_ALONE_S
        due = [
            peer_id
            for peer_id, contact in self._known.items()
            if peer_id not in self._peers and peer_id not in self._dialling
            if now - contact.failed_at
            > min(_FIRST_RETRY_S * 2 ** min(contact.failures - 1, 16), longest_s)
            if not self.shuns(peer_id)
        ]
        random.shuffle(due)
        named = [peer_id for peer_id in due if self._known[peer_id].told_by_ip is None]
        others = sorted(set(due) - set(named), key=lambda peer_id: self._known[peer_id].failures)
        room = max(min(self._shortfall(), _MAX_DIALS) - len(self._dialling), 0)
        needs_bootstrap = self._shortfall() > 0 or not self._reach.is_reachable
        return (named if needs_bootstrap else []) + others[:room]

    async def _dial(self, peer_id: str, contact: _Contact) -> None:
        """Try the direct addresses at once, a little apart; relays only if all of those fail."""
        direct = [address for address in contact.addresses if not parse_address(address).relay]
        relayed = [address for address in contact.addresses if address not in direct]

        async def attempt(address: str, delay_s: float, done: trio.CancelScope) -> None:
            await trio.sleep(delay_s)
            try:
                await self._host.dial(address, told_by_ip=contact.told_by_ip)
                contact.has_answered = True
                contact.addresses.sort(key=lambda other: other != address)
                done.cancel()
            except (Unavailable, BadInput) as error:
                self.last_failure = describe(error)

        with trio.CancelScope() as done:
            for group in (direct, relayed):
                async with trio.open_nursery() as nursery:
                    for order, address in enumerate(group):
                        nursery.start_soon(attempt, address, 0.25 * order, done)
            contact.failures += 1
        contact.failed_at = trio.current_time()
        self._dialling.remove(peer_id)
        self._bell.ring()

    def _ask(self, peer: Peer) -> None:
        self._asked.add(peer.id)
        peer.send(GetPeers())

    def _learn(self, addresses: Iterable[str], told_by_ip: str, has_answered: bool = False) -> None:
        usable: dict[str, list[str]] = {}
        for address in addresses:
            with suppress(BadInput):
                usable.setdefault(peer_of(address), []).append(address)
        if len(usable) != 1 or self._host.peer_id in usable:
            return
        ((peer_id, found),) = usable.items()
        known = self._known.get(peer_id)
        if known and (known.told_by_ip is None or not (has_answered or known.failures)):
            return  # hearsay replaces only what has failed
        failures, failed_at = (known.failures, known.failed_at) if known else (0, float("-inf"))
        answered = has_answered or bool(known and known.has_answered)
        contact = _Contact(found[:_MAX_ADDRESSES_EACH], told_by_ip, answered, failures, failed_at)
        self._known[peer_id] = contact
        if len(self._known) > MAX_KNOWN:
            del self._known[max(self._known, key=self._worthlessness)]

    def _worthlessness(self, peer_id: str) -> tuple[bool, bool, int]:
        contact = self._known[peer_id]
        unproven = not contact.has_answered or contact.failures > 8
        return contact.told_by_ip is not None, unproven, contact.failures
