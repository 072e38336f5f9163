"""One of our hosts, for `scripts.check.kubo`. It takes orders and prints events, as JSON lines.

If it is given addresses to listen on, it is also a relay.
"""

import json
import logging
import os
import sys

import trio

from pulse_p2p.errors import PulseError
from pulse_p2p.net.host import Host, open_host
from pulse_p2p.net.identify import observed_by
from pulse_p2p.net.switch import ACCEPTED


def emit(event: str, **facts: object) -> None:
    print(json.dumps({"event": event, **facts}), flush=True)


class Verbs:
    def __init__(self, host: Host, nursery: trio.Nursery) -> None:
        self._host, self._nursery, self._streams = host, nursery, []
        self.dial, self.reserve = host.dial, host.reserve

    async def report_links(self) -> None:
        async for link in self._host.links:
            self._host.admit(link.peer)
            emit("link", peer=link.peer, relayed=link.relayed, ip=link.ip)

    async def observed_ip(self, peer: str) -> str:
        return (await observed_by(self._host._switch.linked(peer))).host

    async def gossip(self, data: str) -> None:
        await self._host.gossip("topic", data.encode())

    async def hold_streams(self) -> int:
        """Returns a loopback port at which kubo can have each link stream accepted."""

        async def accept(stream: trio.SocketStream) -> None:
            await stream.send_all(ACCEPTED)
            await trio.sleep_forever()

        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await self._nursery.start(trio.serve_listeners, accept, listeners)
        return listeners[0].socket.getsockname()[1]

    async def open_stream(self, port: str) -> None:
        """Makes kubo open the link stream that it forwards from this loopback port."""
        self._streams.append(await trio.open_tcp_stream("127.0.0.1", int(port)))


def heard(forwarder: str, data: bytes) -> bool:
    emit("gossip", forwarder=forwarder, data=data.decode())
    return True


async def main(*listen: str) -> None:
    async with (
        open_host(os.urandom(32), listen, relay=bool(listen)) as host,
        trio.open_nursery() as nursery,
    ):
        verbs = Verbs(host, nursery)
        nursery.start_soon(verbs.report_links)
        await host.subscribe("topic", heard)
        emit("ready", peer=host.peer_id, addresses=host.addresses)
        async for line in trio.wrap_file(sys.stdin):
            order, result, error = json.loads(line), None, None
            try:
                result = await getattr(verbs, order["verb"])(*order["arguments"])
            except PulseError as failure:
                error = str(failure)
            emit("done", number=order["number"], result=result, error=error)


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("pulse_p2p").setLevel(logging.DEBUG)
    trio.run(main, *sys.argv[1:])
