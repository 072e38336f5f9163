"""A stranger on loopback, who knows only a node's address, learns nothing of an open run."""

import os
from contextlib import suppress

import msgspec
import pytest
import trio
from libp2p.identity.identify.pb.identify_pb2 import Identify
from starlette.testclient import TestClient

from pulse_p2p.net import identify, mesh
from pulse_p2p.net.negotiation import read_message
from pulse_p2p.net.pipe import Closed
from pulse_p2p.observe.dashboard.app import dashboard_app
from pulse_p2p.observe.metrics import metrics_app
from pulse_p2p.owner import grants, guests
from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.messages import link
from pulse_p2p.protocols.messages.notice import NOTICE_PROTOCOL
from pulse_p2p.rollouts.core.messages import WORK_PROTOCOL
from pulse_p2p.store.home import Home
from tests.net.hosts import bare_link, bare_switch, drain
from tests.node.swarms import publish, until
from tests.rollouts.swarms import Swarm
from tests.runs import Run

ROLE_PROTOCOL = "/pulse-p2p/any-role/1.0.0"
GATED = [mesh.PROTOCOL, NOTICE_PROTOCOL, ROLE_PROTOCOL]


class Role:
    """It serves a protocol as a gateway does, and checks nothing itself."""

    max_inbound = None

    def __init__(self):
        self.served = []

    async def run(self, node):
        async def serve(channel):
            self.served.append(channel.peer)
            await channel.send(b"a job")

        node.host.serve(ROLE_PROTOCOL, serve)


def framed(message):
    return len(frame := link.encode_message(message)).to_bytes(4) + frame


@pytest.mark.parametrize("bootstrap", [False, True], ids=["a volunteer", "a seeding bootstrap"])
async def test_a_stranger_gets_no_record_peer_gossip_notice_or_job(tmp_path, start, bootstrap):
    run, role = Run(tmp_path, weights=2000), Role()
    head = await publish(run)
    publisher = await start("publisher")
    grants.delegate(Home(run.path), bytes(32))
    invite = guests.invite(Home(run.path), "ann")  # its claim names the run too
    target = await start("target", invite, role=role, bootstrap=bootstrap)
    await target.holds(0)
    heard, opened = {}, []

    async def record(protocol, stream):
        with suppress(Closed):
            while True:
                heard[protocol] += await stream.pull()

    async def note_stream(_, stream):
        opened.append(stream)

    async with bare_switch() as switch:
        switch.handlers |= dict.fromkeys(GATED, note_stream)
        connection, link_stream = await bare_link(switch, target.node.host)
        hello = link.decode_message(
            await link_stream.read(int.from_bytes(await link_stream.read(4)))
        )
        async with connection.exchange(identify.PROTOCOL) as stream:
            identity = await read_message(stream, Identify)
        streams = {protocol: await connection.open(protocol) for protocol in GATED}
        for protocol, stream in (streams | {"link": link_stream}).items():
            heard[protocol] = b""
            switch.nursery.start_soon(record, protocol, stream)
        await publish(run)  # while it has yet to greet
        await target.holds(1)
        reflected = msgspec.structs.replace(hello, bootstrap=True)
        asks = link.Head(None, None, None, False, None), link.GetManifests(head.digest, 1)
        link_stream.push(b"".join(map(framed, (reflected, *asks, link.GetPeers(hello.proof)))))
        answers = [link.Here(target.node.addresses), link.Peers([])] if bootstrap else []
        if bootstrap:
            await until(lambda: heard["link"].endswith(framed(answers[-1])))
            await publish(run)
            await target.holds(2)
        else:
            await connection.closed.wait()
        assert heard == dict.fromkeys(GATED, b"") | {"link": b"".join(map(framed, answers))}

    assert (opened, role.served, set(GATED) & set(identity.protocols)) == ([], [], set())
    said = framed(hello) + identity.SerializeToString()
    assert invite.run not in said and invite.run.hex().encode() not in said
    assert (hello.addresses, hello.claims) == ((), [])
    with trio.fail_after(10):  # the invite is all that the stranger lacked
        channel = await publisher.node.host.open_channel(target.node.host.peer_id, ROLE_PROTOCOL)
        assert await channel.receive() == b"a job"


async def test_a_real_gateway_gives_a_stranger_nothing_while_work_waits(nursery, tmp_path):
    swarm = Swarm(nursery, tmp_path)
    gateway = await swarm.open_gateway()
    asked = []

    async def ask():
        asked.append(await swarm.post())

    nursery.start_soon(ask)
    async with bare_switch() as switch:
        connection, link_stream = await bare_link(switch, gateway.node.host)
        streams = [await connection.open(each) for each in (WORK_PROTOCOL, NOTICE_PROTOCOL)]
        await swarm.add("ann")
        await until(lambda: asked)
        assert len(swarm.present) == 1
        link_stream.push(framed(link.Hello(link.WIRE_VERSION, bytes(32), True, False, ())))
        assert [await drain(stream) for stream in streams] == [b"", b""]
        assert swarm.invite.run not in await drain(link_stream)
    assert asked[0].status_code == 200


async def test_a_greeting_admits_only_the_link_that_brought_it(tmp_path, start):
    await publish(Run(tmp_path, weights=2000))
    node, seed = (await start("publisher")).node, os.urandom(32)
    async with bare_switch(seed) as first, bare_switch(seed) as second:
        peer, adopt = first.identity.peer_id, node.host._switch._adopt
        await bare_link(first, node.host)
        await until(lambda: peer in node.core.peers.greeting)

        def adopt_as_the_old_link_is_admitted(connection, stream):
            adopt(connection, stream)
            node.driver.performers[events.Admit](events.Admit(peer))

        node.host._switch._adopt = adopt_as_the_old_link_is_admitted
        await bare_link(second, node.host)
        assert (node.host.linked_peers(), node.host.admitted_peers()) == ([peer], [])


async def test_a_shared_bootstrap_node_is_never_told_the_run(tmp_path, start):
    bootstrap, received = await start("bootstrap", bootstrap=True), []
    tell = bootstrap.node.driver.tell
    bootstrap.node.driver.tell = lambda event: received.append(event) or tell(event)
    run = Run(tmp_path, weights=2000, bootstrap=[bootstrap.address])
    await publish(run)
    await start("publisher", listen=())
    invite = guests.invite(Home(run.path), "ann")
    volunteer = await start("volunteer", invite)
    await volunteer.holds(0)
    await until(lambda: Home(run.path).guests.named)

    messages = [event.message for event in received if hasattr(event, "message")]
    assert len([message for message in messages if isinstance(message, link.Hello)]) >= 2
    assert invite.run not in b"".join(map(link.encode_message, messages))
    assert bootstrap.node.host._gossip.peer_topics == {}
    assert bootstrap.node.host.admitted_peers() == []


async def test_no_page_of_the_dashboard_or_the_metrics_gives_away_the_run(tmp_path, start):
    await publish(Run(tmp_path, weights=2000))
    publisher = await start("publisher")
    volunteer = await start("volunteer", publisher.invite)
    await volunteer.holds(0)
    paths = {
        dashboard_app: ["/overview.json", "/history.json"],
        metrics_app: ["/metrics", "/health"],
    }
    for member in (publisher, volunteer):
        for app in paths:
            client = TestClient(app(member.path), base_url="http://127.0.0.1")
            for path in paths[app]:
                page = await trio.to_thread.run_sync(client.get, path)
                assert page.status_code in (200, 503)
                assert member.invite.run.hex()[:17] not in page.text and "pulse:" not in page.text
