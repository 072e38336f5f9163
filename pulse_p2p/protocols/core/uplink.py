"""Measures the queue on our uplink, for the governor that paces all uploads.

While we upload, we send *probes*: the scheduler's offers, and pings where those are too few. A peer
answers with its clock, which shows how long the probe took on the way there alone, so a queue on
the peer's own uplink does not count.

A probe may also wait in its socket, for a lost packet, or for a busy peer to read it. TCP's round
trips have none of those, though they are slower to change and include the way back. So they cap a
sample that follows a chunk on its connection, and all samples while those jump about. On a line
that we have never filled, we ping only while the governor limits us or TCP sees a queue.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from statistics import median_low
from typing import NamedTuple

from pulse_p2p.protocols.core.context import Context
from pulse_p2p.protocols.core.events import PartSent
from pulse_p2p.protocols.core.peers import Peer
from pulse_p2p.protocols.messages.link import Ping, Pong
from pulse_p2p.protocols.messages.transfer import Take
from pulse_p2p.protocols.policy.chunking import FIRST_FLIGHT_BYTES
from pulse_p2p.protocols.policy.governor import FIRST_QUEUE_S, Governor, Mark, Noise
from pulse_p2p.protocols.records.addresses import Scope, scope_of
from pulse_p2p.protocols.scheduler.window import Path

# The least time since the last probe, as a multiple of the governor's target. An offer is sent
# anyway, so it comes first.
OFFER_GAP, PING_GAP = 1.3, 2.5
PROBE_BYTES = 16 * 1024  # of uploads between two probes, at the least, so that pings cost about 1%
LAN_RTT_S = 0.005  # a private address that is further away is behind a VPN, and so the uplink
RENEW_S, _RENEW_SAMPLES = 300.0, 32
_SOCKET_S = 1.0  # for how long a part may hold up what follows it on its connection
_TCP_SAMPLES = 12
_TCP_LAG = 3  # a queue that is growing may be this many times what TCP's round trips show
_LEAST_RTT_S = 0.001
_MAX_OPEN_PINGS = 32  # a peer that was stalled would take many more for a flood
_PING_COST = 0.25  # of a peer's allowance, which then has room for twice our own pace


class _Probe(NamedTuple):
    """A ping or an offer that has yet to be answered."""

    mark: Mark
    may_be_held: bool  # behind a part in its socket


@dataclass(slots=True)
class _Route:
    """The way to one peer beyond our router."""

    peer: Peer
    path: Path
    renew_at: float
    pings: dict[int, _Probe] = field(default_factory=dict)
    offer: _Probe | None = None
    probed_at: float = -math.inf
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
        self._probed_at = Mark(-math.inf, 0)

    def governs(self, peer_id: str) -> bool:
        """Whether parts for this peer must wait for the governor, and be reported by `PartSent`."""
        return peer_id in self._routes

    def joined(self, peer: Peer) -> None:
        scope = scope_of(peer.ip)
        is_local = scope is Scope.LOOPBACK or (scope is Scope.PRIVATE and peer.rtt_s < LAN_RTT_S)
        if is_local:
            return
        self._routes[peer.id] = _Route(peer, Path(peer.rtt_s), self._context.now + RENEW_S)
        if self._context.config.yields:  # we start with TCP's first flight on every link
            rtts_s = (max(route.path.rtt_s, _LEAST_RTT_S) for route in self._routes.values())
            self.governor.guess_at_least(sum(FIRST_FLIGHT_BYTES / rtt_s for rtt_s in rtts_s))

    def left(self, peer: Peer) -> None:
        self._routes.pop(peer.id, None)

    def part_sent(self, part: PartSent) -> None:
        now = self._context.now
        should_ping = self._is_probe_due(PING_GAP) and self._may_fill_line
        self.governor.sent(part.size_bytes, now, part.late_s)
        if route := self._routes.get(part.peer):
            flow, is_capped = part.flow, self._context.config.max_up_bytes_per_s
            may_hold_up = not flow or flow.unsent_bytes or flow.is_cut_by_loss or is_capped
            if may_hold_up and not part.is_on_lane:
                route.held_until = now + _SOCKET_S
            self._tcp_waits_s.append(max(flow.rtt_s - route.path.rtt_s, 0) if flow else math.inf)
        if should_ping:
            self._ping()

    def _is_probe_due(self, gap: float) -> bool:
        governor, (at, sent_bytes) = self.governor, self._probed_at
        is_due = self._context.config.yields and self._context.now >= at + gap * governor.target_s
        return is_due and governor.sent_bytes >= sent_bytes + PROBE_BYTES

    @property
    def _may_fill_line(self) -> bool:
        is_limited = not self.governor.is_starting or self.governor.is_limiting(self._context.now)
        return is_limited or _TCP_LAG * self._tcp_wait_s > FIRST_QUEUE_S

    @property
    def _tcp_wait_s(self) -> float:
        return median_low(self._tcp_waits_s) if self._tcp_waits_s else math.inf

    def pinged(self, peer: Peer, ping: Ping) -> None:
        peer.charge(_PING_COST)
        peer.send(Pong(ping.number, round(1e6 * self._context.now)))

    def offered(self, peer_id: str) -> None:
        if (route := self._routes.get(peer_id)) and self._is_probe_due(OFFER_GAP):
            route.offer = self._probe(route)

    def taken(self, peer: Peer, take: Take) -> None:
        if (route := self._routes.get(peer.id)) and route.offer:
            probe, route.offer = route.offer, None
            self._measure(route, probe, take.clock_ms / 1e3)

    def answered(self, peer: Peer, pong: Pong) -> None:
        if (route := self._routes.get(peer.id)) and pong.number in route.pings:
            self._measure(route, route.pings.pop(pong.number), pong.clock_us / 1e6)
        else:
            peer.charge(1)

    def _measure(self, route: _Route, probe: _Probe, arrived_at: float) -> None:
        mark, now = probe.mark, self._context.now
        wait_s = route.outward_delay_s(mark.at, arrived_at, now)
        (sent_before, arrived_before), route.answered = route.answered, (mark.at, arrived_at)
        if 0 < 4 * (arrived_at - arrived_before) + 1e-9 < mark.at - sent_before:
            return  # it came together with the last one, so one loss held up both
        self._noise.note(wait_s)
        if probe.may_be_held or self._noise.margin_s:
            wait_s = min(wait_s, _TCP_LAG * self._tcp_wait_s)
        elif self.governor.is_starting:  # we do not know the noise yet
            wait_s = min(wait_s, _TCP_LAG * max(self._tcp_waits_s, default=math.inf))
        self.governor.measured(mark, wait_s, now)

    def _ping(self) -> None:
        """Peers take turns. Near ones answer sooner, and those with a clear socket more truly."""
        now = self._context.now
        routes = [each for each in self._routes.values() if len(each.pings) < _MAX_OPEN_PINGS]
        if not routes:
            return
        route = min(
            routes,
            key=lambda r: r.probed_at + 2 * r.path.rtt_s + (now < r.held_until) * _SOCKET_S / 4,
        )
        self._ping_count += 1
        route.pings[self._ping_count] = self._probe(route)
        route.peer.send(Ping(self._ping_count))

    def _probe(self, route: _Route) -> _Probe:
        now = route.probed_at = self._context.now
        self._probed_at = self.governor.mark(now)
        return _Probe(self._probed_at, now < route.held_until)
