"""Gossipsub's streams: reads, checks and delivers messages, and feeds the router in mesh.py.

This replaces py-libp2p's `Pubsub`, which stops the node on one malformed frame, drops bursts
silently, and reuses message ids after a restart. Here each peer's RPCs are handled in order and at
a capped rate, and everything that a peer can make us store has a limit.
"""

import time
from collections.abc import Callable
from contextlib import closing
from typing import cast

import trio
from cachetools import FIFOCache
from libp2p.peer.id import ID
from libp2p.pubsub.pb.rpc_pb2 import RPC, ControlIDontWant, ControlIHave, ControlIWant, Message
from libp2p.pubsub.pubsub import Pubsub
from libp2p.pubsub.validators import PUBSUB_SIGNING_PREFIX, signature_validator

from pulse_p2p.net.connection import Connection
from pulse_p2p.net.mesh import PROTOCOL, Mesh
from pulse_p2p.net.negotiation import encode_message, read_message
from pulse_p2p.net.pipe import Closed, peer_boundary
from pulse_p2p.net.rate import Throttle
from pulse_p2p.net.switch import Switch
from pulse_p2p.net.yamux import Stream

MAX_MESSAGE_BYTES = 64 * 1024
MAX_RPC_BYTES = 128 * 1024
MAX_QUEUED_BYTES = 1024 * 1024  # for a peer that reads slowly; gossip is a hint, so more is lost
MAX_TOPICS_PER_PEER = 32
MAX_TOPIC_CHARS = 256
MAX_IDS_PER_RPC = 512
MAX_SEEN_IDS = 32 * 1024  # about 7 MB
# Per forwarder. A message costs one unit, and every 4 KiB another: at most 3% of a core.
UNITS_PER_S, BURST_UNITS, UNIT_BYTES = 100, 300, 4096

_AUTHOR_BYTES, _SEQNO_BYTES = 38, 8  # an Ed25519 peer id, which holds its key

Accept = Callable[[str, bytes], bool]


class _Seen(FIFOCache[bytes, None]):
    has = FIFOCache.__contains__  # as the router calls it

    def add(self, message_id: bytes) -> None:
        self[message_id] = None


class _Peer:
    def __init__(self, connection: Connection) -> None:
        self.id = ID.from_base58(connection.peer)
        self.connection = connection
        self.inbound: Stream | None = None
        self.outbound: Stream | None = None
        self.ready = trio.Event()  # the router knows it
        self.topics: set[str] = set()
        self.throttle = Throttle(UNITS_PER_S, BURST_UNITS)


class Gossip:
    def __init__(self, switch: Switch) -> None:
        self._identity = switch.identity
        self._accept: dict[str, Accept] = {}
        self._seqno = time.time_ns()
        # The router reads these three.
        self.peers: dict[ID, _Peer] = {}
        self.peer_topics: dict[str, set[ID]] = {}
        self.seen_messages = _Seen(MAX_SEEN_IDS)
        self._mesh = Mesh(self._send)
        self._mesh.attach(cast(Pubsub, self))
        switch.handlers[PROTOCOL] = self._on_stream
        switch.on_admitted.append(self._on_admitted)
        switch.nursery.start_soon(self._mesh.heartbeat)

    async def subscribe(self, topic: str, accept: Accept) -> None:
        if len(topic) > MAX_TOPIC_CHARS:
            raise ValueError(f"a topic has at most {MAX_TOPIC_CHARS} characters")
        self._accept[topic] = accept
        for peer_id in self.peers:
            self._send(peer_id, self._subscriptions())
        await self._mesh.join(topic)

    def publish(self, topic: str, data: bytes) -> None:
        if len(data) > MAX_MESSAGE_BYTES:
            raise ValueError(f"gossip of {len(data)} bytes exceeds {MAX_MESSAGE_BYTES}")
        self._seqno += 1
        author, seqno = self._identity.id.to_bytes(), self._seqno.to_bytes(_SEQNO_BYTES)
        message = Message(from_id=author, data=data, seqno=seqno, topicIDs=[topic])
        signed = PUBSUB_SIGNING_PREFIX.encode() + message.SerializeToString()
        message.signature = self._identity.keys.private_key.sign(signed)
        self.seen_messages.add(author + seqno)
        subscribers = self.peer_topics.get(topic, set())
        self._mesh.spread(message, subscribers, eager=subscribers)

    def _subscriptions(self) -> bytes:
        topics = [RPC.SubOpts(subscribe=True, topicid=topic) for topic in self._accept]
        return encode_message(RPC(subscriptions=topics))

    def _send(self, peer_id: ID, encoded_rpc: bytes) -> None:
        peer = self.peers.get(peer_id)
        if peer and peer.outbound and peer.outbound.backlog_bytes < MAX_QUEUED_BYTES:
            peer.outbound.push(encoded_rpc)

    def _on_admitted(self, connection: Connection) -> None:
        peer = _Peer(connection)
        if replaced := self.peers.get(peer.id):
            self._remove(replaced)
        self.peers[peer.id] = peer
        connection.spawn(lambda: self._keep(peer))

    async def _keep(self, peer: _Peer) -> None:
        try:
            with closing(await peer.connection.open(PROTOCOL)) as peer.outbound:
                if self.peers.get(peer.id) is peer:
                    self._mesh.add_peer(peer.id, PROTOCOL)
                    peer.outbound.push(self._subscriptions())
                    peer.ready.set()
                    await peer.outbound.pull()  # it never writes here, so this waits for the end
        finally:
            self._remove(peer)

    def _remove(self, peer: _Peer) -> None:
        if self.peers.get(peer.id) is peer:
            for topic in list(peer.topics):
                self._unsubscribe(peer, topic)
            del self.peers[peer.id]
            self._mesh.remove_peer(peer.id)

    async def _on_stream(self, connection: Connection, stream: Stream) -> None:
        peer = self.peers.get(ID.from_base58(connection.peer))
        if peer is None or peer.connection is not connection:
            return
        if peer.inbound:
            peer.inbound.close()
        peer.inbound = stream
        stream.make_room()
        await peer.ready.wait()
        while True:
            rpc = await read_message(stream, RPC, MAX_RPC_BYTES)
            await peer.throttle.spend(1 + rpc.ByteSize() / UNIT_BYTES)
            for index, message in enumerate(rpc.publish):
                if index:
                    await peer.throttle.spend(1)
                self._on_message(peer, message)
            if self.peers.get(peer.id) is not peer:
                raise Closed("its gossip has ended")
            for change in rpc.subscriptions[: 2 * MAX_TOPICS_PER_PEER]:
                if change.subscribe:
                    await self._on_subscribe(peer, change.topicid)
                else:
                    self._unsubscribe(peer, change.topicid)
            if rpc.HasField("control"):
                await self._on_control(peer, rpc)

    def _on_message(self, peer: _Peer, received: Message) -> None:
        author, seqno = received.from_id, received.seqno
        if author + seqno in self.seen_messages or author == self._identity.id.to_bytes():
            return
        if (len(author), len(seqno), len(received.topicIDs)) != (_AUTHOR_BYTES, _SEQNO_BYTES, 1):
            return
        topic, data = received.topicIDs[0], received.data
        if topic not in self._accept or len(data) > MAX_MESSAGE_BYTES:
            return
        # Copy only the signed fields, so that we never forward anything else.
        message = Message(
            from_id=author, data=data, seqno=seqno, topicIDs=[topic], signature=received.signature
        )
        if not signature_validator(message):
            return
        self.seen_messages.add(author + seqno)
        with peer_boundary("the check of a gossiped message"):
            if self._accept[topic](peer.connection.peer, data):
                others = self.peer_topics.get(topic, set()) - {peer.id, ID(author)}
                self._mesh.spread(message, others, eager=self._mesh.mesh[topic])

    async def _on_subscribe(self, peer: _Peer, topic: str) -> None:
        full = len(peer.topics) >= MAX_TOPICS_PER_PEER
        if full or topic in peer.topics or len(topic) > MAX_TOPIC_CHARS:
            return
        peer.topics.add(topic)
        self.peer_topics.setdefault(topic, set()).add(peer.id)
        await self._mesh.on_peer_subscribed(peer.id, topic)
        if recent := self._mesh.mcache.window(topic):  # sent while its link was coming up
            await self._mesh.emit_ihave(topic, recent, peer.id)

    def _unsubscribe(self, peer: _Peer, topic: str) -> None:
        if topic in peer.topics:
            peer.topics.remove(topic)
            self._mesh.mesh.get(topic, set()).discard(peer.id)
            self.peer_topics[topic].remove(peer.id)
            if not self.peer_topics[topic]:
                del self.peer_topics[topic]

    async def _on_control(self, peer: _Peer, rpc: RPC) -> None:
        """Passes on only our own topics, since the router stores any topic that it is shown."""
        control, mesh = rpc.control, self._mesh
        for graft in control.graft[:MAX_TOPICS_PER_PEER]:
            if graft.topicID in self._accept and graft.topicID in peer.topics:
                await mesh.handle_graft(graft, peer.id)
        for prune in control.prune[:MAX_TOPICS_PER_PEER]:
            if prune.topicID in self._accept:
                await mesh.handle_prune(prune, peer.id)
        for have in control.ihave[:MAX_TOPICS_PER_PEER]:
            if have.topicID in self._accept:
                ids = _message_ids(have)
                await mesh.handle_ihave(ControlIHave(topicID=have.topicID, messageIDs=ids), peer.id)
        for want in control.iwant[:MAX_TOPICS_PER_PEER]:
            ids = _message_ids(want)
            await mesh.handle_iwant(ControlIWant(messageIDs=ids), peer.id)
            peer.throttle.owe(
                sum(m.ByteSize() for m in map(mesh.mcache.get, ids) if m) / UNIT_BYTES
            )
        for unwanted in control.idontwant[:MAX_TOPICS_PER_PEER]:
            ids = _message_ids(unwanted)
            await mesh.handle_idontwant(ControlIDontWant(messageIDs=ids), peer.id)


def _message_ids(control: ControlIHave | ControlIWant | ControlIDontWant) -> list[bytes]:
    distinct = dict.fromkeys(control.messageIDs[:MAX_IDS_PER_RPC])
    return [key for key in distinct if len(key) == _AUTHOR_BYTES + _SEQNO_BYTES]
