"""One run of a scenario: the mesh, the publisher's script, and the faults.

The mesh stands before time starts. Version 1 is announced at `START_S`, which is also when
newcomers begin to dial; the others hold the base already.
"""

import random
from collections.abc import Generator
from dataclasses import dataclass

import simpy

from pulse_p2p.protocols.places import makes_way
from pulse_p2p.protocols.scheduler.limits import MAX_PEERS, TARGET_PEERS
from pulse_p2p.sim import population
from pulse_p2p.sim.link import Clock
from pulse_p2p.sim.node import Blob, End, Node, Tally
from pulse_p2p.sim.population import Member
from pulse_p2p.sim.scenario import Partition, Scenario
from pulse_p2p.weights.parallel import progress

Script = Generator[simpy.Event, None, None]

START_S = 2.0  # the handshakes' last bytes have arrived by then
HEARTBEAT_S = 1.0
MAX_DIALS = 8  # these three as in pulse_p2p.node
MIN_DIALLED = TARGET_PEERS // 3
MAX_ACCEPTED = MAX_PEERS - TARGET_PEERS // 2
DIAL_RTTS = 6  # TCP, Noise, yamux and a stream, each negotiated
LINK_TIMEOUT_S = 90.0  # until pings give up on a link that carries nothing
GIVE_UP_S = 600.0  # with no chunk stored anywhere, after the last event of the script


@dataclass(frozen=True, slots=True)
class Trace:
    """What happened to one node. Times are from the announcement of version 1."""

    member: Member
    completed_at: dict[int, float]  # by version: the patch alone, or the base
    sent_bytes: float  # on the wire, with headers and ACKs
    received_bytes: float
    tally: Tally


def run(scenario: Scenario, seed: int) -> list[Trace]:
    """Simulate until every honest node holds everything. The publisher's trace comes first."""
    return _Swarm(scenario, random.Random(seed)).run()


class _Swarm:
    def __init__(self, scenario: Scenario, rng: random.Random) -> None:
        self._scenario, self._rng, self._clock = scenario, rng, Clock()
        versions = range(1, scenario.versions + 1)
        blobs = [Blob.of(0, scenario.base_bytes)]
        blobs += [Blob.of(version, scenario.patch_bytes(version)) for version in versions]
        self._nodes = [
            Node(str(number), member, self._clock, rng, blobs, self._completed)
            for number, member in enumerate(population.draw(scenario, rng))
        ]
        self._dialable = [node for node in self._nodes if node.member.nat != "outbound-only"]
        self._reachable = [node for node in self._nodes if node.member.nat == "reachable"]
        self._dialling: dict[Node, list[Node]] = {node: [] for node in self._nodes}
        self._cuts: list[set[Node]] = []
        self._completed_at: dict[Node, dict[int, float]] = {node: {} for node in self._nodes}
        self._honest = [node for node in self._nodes[1:] if node.member.conduct == "honest"]
        newcomers = sum(node.member.newcomer for node in self._honest)
        self._owed = len(self._honest) * scenario.versions + newcomers
        self._owed_bytes = len(self._honest) * sum(blob.size_bytes for blob in blobs[1:])
        self._owed_bytes += newcomers * scenario.base_bytes
        self._done = self._clock.event()

    def run(self) -> list[Trace]:
        founders = [node for node in self._nodes if not node.member.newcomer]
        for node in founders:
            node.start()
            node.learn(0, held=True)
        for _ in range(2 * TARGET_PEERS):  # in rounds, as if all dialled at once
            for node in founders:
                if self._is_short(node) and (peer := self._pick_peer(node)):
                    self._link(node, peer)
        self._clock.process(self._publish())
        self._clock.process(self._maintain())
        self._clock.process(self._watch())
        for partition in self._scenario.partitions:
            self._clock.process(self._partition(partition))
        self._clock.run(self._done)
        return [
            Trace(
                n.member, self._completed_at[n], n.port.sent_bytes, n.port.received_bytes, n.tally
            )
            for n in self._nodes
        ]

    def _completed(self, node: Node, version: int) -> None:
        self._completed_at[node][version] = self._clock.now - START_S
        self._owed -= node.member.conduct == "honest"
        if not self._owed and not self._done.triggered:
            self._done.succeed()

    def _publish(self) -> Script:
        scenario, (publisher, *others) = self._scenario, self._nodes
        yield self._clock.timeout(START_S)
        for node in others:
            if not node.running:
                node.start()
        for version in range(1, scenario.versions + 1):
            publisher.learn(version, held=True)
            for node in self._rng.sample(others, scenario.count(scenario.restarting)):
                self._clock.process(self._restart(node))
            yield self._clock.timeout(scenario.interval)

    def _restart(self, node: Node) -> Script:
        yield self._clock.timeout(self._rng.uniform(0, self._scenario.interval))
        if node.running:
            node.stop()
            yield self._clock.timeout(self._scenario.downtime)
            node.start()

    def _partition(self, partition: Partition) -> Script:
        """Links across the cut fall silent. They resume if it heals soon, and otherwise close."""
        yield self._clock.timeout(START_S + partition.at)
        cut = set(self._rng.sample(self._nodes[1:], self._scenario.count(partition.share)))
        self._cuts.append(cut)
        silent = [
            (node, end)
            for node in self._nodes
            for end in node.ends.values()
            if (node in cut) != (end.peer in cut)
        ]
        for _, end in silent:
            end.flow.stopped = True
        yield self._clock.timeout(min(partition.lasts, LINK_TIMEOUT_S))
        if partition.lasts > LINK_TIMEOUT_S:
            for node, end in silent:
                node.unlink(end.peer)
            yield self._clock.timeout(partition.lasts - LINK_TIMEOUT_S)
        self._cuts.remove(cut)
        for node, end in silent:
            self._clock.process(self._resume(node, end, partition.lasts))

    def _resume(self, node: Node, end: End, silence_s: float) -> Script:
        """TCP doubles its wait at each try, so it may be as long again before it notices."""
        yield self._clock.timeout(self._rng.uniform(0, silence_s))
        if node.ends.get(end.peer.name) is end and not self._is_cut(node, end.peer):
            end.flow.stopped = False
            end.flow.flush()

    def _maintain(self) -> Script:
        while True:
            for node in self._nodes:
                node.heartbeat()
            yield self._clock.timeout(HEARTBEAT_S)
            short = self._nodes
            for _ in range(MAX_DIALS):
                short = [node for node in short if node.running and self._is_short(node)]
                for node in short:
                    if peer := self._pick_peer(node):
                        self._dialling[node].append(peer)
                        self._clock.process(self._dial(node, peer))

    def _is_short(self, node: Node) -> bool:
        dialling = len(self._dialling[node])
        dialled = sum(end.dialled for end in node.ends.values())
        wanted = max(TARGET_PEERS - len(node.ends), MIN_DIALLED - dialled)
        return dialling < min(wanted, MAX_DIALS)

    def _pick_peer(self, node: Node) -> Node | None:
        """The publisher, whom the invite names, and then anyone."""
        others = self._dialable if node.member.nat == "punchable" else self._reachable
        for peer in (self._nodes[0], *self._rng.choices(others, k=3)):
            if peer not in self._dialling[node] and self._may_link(node, peer):
                return peer
        return None

    def _dial(self, node: Node, peer: Node) -> Script:
        path = population.path_between(self._scenario, node.member, peer.member)
        yield self._clock.timeout(DIAL_RTTS * path.rtt_s)
        self._dialling[node].remove(peer)
        if self._may_link(node, peer):
            if len(peer.ends) >= MAX_ACCEPTED and (richer := self._makes_way(peer, node)):
                peer.unlink(richer)
            self._link(node, peer)

    def _may_link(self, a: Node, b: Node) -> bool:
        return (
            a is not b
            and b.name not in a.ends
            and a.running
            and b.running
            and a.member.can_link(b.member)
            and len(a.ends) < MAX_PEERS
            and (len(b.ends) < MAX_ACCEPTED or self._makes_way(b, a) is not None)
            and b.name not in a.banned
            and a.name not in b.banned
            and not self._is_cut(a, b)
        )

    def _makes_way(self, full: Node, newcomer: Node) -> Node | None:
        callers = {end.peer: len(end.peer.ends) for end in full.ends.values() if not end.dialled}
        return makes_way(callers, len(newcomer.ends))

    def _is_cut(self, a: Node, b: Node) -> bool:
        return any((a in cut) != (b in cut) for cut in self._cuts)

    def _link(self, a: Node, b: Node) -> None:
        a.link(b, population.path_between(self._scenario, a.member, b.member))

    def _watch(self) -> Script:
        """Report progress, and end a run that has stopped making any."""
        s = self._scenario
        faults_end_at = max((cut.at + cut.lasts for cut in s.partitions), default=0)
        moved_at, stored_bytes = max(faults_end_at, s.versions * s.interval + s.downtime), 0
        while self._clock.now < moved_at + GIVE_UP_S:
            yield self._clock.timeout(0.5)
            before = stored_bytes
            stored_bytes = sum(node.tally.useful_bytes for node in self._honest)
            if stored_bytes > before:
                moved_at = max(moved_at, self._clock.now)
            progress.get()("simulating delivery", stored_bytes, self._owed_bytes)
        if not self._done.triggered:
            self._done.succeed()
