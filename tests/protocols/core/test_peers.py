"""Whom a node links to, believes about its own address, and sends away."""

import pytest

from pulse_p2p.protocols.core import contacts, events, peers
from pulse_p2p.protocols.core.discovery import EXPLORE_S
from pulse_p2p.protocols.messages.link import (
    DialBack,
    DialedBack,
    GetPeers,
    Head,
    Hello,
    Here,
    Peers,
)
from pulse_p2p.protocols.scheduler.limits import MAX_PEERS, TARGET_PEERS
from tests.protocols.core.harness import Harness, address_of, id_of, ip_of
from tests.protocols.runs import PaperRun

PLACES = MAX_PEERS - TARGET_PEERS // 2  # for peers that dial us
OURS = address_of(0)


def new_node(**options):
    return Harness(PaperRun().follower(), **options)


def dropped(node):
    return [action.peer for action in node.take(events.Disconnect)]


def full_node(links, ip=None):
    node = new_node()
    for number in range(1, PLACES + 1):
        node.link(number, ip=ip)
        node.hear(number, Head(0, None, None, False, None, links(number)))
    return node


@pytest.mark.parametrize(("newcomer_links", "leaves"), [(0, 7), (8, 7), (9, 500)])
def test_a_full_node_evicts_the_member_with_the_most_links(newcomer_links, leaves):
    node = full_node(lambda number: 10 if number == 7 else 5)
    node.link(500, links=newcomer_links)
    assert dropped(node) == [id_of(leaves)]


def test_no_member_is_evicted_from_its_last_few_links():
    node = full_node(lambda _: peers.SAFE_LINKS)
    node.link(500)
    assert (dropped(node), node.sent(Hello)[-1][1].swarm) == ([], False)
    node.wait(peers.GUEST_S + 1)
    assert dropped(node) == [id_of(500)]


def test_a_crowded_subnet_loses_its_newest_member_but_never_a_kept_one():
    node = full_node(lambda _: 1, ip=ip_of(999))
    node.tell(events.KeepLink(id_of(PLACES), True))
    node.link(500)
    assert dropped(node) == [id_of(PLACES - 1)]


def test_a_kept_guest_stays_until_it_is_let_go():
    node = new_node()
    node.link(1, swarm=False)
    node.tell(events.KeepLink(id_of(1), True))
    node.wait(100)
    node.tell(events.KeepLink(id_of(1), False))
    node.wait(peers.GUEST_S - 1)
    assert dropped(node) == []
    node.wait(3)
    assert dropped(node) == [id_of(1)]


def test_a_crowded_bootstrap_node_sends_its_oldest_guests_away(monkeypatch):
    monkeypatch.setattr(peers, "MAX_GUESTS", 2)
    node = new_node(bootstrap=True)
    for number in (1, 2, 3):
        node.link(number, swarm=False)
    assert dropped(node) == [id_of(1)]


def test_a_silent_link_is_closed_without_a_ban():
    node = new_node()
    node.link(1)
    node.silent.add(id_of(1))
    node.wait(peers.SILENCE_S + 2)
    assert node.take(events.Disconnect) == [events.Disconnect(id_of(1), "", False)]


@pytest.mark.parametrize("change", ["sleep", "address"])
def test_after_a_change_of_network_dead_links_are_replaced_within_seconds(change):
    node = new_node(named=[address_of(1), address_of(3)], conditions={"addresses": (OURS,)})
    for _ in range(10):
        node.wait(10)
        for errand in node.take(events.Dial):
            node.tell(events.Done(errand, "no answer"))
    node.link(1)
    node.link(2)
    node.silent.add(id_of(1))
    node.unix_offset_s += 3600 * (change == "sleep")
    node.set(addresses=(OURS if change == "sleep" else OURS.replace("::1", "::2"),))
    node.wait(peers.PING_S + 3)
    assert node.take(events.Disconnect) == [events.Disconnect(id_of(1), "", False)]
    assert {errand.peer for errand in node.take(events.Dial)} == {id_of(1), id_of(3)}
    assert (OURS in node.core.peers.addresses) == (change == "sleep")
    assert change == "sleep" or node.sent(Here)[-1][1].addresses == node.conditions.addresses


def test_what_a_peer_tells_us_is_bounded_and_dialled_only_on_its_word():
    node = new_node(named=[address_of(1)])
    node.link(1, dialled=True)
    node.tell(events.Dialled(id_of(1), address_of(1)))
    node.log.clear()
    node.hear(1, Peers([(address_of(999),)]))
    for batch in range(1, 12):
        node.wait(60)
        assert node.sent(GetPeers)
        node.hear(1, Peers([(address_of(32 * batch + n),) for n in range(32)]))
    dials = node.take(events.Dial)
    assert {ip for errand in dials for ip in errand.addresses.values()} == {ip_of(1)}
    assert len(dials) == 8  # at once
    assert len(node.core.contacts.known) == contacts.MAX_CONTACTS
    assert node.core.contacts.named_address(id_of(1))


def test_callers_and_hearsay_never_displace_peers_that_answered():
    book = contacts.Contacts("me", [], [([address_of(0)], "::1", contacts.Standing.ANSWERED)])
    for number in range(1, 300):
        book.learn([(address_of(number),)], "::1", contacts.Standing(number % 2))
    assert book.remembered()[0][0] == [address_of(0)]
    assert len(book.known) == contacts.MAX_CONTACTS


def test_a_node_with_enough_peers_still_looks_for_a_new_one_now_and_then():
    node = new_node(remembered=[([address_of(500)], "::1", 2)])
    for number in range(1, TARGET_PEERS + 2):
        node.link(number, dialled=True)
    node.tell(events.Done(*node.take(events.Dial), "no answer"))
    node.wait(EXPLORE_S - 1)
    assert node.take(events.Dial) == []
    node.wait(2)
    assert (len(node.take(events.Dial)), len(dropped(node))) == (1, 1)


SEEN = DialedBack("192.0.2.7", True)


def test_one_strangers_word_on_our_address_is_not_believed():
    node = new_node(port=4001)
    for number, answer in enumerate([DialedBack("192.0.2.66", True), SEEN, SEEN], 1):
        assert (node.core.reachability.verdict, node.core.peers.addresses) == (None, ())
        node.link(number, dialled=True)
        assert node.sent(DialBack) == [(id_of(number), DialBack(4001))]
        node.hear(number, answer)
    assert node.core.peers.addresses == (f"/ip4/192.0.2.7/tcp/4001/p2p/{id_of(0)}",)


def test_peers_of_one_public_subnet_are_one_witness():
    node = new_node(port=4001)
    for number in (1, 2):
        node.link(number, dialled=True, ip=f"192.88.98.{number}")
        node.hear(number, SEEN)
    assert (len(node.sent(DialBack)), node.core.reachability.verdict) == (1, None)


def test_a_named_peer_is_believed_until_every_link_is_lost():
    node = new_node(port=4001, named=[address_of(1)])
    node.link(1, dialled=True)
    node.hear(1, SEEN)
    assert node.core.reachability.verdict == SEEN
    node.tell(events.LinkDown(id_of(1)))
    assert (node.core.reachability.verdict, node.core.peers.addresses) == (None, ())


def test_a_failed_reservation_is_tried_again_with_growing_waits():
    node = new_node(named=[address_of(1)])
    node.link(1, dialled=True, bootstrap=True)
    tries = []
    for _ in range(20):
        for errand in node.take(events.Reserve):
            tries.append(node.time)
            node.tell(events.Done(errand, "refused" if len(tries) < 4 else None))
        node.wait(1)
    assert tries == [0, 2, 6, 14]


def test_only_a_node_that_cannot_be_reached_reserves_and_at_two_relays():
    def reservations(reached):
        node = new_node(port=4001, named=[address_of(number) for number in (1, 2, 3)])
        for number in (1, 2, 3):
            node.link(number, dialled=True, bootstrap=True)
        node.hear(1, DialedBack("192.0.2.7", reached))
        node.wait(60)
        return len(node.take(events.Reserve))

    assert (reservations(True), reservations(False)) == (0, 2)


def test_a_named_stock_relay_gets_a_reservation_and_another_when_that_is_lost():
    node = new_node(named=[address_of(1)])
    for number in (1, 2):
        node.tell(events.StockHost(id_of(number), ip_of(number)))
    assert node.take(events.Reserve) == [errand := events.Reserve(id_of(1), address_of(1))]
    node.set(addresses=(f"{address_of(1)}/p2p-circuit/p2p/{id_of(0)}",))
    node.tell(events.StockHost(id_of(1), ip_of(1)))
    node.wait(60)
    assert node.take(events.Reserve) == []
    node.set(addresses=())
    node.wait(3)
    assert node.take(events.Reserve) == [errand]


def test_a_stock_relays_refusal_of_a_link_does_not_hide_why_a_peer_is_unreachable():
    node = new_node(named=[address_of(1), address_of(2)])
    node.tell(events.StockHost(id_of(1), ip_of(1)))
    for number, error in ((2, "no hole"), (1, "only a relay")):
        node.tell(events.Done(events.Dial(id_of(number), {}), error))
    assert node.core.discovery.last_failure == "no hole"
