"""The byte pipe that each layer offers to the next (TCP, Noise, a yamux stream), and its errors.

Cancelling a py-libp2p write half way breaks the connection, because Noise has used a nonce for a
message that was never sent. So a write here has two steps. `push` queues the bytes and cannot be
interrupted. `flush` only waits, so it is safe to cancel.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import trio

from pulse_p2p.errors import PulseError
from pulse_p2p.protocols.policy.bucket import TokenBucket

log = logging.getLogger("pulse_p2p.net")
_bug_reports = TokenBucket(per_s=0.1, burst=20)  # so that a peer who can trigger one fills no disk


class Closed(Exception):
    """The pipe has ended, or the peer broke its protocol. The message never quotes the peer."""


class _Closable(Protocol):
    def close(self) -> None: ...


class Pipe(_Closable, Protocol):
    @property
    def backlog_bytes(self) -> int:
        """How much has been pushed that the kernel has not yet taken."""

    def push(self, data: bytes) -> None:
        """Queues `data`, and sends what it can at once. A closed pipe discards it."""

    async def flush(self) -> None:
        """Waits until the kernel has taken all that was pushed. Raises Closed."""

    async def pull(self, *, needed: int = 1) -> bytes:
        """Returns the next bytes: at least one, though it may wait for `needed`. Raises Closed."""

    async def read(self, size: int) -> bytes:
        """Returns exactly `size` bytes. Raises Closed."""


@contextmanager
def closing_on_error(pipe: _Closable) -> Iterator[None]:
    try:
        yield
    except BaseException:
        pipe.close()
        raise


@contextmanager
def peer_boundary(what: str) -> Iterator[None]:
    """Lets an error end one piece of work with a peer, but never the host.

    Code that parses a peer's bytes raises Closed, so an error of any other kind is our own bug.
    """
    try:
        yield
    except* (Closed, PulseError, trio.TooSlowError) as errors:
        log.debug("%s ended: %r", what, errors.exceptions[0])
    except* Exception as errors:
        log_bug(what, errors.exceptions[0])


def log_bug(what: str, error: Exception) -> None:
    if _bug_reports.take(1, time.monotonic()):
        log.error("%s failed because of a bug in pulse-p2p; please report it", what, exc_info=error)
