import random
from collections import Counter

import pytest

from pulse_p2p.rollouts.core import events as e
from pulse_p2p.rollouts.core.dispatcher import MAX_FAILURES, TICK_S, Dispatcher
from pulse_p2p.rollouts.core.jobs import LONE_STALL_S, SILENT_S, STALL_S
from pulse_p2p.rollouts.core.policy import Policy
from pulse_p2p.rollouts.core.roster import FIRST_JOBS


def served(version):
    return version, bytes([version])


class Desk:
    """A dispatcher whose run is at version 5, with a clock and a record of its actions."""

    def __init__(self, **policy):
        self.dispatcher = Dispatcher(Policy(**policy), random.Random(0))
        self.now, self.actions, self.count = 0.0, [], 0
        self(e.LineChanged(dict(map(served, range(6)))))

    def __call__(self, event):
        self.actions += (actions := self.dispatcher.handle(event, self.now))
        return actions

    def offer(self, worker, version=5, slots=4):
        return self(e.Offered(worker, served(version), slots))

    def submit(self, **fields):
        self.count += 1
        return self(e.Submitted(self.count, **fields))

    def wait(self, duration_s, *each_tick):
        actions, until = [], self.now + duration_s
        while self.now < until:
            self.now += TICK_S
            actions += [action for event in (*each_tick, e.Tick()) for action in self(event)]
        return actions

    def finish(self, start, after_s=1.0, tokens=100, has_record=True):
        self.now += after_s
        self(e.Progressed(start.job, tokens))
        actions = self(e.Finished(start.job))
        if e.Check(start.job) in actions:
            actions += self(e.Passed(start.job, has_record))
        return actions

    def prove(self, worker, after_s=1.0, slots=4):
        """Give a volunteer a record. Nobody else may have room."""
        self.offer(worker, slots=slots)
        (start,) = self.submit()
        assert start.worker == worker
        self.finish(start, after_s)


def only(kind, actions):
    return [action for action in actions if isinstance(action, kind)]


def test_lag_and_min_version_choose_the_volunteer_and_hold_up_no_other_request():
    desk = Desk(max_lag=1)
    desk.offer("old", 3)
    desk(e.Offered("forged", (5, b"other weights"), 4))
    assert desk.submit() == desk.submit(min_version=6) == []
    assert desk.submit(min_version=3)[0].worker == desk.submit(version=3)[0].worker == "old"
    assert [(start.request, start.min_version) for start in desk.offer("old", 4)] == [(1, 4)]
    assert desk(e.Offered("new", served(6), 4)) == []  # it heard of version 6 before we did
    assert desk(e.LineChanged(dict(map(served, range(7)))))[0].request == 2


def test_a_reply_from_too_old_a_version_is_thrown_away():
    desk = Desk(max_lag=0, check_share=1)
    desk.offer("ann")
    (start,) = desk.submit(is_streamed=True)
    desk(e.Progressed(start.job, 3))
    assert desk(e.Began(start.job, served(4))) == [e.Stop(start.job), e.Discard(start.job)]


@pytest.mark.parametrize(
    ("version", "fields", "cause"),
    [(None, {}, "none is connected"), (1, {}, "serves is 1"), (5, {"min_version": 9}, "published")],
)
def test_a_request_waits_a_bounded_time_and_is_told_why(version, fields, cause):
    desk = Desk(wait_s=5)
    if version:
        desk.offer("ann", version)
    assert desk.submit(**fields) == desk.wait(4.5) == []
    (refusal,) = desk.wait(1)
    assert refusal.status == 503 and cause in refusal.reason


def test_the_queue_is_bounded_and_waits_for_busy_volunteers():
    desk = Desk(wait_s=1, max_waiting=2)
    desk.offer("ann", slots=1)
    (start,) = desk.submit()
    assert desk.submit() == desk.submit() == desk.wait(5, e.Progressed(start.job, 1)) == []
    assert desk.submit()[0].status == 429
    desk(e.Withdrawn(2))
    assert only(e.Start, desk.finish(start))[0].request == 3


def test_work_goes_to_the_quickest_with_room_and_a_finished_choice_frees_its_slot():
    desk = Desk()
    desk.prove("slow", after_s=10)
    desk.offer("slow", slots=0)
    desk.prove("quick")
    desk.offer("slow")
    starts = [desk.submit(sequences=4)[0] for _ in range(2)]
    assert [start.worker for start in starts] == ["quick", "slow"]
    assert desk.submit() == desk(e.Progressed(starts[1].job, 9)) == []
    assert desk(e.Progressed(starts[1].job, 1, ended=1))[0].worker == "slow"


def test_a_silent_volunteer_loses_its_jobs_and_gets_none_until_it_speaks():
    desk = Desk()
    desk.offer("ann")
    desk.submit()
    desk.offer("bob", slots=1)
    assert desk.wait(SILENT_S - 1) == []
    (moved,) = only(e.Start, desk.wait(1.5))
    assert moved.worker == "bob"
    assert desk.submit() == desk.wait(5, e.Progressed(moved.job, 1)) == []
    assert desk.offer("ann")[0].worker == "ann"


def test_a_stalled_job_moves_though_its_volunteer_speaks_but_a_lone_one_gets_longer():
    desk, alive = Desk(), e.Offered("ann", served(5), 4)
    desk(alive)
    (start,) = desk.submit()
    desk(e.Progressed(start.job, 1))
    assert desk.wait(2 * STALL_S, alive) == []
    desk.offer("bob")
    assert only(e.Start, desk.wait(TICK_S, alive))[0].worker == "bob"
    desk(e.Left("ann"))
    assert only(e.Stop, desk.wait(LONE_STALL_S + 1))


def test_a_pause_of_the_gateway_is_not_taken_for_silence():
    desk = Desk()
    desk.offer("ann")
    desk.offer("bob")
    (start,) = desk.submit()
    desk.wait(1, e.Progressed(start.job, 1))
    desk.now += 60
    assert desk(e.Tick()) == []


def test_a_slow_job_moves_to_a_far_quicker_volunteer():
    desk = Desk()
    desk.prove("quick")
    desk.offer("quick", slots=0)
    desk.offer("slow")
    (start,) = desk.submit(max_tokens=500)
    desk.offer("quick")
    (moved,) = only(e.Start, desk.wait(5, e.Progressed(start.job, 1)))
    assert moved.worker == "quick"


def test_a_bad_request_needs_a_second_opinion():
    desk = Desk()
    desk.offer("eve")
    desk.offer("ann")
    for is_bad in (False, True):
        (first,) = desk.submit()
        (second,) = only(e.Start, desk(e.GaveUp(first.job, "too long", is_bad=True)))
        assert second.worker != first.worker
        if is_bad:
            assert desk(e.GaveUp(second.job, "too long", True))[-1] == e.Refuse(2, 400, "too long")
        else:
            assert only(e.Release, desk.finish(second))
            desk.wait(1)


def test_what_an_engine_calls_bad_goes_to_a_built_in_server_and_is_not_held_against_it():
    desk = Desk()
    for name in ("vllm", "sglang"):
        desk.offer(name, slots=1)
        (start,) = desk.submit()
        desk(e.Began(start.job, served(5), is_engine=True))
    for job in (0, 1):
        desk(e.Finished(job))
    (first,) = desk.submit()
    desk.offer("ann")
    (second,) = only(e.Start, desk(e.GaveUp(first.job, "it cannot score", is_bad=True)))
    assert second.worker == "ann" and only(e.Release, desk.finish(second))
    assert not desk.dispatcher.roster.present[first.worker].rest_s


@pytest.mark.parametrize(
    ("engines", "is_named", "may_work"),
    [("any", False, True), ("named", True, True), ("named", False, False), ("none", True, False)],
)
def test_the_owner_chooses_who_may_be_an_engine(engines, is_named, may_work):
    desk = Desk(engines=engines)
    desk.prove("ann")  # a record as a built-in server does not help
    (start,) = desk.submit()
    actions = desk(e.Began(start.job, served(5), is_engine=True, is_named=is_named))
    assert [type(each) for each in actions] == ([] if may_work else [e.Stop, e.Discard, e.Drop])
    assert not desk.dispatcher.roster.dropped
    assert len(desk.offer("bob")) == (not may_work)


def test_a_request_waits_its_turn_even_if_it_may_not_wait_for_a_volunteer_to_come():
    desk = Desk(wait_s=0)
    desk.offer("ann", slots=1)
    (start,) = desk.submit() + desk.submit() + desk.wait(1)
    assert only(e.Start, desk.finish(start))[0].request == 2


def test_the_more_streams_there_are_the_longer_their_tokens_are_gathered():
    desk = Desk()
    for _ in range(9):
        desk.prove("ann", slots=1000)
    starts = [desk.submit(is_streamed=n % 2 == 0)[0] for n in range(1000)]
    assert [starts[n].gather_ms for n in (0, 399, 999)] == [200, 200, 500]
    for start in starts:
        desk.finish(start, 0)
    assert desk.submit()[0].gather_ms == 200


def test_nothing_more_is_returned_from_a_revoked_version():
    desk, jobs = Desk(check_share=1), {}
    for version in (0, 3, 4, 5):
        desk.offer("ann", version)
        jobs[version] = desk.submit(min_version=0)[0].job
        desk(e.Began(jobs[version], served(version)))
    desk(e.Finished(jobs[5]))  # it waits for its check
    actions = desk(e.LineChanged({2: b"\2", 3: b"\3", 4: b"other weights"}))  # 0 is only pruned
    assert actions == [e.Stop(jobs[4]), e.Discard(jobs[4]), e.Discard(jobs[5])]
    assert desk(e.Passed(jobs[5], True)) == []
    assert [start.request for start in desk.offer("ann", 3)] == [3, 4]


def test_a_request_that_kills_every_volunteer_ends():
    desk = Desk()
    desk.submit()
    for number in range(MAX_FAILURES):
        desk.offer(f"v{number}")
        last = desk(e.Left(f"v{number}"))[-1]
    assert last.status == 503 and "left" in last.reason


def test_a_newcomer_is_checked_until_it_has_a_record_and_then_by_lot():
    desk = Desk(check_share=0.2)
    desk.offer("ann", slots=64)
    starts = [start for _ in range(10) for start in desk.submit(is_streamed=True)]
    assert len(starts) == FIRST_JOBS and all(start.is_held for start in starts)
    while starts:
        actions = desk.finish(starts.pop(), has_record=False)
        assert only(e.Release, actions)[0].is_checked
        starts += only(e.Start, actions)
    checked = [only(e.Release, desk.finish(*desk.submit()))[0].is_checked for _ in range(300)]
    assert checked[0] and 40 < sum(checked) < 80


def test_a_cheat_loses_all_its_jobs_and_a_new_name_gains_it_nothing():
    desk = Desk(check_share=0.01)
    for _ in range(8):
        desk.prove("ann", slots=1000)
    desk.offer("eve")
    jobs = {start.job for _ in range(2) for start in desk.submit() if start.worker == "eve"}
    actions = desk(e.Lied("eve", "false"))
    assert {each.job for each in only(e.Discard, actions)} == jobs != set()
    assert {each.worker for each in only(e.Start, actions)} == {"ann"}
    assert desk(e.Passed(min(jobs), True)) == []
    assert desk.offer("eve") == [e.Drop("eve", "false")]
    for number in range(100):
        desk.offer(f"eve{number}", slots=1024)
    starts = [desk.submit(is_streamed=True)[0] for _ in range(200)]
    to_eve = [start for start in starts if start.worker != "ann"]
    assert 0 < len(to_eve) <= 54 and all(start.is_held for start in to_eve)


def test_hanging_up_does_not_dodge_a_check_and_a_doubt_renews_probation():
    desk = Desk(check_share=1)
    desk.prove("ann")
    (start,) = desk.submit(is_streamed=True)
    desk(e.Progressed(start.job, 5))
    assert desk(e.Left("ann")) == [e.Stop(start.job), e.Check(start.job)]
    desk.offer("ann")
    desk.now += 1
    release, again = desk(e.Passed(start.job, True))
    assert release == e.Release(start.job, is_whole=False, is_checked=True)
    desk(e.Finished(again.job))
    assert desk(e.Unchecked(again.job, "odd", is_doubt=True)) == [e.Discard(again.job)]
    assert not desk.dispatcher.roster.present["ann"].is_proven


@pytest.mark.parametrize("seed", range(20))
def test_whatever_volunteers_do_every_request_and_every_job_ends_once(seed):
    engines = "any" if seed % 3 else "none"
    desk = Desk(check_share=seed % 2 / 2, wait_s=20, max_waiting=8, engines=engines)
    rng, withdrawn, checking = random.Random(seed), set(), set()
    for step in range(400):
        worker, desk.now = f"v{rng.randrange(3) + step // 100}", desk.now + rng.expovariate(3)
        job = rng.choice([start.job for start in only(e.Start, desk.actions[-12:])] or [0])
        event = rng.choice(
            [
                *[e.Submitted(step, rng.randint(1, 3), 99, step % 2, rng.choice([None, 5]))] * 3,
                *[e.Offered(worker, served(rng.randint(2, 5)), rng.randint(0, 4))] * 3,
                *[e.Finished(job), e.Tick(), e.Progressed(job, 5, rng.randint(0, 2))] * 3,
                e.Began(job, served(rng.randint(2, 5)), is_engine=rng.random() < 0.3),
                e.GaveUp(job, "no", rng.random() < 0.5),
                e.Left(worker) if rng.random() < 0.8 else e.Lied(worker, "no"),
                e.Withdrawn(rng.randrange(step + 1)),
            ]
        )
        if checking and rng.random() < 0.2:
            event = rng.choice([e.Passed, e.Unchecked])(checking.pop(), True)
        withdrawn |= {event.request} if isinstance(event, e.Withdrawn) else set()
        desk.count += isinstance(event, e.Submitted)
        checking |= {check.job for check in only(e.Check, desk(event))}
    for worker in list(desk.dispatcher.roster.present):
        checking |= {check.job for check in only(e.Check, desk(e.Left(worker)))}
    for job in checking:
        desk(e.Passed(job, True))
    desk.wait(21)
    request_of = {start.job: start.request for start in only(e.Start, desk.actions)}
    assert sorted(each.job for each in only(e.Release | e.Discard, desk.actions)) == [*request_of]
    ends = Counter(request_of[each.job] for each in only(e.Release, desk.actions) if each.is_whole)
    ends.update(each.request for each in only(e.Refuse, desk.actions))
    assert set(ends.values()) == {1} and len(ends) <= desk.count <= len(ends.keys() | withdrawn)
    assert desk.dispatcher.waiting_count == desk.dispatcher.running_count == 0
