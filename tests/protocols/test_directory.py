from nacl.signing import SigningKey

from pulse_p2p.protocols.messages.notice import Tell
from pulse_p2p.protocols.records.addresses import may_dial, peer_id_from_key
from pulse_p2p.protocols.records.signed import Epoch, Grant, Notice, sign
from pulse_p2p.protocols.trust.directory import Directory

OWNER, PUBLISHER, GATEWAY, STRANGER = (SigningKey(bytes([n]) * 32) for n in range(4))
RUN, NAME = bytes(OWNER.verify_key), peer_id_from_key(bytes(GATEWAY.verify_key))
PUBLIC, LAN = "8.8.8.8", "192.168.1.5"


def epoch(number=0, key=PUBLISHER):
    record = Epoch(run=RUN, epoch=number, time_ms=0, publishing_key=bytes(key.verify_key))
    return sign(record, OWNER)


def grant(time_ms=1, to=GATEWAY, by=PUBLISHER, number=0):
    named = bytes(to.verify_key) if to else None
    return sign(Grant(run=RUN, epoch=number, time_ms=time_ms, gateway=named), by).raw


def notice(by=GATEWAY):
    return sign(Notice(run=RUN, epoch=0, time_ms=1, addresses=("anywhere",)), by).raw


def after(*events, ip=PUBLIC):
    directory = Directory()
    for event in (epoch(), *events):
        if isinstance(event, Tell):
            directory.hear(event, ip)
        else:
            directory.begin_epoch(event)
    return directory


def test_only_the_publishing_key_names_a_gateway_and_only_that_gives_its_addresses():
    for false in (grant(by=STRANGER), grant(by=OWNER), grant(number=1), notice(PUBLISHER), b"?"):
        assert after(Tell(false)).gateway is None
    directory = after(Tell(grant(), notice(STRANGER)))
    assert (directory.gateway, directory.notice) == (NAME, None)


def test_a_newer_grant_or_epoch_revokes_and_an_old_grant_cannot_be_replayed():
    first = Tell(grant(), notice())
    assert after(first, Tell(grant(2, None)), first).gateway is None
    assert after(first, epoch(1, STRANGER), first).gateway is None
    assert after(first, Tell(grant(2, STRANGER)), first).notice is None


def test_news_spreads_once_and_a_run_without_a_gateway_is_silent():
    directory, told = after(), Tell(grant(), notice())
    assert not directory.has_news_for_newcomers
    assert [directory.hear(told, PUBLIC) for _ in range(2)] == [True, False]
    assert directory.has_news_for_newcomers
    assert after(Tell(grant(number=1))).begin_epoch(epoch(1))


def test_a_notice_that_crossed_the_internet_never_leads_into_our_network():
    told = Tell(grant(), notice())
    neighbour = after(told)
    assert not may_dial("192.168.1.1", after(neighbour.known, ip=LAN).told_by_ip)
    assert after(Tell(grant(), notice(), "127.0.0.1")).told_by_ip == PUBLIC
    assert after(Tell(grant(), notice(), "no address")).notice is None
    neighbour.hear(told, LAN)
    assert may_dial("192.168.1.1", neighbour.told_by_ip)
