import pytest

from pulse_p2p.api.backend import Capacity
from pulse_p2p.errors import BadInput
from pulse_p2p.rollouts.core import messages as m
from pulse_p2p.rollouts.core.session import (
    Conditions,
    Run,
    Send,
    Sent,
    Session,
    Stop,
    Tick,
)
from pulse_p2p.rollouts.core.share import Load

SERVED = 3, bytes(32)
TWO, NONE = Capacity(2, context=1024), Capacity(0, context=1024)


class Link:
    """A session whose sends leave at once."""

    def __init__(self, **conditions):
        self.session, self.now, self.sent = Session(), 0.0, []
        self(Conditions(SERVED, TWO, **conditions))

    def __call__(self, event):
        actions = self.session.handle(event, self.now)
        for send in [action for action in actions if isinstance(action, Send)]:
            actions.remove(send)
            self.sent += send.messages
            self(Sent())
        return actions

    def wait(self, duration_s):
        until = self.now + duration_s
        while self.session.deadline <= until:
            self.now = max(self.now, self.session.deadline)
            self(Tick())
        self.now = until

    def take(self):
        sent, self.sent = self.sent, []
        return sent


def made_bytes(sent):
    return sum(len(each.data) for each in sent if isinstance(each, m.Made))


def test_first_and_last_tokens_go_at_once_and_others_are_gathered():
    session = Link()
    assert session(m.Assign(1, b"jo", last=False)) == []
    assert session(m.Assign(1, b"b")) == [Run(1, b"job")]
    for data in (b"a", b"b", b"c"):
        session(m.Made(1, data))
    assert session.take() == [m.Ready(SERVED, TWO), m.Made(1, b"a")]
    session.wait(m.GATHER_MS / 1000)
    assert session.take() == [m.Made(1, b"bc")]
    session.wait(2.5)
    assert session.take() == [m.Ready(SERVED, TWO)] * 2
    session(m.Made(1, b"d"))
    session(m.Made(1, b"e"))
    session(m.Done(1, b"receipt"))
    session.wait(60)
    assert session.take() == [m.Made(1, b"d"), m.Made(1, b"e"), m.Done(1, b"receipt")]


def test_the_gateway_says_how_long_to_gather():
    session = Link()
    for event in (m.Assign(1, b"", gather_ms=500), m.Made(1, b"a"), m.Made(1, b"b")):
        session(event)
    session.wait(0.49)
    assert session.take()[-1] == m.Made(1, b"a")
    session.wait(0.02)
    assert session.take() == [m.Made(1, b"b")]


def test_one_jobs_end_does_not_hurry_the_others():
    session = Link()
    for event in (m.Assign(1, b""), m.Assign(2, b""), m.Made(1, b"a"), m.Made(1, b"b")):
        session(event)
    session(m.Made(2, b"c"))
    session(m.Done(2, b""))
    assert session.take()[1:] == [m.Made(1, b"a"), m.Made(2, b"c"), m.Done(2, b"")]


def test_it_speaks_while_a_large_job_is_still_arriving():
    session = Link()
    session.take()
    for _ in range(10):
        session(m.Assign(1, b"part", last=False))
        session.wait(0.5)
    assert session.take() == [m.Ready(SERVED, TWO)] * 5


def test_work_obeys_the_slots_and_the_data_budget():
    session = Link()
    assert [session(m.Assign(job, b"")) for job in (1, 2, 3)] == [[Run(1, b"")], [Run(2, b"")], []]
    assert session.take()[-1] == m.Declined(3, "it has no free slot")
    assert (session(m.Recall(1)), session.take()) == ([Stop(1)], [m.Ready(SERVED, TWO)])
    assert session(Conditions(SERVED, TWO, budget_is_spent=True)) == [Stop(2)]
    assert session.take() == [m.Ready(SERVED, NONE), m.Declined(2, "its monthly data is spent")]


def test_a_pause_hands_back_the_jobs_and_those_on_their_way():
    session = Link()
    session(m.Assign(1, b""))
    session.take()
    assert session(Conditions(SERVED, TWO, is_paused=True)) == [Stop(1)]
    assert session(m.Assign(2, b"")) == []
    offer, *declined = session.take()
    assert offer == m.Ready(SERVED, NONE)
    assert [(each.job, each.cause) for each in declined] == [(1, "pause"), (2, "pause")]


@pytest.mark.parametrize("cap", [None, 200_000])
def test_weights_outrank_replies_on_a_thin_link(cap):
    session = Link(up=Load(200_000, cap))
    session(m.Assign(1, b""))
    session(m.Made(1, bytes(10**6)))
    session.wait(10)
    assert m.Ready(SERVED, NONE) in session.sent
    assert 10 * 40_000 <= (sent_bytes := made_bytes(session.take())) <= 10 * 40_000 + m.PART_BYTES
    session(Conditions(SERVED, TWO, Load(1000, cap)))
    assert m.Ready(SERVED, TWO) in session.sent
    assert sent_bytes + made_bytes(session.take()) == 10**6


@pytest.mark.parametrize("cap", [None, 200_000])
def test_weights_outrank_long_prompts_on_a_thin_link(cap):
    session, filled = Link(), Conditions(SERVED, TWO, down=Load(200_000, cap))
    for event in (m.Assign(1, bytes(10**6)), filled, m.Assign(2, bytes(1000))):
        session(event)
    assert session.take() == [m.Ready(SERVED, TWO)]
    session(m.Assign(3, bytes(200_000), last=False))  # five seconds of its share
    session.wait(4.5)
    assert set(session.take()) == {m.Ready(SERVED, NONE)}
    session.wait(0.5)
    session(filled)
    assert session.take()[-1] == m.Ready(SERVED, TWO)
    session(m.Assign(3, bytes(200_000), last=False))
    session(Conditions(SERVED, TWO))  # the patch is here
    assert session.take() == [m.Ready(SERVED, NONE), m.Ready(SERVED, TWO)]


def test_an_endless_job_is_refused():
    session = Link()
    with pytest.raises(BadInput, match="too large"):
        for _ in range(10):
            session(m.Assign(1, bytes(1 << 20), last=False))


@pytest.mark.parametrize(
    "frame", [b"", b"\x91" * 100_000, [99], [1, None, [m.MAX_SLOTS + 1]], [1, None, [-1]]], ids=len
)
def test_malformed_messages_are_refused(frame):
    with pytest.raises(BadInput):
        m.decode_message(frame if isinstance(frame, bytes) else m.encode_message(frame))
