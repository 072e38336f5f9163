"""Newcomers, whose identities are free, cannot take the checker from proven volunteers."""

from collections import Counter

import pytest

from pulse_p2p.rollouts.core import events as e
from pulse_p2p.rollouts.core.check_queue import CheckQueue
from tests.rollouts.core.desk import Desk, Given, only


def awaiting_checks(newcomers, proven_jobs):
    """The newcomers each have one reply in line, and then a proven volunteer has its own."""
    desk = Desk(check_share=1, proven=["ann"])
    for number in range(newcomers):
        desk.offer(f"eve{number}", slots=1)
    for job in [desk.submit()[0] for _ in range(newcomers)]:
        desk.sign(job, 0)
        desk.offer(job.name, slots=0)
    desk.offer("ann", slots=proven_jobs)
    for job in [desk.submit()[0] for _ in range(proven_jobs)]:
        desk.sign(job, 0)
    return desk, [check.job for check in only(e.Check, desk.actions)]


@pytest.mark.parametrize("newcomers_batch_s", [1, 10])
def test_newcomers_get_a_quarter_of_the_checkers_time_however_costly_they_are(newcomers_batch_s):
    queue, spent_s = CheckQueue(), Counter()
    batch = awaiting_checks(100, 2)[1]
    while spent_s.total() < 1000:
        for job in batch:
            queue.add(job)
        batch = queue.take(lambda _: True)
        (is_proven,) = {job.volunteer.is_proven for job in batch}
        queue.spent(batch, duration_s := 1 if is_proven else newcomers_batch_s)
        spent_s[is_proven] += duration_s
    assert 240 < spent_s[False] < 260


def test_a_batch_has_only_open_jobs_that_are_ready_and_one_under_suspicion_goes_alone():
    queue, (desk, jobs) = CheckQueue(), awaiting_checks(5, 0)
    for job in jobs:
        queue.add(job, is_alone=job is jobs[3])
    desk(e.Withdrawn(jobs[0].request.id))
    batches = [queue.take(lambda job: job is not jobs[1]) for _ in range(3)]
    assert batches == [[jobs[3]], [jobs[2], jobs[4]], []]


def test_requests_do_not_wait_behind_a_crowd_of_newcomers_while_a_proven_volunteer_is_idle():
    desk, jobs = awaiting_checks(40, 4)
    for job in jobs[40:]:
        desk.judge(job, has_record=True)
    assert not only(Given, desk.wait(5))
    moved = []
    for _ in range(100):
        for job in only(Given, desk.wait(0.25)):
            moved.append(job.name)
            desk.finish(job, 0)
    assert moved == ["ann"] * 32
