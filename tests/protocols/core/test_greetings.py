"""Only a peer that proves that it has the invite learns anything of a run."""

import msgspec
import pytest

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.messages import link
from pulse_p2p.protocols.messages.link import WIRE_VERSION, GetPeers, Hello, Here, Peers
from pulse_p2p.protocols.trust.proofs import meeting, proof
from tests.protocols.core.harness import address_of, id_of, ip_of, key_of
from tests.protocols.core.test_peers import OURS, new_node
from tests.protocols.runs import PaperRun

RUN, OTHER_RUN = PaperRun().id, bytes(range(32))
US, PEER = id_of(0), id_of(2)


def link_up(node, number, *, dialled=False):
    node.tell(events.LinkUp(id_of(number), ip_of(number), dialled, False, 0.01))


def introduced(node, number, name=None):
    node.hear(number, GetPeers(name))
    return [address for (address,) in node.sent(Peers)[-1][1].contacts]


@pytest.mark.parametrize("says_bootstrap", [False, True])
@pytest.mark.parametrize(
    "shown",
    [
        None,
        proof(OTHER_RUN, PEER, US),
        proof(RUN, US, PEER),
        proof(RUN, id_of(3), US),
        proof(RUN, id_of(3), PEER),
        proof(RUN, PEER, id_of(3)),
        meeting(RUN, US),
    ],
    ids=["none", "another run's", "ours", "a member's", "one sent to it", "to another", "a name"],
)
def test_a_caller_without_its_own_proof_gets_only_a_bare_greeting(shown, says_bootstrap):
    node = new_node(tickets=[key_of(100)], conditions={"addresses": (OURS,)})
    link_up(node, 2)
    node.set(addresses=(OURS, OURS.replace("/tcp/1/", "/tcp/2/")))
    node.greet(2, proof=shown, bootstrap=says_bootstrap)
    assert node.sent(link.Message) == [
        (PEER, Hello(WIRE_VERSION, proof(RUN, US, PEER), True, False, ()))
    ]
    assert node.take(events.Admit | events.Disconnect) == [events.Disconnect(PEER, "", False)]


def test_a_caller_with_a_proof_is_admitted_and_told_our_addresses():
    node = new_node(conditions={"addresses": (OURS,)}, software="1.2.3")
    link_up(node, 2)
    node.greet(2, software="4.5.6")
    assert node.take(events.Admit) == [events.Admit(PEER)]
    assert node.sent(Here) == [(PEER, Here((OURS,)))]
    assert node.sent(Hello)[0][1].software == "1.2.3"
    assert node.core.peers.members[PEER].hello.software == "4.5.6"


def test_a_bootstrap_node_that_we_dial_learns_only_a_name_that_is_its_own():
    node = new_node(tickets=[key_of(100)])
    node.link(1)
    node.hear(1, Here((address_of(1),)))
    node.log.clear()
    node.link(2, dialled=True, bootstrap=True)
    node.hear(2, link.Head(None, None, None, False, None))
    node.hear(2, GetPeers(meeting(RUN, PEER)))
    _, *rest = [message for peer, message in node.sent(link.Message) if peer == PEER]
    assert rest == [GetPeers(meeting(RUN, PEER)), Peers([])]
    assert not node.take(events.Admit | events.Disconnect)


def test_a_bootstrap_node_introduces_only_those_that_give_one_name_or_have_its_own_invite():
    node, name = new_node(bootstrap=True), meeting(OTHER_RUN, US)
    for number in range(1, 8):
        link_up(node, number)
        node.greet(number, addresses=(address_of(number),), **{"proof": None} if number > 2 else {})
    assert introduced(node, 1, name) == [address_of(2)]
    assert introduced(node, 3, name) == []
    assert introduced(node, 4, name) == [address_of(3)]
    assert introduced(node, 5, meeting(OTHER_RUN, id_of(9))) == []
    assert introduced(node, 6) == introduced(node, 7, meeting(RUN, US)) == []
    assert [action.peer for action in node.take(events.Admit)] == [id_of(1), id_of(2)]


def test_a_node_says_when_the_peer_that_it_dialled_is_of_another_run():
    node = new_node()
    link_up(node, 2, dialled=True)
    node.greet(2, proof=proof(OTHER_RUN, PEER, US))
    assert "does not follow the run" in node.core.discovery.last_failure


@pytest.mark.parametrize(
    ("fields", "side"),
    [
        ([1, RUN, True, False, [], 0, [], 3], "that peer"),
        ([1, None, False, True, [], 0, None], "that peer"),
        ([WIRE_VERSION + 1, proof(RUN, PEER, US), True, False, []], "this node"),
        ([WIRE_VERSION + 1, {"another": "shape"}], "this node"),
    ],
)
def test_a_peer_on_another_protocol_is_no_offender_and_the_older_side_is_named(fields, side):
    node = new_node()
    for _ in range(20):
        link_up(node, 2, dialled=True)
        node.hear(2, link.decode_message(msgspec.msgpack.encode([0, *fields])))
    assert node.take(events.Admit | events.Disconnect) == [events.Disconnect(PEER, "", False)] * 20
    warnings = [warning.text for warning in node.take(events.Warn)]
    assert warnings == [node.core.discovery.last_failure] * 3
    assert warnings[0].endswith(f"upgrade pulse-p2p on {side}")


def test_a_malformed_greeting_of_our_own_protocol_is_refused():
    with pytest.raises(BadInput, match="malformed"):
        link.decode_message(msgspec.msgpack.encode([0, WIRE_VERSION, {"another": "shape"}]))
