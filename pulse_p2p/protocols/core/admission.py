"""Spreads the guest list, takes claims to the publisher, and keeps a private run to its guests.

A new list goes down every link before anything else does. Links keep their order, so a node has
heard of a revocation before it can have a chunk of any version that was published after it.
"""

from collections.abc import Iterable
from contextlib import suppress

from pulse_p2p.errors import PulseError
from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.events import Bind, Warn
from pulse_p2p.protocols.core.heads import Heads
from pulse_p2p.protocols.core.peers import Peer, Peers
from pulse_p2p.protocols.core.storage import Storage
from pulse_p2p.protocols.messages.link import Claimed, Listed
from pulse_p2p.protocols.policy.bucket import TokenBucket
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.addresses import key_of_peer
from pulse_p2p.protocols.records.signed import Claim, Epoch, GuestList, check_signature, parse, sign
from pulse_p2p.protocols.trust import guestlist

CLAIM_AGAIN_S = 5.0  # the publisher may have been away
_CLAIMS_PER_S, _CLAIM_BURST = 4, 50  # well within what a peer allows
_UNLISTED = "this private run does not list this node's invite; ask its owner for a new one"
_WHY_NOT = {
    "revoked": "the run's owner has revoked this node's invite",
    "expired": "this node's invite expired before it was used; ask for a new one",
    "used": "another node has already used this node's invite; ask for a new one",
    "unused": "the run's publisher has yet to accept this node's invite",
}


class Admission:
    def __init__(
        self, context: Context, inventory: Inventory, peers: Peers, heads: Heads, storage: Storage
    ) -> None:
        self.guests: GuestList | None = None
        self.obstacle: str | None = None  # why this node is shut out of a private run
        self._context, self._inventory = context, inventory
        self._peers, self._heads, self._storage = peers, heads, storage
        self._node, run = bytes(context.config.identity.verify_key), inventory.ledger.run
        self._own = [
            sign(Claim(run=run, epoch=0, time_ms=0, ticket=ticket, node=self._node), key)
            for key in context.config.tickets
            for ticket in [bytes(key.verify_key)]
        ]
        self._passed_at: dict[bytes, float] = {}  # by ticket
        self._passes = TokenBucket(_CLAIMS_PER_S, _CLAIM_BURST)
        self._warned: str | None = None
        self._timer = Timer(context, self._press_claims)
        peers.claims, peers.admits = [claim.raw for claim in self._own], self._admits

    def review(self) -> None:
        """Take up a list that was signed in this home, or stored by an earlier process."""
        stored, epoch = self._inventory.guests, self._inventory.ledger.epoch
        if stored and epoch and stored.epoch <= epoch.epoch:
            self._adopt(stored)

    def joined(self, peer: Peer) -> None:
        self._tell([peer])
        self._timer.after()

    def listed(self, peer: Peer, message: Listed) -> None:
        """Any invited peer may bring a list, since it may be the one that admits that peer."""
        ledger = self._inventory.ledger
        if not peer.is_invited:
            return
        self._heads.offer([message.epoch], peer.id)
        with suppress(PulseError):  # no offence: its key may be one that we do not know
            guests, epoch = parse(message.guests), ledger.epoch
            if not (epoch and isinstance(guests, GuestList)):
                return
            is_current = (guests.run, guests.epoch) == (ledger.run, epoch.epoch)
            if is_current and guestlist.is_newer(guests, self.guests):
                check_signature(guests, epoch.publishing_key)
                self._storage.save(guests)
                self._adopt(guests, peer)

    def claimed(self, message: Claimed) -> None:
        self._pass_on(guestlist.true_claims([message.claim], self._inventory.ledger.run))

    def _adopt(self, guests: GuestList, source: Peer | None = None) -> None:
        if not guestlist.is_newer(guests, self.guests):
            return
        linked = [peer for peer in self._peers.linked.values() if peer.is_invited]
        was_admitted = {peer: self._admits(peer) for peer in linked}
        self.guests = guests
        self._tell(peer for peer in linked if peer is not source)
        self._press_claims()
        for peer in linked:  # places are given out in the greeting, so each must link again
            if self._admits(peer) != was_admitted[peer]:
                self._peers.drop(peer.id)

    def _admits(self, peer: Peer | None) -> bool:
        """Whether we and this peer may share versions. With None, whether we may at all."""
        if not (guests := self.guests) or not self._context.config.private:
            return True
        if not guestlist.admits(guests, self._node, self._own):
            return False
        with suppress(PulseError):
            return not peer or guestlist.admits(guests, key_of_peer(peer.id), peer.claims)
        return False

    def _tell(self, peers: Iterable[Peer]) -> None:
        if not (guests := self.guests):
            return
        # The list's own epoch, which the ledger's may have just replaced.
        records = reversed(self._inventory.ledger.records.values())
        epoch = next((r for r in records if isinstance(r, Epoch) and r.epoch == guests.epoch), None)
        for peer in peers:
            if epoch and peer.is_invited:
                peer.send(Listed(epoch.raw, guests.raw))

    def _press_claims(self) -> None:
        """Pass on our neighbours' claims for as long as they wait, and say how our own stands."""
        if not (guests := self.guests):
            return
        claims = [claim for peer in self._peers.linked.values() for claim in peer.claims]
        now_ms = self._context.unix_ms
        if waiting := [c for c in claims + self._own if guestlist.would_bind(guests, c, now_ms)]:
            self._context.rng.shuffle(waiting)
            self._pass_on(waiting)
            self._timer.after(CLAIM_AGAIN_S)
        trouble = self._own_trouble(guests)
        self.obstacle = None if self._admits(None) else trouble or _UNLISTED
        trouble = self.obstacle or trouble
        if trouble and trouble not in (self._warned, _WHY_NOT["unused"]):
            self._context.out.append(Warn(trouble))
        self._warned = trouble

    def _own_trouble(self, guests: GuestList) -> str | None:
        if self._node in guests.named:
            return None
        mine = (guests.by_ticket.get(claim.ticket) for claim in self._own)
        invitee = next(filter(None, mine), None)
        return _WHY_NOT[guestlist.status_of(invitee, self._context.unix_ms)] if invitee else None

    def _pass_on(self, claims: Iterable[Claim]) -> None:
        context, guests = self._context, self.guests
        recent = context.now - CLAIM_AGAIN_S / 2
        self._passed_at = {ticket: at for ticket, at in self._passed_at.items() if at > recent}
        fresh = []
        for claim in claims:
            is_open = guests and guestlist.would_bind(guests, claim, context.unix_ms)
            if is_open and claim.ticket not in self._passed_at:
                if not self._passes.take(1, context.now):
                    break
                self._passed_at[claim.ticket] = context.now
                fresh.append(claim)
        if fresh and context.conditions.publishing_key:
            context.out.append(Bind(fresh))
            return
        for peer in self._peers.members.values():
            for claim in fresh:
                peer.send(Claimed(claim.raw))
