"""The gateway's decisions: who gets a request, when it moves, and which replies are checked.

A request has at most one job at a time, and ends exactly once: with a whole `Release`, with a
`Refuse`, or when its client withdraws it. Every job ends with a `Release` or a `Discard`.

A stream carries on from the tokens that its client has. Any other request starts again, so that
one volunteer makes and signs all of its reply.
"""

import heapq
import itertools
import math
import random
from collections.abc import Iterable, Mapping
from typing import Literal, assert_never

from pulse_p2p.rollouts.core import events
from pulse_p2p.rollouts.core.events import Action, Event, Submitted
from pulse_p2p.rollouts.core.jobs import LONE_STALL_S, SILENT_S, Backlog, Job, Request
from pulse_p2p.rollouts.core.messages import GATHER_MS, MAX_GATHER_MS
from pulse_p2p.rollouts.core.policy import Policy
from pulse_p2p.rollouts.core.roster import Roster, Volunteer

TICK_S = 0.25  # how often the driver sends a `Tick`
MAX_FAILURES = 10  # of one request's jobs, so that a request that kills volunteers ends
MAX_QUEUED_S = 600.0  # behind other requests; OpenAI's clients have given up by then
_WRITES_PER_S = 1000  # to all the clients that stream
_ANY = 2**63


class Dispatcher:
    """`rng` picks the replies to check, so volunteers must not be able to predict it."""

    def __init__(self, policy: Policy, rng: random.Random, dropped: Iterable[str] = ()) -> None:
        self.roster = Roster(dropped)
        self.running_count = self._stream_count = 0
        self._policy, self._rng = policy, rng
        self._line: Mapping[int, bytes] = {}
        self._head = 0
        self._requests: dict[int, Request] = {}
        self._backlog = Backlog()
        self._jobs: dict[int, Job] = {}
        self._job_ids = itertools.count()
        self._ticked_at = -math.inf
        self._out: list[Action] = []

    @property
    def waiting_count(self) -> int:
        return len(self._requests) - self.running_count

    def handle(self, event: Event, now: float) -> list[Action]:
        match event:
            case events.Progressed():
                if not self._progress(event, now):
                    return []  # by far the most common case
            case events.Began() | events.Finished() | events.GaveUp():
                if (job := self._jobs.get(event.job)) and job.is_running:
                    self._heard(job, event, now)
            case events.Submitted():
                self._submit(event, now)
            case events.Withdrawn():
                self._withdraw(event.request)
            case events.Offered():
                if not self._offer(event, now):
                    return []
            case events.Left():
                self._leave(event.worker, "left", now)
            case events.Lied():
                self._drop(event.worker, event.reason, now)
            case events.Passed() | events.Unchecked():
                if job := self._jobs.get(event.job):
                    self._judged(job, event, now)
            case events.LineChanged():
                self._follow(event.weights_ids, now)
            case events.Tick():
                self._expire(now)
                if now - self._ticked_at < SILENT_S / 2:  # or it is we who have been silent
                    self._review(now)
                self._ticked_at = now
            case _:
                assert_never(event)
        self._dispatch(now)
        actions, self._out = self._out, []
        return actions

    # Requests

    def _submit(self, asked: Submitted, now: float) -> None:
        if self.waiting_count >= self._policy.max_waiting:
            reason = f"{self.waiting_count} requests are waiting for volunteers; try again soon"
            self._out.append(events.Refuse(asked.request, 429, reason))
            return
        self._requests[asked.request] = request = Request(asked, now, now)
        self._backlog.add(request)

    def _withdraw(self, number: int) -> None:
        if request := self._requests.pop(number, None):
            self._backlog.remove(request)
            if job := request.job:
                self._stop(job)
                self._close(job, events.Discard(job.id))

    def _refuse(self, request: Request, status: Literal[400, 503], reason: str) -> None:
        self._withdraw(request.asked.request)
        self._out.append(events.Refuse(request.asked.request, status, reason))

    def _versions(self, asked: Submitted) -> range:
        if asked.version is not None:
            return range(asked.version, asked.version + 1)
        lagging = max(self._head - self._policy.max_lag, 0)
        return range(lagging if asked.min_version is None else asked.min_version, _ANY)

    def _follow(self, line: Mapping[int, bytes], now: float) -> None:
        """A new key may revoke versions. Nothing more that they made is returned."""
        self._line, self._head = line, max(line, default=0)
        for volunteer in self.roster.present.values():
            volunteer.version = self._on_line(volunteer.serves)
        oldest = min(line, default=0)  # any before it were only pruned
        for job in list(self._jobs.values()):
            if job.served and job.served[0] >= oldest and self._on_line(job.served) is None:
                self._abandon(job, f"version {job.served[0]} was revoked", now)

    def _on_line(self, served: events.Served | None) -> int | None:
        return served[0] if served and self._line.get(served[0]) == served[1] else None

    def _expire(self, now: float) -> None:
        """A request waits long for its turn, but only briefly for a suitable volunteer to exist."""
        queues = [list(queue.values()) for queue in self._backlog.queues]
        for queue in queues + [[request] for request in self._backlog.retries.values()]:
            versions = self._versions(queue[0].asked)
            is_served = any(self.roster.serving(versions))
            for request in queue:
                if is_served:
                    request.hopeful_at = now
                if not is_served and now - request.hopeful_at >= self._policy.wait_s:
                    self._refuse(request, 503, self._why_nobody(versions))
                elif now - request.queued_at >= MAX_QUEUED_S:
                    self._refuse(request, 503, f"no volunteer had room within {MAX_QUEUED_S:g} s")

    def _why_nobody(self, versions: range) -> str:
        present = self.roster.present.values()
        wanted = f"version {versions.start}{' or newer' if versions.stop == _ANY else ''}"
        served = [v.version for v in present if v.version is not None and v.slots]
        if not self._line or versions.start > self._head:
            cause = "it has not been published"
        elif not present:
            cause = "none is connected; one joins with `pulse-p2p serve --join INVITE --work`"
        elif served:
            cause = f"the newest that any of the {len(present)} connected serves is {max(served)}"
        else:
            cause = f"the {len(present)} connected are still loading, or have reached a cap"
        return f"no volunteer took work on {wanted} within {self._policy.wait_s:g} s: {cause}"

    # Routing

    def _dispatch(self, now: float) -> None:
        if not self.roster.has_room:
            return
        for request in list(self._backlog.retries.values()):
            self._retry(request, now)
        oldest_first = sorted((next(iter(queue)), queue) for queue in self._backlog.queues)
        while oldest_first:
            number, queue = heapq.heappop(oldest_first)
            request = queue[number]
            if free := self.roster.free(self._versions(request.asked), now):
                self._start(request, self.roster.choose(free, request.asked.sequences, now), now)
                if queue:
                    heapq.heappush(oldest_first, (next(iter(queue)), queue))

    def _retry(self, request: Request, now: float) -> None:
        """A request that has been let down waits for a proven volunteer, if there is one.

        One that was called bad gets a second opinion, or a liar could turn every request away.
        That comes from a built-in server if it can, since those do some jobs that engines decline.
        """
        versions, refusal = self._versions(request.asked), request.refusal
        fit: Iterable[Volunteer] = self.roster.serving(versions)
        free = self.roster.free(versions, now)
        if refusal:
            others = {v for v in fit if v is not refusal[0]}
            if not (fit := {v for v in others if not v.is_engine} or others):
                self._refuse(request, 400, refusal[1])
                return
            free = [v for v in free if v in fit]
        if proven := [v for v in free if v.is_proven]:
            free = proven
        elif not free or any(v.is_proven and not v.rest_s for v in fit):
            return
        self._start(request, max(free, key=lambda v: v.promise(request.asked.sequences)), now)

    def _start(self, request: Request, volunteer: Volunteer, now: float) -> None:
        share, asked = self._policy.check_share, request.asked
        is_checked = share > 0 and (not volunteer.is_proven or self._rng.random() < share)
        versions = self._versions(asked)
        job = Job(
            next(self._job_ids), request, volunteer, versions, is_checked, now, now, asked.sequences
        )
        self._backlog.remove(request)
        self._jobs[job.id] = request.job = job
        self.running_count += 1
        self._stream_count += asked.is_streamed
        volunteer.take(job.id, asked.sequences, now)
        self.roster.update(volunteer)
        is_held = is_checked or not asked.is_streamed
        self._out.append(
            events.Start(
                job.id, asked.request, volunteer.id, versions.start, is_held, self._gather_ms()
            )
        )

    def _gather_ms(self) -> int:
        """A write to a client costs as much as ten tokens, so many streams get fewer each."""
        return min(max(self._stream_count * 1000 // _WRITES_PER_S, GATHER_MS), MAX_GATHER_MS)

    def _review(self, now: float) -> None:
        """Move the jobs that have stalled, or that an idle volunteer would finish far sooner."""
        idle = [v for v in self.roster.free(range(_ANY), now) if v.is_proven]
        quickest = max(idle, key=lambda v: v.promise(1), default=None)
        for job in [job for job in self._jobs.values() if job.is_running]:
            volunteer = job.volunteer
            if (is_silent := job.is_unanswered(now)) or job.has_stalled(now):
                others = (v for v in self.roster.serving(job.versions) if v is not volunteer)
                if now - job.heard_at >= LONE_STALL_S or any(others):
                    volunteer.failed(now)
                    if is_silent:  # if it is there, it answers the recall with a new offer
                        volunteer.slots = 0
                    self._break_off(job, f"{volunteer.id} stalled", now)
            elif quickest and self._would_gain(job, quickest, now):
                volunteer.measure(job.pace(now))
                self._break_off(job, f"{volunteer.id} was too slow", now)
                self._dispatch(now)

    def _would_gain(self, job: Job, rival: Volunteer, now: float) -> bool:
        if rival is job.volunteer or not (rival.has_room and job.is_outpaced_by(rival, now)):
            return False
        return rival.serves_one_of(self._versions(job.request.asked))

    def _progress(self, event: events.Progressed, now: float) -> bool:
        """Returns whether it frees slots. A job keeps its last slot until it is signed."""
        if not (event.tokens and (job := self._jobs.get(event.job)) and job.is_running):
            return False
        job.tokens += event.tokens
        job.heard_at = job.volunteer.heard_at = now
        if freed := min(event.ended, job.slots - 1):
            self._free(job, freed)
        return bool(freed)

    # The ways in which a job ends

    def _heard(
        self, job: Job, event: events.Began | events.Finished | events.GaveUp, now: float
    ) -> None:
        request, volunteer = job.request, job.volunteer
        if isinstance(event, events.Finished):
            self._vacate(job)
            volunteer.measure(job.pace(now))
            if job.is_checked:
                self._out.append(events.Check(job.id))
            else:
                volunteer.is_proven |= not self._policy.check_share
                self._release(job, now)
        elif isinstance(event, events.Began):
            self._began(job, event, now)
        elif event.is_bad and request.refusal:
            self._vacate(job)
            self._refuse(request, 400, event.reason)
        else:
            if event.is_bad:
                request.refusal = volunteer, event.reason
            else:
                volunteer.failed(now)
            self._vacate(job)
            self._break_off(job, f"{volunteer.id} gave up: {event.reason}", now)

    def _began(self, job: Job, event: events.Began, now: float) -> None:
        volunteer, version = job.volunteer, self._on_line(event.served)
        job.served, volunteer.is_engine = event.served, event.is_engine
        if reason := event.is_engine and self._policy.why_no_engine(is_named=event.is_named):
            self._leave(volunteer.id, f"was sent away: {reason}", now)
            self._out.append(events.Drop(volunteer.id, reason))
        elif version is None or version not in job.versions:
            volunteer.failed(now)
            self._abandon(job, f"{volunteer.id} answered from another version", now)

    def _break_off(self, job: Job, reason: str, now: float) -> None:
        """A stream's held tokens are checked even now, or hanging up would dodge every check."""
        if job.is_checked and job.tokens and job.request.asked.is_streamed:
            self._stop(job)
            job.failure = reason
            self._out.append(events.Check(job.id))
        else:
            self._abandon(job, reason, now)

    def _abandon(self, job: Job, reason: str, now: float) -> None:
        self._stop(job)
        self._close(job, events.Discard(job.id))
        self._requeue(job.request, reason, now)

    def _judged(self, job: Job, result: events.Passed | events.Unchecked, now: float) -> None:
        if isinstance(result, events.Passed):
            job.volunteer.is_proven = result.has_record
            self._release(job, now)
            return
        if result.is_doubt:
            job.volunteer.is_proven = False
            job.volunteer.failed(now)
        self._abandon(job, f"its check did not pass: {result.reason}", now)

    def _release(self, job: Job, now: float) -> None:
        request = job.request
        if job.failure:
            self._close(job, events.Release(job.id, False, job.is_checked))
            self._requeue(request, job.failure, now)
            return
        job.volunteer.succeeded(job.tokens)
        if request.refusal and not request.refusal[0].is_engine:
            request.refusal[0].failed(now)  # the request was not bad after all
        del self._requests[request.asked.request]
        self._close(job, events.Release(job.id, True, job.is_checked))

    def _requeue(self, request: Request, reason: str, now: float) -> None:
        request.failures += 1
        request.queued_at = request.hopeful_at = now
        self._backlog.retries[request.asked.request] = request
        if request.failures >= MAX_FAILURES:
            self._refuse(request, 503, f"it was tried {MAX_FAILURES} times; at last, {reason}")

    def _stop(self, job: Job) -> None:
        if job.is_running:
            self._vacate(job)
            self._out.append(events.Stop(job.id))

    def _vacate(self, job: Job) -> None:
        job.is_running = False
        self.running_count -= 1
        self._stream_count -= job.request.asked.is_streamed
        self._free(job, job.slots)

    def _free(self, job: Job, slots: int) -> None:
        job.slots -= slots
        job.volunteer.used_slots -= slots
        self.roster.update(job.volunteer)

    def _close(self, job: Job, ending: events.Release | events.Discard) -> None:
        del self._jobs[job.id]
        job.request.job = None
        job.volunteer.jobs.remove(job.id)
        self.roster.update(job.volunteer)
        self._out.append(ending)

    # Volunteers

    def _offer(self, offer: events.Offered, now: float) -> bool:
        """Returns whether it was news, rather than a sign of life."""
        if reason := self.roster.dropped.get(offer.worker):
            self._out.append(events.Drop(offer.worker, reason))
            return True
        volunteer = self.roster.join(offer.worker, now)
        volunteer.heard_at = now
        if (volunteer.serves, volunteer.slots) == (offer.served, offer.slots):
            return False
        volunteer.serves, volunteer.slots = offer.served, offer.slots
        volunteer.version = self._on_line(offer.served)
        self.roster.update(volunteer)
        return True

    def _leave(self, worker: str, how: str, now: float) -> None:
        for job in self._jobs_of(self.roster.leave(worker)):
            if job.is_running:
                job.volunteer.failed(now)
                self._break_off(job, f"{worker} {how}", now)

    def _drop(self, worker: str, reason: str, now: float) -> None:
        """Nothing more that it made is returned, even if that would pass a check."""
        for job in self._jobs_of(self.roster.drop(worker, reason)):
            self._abandon(job, f"{worker} was dropped: {reason}", now)
        self._out.append(events.Drop(worker, reason))

    def _jobs_of(self, volunteer: Volunteer | None) -> list[Job]:
        return [self._jobs[number] for number in sorted(volunteer.jobs)] if volunteer else []
