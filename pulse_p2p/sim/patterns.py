"""How a line changes over time: a rate that varies, and spells of loss or of other traffic.

Each pattern repeats for ever. All the lines of a kind share one, and each node starts at its own
point in it, so a large swarm takes no more memory than a small one. The lab replays the same ones.
"""

import codecs
import gzip
import math
import random
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import numpy as np

from pulse_p2p.errors import BadInput

STEP_S = 0.1  # for which a varying rate stands still
MAX_TRACE_BYTES = 64 << 20
MAX_TRACE_S = 86_400
_TRACE_PACKET_BYTES = 1500
_MEMORY_S = 2.0  # how long a drawn rate stays near its last value
_DRAWN_STEPS, _DRAWN_SPELLS = 6000, 1000


class Profile:
    """A rate in equal steps, as a multiple of its mean."""

    def __init__(self, amounts: Sequence[float], step_s: float) -> None:
        mean = fmean(amounts)
        self.factors, self.step_s = [amount / mean for amount in amounts], step_s
        self.period_s = step_s * len(amounts)
        self._sums_s = list(accumulate((step_s * f for f in self.factors), initial=0.0))

    def carried_s(self, time: float) -> float:
        """What the line can have carried by `time`, in seconds at its mean rate."""
        periods, within = divmod(time, self.period_s)
        step = min(int(within / self.step_s), len(self.factors) - 1)
        rest_s = (within - step * self.step_s) * self.factors[step]
        return periods * self.period_s + self._sums_s[step] + rest_s

    def time_of(self, carried_s: float) -> float:
        """The inverse of `carried_s`."""
        periods, within = divmod(carried_s, self.period_s)
        step = bisect_right(self._sums_s, within, hi=len(self.factors)) - 1
        rest_s = (within - self._sums_s[step]) / (self.factors[step] or 1)
        return periods * self.period_s + step * self.step_s + rest_s


@lru_cache(64)
def varying(variation: float) -> Profile:
    """A log-normal rate whose standard deviation is `variation` times its mean."""
    rng, sigma = random.Random(0), math.sqrt(math.log1p(variation**2))
    kept = math.exp(-STEP_S / _MEMORY_S)
    shocks = (rng.gauss(0, sigma * math.sqrt(1 - kept**2)) for _ in range(_DRAWN_STEPS))
    logs = accumulate(shocks, lambda last, shock: kept * last + shock)
    return Profile(list(map(math.exp, logs)), STEP_S)


def read_trace(path: Path) -> tuple[float, Profile]:
    """A trace in Mahimahi's format: its mean in bytes a second, and its profile.

    Each line is a time, in milliseconds, at which one packet may pass. The trace repeats after its
    last time. One that begins later than it lasts has a clock's times, and is moved to start at 0.
    """
    times_ms = _read_times(path)
    if len(times_ms) > 1 and times_ms[0] > max(times_ms[-1] - times_ms[0], 60_000):
        times_ms -= times_ms[0]
    if not 0.001 <= (period_s := float(times_ms[-1]) / 1000) <= MAX_TRACE_S:
        raise BadInput(f"{path} must last from 1 ms to a day, and its times must be milliseconds")
    steps = max(round(period_s / STEP_S), 1)
    counts, _ = np.histogram(times_ms, steps, (0, times_ms[-1]))
    profile = Profile(counts.tolist(), period_s / steps)
    return len(times_ms) * _TRACE_PACKET_BYTES / period_s, profile


def _read_times(path: Path) -> np.ndarray:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            data = file.read(MAX_TRACE_BYTES + 1)
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise BadInput(f"cannot read the trace {path}: {error}") from None
    if len(data) > MAX_TRACE_BYTES:
        raise BadInput(f"{path} is over 64 MiB, too large for a trace; keep its first minutes")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>`
    lines = data.decode("utf-16" if is_wide else "utf-8-sig", "replace").splitlines()
    times_ms = [0.0]
    for number, line in enumerate(lines, 1):
        if text := line.partition("#")[0].strip():
            try:
                time_ms = float(text)
            except ValueError:
                time_ms = math.nan
            if not times_ms[-1] <= time_ms < math.inf:
                raise BadInput(
                    f"line {number} of {path} is {text[:40]!r}; each line of a Mahimahi trace is "
                    "one time in milliseconds, no earlier than the one before"
                )
            times_ms.append(time_ms)
    if len(times_ms) == 1:
        raise BadInput(f"the trace {path} is empty")
    return np.array(times_ms[1:])


class Spells:
    """Spells and the gaps between them have random lengths, as in Gilbert's model of loss."""

    def __init__(self, share: float, mean_s: float) -> None:
        rng, self.period_s = random.Random(f"{share} {mean_s}"), _DRAWN_SPELLS * mean_s / share

        def lengths_s(total_s: float) -> list[float]:
            drawn = [rng.expovariate(1) for _ in range(_DRAWN_SPELLS)]
            scale = total_s / sum(drawn)
            return [each * scale for each in drawn]

        gaps_s, spells_s = lengths_s((1 - share) * self.period_s), lengths_s(share * self.period_s)
        edges = list(accumulate(s for pair in zip(gaps_s, spells_s, strict=True) for s in pair))
        self.starts, self.ends = edges[::2], edges[1::2]

    def first_after(self, time: float) -> tuple[float, float]:
        """The start and the end of the spell that is under way at `time`, or else of the next."""
        periods, within = divmod(time, self.period_s)
        number = bisect_left(self.ends, within, hi=_DRAWN_SPELLS - 1)
        before_s = periods * self.period_s
        return before_s + self.starts[number], before_s + self.ends[number]


spells = lru_cache(64)(Spells)
