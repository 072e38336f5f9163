"""Carries out the core's actions on the network, and tells it what arrives.

Each link has three tasks: one reads, one sends messages, and one uploads chunks. A chunk is sent
in parts, so that a message never waits behind a whole one.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import trio

from pulse_p2p.errors import BadInput, Damaged, Unavailable, describe
from pulse_p2p.net.host import Host
from pulse_p2p.net.link import Link, LinkClosed
from pulse_p2p.net.tasks import Bell, background_tasks
from pulse_p2p.node.driver import TrioDriver
from pulse_p2p.node.storage import Storage
from pulse_p2p.protocols.addresses import Address
from pulse_p2p.protocols.core import drafts, events
from pulse_p2p.protocols.messages import Part, decode_message, encode_message

log = logging.getLogger(__name__)

_MAX_OUTBOX_BYTES = 4 << 20  # a few full batches of manifests; more means that it does not read
_MIN_PART_BYTES = 16 << 10  # 13 ms of a 10 Mb/s uplink: the longest that a message waits
_MAX_PART_BYTES = 256 << 10
_PART_S = 0.004  # on a faster link, parts grow until one takes about this long


class _End:
    """Our end of one link."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.scope = trio.CancelScope()
        self.received_chunk: events.Store | None = None
        # The scheduler hands over only a few uploads ahead, which bounds this queue.
        self.uploads, self.next_uploads = trio.open_memory_channel[events.Upload](math.inf)
        self.outbox_bytes = 0
        self._outbox: list[bytes] = []
        self._mail = Bell()
        self._part_bytes = _MIN_PART_BYTES

    def post(self, frame: bytes) -> None:
        self._outbox.append(frame)
        self.outbox_bytes += len(frame)
        self._mail.ring()

    async def flush(self, *more: bytes) -> None:
        frames, self._outbox, self.outbox_bytes = [*self._outbox, *more], [], 0
        if frames:
            await self.link.send(*frames)

    async def send_messages(self) -> None:
        while True:
            await self._mail.wait()
            await self.flush()

    async def send_chunk(self, item: bytes, index: int, envelope: bytes) -> None:
        for part in self._parts(item, index, envelope):
            began = trio.current_time()
            await self.flush(part)
            took_s = trio.current_time() - began
            if took_s > 2 * _PART_S:
                self._part_bytes = max(self._part_bytes // 2, _MIN_PART_BYTES)
            elif took_s < _PART_S / 2 and len(envelope) > 2 * self._part_bytes:
                self._part_bytes = min(self._part_bytes * 2, _MAX_PART_BYTES)

    def _parts(self, item: bytes, index: int, rest: bytes) -> Iterator[bytes]:
        while rest:
            last = len(rest) <= self._part_bytes * 5 // 4  # a few bytes are not worth a part
            size_bytes = len(rest) if last else self._part_bytes
            yield encode_message(Part(item, index, last, rest[:size_bytes]))
            rest = rest[size_bytes:]


class Links:
    def __init__(self, driver: TrioDriver, host: Host, storage: Storage | None) -> None:
        self._driver, self._host, self._storage = driver, host, storage
        self._ends: dict[str, _End] = {}
        self._topic = f"pulse-p2p/{storage.home.run.hex()}" if storage else ""
        driver.performers |= {
            events.Send: self._send,
            events.Upload: self._queue_upload,
            events.Store: self._hold_chunk,
            events.Disconnect: self._disconnect,
            events.Gossip: self._gossip,
            events.Forward: lambda _: None,  # `_gossiped` looks for it
        }
        driver.on_job(events.Dial, self._dial)
        driver.on_job(events.Probe, self._probe)
        driver.on_job(events.Reserve, lambda job: host.reserve(job.address))

    async def subscribe(self) -> None:
        for topic in ("", drafts.TOPIC) if self._topic else ():
            await self._host.subscribe(self._topic + topic, partial(self._gossiped, topic))

    async def accept_forever(self) -> None:
        async with trio.open_nursery() as nursery:
            async for link in self._host.links:
                self._driver.tell(events.LinkDown(link.peer))  # a new link ends any earlier one
                end = self._ends[link.peer] = _End(link)
                nursery.start_soon(self._attend, end)
                facts = link.ip, link.dialled, link.relayed, link.rtt_s
                self._driver.tell(events.LinkUp(link.peer, *facts))

    async def _attend(self, end: _End) -> None:
        peer, offence = end.link.peer, None
        try:
            with end.scope:
                await end.flush()  # our Hello goes out even if theirs makes us hang up
                async with background_tasks() as nursery:
                    nursery.start_soon(end.send_messages)
                    nursery.start_soon(self._upload_forever, end)
                    await self._read_forever(end)
        except LinkClosed as error:
            log.debug("%s", describe(error))
        except BadInput as error:
            offence = describe(error)
        except Exception:  # a bug that a peer can trigger must cost one link, not the node
            log.exception("closing the link to %s", peer)
        finally:
            with trio.CancelScope(shield=True):
                await end.link.aclose()
        if self._ends.get(peer) is end:
            self._driver.tell(events.LinkDown(peer, offence))

    async def _read_forever(self, end: _End) -> None:
        while True:
            frame = await end.link.receive()
            await trio.lowlevel.checkpoint_if_cancelled()  # a new link may have the peer's id
            self._driver.tell(events.Received(end.link.peer, decode_message(frame)))
            if (chunk := end.received_chunk) and self._storage:
                end.received_chunk, place = None, (chunk.item, chunk.index)
                try:
                    await self._storage.write(chunk.peer, *place, b"".join(chunk.parts))
                except Damaged:
                    self._driver.tell(events.ChunkRefused(chunk.peer, *place))

    async def _upload_forever(self, end: _End) -> None:
        async for upload in end.next_uploads:
            assert self._storage
            envelope = await self._storage.read(upload.item, upload.index)
            await end.send_chunk(upload.item, upload.index, envelope)
            await trio.lowlevel.checkpoint_if_cancelled()
            size_bytes = len(envelope)
            self._driver.tell(events.Uploaded(upload.peer, upload.item, upload.index, size_bytes))

    def _send(self, action: events.Send) -> None:
        if end := self._ends.get(action.peer):
            end.post(encode_message(action.message))
            if end.outbox_bytes > _MAX_OUTBOX_BYTES:
                self._driver.tell(events.LinkDown(action.peer, "does not read what it asks for"))

    def _queue_upload(self, action: events.Upload) -> None:
        if end := self._ends.get(action.peer):
            end.uploads.send_nowait(action)

    def _hold_chunk(self, action: events.Store) -> None:
        """The link's reader stores it, so that a slow disk slows the peer down."""
        self._ends[action.peer].received_chunk = action

    def _disconnect(self, action: events.Disconnect) -> None:
        with suppress(KeyError):
            self._ends.pop(action.peer).scope.cancel()

    def _gossip(self, action: events.Gossip) -> None:
        self._driver.nursery.start_soon(self._host.gossip, self._topic + action.topic, action.data)

    def _gossiped(self, topic: str, source: str, data: bytes) -> bool:
        return events.Forward() in self._driver.tell(events.Gossiped(source, data, topic))

    async def _dial(self, job: events.Dial) -> events.Dialled:
        try:
            return events.Dialled(job.peer, await self._host.dial_any(job.addresses))
        except Unavailable:
            if ip := self._host.stock_ip(job.peer):
                self._driver.tell(events.StockHost(job.peer, ip))
            raise

    async def _probe(self, job: events.Probe) -> None:
        address = str(Address.of_ip(job.ip, job.port, job.peer))
        if not await self._host.probe(address, told_by_ip=job.ip):
            raise Unavailable(f"cannot reach {address}")
