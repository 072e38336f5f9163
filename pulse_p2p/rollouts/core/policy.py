"""What the dispatcher is told: the owner's choices, and how the run stands."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from pulse_p2p.errors import BadInput
from pulse_p2p.protocols.records.addresses import key_of_peer
from pulse_p2p.protocols.records.signed import GuestList
from pulse_p2p.protocols.trust.guestlist import why_no_work
from pulse_p2p.rollouts.core.messages import Served
from pulse_p2p.rollouts.core.transcript import Limits
from pulse_p2p.weights.precision import Precision

Engines = Literal["any", "named", "none"]


class Version(NamedTuple):
    weights_id: bytes
    step: int | None = None
    limits: Limits = Limits()


@dataclass(frozen=True)
class Run:
    id: bytes = b""
    line: Mapping[int, Version] = field(default_factory=dict)
    guests: GuestList | None = None
    ending: str | None = None  # the words for its end, once that has come

    @cached_property
    def head(self) -> int:
        return max(self.line, default=-1)

    @cached_property
    def oldest(self) -> int:
        """Any version before this one has been pruned."""
        return min(self.line, default=0)

    def has(self, served: Served) -> bool:
        return served[0] in self.line and self.line[served[0]].weights_id == served[1]

    def limits(self, version: int | None = None) -> Limits:
        """Those of a version, or else of the newest."""
        found = self.line.get(self.head if version is None else version)
        return found.limits if found else Limits()

    def name_of(self, volunteer: str) -> str:
        """The name on its invite, if it has one."""
        return self._names.get(key_of_peer(volunteer), "")

    @cached_property
    def _names(self) -> dict[bytes | None, str]:
        return {each.node: each.name for each in self.guests.invitees} if self.guests else {}


@dataclass(frozen=True)
class Policy:
    check_share: float = 0.1  # of a proven volunteer's replies; 0 turns all checks off
    max_lag: int = 2
    wait_s: float = 60.0  # for a volunteer that could take a request
    max_waiting: int = 4096  # requests that wait for a volunteer or for a check
    engines: Engines = "named"  # who may use a sampler of their own, which weakens the checks
    named_only: bool = False
    precision: Precision = Precision.FULL  # the lowest that is taken

    def __post_init__(self) -> None:
        if not 0 <= self.check_share <= 1:
            raise BadInput(f"the share to check must be from 0 to 1, not {self.check_share}")
        if self.max_lag < 0:
            raise BadInput(f"the most lag must be 0 or more versions, not {self.max_lag}")
        if not self.wait_s >= 0:
            raise BadInput(f"the longest wait must be 0 or more seconds, not {self.wait_s}")
        if self.max_waiting < 1:
            raise BadInput(f"the queue must hold 1 or more requests, not {self.max_waiting}")

    def takes(self, precision: Precision) -> bool:
        return precision in (Precision.FULL, self.precision)

    def why_no_work(
        self, run: Run, volunteer: str, precision: Precision, *, is_engine: bool
    ) -> str | None:
        if not self.takes(precision):
            return (
                "this run takes no 8-bit work; serve it with `--precision full`, "
                "or ask its owner for `gateway --precision 8bit`"
            )
        key = key_of_peer(volunteer)
        if reason := why_no_work(run.guests, key, named_only=self.named_only):
            return reason
        is_named = run.guests is not None and key in run.guests.named
        if not is_engine or self.engines == "any" or (self.engines == "named" and is_named):
            return None
        unless = " without a named invite" if self.engines == "named" else ""
        return f"this run takes no work from an engine{unless}; use `pulse-p2p serve --work`"
