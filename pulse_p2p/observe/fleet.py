"""Who is behind, and why: the rows that `peers` and the dashboard share.

A row is that node's own word, except for the time, the link, the invite and the gateway's verdict.
"""

import math
import time
from bisect import bisect_right
from collections import Counter
from itertools import accumulate
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from pulse_p2p.node import status
from pulse_p2p.observe.summary import Summary
from pulse_p2p.protocols.core.fleet import (
    DROPPED,
    EXPLAIN_AFTER_S,
    FAILING,
    JITTER,
    PAUSED,
    REPEAT_S,
)
from pulse_p2p.protocols.records.addresses import peer_id_from_key
from pulse_p2p.protocols.records.signed import Invitee
from pulse_p2p.store.home import Home

State = Literal[
    "up to date",
    "fetching",
    "paused",
    "skipping",
    "behind",
    "joining",
    "silent",
    "disconnected",
    "dropped",
    "failing",
    "unknown version",
    "revoked",
]

KEEPING_UP = "up to date", "fetching", "paused"
BEHIND_S = 60.0  # how long a version may be missing before that counts as falling behind

REASONS = {
    DROPPED: "the gateway has dropped it",
    FAILING: "it cannot load or serve the model; `status` on it says why",
    PAUSED: "its owner has paused its work",
    "data_budget": "its data budget is spent (--monthly-data)",
    "disk_limit": "its disk limit is too low (--max-disk)",
    "disk_full": "its disk is full",
    "disk_error": "it cannot write to its disk",
    "rate_cap": "it is at its rate cap (--max-down)",
    "skip_every": "it was told to skip versions (--every)",
    "skip_slow_link": "its link cannot carry every version",
    "skip_rate_cap": "its rate cap cannot carry every version (--max-down)",
    "skip_data_budget": "its data budget cannot carry every version (--monthly-data)",
    "rebuilding": "it is rebuilding a base",
    "origin": "it is downloading or checking the run's origin",
    "no_source": "no peer offers what it lacks",
    "downloading": "it is still downloading",
}
_SILENT_REPORTS = 2.5  # a node may report up to 20% late, so it has then missed two
_TRANSIT_S = 10.0  # for a version's news to reach a node, and its report to come back
_COUNTED_S = 3600  # a node that has been gone for longer is listed, but is no longer in the fleet


class PeerRow(NamedTuple):
    name: str
    peer_id: str
    held: int | None
    served: int | None
    lag: int | None
    age_s: int  # since it was last heard
    link: str | None  # None unless it is a neighbour
    state: State
    why: str | None
    reason: str | None  # the code that `why` spells out
    invite: str | None  # the name that `revoke` takes
    software: str | None


def invitees(home: Home | None) -> dict[str, Invitee]:
    """Each node's named invite, by its peer id. A valid one outranks one that was revoked."""
    listed = home.guests.invitees if home and home.guests else ()
    ranked = sorted(listed, key=lambda each: not each.revoked)
    return {peer_id_from_key(each.node): each for each in ranked if each.node}


def peer_rows(path: Path, home: Home | None, summary: Summary) -> list[PeerRow]:
    if not summary.node:
        return []
    judge = _Judge(path, home, summary, summary.node)
    return sorted(map(judge.row, status.known_peers(path)), key=lambda row: (row.name, row.peer_id))


def count_states(rows: list[PeerRow]) -> dict[str, int]:
    present = (row for row in rows if row.state != "revoked" and row.age_s < _COUNTED_S)
    return dict(Counter[str](row.state for row in present).most_common())


class _Judge:
    def __init__(self, path: Path, home: Home | None, summary: Summary, live: status.Live) -> None:
        self._newest, self._live, self._now = summary.newest, live, time.time()
        self._links = {n.peer_id: "relayed" if n.relayed else "direct" for n in live.neighbours}
        self._invited = invitees(home)
        self._faults = {v.peer_id: v.fault for v in status.volunteers(path) if v.state == "dropped"}
        line = list(home.ledger.line.values()) if home else []
        self._versions = [manifest.version for manifest in line]
        self._signed_at = list(accumulate((manifest.time_ms / 1000 for manifest in line), max))

    def row(self, peer: status.FleetEntry) -> PeerRow:
        state, invitee = self._state(peer), self._invited.get(peer.peer_id)
        is_gone = state in ("disconnected", "silent")
        # Of the reasons that a node last gave, only a spent budget explains why it has gone.
        reason = "" if is_gone and peer.reason != "data_budget" else peer.reason
        reason = DROPPED if state == "dropped" else reason
        return PeerRow(
            name=peer.name,
            peer_id=peer.peer_id,
            held=peer.held,
            served=None if is_gone else peer.served,
            lag=None if peer.held is None or self._newest is None else self._newest - peer.held,
            age_s=max(round(self._now - peer.heard_at), 0),
            link=self._links.get(peer.peer_id),
            state=state,
            why=self._faults.get(peer.peer_id) or REASONS.get(reason, reason) or None,
            reason=reason or None,
            invite=invitee.name if invitee else None,
            software=peer.software or None,
        )

    def _state(self, peer: status.FleetEntry) -> State:
        newest, is_linked = self._newest, peer.peer_id in self._links
        if (invitee := self._invited.get(peer.peer_id)) and invitee.revoked:
            return "revoked"
        if peer.peer_id in self._faults or peer.reason == DROPPED:
            return "dropped"
        if peer.is_lost:
            return "disconnected"
        if not is_linked and self._is_overdue(peer):
            return "silent"
        if peer.reason == FAILING:
            return "failing"
        if peer.reason == PAUSED:
            following = self._state(replace(peer, reason=""))
            return "paused" if following in KEEPING_UP else following
        if peer.held is None:
            return "joining"
        if self._live.is_publisher and (newest is None or peer.held > newest):
            return "unknown version"
        # A large fleet's reports are minutes apart, so each is judged by the head of its time.
        as_of = self._now if is_linked or peer.reason else peer.heard_at
        if as_of < self._now and (signed := bisect_right(self._signed_at, as_of)):
            newest = self._versions[signed - 1]
        if newest is None or peer.held >= newest:
            return "up to date"
        if peer.reason.startswith("skip_"):
            return "skipping"
        is_slow = as_of > self._lacks_since(peer) + BEHIND_S
        return "behind" if peer.reason or is_slow or newest - peer.held > 1 else "fetching"

    def _is_overdue(self, peer: status.FleetEntry) -> bool:
        """After a new version, a node soon reports either that it has it or why it has not."""
        every_s = self._live.report_every_s
        if self._now - peer.heard_at > _SILENT_REPORTS * max(every_s, REPEAT_S):
            return True
        may_report_at = peer.heard_at + (1 + JITTER) * every_s
        has_news_at = max(self._lacks_since(peer), peer.heard_at) + EXPLAIN_AFTER_S
        return not peer.reason and self._now > max(may_report_at, has_news_at) + _TRANSIT_S

    def _lacks_since(self, peer: status.FleetEntry) -> float:
        """When the first version that it lacks was signed."""
        place = bisect_right(self._versions, -1 if peer.held is None else peer.held)
        return self._signed_at[place] if place < len(self._versions) else math.inf
