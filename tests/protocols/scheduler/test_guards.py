"""One scheduler against a peer that breaks the rules."""

import math
import pickle
import random

import pytest

from pulse_p2p.protocols.messages.transfer import Cancel, Offer, Push, Take, Want, Withdraw
from pulse_p2p.protocols.scheduler import Scheduler, limits
from pulse_p2p.protocols.scheduler import events as ev
from tests.protocols.scheduler.wire import CHUNK_BYTES, ITEM, item_id, sent, share

ALL = b"\xff" * 8


def linked(*shares, **options):
    scheduler = Scheduler(random.Random(0), **options)
    for event in (*shares, ev.PeerUp("p", 0.01)):
        scheduler.handle(event, 0)
    return scheduler


def receive(scheduler, message, now=0, peer="p"):
    return scheduler.handle(ev.Received(peer, message), now)


def offences(actions):
    return [a.reason for a in actions if isinstance(a, ev.Disconnect) and a.offence]


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([Want(b"short", 0, ALL)], "cannot exist"),
        ([Want(ITEM, -1, ALL)], "cannot exist"),
        ([Want(ITEM, 0, b"\xff" * 129)], "longer than a page"),
        ([Take(ITEM, 0, ALL, b"\x01", 0)], "not made"),
        ([Want(ITEM, 0, ALL), Take(ITEM, 0, b"", ALL, 0)], "more than was offered"),
        ([Want(ITEM, 0, ALL), Take(ITEM, 0, b"", bytes(8) + b"\x01", 0)], "more than was offered"),
        ([Offer(ITEM, 0, b"", ALL, -5)], "offered nothing"),
        ([Offer(item_id(9), 0, b"", ALL, 1)] * 2, "before its last was answered"),
        ([Push(ITEM, 0, b"", b"\x01")], "not allowed to"),
        ([Cancel(ITEM, 0, ALL)] * (limits.MESSAGE_BURST + 1), "too many messages"),
    ],
)
def test_a_malformed_or_flooding_peer_is_dropped_once(messages, reason):
    scheduler = linked(share(64, full=True))
    actions = [action for message in messages * 2 for action in receive(scheduler, message)]
    (offence,) = offences(actions)
    assert reason in offence
    assert not any(isinstance(action, ev.Upload) for action in actions)


def test_a_chunk_that_was_not_asked_for_is_an_offence():
    actions = linked(share(64)).handle(ev.PartArrived("p", ITEM, 3, 100), 0)
    assert offences(actions) == ["sent a chunk that was not asked for"]


@pytest.mark.parametrize("cancelled", [False, True])
def test_an_endless_chunk_is_an_offence(cancelled):
    scheduler = linked(share(1))
    receive(scheduler, Offer(ITEM, 0, b"", b"\x01", 1))
    if cancelled:
        assert sent(scheduler.handle(ev.ChunkStored(None, ITEM, 0), 0), Cancel)
    part = ev.PartArrived("p", ITEM, 0, limits.MAX_CHUNK_BYTES // 2)
    verdicts = [offences(scheduler.handle(part, 0)) for _ in range(3)]
    assert verdicts == [[], [], ["sent a chunk without end"]]


def test_a_stranger_that_claims_everything_can_hold_up_only_a_few_chunks():
    (take,) = sent(receive(linked(share(64)), Offer(ITEM, 0, b"", ALL, 10**9)), Take)
    taken_bytes = int.from_bytes(take.taken).bit_count() * CHUNK_BYTES
    assert 0 < taken_bytes <= limits.FIRST_ALLOWANCE_BYTES


def test_a_silent_source_loses_its_chunks_then_its_link_but_is_no_offender():
    scheduler = linked(share(64))
    scheduler.handle(ev.PeerUp("other", 0.01), 0)
    receive(scheduler, Offer(ITEM, 0, b"", ALL, 4))
    receive(scheduler, Offer(ITEM, 0, b"", b"\x00" * 8 + b"\x01", 1), peer="other")
    timeline = []
    while (now := scheduler.deadline) < math.inf:
        timeline += [(now, action) for action in scheduler.handle(ev.Tick(), now)]
    wanted_at = next(at for at, a in timeline if a == ev.Send("other", Want(ITEM, 0, ALL)))
    assert wanted_at < 2 * limits.STALL_S
    assert timeline[-1][0] > limits.DEAD_S
    assert timeline[-1][1] == ev.Disconnect("p", "stopped sending", offence=False)


def test_slow_copies_of_a_block_do_not_call_for_ever_more_of_them():
    scheduler, peers = Scheduler(random.Random(0)), [f"{n}" for n in range(10)]
    for event in (*(ev.PeerUp(peer, 0.01) for peer in peers), share(1, chunk_bytes=1 << 20)):
        scheduler.handle(event, 0)
    ordered_at = []
    for now in range(30):
        scheduler.handle(ev.Tick(), now)
        for peer in peers:
            (take,) = sent(receive(scheduler, Offer(ITEM, 0, b"", b"\x01", 1), now, peer), Take)
            ordered_at += [now] if take.taken else []
    assert ordered_at == [0, 1, 6, 20]


def test_peers_that_never_answer_do_not_hold_the_uplink():
    scheduler = linked(share(64, full=True, origin=True))
    for number in range(20):
        scheduler.handle(ev.PeerUp(f"mute{number}", 0.01), 0)
        receive(scheduler, Want(ITEM, 0, ALL), peer=f"mute{number}")
    actions = receive(scheduler, Want(ITEM, 0, b"\x01"))
    while (now := scheduler.deadline) < math.inf:
        assert now < 5
        actions += scheduler.handle(ev.Tick(), now)
    assert "p" in [action.peer for action in actions]


def test_talk_of_unknown_items_takes_bounded_memory():
    scheduler, sizes = linked(), []
    for number in range(3000):
        assert not receive(scheduler, Want(item_id(number), 0, ALL), now=number)
        if number % 1000 == 999:
            sizes.append(len(pickle.dumps(scheduler)))
    assert len(set(sizes)) == 1


@pytest.mark.parametrize("seed", range(10))
def test_no_order_of_events_breaks_it(seed):
    rng, now = random.Random(seed), 0.0
    scheduler, up, offers = Scheduler(rng), set(), {}
    for _ in range(3000):
        peer, item, page = (
            rng.choice("abc"),
            item_id(rng.randrange(2)),
            rng.choice([0, 0, 1, 2**63]),
        )
        index, mask = rng.choice([0, 1, 2, 1024, -1, 2**40]), rng.randbytes(rng.choice([0, 1, 1]))
        event = ev.PeerUp(peer, rng.choice([0.01, 0.1]))
        if peer in up:
            asked = offers.get(peer, Want(item, page, mask))
            messages = [
                Want(item, page, mask),
                Offer(item, page, mask, b"\x07", 2),
                Take(asked.item, asked.page, mask, b"\x01", rng.choice([0, -(2**63), 2**64 - 1])),
                Cancel(item, page, mask),
                Withdraw(item, page, mask),
                Push(item, page, mask, b"\x02"),
            ]
            event = rng.choice(
                [
                    *(ev.Received(peer, message) for message in messages),
                    share(1030, item=item, held=frozenset({0, 1}), origin=rng.random() < 0.5),
                    share(1030, item=item, priority=rng.randrange(3), fetch=rng.random() < 0.8),
                    ev.Forget(item),
                    ev.PartArrived(peer, item, index, 100),
                    ev.ChunkStored(peer, item, index),
                    ev.ChunkLost(item, index),
                    ev.Uploaded(peer, item, index, rng.choice([0, 100])),
                    ev.Tick(),
                ]
            )
        up.add(peer)
        now += rng.expovariate(5)
        for action in scheduler.handle(event, now):
            assert action.peer in up  # the driver would find no link
            if isinstance(action, ev.Disconnect):
                up.remove(action.peer)
            elif isinstance(action, ev.Send) and isinstance(action.message, Offer):
                offers[action.peer] = action.message
        if isinstance(event, ev.Tick):
            assert scheduler.deadline > now  # or it would spin
