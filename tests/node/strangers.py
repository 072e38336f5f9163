"""A peer with a real host and the invite, which says whatever a test tells it to."""

import os

import trio

from pulse_p2p.net.host import open_host
from pulse_p2p.node.links import TOPIC
from pulse_p2p.protocols.messages.link import (
    WIRE_VERSION,
    GetPeers,
    Hello,
    Peers,
    Records,
    decode_message,
    encode_message,
)
from pulse_p2p.protocols.messages.transfer import Offer, Take
from pulse_p2p.protocols.trust import proofs
from tests.node.swarms import until
from tests.processes import PATIENCE_S


class Stranger:
    """Linked to one member. `as_seen` is that member's view of it."""

    def __init__(self, member, *, secret=None):
        self.member, self.run = member, member.node.home.run
        self.topic, self.gossiped = TOPIC, []
        self._secret, self._seed = secret, os.urandom(32)

    async def live(self, task_status):
        async with open_host(self._seed, [], secret=self._secret, hole_punch=False) as self.host:
            await self.host.subscribe(self.topic, lambda _, data: self.gossiped.append(data))
            task_status.started(self)
            await trio.sleep_forever()

    async def dial(self):
        await self.host.dial(self.member.address)
        self.link = await self.host.links.receive()
        return await self.expect(Hello)

    async def greet(self):
        proof = proofs.proof(self.run, self.host.peer_id, self.link.peer)
        await self.send(Hello(WIRE_VERSION, proof, True, False, ()))
        self.host.admit(self.link.peer)

    async def join(self):
        await self.dial()
        await self.greet()
        self.as_seen = await until(
            lambda: self.member.node.core.peers.linked.get(self.host.peer_id)
        )
        return self

    async def send(self, *messages):
        await self.link.send(*(m if isinstance(m, bytes) else encode_message(m) for m in messages))

    async def tell(self, *records):
        await self.send(Records([getattr(record, "raw", record) for record in records]))

    async def tell_and_wait(self, *records):
        """Returns once the member has judged them, since it reads messages in order."""
        await self.tell(*records)
        await self.send(GetPeers())
        await self.expect(Peers)

    async def gossip(self, data):
        await until(lambda: self.host._gossip.peer_topics.get(self.topic))
        await self.host.gossip(self.topic, data)

    async def expect(self, kind):
        with trio.fail_after(PATIENCE_S):
            while not isinstance(message := decode_message(await self.link.receive()), kind):
                pass
        return message

    async def get_asked_for(self, item):
        """Claim to hold an item's first chunk, until the member takes it."""
        while True:
            await self.send(Offer(item, 0, b"", b"\x01", 1))
            if (await self.expect(Take)).taken:
                return

    async def dropped(self):
        """The offence for which the member hung up."""
        await until(lambda: self.host.peer_id not in self.member.node.core.peers.linked)
        return self.as_seen.offence


async def meet(nursery, member, **options):
    return await (await nursery.start(Stranger(member, **options).live)).join()
