import pytest

from pulse_p2p.errors import Unavailable
from pulse_p2p.node import status
from pulse_p2p.observe.doctor import examine
from pulse_p2p.protocols.core import discovery
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from tests.node.swarms import publish, until
from tests.runs import Run


def mates(member):
    return set(member.node.core.peers.members)


def same_port(member):
    return (member.address.partition("/p2p/")[0],)


async def test_peers_meet_at_a_bootstrap_node_and_carry_on_without_it(tmp_path, start):
    bootstrap = await start("bootstrap", bootstrap=True)
    run = Run(tmp_path, bootstrap=[bootstrap.address])
    await publish(run)
    invite = Home(run.path).invite([])
    assert invite.addresses == (bootstrap.address,)
    publisher = await start("publisher")
    nodes = [await start(name, invite) for name in "abc"]
    for node in nodes:
        await node.holds(0)
        await until(lambda node=node: len(mates(node)) == 3)

    await bootstrap.stop()
    await nodes[0].stop()
    await publish(run)
    restarted = await start("a")  # on another port, with only its memory to go by
    await restarted.holds(1)
    await until(lambda: publisher.node.host.peer_id in mates(restarted))
    run.assert_exact(restarted.path)


async def test_a_bootstrap_node_keeps_runs_apart(tmp_path, start):
    bootstrap = await start("bootstrap", bootstrap=True)
    followers = []
    for name in ("one", "two"):
        run = Run(tmp_path, name=name, bootstrap=[bootstrap.address], seed=len(followers))
        await publish(run)
        await start(name)
        followers.append((run, await start(f"follower-{name}", Home(run.path).invite([]))))
    for run, follower in followers:
        await follower.holds(0)
        run.assert_exact(follower.path)
        assert len(follower.node.core.peers.linked) == 2


async def test_a_node_says_why_it_waits_and_joins_once_its_peer_is_up(tmp_path, start):
    await publish(Run(tmp_path))
    publisher = await start("publisher")
    invite, listen = publisher.invite, same_port(publisher)
    await publisher.stop()
    node = await start("node", invite)
    assert listen[0] in await node.says("Waiting for peers: cannot reach")
    await start("publisher", listen=listen)
    await node.holds(0)
    await node.says("Up to date at version 0. The publisher is online.")


async def test_a_node_that_cannot_be_dialled_downloads_and_uploads(tmp_path, start):
    run = Run(tmp_path)
    base = await publish(run)
    publisher = await start("publisher")
    hidden = await start("hidden", publisher.invite, listen=())
    await hidden.holds(0)
    await publisher.stop()
    await hidden.stop()

    newcomer = await start("newcomer", Home(run.path).invite([]))
    hidden = await start("hidden", newcomer.invite, listen=())
    await newcomer.holds(0)
    assert hidden.given_bytes > base.base_bytes
    assert hidden.summary().node.reachable is False


async def test_a_trainer_and_a_volunteer_that_cannot_be_dialled_meet_by_relay(tmp_path, start):
    bootstrap = await start("bootstrap", bootstrap=True)
    run = Run(tmp_path, bootstrap=[bootstrap.address])
    await publish(run, 2)
    publisher = await start("publisher", listen=())
    volunteer = await start("volunteer", Home(run.path).invite([]), listen=())
    await volunteer.holds(1)
    run.assert_exact(volunteer.path)
    assert all("p2p-circuit" in address for address in publisher.node.addresses)


async def test_missed_gossip_is_made_up_for_by_head_exchange(tmp_path, start, monkeypatch):
    async def lose(*_):
        pass

    monkeypatch.setattr("pulse_p2p.net.host.Host.gossip", lose)
    run = Run(tmp_path)
    await publish(run)
    first = await start("first", (await start("publisher")).invite)
    await first.holds(0)
    await publish(run, 3)
    await first.holds(3)
    run.assert_exact(first.path)


async def test_a_taken_port_is_refused_by_name_and_joins_nothing(tmp_path, start):
    await publish(Run(tmp_path))
    publisher = await start("publisher")
    with pytest.raises(Unavailable, match=str(publisher.node.port)):
        await start("node", publisher.invite, listen=same_port(publisher))
    assert not Home.has_run(tmp_path / "node")


async def test_the_publisher_sees_nodes_that_are_not_its_neighbours(tmp_path, start, monkeypatch):
    monkeypatch.setattr(discovery.Discovery, "introduced", lambda *_: None)  # keeps a line a line
    run = Run(tmp_path)
    await publish(run)
    publisher = await start("publisher")
    near = await start("near", publisher.invite, name="near", report=False)
    await near.holds(0)
    invite = type(near.invite)(near.invite.run, 0, (near.address,))
    far = await start("far", invite, name="Zoë's laptop")
    await far.holds(0)
    await publish(run)
    far.node.home.index.set(state.SERVED(0))

    def fleet_seen():
        entries = status.read(publisher.path / status.FLEET, list[status.FleetEntry]) or []
        return sorted((entry.name, entry.held, entry.served) for entry in entries)

    await until(lambda: fleet_seen() == [("", 1, None), ("Zoë's laptop", 1, 0)])
    assert mates(publisher) == {near.node.host.peer_id}


async def test_the_doctor_reports_a_dial_back(tmp_path, start):
    await publish(Run(tmp_path), 3)
    node = await start("node", (await start("publisher")).invite)
    await until(lambda: node.summary().node.reachable and node.summary().lag == 0)
    findings = {f.check: f for f in examine(Home(node.path), node.summary())}
    assert f"127.0.0.1, TCP port {node.node.port}" in findings["reach"].detail
    assert [findings[check].verdict for check in ("link", "disk")] == ["ok"] * 2
