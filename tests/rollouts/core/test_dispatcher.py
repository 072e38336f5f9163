import random
from collections import Counter

import pytest

from pulse_p2p.api.backend import (
    Capacity,
    LogitsNotFinite,
    Overloaded,
    Piece,
    RunEnded,
    Start,
    Token,
)
from pulse_p2p.api.requests import PromptTooLong, SaidTooLong
from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.protocols.records.signed import GuestList, Invitee
from pulse_p2p.rollouts.core import events as e
from pulse_p2p.rollouts.core import messages as m
from pulse_p2p.rollouts.core.dispatcher import TICK_S
from pulse_p2p.rollouts.core.intake import MAX_FAILURES
from pulse_p2p.rollouts.core.policy import Run, Version
from pulse_p2p.rollouts.core.routing import LONE_STALL_S, SILENT_S, STALL_S
from tests.rollouts.core.desk import LIMITS, RUN, Desk, Given, key_of, only, peer, run_of, served


def starts_in(actions):
    return [start for each in only(e.Deliver, actions) for start in only(Start, each.events)]


def test_lag_and_min_version_choose_the_volunteer_and_hold_up_no_other_request():
    desk = Desk(max_lag=1)
    desk.offer("old", 3)
    desk.say("forged", m.Ready((5, bytes(32)), Capacity(4)))
    assert desk.submit() == desk.submit(min_version=6) == []
    assert desk.submit(min_version=3)[0].name == desk.submit(version=3)[0].name == "old"
    assert [(job.request, job.asked.min_version) for job in desk.offer("old", 4)] == [("1", 4)]
    assert desk.offer("new", 6) == []  # it heard of version 6 before we did
    assert desk(e.RunChanged(run_of(range(7))))[0].request == "2"


def test_a_reply_from_too_old_a_version_is_thrown_away():
    desk = Desk(max_lag=0, check_share=1)
    desk.offer("ann")
    (job,) = desk.submit(stream=True)
    assert desk.begin(job, 4) == [m.Recall(job.id)]


def test_a_reply_may_go_on_with_a_version_that_the_gateway_has_not_heard_of_yet():
    desk = Desk()
    desk.offer("ann")
    (job,) = desk.submit()
    assert desk.make(job) == desk.begin(job, 6) == desk.sign(job) == desk.wait(1) == []
    desk(e.RunChanged(run_of(range(7))))
    starts = starts_in(desk.wait(TICK_S))
    assert [(start.version, start.step) for start in starts] == [(5, 50), (6, 60)]


def test_a_job_outlasts_a_gateway_that_is_several_versions_behind_its_volunteer():
    desk = Desk()
    desk.offer("ann")
    (job,) = desk.submit()
    assert desk.make(job) == desk.begin(job, 9) == desk.sign(job) == []
    desk(e.RunChanged(run_of(range(10))))
    assert only(e.End, desk.wait(TICK_S)) == [e.End("1")]


def test_a_job_may_build_only_on_versions_that_its_check_can_still_read():
    desk = Desk(max_lag=1)
    desk(e.RunChanged(run_of(range(3, 6))))
    desk.offer("ann")
    (job,) = desk.submit(min_version=0)
    desk(e.RunChanged(run_of(range(3, 20))))
    assert job.asked.min_version == desk.dispatcher.oldest_needed == 3
    desk.finish(job)
    assert desk.dispatcher.oldest_needed == 18


def test_token_ids_are_still_validated_after_a_version_changes_the_context():
    desk = Desk()
    desk.offer("eve")
    (job,) = desk.submit()
    line = run_of(range(6)).line | {6: Version(served(6)[1], 60, LIMITS._replace(context=8192))}
    desk(e.RunChanged(Run(RUN, line)))
    desk.begin(job)
    unknown = job.transcript.write([Piece(0, "", [Token(LIMITS.vocab_size)])])
    assert only(e.Drop, desk.say("eve", m.Made(job.id, unknown)))


def test_a_job_that_crosses_an_engines_update_costs_its_volunteer_little():
    desk = Desk(proven=["ann"])
    desk.offer("ann", slots=64)
    (job,) = desk.submit()
    desk.offer("ann", slots=0)
    desk.decline(job, "volunteer")
    desk.offer("ann", slots=64)
    desk.wait(1)
    assert all(desk.submit() for _ in range(31))


def test_a_volunteer_that_claims_a_pause_and_still_offers_slots_rests():
    desk = Desk(proven=["ann"])
    desk.offer("ann", slots=64)
    desk.decline(*desk.submit(), "pause")
    assert not desk.submit() and desk.volunteer("ann").is_proven


def test_a_request_that_a_volunteer_keeps_declining_costs_it_no_other_work():
    desk = Desk(proven=["ann"])
    desk.offer("ann", slots=64)
    desk.submit()
    for pause_s in (1, 2, 4, 8):
        desk.decline(only(Given, desk.actions)[-1])
        desk.wait(pause_s)
    desk.decline(only(Given, desk.actions)[-1])
    assert all(desk.submit() for _ in range(32))


def test_a_job_names_neither_the_client_nor_its_wish_for_a_check():
    desk = Desk(check_share=0.01, proven=["ann"])
    desk.offer("ann")
    (job,) = desk.submit(user="me", session_id="mine", check=True)
    (raw,) = desk.submit(logprobs_mode="raw_logprobs", seed=3)
    assert (job.asked.user, job.asked.session_id, job.asked.check) == ("", "", False)
    assert (job.asked.logprobs, job.asked.logprobs_mode) == (0, "processed_logprobs")
    assert (raw.asked.logprobs_mode, raw.asked.seed) == ("raw_logprobs", 3)
    assert [starts_in(desk.finish(each))[0].fields["checked"] for each in (job, raw)] == [1, 0]


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"prompt": [1] * 4096}, PromptTooLong),
        ({"prompt": [1] * 1_000_000}, PromptTooLong),
        ({"prompt": [1000]}, BadInput),
        ({"prompt": [[]]}, BadInput),
        ({"logit_bias": {1000: 1}}, BadInput),
        ({"check": True}, BadInput),
    ],
)
def test_what_the_gateway_finds_wrong_is_refused_at_once(fields, kind):
    (end,) = Desk().submit(**fields)
    assert isinstance(end.error, kind)


@pytest.mark.parametrize(
    ("offer", "fields", "cause"),
    [
        (None, {}, "none is connected"),
        ({"version": 1}, {}, "serves is 1"),
        ({}, {"min_version": 9}, "published"),
        ({"slots": 0}, {}, "still loading"),
        ({"context": 1024}, {"max_tokens": None}, "holds only 1,024 tokens"),
        ({"lacks": frozenset({"temperature_above_2"})}, {"temperature": 3}, "temperature_above_2"),
    ],
)
def test_a_request_waits_a_bounded_time_and_is_told_why(offer, fields, cause):
    desk = Desk(wait_s=5)
    if offer is not None:
        desk.offer("ann", **offer)
    assert desk.submit(**fields) == desk.wait(4.5) == []
    (end,) = desk.wait(1)
    assert type(end.error) is Unavailable and cause in str(end.error)


def test_a_volunteer_gets_only_jobs_that_fit_and_the_others_hold_up_none():
    desk = Desk()
    desk.offer("small", context=1024, lacks=frozenset({"temperature_above_2"}))
    assert desk.submit(max_tokens=None) == desk.submit(temperature=3) == []
    assert desk.submit(prompt=[1] * 25) == []
    assert desk.submit(prompt=[1] * 24)[0].name == "small"
    assert [job.request for job in desk.offer("large", context=4096)] == ["1", "2", "3"]


def test_the_queue_is_bounded_and_waits_for_busy_volunteers():
    desk = Desk(wait_s=1, max_waiting=2)
    desk.offer("ann", slots=1)
    (job,) = desk.submit()
    assert desk.submit() == desk.submit() == desk.wait(5, lambda: desk.make(job)) == []
    assert isinstance(desk.submit()[0].error, Overloaded)
    desk(e.Withdrawn("2"))
    assert only(Given, desk.finish(job))[0].request == "3"


def test_work_goes_to_the_quickest_with_room_and_a_finished_choice_frees_its_slot():
    desk = Desk()
    desk.prove("slow", after_s=1.2)
    desk.offer("slow", slots=0)
    desk.prove("quick")
    desk.offer("slow")
    jobs = [desk.submit(n=4)[0] for _ in range(2)]
    assert [job.name for job in jobs] == ["quick", "slow"]
    assert desk.submit() == desk.make(jobs[1], 9) == []
    assert desk.make(jobs[1], ended=1)[0].name == "slow"


def test_a_silent_volunteer_loses_its_jobs_and_gets_none_until_it_speaks():
    desk = Desk()
    desk.offer("ann")
    desk.submit()
    desk.offer("bob", slots=1)
    assert desk.wait(SILENT_S - 1) == []
    (moved,) = only(Given, desk.wait(1.5))
    assert moved.name == "bob"
    assert desk.submit() == desk.wait(5, lambda: desk.make(moved)) == []
    assert desk.offer("ann")[0].name == "ann"


def test_a_stalled_job_moves_though_its_volunteer_speaks_but_a_lone_one_gets_longer():
    desk = Desk()
    desk.offer("ann")
    (job,) = desk.submit()
    desk.make(job)
    assert desk.wait(2 * STALL_S, lambda: desk.offer("ann")) == []
    desk.offer("bob")
    assert only(Given, desk.wait(TICK_S, lambda: desk.offer("ann")))[0].name == "bob"
    desk(e.Left(peer("ann")))
    assert not only(m.Recall, desk.wait(LONE_STALL_S))
    assert only(m.Recall, desk.wait(6 * STALL_S + 1))


def test_a_long_prompt_and_a_full_batch_are_not_taken_for_a_stall():
    desk = Desk()
    desk.offer("ann")
    (first,), (waiting,) = desk.submit(prompt=[1] * 2000), desk.submit(n=8)
    desk.offer("bob")
    assert desk.wait(100, lambda: desk.offer("ann")) == []
    assert desk.wait(40, lambda: desk.make(first)) == []
    assert only(e.End, desk.finish(waiting)) == [e.End("2")]


def test_minutes_of_work_outlast_a_pause_that_would_move_a_young_job():
    desk = Desk()
    desk.prove("ann")
    (job,) = desk.submit(max_tokens=None)
    desk.wait(300, lambda: desk.make(job))
    desk.offer("ann", slots=0)
    desk.prove("bob", after_s=20)
    assert desk.wait(5) == desk.wait(5, lambda: desk.make(job)) == []
    assert only(m.Recall, desk.wait(60)) == [m.Recall(job.id)]


def test_a_pause_of_the_gateway_is_not_taken_for_silence():
    desk = Desk()
    desk.offer("ann")
    desk.offer("bob")
    (job,) = desk.submit()
    desk.wait(1, lambda: desk.make(job))
    desk.now += 60
    assert desk(e.Tick()) == []


@pytest.mark.parametrize(("burst", "per_tick"), [(1, 1), (900, 0)])
def test_a_job_moves_to_a_far_quicker_volunteer_by_its_recent_pace(burst, per_tick):
    desk = Desk()
    desk.prove("quick", after_s=0.5)
    desk.offer("quick", slots=0)
    desk.offer("slow")
    (job,) = desk.submit()
    desk.offer("quick")
    desk.make(job, burst)
    (moved,) = only(Given, desk.wait(5, lambda: desk.make(job, per_tick)))
    assert moved.name == "quick"


def test_a_stranger_that_calls_every_request_bad_fails_none_and_loses_its_standing():
    desk = Desk(proven=["eve"])
    desk.offer("eve")
    desk.offer("ann", 4)  # it is still loading
    desk.submit(min_version=5)
    for _ in range(5):
        desk.decline(only(Given, desk.actions)[-1])
        desk.wait(10, lambda: desk.offer("eve"))
    desk.decline(only(Given, desk.actions)[-1])
    assert not only(e.End, desk.actions)
    (job,) = desk.offer("ann")
    assert only(e.End, desk.finish(job)) == [e.End("1")]
    assert desk.volunteer("eve").state == "on probation"


def test_a_request_that_all_decline_blames_neither_the_client_nor_them():
    desk = Desk(proven=["ann", "bob"], wait_s=5)
    desk.offer("ann")
    desk.offer("bob")
    desk.submit()
    while not (ends := only(e.End, desk.actions)):
        desk.decline(only(Given, desk.actions)[-1])
        desk.wait(TICK_S)
    assert type(ends[0].error) is Unavailable and "no, thanks" in str(ends[0].error)
    assert desk.now < 10 and len(only(Given, desk.actions)) < 10
    assert desk.volunteer("ann").is_proven and desk.volunteer("bob").is_proven


@pytest.mark.parametrize(
    ("prompt", "proven", "kind"),
    [("text", ["ann"], SaidTooLong), ("text", [], Unavailable), ([1], ["ann"], Unavailable)],
)
def test_only_a_proven_volunteer_may_call_a_prompt_too_long_and_only_if_we_cannot_count(
    prompt, proven, kind
):
    desk = Desk(proven=proven, wait_s=0.5)
    desk.offer("ann")
    desk.decline(*desk.submit(prompt=prompt), "length")
    assert type(desk.wait(0.75)[-1].error) is kind
    assert bool(desk.volunteer("ann").rest_s) == (prompt != "text")


def test_logits_that_are_not_finite_fail_a_request_at_once_on_a_second_opinion():
    desk = Desk(proven=["ann", "bob", "cat"])
    for name in ("ann", "bob", "cat"):
        desk.offer(name)
    (second,) = desk.decline(desk.submit()[0], "logits")
    (end,) = desk.decline(second, "logits")
    assert isinstance(end.error, LogitsNotFinite)
    assert all(v.is_proven and not v.rest_s for v in desk.dispatcher.roster.present.values())
    (first,) = desk.submit()
    desk.finish(desk.decline(first, "logits")[0])
    assert not desk.volunteer(first.name).is_proven


@pytest.mark.parametrize(
    ("engines", "is_named", "may_work"),
    [("any", False, True), ("named", True, True), ("named", False, False), ("none", True, False)],
)
def test_the_owner_chooses_who_may_be_an_engine(engines, is_named, may_work):
    desk = Desk(engines=engines)
    invitees = (Invitee("ann", RUN, bytes(key_of("ann").verify_key)),) * is_named
    guests = GuestList(run=RUN, epoch=0, time_ms=0, publisher=RUN, common=RUN, invitees=invitees)
    desk(e.RunChanged(run_of(range(6), guests=guests)))
    desk.prove("ann")  # a record as a built-in server does not help
    (job,) = desk.submit()
    actions = desk.begin(job, is_engine=True)
    assert [type(each) for each in actions] == ([] if may_work else [m.Recall, m.Barred])
    assert not desk.dispatcher.roster.dropped
    assert len(desk.offer("bob")) == (not may_work)


def test_a_request_waits_its_turn_even_if_it_may_not_wait_for_a_volunteer_to_come():
    desk = Desk(wait_s=0)
    desk.offer("ann", slots=1)
    (job,) = desk.submit() + desk.submit() + desk.wait(1)
    assert only(Given, desk.finish(job))[0].request == "2"


def test_the_more_streams_there_are_the_longer_their_tokens_are_gathered():
    desk = Desk(proven=["ann"])
    desk.offer("ann", slots=1000)
    jobs = [desk.submit(stream=n % 2 == 0)[0] for n in range(1000)]
    assert [jobs[n].gather_ms for n in (0, 399, 999)] == [200, 200, 500]
    for job in jobs:
        desk.finish(job, 0, 1)
    assert desk.submit()[0].gather_ms == 200


def test_nothing_more_is_returned_from_a_revoked_version():
    desk, jobs = Desk(check_share=1), {}
    for version in (0, 3, 4, 5):
        desk.offer("ann", version)
        (jobs[version],) = desk.submit(min_version=0)
        desk.begin(jobs[version])
    desk.sign(jobs[5])  # it waits for its check
    line = {2: Version(served(2)[1]), 3: Version(served(3)[1]), 4: Version(bytes(32))}
    assert desk(e.RunChanged(Run(RUN, line))) == [m.Recall(jobs[4].id)]  # 0 is only pruned
    assert desk.judge(jobs[5], has_record=True) == []
    assert [job.request for job in desk.offer("ann", 3)] == ["3", "4"]


def test_requests_are_told_at_once_that_the_run_has_ended():
    desk = Desk()
    desk.offer("ann", slots=1)
    desk.submit() + desk.submit()
    actions = desk(e.RunChanged(run_of(range(6), ending="it is over"))) + desk.submit()
    assert [type(end.error) for end in only(e.End, actions)] == [RunEnded] * 3


def test_a_request_that_kills_every_volunteer_ends():
    desk = Desk()
    desk.submit()
    for number in range(MAX_FAILURES):
        desk.offer(f"v{number}")
        last = desk(e.Left(peer(f"v{number}")))[-1]
    assert type(last.error) is Unavailable and "left" in str(last.error)


@pytest.mark.parametrize("by_id", [True, False])
def test_an_episodes_turns_go_to_one_volunteer_while_it_is_fit(by_id):
    desk = Desk(proven=["ann", "bob"])
    desk.offer("ann", slots=1)

    def turn(number):
        return desk.submit(**{"session_id": "x"} if by_id else {"prompt": [2, 3] * number})

    desk.finish(turn(1)[0], after_s=2)
    (other,) = desk.submit(prompt=[9])
    assert desk.submit(prompt=[8]) == turn(2) == []
    (second,) = only(Given, desk.finish(other))  # it goes before the older request
    assert second.request == "4"
    (older,) = only(Given, desk.finish(second))
    desk.offer("bob")
    assert turn(3) == []
    (third,) = only(Given, desk.wait(11, lambda: desk.make(older)))
    assert third.name == "bob"


@pytest.mark.parametrize("seed", range(20))
def test_whatever_volunteers_do_every_request_and_every_job_ends_once(seed):
    engines = "any" if seed % 3 else "none"
    desk = Desk(check_share=seed % 2 / 2, wait_s=20, max_waiting=8, engines=engines)
    rng, withdrawn, judged = random.Random(seed), set(), 0

    def judge(**verdict):
        nonlocal judged
        if checks := only(e.Check, desk.actions)[judged:]:
            judged += 1
            if verdict:
                desk.judge(checks[0].job, **verdict)
            else:
                desk(e.Checked(checks[0].job.id, Unavailable("no memory")))
        return checks

    def withdraw():
        withdrawn.add(request := str(rng.randint(0, desk.count)))
        desk(e.Withdrawn(request))

    def act(step):
        name, desk.now = f"v{rng.randrange(3) + step // 100}", desk.now + rng.expovariate(3)
        fields = {"n": rng.randint(1, 3), "stream": bool(step % 2), "prompt": [1] * (1 + step % 3)}
        acts = [
            *[lambda: desk.submit(**fields, min_version=rng.choice([None, 5]))] * 3,
            *[lambda: desk.offer(name, rng.randint(2, 5), rng.randint(0, 4))] * 4,
            *[lambda: desk(e.Tick()), lambda: judge(has_record=True)] * 3,
            lambda: judge(**rng.choice([{"fault": "false"}, {"doubt": "odd"}, {}])),
            lambda: desk(e.Left(peer(name))) if rng.random() < 0.8 else desk.say(name, BadInput()),
            lambda: desk(e.Pardoned(peer(name))),
            withdraw,
        ]
        if jobs := [job for job in only(Given, desk.actions[-30:]) if job.transcript.open]:
            job = rng.choice(jobs)
            acts += [lambda: desk.sign(job, 0, 2), lambda: desk.make(job, 2, rng.randint(0, 1))] * 3
            acts.append(lambda: desk.decline(job, rng.choice(["request", "logits", "volunteer"])))
            if not job.transcript.start:
                acts.append(lambda: desk.begin(job, rng.randint(2, 6), rng.random() < 0.3))
        rng.choice(acts)()

    for step in range(600):
        act(step)
    for id_ in list(desk.dispatcher.roster.present):
        desk(e.Left(id_))
    for _ in range(20):
        while judge(has_record=True):
            pass
        desk.wait(10)
    ends = Counter(end.request for end in only(e.End, desk.actions))
    assert set(ends.values()) == {1} and len(ends) <= desk.count <= len(ends.keys() | withdrawn)
    whole = [credit.request for credit in only(e.Credit, desk.actions) if credit.is_whole]
    assert whole == [end.request for end in only(e.End, desk.actions) if not end.error]
    assert desk.dispatcher.waiting_count == desk.dispatcher.board.running_count == 0
    assert not desk.dispatcher.board.jobs
    volunteers = filter(None, (desk.volunteer(f"v{n}") for n in range(9)))
    assert {(v.used_slots, v.unread_tokens, len(v.jobs)) for v in volunteers} <= {(0, 0, 0)}
