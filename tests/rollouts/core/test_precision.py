"""Which precisions the dispatcher takes."""

import pytest

from pulse_p2p.api.backend import Capacity, Piece, Start, Token
from pulse_p2p.rollouts.core import events as e
from pulse_p2p.rollouts.core import messages as m
from pulse_p2p.rollouts.core.transcript import framed
from tests.rollouts.core.desk import Desk, Given, only, served


def test_by_default_an_8_bit_volunteer_is_told_why_it_gets_no_work_and_keeps_its_record():
    desk = Desk(proven=["ann"])
    (barred,) = desk.offer("ann", precision="8bit") + desk.submit() + desk.wait(20)
    assert "no 8-bit work" in barred.reason
    assert not desk.say("ann", m.Ready(None, Capacity(0)))  # it has paused

    lifted, job = desk.offer("ann")
    assert lifted == m.Barred(None) and isinstance(job, Given)
    assert desk.volunteer("ann").is_proven and not desk.volunteer("ann").rest_s


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("check_share", [0, 1])
def test_no_8_bit_token_is_delivered_by_default_whatever_was_offered(stream, check_share):
    desk = Desk(check_share=check_share)
    desk.offer("ann")
    (job,) = desk.submit(stream=stream)
    start = Start(5, None, served(5)[1], job.asked.prompts, precision="8bit")
    data = framed(start) + framed([Piece(0, "", [Token(7, logprob=-1.0)])])
    desk.say("ann", m.Made(job.id, data))
    desk.wait(1)
    assert [type(each) for each in desk.actions] == [Given, m.Recall, m.Barred]
    assert desk.offer("bob")[0].asked.resume is None


@pytest.mark.parametrize("precision", ["full", "8bit"])
def test_a_run_that_opts_in_takes_both_and_goes_by_what_the_reply_says(precision):
    desk = Desk(precision="8bit")
    (job,) = desk.offer("ann", precision="8bit") + desk.submit()
    desk.begin(job, precision=precision)
    (delivery,) = only(e.Deliver, desk.finish(job))
    assert delivery.events[0].precision == precision


def test_a_reply_may_not_change_its_precision():
    desk = Desk(precision="8bit")
    (job,) = desk.offer("ann") + desk.submit()
    desk.make(job)
    later = Start(5, None, served(5)[1], job.asked.prompts, precision="8bit")
    (drop,) = only(e.Drop, desk.say("ann", m.Made(job.id, framed(later))))
    assert drop.reason == "its reply changes its precision"
