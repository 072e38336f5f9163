"""The replies that wait for the checker, and which of them it reads next.

Every reply of a newcomer is checked, and identities are free. So newcomers have a queue of their
own, which gets only a share of the checker's time while a proven volunteer's reply is waiting.
"""

from collections.abc import Callable

from pulse_p2p.rollouts.core.job import Job
from pulse_p2p.rollouts.core.routing import TRIAL_SHARE

_BATCH_JOBS, _BATCH_TOKENS = 32, 1 << 17  # every reply of a batch waits for its last


class CheckQueue:
    def __init__(self) -> None:
        self._waiting: dict[Job, None] = {}
        self._alone: set[Job] = set()  # those that must not share a batch
        self._newcomers_lead_s = 0.0  # the time that they have had, less their share

    def add(self, job: Job, *, is_alone: bool = False) -> None:
        self._waiting[job] = None
        if is_alone:
            self._alone.add(job)

    def take(self, is_ready: Callable[[Job], bool]) -> list[Job]:
        """The next batch, which is all newcomers' or has none of theirs. It may be empty."""
        self._waiting = {job: None for job in self._waiting if job.request.job == job.id}
        self._alone &= self._waiting.keys()
        ready = list(filter(is_ready, self._waiting))
        proven = [job for job in ready if job.volunteer.is_proven]
        new = [job for job in ready if not job.volunteer.is_proven]
        if not proven:  # time that nobody else wants is free
            self._newcomers_lead_s = 0.0
        if not new:  # and time that they leave unused is not saved up
            self._newcomers_lead_s = max(self._newcomers_lead_s, 0.0)
        batch = self._batch(new if new and (not proven or self._newcomers_lead_s < 0) else proven)
        for job in batch:
            del self._waiting[job]
        return batch

    def spent(self, batch: list[Job], duration_s: float) -> None:
        """Call this before the batch's verdicts are acted on, since they may prove a newcomer."""
        self._newcomers_lead_s += duration_s * ((not batch[0].volunteer.is_proven) - TRIAL_SHARE)

    def _batch(self, jobs: list[Job]) -> list[Job]:
        if alone := [job for job in jobs if job in self._alone]:
            return alone[:1]
        tokens = 0
        for count, job in enumerate(jobs[:_BATCH_JOBS]):
            tokens += job.request.prompt_tokens + job.token_count
            if count and tokens > _BATCH_TOKENS:
                return jobs[:count]
        return jobs[:_BATCH_JOBS]
