"""Real nodes that send their chunks over lanes, and at the governor's pace."""

import gc

import pytest
import trio

from pulse_p2p.node import status
from pulse_p2p.node.sender import Sender
from pulse_p2p.protocols.core import events, uplink
from pulse_p2p.protocols.messages.link import WantLanes
from pulse_p2p.protocols.policy.governor import MAX_TARGET_S
from pulse_p2p.protocols.records.addresses import Scope
from tests import processes
from tests.node.swarms import publish, until
from tests.runs import Run


@pytest.fixture
async def pair(tmp_path, start, monkeypatch):
    """Loopback loses nothing and has no router, so the test supplies both verdicts."""
    monkeypatch.setattr(uplink, "scope_of", lambda _: Scope.PUBLIC)
    run = Run(tmp_path, weights=400_000)
    await publish(run)
    publisher = await start("publisher")
    volunteer = await start("volunteer", publisher.invite, listen=())
    await volunteer.holds(0)
    publisher.node.driver.performers[events.Send](
        events.Send(volunteer.node.host.peer_id, WantLanes(4))
    )
    await until(lambda: publisher.node.core.lanes.count(volunteer.node.host.peer_id) == 4)
    return run, publisher, volunteer


def watch_parts(member):
    parts, tell = [], member.node.driver.tell

    def note(event):
        if isinstance(event, events.PartSent):
            parts.append((member.node.driver.now(), event))
        return tell(event)

    member.node.driver.tell = note
    return parts


async def test_a_version_arrives_whole_over_lanes_and_no_faster_than_the_governor_allows(pair):
    run, publisher, volunteer = pair
    governor, parts = publisher.node.core.uplink.governor, watch_parts(publisher)
    governor._set_rate(bytes_per_s := 50_000)
    governor._share_bytes_per_s = bytes_per_s
    governor.measured = lambda *_: None
    await publish(run)
    await volunteer.holds(1)
    run.assert_exact(volunteer.path)
    assert len(parts) > 3 and all(part.is_on_lane for _, part in parts)
    sent_bytes = sum(part.size_bytes for _, part in parts[:-1])
    assert sent_bytes / bytes_per_s < parts[-1][0] - parts[0][0] + MAX_TARGET_S


async def test_status_and_doctor_say_that_lanes_and_the_governor_are_at_work(pair):
    _, publisher, _ = pair

    def said(command):
        return " ".join(processes.run(command, "--home", publisher.path).stdout.split())

    governor = publisher.node.core.uplink.governor
    governor.is_starting, governor.bytes_per_s = False, 1e6
    await until(lambda: status.read(publisher.path / status.LIVE, status.Live).pace_bytes_per_s)
    for command in ("status", "doctor"):
        text = await trio.to_thread.run_sync(said, command)
        assert "4 more connections to 1 peer" in text and "paced at 8" in text


async def test_a_link_that_has_ended_leaves_no_lane_behind(pair, start):
    _, publisher, volunteer = pair
    lanes = publisher.node.host._lanes
    await volunteer.stop()
    await until(lambda: not lanes._accepted_count and not publisher.node.core.peers.linked)
    assert not publisher.node.traffic.meters.closers
    await (await start("next", publisher.invite, listen=())).holds(0)
    await until(lambda: gc.collect() is not None and len(lanes._bundles) == 1, patience_s=10)


async def test_a_lane_that_breaks_with_a_part_in_it_only_delays_the_version(pair, monkeypatch):
    run, publisher, volunteer = pair
    send, broken = Sender.send, []

    async def send_and_break(self, upload, envelope):
        if not broken:
            broken.append(await self._bundle.next_clear())
            broken[0].socket.push = lambda _: broken[0].socket.close()
        await send(self, upload, envelope)

    monkeypatch.setattr(Sender, "send", send_and_break)
    await publish(run)
    await volunteer.holds(1)
    run.assert_exact(volunteer.path)
    assert broken[0].is_used
    assert not publisher.node.core.peers.is_banned(volunteer.node.host.peer_id)
    assert not volunteer.node.core.peers.is_banned(publisher.node.host.peer_id)
