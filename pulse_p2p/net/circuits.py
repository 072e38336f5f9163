"""Circuit relay v2, the client: reserves a slot on a relay, dials through one, and is dialled.

We can't see a relayed peer's IP, and must not use the relay's in its place: a stranger who came
through a relay on our LAN would be trusted as a neighbour. So we use the IP that the relay reports,
and trust it no more than we trust the relay. Unlike py-libp2p's client, this one accepts circuits
only from relays on which it has a reservation.

The relay may be a stock libp2p host. Such a relay usually cuts a circuit after 128 KiB, which a
download would spend before the hole punch is done, so we ask for no link over it.
"""

import time
from dataclasses import replace

import trio
from libp2p.peer.id import ID
from libp2p.relay.circuit_v2.pb import circuit_pb2 as pb

from pulse_p2p.net.connection import STEP_TIMEOUT_S, Connection, Endpoint
from pulse_p2p.net.identify import unpack
from pulse_p2p.net.negotiation import read_message, write_message
from pulse_p2p.net.pipe import Closed
from pulse_p2p.net.relay import HOP, STOP
from pulse_p2p.net.switch import Switch
from pulse_p2p.net.yamux import Stream
from pulse_p2p.protocols.records.addresses import UNKNOWN_IP, Address, may_dial

MIN_RENEWAL_S, MAX_RENEWAL_S = 1.0, 900.0  # whatever the relay's clock says
STOCK_RENEWAL_S = 60.0  # with no link to a stock relay, only a renewal shows that it has gone
MIN_STOCK_CIRCUIT_BYTES = 16 << 20  # for a link; with less, it would spend its time redialling

_REFUSALS: dict[int, str] = {
    pb.NO_RESERVATION: "the peer has no reservation at the relay",
    pb.RESOURCE_LIMIT_EXCEEDED: "the relay is full",
    pb.CONNECTION_FAILED: "the relay cannot reach the peer",
}


class Circuits:
    def __init__(self, switch: Switch) -> None:
        self._switch = switch
        self._reservations: dict[Connection, Address] = {}
        switch.handlers[STOP] = self._on_call

    @property
    def addresses(self) -> list[Address]:
        return [at for relay, at in self._reservations.items() if not relay.closed.is_set()]

    async def reserve(self, relay: Connection, at: Address) -> None:
        renew_in_s = await self._renew(relay)
        if relay not in self._reservations and not relay.closed.is_set():
            self._reservations[relay] = replace(at, relay=relay.peer)
            relay.spawn(lambda: self._keep(relay, renew_in_s))

    async def connect(self, relay: Connection, peer: str) -> Connection:
        target = pb.PeerId(id=ID.from_base58(peer).to_bytes())
        request = pb.HopMessage(type=pb.HopMessage.CONNECT, peer=target)
        with relay.in_use():
            stream, reply = await _hop(relay, request)
            is_scant = not relay.linked.is_set() and 0 < reply.limit.data < MIN_STOCK_CIRCUIT_BYTES
            remote = replace(_endpoint(relay, reply.peer), is_scant=is_scant)
            circuit = await self._switch.upgrade(stream, remote, peer)
        relay.spawn(lambda: _keep_open(relay, circuit))
        return circuit

    async def _renew(self, relay: Connection) -> float:
        with relay.in_use():
            stream, reply = await _hop(relay, pb.HopMessage(type=pb.HopMessage.RESERVE))
        stream.close()
        longest_s = MAX_RENEWAL_S if relay.linked.is_set() else STOCK_RENEWAL_S
        return min(max((reply.reservation.expire - time.time()) / 2, MIN_RENEWAL_S), longest_s)

    async def _keep(self, relay: Connection, renew_in_s: float) -> None:
        try:
            with relay.in_use():
                while True:
                    await trio.sleep(renew_in_s)
                    renew_in_s = await self._renew(relay)
        finally:
            del self._reservations[relay]
            if not relay.linked.is_set():  # it may be dead, so the next attempt dials afresh
                relay.close()

    async def _on_call(self, relay: Connection, stream: Stream) -> None:
        with trio.fail_after(STEP_TIMEOUT_S):
            call = await read_message(stream, pb.StopMessage)
            welcome = call.type == pb.StopMessage.CONNECT and relay in self._reservations
            status = pb.OK if welcome else pb.PERMISSION_DENIED
            await write_message(stream, pb.StopMessage(type=pb.StopMessage.STATUS, status=status))
        if welcome:
            stream.make_room()
            await self._switch.accept(stream, _endpoint(relay, call.peer))


async def _keep_open(relay: Connection, circuit: Connection) -> None:
    with relay.in_use():
        await circuit.closed.wait()


async def _hop(relay: Connection, request: pb.HopMessage) -> tuple[Stream, pb.HopMessage]:
    stream, reply = await relay.ask(HOP, request)
    if reply.status != pb.OK:
        stream.close()
        raise Closed(_REFUSALS.get(reply.status, "the relay refused"))
    return stream, reply


def _endpoint(relay: Connection, far_end: pb.PeerId) -> Endpoint:
    seen = unpack(far_end.addrs[0]) if far_end.addrs else None
    believed = seen.host if seen and may_dial(seen.host, relay.remote.ip) else UNKNOWN_IP
    return Endpoint(believed, 0, relay)
