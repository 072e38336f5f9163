"""A simulated node: the core's second driver.

Its records are real and signed. Its chunks are only sizes, and its disk takes no time. A bad peer
runs the same core, and misbehaves when it uploads.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Protocol

import simpy
from nacl.signing import SigningKey

from pulse_p2p.protocols.core import Config, Core, Driver, events
from pulse_p2p.protocols.messages.link import encode_message
from pulse_p2p.protocols.records.addresses import Address, peer_id_from_key
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.sim import sender
from pulse_p2p.sim.disk import Disk
from pulse_p2p.sim.link import Clock
from pulse_p2p.sim.population import Member, port_of
from pulse_p2p.sim.scenario import Scenario
from pulse_p2p.sim.sender import FRAME_BYTES, Sender

PORT = 4001


@dataclass(slots=True)
class Tally:
    """Payload bytes, and counts."""

    uploaded_bytes: int = 0
    useful_bytes: int = 0
    duplicate_bytes: int = 0
    control_bytes: int = 0
    messages: int = 0
    expelled: int = 0
    expelled_honest: int = 0
    base_up_bytes: int = 0
    base_down_bytes: int = 0
    span_down_bytes: int = 0  # each chunk counted once
    hub_bytes: int = 0
    bytes_to_join: int = 0  # received before the first version was held
    most_disk_bytes: int = 0

    @property
    def patch_share_up(self) -> float:
        return 1 - self.base_up_bytes / max(1, self.uploaded_bytes)

    @property
    def patch_share_down(self) -> float:
        return 1 - self.base_down_bytes / max(1, self.useful_bytes + self.duplicate_bytes)


class World(Protocol):
    """What a node needs of the network around it."""

    scenario: Scenario
    rng: random.Random
    clock: Clock

    def unlink(self, a: "Node", b: "Node") -> None: ...

    def performers(self, node: "Node") -> dict[type, Callable[[Any], object]]:
        """For the actions of `node` that the network carries out."""


End = sender.End["Node"]


@lru_cache(256)
def _data(size_bytes: int, is_sound: bool) -> bytes:
    """The data of a part. A bad one is known by its first byte."""
    return bytes([is_sound]) * size_bytes


class Node:
    """A machine, which keeps its disk and address when its program restarts."""

    def __init__(self, number: int, member: Member, network: World, disk: Disk | None) -> None:
        identity = SigningKey(network.rng.randbytes(32))
        self.id = peer_id_from_key(bytes(identity.verify_key))
        self.ip = f"2a00:{number >> 16:x}:{number & 0xFFFF:x}::1"  # public, in a subnet of its own
        self.address = str(Address.of_ip(self.ip, PORT, self.id))
        self.config = Config(
            identity=identity, port=PORT, bootstrap=not disk, upload=member.uploads
        )
        self.member, self.network, self.disk = member, network, disk
        self.port = port_of(network.scenario, member)
        self.ends: dict[str, End] = {}
        self.mesh: dict[str, End] = {}  # the links that gossip is passed on over
        self.circuit: str | None = None  # its address at the relay
        self.publishing_key: SigningKey | None = None
        self.max_disk: int | None = None
        self.has_origin = member.has_origin
        self.tally = Tally()
        self.span_chunks: set[tuple[bytes, int]] = set()  # that it has ever stored
        self.program: Program | None = None
        self.on_patch: Callable[[Node, Manifest], None] = lambda *_: None
        self.make_spans: Callable[[Manifest, list[Manifest], int], None] = lambda *_: None
        self.on_held: Callable[[Node, Manifest], None] = lambda *_: None

    def start(self) -> None:
        if self.disk:
            self.config = replace(self.config, items_on_disk=set(self.disk.sizes))
            self.disk.inventory.ledger.heartbeat = None
        self.program = Program(self, self.network.rng)
        self.tell_conditions()

    def stop(self) -> None:
        if program := self.program:
            self.config = replace(self.config, remembered=program.core.contacts.remembered())
        self.program = None
        for end in list(self.ends.values()):
            self.network.unlink(self, end.peer)

    def tell(self, event: events.Event) -> list[events.Action]:
        return self.program.tell(event) if self.program else []

    def tell_conditions(self) -> None:
        direct = [self.address] if self.member.is_reachable else []
        conditions = events.Conditions(
            addresses=(*direct, *filter(None, [self.circuit])),
            unix_s=self.network.clock.now,
            publishing_key=self.publishing_key,
            max_disk=self.max_disk,
        )
        self.tell(conditions)

    def send(self, end: End, payload: object, size_bytes: int) -> None:
        self.tally.messages += 1
        self.tally.control_bytes += size_bytes + FRAME_BYTES
        end.flow.write(payload, size_bytes + FRAME_BYTES)
        end.flow.flush()

    def refill(self, end: End) -> None:
        if end.uploads and self.program:
            self.program.sender.fill(end)


class Program(Driver):
    """One run of the program on a node, from its start to its stop."""

    def __init__(self, node: Node, rng: random.Random) -> None:
        self._node, self._clock, network, disk = node, node.network.clock, node.network, node.disk
        inventory = disk.inventory if disk else None
        super().__init__(Core(node.config, inventory, rng, self._clock.now))
        part_bytes = max(16 * 1024, node.port.burst_bytes - 1024)
        self.sender: Sender[Node] = Sender(self, self._clock, part_bytes, self._part_data)
        self._due = math.inf
        self._boasts = node.member.conduct != "honest" and rng.random() < 0.5
        self.performers = network.performers(node) | {
            events.Admit: self._admit,
            events.Send: self._send,
            events.Upload: self._upload,
            events.Store: self._store,
            events.Disconnect: self._disconnect,
            events.Held: lambda action: node.on_held(node, action.manifest),
            events.Warn: lambda _: None,
        }
        if disk:
            self._disk = disk
            self.performers |= {
                events.Save: lambda errand: self.tell(events.Done(errand)),
                events.Scan: lambda errand: self.tell(disk.scan(errand, boasting=self._boasts)),
                events.OpenDraft: disk.open_draft,
                events.KeepSegment: lambda _: None,
                events.Promote: disk.promote,
                events.DropDrafts: disk.drop_drafts,
                events.Seal: self._seal,
                events.Close: lambda _: None,
                events.Discard: lambda action: disk.delete(action.item),
                events.Derive: self._derive,
                events.Prune: self._prune,
                events.MakeSpans: self._make_spans,
                events.RemakeSpan: self._remake_span,
            }

    def now(self) -> float:
        return self._clock.now

    def wake_at(self, time: float) -> None:
        self._due = time
        self._clock.call_at(time + 1e-9, self._wake, time)

    def _wake(self, event: simpy.Event) -> None:
        if event.value == self._due and self._node.program is self:
            self._due = math.inf
            self.tick()

    def _admit(self, action: events.Admit) -> None:
        if end := self._node.ends.get(action.peer):
            end.is_admitted = True

    def _send(self, action: events.Send) -> None:
        if end := self._node.ends.get(action.peer):
            self._node.send(end, action.message, len(encode_message(action.message)))

    def _upload(self, action: events.Upload) -> None:
        if (end := self._node.ends.get(action.peer)) and self._node.member.conduct != "stalling":
            end.uploads.append((action, self._disk.shapes[action.item].size_of(action.index)))
            self.sender.fill(end)

    def _part_data(self, upload: events.Upload, size_bytes: int) -> bytes:
        tally = self._node.tally
        tally.uploaded_bytes += size_bytes
        tally.base_up_bytes += 0 if self._disk.shapes[upload.item].is_patch else size_bytes
        return _data(size_bytes, self._node.member.conduct == "honest")

    def _store(self, action: events.Store) -> None:
        tally, chunk = self._node.tally, (action.peer, action.item, action.index)
        if not action.parts[0][0]:
            self.tell(events.ChunkRefused(*chunk))
            return
        size_bytes = self._disk.write(action.item, action.index)
        tally.duplicate_bytes -= size_bytes
        tally.useful_bytes += size_bytes
        shape = self._disk.shapes[action.item]
        tally.base_down_bytes += 0 if shape.is_patch else size_bytes
        if shape.is_span and (action.item, action.index) not in self._node.span_chunks:
            self._node.span_chunks.add((action.item, action.index))
            tally.span_down_bytes += size_bytes
        self.tell(events.ChunkStored(*chunk))

    def _disconnect(self, action: events.Disconnect) -> None:
        node = self._node
        if end := node.ends.get(action.peer):
            node.tally.expelled += action.offence
            node.tally.expelled_honest += action.offence and end.peer.member.conduct == "honest"
            node.network.unlink(node, end.peer)

    def _seal(self, errand: events.Seal) -> None:
        inventory = self._disk.inventory
        self._disk.seal(errand.item)
        for manifest in filter(inventory.has_patch, inventory.versions_with(errand.item)):
            self._node.on_patch(self._node, manifest)
        self.tell(events.Done(errand))

    def _derive(self, errand: events.Derive) -> None:
        for index in self._disk.derive(errand):
            self.tell(events.ChunkStored(None, errand.base.blocks_item, index))
        self.tell(events.Done(errand))

    def _make_spans(self, errand: events.MakeSpans) -> None:
        self._node.make_spans(errand.end, errand.starts, round(1000 * self._clock.now))
        self.tell(events.Done(errand))

    def _remake_span(self, errand: events.RemakeSpan) -> None:
        self._disk.remake(errand.span)
        self.tell(events.Done(errand))

    def _prune(self, errand: events.Prune) -> None:
        self._disk.prune(self._node.max_disk, errand.in_demand)
        self.tell(events.Done(errand))
