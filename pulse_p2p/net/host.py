"""The host: everything that the rest of pulse-p2p sees of libp2p, in bytes and strings.

Leaving a libp2p host wraps the body's errors in exception groups and leaves its port listening.
Leaving this one does neither.
"""

import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace

import trio

from pulse_p2p.errors import Unavailable
from pulse_p2p.net import tcp
from pulse_p2p.net.addresses import Address, parse_address
from pulse_p2p.net.admission import MAX_INBOUND
from pulse_p2p.net.gossip import Gossip
from pulse_p2p.net.link import Link
from pulse_p2p.net.security import Identity
from pulse_p2p.net.switch import Switch


class Host:
    def __init__(
        self, switch: Switch, listeners: Sequence[socket.socket], announce: Sequence[Address]
    ) -> None:
        self.peer_id = switch.identity.peer_id
        self.links = switch.links
        self._switch = switch
        self._listeners = listeners
        self._announce = announce
        self._gossip = Gossip(switch)

    @property
    def addresses(self) -> list[str]:
        found = [*self._announce, *(a for s in self._listeners for a in tcp.reachable_at(s))]
        return list(dict.fromkeys(str(replace(a, peer=self.peer_id)) for a in found))

    async def dial(
        self, address: str, *, told_by: Link | None = None, told_by_ip: str | None = None
    ) -> None:
        target = parse_address(address, need_peer=True)
        assert target.peer is not None
        if self._switch.linked(target.peer):
            return
        try:
            with trio.fail_after(15):
                connection = await self._switch.connect(
                    target, told_by.ip if told_by else told_by_ip
                )
                await self._switch.request_link(connection)
        except Exception as error:
            raise Unavailable(f"cannot reach {target}: {error}") from error

    async def subscribe(self, topic: str, accept: Callable[[str, bytes], bool]) -> None:
        await self._gossip.subscribe(topic, accept)

    async def gossip(self, topic: str, data: bytes) -> None:
        await trio.lowlevel.checkpoint()
        self._gossip.publish(topic, data)


@asynccontextmanager
async def open_host(
    identity_seed: bytes,
    listen: Sequence[str],
    *,
    secret: bytes | None = None,
    announce: Sequence[str] = (),
    relay: bool = False,
) -> AsyncIterator[Host]:
    identity = Identity(identity_seed, secret)
    announced = [parse_address(text) for text in announce]
    failure: BaseException | None = None
    with ExitStack() as cleanup:
        listeners = [cleanup.enter_context(tcp.listen(parse_address(text))) for text in listen]
        async with trio.open_nursery() as nursery:
            switch = Switch(identity, nursery, MAX_INBOUND)
            cleanup.callback(switch.close)
            for listener in listeners:
                nursery.start_soon(switch.listen_forever, listener)
            try:
                yield Host(switch, listeners, announced)
            except BaseException as error:
                failure = error  # raised below, where the nursery cannot wrap it
            nursery.cancel_scope.cancel()
    if failure is not None:
        raise failure
