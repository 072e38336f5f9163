"""How fast a run makes patches, which is the rate that a node needs to keep up."""

from typing import Literal

import msgspec

from pulse_p2p.protocols.records.signed import Manifest

RECENT_VERSIONS = 20
AT_CAP = 0.8  # at this share of --max-down, it is the cap that holds a download back

Limit = Literal["every", "slow_link", "rate_cap", "data_budget"]


class Skipping(msgspec.Struct, frozen=True):
    """A node follows only every Nth version, and `limit` is why."""

    every: int
    limit: Limit
    needed_bytes_per_s: float | None  # at this stride
    allowed_bytes_per_s: float | None = None

    @property
    def usual_lag(self) -> int:
        return usual_lag(self.every)


def usual_lag(every: int) -> int:
    """In versions. A node that keeps up has each one that it wants before the next is made."""
    return 2 * every + 1


def step_s(line: list[Manifest]) -> float | None:
    """The mean time between the last versions in `line`. None if there are too few to tell."""
    recent = line[-RECENT_VERSIONS:]
    if len(recent) < 3 or (elapsed_ms := recent[-1].time_ms - recent[0].time_ms) <= 0:
        return None
    return elapsed_ms / 1000 / (len(recent) - 1)


def needed_bytes_per_s(line: list[Manifest]) -> float | None:
    sizes = [m.patch.size_bytes if m.patch else 0 for m in line[-RECENT_VERSIONS:][1:]]
    return (each_s := step_s(line)) and sum(sizes) / len(sizes) / each_s
