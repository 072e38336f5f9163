"""A simulated node: the scheduler's second driver.

It does what the real node does, with sizes in place of bytes. Version 0 is the base, and each
later version is one patch. A bad peer runs the same scheduler, and misbehaves when it uploads.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import msgspec
import simpy

from pulse_p2p.formats import DIGEST_BYTES
from pulse_p2p.protocols.parcel import MAX_INLINE_CHUNKS
from pulse_p2p.protocols.scheduler import Scheduler, events, limits
from pulse_p2p.protocols.transfer import ITEM_ID_BYTES, TransferMessage
from pulse_p2p.sim.link import Clock, Flow, Path, Port
from pulse_p2p.sim.population import Member

FRAME_BYTES = 34  # a length, and the headers of yamux and Noise
PART_HEADER_BYTES = 40
HEAD_BYTES = 50
MANIFEST_BYTES = 700  # with its epoch and gossip's signature; each chunk adds a hash
GOSSIP_DEGREE, MAX_GOSSIP_DEGREE = 6, 12
BLOCK_WIRE_BYTES = 700_000  # 1 MiB of BF16 in its envelope


@dataclass(frozen=True, slots=True)
class Blob:
    """What a version's manifest describes."""

    version: int
    size_bytes: int
    chunk_bytes: int

    @classmethod
    def of(cls, version: int, size_bytes: int) -> "Blob":
        chunk_bytes = limits.chunk_bytes_for(size_bytes) if version else BLOCK_WIRE_BYTES
        return cls(version, size_bytes, chunk_bytes)

    @property
    def id(self) -> bytes:
        return self.version.to_bytes(ITEM_ID_BYTES)

    @property
    def chunk_count(self) -> int:
        return -(-self.size_bytes // self.chunk_bytes)

    @property
    def manifest_bytes(self) -> int:
        return MANIFEST_BYTES + DIGEST_BYTES * min(self.chunk_count, MAX_INLINE_CHUNKS)

    def size_of(self, index: int) -> int:
        return min(self.chunk_bytes, self.size_bytes - index * self.chunk_bytes)


class Part(NamedTuple):
    item: bytes
    chunk: int
    size_bytes: int
    last: bool
    sound: bool


class Head(NamedTuple):
    version: int


class Manifest(NamedTuple):
    version: int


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

    @property
    def patch_share_up(self) -> float:
        return 1 - self.base_up_bytes / max(1, self.uploaded_bytes)

    @property
    def patch_share_down(self) -> float:
        return 1 - self.base_down_bytes / max(1, self.useful_bytes + self.duplicate_bytes)


class End:
    """One node's end of a link."""

    __slots__ = ("dialled", "flow", "gossips", "offset", "peer", "uploads")

    def __init__(self, peer: "Node", dialled: bool) -> None:
        self.peer = peer
        self.dialled = dialled
        self.gossips = False
        self.flow: Flow
        self.uploads: list[events.Upload] = []
        self.offset = 0  # in the first of them


class Node:
    def __init__(
        self,
        name: str,
        member: Member,
        clock: Clock,
        rng: random.Random,
        blobs: list[Blob],
        on_complete: Callable[["Node", int], None],
    ) -> None:
        self.name, self.member = name, member
        self.port = Port(member.up_bytes_per_s, member.down_bytes_per_s)
        self.ends: dict[str, End] = {}
        self.banned: set[str] = set()
        self.running = False
        self.head = -1
        self.tally = Tally()
        self._clock, self._rng, self._blobs, self._on_complete = clock, rng, blobs, on_complete
        self._lacking: list[set[int]] = []  # by version
        self._part_bytes = max(16 * 1024, self.port.burst_bytes - 1024)
        self._tick_at = math.inf
        self._head_nearby = -1  # as of the last heartbeat
        self._boasts = member.conduct != "honest" and rng.random() < 0.5

    def start(self) -> None:
        """Begin, or begin again with the chunks that were stored."""
        self.running = True
        self._scheduler = Scheduler(self._rng, upload=self.member.uploads)
        for blob in self._blobs[: self.head + 1]:
            self._share(blob)

    def stop(self) -> None:
        for end in list(self.ends.values()):
            self.unlink(end.peer)
        self.running = False

    def learn(self, version: int, *, source: "Node | None" = None, held: bool = False) -> None:
        """Accept the manifests up to `version`, and gossip the newest. No `source` means ours."""
        if version <= self.head:
            return
        old, self.head = self.head, version
        for end in list(self.ends.values()):
            if source is None or (end.gossips and end.peer is not source):
                self._send_manifest(end)
        for blob in self._blobs[old + 1 : version + 1]:
            self._lacking.append(set() if held else set(range(blob.chunk_count)))
        for blob in self._blobs[max(0, old) : version + 1]:  # the old head's priority falls
            self._share(blob, origin=source is None and blob.version > 0)

    def heartbeat(self) -> None:
        """Fill the gossip mesh, and stand in for the hints that help whoever it missed."""
        lacking = GOSSIP_DEGREE - self._gossip_degree()
        ends = self._rng.sample(list(self.ends.values()), len(self.ends)) if lacking > 0 else []
        for end in ends:
            if lacking and not end.gossips and end.peer._gossip_degree() < MAX_GOSSIP_DEGREE:
                end.gossips = end.peer.ends[self.name].gossips = True
                lacking -= 1
        if self.head < self._head_nearby:
            for end in self.ends.values():
                self._send(end, Head(self.head), HEAD_BYTES)
        self._head_nearby = max((end.peer.head for end in self.ends.values()), default=-1)

    def link(self, peer: "Node", path: Path) -> None:
        for near, far in ((self, peer), (peer, self)):
            end = near.ends[far.name] = End(far, dialled=near is self)
            deliver, refill = partial(far._receive, near, end), partial(near._refill, end)
            end.flow = Flow(self._clock, self._rng, path, (near.port, far.port), deliver, refill)
        for near, far in ((self, peer), (peer, self)):
            near._send(near.ends[far.name], Head(near.head), HEAD_BYTES)
            near._handle(events.PeerUp(far.name, path.rtt_s))

    def unlink(self, peer: "Node") -> None:
        if peer.name in self.ends:
            self.ends.pop(peer.name).flow.stopped = True
            peer.ends.pop(self.name).flow.stopped = True
            self._handle(events.PeerDown(peer.name))
            peer._handle(events.PeerDown(self.name))

    def _gossip_degree(self) -> int:
        return sum(end.gossips for end in self.ends.values())

    def _send_manifest(self, end: End) -> None:
        self._send(end, Manifest(self.head), self._blobs[self.head].manifest_bytes)

    def _share(self, blob: Blob, origin: bool = False) -> None:
        lacking, everything = self._lacking[blob.version], range(blob.chunk_count)
        held = everything if self._boasts or not lacking else frozenset(everything) - lacking
        priority = 2 if not blob.version else 0 if blob.version == self.head else 1
        self._handle(
            events.Share(blob.id, blob.chunk_count, blob.chunk_bytes, priority, held, origin)
        )

    def _handle(self, event: events.Event) -> None:
        scheduler = self._scheduler
        for action in scheduler.handle(event, self._clock.now):
            if not (end := self.ends.get(action.peer)):
                continue
            if isinstance(action, events.Send):
                self._send(end, action.message, len(msgspec.msgpack.encode(action.message)))
            elif isinstance(action, events.Disconnect):
                self._expel(end.peer, action.offence)
            elif self.member.conduct != "stalling":
                end.uploads.append(action)
                end.flow.flush()
        deadline = scheduler.deadline
        if deadline is not None and deadline < self._tick_at:
            self._tick_at = deadline
            self._clock.call_at(deadline + 1e-9, self._tick, deadline)

    def _tick(self, event: simpy.Event) -> None:
        if event.value == self._tick_at:
            self._tick_at = math.inf
            if self.running:
                self._handle(events.Tick())

    def _send(self, end: End, message: object, size_bytes: int) -> None:
        self.tally.messages += 1
        self.tally.control_bytes += size_bytes + FRAME_BYTES
        end.flow.write(message, size_bytes + FRAME_BYTES)
        end.flow.flush()

    def _refill(self, end: End) -> None:
        """Write parts for as long as the kernel takes them."""
        while end.uploads and end.flow.writable:
            upload = end.uploads[0]
            version = int.from_bytes(upload.item)
            chunk_bytes = self._blobs[version].size_of(upload.index)
            size_bytes = min(self._part_bytes, chunk_bytes - end.offset)
            end.offset += size_bytes
            last = end.offset == chunk_bytes
            sound = self.member.conduct == "honest" and upload.index not in self._lacking[version]
            part = Part(upload.item, upload.index, size_bytes, last, sound)
            end.flow.write(part, size_bytes + PART_HEADER_BYTES + FRAME_BYTES)
            self.tally.uploaded_bytes += size_bytes
            self.tally.base_up_bytes += 0 if version else size_bytes
            if last:
                end.offset = 0
                end.uploads.pop(0)
                self._handle(events.Uploaded(upload.peer, upload.item, upload.index, chunk_bytes))

    def _receive(self, sender: "Node", end: End, payloads: list[object]) -> None:
        for payload in payloads:
            if sender.ends.get(self.name) is not end:
                return
            if isinstance(payload, Part):
                self._receive_part(sender.name, payload)
            elif isinstance(payload, Head):
                if payload.version < self.head:
                    self._send_manifest(self.ends[sender.name])
            elif isinstance(payload, Manifest):
                self.learn(payload.version, source=sender)
            else:
                self._handle(events.Received(sender.name, cast(TransferMessage, payload)))

    def _receive_part(self, peer: str, part: Part) -> None:
        version = int.from_bytes(part.item)
        lacking = self._lacking[version]
        self._handle(events.PartArrived(peer, part.item, part.chunk, part.size_bytes))
        self.tally.duplicate_bytes += part.size_bytes  # until it proves to be of use
        self.tally.base_down_bytes += 0 if version else part.size_bytes
        if not part.last or part.chunk not in lacking:
            return
        if not part.sound:
            self._handle(events.ChunkRefused(peer, part.item, part.chunk))
            return
        chunk_bytes = self._blobs[version].size_of(part.chunk)
        self.tally.duplicate_bytes -= chunk_bytes
        self.tally.useful_bytes += chunk_bytes
        lacking.remove(part.chunk)
        self._handle(events.ChunkStored(peer, part.item, part.chunk))
        if not lacking:
            lacking.clear()  # frees its table
            self._on_complete(self, version)

    def _expel(self, peer: "Node", offence: bool) -> None:
        if offence:
            self.banned.add(peer.name)
            self.tally.expelled += 1
            self.tally.expelled_honest += peer.member.conduct == "honest"
        self.unlink(peer)
