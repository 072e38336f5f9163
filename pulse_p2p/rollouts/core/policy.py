"""What the owner of a gateway may choose."""

from dataclasses import dataclass
from typing import Literal

from pulse_p2p.errors import BadInput

Engines = Literal["any", "named", "none"]


@dataclass(frozen=True)
class Policy:
    check_share: float = 0.0  # of a proven volunteer's replies; 0 turns all checks off
    max_lag: int = 2
    wait_s: float = 60.0  # for a volunteer that has a suitable version
    max_waiting: int = 4096  # requests that wait for a volunteer or for a check
    engines: Engines = "any"  # who may use a sampler of their own, which weakens the checks

    def __post_init__(self) -> None:
        if not 0 <= self.check_share <= 1:
            raise BadInput(f"the share to check must be from 0 to 1, not {self.check_share}")
        if self.max_lag < 0:
            raise BadInput(f"the most lag must be 0 or more versions, not {self.max_lag}")
        if not self.wait_s >= 0:
            raise BadInput(f"the longest wait must be 0 or more seconds, not {self.wait_s}")
        if self.max_waiting < 1:
            raise BadInput(f"the queue must hold 1 or more requests, not {self.max_waiting}")

    def why_no_engine(self, *, is_named: bool) -> str | None:
        if self.engines == "any" or (self.engines == "named" and is_named):
            return None
        unless = " without a named invite" if self.engines == "named" else ""
        return f"this run takes no work from an engine{unless}; use `pulse-p2p serve --work`"
