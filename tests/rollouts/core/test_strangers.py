"""Volunteers that have the invite, any number of names, and only well-formed messages."""

import pytest

from pulse_p2p.api.backend import Start
from pulse_p2p.errors import Unavailable
from pulse_p2p.rollouts.core import events as e
from pulse_p2p.rollouts.core import messages as m
from pulse_p2p.rollouts.core.transcript import framed
from tests.rollouts.core.desk import Desk, Given, only, peer, run_of, served


def jobs_of(desk, name):
    return [job for job in only(Given, desk.actions) if job.name == name]


@pytest.mark.parametrize("strangers", [1, 8])
def test_strangers_that_blame_the_logits_fail_no_request(strangers):
    desk = Desk(proven=["ann"])
    desk.offer("ann", 4)  # it is still loading
    desk.submit(min_version=5)
    for number in range(strangers):
        for job in desk.offer(f"eve{number}"):
            desk.decline(job, "logits")
    assert not only(e.End, desk.actions)
    assert only(e.End, desk.finish(*desk.offer("ann"))) == [e.End("1")]


def test_strangers_cannot_use_up_a_requests_tries_while_a_proven_volunteer_loads():
    desk = Desk(proven=["ann"])
    desk.offer("ann", 4)
    desk.submit(min_version=5)
    for number in range(20):
        desk.offer(f"eve{number}")
        desk(e.Left(peer(f"eve{number}")))
    assert only(e.End, desk.finish(*desk.offer("ann"))) == [e.End("1")]


def test_an_episode_does_not_keep_returning_to_a_volunteer_that_declined_its_turn():
    desk = Desk(proven=["eve", "ann"])
    desk.offer("eve")
    desk.finish(*desk.submit(session_id="x"))
    desk.offer("ann")
    assert [job.name for job in desk.decline(*desk.submit(session_id="x"), "logits")] == ["ann"]


def test_new_cheats_cannot_put_the_checks_in_doubt_however_rare_passes_are():
    desk = Desk(check_share=0.1, proven=["ann"])
    desk.offer("ann", slots=0)
    desk.submit()
    for number in range(9):
        (job,) = only(Given, desk.offer(f"eve{number}"))
        desk.sign(job)
        desk.judge(job, fault="junk")
    assert len(desk.dispatcher.roster.dropped) == 9 and not desk.dispatcher.accusing.trouble


def test_cheats_that_raise_a_doubt_before_anyone_is_proven_cannot_keep_it_up():
    desk, done = Desk(check_share=0.1), 0
    for number in range(5):
        desk.offer(f"eve{number}", slots=1)
        desk.submit()

    def answer():
        nonlocal done
        jobs = only(Given, desk.actions)[done:]
        done += len(jobs)
        for job in jobs:
            desk.sign(job, 0, 1)
        for job in jobs:
            desk.judge(job, fault=None if job.name == "ann" else "junk")
        return []

    answer()
    assert desk.dispatcher.accusing.doubt
    desk.offer("ann")
    desk.wait(20, answer, desk.submit)
    assert jobs_of(desk, "ann") and not desk.dispatcher.accusing.doubt


def test_replies_that_are_built_to_break_their_checks_fail_and_hold_up_no_request():
    desk = Desk(check_share=0.1, proven=["ann"])
    desk.offer("ann", slots=0)
    desk.offer("eve")
    jobs = [desk.submit()[0] for _ in range(4)]
    for job in jobs:
        desk.sign(job, 0, 1)
    desk.offer("ann")
    for _ in range(3):
        for job in jobs:
            desk(e.Checked(job.id, Unavailable("version 0 has been pruned")))
        desk.wait(0.25)
    assert not only(e.End, desk.actions) and len(jobs_of(desk, "ann")) == 4


@pytest.mark.parametrize("way", ["false weights", "a false future", "no such future", "an engine"])
def test_no_way_of_breaking_a_stream_off_dodges_its_check(way):
    desk = Desk(check_share=1, proven=["eve"])
    desk.offer("eve")
    (job,), (other,) = desk.submit(stream=True), desk.submit()
    desk.make(job, 5)
    if way == "an engine":
        desk.begin(other, is_engine=True)
    else:
        start = Start(5 if way == "false weights" else 6, None, bytes(32), [[1]])
        desk.say("eve", m.Made(job.id, framed(start)))
        desk.make(job, 3)
    if way == "a false future":
        desk(e.RunChanged(run_of(range(7))))
    desk.wait(400 if way == "no such future" else 1)
    (check,) = only(e.Check, desk.actions)
    assert [start.weights_id for start in only(Start, check.job.events())] == [served(5)[1]]
    assert only(e.Credit, desk.judge(job))[0].tokens == 5


@pytest.mark.parametrize("verdict", [{"doubt": "too costly"}, None])
def test_instant_junk_does_not_make_honest_volunteers_look_slow(verdict):
    desk = Desk(check_share=1e-9, proven=["ann", "eve"])
    desk.offer("eve")
    desk.finish(*desk.submit(check=True), after_s=10)
    desk.sign(junk := desk.submit(check=bool(verdict))[0], after_s=0)
    if verdict:
        desk.judge(junk, **verdict)
    desk.offer("eve", slots=0)
    desk.offer("ann")
    (job,) = desk.submit()
    desk.offer("eve")
    assert job.name == "ann"
    assert not only(m.Recall, desk.wait(20, lambda: desk.make(job, 2)))


def test_a_job_that_drips_moves_though_its_volunteer_has_the_best_record():
    desk = Desk()
    desk.prove("ann")
    desk.offer("ann", slots=0)
    desk.prove("eve", after_s=0.5)
    desk.offer("ann")
    (job,) = desk.submit()
    desk.make(job, 900)
    moved = only(Given, desk.wait(5, lambda: desk.make(job, 0)))
    assert (job.name, [each.name for each in moved]) == ("eve", ["ann"])


def test_a_step_does_not_wait_for_a_volunteer_that_only_says_that_it_is_there():
    desk = Desk(proven=["eve"])
    desk.prove("ann", slots=64)
    desk.offer("ann", slots=0)
    desk.offer("eve", slots=64)
    for number in range(64):
        desk.submit(prompt=[number + 2] * 2000)
    desk.offer("ann", slots=64)
    desk.wait(20, lambda: desk.offer("eve", slots=64))
    assert jobs_of(desk, "ann")[1:]


def test_many_unread_prompts_do_not_excuse_a_volunteer_for_hours():
    desk = Desk(proven=["eve"])
    desk.offer("eve", slots=64)
    for number in range(64):
        desk.submit(prompt=[number] * 2000)
    desk.offer("ann")
    desk.wait(640, lambda: desk.offer("eve", slots=64))
    assert jobs_of(desk, "ann")
