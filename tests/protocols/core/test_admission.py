import pytest
from msgspec.structs import replace

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.core import events
from pulse_p2p.protocols.core.admission import CLAIM_AGAIN_S
from pulse_p2p.protocols.messages.link import Claimed, Listed
from pulse_p2p.protocols.records.signed import (
    MAX_INVITEES,
    MAX_TIME_MS,
    Claim,
    GuestList,
    Invitee,
    sign,
)
from pulse_p2p.protocols.trust import guestlist
from tests.protocols.core.harness import Harness, address_of, id_of, ip_of, key_of
from tests.protocols.runs import PaperRun

TICKET, COMMON = 100, 101


def public(number):
    return bytes(key_of(number).verify_key)


class Rig:
    """Node 0 of a private run, with the publisher as peer 1."""

    def __init__(self, private=True, **config):
        self.run, self.time_ms = PaperRun(), 0
        tickets = [key_of(COMMON)]
        self.node = Harness(self.run.follower(), private=private, tickets=tickets, **config)
        self.link(1)

    def claim(self, node, ticket, by=None):
        claim = Claim(run=self.run.id, epoch=0, time_ms=0, ticket=public(ticket), node=public(node))
        return sign(claim, key_of(by or ticket))

    def link(self, number, *claims):
        self.node.tell(events.LinkUp(id_of(number), ip_of(number), False, False, 0.01))
        self.node.greet(number, claims=[claim.raw for claim in claims])
        return self.is_member(number)

    def is_member(self, number):
        return id_of(number) in self.node.core.peers.members

    def guests(self, *invitees):
        self.time_ms += 1
        keys = {"publisher": public(1), "common": public(COMMON)}
        return GuestList(run=self.run.id, epoch=0, time_ms=self.time_ms, invitees=invitees, **keys)

    def tell(self, guests, key=None, source=1):
        raw = sign(guests, key or self.run.key).raw
        self.node.hear(source, Listed(self.run.inventory.ledger.epoch.raw, raw))


@pytest.fixture
def rig():
    return Rig()


def test_a_private_run_admits_only_listed_nodes_and_holders_of_a_plain_invite(rig):
    rig.tell(rig.guests(Invitee("ann", public(TICKET), public(2))))
    assert rig.link(2) and rig.link(3, rig.claim(3, COMMON))
    assert not rig.link(4, rig.claim(4, TICKET))  # it is ann's
    assert not rig.link(5, rig.claim(3, COMMON))
    assert not rig.link(6, rig.claim(6, COMMON, by=6))


def test_a_private_run_shares_gossip_and_work_only_with_those_that_its_list_admits(rig):
    rig.tell(rig.guests(Invitee("eve", public(TICKET), public(2), revoked=True)))
    rig.link(2)
    rig.link(3, rig.claim(3, COMMON))
    assert [action.peer for action in rig.node.take(events.Admit)] == [id_of(1), id_of(3)]


def test_a_public_run_stays_open():
    rig = Rig(private=False)
    rig.tell(rig.guests(Invitee("eve", public(TICKET), public(2), revoked=True)))
    assert rig.link(2) and rig.link(3)


def test_a_revocation_is_passed_on_and_cannot_be_replayed_or_forged_away(rig):
    eve = Invitee("eve", public(TICKET), public(2))
    rig.tell(before := rig.guests(eve))
    assert rig.link(2) and rig.link(3, rig.claim(3, COMMON))
    rig.node.sent(Listed)
    rig.tell(rig.guests(replace(eve, revoked=True)))
    assert id_of(3) in dict(rig.node.sent(Listed)) and not rig.is_member(2)
    rig.link(2)
    rig.tell(before, source=2)
    rig.tell(rig.guests(eve), key_of(2), source=2)
    rig.node.tell(events.LinkDown(id_of(2)))
    assert not rig.link(2)


def test_a_claim_is_pressed_until_it_is_bound_and_then_the_claimant_links_again(rig):
    rig.tell(guests := rig.guests(Invitee("ann", public(TICKET))))
    claim = rig.claim(2, TICKET)
    assert not rig.link(2, claim)
    rig.node.wait(CLAIM_AGAIN_S + 1)
    assert rig.node.sent(Claimed) == [(id_of(1), Claimed(claim.raw))] * 2
    guests = guestlist.bound(guests, [claim, rig.claim(3, TICKET)], 0)
    rig.tell(rig.guests(*guests.invitees))
    assert guests.named == {public(2)} and id_of(2) not in rig.node.core.peers.linked
    assert rig.link(2, claim)


def test_an_invite_binds_only_before_it_expires(rig):
    guests, claim = rig.guests(Invitee("ann", public(TICKET), expires_ms=5)), rig.claim(2, TICKET)
    assert [guestlist.would_bind(guests, claim, now_ms) for now_ms in (5, 6)] == [True, False]


def test_the_longest_list_fits_a_record_and_a_revocation_makes_room(rig):
    key = public(2)
    full = rig.guests(*(Invitee(f"{n:032}", key, key, MAX_TIME_MS) for n in range(MAX_INVITEES)))
    sign(full, rig.run.key)
    with pytest.raises(BadInput, match="revoke one first"):
        guestlist.invited(full, Invitee("ann", key), 0)
    guests = guestlist.invited(guestlist.revoked(full, f"{7:032}"), Invitee("ann", key), 0)
    assert len(guests.invitees) == MAX_INVITEES


def test_a_node_that_is_shut_out_seldom_dials_until_it_is_let_in():
    numbers = {id_of(number): number for number in range(2, 42)}
    rig = Rig(remembered=[([address_of(n)], ip_of(n), 2) for n in numbers.values()])
    rig.tell(rig.guests(Invitee("us", public(TICKET), public(0), revoked=True)))

    def dials_in(seconds):
        count = 0
        for _ in range(seconds):
            for dial in rig.node.take(events.Dial):
                count += 1
                rig.node.link(numbers[dial.peer], dialled=True, swarm=False)
                rig.node.tell(events.Dialled(dial.peer, next(iter(dial.addresses))))
            rig.node.wait(1)
        return count

    assert 0 < dials_in(300) < 80
    rig.link(1)
    rig.tell(rig.guests(Invitee("us", public(TICKET), public(0))))
    assert dials_in(30) >= len(numbers)
