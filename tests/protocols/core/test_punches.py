"""A node behind NAT wants direct links, and leaves the relay to those who need it."""

from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.core.discovery import EXPLORE_S, FEW_LINKS, HOPELESS_PUNCHES
from pulse_p2p.protocols.messages.link import Head, Here
from pulse_p2p.protocols.policy.relaying import PUNCH_S
from pulse_p2p.protocols.scheduler.limits import TARGET_PEERS
from tests.protocols.core.harness import address_of, id_of, ip_of
from tests.protocols.core.test_peers import dropped, new_node

HIDDEN = {id_of(number): number for number in range(100, 160)}


def circuit_of(number):
    return f"{address_of(999)}/p2p-circuit/p2p/{id_of(number)}"


def link(node, number, *, relayed, dialled=True):
    node.tell(events.LinkDown(id_of(number)))
    node.tell(events.LinkUp(id_of(number), ip_of(number), dialled, relayed, 0.01))
    node.greet(number)
    node.hear(number, Here((circuit_of(number),)))


def behind_nat(reachable_count):
    node = new_node(remembered=[([circuit_of(number)], "::1", 2) for number in HIDDEN.values()])
    for number in range(1, reachable_count + 1):
        node.link(number, dialled=True)
        node.hear(number, Here((address_of(number),)))
    return node


def answer_dials(node, seconds, punches=lambda _: False):
    """Each dial gets a relayed link, and some a direct one. Returns whom it dialled."""
    numbers = []
    for _ in range(seconds):
        for errand in node.take(events.Dial):
            numbers.append(number := HIDDEN[errand.peer])
            link(node, number, relayed=True)
            node.tell(events.Dialled(errand.peer, circuit_of(number)))
            if punches(number):
                link(node, number, relayed=False)
        node.wait(1)
    return numbers


def relayed_count(node):
    return sum(peer.relayed for peer in node.core.peers.members.values())


def test_failed_punches_are_replaced_until_the_direct_links_are_enough():
    node = behind_nat(2)
    dialled = answer_dials(node, 60, lambda number: number % 10 < 7)
    assert len(dialled) == len(set(dialled)) > TARGET_PEERS
    assert (len(node.core.peers.members), relayed_count(node)) == (TARGET_PEERS, 0)


def test_a_node_whose_punches_all_fail_tries_only_now_and_then():
    node = behind_nat(FEW_LINKS)
    assert HOPELESS_PUNCHES <= len(answer_dials(node, 60)) <= TARGET_PEERS
    assert relayed_count(node) == 0
    assert 0 < len(answer_dials(node, int(EXPLORE_S))) <= FEW_LINKS


def test_a_node_with_few_direct_links_makes_up_the_rest_through_the_relay():
    node = behind_nat(3)
    answer_dials(node, 60)
    assert relayed_count(node) == FEW_LINKS - 3
    assert not answer_dials(node, 50)
    assert node.sent(Head)[-1][1].links == 3  # so that a full peer keeps a place for it


def test_an_island_keeps_its_relayed_links_to_the_rest():
    node = behind_nat(0)
    for neighbour in range(1, FEW_LINKS + 2):
        link(node, neighbour, relayed=False)
    answer_dials(node, 60)
    assert relayed_count(node) == FEW_LINKS


def test_a_relayed_link_stays_if_the_peer_dialled_it_or_work_relies_on_it():
    node = behind_nat(TARGET_PEERS)
    for number in (100, 101, 102):
        link(node, number, relayed=True, dialled=number != 100)
    node.tell(events.KeepLink(id_of(101), True))
    node.wait(PUNCH_S - 1)
    assert dropped(node) == []
    node.wait(2)
    assert dropped(node) == [id_of(102)]
