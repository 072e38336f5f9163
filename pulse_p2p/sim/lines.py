"""A node's line to the internet, as a scenario describes it."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pulse_p2p.errors import BadInput
from pulse_p2p.sim import patterns
from pulse_p2p.sim.patterns import Profile, Spells
from pulse_p2p.sim.quantities import NONE, Duration, Rate, Share, Table, enforce

TRACE_KEYS = {"up_trace": "up", "down_trace": "down"}


class Recurring(Table, frozen=True, kw_only=True):
    """Something that goes on for a `share` of the time, in spells whose mean length is `lasts`."""

    share: Share
    lasts: Duration

    def __post_init__(self) -> None:
        enforce({"`lasts` must be from 1 ms to a day": 0.001 <= self.lasts <= 86_400})

    @property
    def spells(self) -> Spells | None:
        return patterns.spells(self.share, self.lasts) if self.share else None


_NEVER = Recurring(share=NONE, lasts=Duration(1))


class Quality(Table, frozen=True, kw_only=True):
    """All about a line but its rates. By default it is perfect."""

    latency: Duration = Duration(0)  # added to the round trip of every path over it
    loss: Share = NONE  # of single packets, added to the scenario's
    buffer: Duration | None = None  # in place of the scenario's
    variation: Share = NONE
    up_trace: Profile | None = None
    down_trace: Profile | None = None
    loss_bursts: Recurring = _NEVER  # in which it drops every packet
    other_uploads: Recurring = _NEVER  # in which another TCP flow takes all that it can
    other_downloads: Recurring = _NEVER

    def __post_init__(self) -> None:
        rules: dict[str, object] = {
            "a line's `latency` must be at most 5 s": self.latency <= 5,
            "a line's `buffer` must be above zero": self.buffer is None or self.buffer > 0,
            "a line's `loss` and `loss_bursts` must each be at most 30%": (
                max(self.loss, self.loss_bursts.share) <= 0.3
            ),
        }
        enforce(rules)

    @property
    def profiles(self) -> tuple[Profile | None, Profile | None]:
        """Up and down. None stands for a steady rate."""
        drawn = patterns.varying(self.variation) if self.variation else None
        return self.up_trace or drawn, self.down_trace or drawn

    @property
    def changes_over_time(self) -> bool:
        recurring = self.loss_bursts, self.other_uploads, self.other_downloads
        return any(self.profiles) or any(each.share for each in recurring)


class Line(Quality, frozen=True, kw_only=True):
    up: Rate  # the mean, if it varies
    down: Rate
    kind: str = ""


class LineClass(Line, frozen=True, kw_only=True):
    share: Share = Share(1)


@cache
def kinds() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_name("kinds.toml").read_text(encoding="utf-8"))


def completed(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A line's own keys outrank the mean rates of its traces, which outrank its kind's keys."""
    kind = str(keys.get("kind", "")).lower().replace("fiber", "fibre")
    if kind and kind not in kinds():
        raise BadInput(f"{keys['kind']!r} is not a kind of line ({', '.join(kinds())})")
    line = dict(kinds().get(kind, {}))
    for key, value in keys.items():
        is_table = isinstance(value, dict) and isinstance(line.get(key), dict)
        line[key] = line[key] | value if is_table else value
    for key, rate in TRACE_KEYS.items():
        if key in keys:
            bytes_per_s, line[key] = patterns.read_trace(Path(str(keys[key])))
            line[rate] = keys.get(rate, Rate(bytes_per_s))
    return line
