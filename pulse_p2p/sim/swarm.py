"""One run of a scenario: who starts when, what the publisher does, and the faults.

The founders hold version 0 and remember some of each other's addresses. They have until `START_S`
to link up. Version 1 is announced then, and newcomers start with nothing but an invite.
"""

import gc
import random
from dataclasses import dataclass, replace

from pulse_p2p.protocols.core.contacts import Standing
from pulse_p2p.protocols.core.events import Drafted
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.protocols.trust.ledger import Ledger
from pulse_p2p.sim import household, population
from pulse_p2p.sim.disk import Disk
from pulse_p2p.sim.drafts import draft
from pulse_p2p.sim.network import Network, Script
from pulse_p2p.sim.node import Node, Tally
from pulse_p2p.sim.population import Member
from pulse_p2p.sim.run import Run
from pulse_p2p.sim.scenario import Partition, Scenario
from pulse_p2p.weights.parallel import progress

START_S = 25.0
REMEMBERED_PEERS = 48
GIVE_UP_S = 600.0  # with no chunk stored anywhere, after the last event of the script


@dataclass(frozen=True, slots=True)
class Trace:
    """What happened to one node. Times are from the announcement of version 1."""

    member: Member
    completed_at: dict[int, float]
    """When it had each version's patch, or got past it. Under 0, a newcomer's first version."""
    sent_bytes: float  # on the wire, with headers and ACKs
    received_bytes: float
    tally: Tally


def run(scenario: Scenario, seed: int) -> list[Trace]:
    """Simulate until every honest node holds the last version. The publisher's trace is first."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)  # a large swarm has millions of objects, and few are garbage
    try:
        return _Swarm(scenario, random.Random(seed)).run()
    finally:
        gc.set_threshold(*thresholds)


class _Swarm:
    def __init__(self, scenario: Scenario, rng: random.Random) -> None:
        self._scenario, self._rng = scenario, rng
        self._network = network = Network(scenario, rng)
        self._clock = network.clock
        base_every = scenario.base_every or (None if scenario.base_bytes else scenario.versions + 1)
        self._run = Run(rng, scenario.base_bytes, base_every)
        self._line = {0: self._append(0)}  # all of it, though the publisher prunes its own
        self._nodes = [
            Node(number, member, network, Disk(self._inventory(member, number)))
            for number, member in enumerate(population.draw(scenario, rng))
        ]
        if scenario.relay or scenario.punchable:
            network.relay = Node(len(self._nodes), self._nodes[0].member, network, None)
        network.nodes = {node.id: node for node in filter(None, [network.relay, *self._nodes])}
        self._completed_at: dict[Node, dict[int, float]] = {node: {} for node in self._nodes}
        self._passed = dict.fromkeys(self._nodes, 0)  # the newest version that each has held
        self._honest = [node for node in self._nodes[1:] if node.member.conduct == "honest"]
        self._waiting = set(self._honest)
        self._done = self._clock.event()
        self._set_up()

    def run(self) -> list[Trace]:
        for script in (self._network.mend_meshes(), self._publish(), self._watch()):
            self._clock.process(script)
        for partition in self._scenario.partitions:
            self._clock.process(self._partition(partition))
        for node in self._nodes:
            household.start(self._clock, self._rng, self._scenario, node.member, node.port)
        self._clock.run(self._done)
        for node in self._nodes:
            node.port.sent_bytes -= node.port.up.queued_bytes(self._clock.now)  # it never left
            node.tally.most_disk_bytes = node.disk.most_bytes if node.disk else 0
        return [
            Trace(
                n.member, self._completed_at[n], n.port.sent_bytes, n.port.received_bytes, n.tally
            )
            for n in self._nodes
        ]

    def _append(self, patch_bytes: int) -> Manifest:
        time_ms = round(1000 * self._clock.now)
        return self._run.append(patch_bytes, time_ms, int(self._scenario.origin_patch or 0))

    def _inventory(self, member: Member, number: int) -> Inventory:
        if not number:
            return self._run.inventory
        inventory = Inventory(Ledger(self._run.id))
        if not member.newcomer:
            for record in self._run.inventory.ledger.records.values():
                inventory.ledger.admit(record)
            for item in self._line[0].items:
                inventory.mark(item, True)
        return inventory

    def _set_up(self) -> None:
        publisher, relay = self._nodes[0], self._network.relay
        invite = [node.address for node in filter(None, [publisher, relay])]
        founders = [node for node in self._nodes if not node.member.newcomer]
        known = [([n.address], n.ip, Standing.ANSWERED) for n in founders if n.member.is_reachable]
        for node in self._nodes:
            count = 0 if node.member.newcomer else min(REMEMBERED_PEERS, len(known))
            remembered = self._rng.sample(known, count)
            node.config = replace(node.config, named=invite, remembered=remembered)
            node.on_patch, node.on_held = self._got_patch, self._held
            node.max_disk = None if node is publisher else self._scenario.max_disk
        publisher.publishing_key, publisher.make_spans = self._run.key, self._run.make_spans
        for node in filter(None, [relay, publisher]):
            node.start()
        for node in founders[1:]:
            self._clock.call_at(self._rng.random(), lambda event: event.value.start(), node)

    def _got_patch(self, node: Node, manifest: Manifest) -> None:
        if self._line.get(manifest.version) == manifest:
            self._completed_at[node].setdefault(manifest.version, self._clock.now - START_S)

    def _held(self, node: Node, manifest: Manifest) -> None:
        completed_at, now = self._completed_at[node], self._clock.now - START_S
        if node.member.newcomer and 0 not in completed_at:
            completed_at[0], tally = now, node.tally
            tally.bytes_to_join = tally.useful_bytes + tally.duplicate_bytes
        if self._line.get(manifest.version) != manifest or node not in self._waiting:
            return
        for version in range(self._passed[node] + 1, manifest.version + 1):
            completed_at.setdefault(version, now)  # a base or a span can pass over its patch
        self._passed[node] = max(self._passed[node], manifest.version)
        if manifest.version == self._scenario.versions:
            self._waiting.remove(node)
            if not self._waiting and not self._done.triggered:
                self._done.succeed()

    def _publish(self) -> Script:
        scenario, (publisher, *others) = self._scenario, self._nodes
        yield self._clock.timeout(START_S)
        for node in self._nodes:
            node.tally, node.port.sent_bytes, node.port.received_bytes = Tally(), 0, 0
            if not node.program:
                node.start()
        for version in range(1, scenario.versions + 1):
            patch_bytes = scenario.patch_bytes(version)
            for node in self._rng.sample(others, scenario.count(scenario.restarting)):
                self._clock.process(self._restart(node))
            if version in scenario.revoked:  # the owner disowns it half a step later
                self._append(patch_bytes)
                publisher.tell_conditions()
                yield self._clock.timeout(scenario.interval / 2)
                self._run.rotate_key(self._line[version - 1])
                publisher.publishing_key = self._run.key
            yield from self._encode(patch_bytes)
            self._line[version] = self._append(patch_bytes)
            publisher.tell_conditions()
            yield self._clock.timeout(START_S + version * scenario.interval - self._clock.now)

    def _encode(self, patch_bytes: int) -> Script:
        if not (encode_s := self._scenario.encode):
            return
        segments = list(draft(self._run, patch_bytes, round(1000 * self._clock.now), self._rng))
        for segment in segments:
            yield self._clock.timeout(encode_s / len(segments))
            self._nodes[0].tell(Drafted(segment))
        yield self._clock.timeout(0 if segments else encode_s)

    def _restart(self, node: Node) -> Script:
        yield self._clock.timeout(self._rng.uniform(0, self._scenario.interval))
        if node.program:
            node.stop()
            yield self._clock.timeout(self._scenario.downtime)
            node.start()

    def _partition(self, partition: Partition) -> Script:
        yield self._clock.timeout(START_S + partition.at)
        cut = set(self._rng.sample(self._nodes[1:], self._scenario.count(partition.share)))
        yield from self._network.partition(cut, partition.lasts)

    def _watch(self) -> Script:
        """Report progress, and end a run that has stopped making any."""
        s = self._scenario
        patch_bytes = sum(map(s.patch_bytes, range(1, s.versions + 1)))
        owed_bytes = sum(patch_bytes + n.member.newcomer * s.base_bytes for n in self._honest)
        faults_end_at = max((cut.at + cut.lasts for cut in s.partitions), default=0)
        moved_at, stored_bytes = max(faults_end_at, s.versions * s.interval + s.downtime), 0
        while self._clock.now < moved_at + GIVE_UP_S:
            yield self._clock.timeout(0.5)
            before = stored_bytes
            stored_bytes = sum(n.tally.useful_bytes + n.tally.hub_bytes for n in self._honest)
            if stored_bytes > before:
                moved_at = max(moved_at, self._clock.now)
            progress.get()("simulating delivery", min(stored_bytes, owed_bytes), owed_bytes)
        if not self._done.triggered:
            self._done.succeed()
