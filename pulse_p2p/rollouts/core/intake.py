"""The open requests: which are let in, how long they may wait, and when each gets a job."""

import heapq
import random
from collections import Counter
from collections.abc import Callable

from pulse_p2p.api.backend import Overloaded, RunEnded
from pulse_p2p.api.requests import BadField, SaidTooLong
from pulse_p2p.errors import BadInput, PulseError, Unavailable
from pulse_p2p.rollouts.core import events, messages
from pulse_p2p.rollouts.core.accusing import Accusing
from pulse_p2p.rollouts.core.board import Board
from pulse_p2p.rollouts.core.job import Job
from pulse_p2p.rollouts.core.policy import Policy
from pulse_p2p.rollouts.core.request import Backlog, Request
from pulse_p2p.rollouts.core.rewards import Rewards
from pulse_p2p.rollouts.core.roster import Roster, Volunteer
from pulse_p2p.rollouts.core.routing import Router

MAX_FAILURES = 10  # of one request's jobs, so that a request that kills volunteers ends
MAX_QUEUED_S = 3600.0  # behind other requests, each of which may take ten minutes


class Intake:
    """Each of `requests` is either in the backlog or has a job on the board."""

    def __init__(
        self,
        policy: Policy,
        rng: random.Random,
        roster: Roster,
        board: Board,
        accusing: Accusing,
        act: Callable[[events.Action], None],
    ) -> None:
        self.requests: dict[str, Request] = {}
        self.backlog, self.rewards, self.counts = Backlog(), Rewards(), Counter[str]()
        self.router = Router(policy, roster, self.backlog)
        self._policy, self._rng, self._act = policy, rng, act
        self._roster, self._board, self._accusing = roster, board, accusing

    @property
    def waiting_count(self) -> int:
        return len(self.requests) - self._board.running_count

    # A request arrives, and waits

    def submit(self, event: events.Submitted, now: float) -> None:
        try:
            if self.router.run.ending:
                raise RunEnded(self.router.run.ending)
            if event.asked.check and not self._policy.check_share:
                raise BadField("check", "this gateway checks nothing, since it has --check 0")
            self.router.run.limits(event.asked.version).check(event.asked)
            if (count := self.waiting_count) >= self._policy.max_waiting:
                raise Overloaded(f"{count} requests are waiting for volunteers; try again soon")
        except PulseError as error:
            self.counts["refused"] += 1
            self._act(events.End(event.request, error))
            return
        seed = self._rng.getrandbits(63)
        request = Request(event.request, event.asked, self._policy, self.router.run, seed, now)
        self.router.arrived(request, now, was_idle=not self.requests)
        self.requests[request.id] = request
        self.backlog.add(request)

    def expire(self, now: float) -> None:
        """A request waits long for its turn, but only briefly for a suitable volunteer to exist."""
        for queue in self.backlog.queues:
            head = next(iter(queue.values()))
            is_hopeful = not self._accusing.is_stuck and (
                bool(head.last_turn) or any(self.router.willing(head))
            )
            for request in list(queue.values()):
                if is_hopeful:
                    request.hopeful_at = now
                elif now - request.hopeful_at >= self._policy.wait_s:
                    self.end(request, self._why_hopeless(head), now)
                    continue
                if now - request.queued_at >= MAX_QUEUED_S:
                    error = Unavailable(f"no volunteer had room within {MAX_QUEUED_S:g} s")
                    self.end(request, error, now)
                elif request.last_turn and not self.router.waits_for_last_turn(request, now):
                    self.backlog.remove(request)
                    request.last_turn = None
                    self.backlog.add(request)

    def _why_hopeless(self, request: Request) -> Unavailable:
        if self._accusing.is_stuck:
            return Unavailable(self._accusing.trouble)
        is_long = any(v.is_proven and r.cause == "length" for v, r in request.refusals.items())
        return (SaidTooLong if is_long else Unavailable)(self.router.why_nobody(request))

    def end(self, request: Request, error: PulseError | None, now: float) -> None:
        self.forget(request, now)
        self.counts["refused" if error else "replies"] += 1
        self._act(events.End(request.id, error))

    def forget(self, request: Request, now: float) -> None:
        del self.requests[request.id]
        self.rewards.ended(request.id, now)
        if request.job is not None:
            self._board.close(self._board.jobs[request.job])
        elif request in self.backlog:
            self.backlog.remove(request)

    # It becomes a job

    def dispatch(self, now: float) -> None:
        heads = list(map(_place, self.backlog.heads())) if self._roster.with_room else []
        heapq.heapify(heads)
        choose = self.router.choose_for_probe if self._accusing.is_stuck else self.router.choose
        while heads and self._roster.with_room and self._accusing.may_start(now):
            request = self.requests[heapq.heappop(heads)[-1]]
            if volunteer := choose(request, now):
                if behind := self.backlog.behind(request):
                    heapq.heappush(heads, _place(behind))
                self._start(request, volunteer, now)

    def _start(self, request: Request, volunteer: Volunteer, now: float) -> None:
        job = Job(next(self._board.ids), request, volunteer, self.router.run, now)
        if len(job.data) > messages.MAX_JOB_BYTES:
            return self.end(request, BadInput("the request is too large for a volunteer"), now)
        if share := self._policy.check_share:
            is_trusted = volunteer.is_proven and not (volunteer.owes_check or request.wants_check)
            is_sampled = self._rng.random() < share or self._accusing.is_stuck
            job.is_due_check = is_sampled or not is_trusted
        if not (request.failures or request.refusals or request.is_later_turn):
            self.rewards.dealt(request.id, volunteer.id, *request.likeness, now)
        self.backlog.remove(request)
        self._accusing.started(now)
        self.counts["jobs"] += 1
        return self._board.start(job, now)

    # The job fails

    def abandon(self, job: Job, reason: str, now: float) -> None:
        self._board.close(job)
        self.retry(job.request, reason, now)

    def discard(self, job: Job, reason: str, now: float) -> None:
        """Its tokens are not believed, so a stream whose client has some of them cannot go on."""
        self.rewards.given_up(job.request.id)
        if job.delivered_tokens:
            self.end(job.request, Unavailable(f"discard this stream, since {reason}"), now)
        else:
            self.abandon(job, reason, now)

    def retry(self, request: Request, reason: str, now: float) -> None:
        request.retry(now)
        self.backlog.add(request)
        if request.failures >= MAX_FAILURES:
            error = Unavailable(f"it was tried {MAX_FAILURES} times; at last, {reason}")
            self.end(request, error, now)


def _place(request: Request) -> tuple[bool, int, str]:
    """Requests that were let down, and an episode's later turns, go before the oldest others."""
    is_urgent = request.failures or request.refusals or request.last_turn
    return not is_urgent, request.number, request.id
