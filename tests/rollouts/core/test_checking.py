"""Which replies are checked, and what follows from the verdicts."""

import statistics

import pytest

from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.rollouts.core import events as e
from pulse_p2p.rollouts.core import messages as m
from pulse_p2p.rollouts.core.dispatcher import CHECK_TRIES
from pulse_p2p.rollouts.core.policy import Policy
from pulse_p2p.rollouts.core.roster import FIRST_JOBS
from tests.rollouts.core.desk import Desk, Given, only, peer


def test_by_default_a_tenth_is_checked_and_only_named_volunteers_may_be_engines():
    assert (Policy().check_share, Policy().engines) == (0.1, "named")


def test_a_newcomer_is_checked_until_it_has_a_record_and_then_by_lot():
    desk = Desk(check_share=0.2)
    desk.offer("ann", slots=64)
    jobs = [job for _ in range(10) for job in desk.submit(stream=True)]
    assert len(jobs) == FIRST_JOBS and not any(map(desk.make, jobs))
    while jobs:
        actions = desk.finish(jobs.pop(), has_record=False)
        assert only(e.Credit, actions)[0].is_checked
        jobs += only(Given, actions)
    checked = [only(e.Credit, desk.finish(*desk.submit()))[0].is_checked for _ in range(300)]
    assert checked[0] and 40 < sum(checked) < 80
    assert only(e.Trust, desk.actions) == [e.Trust(peer("ann"), True)]


def test_a_cheat_loses_all_its_jobs_and_a_new_name_gains_it_nothing():
    desk = Desk(check_share=0.01, proven=["ann"])
    desk.offer("ann", slots=1000)
    desk.offer("eve")
    first, second = (desk.submit()[0] for _ in range(2))
    assert first.name == second.name == "eve"
    desk.sign(first)
    desk.sign(second)
    actions = desk.judge(first, fault="false")
    assert [job.name for job in only(Given, actions)] == ["ann", "ann"]
    assert m.Barred("false") in actions and only(e.Drop, actions)[0].job.id == first.id
    assert desk.judge(second, has_record=True) == []
    desk(e.Left(peer("eve")))
    assert desk.offer("eve") == [m.Barred("false")]
    for number in range(100):
        desk.offer(f"eve{number}", slots=1024)
    jobs = [desk.submit(stream=True)[0] for _ in range(200)]
    to_eve = [job for job in jobs if job.name != "ann"]
    assert 0 < len(to_eve) <= 54 and not any(map(desk.make, to_eve))


def test_a_pardon_puts_a_volunteer_back_to_work_on_probation():
    desk = Desk(check_share=0.01, dropped={peer("eve"): "false"}, proven=["eve"])
    assert desk.offer("eve") == [m.Barred("false")] and desk.submit() == []
    pardon, lifted, job = desk(e.Pardoned(peer("eve")))
    assert (pardon, lifted) == (e.Pardon(peer("eve")), m.Barred(None))
    assert only(e.Check, desk.sign(job))


def test_hanging_up_does_not_dodge_a_check_and_a_doubt_renews_probation():
    desk = Desk(check_share=1)
    desk.prove("ann")
    (job,) = desk.submit(stream=True)
    desk.make(job, 5)
    assert [type(each) for each in desk(e.Left(peer("ann")))] == [m.Recall, e.Check]
    desk.offer("ann")
    desk.now += 1
    _, credit, again = desk.judge(job, has_record=True)
    assert credit == e.Credit("2", peer("ann"), 5, is_whole=False, is_checked=True)
    assert again.asked.resume == [[7] * 5]
    desk.sign(again)
    assert desk.judge(again, doubt="odd") == [e.Trust(peer("ann"), False, is_doubt=True)]


def test_however_slow_the_checks_a_turncoat_gets_through_only_what_sampling_allows():
    passed = []
    desk = Desk(check_share=0.1, proven=[f"eve{n}" for n in range(40)] + ["ann"])
    for number in range(40):
        desk.offer(name := f"eve{number}", slots=256)
        desk.actions.clear()
        jobs = [job for _ in range(128) for job in desk.submit()]
        for job in jobs:
            desk.sign(job, 0, 1)
        passed.append(len(only(e.Credit, desk.actions)))
        desk.dispatcher.accusing.ran(desk.now, has_passed=True)  # somebody else has passed
        desk.judge(only(e.Check, desk.actions)[0].job, fault="junk")
        assert len(only(e.Credit, desk.actions)) == passed[-1] and desk.volunteer(name).bar
        for job in jobs:
            desk(e.Withdrawn(job.request))
    assert 5 < statistics.mean(passed) < 15


@pytest.mark.parametrize("way", ["signs", "declines", "leaves", "breaks the protocol"])
def test_a_turncoat_gets_no_more_streams_through_than_other_replies(way):
    desk, through = Desk(check_share=0.1, proven=[f"eve{n}" for n in range(30)]), []
    for number in range(30):
        desk.offer(name := f"eve{number}", slots=256)
        desk.actions.clear()
        jobs = [job for _ in range(100) for job in desk.submit(stream=True)]
        assert sum(bool(desk.make(job, 50)) for job in jobs) > 75  # their junk flows
        for job in jobs if way in ("signs", "declines") else ():
            desk.sign(job, 0, 1) if way == "signs" else desk.decline(job, "volunteer")
        desk.say(name, BadInput("a bad frame")) if "protocol" in way else desk(e.Left(peer(name)))
        desk.dispatcher.accusing.ran(desk.now, has_passed=True)  # somebody else has passed
        for check in only(e.Check, desk.actions):
            desk.judge(check.job, fault="junk")
        failed = {end.request for end in only(e.End, desk.actions) if end.error}
        through.append(len({each.request for each in only(e.Credit, desk.actions)} - failed))
        for job in jobs:
            desk(e.Withdrawn(job.request))
    assert statistics.mean(through) < 15


def test_the_streams_of_an_honest_volunteer_that_leaves_go_on_once_its_check_has_passed():
    desk = Desk(check_share=1e-9, proven=["ann", "bob"])
    desk.offer("ann")
    (held,), (flowing,) = desk.submit(stream=True, check=True), desk.submit(stream=True)
    desk.make(held, 2), desk.make(flowing, 3)
    assert not only(Given, desk(e.Left(peer("ann"))) + desk.offer("bob"))
    resumed = only(Given, desk.judge(held, has_record=True))
    assert [job.asked.resume for job in resumed] == [[[7] * 2], [[7] * 3]]


def test_an_unchecked_reply_waits_for_the_check_of_an_earlier_one():
    desk = Desk(check_share=1e-9, proven=["ann"])
    desk.offer("ann")
    (first,), (second,) = desk.submit(check=True), desk.submit()
    assert only(e.Check, desk.sign(first)) and desk.sign(second) == desk.wait(30) == []
    assert only(e.End, desk.judge(first)) == [e.End("1"), e.End("2")]
    assert desk.volunteer("ann").is_proven  # though a restarted checker has no record of it


def test_a_check_that_never_happens_falls_on_the_next_reply():
    desk = Desk(check_share=1e-9, proven=["ann"])
    desk.offer("ann")
    (first,), (second,) = desk.submit(check=True), desk.submit()
    desk.sign(first) + desk.sign(second)
    desk(e.Withdrawn("1"))
    assert [check.job.id for check in desk.wait(1)] == [second.id]


def test_checks_that_cannot_run_are_our_trouble_and_waste_little_work():
    desk, judged = Desk(check_share=0.1), 0
    desk.offer("ann")

    def keep_asking():
        nonlocal judged
        new, judged = desk.actions[judged:], len(desk.actions)
        for job in only(Given, new):
            desk.sign(job, 0, 1)
        for check in only(e.Check, new):
            desk(e.Checked(check.job.id, Unavailable("out of memory")))
        for _ in only(e.End, new):
            desk.submit()
        return []

    for _ in range(8):
        desk.submit()
    desk.wait(3600, keep_asking)
    errors = {str(end.error) for end in only(e.End, desk.actions)}
    assert errors == {"the gateway cannot check replies: out of memory"}
    assert len(jobs := only(Given, desk.actions)) < 25 and not only(e.Credit, desk.actions)
    assert len(only(e.Check, desk.actions)) <= CHECK_TRIES * len(jobs)
    assert not desk.volunteer("ann").rest_s
    (probe,) = only(Given, desk.wait(300, desk.submit))
    assert only(Given, desk.finish(probe)) and not desk.dispatcher.accusing.trouble


@pytest.mark.parametrize(("count", "proven"), [(2, 0), (3, 3), (50, 0), (50, 50)])
def test_when_every_volunteer_fails_the_checks_are_doubted_and_nobody_stays_dropped(count, proven):
    names = [f"v{n}" for n in range(count)]
    desk = Desk(check_share=1, proven=names[:proven])
    for name in names:
        desk.offer(name, slots=1)
    jobs = [desk.submit()[0] for _ in names]
    for job in jobs:
        desk.sign(job, 0, 1)
    for job in jobs:
        desk.judge(job, fault="its logprobs are wrong")
    assert len(only(e.Drop, desk.actions)) == len(only(e.Pardon, desk.actions)) < 5
    assert not desk.dispatcher.roster.dropped and not only(e.Credit, desk.actions)
    assert "may be wrong about this model" in desk.dispatcher.accusing.trouble


def test_a_crowd_of_new_cheats_cannot_put_the_checks_in_doubt():
    desk = Desk(check_share=1)
    desk.prove("ann")
    desk.offer("ann", slots=0)
    desk.submit()
    for number in range(9):
        (job,) = only(Given, desk.offer(f"eve{number}"))
        desk.sign(job)
        desk.judge(job, fault="junk")
    assert len(desk.dispatcher.roster.dropped) == 9 and not desk.dispatcher.accusing.trouble
