"""What all parts of the core share: the settings, the time, timers, and the list of actions."""

import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter

from nacl.signing import SigningKey

from pulse_p2p.protocols.core.contacts import Remembered
from pulse_p2p.protocols.core.events import Action, Conditions
from pulse_p2p.protocols.records.addresses import peer_id_from_key

_DUE = attrgetter("due")


@dataclass(frozen=True, kw_only=True)
class Config:
    """What does not change while a node runs."""

    identity: SigningKey
    software: str = ""  # the version of pulse-p2p that this node runs
    port: int | None = None  # where we listen
    bootstrap: bool = False  # introduce and relay for any run
    upload: bool = True
    yields: bool = True  # or the governor is told of no queue, and sets no limit
    max_up_bytes_per_s: float | None = None
    max_down_bytes_per_s: float | None = None
    every: int | None = None  # follow every Nth version; None lets the node choose
    report: bool = True
    name: str = ""
    exit_at_end: bool = False
    private: bool = False
    tickets: Sequence[SigningKey] = ()  # from invites
    named: Sequence[str] = ()  # addresses from the user and from invites
    remembered: Remembered = ()
    checkpoint_id: bytes | None = None  # the weights id of a checkpoint that the user has
    origin: bool | None = None  # the user asked for the run's origin, declined it, or said nothing
    items_on_disk: Collection[bytes] = ()  # at least the bases, and all that is unfinished


class Timer:
    """Calls a function once, when the earliest time that it was set for has come."""

    __slots__ = ("_context", "due", "function")

    def __init__(self, context: "Context", function: Callable[[], None]) -> None:
        self._context, self.function, self.due = context, function, math.inf
        context.timers.append(self)

    def at(self, time: float) -> None:
        if time < self.due:
            self.due, self._context.due = time, min(self._context.due, time)

    def after(self, delay_s: float = 0) -> None:
        """With no delay, the call comes once the current event has been handled."""
        self.at(self._context.now + delay_s)


class Context:
    def __init__(self, config: Config, run: bytes | None, rng: random.Random, now: float) -> None:
        self.config, self.run, self.rng, self.now = config, run, rng, now
        self.peer_id = peer_id_from_key(bytes(config.identity.verify_key))
        self.conditions = Conditions()
        self.unix_offset_s = 0.0  # the wall clock can jump, so no timer uses it
        self.out: list[Action] = []
        self.timers: list[Timer] = []
        self.due = math.inf

    @property
    def unix_ms(self) -> int:
        return max(round(1000 * (self.now + self.unix_offset_s)), 0)

    def run_timers(self) -> None:
        while self.due <= self.now:
            timer = min(self.timers, key=_DUE)
            timer.due = math.inf
            timer.function()
            self.due = min(map(_DUE, self.timers))
