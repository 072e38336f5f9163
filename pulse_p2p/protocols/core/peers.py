"""The linked peers: greeting them, giving out places in the swarm, keeping links alive, and bans.

A peer is *invited* if its greeting proves that it has our run's invite. Only a bootstrap node and
its callers keep a link without that, and such a link carries nothing of any run. An invited peer
that gets a place is a *member*. Any other is a *guest*, and stays only long enough to be introduced
to others.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from cachetools import FIFOCache

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.events import Admit, Disconnect, LinkUp, Send, Warn
from pulse_p2p.protocols.messages.link import (
    WIRE_VERSION,
    GetPeers,
    Head,
    Hello,
    Here,
    Message,
)
from pulse_p2p.protocols.policy.bucket import TokenBucket
from pulse_p2p.protocols.policy.subnets import evicted_for
from pulse_p2p.protocols.records.addresses import Scope, scope_of, subnet_of
from pulse_p2p.protocols.records.signed import Claim
from pulse_p2p.protocols.scheduler.limits import MAX_PEERS, TARGET_PEERS
from pulse_p2p.protocols.trust import proofs
from pulse_p2p.protocols.trust.guestlist import true_claims

HELLO_S = 20.0
GUEST_S = 10.0  # time enough to be introduced to others
KEEP_ALIVE_S, SILENCE_S = 30.0, 90.0
PING_S = 5.0  # for an answer, when we suspect that our links are dead
MAX_GUESTS = 576  # three quarters of a bootstrap node's connections, so newcomers always get in
SAFE_LINKS = 4  # counts of links are only claims, so nobody is pushed below this
_BAN_S, _MAX_BANNED = 600.0, 256
_REQUESTS_PER_S, _REQUEST_BURST = 20.0, 500.0  # a node makes under one a second, once in step
_WARNINGS_PER_S, _WARNING_BURST = 1 / 60, 3  # about versions, since any stranger can cause one


class Peer:
    hello: Hello

    def __init__(self, context: Context, link: LinkUp) -> None:
        self.id, self.ip, self.rtt_s = link.peer, link.ip, link.rtt_s
        self.dialled, self.relayed = link.dialled, link.relayed
        self.opened_at = self.heard_at = context.now
        self.close_at = context.now + HELLO_S
        self.is_invited = self.was_offered_a_place = self.is_member = False
        self.meeting: bytes | None = None  # the name under which it asks us, a bootstrap node
        self.addresses: tuple[str, ...] = ()
        self.told_addresses: tuple[str, ...] = ()  # ours, as our greeting gave them
        self.head: Head | None = None
        self.offence: str | None = None
        self.refusal: str | None = None  # why its greeting was of no use to us
        self._context = context
        self._allowance = TokenBucket(_REQUESTS_PER_S, _REQUEST_BURST)

    @cached_property
    def subnet(self) -> str:
        return subnet_of(self.ip)

    @cached_property
    def party(self) -> str:
        """Identities are free, so the peers of one public subnet count as one witness."""
        return self.subnet if scope_of(self.ip) is Scope.PUBLIC else self.id

    @cached_property
    def claims(self) -> list[Claim]:
        return list(true_claims(self.hello.claims, self._context.run or b""))

    def send(self, message: Message) -> None:
        self._context.out.append(Send(self.id, message))

    def charge(self, cost: float) -> None:
        """Count a message that the scheduler does not pace. A negative cost is a refund."""
        if not self._allowance.take(cost, self._context.now):
            raise BadInput("sent too many messages")


def direct_count(members: dict[str, Peer]) -> int:
    """The number of links that we tell peers of. Relayed ones must not make us look well served."""
    return sum(not peer.relayed for peer in members.values())


def _who_must_upgrade(peer: Peer) -> str:
    theirs = peer.hello.wire_version
    side = "this node" if theirs > WIRE_VERSION else "that peer"
    return (
        f"the peer {peer.id} speaks protocol {theirs}, and this node speaks {WIRE_VERSION}; "
        f"upgrade pulse-p2p on {side}"
    )


class Peers:
    def __init__(self, context: Context, on_leave: Callable[[Peer], None]) -> None:
        self.greeting: dict[str, Peer] = {}  # linked, but their Hello has yet to come
        self.linked: dict[str, Peer] = {}
        self.members: dict[str, Peer] = {}
        self.kept: set[str] = set()  # their links are never closed to make room
        self.addresses: tuple[str, ...] = ()  # our own
        # `admission` sets these two. With None, `admits` says whether we ourselves are admitted.
        self.claims: list[bytes] = []
        self.admits: Callable[[Peer | None], bool] = lambda _: True
        self._context, self._on_leave = context, on_leave
        self._banned_until = FIFOCache[str, float](_MAX_BANNED)
        self._warnings = TokenBucket(_WARNINGS_PER_S, _WARNING_BURST)
        self._expiry = Timer(context, self._close_expired)
        self._keep_alive = Timer(context, self._say_here)
        self._keep_alive.after(KEEP_ALIVE_S)

    def is_banned(self, peer_id: str) -> bool:
        return self._banned_until.get(peer_id, -math.inf) > self._context.now

    def link_up(self, link: LinkUp) -> None:
        peer = Peer(self._context, link)
        self.greeting[peer.id] = peer
        if self.is_banned(peer.id):
            self.drop(peer.id)
            return
        peer.was_offered_a_place = self._may_offer_a_place(peer)
        peer.told_addresses = self.addresses if peer.dialled else ()
        peer.send(self._hello_to(peer))
        self._expiry.at(peer.close_at)

    def greeted(self, peer: Peer, hello: Message | None) -> bool:
        """Judge a peer's first message. Returns whether the link stays open."""
        context = self._context
        if not isinstance(hello, Hello):
            raise BadInput("did not start with a hello")
        peer.hello = hello
        expected = context.run and proofs.proof(context.run, peer.id, context.peer_id)
        peer.is_invited = proofs.match(hello.proof, expected)
        is_bootstrap = context.config.bootstrap or (hello.bootstrap and peer.dialled)
        if hello.wire_version != WIRE_VERSION:
            peer.refusal = _who_must_upgrade(peer)
            if self._warnings.take(1, context.now):
                context.out.append(Warn(peer.refusal))
        elif not (peer.is_invited or is_bootstrap):
            peer.refusal = f"the peer {peer.id} does not follow the run of this node's invite"
        is_admitted = peer.is_invited and self.admits(peer)
        gets_a_place = is_admitted and peer.was_offered_a_place and hello.swarm
        if peer.refusal or (gets_a_place and not self._make_room_for(peer)):
            self.drop(peer.id)
            return False
        self.linked[peer.id] = self.greeting.pop(peer.id)
        if is_admitted:
            context.out.append(Admit(peer.id))
        if self.addresses != peer.told_addresses:
            peer.send(Here(self.addresses))
        peer.is_member = gets_a_place
        peer.close_at = math.inf if gets_a_place or is_bootstrap else context.now + GUEST_S
        self._expiry.at(peer.close_at)
        if gets_a_place:
            self.members[peer.id] = peer
        elif len(self.linked) - len(self.members) > MAX_GUESTS:
            guests = [p for p in self.linked.values() if not (p.is_member or p.id in self.kept)]
            for guest in guests[:-MAX_GUESTS]:  # the oldest have had time to find peers
                self.drop(guest.id)
        return True

    def drop(self, peer_id: str, offence: str | None = None) -> None:
        if not (peer := self.linked.pop(peer_id, None) or self.greeting.pop(peer_id, None)):
            return
        self.members.pop(peer_id, None)
        self._context.out.append(Disconnect(peer_id, offence or "", offence is not None))
        if offence:
            self._context.out.append(Warn(f"dropped the peer {peer_id}: {offence}"))
            peer.offence, self._banned_until[peer_id] = offence, self._context.now + _BAN_S
        self._on_leave(peer)

    def keep(self, peer_id: str, keep: bool) -> None:
        (self.kept.add if keep else self.kept.discard)(peer_id)
        if (peer := self.linked.get(peer_id)) and peer.close_at < math.inf:
            peer.close_at = self._context.now + GUEST_S
            self._expiry.at(peer.close_at)

    def advertise(self, addresses: tuple[str, ...]) -> None:
        if addresses != self.addresses:
            self.addresses = addresses
            self._keep_alive.after()

    def ping_all(self) -> None:
        """Close every link that does not answer soon. GetPeers is always answered."""
        for peer in self.linked.values():
            peer.send(GetPeers())
            peer.heard_at = self._context.now + PING_S - SILENCE_S
        self._expiry.after(PING_S)

    def _hello_to(self, peer: Peer) -> Hello:
        """Claims name the run. Only in a private one has the transport kept strangers out."""
        context, config = self._context, self._context.config
        return Hello(
            WIRE_VERSION,
            proof=context.run and proofs.proof(context.run, context.peer_id, peer.id),
            swarm=peer.was_offered_a_place,
            bootstrap=config.bootstrap,
            addresses=peer.told_addresses,
            links=direct_count(self.members),
            claims=self.claims if config.private else [],
            software=config.software,
        )

    def _make_room_for(self, peer: Peer) -> bool:
        if not self._is_full(peer):
            return True
        if evicted := self._evicted_for(peer, peer.hello.links):
            self.drop(evicted.id)
        return evicted is not None

    def _may_offer_a_place(self, peer: Peer) -> bool:
        if not self._context.run or not self.admits(None):
            return False
        if peer.id in self.kept and peer.dialled and len(self.members) >= TARGET_PEERS // 2:
            return False  # a gateway has far more volunteers than places
        return not self._is_full(peer) or self._evicted_for(peer, 0) is not None

    def _is_full(self, peer: Peer) -> bool:
        """Some places are kept for the peers that we dial."""
        return len(self.members) >= MAX_PEERS - (0 if peer.dialled else TARGET_PEERS // 2)

    def _evicted_for(self, newcomer: Peer, its_links: int) -> Peer | None:
        """Who makes way: a member from a crowded subnet, or else the one with the most links.

        When few nodes can be dialled, the first to come would otherwise take every place at all
        of them, and leave none for the rest.
        """
        subnets: defaultdict[str, list[Peer]] = defaultdict(list)
        for peer in self.members.values():
            if peer.id not in self.kept:
                subnets[peer.subnet].append(peer)
        if crowded := evicted_for(newcomer.subnet, subnets):
            return crowded
        neighbours = len(subnets.get(newcomer.subnet, ()))
        no_fewer = (p for peers in subnets.values() if len(peers) >= neighbours for p in peers)
        links = {peer: peer.head.links for peer in no_fewer if peer.head and not peer.dialled}
        richest = max(links, key=links.__getitem__, default=None)
        return richest if richest and links[richest] > max(its_links + 1, SAFE_LINKS) else None

    def _close_expired(self) -> None:
        now, due = self._context.now, math.inf
        for peer in [*self.greeting.values(), *self.linked.values()]:
            is_kept = peer.id in self.kept and peer.id in self.linked
            close_at = min(math.inf if is_kept else peer.close_at, peer.heard_at + SILENCE_S)
            if close_at <= now + 1e-6:
                self.drop(peer.id)
            else:
                due = min(due, close_at)
        self._expiry.at(max(due, now + 1))  # so that thousands of guests cost one pass a second

    def _say_here(self) -> None:
        for peer in self.linked.values():
            peer.send(Here(self.addresses))
        self._keep_alive.after(KEEP_ALIVE_S)
