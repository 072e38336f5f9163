"""Takes each request from its arrival to its end, through as many jobs as it needs.

A request has at most one job at a time, and ends exactly once: with an `End`, or when its client
withdraws it. Only what the gateway itself finds wrong with a request blames the client. Whatever a
volunteer says or does, the request goes to another.

A stream carries on from the tokens that its client has, unless those turn out to be suspect. Any
other request starts again, so that one volunteer makes and signs all of its reply.

A volunteer's unchecked reply waits for the checks of those that it finished or broke off earlier.
So does the end of a stream, and its move to another volunteer. However slow the checks are, a cheat
therefore gets through only the replies before its first sampled one.
"""

import math
import random
from collections.abc import Iterable, Mapping
from typing import assert_never

from pulse_p2p.api.backend import CheckFailed, LogitsNotFinite, RunEnded
from pulse_p2p.errors import PulseError, describe, printable
from pulse_p2p.rollouts.core import events, messages
from pulse_p2p.rollouts.core.accusing import Accusing
from pulse_p2p.rollouts.core.board import Board
from pulse_p2p.rollouts.core.events import Action, Event
from pulse_p2p.rollouts.core.intake import Intake
from pulse_p2p.rollouts.core.job import Job
from pulse_p2p.rollouts.core.messages import Declined, Done, Made, Ready
from pulse_p2p.rollouts.core.policy import Policy, Run
from pulse_p2p.rollouts.core.request import Request
from pulse_p2p.rollouts.core.roster import NO_CAPACITY, Roster, Volunteer
from pulse_p2p.rollouts.core.routing import LONE_STALL_S, SILENT_S
from pulse_p2p.rollouts.core.transcript import run_label
from pulse_p2p.rollouts.core.verdicts import Verdict
from pulse_p2p.weights.precision import Precision

TICK_S = 0.25  # how often the driver sends a `Tick`
CHECK_TRIES, _CHECK_AGAIN_S = 3, 2.0  # for a check that fails to run
NAMING_S = 10.0  # for the publisher to accept a newcomer's named invite
_MOST_NEEDED = 256  # versions, so that a job that never ends cannot fill the disk
_SELECTS = "its rewards are too far above the other volunteers' to be chance"


class Dispatcher:
    """`rng` picks the seeds and the replies to check, so volunteers must not predict it."""

    def __init__(
        self,
        policy: Policy,
        rng: random.Random,
        dropped: Mapping[str, str] | None = None,
        proven: Iterable[str] = (),
    ) -> None:
        self.roster = Roster(dropped or {}, proven)
        self.accusing = Accusing(self.roster)
        self._out: list[Action] = []
        self.board = Board(self.roster, self._out.append)
        self._intake = Intake(policy, rng, self.roster, self.board, self.accusing, self._out.append)
        self._router, self._rewards = self._intake.router, self._intake.rewards
        self.counts, self._policy = self._intake.counts, policy
        self._ticked_at = -math.inf

    @property
    def run(self) -> Run:
        return self._router.run

    @property
    def waiting_count(self) -> int:
        return self._intake.waiting_count

    @property
    def oldest_needed(self) -> int:
        """The oldest version that the check of an open job, or of the next one, may read."""
        starts = [job.versions.start for job in self.board.jobs.values()]
        head = self.run.head
        return max(min([head - self._policy.max_lag, *starts]), head - _MOST_NEEDED, 0)

    def handle(self, event: Event, now: float) -> list[Action]:
        may_start = True
        match event:
            case events.Heard():
                may_start = self._hear(event.volunteer, event.message, now)
            case events.Submitted():
                self._intake.submit(event, now)
            case events.Withdrawn():
                if request := self._intake.requests.get(event.request):
                    self._intake.forget(request, now)
            case events.Left():
                if volunteer := self.roster.present.get(event.volunteer):
                    self.roster.leave(volunteer)
                    self._take_jobs_back(volunteer, "left", now)
                    self._settle(volunteer, now)
            case events.Checked():
                if job := self.board.jobs.get(event.job):
                    self._checked(job, event.result, now)
            case events.Rewarded():
                self._rewards.rewarded(event.request, event.reward)
                may_start = False
            case events.Pardoned():
                self._pardon(event.volunteer, now)
            case events.RunChanged():
                self._follow(event.run, now)
            case events.Tick():
                self._tick(now)
            case _:
                assert_never(event)
        if may_start:
            self._intake.dispatch(now)
        actions = self._out[:]
        self._out.clear()
        return actions

    def _follow(self, run: Run, now: float) -> None:
        """A new key may revoke versions. Nothing more that they made is returned."""
        has_new_guests = run.guests is not self.run.guests
        self._router.follow(run, now)
        for request in list(self._intake.requests.values()) if run.ending else ():
            self._intake.end(request, RunEnded(run.ending), now)
        for job in list(self.board.jobs.values()):
            if reason := job.follow(run):
                self._break_off(job, reason, now)
        for volunteer in self.roster.present.values():
            self._router.locate(volunteer, now)
            if has_new_guests:
                self._review_bar(volunteer, now)

    def _tick(self, now: float) -> None:
        self._intake.expire(now)
        # After a long gap between ticks the gateway itself was stalled, so blame no volunteer.
        if now - self._ticked_at < SILENT_S / 2:
            self._review_jobs(now)
            self._review_newcomers(now)
        self._ticked_at = now
        for volunteer in {
            job.volunteer: 0 for job in self.board.jobs.values() if not job.is_running
        }:
            self._settle(volunteer, now)
        for volunteer in self.roster.present.values():
            if volunteer.bar != volunteer.told_bar and now - volunteer.assigned_at >= NAMING_S:
                self._tell_bar(volunteer)
        for id_, since in self._rewards.selectors(now):
            self._drop(events.Drop(id_, _SELECTS, suspect_since=since), now)

    # Its volunteer answers

    def _hear(self, id_: str, message: messages.Message | PulseError, now: float) -> bool:
        """Returns whether a job may be able to start. Most messages only bring tokens."""
        if not (volunteer := self.roster.present.get(id_)):
            self._review_bar(volunteer := self.roster.join(id_, now), now)
        volunteer.heard_at = now
        if isinstance(message, Ready):
            if (volunteer.serves, volunteer.capacity) == (message.served, message.capacity):
                return False
            volunteer.serves, volunteer.capacity = message.served, message.capacity
            if message.served:
                self._hear_precision(volunteer, message.capacity.precision, now)
            self._router.locate(volunteer, now)
            self._intake.backlog.divide_at(message.capacity.context)
            self.roster.update(volunteer)
        elif isinstance(message, PulseError):
            self._drop(events.Drop(id_, describe(message)), now)
        elif not (isinstance(message, Made | Done | Declined) and message.job in volunteer.jobs):
            return False
        elif (job := self.board.jobs[message.job]).is_running:
            try:
                if isinstance(message, Made):
                    return self._made(job, message.data, now)
                if isinstance(message, Done):
                    self._done(job, message.receipt, now)
                else:
                    self._declined(job, message, now)
            except PulseError as error:
                self._drop(events.Drop(id_, describe(error), job), now)
        return True

    def _made(self, job: Job, data: bytes, now: float) -> bool:
        volunteer, before = job.volunteer, job.token_count
        has_start = job.hear(data, now)
        if job.token_count > before:
            self.counts["tokens"] += job.token_count - before
            volunteer.made_at = now
        if has_start:
            self._hear_precision(volunteer, job.precision, now)
            if job.is_engine != volunteer.is_engine:
                volunteer.is_engine = job.is_engine
                self._review_bar(volunteer, now, at_once=True)
            if job.is_running and (reason := job.follow(self.run)):
                volunteer.failed(now)
                self._break_off(job, reason, now)
            if not job.is_running:
                return True
        if job.flows and job.is_confirmed and (delivery := job.deliver()):
            self._out.append(events.Deliver(job.request.id, delivery))
        return self.board.update(job)

    def _done(self, job: Job, receipt: bytes, now: float) -> None:
        volunteer, job.receipt = job.volunteer, receipt
        job.check_receipt(receipt, run_label(self.run.id), volunteer.id)
        self.board.stop(job, recalls=False)
        job.heard_at = now
        self._settle(volunteer, now)

    def _declined(self, job: Job, declined: Declined, now: float) -> None:
        request, volunteer = job.request, job.volunteer
        cause, reason = declined.cause, printable(declined.reason)
        if cause == "length" and request.is_known_to_fit:
            cause = "request"
        self.board.stop(job, recalls=False)
        is_new = cause == "request" and volunteer not in request.refusals
        if cause in ("volunteer", "pause") or is_new:  # a pause is only its own word
            volunteer.failed(now)
        if cause != "volunteer":
            request.refused(volunteer, reason, cause, now)
        if cause == "logits" and self._are_logits_to_blame(request):
            return self._intake.end(request, LogitsNotFinite(), now)
        self._rewards.given_up(request.id)
        if cause == "volunteer" or job.token_count:
            return self._break_off(job, f"{volunteer.id} gave up: {reason}", now)
        self.board.close(job)
        return self._intake.backlog.add(request)  # this is not one of its ten tries

    def _are_logits_to_blame(self, request: Request) -> bool:
        """It takes the word of most volunteers, or of all who could ever do the request."""
        witnesses = {
            v.id: v.is_proven for v, each in request.refusals.items() if each.cause == "logits"
        }
        return self.roster.are_most(witnesses) or not self._router.candidates(request)

    # It is checked

    def _settle(self, volunteer: Volunteer, now: float) -> None:
        """Ask for the checks of its finished jobs, and release those that wait for none."""
        is_blocked = False
        for job in self.board.of(volunteer, are_running=False):
            job.needs_check |= job.is_due_check or volunteer.owes_check or self.accusing.is_stuck
            if not job.is_confirmed:
                if now - job.heard_at >= LONE_STALL_S:
                    self._break_off(job, f"{volunteer.id} answered from another version", now)
            elif not (job.needs_check or is_blocked):
                self._release(job, now, is_checked=False)
            elif job.needs_check and not job.is_being_checked and now >= job.retry_check_at:
                job.is_being_checked = True
                self._out.append(events.Check(job))
            is_blocked |= job.needs_check

    def _checked(self, job: Job, result: Verdict | PulseError, now: float) -> None:
        volunteer, job.is_being_checked = job.volunteer, False
        if isinstance(result, PulseError):
            self._not_checked(job, result, now)
            return
        self.accusing.ran(now, has_passed=not (result.fault or result.doubt))
        if result.fault:
            for id_ in self.accusing.accuse(volunteer, result.fault, now):
                self._pardon(id_, now)
        if result.fault and not self.accusing.doubt:
            self._drop(events.Drop(volunteer.id, result.fault, job), now)
        elif reason := result.fault or result.doubt:
            self._demote(volunteer, now, is_doubt=True)
            self._intake.discard(job, f"its check did not pass: {reason}", now)
        else:
            if result.has_record and not volunteer.is_proven:
                volunteer.is_proven = True
                self._out.append(events.Trust(volunteer.id, True))
            job.needs_check = volunteer.owes_check = False
            self._release(job, now, is_checked=True)
        self._settle(volunteer, now)

    def _not_checked(self, job: Job, error: PulseError, now: float) -> None:
        """The reply may have been built to break its check, so one other volunteer gets a try."""
        request, volunteer = job.request, job.volunteer
        self.accusing.did_not_run(job.id, volunteer, describe(error))
        job.failed_checks += 1
        job.retry_check_at = now + _CHECK_AGAIN_S * job.failed_checks
        if job.failed_checks < CHECK_TRIES:
            return None
        has_others = any(v is not volunteer for v in self._router.candidates(request))
        if self.accusing.is_stuck or request.failures or not has_others:
            return self._intake.end(request, CheckFailed(self.accusing.trouble), now)
        volunteer.failed(now)
        return self._intake.discard(job, f"its check did not run: {describe(error)}", now)

    # The client gets it, or it goes elsewhere

    def _release(self, job: Job, now: float, *, is_checked: bool) -> None:
        request, volunteer, is_whole = job.request, job.volunteer, not job.failure
        self._out.append(
            events.Deliver(request.id, job.deliver(is_checked=is_checked, is_whole=is_whole))
        )
        self.board.close(job, is_whole=is_whole, is_checked=is_checked)
        if job.failure:
            return self._intake.retry(request, job.failure, now)
        self.counts["checked"] += is_checked
        volunteer.is_proven |= not self._policy.check_share
        volunteer.succeeded()
        self.roster.update(volunteer)
        self._router.answered(job, is_checked=is_checked)
        for other, refusal in request.refusals.items():  # the request could be done after all
            if other is not volunteer and (
                refusal.version in job.named or refusal.cause != "logits"
            ):
                self._demote(other, now)
        return self._intake.end(request, None, now)

    def _review_jobs(self, now: float) -> None:
        """Move the jobs that have stalled, or that an idle volunteer would finish far sooner."""
        router, idle = self._router, self._router.idle()
        for job in [job for job in self.board.jobs.values() if job.is_running]:
            volunteer = job.volunteer
            job.measure(now)
            if (is_silent := router.is_silent(job, now)) or router.has_stalled(job, now):
                others = (v for v in router.willing(job.request) if v is not volunteer)
                if router.has_stalled(job, now - LONE_STALL_S) or any(others):
                    volunteer.failed(now)
                    if is_silent:  # if it is there, it answers the recall with a new offer
                        volunteer.capacity = NO_CAPACITY
                    self._rewards.given_up(job.request.id)
                    self._break_off(job, f"{volunteer.id} stalled", now)
            elif idle and router.is_outpaced(job, idle, now):
                router.outpaced(job, now)
                self._break_off(job, f"{volunteer.id} was too slow", now)
                self._intake.dispatch(now)
                idle = router.idle()

    def _review_newcomers(self, now: float) -> None:
        """Newcomers must not hold requests in the checker's queue while proven volunteers idle."""
        for job in self._router.stranded(self.board.jobs.values(), now):
            self._intake.abandon(job, "too many newcomers were waiting for the checker", now)
            self._intake.dispatch(now)

    def _break_off(self, job: Job, reason: str, now: float) -> None:
        """A stream's held tokens are checked even now, and a stream that flowed waits for that.

        Otherwise a cheat could send junk on all its streams, and then break them all off.
        """
        volunteer = job.volunteer
        is_held = job.request.is_streamed and job.is_due_check
        is_behind_check = job.delivered_tokens and self.board.awaits_check(volunteer)
        is_refused = (job.is_engine and volunteer.bar) or not self._policy.takes(job.precision)
        if (is_held or is_behind_check) and not is_refused and job.break_off(reason):
            self.board.stop(job)
        else:
            self._intake.abandon(job, reason, now)

    # A volunteer's standing

    def _demote(self, volunteer: Volunteer, now: float, *, is_doubt: bool = False) -> None:
        volunteer.demote()
        volunteer.failed(now)
        self.roster.update(volunteer)
        self._out.append(events.Trust(volunteer.id, False, is_doubt))

    def _drop(self, drop: events.Drop, now: float) -> None:
        """Nothing more that it made is returned, even if that would pass a check."""
        if drop.volunteer in self.roster.dropped:
            return
        self.roster.dropped[drop.volunteer] = drop.reason
        if volunteer := self.roster.find(drop.volunteer):
            volunteer.demote()
            for job in [self.board.jobs[number] for number in volunteer.jobs]:
                self._intake.discard(job, f"{volunteer.id} was dropped: {drop.reason}", now)
            self._review_bar(volunteer, now)
        self._out.append(drop)

    def _pardon(self, id_: str, now: float) -> None:
        if self.roster.dropped.pop(id_, None):
            self._out.append(events.Pardon(id_))
        if volunteer := self.roster.present.get(id_):
            self._review_bar(volunteer, now)

    def _hear_precision(self, volunteer: Volunteer, precision: Precision, now: float) -> None:
        if precision != volunteer.precision:
            volunteer.precision = precision
            self._review_bar(volunteer, now, at_once=not self._policy.takes(precision))

    def _review_bar(self, volunteer: Volunteer, now: float, *, at_once: bool = False) -> None:
        """A newcomer's named invite may be about to be accepted, so it is not told at once."""
        dropped = self.roster.dropped.get(volunteer.id)
        bar = self._policy.why_no_work(
            self.run, volunteer.id, volunteer.precision, is_engine=volunteer.is_engine
        )
        volunteer.bar = dropped or bar
        self.roster.update(volunteer)
        if volunteer.bar:
            self._take_jobs_back(volunteer, f"was sent away: {volunteer.bar}", now)
        if at_once or dropped or volunteer.replies or not volunteer.bar:
            self._tell_bar(volunteer)

    def _tell_bar(self, volunteer: Volunteer) -> None:
        if (bar := volunteer.bar) != volunteer.told_bar:
            volunteer.told_bar = bar
            barred = messages.Barred(bar and bar[: messages.MAX_REASON_CHARS])
            self._out.append(events.Send(volunteer.id, [barred]))

    def _take_jobs_back(self, volunteer: Volunteer, why: str, now: float) -> None:
        for job in self.board.of(volunteer, are_running=True):
            volunteer.failed(now)
            self._rewards.given_up(job.request.id)
            self._break_off(job, f"{volunteer.id} {why}", now)
