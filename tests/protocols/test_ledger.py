"""The trust rules, one threat a test."""

import random

import msgspec
import pytest

from pulse_p2p.errors import BadInput, NewerFormat
from pulse_p2p.protocols.records.metainfo import MAX_CHUNKS, Metainfo
from pulse_p2p.protocols.records.signed import MAX_BASE_INDEX_BYTES, parse
from pulse_p2p.protocols.trust.ledger import Ledger
from tests.protocols.signers import OWNER, RUN, STRANGER, Publisher


def told(*records, ledger=None):
    ledger = ledger or Ledger(RUN)
    for record in records:
        ledger.offer(record.raw)
    return ledger


def line(ledger):
    return list(ledger.line.values())


@pytest.fixture
def publisher():
    return Publisher()


def test_manifests_in_any_order_and_repeated_end_as_one_line(publisher):
    manifests, rng = publisher.extend(6), random.Random(0)
    for _ in range(10):
        ledger = told(publisher.epoch, *rng.choices(manifests, k=8), manifests[-1])
        while gap := ledger.gap:
            assert ledger.offer(manifests[gap.version].raw)
        assert (line(ledger), ledger.fork) == (manifests, None)


def test_an_old_manifest_is_taken_only_where_a_newer_one_names_it(publisher):
    manifests = publisher.extend(6)
    ledger = told(publisher.epoch, manifests[5], manifests[2])
    assert line(ledger) == manifests[5:]
    ledger.floor = 4
    assert line(told(manifests[4], manifests[3], ledger=ledger)) == manifests[4:]


def test_every_flipped_bit_of_a_manifest_is_refused_or_ignored(publisher):
    ledger, raw = told(publisher.epoch), publisher.extend(1)[0].raw
    for bit in range(8 * len(raw)):
        try:
            assert not ledger.offer((int.from_bytes(raw) ^ 1 << bit).to_bytes(len(raw)))
        except (BadInput, NewerFormat):
            continue
    assert ledger.head is None


def test_a_stranger_cannot_respell_a_signature_to_fake_a_fork(publisher):
    manifest, order = publisher.extend(1)[0], 2**252 + 27742317777372353535851937790883648493
    scalar = int.from_bytes(manifest.raw[-32:], "little") + order
    with pytest.raises(BadInput, match="bad signature"):
        told(publisher.epoch, manifest).offer(manifest.raw[:-32] + scalar.to_bytes(32, "little"))


def test_each_key_signs_only_its_own_kind_of_record(publisher):
    ledger, beat = told(publisher.epoch), publisher.heartbeat().raw
    body = Publisher(1).epoch.raw[:-64]
    for raw in (
        publisher.sign_after(None, key=OWNER).raw,
        body + publisher.key.sign(body).signature,
        beat.replace(b"PULSEHBT", b"PULSEEPO"),
        Publisher(1, owner=STRANGER).epoch.raw,
    ):
        with pytest.raises(BadInput):
            ledger.offer(raw)


def test_a_higher_epoch_revokes_all_that_follows_its_cut(publisher):
    manifests = publisher.extend(5)
    successor = publisher.rotate(after=manifests[2])
    ledger = told(publisher.epoch, *manifests, successor.epoch)
    assert line(ledger) == manifests[:3]
    told(publisher.epoch, *publisher.extend(2), publisher.heartbeat(), ledger=ledger)
    assert (line(ledger), ledger.heartbeat) == (manifests[:3], None)
    assert line(told(*(new := successor.extend(1)), ledger=ledger)) == manifests[:3] + new


def test_a_newcomer_reaches_earlier_epochs_by_hash_alone(publisher):
    manifests = publisher.extend(3)
    rival = publisher.sign_after(manifests[1], step=1)
    ledger = told(publisher.rotate(after=manifests[2]).epoch, rival, *reversed(manifests))
    assert (line(ledger), ledger.fork) == (manifests, None)


def test_an_epoch_cannot_start_from_anywhere_but_its_cut(publisher):
    manifests = publisher.extend(3)
    successor = publisher.rotate(after=manifests[1])
    for parent in (manifests[0], publisher.sign_after(manifests[0], step=1)):
        with pytest.raises(BadInput, match="start of its epoch"):
            told(successor.epoch, successor.sign_after(parent))


def test_a_newer_invite_stops_a_home_from_following_its_old_epoch(publisher):
    ledger = told(publisher.epoch, *publisher.extend(1))
    ledger.lowest_epoch = 2
    told(*publisher.extend(1), Publisher(1).epoch, ledger=ledger)
    assert (ledger.epoch, ledger.head.version) == (publisher.epoch, 0)


def test_a_fork_is_kept_as_proof_and_stops_the_head(publisher):
    manifests = publisher.extend(3)
    rival = publisher.sign_after(manifests[1], step=1)
    ledger = told(publisher.epoch, *manifests, rival, *publisher.extend(1))
    assert (ledger.fork, line(ledger)) == ((manifests[2], rival), manifests)
    assert told(publisher.epoch).offer_fork(manifests[2].raw, rival.raw)
    told(publisher.rotate(after=rival).epoch, ledger=ledger)
    assert (ledger.fork, line(ledger)) == (None, [*manifests[:2], rival])


def test_a_longer_rival_branch_does_not_win(publisher):
    ours = publisher.extend(3)
    publisher.head = ours[1]
    theirs = publisher.extend(4, step=1)
    ledger = told(publisher.epoch, *ours, *reversed(theirs))
    assert (ledger.fork, line(ledger), ledger.gap) == ((ours[2], theirs[0]), ours, None)


def test_the_proof_of_an_old_fork_takes_away_nothing_that_is_held(publisher):
    manifests = publisher.extend(4)
    ledger = told(publisher.epoch, *manifests[2:])
    ledger.offer_fork(publisher.sign_after(manifests[0], step=1).raw, manifests[1].raw)
    assert ledger.fork and line(ledger) == manifests[1:]


def test_a_fork_in_a_revoked_epoch_halts_nobody(publisher):
    first, second = publisher.extend(2)
    ledger = told(publisher.rotate(after=second).epoch, second, first)
    assert ledger.offer_fork(second.raw, publisher.sign_after(first, step=1).raw) == []
    assert ledger.fork is None


def test_a_thief_cannot_hand_us_a_proof_that_honest_peers_would_refuse(publisher):
    manifests = publisher.extend(2)
    unsigned = publisher.sign_after(manifests[0], key=STRANGER)
    ledger = told(publisher.epoch, *manifests, publisher.sign_after(unsigned))
    with pytest.raises(BadInput, match="bad signature"):
        ledger.offer(unsigned.raw)
    assert ledger.fork is None


def test_a_manifest_that_skips_versions_links_to_nothing(publisher):
    manifests = publisher.extend(2)
    ledger = told(
        publisher.epoch, *manifests, skipper := publisher.sign_after(manifests[0], version=7)
    )
    assert ledger.ancestry(ledger.head) == [skipper]


def test_an_epoch_that_is_repaired_late_finds_its_manifests(publisher):
    ledger, manifests = Ledger(RUN), publisher.extend(2)
    for manifest in manifests:
        ledger.admit(manifest)
    assert line(told(publisher.epoch, ledger=ledger)) == manifests


def test_a_replayed_heartbeat_is_not_news(publisher):
    old, new = publisher.heartbeat(1), publisher.heartbeat(2)
    ledger = told(publisher.epoch, new)
    assert (ledger.offer(old.raw), ledger.offer(new.raw), ledger.heartbeat) == (None, None, new)


def test_filling_a_long_history_costs_steps_in_proportion_to_it(publisher, monkeypatch):
    manifests, steps = publisher.extend(300), []
    before = Ledger._before
    monkeypatch.setattr(Ledger, "_before", lambda *arguments: steps.append(1) or before(*arguments))
    assert told(publisher.epoch, *reversed(manifests)).gap is None
    assert len(steps) < 5 * len(manifests)


def test_unknown_fields_are_signed_but_ignored(publisher):
    raw = publisher.extend(1)[0].raw
    body = raw[:9] + msgspec.msgpack.encode(msgspec.msgpack.decode(raw[9:-64]) | {"later": [1]})
    manifest = told(publisher.epoch).offer(body + publisher.key.sign(body).signature)
    assert manifest.weights_id == parse(raw).weights_id and manifest.digest != parse(raw).digest


def listed(size_bytes, chunk_bytes=1 << 18):
    count = -(-size_bytes // chunk_bytes)
    return Metainfo(
        size_bytes, chunk_bytes, listed(32 * count) if count > 512 else bytes(32 * count)
    )


def test_a_manifest_cannot_promise_more_than_the_limits(publisher):
    assert len(listed(MAX_CHUNKS << 18).layers()) == 3
    with pytest.raises(ValueError, match="chunks"):
        listed((MAX_CHUNKS << 18) + 1)
    publisher.sign_after(None, base_index=listed(MAX_BASE_INDEX_BYTES))
    with pytest.raises(ValueError, match="over 640 MiB"):
        publisher.sign_after(None, base_index=listed(MAX_BASE_INDEX_BYTES + 1))
    with pytest.raises(BadInput, match="malformed"):
        publisher.sign_after(publisher.extend(1)[0], version=2**62 + 1)
