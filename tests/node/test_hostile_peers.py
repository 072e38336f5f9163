"""Real nodes against a peer that lies, stalls and floods. tests/net/ covers the layers below."""

import logging
import socket
from contextlib import suppress

import msgspec
import pytest

from pulse_p2p.net import tcp
from pulse_p2p.net.link import LinkClosed
from pulse_p2p.protocols.core import peers
from pulse_p2p.protocols.messages import link
from pulse_p2p.protocols.messages.link import (
    Fork,
    GetManifests,
    Head,
    Part,
    Records,
    encode_message,
)
from pulse_p2p.protocols.messages.transfer import Offer, Take, Want, Withdraw
from pulse_p2p.protocols.records.signed import Heartbeat, sign
from pulse_p2p.protocols.scheduler import limits
from pulse_p2p.store.home import Home, now_ms
from tests.node.strangers import Stranger, meet
from tests.node.swarms import publish, until
from tests.protocols import signers
from tests.runs import Run


class Scene:
    """A run of three versions, and a newcomer that has so far met only a stranger."""

    async def set_up(self, tmp_path, start, nursery):
        self.run, self._start = Run(tmp_path, weights=2000), start
        self.manifests = [await publish(self.run) for _ in range(3)]
        self.home = Home(self.run.path)
        self.epoch, self.key = self.home.ledger.epoch, self.home.publishing_key()
        self.victim = await start("victim", self.home.invite([]))
        self.ledger = self.victim.node.home.ledger
        self.stranger = await meet(nursery, self.victim)
        await self.stranger.tell(self.epoch)
        await until(lambda: self.ledger.epoch)
        return self

    def forged(self, record, **changes):
        return sign(msgspec.structs.replace(record, **changes), signers.STRANGER).raw

    def heartbeat(self, age_s=0):
        beat = Heartbeat(run=self.home.run, epoch=0, time_ms=now_ms() - 1000 * age_s)
        return sign(beat, self.key)

    async def owe_a_chunk(self):
        """The stranger is honest until it is asked for the base's index, which is returned."""
        await self.stranger.tell(*reversed(self.manifests))
        blob = self.home.blob(self.manifests[0].base_index)
        await self.stranger.get_asked_for(blob.id)
        return blob

    async def assert_recovers(self):
        publisher = await self._start("publisher")
        await self.victim.node.host.dial(publisher.address)
        await self.victim.holds(2)
        self.run.assert_exact(self.victim.path)
        assert Home(self.victim.path).ledger.records == self.home.ledger.records


@pytest.fixture
async def scene(tmp_path, start, nursery, caplog):
    yield await Scene().set_up(tmp_path, start, nursery)
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


async def test_forged_and_foreign_records_cost_their_sender_its_link(scene, nursery):
    first, second, _ = scene.manifests
    lies = [
        (Records([scene.forged(first)]), "manifest has a bad signature"),
        (Records([first.raw[:-1] + bytes([first.raw[-1] ^ 1])]), "manifest has a bad signature"),
        (Records([scene.forged(scene.epoch, epoch=1)]), "epoch record has a bad signature"),
        (Records([scene.forged(scene.heartbeat())]), "heartbeat has a bad signature"),
        (Records([signers.Publisher().extend(1)[0].raw]), "another run"),
        (Records([b"PULSEMAN\x01" + bytes(100)]), "malformed"),
        (Records([first.raw + bytes(50_000)]), "over 48 KiB"),
        (Fork(first.raw, scene.forged(first, step=1)), "bad signature"),
        (Fork(first.raw, second.raw), "shows none"),
        (Fork(first.raw, first.raw), "shows none"),
        (Fork(scene.heartbeat(1).raw, scene.heartbeat().raw), "shows none"),
        (link.Reported(signers.report().raw, 0), "not a report of this run"),
        (link.Reported(signers.report(scene.home.run, scene.key).raw, 0), "bad signature"),
    ]
    for lie, cause in lies:
        stranger = await meet(nursery, scene.victim)
        await stranger.send(lie)
        assert cause in await stranger.dropped()
    assert (list(scene.ledger.records), scene.ledger.heartbeat) == ([scene.epoch.digest], None)
    await scene.assert_recovers()


async def test_malformed_messages_cost_their_sender_its_link(scene, nursery):
    pack = msgspec.msgpack.encode
    frames = [b"", b"\xc1", b"\x91" * 100_000, b"\x92\x0a\xdd\xff\xff\xff\xff", pack({"a": 1})]
    frames += [pack([10, [b""] * 33]), pack([9, bytes(32), 33]), pack([1, ["/\x1b[2J"]])]
    frames += [Want(b"short", 0, b""), Want(bytes(16), -1, b""), Want(bytes(16), 0, bytes(129))]
    frames += [Take(bytes(16), 0, b"", b"\x01", 0), Offer(bytes(16), 0, b"", b"", 1)]
    for frame in frames:
        stranger = await meet(nursery, scene.victim)
        await stranger.send(frame)
        assert (await stranger.dropped()).isprintable()
    await scene.assert_recovers()


async def test_an_offender_is_not_let_back_in(scene):
    await scene.stranger.send(b"\xc1")
    await scene.stranger.dropped()
    with pytest.raises(LinkClosed):
        await scene.stranger.expect(link.Hello)
    await until(lambda: not scene.stranger.host._switch.linked(scene.victim.node.host.peer_id))
    with pytest.raises(Exception, match=r"ended|cannot reach"):
        await scene.stranger.dial()


async def test_messages_and_records_from_a_later_release_are_no_offence(scene):
    await scene.stranger.send(msgspec.msgpack.encode([99, "new"]))
    await scene.stranger.tell(b"PULSEMAN\x02" + bytes(100))
    await scene.victim.says("upgrade pulse-p2p")
    await scene.assert_recovers()
    assert scene.stranger.host.peer_id in scene.victim.node.core.peers.members


async def test_replayed_and_reordered_manifests_give_the_same_line(scene):
    first, second, third = scene.manifests
    await scene.stranger.tell(third, first, third, scene.epoch, second, second, first)
    await until(lambda: list(scene.ledger.line.values()) == scene.manifests)
    await scene.assert_recovers()
    assert scene.victim.held == [0, 1, 2]


async def test_an_old_head_lasts_only_until_an_honest_peer_is_met(scene):
    old = scene.manifests[0]
    await scene.stranger.tell(old)
    await until(lambda: scene.ledger.head == old)
    await scene.assert_recovers()
    await scene.stranger.tell(old)
    await scene.stranger.send(Head(0, 0, old.digest, False, 0))
    while scene.manifests[2].raw not in (await scene.stranger.expect(Records)).records:
        pass
    assert scene.ledger.head == scene.manifests[2]


async def test_a_claim_to_be_ahead_or_forked_changes_nothing(scene):
    await scene.stranger.send(Head(2**62, 2**62, bytes(32), True, 2**62))
    await scene.assert_recovers()
    assert (scene.victim.summary().newest, scene.victim.summary().forked_at) == (2, None)


async def test_a_heartbeat_tells_an_idle_publisher_from_being_cut_off(scene):
    await scene.victim.says("Nothing heard from the publisher")
    await scene.stranger.tell(scene.heartbeat(age_s=7200))  # true, but replayed
    assert "2 h" in await scene.victim.says("down or cut off")
    await scene.assert_recovers()
    await scene.victim.says("Up to date at version 2. The publisher is online")


async def test_only_true_and_latest_gossip_is_passed_on_and_only_once(scene, nursery):
    listener, (old, _, head) = await meet(nursery, scene.victim), scene.manifests
    await until(lambda: len(scene.victim.node.host._gossip.peer_topics.get(listener.topic, ())) > 1)
    news, last = (encode_message(Records([r.raw])) for r in (head, scene.heartbeat()))
    padded = msgspec.msgpack.encode([10, [head.raw], bytes(1000)])
    for data in (padded, news, news, encode_message(Records([old.raw])), last):
        await scene.stranger.gossip(data)
    for data in (b"\xc1", encode_message(Records([scene.forged(head, step=1)]))):
        forger = await meet(nursery, scene.victim)
        await forger.gossip(data)
        assert await forger.dropped()
    await until(lambda: {news, last} <= set(listener.gossiped))
    assert sorted(listener.gossiped) == sorted([news, last])


def padded(envelope):
    """The right bytes, in a zstd frame that starts with a thousand empty blocks."""
    raw = envelope[2:]
    frame = b"\x28\xb5\x2f\xfd\xa0" + len(raw).to_bytes(4, "little") + bytes(3000)
    return b"\x01\x01" + frame + (8 * len(raw) + 1).to_bytes(3, "little") + raw


BAD_CHUNKS = {
    "wrong": (lambda item, good: [Part(item, 0, True, good[:-1] + b"?")], "does not match"),
    "short": (lambda item, good: [Part(item, 0, True, good[:-1])], "does not match"),
    "padded": (lambda item, good: [Part(item, 0, True, padded(good))], "does not match"),
    "endless": (
        lambda item, good: [Part(item, 0, False, bytes(1 << 16), n << 16) for n in range(20)],
        "too long",
    ),
    "empty": (lambda item, good: [Part(item, 0, False, b"")], "mixed up"),
    "unasked": (lambda item, good: [Part(item, 1, True, good)], "not asked for"),
}


@pytest.mark.parametrize("kind", BAD_CHUNKS)
async def test_a_bad_chunk_is_never_stored_and_costs_its_sender_its_link(scene, kind):
    blob, (parts, cause) = await scene.owe_a_chunk(), BAD_CHUNKS[kind]
    await scene.stranger.send(*parts(blob.id, blob.read(0)))
    assert cause in await scene.stranger.dropped()
    assert not any(scene.victim.node.home.items.iterdir())
    await scene.assert_recovers()


async def test_a_false_claim_to_hold_a_chunk_only_delays_it(scene):
    await scene.stranger.send(Withdraw((await scene.owe_a_chunk()).id, 0, b"\x01"))
    await scene.assert_recovers()


async def test_a_chunk_that_stalls_is_taken_from_someone_else(scene):
    blob = await scene.owe_a_chunk()
    await scene.stranger.send(Part(blob.id, 0, False, blob.read(0)[:9]))
    await scene.assert_recovers()


async def test_a_peer_that_stays_stalled_is_dropped(scene, monkeypatch):
    monkeypatch.setattr(limits, "DEAD_S", 0.2)
    await scene.owe_a_chunk()
    await scene.stranger.dropped()


async def test_a_peer_that_never_says_hello_is_dropped(scene, nursery, monkeypatch):
    monkeypatch.setattr(peers, "HELLO_S", 0.2)
    silent = await nursery.start(Stranger(scene.victim).live)
    await silent.dial()
    with pytest.raises(LinkClosed):
        await silent.expect(Head)


async def test_a_flood_of_requests_costs_its_sender_its_link(scene, nursery):
    await scene.assert_recovers()
    head = scene.manifests[2]
    floods = [link.GetPeers(), GetManifests(head.digest, 32), Records([head.raw] * 32)]
    floods += [Head(None, None, None, False, None), Want(bytes(16), 0, b"\x01"), b"\x91\x63"]
    for request in floods:
        stranger = await meet(nursery, scene.victim)
        with suppress(LinkClosed):
            await stranger.send(*[request] * (20_000 if isinstance(request, Want) else 2000))
        assert "too many messages" in await stranger.dropped()


async def test_a_peer_that_asks_and_never_reads_is_dropped(scene):
    large = {"time_ms": 5, "version": 3, "previous": scene.manifests[2].digest}
    fields = msgspec.msgpack.decode(scene.manifests[2].raw[9:-64]) | large | {"x": bytes(45_000)}
    body = b"PULSEMAN\x01" + msgspec.msgpack.encode(fields)
    await scene.stranger.tell(body + scene.key.sign(body).signature)
    head = await until(lambda: scene.ledger.head)
    await scene.stranger.send(*[GetManifests(head.digest, 1)] * 300)
    assert "does not read" in await scene.stranger.dropped()


async def test_many_identities_from_one_address_make_way_for_others(scene, nursery, monkeypatch):
    def bound(*arguments, real=tcp._new_socket, **options):
        (sock := real(*arguments, **options)).bind(("127.0.9.1", 0))
        return sock

    with socket.socket() as sock:
        try:
            sock.bind(("127.0.9.1", 0))
        except OSError:
            pytest.skip("this machine has a single loopback address")
    monkeypatch.setattr(peers, "MAX_PEERS", peers.TARGET_PEERS // 2 + 5)  # five may dial in
    with monkeypatch.context() as crowd_side:
        crowd_side.setattr(tcp, "_new_socket", bound)
        crowd = [await nursery.start(Stranger(scene.victim).live) for _ in range(8)]
        assert all([(await sybil.dial()).swarm for sybil in crowd])
    for sybil in crowd:  # every one was offered a place, before any took one
        await sybil.greet()
    members = scene.victim.node.core.peers.members
    await until(
        lambda: sum(sybil.host._switch.linked(sybil.link.peer) is None for sybil in crowd) == 4
    )
    assert len(members) == 5
    honest = await meet(nursery, scene.victim)
    assert (honest.host.peer_id in members, len(members)) == (True, 5)
    await scene.assert_recovers()
