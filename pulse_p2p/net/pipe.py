"""The byte pipe that every layer offers to the next: TCP, Noise, and yamux streams.

A libp2p write that is cancelled half way breaks its connection, because Noise has counted a
message that was never sent. Here a write is two steps. `push` commits bytes and cannot be
interrupted; `flush` only waits, so cancelling it harms nothing.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

log = logging.getLogger("pulse_p2p.net")


class Closed(Exception):
    """The pipe has ended, or the peer broke its protocol. The text is ours, never the peer's."""


class Pipe(Protocol):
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

    def close(self) -> None: ...


@contextmanager
def closing_on_error(pipe: Pipe) -> Iterator[None]:
    try:
        yield
    except BaseException:
        pipe.close()
        raise


@contextmanager
def peer_boundary(what: str) -> Iterator[None]:
    """Ends one piece of work, and not the host, whatever a peer's bytes make a parser raise."""
    try:
        yield
    except Closed as error:
        log.debug("%s ended: %s", what, error)
    except Exception:
        log.debug("%s failed", what, exc_info=True)
