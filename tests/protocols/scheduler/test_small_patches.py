"""What saves round trips: pushing new chunks, and leaving the last ones to near peers."""

import random

import pytest

from pulse_p2p.protocols.messages.transfer import PUSHES_PER_WANT, Offer, Push, Take, Want
from pulse_p2p.protocols.scheduler import Scheduler, limits, masks
from pulse_p2p.protocols.scheduler import events as ev
from tests.protocols.scheduler.test_guards import ALL, offences, receive
from tests.protocols.scheduler.wire import CHUNK_BYTES, ITEM, sent, share

FAR = ev.PeerUp("far", 0.2)


def fetching(*links, chunks=64, **options):
    scheduler = Scheduler(random.Random(0), **options)
    for event in (*links, share(chunks)):
        scheduler.handle(event, 0)
    return scheduler


def pushed_to(scheduler, index):
    actions = scheduler.handle(ev.ChunkStored(None, ITEM, index), 0)
    peers = [action.peer for action in actions if sent([action], Push)]
    assert [action.peer for action in actions if isinstance(action, ev.Upload)] == peers
    return peers


def test_a_new_chunk_is_pushed_only_to_far_direct_peers_that_asked():
    links = [FAR, ev.PeerUp("near", 0.001)]
    links.append(ev.PeerUp("relayed", 0.2, relayed=True))
    scheduler = fetching(*links, ev.PeerUp("silent", 0.2))
    for link in links:
        receive(scheduler, Want(ITEM, 0, ALL), peer=link.peer)
    assert pushed_to(scheduler, 0) == ["far"]
    receive(scheduler, Want(ITEM, 0, b"\xf0"), peer="near")
    assert pushed_to(scheduler, 1) == []  # the near peer has it, so it is not new


@pytest.mark.parametrize(("upload", "size_bytes"), [(True, limits.PUSH_BYTES), (False, 0)])
def test_a_node_pushes_little_of_a_page_and_to_its_furthest_peers(upload, size_bytes):
    links = [ev.PeerUp(f"{n:02}", 0.1 + n / 100) for n in range(20)]
    scheduler = fetching(*links, upload=upload)
    for link in links:
        receive(scheduler, Want(ITEM, 0, ALL), peer=link.peer)
    peers = [peer for index in range(5) for peer in pushed_to(scheduler, index)]
    assert peers == [link.peer for link in links[::-1][: size_bytes // CHUNK_BYTES]]


def test_a_pushed_chunk_is_taken_from_nobody_else():
    scheduler = fetching(FAR, ev.PeerUp("p", 0.2))
    receive(scheduler, Push(ITEM, 0, b"", b"\x01"), peer="far")
    (take,) = sent(receive(scheduler, Offer(ITEM, 0, b"", b"\x03", 2)), Take)
    assert take.taken == b"\x02"


@pytest.mark.parametrize("meanwhile", [ev.ChunkStored(None, ITEM, 0), ev.Forget(ITEM)])
def test_a_push_that_comes_too_late_is_no_offence_but_one_too_many_is(meanwhile):
    scheduler = fetching(FAR)
    scheduler.handle(meanwhile, 0)
    for _ in range(PUSHES_PER_WANT):
        assert not offences(receive(scheduler, Push(ITEM, 0, b"", b"\x01"), peer="far"))
        assert not offences(scheduler.handle(ev.PartArrived("far", ITEM, 0, CHUNK_BYTES), 0))
    assert offences(receive(scheduler, Push(ITEM, 0, b"", b"\x01"), peer="far"))


@pytest.mark.parametrize(
    ("chunks", "at", "count"),
    [(4, 0.1, 0), (4, 0.35, 1), (30, 0.1, 1)],
    ids=["it is about to finish", "it has stopped offering", "it is too slow for what is left"],
)
def test_the_last_chunks_are_left_to_a_quicker_peer(chunks, at, count):
    scheduler = fetching(FAR, ev.PeerUp("p", 0.02), chunks=chunks)
    scheduler.handle(ev.ChunkStored(None, ITEM, 0), 0)
    receive(scheduler, Offer(ITEM, 0, b"", b"\x07", 1))
    (take,) = sent(receive(scheduler, Offer(ITEM, 0, b"", b"\x07", 4), at, "far"), Take)
    assert masks.unpack(take.taken).bit_count() == count


def test_a_peer_whose_flow_is_cold_is_relied_on_for_one_chunk_of_a_patch():
    scheduler = fetching(FAR)

    def take_and_store(at):
        (take,) = sent(receive(scheduler, Offer(ITEM, 0, b"", ALL, 2), at, "far"), Take)
        indices = list(masks.bits(masks.unpack(take.taken)))
        for index in indices:
            scheduler.handle(ev.PartArrived("far", ITEM, index, CHUNK_BYTES), at)
            scheduler.handle(ev.ChunkStored("far", ITEM, index), at)
        return len(indices)

    assert [take_and_store(at) for at in (0, 0.2, 0.3 + limits.COLD_AFTER_S)] == [1, 2, 1]
