"""One host of test_nat.py, as a process: `relay LISTEN`, `called RELAY` or `caller CIRCUIT`.

The relay and the called print the address to use next. The caller prints what became of its link.
"""

import json
import os
import sys
from contextlib import suppress

import trio

from pulse_p2p.net import punch
from pulse_p2p.net.host import open_host
from pulse_p2p.net.link import LinkClosed
from pulse_p2p.protocols.records.addresses import peer_of


async def echo(link):
    with suppress(LinkClosed):
        while True:
            await link.send(await link.receive())


async def call(host, circuit):
    await host.dial(circuit)
    links = []
    with trio.move_on_after((punch.ROUNDS + 1) * punch.ROUND_S):
        async for link in host.links:
            if link.peer == peer_of(circuit):
                links.append(link)
                if not link.relayed:
                    break
    sent = os.urandom(500_000)
    await links[-1].send(sent)
    echoed = await links[-1].receive() == sent
    print(json.dumps({"links": [[link.relayed, link.ip] for link in links], "echoed": echoed}))


async def main(role, address):
    punch.ROUND_S = 2.0
    listen = [address] if role == "relay" else []
    async with open_host(os.urandom(32), listen, relay=role == "relay") as host:
        if role == "caller":
            await call(host, address)
            return
        if role == "called":
            await host.reserve(address)
        print(host.addresses[0], flush=True)
        with trio.move_on_after(120):
            async with trio.open_nursery() as nursery:
                async for link in host.links:
                    nursery.start_soon(echo, link)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
