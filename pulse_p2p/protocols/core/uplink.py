"""Measures the queue on our uplink, for the governor that paces all uploads.

While we upload, we ping one peer after another. Each answers with its clock, which shows how long
the ping took on the way there alone, so a queue in the peer's own home does not count.

A ping may also wait in its socket, for a lost packet, or for a busy peer to read it. TCP's round
trips have none of those, though they are slower to change and include the way back. So they cap a
sample that follows a chunk on its connection, and all samples while those jump about. Until the
governor has set a limit, we ping only when they show a queue, so a fast line pays nothing.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median_low

from pulse_p2p.protocols.core.context import Context, Timer
from pulse_p2p.protocols.core.events import PartSent
from pulse_p2p.protocols.core.peers import Peer
from pulse_p2p.protocols.messages.link import Ping, Pong
from pulse_p2p.protocols.policy.governor import LONG_S, Governor, Mark, Noise
from pulse_p2p.protocols.records.addresses import Scope, scope_of
from pulse_p2p.protocols.scheduler.window import Path

PING_S = 0.03
PING_BYTES = 16 * 1024  # of uploads between two pings, at the least, so that they cost about 1%
LINGER_S = 0.1  # a burst is still in the queue after we have written it
LAN_RTT_S = 0.005  # a private address that is further away is behind a VPN, and so the uplink
RENEW_S, _RENEW_SAMPLES = 300.0, 32
_SOCKET_S = 1.0  # for how long a part may hold up what follows it on its connection
_TCP_SAMPLES = 12
_MAX_OPEN_PINGS = 32  # a peer that was stalled would take many more for a flood
_PING_COST = 0.25  # of a peer's allowance, which then has room for twice our own pace
_HEADERS = 1514 / 1448


@dataclass(slots=True)
class _Route:
    """The way to one peer beyond our router."""

    peer: Peer
    path: Path
    renew_at: float
    pings: dict[int, tuple[Mark, bool]] = field(default_factory=dict)  # and if it may be held up
    pinged_at: float = -math.inf
    answered: tuple[float, float] = (-math.inf, -math.inf)  # the last ping's sending and arrival
    held_until: float = -math.inf
    next_path: Path = field(default_factory=lambda: Path(math.inf))
    next_count: int = 0  # of the samples that it has had

    def outward_delay_s(self, sent_at: float, arrived_at: float, now: float) -> float:
        """What a path is like without a queue is learnt afresh at times, since routes change."""
        self.next_path.outward_delay_s(sent_at, arrived_at, now)
        self.next_count += 1
        delay_s = self.path.outward_delay_s(sent_at, arrived_at, now)
        if now >= self.renew_at and self.next_count >= _RENEW_SAMPLES:
            self.path, self.next_path = self.next_path, Path(math.inf)
            self.next_count, self.renew_at = 0, now + RENEW_S
        return delay_s


class Uplink:
    def __init__(self, context: Context, governor: Governor) -> None:
        self.governor = governor
        self._context = context
        self._routes: dict[str, _Route] = {}
        self._tcp_waits_s: deque[float] = deque(maxlen=_TCP_SAMPLES)
        self._noise = Noise()
        self._ping_count = 0
        self._ping_at = self._sent_at = -math.inf
        self._timer = Timer(context, self._ping)

    def governs(self, peer_id: str) -> bool:
        """Whether parts for this peer must wait for the governor, and be reported by `PartSent`."""
        return peer_id in self._routes

    def joined(self, peer: Peer) -> None:
        scope = scope_of(peer.ip)
        is_local = scope is Scope.LOOPBACK or (scope is Scope.PRIVATE and peer.rtt_s < LAN_RTT_S)
        if not is_local:
            self._routes[peer.id] = _Route(peer, Path(peer.rtt_s), self._context.now + RENEW_S)

    def left(self, peer: Peer) -> None:
        self._routes.pop(peer.id, None)

    def part_sent(self, part: PartSent) -> None:
        now = self._context.now
        self.governor.sent(int(part.size_bytes * _HEADERS), now, part.late_s)
        if route := self._routes.get(part.peer):
            flow, is_capped = part.flow, self._context.config.max_up_bytes_per_s
            may_hold_up = not flow or flow.unsent_bytes or flow.is_cut_by_loss or is_capped
            if may_hold_up and not part.is_on_lane:
                route.held_until = now + _SOCKET_S
            self._tcp_waits_s.append(max(flow.rtt_s - route.path.rtt_s, 0) if flow else math.inf)
        if self._context.config.yields and (self._is_limited or self._tcp_wait_s > LONG_S):
            self._sent_at = now
            self._timer.at(self._ping_at)

    @property
    def _is_limited(self) -> bool:
        return self.governor.bytes_per_s < math.inf

    @property
    def _tcp_wait_s(self) -> float:
        return median_low(self._tcp_waits_s) if self._tcp_waits_s else math.inf

    def pinged(self, peer: Peer, ping: Ping) -> None:
        peer.charge(_PING_COST)
        peer.send(Pong(ping.number, round(1e6 * self._context.now)))

    def answered(self, peer: Peer, pong: Pong) -> None:
        route, now = self._routes.get(peer.id), self._context.now
        if not route or pong.number not in route.pings:
            peer.charge(1)
            return
        (mark, is_held), arrived_at = route.pings.pop(pong.number), pong.clock_us / 1e6
        wait_s = route.outward_delay_s(mark.at, arrived_at, now)
        (sent_before, arrived_before), route.answered = route.answered, (mark.at, arrived_at)
        if 0 < 4 * (arrived_at - arrived_before) + 1e-9 < mark.at - sent_before:
            return  # it came together with the last one, so one loss held up both
        self._noise.note(wait_s)
        if is_held or self._noise.margin_s:
            wait_s = min(wait_s, self._tcp_wait_s)
        self.governor.measured(mark, wait_s, now)

    def _ping(self) -> None:
        """Peers take turns. Near ones answer sooner, and those with a clear socket more truly."""
        now = self._context.now
        routes = [each for each in self._routes.values() if len(each.pings) < _MAX_OPEN_PINGS]
        if not routes or now > self._sent_at + LINGER_S:
            return
        route = min(
            routes,
            key=lambda r: r.pinged_at + 2 * r.path.rtt_s + (now < r.held_until) * _SOCKET_S / 4,
        )
        self._ping_count += 1
        route.pinged_at = now
        route.pings[self._ping_count] = self.governor.mark(now), now < route.held_until
        route.peer.send(Ping(self._ping_count))
        every_s = PING_S if self._is_limited else 2 * PING_S
        self._ping_at = now + max(every_s, PING_BYTES / self.governor.bytes_per_s)
        self._timer.at(self._ping_at)
