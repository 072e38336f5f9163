"""Decides how many lanes each link has. policy/flows.py says what they are for.

A sender wants lanes when loss has cut its flow's window, data waits in that flow's socket, and the
uplink has room. The end that dialled the link opens them, since it knows a way through the other's
NAT, so a sender that was called asks for them. A wish lapses unless it is renewed.
"""

import math
from dataclasses import dataclass

from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.events import LanesChanged, PartSent, SetLanes
from pulse_p2p.protocols.core.peers import Peer
from pulse_p2p.protocols.messages.link import WantLanes
from pulse_p2p.protocols.policy.flows import MAX_LANES, FlowState, lanes_for
from pulse_p2p.protocols.policy.governor import Governor
from pulse_p2p.protocols.scheduler.limits import NEAR_S

MAX_DIALLED_LANES = 64  # shared equally by the links that want some
MIN_LANES = 2
# Lanes outlast the pause between two versions, but not the time after which a NAT forgets them.
LEASE_S, RENEW_S = 180.0, 30.0
_FULL_QUEUE_S = 0.05  # with this much added to the round trip, a loss may be a buffer's overflow
_ASK_AGAIN_S = 1.0  # for more than last time
_FIRST_RETRY_S, _MAX_RETRY_S = 2.0, 900.0


@dataclass(slots=True)
class _Link:
    peer: Peer
    rtt_s: float
    count: int = 0
    resent_packets: int = 0  # on its own connection
    lossy_from: float = math.inf
    asked: int = 0  # by us, as a sender
    asked_at: float = -math.inf
    # The rest is kept by the end that dialled.
    wanted: int = 0
    wanted_until: float = -math.inf
    errand: SetLanes | None = None
    retry_at: float = -math.inf
    retry_s: float = _FIRST_RETRY_S

    def note_losses(self, flow: FlowState, now: float, is_expected: bool) -> bool:
        """Whether its last loss was a real one, with no long queue on the path.

        TCP also resends packets that were only late, and learns that a round trip afterwards. We
        wait for that, unless other links have shown that loss `is_expected`.
        """
        if flow.resent_packets != self.resent_packets:
            has_risen, self.resent_packets = (
                flow.resent_packets > self.resent_packets,
                flow.resent_packets,
            )
            is_random = has_risen and flow.rtt_s < self.rtt_s + _FULL_QUEUE_S
            self.lossy_from = (
                min(self.lossy_from, now + 1.5 * flow.rtt_s) if is_random else math.inf
            )
        return now >= self.lossy_from or (is_expected and self.lossy_from < math.inf)


class Lanes:
    def __init__(self, context: Context, governor: Governor) -> None:
        self._context, self._governor = context, governor
        self._links: dict[str, _Link] = {}
        self._lossy_until = -math.inf
        self._timer = Timer(context, self._review)

    def count(self, peer_id: str) -> int:
        return link.count if (link := self._links.get(peer_id)) else 0

    def joined(self, peer: Peer) -> None:
        if not peer.relayed:
            self._links[peer.id] = _Link(peer, peer.rtt_s)

    def left(self, peer: Peer) -> None:
        if (link := self._links.pop(peer.id, None)) and link.wanted:
            self._timer.after()

    def part_sent(self, part: PartSent) -> None:
        flow, link, now = part.flow, self._links.get(part.peer), self._context.now
        if not (flow and link):
            return
        link.rtt_s = min(link.rtt_s, flow.min_rtt_s)
        is_lossy = part.is_on_lane or link.note_losses(flow, now, now < self._lossy_until)
        if not (is_lossy and flow.is_cut_by_loss and link.rtt_s >= NEAR_S):
            return
        has_room = not (self._governor.has_queue or self._governor.is_limiting(now))
        count = max(lanes_for(flow), link.count) if flow.unsent_bytes and has_room else link.count
        if count and now >= link.asked_at + (_ASK_AGAIN_S if count > link.asked else RENEW_S):
            link.asked, link.asked_at, self._lossy_until = count, now, now + LEASE_S
            if link.peer.dialled:
                self._want(link, count)
            else:
                link.peer.send(WantLanes(count))

    def asked(self, peer: Peer, request: WantLanes) -> None:
        if peer.dialled and (link := self._links.get(peer.id)):
            self._want(link, min(request.count, MAX_LANES))

    def changed(self, event: LanesChanged) -> None:
        if link := self._links.get(event.peer):
            if event.count < link.count and not link.errand:
                self._back_off(link)  # so a peer that closes its lanes cannot keep us dialling
            link.count = event.count
            self._timer.after()

    def done(self, errand: SetLanes) -> None:
        if (link := self._links.get(errand.peer)) and link.errand is errand:
            link.errand = None
            if link.count != errand.count:
                self._back_off(link)
            self._timer.after()

    def _want(self, link: _Link, count: int) -> None:
        link.wanted, link.wanted_until = max(link.wanted, count), self._context.now + LEASE_S
        self._timer.after()

    def _back_off(self, link: _Link) -> None:
        link.retry_at = self._context.now + link.retry_s
        link.retry_s = min(2 * link.retry_s, _MAX_RETRY_S)

    def _review(self) -> None:
        now = self._context.now
        dialled = [link for link in self._links.values() if link.peer.dialled]
        for link in dialled:
            if now >= link.wanted_until:
                link.wanted = 0
            else:
                self._timer.at(link.wanted_until)
        wanting = sum(link.wanted > 0 for link in dialled)
        share = max(MAX_DIALLED_LANES // max(wanting, 1), MIN_LANES)
        room = MAX_DIALLED_LANES
        room -= sum(max(link.count, link.errand.count if link.errand else 0) for link in dialled)
        for link in dialled:
            count = min(link.wanted, share, link.count + room)
            if link.errand or count == link.count or 0 < count < MIN_LANES:
                continue
            if count and now < link.retry_at:
                self._timer.at(link.retry_at)
                continue
            room -= max(count - link.count, 0)
            link.errand = SetLanes(link.peer.id, count)
            self._context.out.append(link.errand)
