"""What lies between simulated nodes: dialling, NATs, the relay, the Hub, partitions, and gossip.

On real nodes, py-libp2p's gossipsub router keeps the gossip mesh, outside the core. This is a model
of it: a message goes from its author to every peer, and onwards over a mesh of degree 6.
"""

import random
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import simpy

from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.messages.link import Part
from pulse_p2p.protocols.policy.flows import LANE_UNSENT_BYTES, MAX_ACCEPTED_LANES
from pulse_p2p.protocols.policy.relaying import RELAY_BYTES_PER_S, RELAY_CIRCUITS
from pulse_p2p.sim import population
from pulse_p2p.sim.link import Clock, Flow, Path
from pulse_p2p.sim.node import End, Node
from pulse_p2p.sim.scenario import Scenario

Script = Generator[simpy.Event, None, None]

DIAL_RTTS = 6  # TCP, Noise, yamux and a stream, each negotiated
PUNCH_DIALS = 3  # to the relay from a new port, for the exchange of addresses, and to the peer
LANE_PUNCH_RTTS = 2  # for the exchange of ports
DIAL_TIMEOUT_S = 15.0
PROBE_TIMEOUT_S = 5.0
HUB_PIECE_S = 0.1  # the queue that a download from the Hub keeps on the downlink
MESH_DEGREE, MAX_MESH_DEGREE = 6, 12
GOSSIP_HEADER_BYTES = 200  # the topic, the author and a signature


class Gossip(NamedTuple):
    data: bytes
    topic: str
    seen_by: set[Node]


class Network:
    def __init__(self, scenario: Scenario, rng: random.Random) -> None:
        self.scenario, self.rng, self.clock = scenario, rng, Clock()
        self.nodes: dict[str, Node] = {}
        self.relay: Node | None = None
        self._cuts: list[set[Node]] = []
        self._relay_free_at = 0.0
        self._circuits: set[frozenset[Node]] = set()  # that carry links
        self._calls = 0  # circuits that are being set up

    def performers(self, node: Node) -> dict[type, Callable[[Any], object]]:
        start = self.clock.process
        return {
            events.Dial: lambda errand: start(self.dial(node, errand)),
            events.SetLanes: lambda errand: start(self.set_lanes(node, errand)),
            events.Probe: lambda errand: start(self.probe(node, errand)),
            events.Reserve: lambda errand: start(self.reserve(node, errand)),
            events.OpenOrigin: lambda errand: start(self.open_origin(node, errand)),
            events.Gossip: partial(self.gossip, node),
            events.Forward: lambda _: None,  # `_deliver` looks for it
        }

    def dial(self, node: Node, errand: events.Dial) -> Script:
        program, peer = node.program, self.nodes[errand.peer]
        is_direct = peer.address in errand.addresses and peer.member.is_reachable
        is_circuit = not is_direct and peer.circuit in errand.addresses
        is_circuit = is_circuit and self._is_open(node, self.relay)
        punches = is_circuit and self._can_punch(node, peer)
        relayed = is_circuit and self.scenario.relay
        has_path = (is_direct or punches or relayed) and not self._is_cut(node, peer)
        dial_s = DIAL_RTTS * population.rtt_s(self.scenario, node.member, peer.member)
        if is_circuit and len(self._circuits) + self._calls >= RELAY_CIRCUITS:
            has_path, dial_s = False, dial_s / 3
        elif not has_path:
            dial_s = DIAL_TIMEOUT_S
        elif is_circuit:  # a circuit's round trips are twice as long
            dial_s *= 2 if relayed else 2 + PUNCH_DIALS
        is_call = is_circuit and has_path
        self._calls += is_call
        yield self.clock.timeout(dial_s)
        self._calls -= is_call
        if node.program is not program:
            return
        if not (has_path and self._is_open(node, peer)):
            node.tell(events.Done(errand, "no answer"))
            return
        if peer.id not in node.ends:
            self._link(node, peer, relayed)
            if relayed and punches and (end := node.ends.get(peer.id)):
                self.clock.process(self._punch(node, end, dial_s / 2 * PUNCH_DIALS))
        node.tell(events.Dialled(peer.id, peer.address if is_direct else peer.circuit or ""))

    def _punch(self, caller: Node, end: End, takes_s: float) -> Script:
        """A direct link replaces a relayed one."""
        yield self.clock.timeout(takes_s)
        if caller.ends.get(end.peer.id) is end and not self._is_cut(caller, end.peer):
            self.unlink(caller, end.peer)
            self._link(caller, end.peer, relayed=False)

    def _can_punch(self, a: Node, b: Node) -> bool:
        """Two NATs that fail together once always do."""
        if not a.member.can_link(b.member):
            return False
        luck = random.Random("".join(sorted((a.id, b.id)))).random()
        return a.member.is_reachable or luck >= self.scenario.failed_punches

    def set_lanes(self, node: Node, errand: events.SetLanes) -> Script:
        program, peer, end = node.program, self.nodes[errand.peer], node.ends.get(errand.peer)
        path = population.path_between(self.scenario, node.member, peer.member)
        if end and errand.count > len(end.lanes):
            punch_rtts = 0 if peer.member.is_reachable else LANE_PUNCH_RTTS
            yield self.clock.timeout((DIAL_RTTS + punch_rtts) * path.rtt_s)
        if end and node.ends.get(peer.id) is end and not self._is_cut(node, peer):
            added = min(errand.count - len(end.lanes), MAX_ACCEPTED_LANES - self._lanes_at(peer))
            for near, far in ((node, peer), (peer, node)):
                lanes = near.ends[far.id].lanes
                del lanes[errand.count :]
                for _ in range(added):
                    lanes.append(self._flow(near, near.ends[far.id], path, self._deliver))
                    lanes[-1].unsent_limit_bytes = LANE_UNSENT_BYTES
            for near, far in ((node, peer), (peer, node)):
                near.tell(events.LanesChanged(far.id, len(end.lanes)))
                if near_end := near.ends.get(far.id):
                    near.refill(near_end)
        if node.program is program:
            node.tell(events.Done(errand))

    def _lanes_at(self, node: Node) -> int:
        return sum(len(end.lanes) for end in node.ends.values() if not end.dialled)

    def probe(self, node: Node, errand: events.Probe) -> Script:
        program, peer = node.program, self.nodes[errand.peer]
        is_reached = peer.member.is_reachable
        rtt_s = population.rtt_s(self.scenario, node.member, peer.member)
        yield self.clock.timeout(DIAL_RTTS * rtt_s if is_reached else PROBE_TIMEOUT_S)
        if node.program is program:
            node.tell(events.Done(errand, None if is_reached else "no answer"))

    def reserve(self, node: Node, errand: events.Reserve) -> Script:
        """Without `relay`, circuits serve only for hole punching."""
        program, relay = node.program, self.nodes[errand.peer]
        yield self.clock.timeout(2 * population.rtt_s(self.scenario, node.member, relay.member))
        if node.program is not program:
            return
        is_of_use = self.scenario.relay or node.member.nat == "punchable"
        if is_of_use and relay.id in node.ends and self._is_open(node, relay):
            node.circuit = f"{relay.address}/p2p-circuit/p2p/{node.id}"
            node.tell_conditions()
        node.tell(events.Done(errand, None if node.circuit else "refused"))

    def open_origin(self, node: Node, errand: events.OpenOrigin) -> Script:
        """The Hub's CDN fills whatever the swarm leaves of the downlink."""
        program, port = node.program, node.port
        if not (errand.download or node.has_origin):
            node.tell(events.NotCached(errand))
            return
        while not node.has_origin:
            piece_bytes = int(port.down.bytes_per_s * HUB_PIECE_S) + 1
            yield self.clock.timeout(port.download(piece_bytes, self.clock.now) - self.clock.now)
            if node.program is not program:
                return
            node.tally.hub_bytes += piece_bytes
            node.has_origin = node.tally.hub_bytes >= errand.origin.size_bytes
        node.tell(events.Done(errand))

    def unlink(self, a: Node, b: Node) -> None:
        """Both ends know at once."""
        self._circuits.discard(frozenset((a, b)))
        for near, far in ((a, b), (b, a)):
            near.ends.pop(far.id).set_stopped(True)
            near.mesh.pop(far.id, None)
        for near, far in ((a, b), (b, a)):
            near.tell(events.LinkDown(far.id))
            if far is self.relay and near.circuit:
                near.circuit = None
                near.tell_conditions()

    def gossip(self, author: Node, action: events.Gossip) -> None:
        gossip = Gossip(action.data, action.topic, {author})
        self._spread(author, gossip, list(author.ends.values()))

    def mend_meshes(self) -> Script:
        while True:
            for node in self.nodes.values():
                if node.disk and len(node.mesh) < min(MESH_DEGREE, len(node.ends)):
                    for end in self.rng.sample(list(node.ends.values()), len(node.ends)):
                        peer, is_short = end.peer, len(node.mesh) < MESH_DEGREE
                        if is_short and end.is_admitted and len(peer.mesh) < MAX_MESH_DEGREE:
                            node.mesh[peer.id], peer.mesh[node.id] = end, peer.ends[node.id]
            yield self.clock.timeout(1)

    def partition(self, cut: set[Node], lasts_s: float) -> Script:
        """Links across the cut fall silent. They resume if it heals before a node gives up."""
        self._cuts.append(cut)
        links = ((node, end) for node in self.nodes.values() for end in node.ends.values())
        silent = [(node, end) for node, end in links if (node in cut) != (end.peer in cut)]
        for _, end in silent:
            end.set_stopped(True)
        yield self.clock.timeout(lasts_s)
        self._cuts.remove(cut)
        for node, end in silent:
            self.clock.process(self._resume(node, end, lasts_s))

    def _resume(self, node: Node, end: End, silence_s: float) -> Script:
        """TCP doubles its wait at each try, so it may be as long again before it notices."""
        yield self.clock.timeout(self.rng.uniform(0, silence_s))
        if node.ends.get(end.peer.id) is end and not self._is_cut(node, end.peer):
            end.set_stopped(False)

    def _is_cut(self, a: Node, b: Node) -> bool:
        return any((a in cut) != (b in cut) for cut in self._cuts)

    def _is_open(self, node: Node, peer: Node | None) -> bool:
        return bool(peer and peer.program and not self._is_cut(node, peer))

    def _link(self, caller: Node, callee: Node, relayed: bool) -> None:
        path = population.path_between(self.scenario, caller.member, callee.member)
        if relayed:
            path = replace(path, rtt_s=2 * path.rtt_s)
            self._circuits.add(frozenset((caller, callee)))
        for near, far in ((caller, callee), (callee, caller)):
            end = near.ends[far.id] = End(far, near is caller)
            end.flow = self._flow(near, end, path, self._relay if relayed else self._deliver)
        for near, far in ((caller, callee), (callee, caller)):
            if far.id in near.ends:  # unless the first has hung up already
                near.tell(events.LinkUp(far.id, far.ip, near is caller, relayed, path.rtt_s))

    def _flow(self, node: Node, end: End, path: Path, deliver: Callable[..., None]) -> Flow:
        callbacks = partial(deliver, node, end), partial(node.refill, end)
        return Flow(self.clock, self.rng, path, (node.port, end.peer.port), *callbacks)

    def _relay(self, sender: Node, end: End, payloads: list[Any]) -> None:
        size_bytes = sum(len(payload.data) for payload in payloads if type(payload) is Part)
        starts_at = max(self._relay_free_at, self.clock.now)
        self._relay_free_at = starts_at + size_bytes / RELAY_BYTES_PER_S + 1e-6
        self.clock.call_at(self._relay_free_at, lambda _: self._deliver(sender, end, payloads))

    def _deliver(self, sender: Node, end: End, payloads: list[Any]) -> None:
        node = end.peer
        for payload in payloads:
            if sender.ends.get(node.id) is not end or not (program := node.program):
                return
            if type(payload) is not Gossip:
                if type(payload) is Part:
                    node.tally.duplicate_bytes += len(payload.data)  # until it proves to be of use
                program.tell(events.Received(sender.id, payload))
            elif node not in payload.seen_by and node.ends[sender.id].is_admitted:
                payload.seen_by.add(node)
                heard = events.Gossiped(sender.id, payload.data, payload.topic)
                if events.Forward() in node.tell(heard):
                    self._spread(
                        node, payload, [e for e in node.mesh.values() if e.peer is not sender]
                    )

    def _spread(self, node: Node, gossip: Gossip, ends: list[End]) -> None:
        for end in ends:
            if end.is_admitted:
                node.send(end, gossip, len(gossip.data) + GOSSIP_HEADER_BYTES)
