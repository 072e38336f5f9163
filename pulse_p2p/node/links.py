"""Carries out the core's actions on the network, and tells it what arrives.

Waking a task costs more than handling a message, so messages are handled and sent where they arise.
Each link has one task that uploads chunks. It and each of its lanes have one that stores those
that must wait for the disk.
"""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import trio

from pulse_p2p.errors import BadInput, Damaged, Unavailable, describe
from pulse_p2p.net.bundle import Bundle
from pulse_p2p.net.host import Host
from pulse_p2p.net.link import Carrier, Link, LinkClosed
from pulse_p2p.net.tasks import background_tasks
from pulse_p2p.node.driver import TrioDriver
from pulse_p2p.node.sender import Sender
from pulse_p2p.node.storage import Storage
from pulse_p2p.protocols.core import drafts, events
from pulse_p2p.protocols.messages.link import Part, decode_message, encode_message
from pulse_p2p.protocols.records.addresses import Address

log = logging.getLogger(__name__)

TOPIC = "pulse-p2p"  # only admitted peers gossip, so it need not name the run
_MAX_OUTBOX_BYTES = 4 << 20  # a few full batches of manifests; more means that it does not read


_Finish = tuple[events.Store, Callable[[], Awaitable[None]]]


class _End:
    """Our end of one link."""

    def __init__(self, link: Link, bundle: Bundle, sender: Sender) -> None:
        self.link, self.bundle, self.sender = link, bundle, sender
        self.scope = trio.CancelScope()
        self.storing: _Finish | None = None  # until the reader that brought the chunk takes it
        self.uploads: deque[events.Upload] = deque()  # the scheduler hands over only a few ahead
        self.uploader = trio.lowlevel.ParkingLot()


class Links:
    def __init__(self, driver: TrioDriver, host: Host, storage: Storage | None) -> None:
        self._driver, self._host, self._storage = driver, host, storage
        self._ends: dict[str, _End] = {}
        self._turn = trio.StrictFIFOLock()  # the links' line at the governor
        driver.performers |= {
            events.Admit: self._admit,
            events.Send: self._send,
            events.Upload: self._queue_upload,
            events.Store: self._store,
            events.Disconnect: self._disconnect,
            events.Gossip: self._gossip,
            events.Forward: lambda _: None,  # `_gossiped` looks for it
        }
        driver.on_errand(events.Dial, self._dial)
        driver.on_errand(events.Probe, self._probe)
        driver.on_errand(events.SetLanes, lambda errand: host.set_lanes(errand.peer, errand.count))
        driver.on_errand(events.Reserve, lambda errand: host.reserve(errand.address))

    async def subscribe(self) -> None:
        for topic in ("", drafts.TOPIC) if self._storage else ():
            await self._host.subscribe(TOPIC + topic, partial(self._gossiped, topic))

    async def accept_forever(self) -> None:
        async with trio.open_nursery() as nursery:
            async for link in self._host.links:
                self._driver.tell(events.LinkDown(link.peer))  # a new link ends any earlier one
                bundle = self._host.bundle(link)
                sender = Sender(self._driver, link, bundle, self._turn)
                end = self._ends[link.peer] = _End(link, bundle, sender)
                nursery.start_soon(self._attend, end)
                facts = link.ip, link.dialled, link.relayed, link.rtt_s
                self._driver.tell(events.LinkUp(link.peer, *facts))

    async def _attend(self, end: _End) -> None:
        peer, offence = end.link.peer, None
        try:
            with end.scope:
                await end.link.send()  # our Hello goes out even if theirs makes us hang up
                async with background_tasks() as nursery:
                    nursery.start_soon(self._upload_forever, end)
                    read, on_change = partial(self._read, end), partial(self._lanes_changed, end)
                    nursery.start_soon(end.bundle.serve, read, on_change)
                    await read(end.link)
        except LinkClosed as error:
            log.debug("%s", describe(error))
        except BadInput as error:
            offence = describe(error)
        except Exception:  # a bug that a peer can trigger must cost one link, not the node
            log.exception("closing the link to %s", peer)
        finally:
            with trio.CancelScope(shield=True):
                await end.link.aclose()
        if self._is_current(end):
            self._driver.tell(events.LinkDown(peer, offence))

    def _is_current(self, end: _End) -> bool:
        """Once a link is closed, a new one may have the same peer's id."""
        return self._ends.get(end.link.peer) is end

    def _lanes_changed(self, end: _End, count: int) -> None:
        if self._is_current(end):
            self._driver.tell(events.LanesChanged(end.link.peer, count))

    async def _read(self, end: _End, carrier: Carrier) -> None:
        """Returns only when a lane is retired."""
        storing: _Finish | None = None
        is_retired = False

        def received(frame: bytes) -> bool:
            """Returns whether the next frame may follow at once."""
            nonlocal storing, is_retired
            is_retired = not frame and carrier is not end.link
            if is_retired or not self._is_current(end):
                return False
            message = decode_message(frame)
            if carrier is not end.link and type(message) is not Part:
                raise BadInput("sent something other than a chunk on a lane")
            self._driver.tell(events.Received(end.link.peer, message))
            storing, end.storing = end.storing, None
            return not storing

        while not is_retired:
            await carrier.receive_each(received)
            if storing:
                (chunk, finish), storing = storing, None
                with self._refusing_damage(chunk):
                    await finish()

    async def _upload_forever(self, end: _End) -> None:
        while True:
            if not end.uploads:
                await end.uploader.park()
            assert self._storage
            upload = end.uploads.popleft()
            envelope = await self._storage.read(upload.item, upload.index)
            await end.sender.send(upload, envelope)
            if not self._is_current(end):
                return
            size_bytes = len(envelope)
            self._driver.tell(events.Uploaded(upload.peer, upload.item, upload.index, size_bytes))

    def _admit(self, action: events.Admit) -> None:
        """A link that has ended may have been replaced by one that the core has yet to judge."""
        if (end := self._ends.get(action.peer)) and not end.link.connection.closed.is_set():
            self._host.admit(action.peer)

    def _send(self, action: events.Send) -> None:
        if end := self._ends.get(action.peer):
            end.link.post(encode_message(action.message))
            if end.link.backlog_bytes > _MAX_OUTBOX_BYTES:
                self._driver.tell(events.LinkDown(action.peer, "does not read what it asks for"))

    def _queue_upload(self, action: events.Upload) -> None:
        if end := self._ends.get(action.peer):
            end.uploads.append(action)
            end.uploader.unpark()

    def _store(self, chunk: events.Store) -> None:
        """If it needs a thread, the link's reader waits for that, so a slow disk slows the peer."""
        assert self._storage
        end, place = self._ends[chunk.peer], (chunk.peer, chunk.item, chunk.index)
        with self._refusing_damage(chunk):
            if finish := self._storage.start_write(*place, b"".join(chunk.parts)):
                end.storing = chunk, finish

    @contextmanager
    def _refusing_damage(self, chunk: events.Store) -> Iterator[None]:
        try:
            yield
        except Damaged:
            self._driver.tell(events.ChunkRefused(chunk.peer, chunk.item, chunk.index))

    def _disconnect(self, action: events.Disconnect) -> None:
        with suppress(KeyError):
            self._ends.pop(action.peer).scope.cancel()

    def _gossip(self, action: events.Gossip) -> None:
        self._driver.nursery.start_soon(self._host.gossip, TOPIC + action.topic, action.data)

    def _gossiped(self, topic: str, source: str, data: bytes) -> bool:
        return events.Forward() in self._driver.tell(events.Gossiped(source, data, topic))

    async def _dial(self, errand: events.Dial) -> events.Dialled:
        try:
            return events.Dialled(errand.peer, await self._host.dial_any(errand.addresses))
        except Unavailable:
            if ip := self._host.stock_ip(errand.peer):
                self._driver.tell(events.StockHost(errand.peer, ip))
            raise

    async def _probe(self, errand: events.Probe) -> None:
        address = str(Address.of_ip(errand.ip, errand.port, errand.peer))
        if not await self._host.probe(address, told_by_ip=errand.ip):
            raise Unavailable(f"cannot reach {address}")
