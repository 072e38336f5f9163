"""How a node is to behave."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pulse_p2p.errors import BadInput, printable
from pulse_p2p.node.roles import Role
from pulse_p2p.protocols.policy.rebase import MAX_CHAIN
from pulse_p2p.protocols.records.signed import MAX_NAME_CHARS
from pulse_p2p.store import state
from pulse_p2p.store.index import Index

_MIN_BYTES_PER_S = 12_500  # below this, peers would take us for stalled

REMEMBERED: dict[str, state.Key[Any]] = {
    "max_up_bytes_per_s": state.MAX_UP,
    "max_down_bytes_per_s": state.MAX_DOWN,
    "monthly_bytes": state.MONTHLY_DATA,
    "upload": state.UPLOAD,
    "yields": state.YIELDS,
    "report": state.REPORT,
    "name": state.NAME,
    "origin": state.USE_ORIGIN,
}
"""The fields of `Settings` that a home remembers, and where it keeps them."""


@dataclass(frozen=True)
class Settings:
    """A remembered field that is left at its default takes the value that the home has.

    To go back to the default, name it in `remember`: `remember=[state.MAX_UP(None)]`.
    """

    listen: tuple[str, ...] | None = None  # None: every interface, on a port that the home keeps
    announce: tuple[str, ...] = ()
    bootstrap: bool = False  # introduce and relay for any run
    mirrors: tuple[str, ...] = ()
    have: Path | None = None  # a checkpoint whose blocks need not be fetched
    every: int | None = None  # follow every Nth version; None lets the node choose
    upload: bool = True
    yields: bool = True  # keep the router's queue short, and give way to other traffic
    max_up_bytes_per_s: float | None = None
    max_down_bytes_per_s: float | None = None
    monthly_bytes: int | None = None  # up and down together
    name: str = ""
    report: bool = True
    origin: bool | None = None  # start from the run's origin; None leaves that to the core
    exit_at_end: bool = False  # emit `finished` once the node may stop
    role: Role | None = None
    wants_weights: Callable[[], bool] = lambda: True  # asked twice a second
    remember: Sequence[state.Change] = ()  # to be stored in the home

    def __post_init__(self) -> None:
        if len(self.name) > MAX_NAME_CHARS or printable(self.name) != self.name:
            raise BadInput(f"a node's name is at most {MAX_NAME_CHARS} printable characters")
        if self.every is not None and not 1 <= self.every <= MAX_CHAIN:
            raise BadInput(f"--every must be from 1 to {MAX_CHAIN}, not {self.every}")
        for cap in (self.max_up_bytes_per_s, self.max_down_bytes_per_s):
            if cap is not None and cap < _MIN_BYTES_PER_S:
                raise BadInput("a rate cap must be 100 kb/s or more; --no-upload stops uploads")

    def resolve(self, index: Index) -> "Settings":
        """Stores the given limits in the home, and returns these settings with all that it has."""
        given = [key(getattr(self, field)) for field, key in REMEMBERED.items()]
        defaults = [key(key.default) for key in REMEMBERED.values()]
        if changes := [*(change for change in given if change not in defaults), *self.remember]:
            index.set(*changes)
        stored = {field: index.get(key) for field, key in REMEMBERED.items()}
        return replace(self, remember=(), **stored)
