"""Hands replies to the verifier in batches, on a thread, and keeps its model up to date."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn, Protocol

import trio

from pulse_p2p.errors import PulseError, Unavailable, describe
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.rollouts.core import events
from pulse_p2p.rollouts.core.check_queue import CheckQueue
from pulse_p2p.rollouts.core.dispatcher import TICK_S
from pulse_p2p.rollouts.core.job import Job
from pulse_p2p.rollouts.core.verdicts import Reply, Verdict
from pulse_p2p.rollouts.gateway.versions import Versions

log = logging.getLogger(__name__)

_LOAD_AGAIN_S = 10.0
_in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)  # type: ignore[call-arg]


class Checker(Protocol):
    """What the gateway uses of checks/process.py."""

    def fit(self, model_bytes: int) -> None: ...

    def follow(self) -> None: ...

    def check(self, replies: Sequence[Reply]) -> list[Verdict | PulseError]: ...

    def close(self) -> None:
        """Another thread may call this to end a check that is under way."""


class Checking:
    def __init__(
        self,
        checker: Checker,
        versions: Versions,
        handle: Callable[[events.Event], None],
        wait_s: float,
    ) -> None:
        self.trouble: str | None = None  # why the newest version cannot be loaded
        self._checker, self._versions, self._handle = checker, versions, handle
        self._wait_s = wait_s
        self._queue = CheckQueue()
        self._added = trio.Event()
        self._followed: Manifest | None = None
        self._load_again_at = 0.0

    def add(self, job: Job) -> None:
        self._queue.add(job)
        self._added.set()

    async def run(self) -> NoReturn:
        """Raises if this machine has too little memory for the run's model."""
        try:
            while True:
                newest = self._versions.home.newest_held()
                if batch := self._queue.take(partial(self._is_ready, newest)):
                    await self._check(batch)
                elif not await self._follow():
                    self._added = trio.Event()
                    with trio.move_on_after(TICK_S):
                        await self._added.wait()
        finally:
            self._checker.close()

    def _is_ready(self, newest: Manifest | None, job: Job) -> bool:
        """A volunteer may have had a version before us, and then its reply waits for that."""
        is_held = newest and newest.version >= job.version
        return is_held or trio.current_time() >= job.heard_at + self._wait_s

    async def _check(self, batch: list[Job]) -> None:
        began_at, results = trio.current_time(), list[Verdict | PulseError]()
        try:
            results = await _in_thread(lambda: self._checker.check(list(map(_reply_of, batch))))
        except Exception as error:  # such as for lack of memory, which is nobody's offence
            log.debug("a check failed to run", exc_info=True)
            if len(batch) == 1:
                results = [Unavailable(describe(error))]
            else:  # one of the replies may be the cause
                for job in batch:
                    self._queue.add(job, is_alone=True)
        self._queue.spent(batch, trio.current_time() - began_at)
        for job, result in zip(batch, results, strict=bool(results)):
            self._handle(events.Checked(job.id, result))

    async def _follow(self) -> bool:
        """Returns whether there was a version to load."""
        newest = self._versions.home.newest_held()
        is_due_again = self.trouble and trio.current_time() >= self._load_again_at
        if not newest or (newest == self._followed and not is_due_again):
            return False
        if not self._followed:
            await _in_thread(self._checker.fit, newest.model_bytes)
        self._followed = newest
        try:
            await _in_thread(self._checker.follow)
            self.trouble = None
        except Exception as error:
            self.trouble = (
                f"the gateway cannot load version {newest.version} to check replies: "
                f"{describe(error)}; --check 0 turns the checks off"
            )
            self._load_again_at = trio.current_time() + _LOAD_AGAIN_S
        return True


def _reply_of(job: Job) -> Reply:
    return Reply(job.volunteer.id, job.asked, job.events(), not job.is_engine)
