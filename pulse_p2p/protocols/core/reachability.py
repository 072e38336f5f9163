"""Whether others can dial this node, and at which addresses.

A peer that we dialled tries our port at the IP that it sees. We believe a peer that the user named,
or two others that agree. If we cannot be reached, we are behind a NAT or a firewall, and reserve a
place on bootstrap nodes, through which peers can find us. A stock libp2p relay that the user named
as a bootstrap node serves for that too.
"""

import math
from contextlib import suppress
from dataclasses import dataclass

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.core.contacts import Contacts
from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.events import Probe, Reserve, StockHost
from pulse_p2p.protocols.core.peers import Peer, Peers
from pulse_p2p.protocols.messages.link import DialBack, DialedBack
from pulse_p2p.protocols.records.addresses import (
    Address,
    Scope,
    is_private,
    parse_address,
    trust_of,
)
from pulse_p2p.protocols.records.invite import MAX_ADDRESSES

_ASK_EVERY_S, _ASK_AGAIN_S = 600.0, 30.0  # after a verdict, and after a peer did not answer
_MAX_WITNESSES = 6  # a NAT with many public IPs gives answers that never agree
_PROBE_COST = 100  # of a peer's message allowance: a probe is a whole handshake
_MAX_PROBES = 16
_RELAY_AFTER_S = 3.0  # with no verdict by then, assume the worst
_MAX_RELAYS = 2
_FIRST_RETRY_S, _MAX_RETRY_S = 2.0, 300.0


@dataclass
class _Relay:
    errand: Reserve
    scope: Scope
    try_at: float  # infinite once we have a reservation, or are asking for one
    retry_s: float = _FIRST_RETRY_S
    is_held: bool = False  # one of our addresses leads through it


class Reachability:
    def __init__(self, context: Context, peers: Peers, contacts: Contacts) -> None:
        self.verdict: DialedBack | None = None
        self._context, self._peers, self._contacts = context, peers, contacts
        self._reached_from: Scope | None = None
        self._answers: dict[str, tuple[DialedBack, Scope] | None] = {}  # this round's, by party
        self._asked: str | None = None
        self._ask_at = 0.0
        self._probe_count = 0
        self._relays: dict[str, _Relay] = {}
        self._ask_timer = Timer(context, self._ask)
        self._relay_timer = Timer(context, self._reserve)

    def joined(self, peer: Peer) -> None:
        self._ask_timer.at(max(self._ask_at, self._context.now))
        if peer.hello.bootstrap:
            self._add_relay(peer.id, peer.ip)

    def found_stock_host(self, host: StockHost) -> None:
        if contact := self._contacts.known.get(host.peer):
            contact.is_stock = True
        relay = self._relays.get(host.peer)
        if not relay or (relay.try_at == math.inf and not relay.is_held):
            self._add_relay(host.peer, host.ip)

    def left(self, peer: Peer) -> None:
        if self._relays.pop(peer.id, None):
            self._relay_timer.after()
        if not self._peers.linked:  # our public IP may have changed
            self.start_afresh()

    def start_afresh(self) -> None:
        self.verdict = self._reached_from = self._asked = None
        self._answers, self._ask_at = {}, 0.0
        self._ask_timer.after()
        self._relay_timer.after(_RELAY_AFTER_S)
        self.advertise()

    def advertise(self) -> None:
        """Public addresses go first, since whoever passes them on may keep only a few."""
        context, found = self._context, list(self._context.conditions.addresses)
        self._notice_lost_relays()
        if self.verdict and self.verdict.reached and context.config.port:
            with suppress(BadInput):
                seen = Address.of_ip(self.verdict.ip, context.config.port, context.peer_id)
                found.append(str(parse_address(str(seen))))
        self._peers.advertise(tuple(sorted(dict.fromkeys(found), key=is_private))[:MAX_ADDRESSES])

    def answered(self, peer: Peer, answer: DialedBack) -> None:
        if peer.id != self._asked:
            return
        now = self._context.now
        self._answers[peer.party] = answer, trust_of(peer.ip)
        agreeing = [found[1] for found in self._answers.values() if found and found[0] == answer]
        self._asked, self._ask_at = None, now
        if len(agreeing) > 1 or self._contacts.named_address(peer.id):
            self.verdict, self._reached_from = answer, min(agreeing) if answer.reached else None
            self._answers, self._ask_at = {}, now + _ASK_EVERY_S
            self.advertise()
            for relay in self._relays.values():
                if relay.try_at < math.inf:
                    relay.try_at = now
            self._relay_timer.after()
        self._ask_timer.at(self._ask_at)

    def asked(self, peer: Peer, request: DialBack) -> None:
        peer.charge(_PROBE_COST)
        if not peer.relayed and self._probe_count < _MAX_PROBES:
            self._probe_count += 1
            self._context.out.append(Probe(peer.id, peer.ip, request.port))

    def probed(self, errand: Probe, error: str | None) -> None:
        self._probe_count -= 1
        if peer := self._peers.linked.get(errand.peer):
            peer.send(DialedBack(errand.ip, error is None))

    def reserved(self, errand: Reserve, error: str | None) -> None:
        relay = self._relays.get(errand.peer)
        if error and relay and relay.errand is errand:
            relay.try_at = self._context.now + relay.retry_s
            relay.retry_s = min(2 * relay.retry_s, _MAX_RETRY_S)
            self._relay_timer.after()

    def _add_relay(self, peer_id: str, ip: str) -> None:
        context = self._context
        if address := self._contacts.named_address(peer_id):
            wait_s = _RELAY_AFTER_S if context.config.port and not self.verdict else 0
            errand = Reserve(peer_id, address)
            self._relays[peer_id] = _Relay(errand, trust_of(ip), context.now + wait_s)
            self._relay_timer.after()

    def _notice_lost_relays(self) -> None:
        """We have no link to a stock relay, so the loss of its address is the only sign."""
        addresses = self._context.conditions.addresses
        for peer_id, relay in self._relays.items():
            was_held = relay.is_held
            relay.is_held = any(f"/{peer_id}/p2p-circuit/" in address for address in addresses)
            if was_held and not relay.is_held:
                relay.try_at, relay.retry_s = self._context.now + _FIRST_RETRY_S, _FIRST_RETRY_S
                self._relay_timer.after()

    def _ask(self) -> None:
        now, port = self._context.now, self._context.config.port
        if now < self._ask_at or not port:
            self._ask_timer.at(self._ask_at if port else math.inf)
            return
        if len(self._answers) >= _MAX_WITNESSES:
            self._answers, self._ask_at = {}, now + _ASK_EVERY_S
            self._ask_timer.at(self._ask_at)
            return
        direct = (p for p in self._peers.linked.values() if p.dialled and not p.relayed)
        if peer := next((p for p in direct if p.party not in self._answers), None):
            self._asked, self._ask_at, self._answers[peer.party] = peer.id, now + _ASK_AGAIN_S, None
            peer.send(DialBack(port))
            self._ask_timer.at(self._ask_at)
        elif None in self._answers.values():  # those that did not answer are asked again later
            self._answers = {party: found for party, found in self._answers.items() if found}
            self._ask_timer.after(_ASK_EVERY_S)

    def _reserve(self) -> None:
        relays = self._relays.values()
        room = _MAX_RELAYS - sum(relay.try_at == math.inf for relay in relays)
        for relay in relays:
            # That a neighbour on our own network got through says nothing of the relay's peers.
            if not room or (self._reached_from is not None and self._reached_from <= relay.scope):
                continue
            if relay.try_at <= self._context.now:
                relay.try_at, room = math.inf, room - 1
                self._context.out.append(relay.errand)
            self._relay_timer.at(relay.try_at)
