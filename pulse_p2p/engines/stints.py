"""What the thread that updates an engine tells the jobs that run on it.

An engine's stream does not say which weights drew each token, so we work that out ourselves. A
token belongs to the stint in which it arrives. That is true because an update stops the engine
between two tokens, and begins the next stint only after the tokens on their way have arrived.
"""

import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

import trio

from pulse_p2p.protocols.records.signed import Manifest

_QUIET_ROUNDS, _ROUND_S = 4, 0.01


@dataclass(frozen=True, eq=False)
class Stint:
    """An unbroken time in which the engine holds one version."""

    manifest: Manifest
    preemptions: int | None  # the engine's count when this began, if it keeps one
    began_at: int = field(default_factory=time.monotonic_ns)
    # The engine shares a cached prefix only between requests that have the same salt. So a
    # request never starts from keys and values that another version computed.
    salt: str = field(default_factory=secrets.token_hex)


class Phase(Enum):
    DOWN = auto()  # the engine is dead, or holds nothing that we know
    OPEN = auto()
    CLOSING = auto()  # jobs go on, but new ones wait for the update that is due
    UPDATING = auto()  # the weights and the label may be changing


class Stints:
    """The updating thread moves the phase, and the jobs keep the counts, so it needs no lock."""

    def __init__(self) -> None:
        self.phase = Phase.DOWN
        self.current: Stint | None = None
        self.resets = 0  # each of these ends our streams, and their choices are read again
        self.losses = 0  # each of these ends our jobs
        self.exact_jobs = 0  # those in flight that asked for one exact version
        self.streams = 0  # those in flight that have had a token
        self.first_tokens = 0  # how many of our requests have ever had a token
        self.chunks = 0
        self.loop: trio.lowlevel.TrioToken | None = None  # where the jobs run

    def steady(self) -> Stint | None:
        """The current stint, unless an update is under way."""
        stint = self.current
        return stint if self.phase in (Phase.OPEN, Phase.CLOSING) else None

    def lose(self) -> None:
        """The engine has died or restarted, or its version was withdrawn."""
        self.phase, self.current = Phase.DOWN, None
        self.losses += 1

    def wait_for_exact_jobs(self, timeout_s: float) -> None:
        give_up_at = time.monotonic() + timeout_s
        while self.exact_jobs and time.monotonic() < give_up_at:
            time.sleep(_ROUND_S)

    def wait_for_last_tokens(self) -> None:
        """The engine must be paused. This waits on the jobs' own loop, in case that is behind."""
        with suppress(trio.RunFinishedError, trio.Cancelled):  # the node is stopping
            trio.from_thread.run(self._fall_quiet, trio_token=self.loop)

    async def _fall_quiet(self) -> None:
        quiet_rounds = 0
        while quiet_rounds < _QUIET_ROUNDS:
            before = self.chunks
            await trio.sleep(_ROUND_S)
            quiet_rounds = quiet_rounds + 1 if self.chunks == before else 0
