"""The jobs that are open, and the slots that they take up on their volunteers."""

import itertools
from collections.abc import Callable

from pulse_p2p.rollouts.core import events, messages
from pulse_p2p.rollouts.core.job import Job
from pulse_p2p.rollouts.core.roster import Roster, Volunteer

_WRITES_PER_S = 1000  # to all the clients that stream


class Board:
    """A job is open from `start` to `close`. It stops running first, and may then await a check."""

    def __init__(self, roster: Roster, act: Callable[[events.Action], None]) -> None:
        self.jobs: dict[int, Job] = {}
        self.ids = itertools.count()
        self.running_count = self._stream_count = 0
        self._roster, self._act = roster, act

    def of(self, volunteer: Volunteer, *, are_running: bool) -> list[Job]:
        """Those that have stopped are in the order in which they did."""
        return [job for n in volunteer.jobs if (job := self.jobs[n]).is_running == are_running]

    def awaits_check(self, volunteer: Volunteer) -> bool:
        stopped = self.of(volunteer, are_running=False)
        return volunteer.owes_check or any(job.is_due_check or job.needs_check for job in stopped)

    def start(self, job: Job, now: float) -> None:
        volunteer = job.volunteer
        self.jobs[job.id], job.request.job = job, job.id
        self.running_count += 1
        self._stream_count += job.request.is_streamed
        if not volunteer.used_slots:
            volunteer.heard_at = now  # an idle volunteer has no reason to speak
        volunteer.jobs[job.id], volunteer.assigned_at = None, now
        volunteer.used_slots += job.slots
        volunteer.unread_tokens += job.unread_tokens
        self._roster.update(volunteer)
        # A write to a client costs as much as ten tokens, so many streams get fewer writes each.
        gather_ms = self._stream_count * 1000 // _WRITES_PER_S
        gather_ms = min(max(gather_ms, messages.GATHER_MS), messages.MAX_GATHER_MS)
        self._act(events.Send(volunteer.id, messages.assignment(job.id, job.data, gather_ms)))

    def update(self, job: Job) -> bool:
        """Free what a job no longer uses. Returns whether that includes a slot."""
        volunteer = job.volunteer
        if job.token_count or not job.is_running:
            volunteer.unread_tokens -= job.unread_tokens
            job.unread_tokens = 0
        slots = max(len(job.open), 1) if job.is_running else 0  # it has one until it is signed
        if freed := job.slots - slots:
            job.slots, volunteer.used_slots = slots, volunteer.used_slots - freed
            self._roster.update(volunteer)
        return bool(freed)

    def stop(self, job: Job, *, recalls: bool = True) -> None:
        if job.is_running:
            job.is_running = False
            self.running_count -= 1
            self._stream_count -= job.request.is_streamed
            job.volunteer.jobs[job.id] = job.volunteer.jobs.pop(job.id)
            self.update(job)
            if recalls:
                self._act(events.Send(job.volunteer.id, [messages.Recall(job.id)]))

    def close(self, job: Job, *, is_whole: bool = False, is_checked: bool = False) -> None:
        request, volunteer, tokens = job.request, job.volunteer, job.delivered_tokens
        self.stop(job)
        del self.jobs[job.id], volunteer.jobs[job.id]
        request.job = None
        volunteer.owes_check |= job.needs_check
        self._roster.update(volunteer)
        if tokens or is_whole:
            self._act(events.Credit(request.id, volunteer.id, tokens, is_whole, is_checked))
