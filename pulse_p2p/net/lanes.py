"""Opens and accepts lanes, the further connections of a link. bundle.py uses them.

Each is a whole libp2p connection under the same two identities, and is accepted only from a peer
whose link is admitted. The end that dialled the link opens and retires them. It dials the address
that it dialled then. If the link came from a hole punch, both ends punch again from new ports.
"""

import socket
import struct
from contextlib import ExitStack, closing
from weakref import WeakKeyDictionary

import trio

from pulse_p2p.net import punch
from pulse_p2p.net.admission import MIN_HOLD_S
from pulse_p2p.net.bundle import Bundle, Lane
from pulse_p2p.net.connection import STEP_TIMEOUT_S, Connection, Endpoint
from pulse_p2p.net.link import Link
from pulse_p2p.net.pipe import Closed, closing_on_error, peer_boundary
from pulse_p2p.net.switch import ACCEPTED, Switch
from pulse_p2p.net.yamux import Stream
from pulse_p2p.protocols.policy.flows import MAX_ACCEPTED_LANES, MAX_LANES
from pulse_p2p.protocols.records.addresses import UNKNOWN_IP, Address

PROTOCOL = "/pulse-p2p/link/lane/1.0.0"
PUNCH_PROTOCOL = "/pulse-p2p/lane-punch/1.0.0"

_PORTS = struct.Struct(f"!{MAX_LANES}H")  # unused places are zero


class Lanes:
    def __init__(self, switch: Switch) -> None:
        self._switch = switch
        self._bundles: WeakKeyDictionary[Connection, Bundle] = WeakKeyDictionary()
        self._punching: set[Connection] = set()
        self._accepted_count = 0
        switch.handlers[PROTOCOL] = self._on_request
        switch.handlers[PUNCH_PROTOCOL] = self._answer_punch

    def bundle(self, link: Link) -> Bundle:
        """The link gets lanes only while its bundle is served."""
        bundle = self._bundles[link.connection] = Bundle()
        return bundle

    async def set_count(self, peer: str, count: int) -> None:
        """Opens or retires lanes of a link that we dialled. Some may fail to open."""
        main, bundle = self._bundle_of(peer)
        for lane in bundle.lanes[count:]:
            bundle.retire(lane)
        if (lacking := count - len(bundle.lanes)) <= 0 or main.remote.ip == UNKNOWN_IP:
            return
        if not main.remote.is_punched:
            async with trio.open_nursery() as nursery:
                for _ in range(lacking):
                    nursery.start_soon(self._dial, main)
            return
        with ExitStack() as held:
            holes = _open_holes(main, lacking, held)
            async with main.exchange(PUNCH_PROTOCOL) as stream:
                stream.push(_pack(holes))
                ports = await _read_ports(stream)
            await self._punch_all(main, holes, ports)

    def _bundle_of(self, peer: str) -> tuple[Connection, Bundle]:
        main = self._switch.linked(peer)
        if not (main and main.is_admitted and not main.remote.relay and main in self._bundles):
            raise Closed("it has no direct link that is admitted")
        return main, self._bundles[main]

    async def _dial(self, main: Connection) -> None:
        with peer_boundary("a lane"), trio.fail_after(STEP_TIMEOUT_S):
            target = Address.of_ip(main.remote.ip, main.remote.port, main.peer)
            await self._request(main, await self._switch.connect(target, main.remote.ip))

    async def _punch_all(
        self, main: Connection, holes: list[socket.socket], ports: list[int]
    ) -> None:
        async with trio.open_nursery() as nursery:
            for hole, port in zip(holes, ports, strict=False):
                nursery.start_soon(self._punch, main, hole, port)

    async def _punch(self, main: Connection, hole: socket.socket, port: int) -> None:
        """Both ends do this at once. The link's roles decide who then speaks as the dialler."""
        with peer_boundary("a lane"), trio.fail_after(STEP_TIMEOUT_S):
            with trio.fail_after(punch.ROUND_S):
                target = Address.of_ip(main.remote.ip, port)
                pipe = await punch.meet(hole, target, self._switch.meters)
            remote = Endpoint(pipe.ip, pipe.port)
            if main.dialled:
                await self._request(main, await self._switch.upgrade(pipe, remote, main.peer))
            else:
                self._switch.nursery.start_soon(self._switch.accept, pipe, remote)

    async def _request(self, main: Connection, connection: Connection) -> None:
        with closing_on_error(connection):
            stream = await connection.open(PROTOCOL)
            is_accepted = await stream.read(1) == ACCEPTED
            bundle = self._bundles.get(main)
            if not (is_accepted and bundle and bundle.has_room):
                raise Closed("the lane is not wanted")
        connection.mark_linked(stream)
        bundle.add(Lane(connection, stream, self._switch.meters.from_links))

    async def _on_request(self, connection: Connection, stream: Stream) -> None:
        with closing(connection):
            main, bundle = self._bundle_of(connection.peer)
            is_fresh = connection.socket and not (connection.dialled or connection.linked.is_set())
            has_room = bundle.has_room and self._accepted_count < MAX_ACCEPTED_LANES
            if main.dialled or not (is_fresh and has_room):
                raise Closed("it asked for a lane that it may not have")
            stream.push(ACCEPTED)
            connection.mark_linked(stream)
            bundle.add(Lane(connection, stream, self._switch.meters.from_links))
            self._accepted_count += 1
            try:
                await trio.sleep(MIN_HOLD_S)
                connection.free_slot()
                await trio.sleep_forever()
            finally:
                self._accepted_count -= 1

    async def _answer_punch(self, main: Connection, stream: Stream) -> None:
        _, bundle = self._bundle_of(main.peer)
        if main.dialled or not main.remote.is_punched or main in self._punching:
            raise Closed("it asked for a hole punch out of turn")
        with ExitStack() as held:
            self._punching.add(main)
            held.callback(self._punching.remove, main)
            with trio.fail_after(STEP_TIMEOUT_S):
                ports = (await _read_ports(stream))[: MAX_LANES - bundle.open_count]
            holes = _open_holes(main, len(ports), held)
            stream.push(_pack(holes))
            await self._punch_all(main, holes, ports)
            await trio.sleep(MIN_HOLD_S)  # limits the rate of the dials that a peer can cause


def _open_holes(main: Connection, count: int, held: ExitStack) -> list[socket.socket]:
    return [punch.listen_anywhere(main.remote.ip, held) for _ in range(count)]


def _pack(holes: list[socket.socket]) -> bytes:
    """Asking a relay about each port would be slow, so we trust the NAT to keep it, as most do."""
    ports = [hole.getsockname()[1] for hole in holes]
    return _PORTS.pack(*ports, *[0] * (MAX_LANES - len(ports)))


async def _read_ports(stream: Stream) -> list[int]:
    return [port for port in _PORTS.unpack(await stream.read(_PORTS.size)) if port]
