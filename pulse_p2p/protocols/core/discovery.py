"""Finds peers and keeps enough of them: from bootstrap nodes, from other peers, and from memory.

Two nodes behind NAT meet on a relay, and the transport then tries to punch a hole. The relay is far
too slow to share a base, and each link that stays on it takes a circuit that another punch could
use. So only direct links count towards the target, and a node keeps a link whose punch has failed
only while it has few others.
"""

import math

from pulse_p2p.protocols.core.contacts import MAX_ADDRESSES_EACH, Contacts, Standing
from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.events import Dial
from pulse_p2p.protocols.core.peers import Peer, Peers
from pulse_p2p.protocols.messages import link
from pulse_p2p.protocols.policy.relaying import PUNCH_S, has_relay
from pulse_p2p.protocols.scheduler.limits import TARGET_PEERS
from pulse_p2p.protocols.trust import proofs

EXPLORE_S = 120.0  # without new links, the halves of a healed partition would never meet
FEW_LINKS = TARGET_PEERS // 3
PUNCH_AGAIN_S = 1800.0  # with the same peer; either end may have moved to another network by then
# With 70% of punches working, so many failures in a row mean that our own NAT is the cause.
HOPELESS_PUNCHES = 12
_MAX_DIALS = 8
_SHUT_OUT_LINKS = 2  # enough to hear of a guest list that lets us in
_MAX_RETRY_S, _MAX_RETRY_ALONE_S = 300.0, 10.0
_GOOD_LINK_S = 10.0  # one that ends sooner counts as a failed dial
_FIRST_ASK_S, _MAX_ASK_S = 0.5, 60.0


class Discovery:
    def __init__(self, context: Context, peers: Peers, contacts: Contacts) -> None:
        self.last_failure: str | None = None
        self._context, self._peers, self._contacts = context, peers, contacts
        self._dialling: set[str] = set()
        self._asked: set[str] = set()
        self._failed_punches = 0  # in a row
        self._ask_at, self._ask_every_s = 0.0, _FIRST_ASK_S
        self._explore_at = context.now + EXPLORE_S
        self._timer = Timer(context, self._review)
        self._timer.after()

    def joined(self, peer: Peer) -> None:
        self.note_addresses(peer, peer.hello.addresses)
        if self._context.run and (peer.dialled or (peer.is_invited and self._shortfall() > 0)):
            self._ask(peer)
        self._timer.after(_FIRST_ASK_S)

    def left(self, peer: Peer) -> None:
        now = self._context.now
        self._asked.discard(peer.id)
        if peer.dialled and peer.refusal:
            self.last_failure = peer.refusal
        if contact := self._contacts.known.get(peer.id):
            was_good = now - peer.opened_at > _GOOD_LINK_S and peer.is_member
            contact.failures, contact.tried_at = 1 if was_good else contact.failures + 1, now
        self._timer.after(_FIRST_ASK_S)

    def start_afresh(self) -> None:
        """Our own network has changed, so earlier failures say nothing about the peers."""
        for contact in self._contacts.known.values():
            contact.failures, contact.punch_at = min(contact.failures, 1), -math.inf
        self._failed_punches = 0
        self._timer.after()

    def note_addresses(self, peer: Peer, addresses: tuple[str, ...]) -> None:
        if not peer.addresses and has_relay(addresses) and peer.dialled and not peer.relayed:
            self._failed_punches = 0  # only a punch gives a direct link to a node behind NAT
        peer.addresses = addresses
        if peer.is_invited:
            own = tuple(address for address in peer.addresses if address.endswith(f"/{peer.id}"))
            standing = Standing.ANSWERED if peer.dialled else Standing.CALLED_US
            self._contacts.learn([own], peer.ip, standing)

    def introduce(self, asker: Peer, request: link.GetPeers) -> None:
        """Tell a peer of others in its run."""
        if self._context.config.bootstrap and not asker.is_invited:
            asker.meeting = request.meeting or asker.meeting
        others = [
            peer.addresses[:MAX_ADDRESSES_EACH]
            for peer in self._peers.linked.values()
            if peer is not asker and peer.addresses and _share_a_run(peer, asker)
        ]
        count = min(link.MAX_CONTACTS, len(others))
        asker.send(link.Peers(self._context.rng.sample(others, count)))

    def introduced(self, peer: Peer, message: link.Peers) -> None:
        if peer.id in self._asked:
            self._asked.remove(peer.id)
            self._contacts.learn(message.contacts, peer.ip, Standing.HEARSAY)
            self._timer.after()

    def dialled(self, peer_id: str, address: str | None, failure: str | None) -> None:
        self._dialling.discard(peer_id)
        contact = self._contacts.known.get(peer_id)
        if not (contact and contact.is_stock and self.last_failure):  # expected, so it hides none
            self.last_failure = failure or self.last_failure
        if contact:
            contact.named.sort(key=lambda other: other != address)
            contact.failures += failure is not None
            contact.tried_at = self._context.now
        self._timer.after()

    def _review(self) -> None:
        if not self._context.run:
            return
        now, rng, linked = self._context.now, self._context.rng, self._peers.linked
        self._review_relayed()
        wanted_count = self._shortfall()
        if is_exploring := now >= self._explore_at:
            self._explore_at, wanted_count = now + EXPLORE_S, max(wanted_count, 1)
            self._make_room()
        self._timer.at(self._explore_at)
        if wanted_count <= 0:
            return
        self._dial(wanted_count, may_punch=is_exploring or self._failed_punches < HOPELESS_PUNCHES)
        if not (informed := [peer for peer in linked.values() if peer.is_invited or peer.dialled]):
            self._ask_at, self._ask_every_s = 0.0, _FIRST_ASK_S
            return
        if now >= self._ask_at:
            self._ask(rng.choice(informed))
            self._ask_at = now + self._ask_every_s
            self._ask_every_s = min(1.5 * self._ask_every_s, _MAX_ASK_S)
        self._timer.at(self._ask_at)

    def _review_relayed(self) -> None:
        """Note the punches that have failed, and close the relayed links that we can do without."""
        now, peers = self._context.now, self._peers
        for peer in [peer for peer in peers.members.values() if peer.relayed]:
            if self._may_become_direct(peer):
                self._timer.at(peer.opened_at + PUNCH_S)
                continue
            if (contact := self._contacts.known.get(peer.id)) and contact.punch_at < peer.opened_at:
                contact.punch_at = now + PUNCH_AGAIN_S
                self._failed_punches += peer.dialled
            if peer.dialled and peer.id not in peers.kept and self._room_for_relayed() < 0:
                peers.drop(peer.id)

    def _room_for_relayed(self) -> int:
        """How many more relayed links are worth having.

        Without a peer that all can reach, our direct links may form an island, as on a LAN.
        """
        members = self._peers.members.values()
        direct = [peer for peer in members if not peer.relayed]
        is_anchored = any(peer.addresses and not has_relay(peer.addresses) for peer in direct)
        relayed_count = sum(peer.relayed and peer.dialled for peer in members)
        return FEW_LINKS - relayed_count - (len(direct) if is_anchored else 0)

    def _may_become_direct(self, peer: Peer) -> bool:
        return self._context.now < peer.opened_at + PUNCH_S

    def _shortfall(self) -> int:
        """Some links must be of our own choosing, so that strangers cannot surround us."""
        if not self._peers.admits(None):
            return _SHUT_OUT_LINKS - len(self._peers.linked) - len(self._peers.greeting)
        members = self._peers.members.values()
        direct = [p for p in members if not p.relayed or self._may_become_direct(p)]
        return max(TARGET_PEERS - len(direct), FEW_LINKS - sum(peer.dialled for peer in direct))

    def _make_room(self) -> None:
        peers = self._peers
        dialled = [p.id for p in peers.members.values() if p.dialled and p.id not in peers.kept]
        if len(dialled) > TARGET_PEERS:
            peers.drop(self._context.rng.choice(dialled))

    def _dial(self, wanted_count: int, *, may_punch: bool) -> None:
        """Dial every named contact that is due, and the likeliest of the others."""
        context, peers, known = self._context, self._peers, self._contacts.known
        is_alone = not peers.members and peers.admits(None)  # rather than shut out of the run
        longest_wait_s = _MAX_RETRY_ALONE_S if is_alone else _MAX_RETRY_S
        room = max(min(wanted_count, _MAX_DIALS) - len(self._dialling), 0)
        takes_relayed = self._room_for_relayed() > len(self._dialling)
        due, next_at = [], math.inf
        for peer_id, contact in known.items():
            is_busy = peer_id in peers.linked or peer_id in peers.greeting
            if is_busy or peer_id in self._dialling or not (room or contact.named):
                continue
            would_fail = not may_punch or context.now < contact.punch_at
            if would_fail and not takes_relayed and has_relay(contact.addresses()):
                continue
            if (due_at := contact.due_at(longest_wait_s)) > context.now:
                next_at = min(next_at, due_at)
            elif not peers.is_banned(peer_id):
                due.append(peer_id)
        context.rng.shuffle(due)
        due.sort(key=lambda peer_id: known[peer_id].failures)
        named = [peer_id for peer_id in due if known[peer_id].named]
        for peer_id in named + [peer_id for peer_id in due if peer_id not in named][:room]:
            self._dialling.add(peer_id)
            context.out.append(Dial(peer_id, known[peer_id].addresses()))
        self._timer.at(max(min(next_at, context.now + longest_wait_s), context.now + _FIRST_ASK_S))

    def _ask(self, peer: Peer) -> None:
        self._asked.add(peer.id)
        run = None if peer.is_invited else self._context.run
        peer.send(link.GetPeers(run and proofs.meeting(run, peer.id)))


def _share_a_run(one: Peer, other: Peer) -> bool:
    return (one.is_invited and other.is_invited) or proofs.match(one.meeting, other.meeting)
