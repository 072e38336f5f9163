"""Well-formed messages and records with each field at its extremes, through running nodes."""

import logging

import msgspec
import pytest
import trio
from msgspec import inspect

from pulse_p2p.net.link import LinkClosed
from pulse_p2p.node import status
from pulse_p2p.protocols.messages import link
from pulse_p2p.protocols.records.signed import Heartbeat, Report, sign
from pulse_p2p.store.home import Home
from tests.commands import cli
from tests.node.strangers import meet
from tests.node.swarms import publish, until
from tests.protocols import signers
from tests.protocols.extremes import extremes, well_formed
from tests.runs import Run


def frame_of(message):
    link.decode_message(frame := link.encode_message(message))
    return frame


@pytest.fixture
async def swarm(tmp_path, start, caplog):
    run = Run(tmp_path, weights=2000)
    await publish(run, 2)
    publisher = await start("publisher")
    follower = await start("follower", publisher.invite)
    await follower.holds(1)
    yield run, publisher, follower
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


async def send_each(nursery, member, frames):
    """Each frame is read by the member, from a new stranger whenever the last was dropped."""
    stranger = None
    for frame in frames:
        stranger = stranger or await meet(nursery, member)
        try:
            await stranger.send(frame, link.GetManifests(bytes(32), 1))
            while (await stranger.expect(link.Records)).records:
                pass
        except LinkClosed:
            stranger = None


async def assert_commands_work(*members):
    for member in members:
        for command in ("status", "peers", "log"):
            printed = await trio.to_thread.run_sync(cli, command, "--home", member.path)
            assert "\x1b" not in printed


async def test_no_value_in_a_message_harms_a_node(swarm, nursery):
    run, publisher, _ = swarm
    head = Home(run.path).ledger.head
    usual = {"item": head.patch.item, "digest": head.digest, "ip": "::1", "run": head.run}
    frames = []
    for kind in inspect.type_info(link.Message).types:
        values = {f.name: usual.get(f.name, extremes(f.type)[0]) for f in kind.fields}
        frames += well_formed(frame_of, kind.cls(**values))
    assert len(frames) > 100
    await send_each(nursery, publisher, dict.fromkeys(frames))
    await assert_commands_work(publisher)
    await swarm[2].holds((await publish(run)).version)


async def test_no_value_in_a_heartbeat_or_report_harms_a_node(swarm, nursery):
    run, publisher, follower = swarm
    home, key = Home(run.path), signers.STRANGER
    times = iter(range(home.ledger.head.time_ms + 10**6, 10**14))

    def signed(record, key):
        time_ms = next(times) if record.time_ms == 1 else record.time_ms
        return sign(msgspec.structs.replace(record, time_ms=time_ms), key)

    report = Report(run=home.run, epoch=0, time_ms=1, node=bytes(key.verify_key))
    reports = well_formed(lambda r: link.Reported(signed(r, key).raw, 1), report)
    await send_each(nursery, publisher, sorted(reports, key=lambda m: b"\x1b" in m.report))
    await until(lambda: len(status.known_peers(publisher.path)) > 1)
    heartbeat = Heartbeat(run=home.run, epoch=0, time_ms=1)
    beats = well_formed(lambda beat: signed(beat, home.publishing_key()), heartbeat)
    frames = [link.Records([beat.raw]) for beat in sorted(beats, key=lambda b: b.time_ms)]
    for member in (publisher, follower):
        await send_each(nursery, member, frames)
        assert member.node.home.ledger.heartbeat.time_ms == 10**14 - 1
    await assert_commands_work(publisher, follower)
    await follower.holds((await publish(run)).version)
