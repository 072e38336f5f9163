"""How long each version took to reach the fleet, as the publisher works it out.

A report says for how long its node has held its newest version. The publisher subtracts that from
the time at which the report came, so no two clocks are compared, and a report that had to wait its
turn is as good as a prompt one.

Timing only the nodes that got a version would hide those that did not. So a node that is known to
lack it counts as infinitely slow, until it holds that version or a later one.
"""

import math
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import msgspec

from pulse_p2p.protocols.records.signed import Manifest, Report
from pulse_p2p.protocols.trust.ledger import Ledger

OPEN_VERSIONS = 64  # a version this far behind the head gets no more delays


class Listing(NamedTuple):
    """A node's latest report, as the publisher keeps it."""

    peer_id: str
    report: Report
    heard_ms: int  # Unix time, by our clock
    party: str  # of the neighbour that brought it
    listed_ms: int  # when its first report came
    is_lost: bool = False  # the link that this report left by has closed

    def should_get(self, manifest: Manifest) -> bool:
        """Nodes that joined later, or that were told to skip versions, are not expected to."""
        return self.listed_ms <= manifest.time_ms and self.report.reason != "skip_every"


class Spread(msgspec.Struct, omit_defaults=True):
    """Seconds from a version's signing until a share of the fleet held it, or None if not yet."""

    nodes: int  # that were timed
    median_s: float | None
    p90_s: float | None
    slowest_s: float | None
    lacking: int = 0  # nodes that are known to lack it
    expected: int = 0  # nodes that should get it


@dataclass
class _Timing:
    manifest: Manifest
    expected: int
    awaited_s: dict[bytes, float] = field(default_factory=dict)  # once known to lack it
    sampled_s: dict[bytes, float] = field(default_factory=dict)
    is_news: bool = False

    def spread(self) -> Spread:
        """A large fleet reports only some versions, so each sampled node stands for several."""
        weight = max((self.expected - len(self.awaited_s)) / max(len(self.sampled_s), 1), 1)
        delays = [(delay_s, weight) for delay_s in self.sampled_s.values()]
        delays = sorted(delays + [(delay_s, 1) for delay_s in self.awaited_s.values()])
        reached = list(accumulate(nodes for _, nodes in delays))

        def until(share: float) -> float | None:
            delay_s = delays[bisect_left(reached, share * reached[-1])][0]
            return None if delay_s == math.inf else delay_s

        lacking = sum(delay_s == math.inf for delay_s, _ in delays)
        expected = max(self.expected, len(delays))
        return Spread(len(delays) - lacking, until(0.5), until(0.9), until(1), lacking, expected)


class Spreads:
    def __init__(self, ledger: Ledger, listings: Collection[Listing]) -> None:
        """`listings` is a live view of the fleet."""
        self._ledger, self._listings = ledger, listings
        self._open: list[_Timing] = []  # newest first

    def arrived(self, listing: Listing) -> None:
        """Time the version that a new report names, and the earlier ones that were awaited."""
        node, held, held_for_ms = (r := listing.report).node, r.held, r.held_for_ms
        if held is None or held_for_ms is None:
            return
        for timing in self._timings():
            manifest = timing.manifest
            delay_s = max(listing.heard_ms - held_for_ms - manifest.time_ms, 0) / 1000
            is_new = node not in timing.awaited_s and node not in timing.sampled_s
            if manifest.version <= held and timing.awaited_s.get(node) == math.inf:
                timing.awaited_s[node], timing.is_news = delay_s, True
            elif manifest.version == held and is_new and listing.should_get(manifest):
                timing.sampled_s[node], timing.is_news = delay_s, True

    def still_lacks(self, listing: Listing) -> None:
        """The node is known to hold nothing newer than its report says."""
        node, held = listing.report.node, listing.report.held
        for timing in self._timings():
            is_counted = node in timing.awaited_s or node in timing.sampled_s
            if is_counted or (held is not None and held >= timing.manifest.version):
                return
            if listing.should_get(timing.manifest):
                timing.awaited_s[node], timing.is_news = math.inf, True

    def take_news(self) -> dict[bytes, Spread]:
        """Each spread that has changed since the last call, by its manifest's hash."""
        changed = [timing for timing in reversed(self._open) if timing.is_news]
        for timing in changed:
            timing.is_news = False
        return {timing.manifest.digest: timing.spread() for timing in changed}

    def _timings(self) -> list[_Timing]:
        head = self._ledger.head
        if head != (self._open[0].manifest if self._open else None):
            known = {timing.manifest.digest: timing for timing in self._open}
            self._open = [
                known.get(manifest.digest)
                or _Timing(manifest, sum(each.should_get(manifest) for each in self._listings))
                for manifest in self._ledger.ancestry(head, OPEN_VERSIONS)
            ]
        return self._open
