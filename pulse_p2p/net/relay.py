"""Circuit relay v2, the relay: carries connections between peers that can't dial each other.

py-libp2p's relay lets a peer reserve in another's name, and caps only each circuit, so a peer can
use any amount by opening new ones. This one also caps the rate of all circuits together.
"""

import time
from contextlib import closing, suppress
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import trio
from libp2p.peer.id import ID
from libp2p.relay.circuit_v2.pb import circuit_pb2 as pb

from pulse_p2p.net.admission import Admission
from pulse_p2p.net.connection import STEP_TIMEOUT_S, Connection
from pulse_p2p.net.identify import pack
from pulse_p2p.net.negotiation import encode_message, read_message, write_message
from pulse_p2p.net.pipe import Closed
from pulse_p2p.net.rate import Throttle
from pulse_p2p.net.switch import Switch
from pulse_p2p.net.yamux import Stream
from pulse_p2p.protocols.policy.relaying import RELAY_BYTES_PER_S, RELAY_CIRCUITS

HOP = "/libp2p/circuit/relay/0.2.0/hop"
STOP = "/libp2p/circuit/relay/0.2.0/stop"
PIECE_BYTES = 32 * 1024
INTRODUCTION_BYTES = 32 * 1024  # a circuit's handshake and hole punch never wait behind bulk data


@dataclass(frozen=True)
class RelayLimits:
    bytes_per_s: int = RELAY_BYTES_PER_S
    circuit_bytes: int = 1024**3  # each way; then the circuit ends, and may be dialled again
    circuits: int = RELAY_CIRCUITS
    reservation_s: int = 3600


class Relay:
    """Each linked peer may hold one reservation, so the cap on connections also limits them."""

    def __init__(self, switch: Switch, limits: RelayLimits) -> None:
        self.carried_bytes = 0
        self._switch = switch
        self._limits = limits
        self._limit = pb.Limit(data=limits.circuit_bytes)
        self._reserved_until: WeakKeyDictionary[Connection, float] = WeakKeyDictionary()
        self._circuits = Admission(limits.circuits)
        self._throttle = Throttle(limits.bytes_per_s, burst=limits.bytes_per_s)
        switch.handlers[HOP] = self._on_hop

    async def _on_hop(self, source: Connection, stream: Stream) -> None:
        with trio.fail_after(STEP_TIMEOUT_S):
            request = await read_message(stream, pb.HopMessage)
        reply = pb.HopMessage(type=pb.HopMessage.STATUS, status=pb.OK, limit=self._limit)
        if source.remote.relay or not source.linked.is_set():
            reply.status = pb.PERMISSION_DENIED
        elif request.type == pb.HopMessage.RESERVE:
            self._reserved_until[source] = trio.current_time() + self._limits.reservation_s
            reply.reservation.expire = int(time.time()) + self._limits.reservation_s
        elif request.type != pb.HopMessage.CONNECT:
            reply.status = pb.UNEXPECTED_MESSAGE
        elif self._switch.meters.is_spent:
            reply.status = pb.RESOURCE_LIMIT_EXCEEDED
        elif (target := self._reserved(request.peer.id)) is None:
            reply.status = pb.NO_RESERVATION
        else:
            reply.status = pb.RESOURCE_LIMIT_EXCEEDED
            with suppress(Closed, trio.TooSlowError), self._circuits.slot(source.remote.ip):
                reply.status = pb.CONNECTION_FAILED
                with closing(await self._call(source, target)) as onward:
                    reply.status = pb.OK
                    stream.make_room()
                    reply.peer.CopyFrom(_describe(target))
                    stream.push(encode_message(reply))
                    await self._join(stream, onward)
            if reply.status == pb.OK:
                return
        await write_message(stream, reply)

    def _reserved(self, peer_id: bytes) -> Connection | None:
        target = self._switch.linked(ID(peer_id[:64]).to_base58())
        if target and self._reserved_until.get(target, 0.0) > trio.current_time():
            return target
        return None

    async def _call(self, source: Connection, target: Connection) -> Stream:
        call = pb.StopMessage(
            type=pb.StopMessage.CONNECT, peer=_describe(source), limit=self._limit
        )
        onward, answer = await target.ask(STOP, call)
        if answer.status != pb.OK:
            onward.close()
            raise Closed("the target refused")
        return onward

    async def _join(self, one: Stream, other: Stream) -> None:
        async def carry(source: Stream, sink: Stream) -> None:
            carried_bytes = 0
            with suppress(Closed):
                while room_bytes := self._limits.circuit_bytes - carried_bytes:
                    data = await source.pull(min(room_bytes, PIECE_BYTES))
                    carried_bytes += len(data)
                    self.carried_bytes += len(data)
                    if carried_bytes > INTRODUCTION_BYTES:
                        await self._throttle.spend(len(data))
                    sink.push(data)
                    await sink.flush()
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(carry, one, other)
            nursery.start_soon(carry, other, one)


def _describe(connection: Connection) -> pb.PeerId:
    peer_id = ID.from_base58(connection.peer).to_bytes()
    return pb.PeerId(id=peer_id, addrs=[pack(connection.remote.address)])
