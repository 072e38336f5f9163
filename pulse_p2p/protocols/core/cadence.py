"""Which versions a node follows: all of them, or every Nth.

The user can choose with `--every`. Otherwise the node takes the shortest stride whose spans fit its
rate cap, its data budget and, once it has fallen behind, the rate that its link was seen to give.

A node that skips versions still stops at each base, and at the last version of a run. If it chose
the stride itself, it also takes the newest version whenever the trainer pauses.
"""

import math
from itertools import islice

from pulse_p2p.protocols.core.context import Context
from pulse_p2p.protocols.core.transfers import STALL_S
from pulse_p2p.protocols.policy.inventory import Inventory
from pulse_p2p.protocols.policy.pace import (
    AT_CAP,
    RECENT_VERSIONS,
    Limit,
    Skipping,
    needed_bytes_per_s,
    step_s,
    usual_lag,
)
from pulse_p2p.protocols.policy.strides import LONGEST, SHORTEST, STRIDES
from pulse_p2p.protocols.records.signed import Manifest

_HEADROOM = 1.1  # for headers, acknowledgements and control messages
_PAUSE_STEPS, _MIN_PAUSE_S = 3, 5.0  # by then the trainer has paused, or makes no spans
_WINDOW_STEPS, _MIN_WINDOW_S = 4, 20.0  # over which the link's rate is averaged
_DOUBT_VERSIONS = 4 * LONGEST  # the peers may have been slow rather than the link, so we try again
_RECENT_SPANS = 48  # enough to include one of each stride


class Cadence:
    def __init__(self, context: Context, inventory: Inventory) -> None:
        self.skipping: Skipping | None = None
        self.patience_s = _MIN_PAUSE_S
        self._context, self._inventory = context, inventory
        self._head: Manifest | None = None
        self._head_at = context.now
        self._recent: list[Manifest] = []
        self._step_s = 0.0
        self._busy_since = math.inf
        self._busy_s = self._busy_bytes = 0.0  # of late, while something was being fetched
        self._link_bytes_per_s, self._doubt_at_version = math.inf, 0

    @property
    def takes_every_version(self) -> bool:
        """Whether the node must hold each version, so that it may not use spans to catch up."""
        return self._context.config.every == 1 or self._context.conditions.keep_all

    def set_busy(self, is_busy: bool) -> None:
        self._busy_since = min(self._busy_since, self._context.now) if is_busy else math.inf

    def arrived(self, size_bytes: int) -> None:
        if self._busy_since < math.inf:
            elapsed_s = min(self._context.now - self._busy_since, STALL_S)
            kept = math.exp(-elapsed_s / self._window_s)
            self._busy_s = kept * self._busy_s + elapsed_s
            self._busy_bytes = kept * self._busy_bytes + size_bytes
            self._busy_since = self._context.now

    def target(self, head: Manifest) -> Manifest:
        """The version to fetch now. It may be one that is already held."""
        inventory, ledger = self._inventory, self._inventory.ledger
        if head is not self._head or len(self._recent) < RECENT_VERSIONS:
            self._head_at = self._head_at if head is self._head else self._context.now
            self._head, self._recent = head, ledger.ancestry(head, RECENT_VERSIONS)[::-1]
            self._step_s = step_s(self._recent) or 0.0
            self.patience_s = max(_PAUSE_STEPS * self._step_s, _MIN_PAUSE_S)
        held = inventory.newest_held()
        self.skipping = skipping = self._choose(head, held)
        if not skipping or ledger.has_ended:
            return head
        if skipping.limit != "every" and self._age_s(head) > self.patience_s:
            return head
        for manifest in ledger.ancestors(head):
            if manifest is held or (manifest.is_base and not held):
                return manifest
            is_stop = manifest.is_base or manifest.version % skipping.every == 0
            if is_stop and not self._awaits_spans(manifest):
                return manifest
        return held or head  # manifests are missing

    def _awaits_spans(self, stop: Manifest) -> bool:
        """The publisher makes a version's spans after it has announced that version."""
        inventory = self._inventory
        end = (
            stop if stop.is_base else inventory.ledger.line.get(stop.version // SHORTEST * SHORTEST)
        )
        if not end or inventory.holds(end) or inventory.spans_to(end):
            return False
        return self._age_s(end) <= self.patience_s

    def _age_s(self, manifest: Manifest) -> float:
        """By the signer's clock up to the head and by ours since, so the two need not agree."""
        assert self._head
        return (self._head.time_ms - manifest.time_ms) / 1000 + self._context.now - self._head_at

    def _choose(self, head: Manifest, held: Manifest | None) -> Skipping | None:
        config, conditions = self._context.config, self._context.conditions
        if self.takes_every_version or conditions.publishing_key:
            return None
        if config.every:
            stride = max(stride for stride in (1, *STRIDES) if stride <= config.every)
            return Skipping(config.every, "every", self._needs().get(stride))
        self._judge_link(head, held)
        limits: dict[Limit, float] = {
            "rate_cap": config.max_down_bytes_per_s or math.inf,
            "data_budget": conditions.budget_bytes_per_s / (1 + config.upload),
            "slow_link": self._link_bytes_per_s,
        }
        limit = min(limits, key=limits.__getitem__)
        if limits[limit] == math.inf or not (needs := self._needs()):
            return None
        fitting = (stride for stride in needs if _HEADROOM * needs[stride] <= limits[limit])
        every = min(fitting, default=min(needs, key=needs.__getitem__))
        if limit == "slow_link" and limits[limit] >= AT_CAP * limits["rate_cap"]:
            limit = "rate_cap"  # which is all that the link was allowed to give
        return Skipping(every, limit, needs[every], limits[limit]) if every > 1 else None

    def _judge_link(self, head: Manifest, held: Manifest | None) -> None:
        """A node that keeps up learns nothing of its link, as it only gets what there is to get."""
        if head.version >= self._doubt_at_version:
            self._link_bytes_per_s = math.inf
        if self._busy_s < self._window_s / 2:
            return
        rate, every = self._busy_bytes / self._busy_s, self.skipping.every if self.skipping else 1
        is_behind = held and head.version - held.version > usual_lag(every)
        if is_behind and rate < self._needs().get(every, 0):
            self._link_bytes_per_s, self._doubt_at_version = rate, head.version + _DOUBT_VERSIONS
        self._link_bytes_per_s = max(self._link_bytes_per_s, rate)

    def _needs(self) -> dict[int, float]:
        """The bytes a second that each stride takes, for those that the publisher offers."""
        if (each := needed_bytes_per_s(self._recent)) is None:
            return {}
        needs = {1: each}
        for span in islice(reversed(self._inventory.spans.values()), _RECENT_SPANS):
            if (stride := span.version - span.start) in STRIDES:
                needs.setdefault(stride, span.patch.size_bytes / (stride * self._step_s))
        return needs

    @property
    def _window_s(self) -> float:
        return max(_WINDOW_STEPS * self._step_s, _MIN_WINDOW_S)
