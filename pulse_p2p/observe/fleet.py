"""Who is behind, and why: the rows that `peers` and the dashboard share.

Everything in a row but the time, the link and the invite is a node's own word.
"""

import time
from bisect import bisect_right
from itertools import accumulate
from typing import Literal, NamedTuple

from pulse_p2p.errors import Unavailable
from pulse_p2p.node import status
from pulse_p2p.observe.health import Observer
from pulse_p2p.observe.summary import Summary
from pulse_p2p.protocols.core.fleet import REPEAT_S
from pulse_p2p.protocols.records.addresses import peer_id_from_key
from pulse_p2p.protocols.records.signed import Invitee
from pulse_p2p.store.home import Home

State = Literal[
    "up to date",
    "fetching",
    "skipping",
    "behind",
    "joining",
    "silent",
    "unknown version",
    "revoked",
]

REASONS = {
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


class PeerRow(NamedTuple):
    name: str
    peer_id: str
    held: int | None
    served: int | None
    lag: int | None
    age_s: int
    link: str | None  # None unless it is a neighbour
    state: State  # when it last spoke, since a large fleet's reports are minutes apart
    why: str | None
    reason: str | None  # the code that `why` spells out
    invite: str | None  # the name that `revoke` takes


def invitees(home: Home | None) -> dict[str, Invitee]:
    """Each node's named invite, by its peer id. A valid one outranks one that was revoked."""
    listed = home.guests.invitees if home and home.guests else ()
    ranked = sorted(listed, key=lambda each: not each.revoked)
    return {peer_id_from_key(each.node): each for each in ranked if each.node}


def running_summary(observer: Observer) -> Summary:
    """Refuses a home whose node cannot say who its peers are."""
    if not status.is_running(path := observer.path):
        raise Unavailable(f"no node is running on {path}; start `pulse-p2p node` on it")
    if not (summary := observer.summary()).node:
        raise Unavailable(next(t.detail for t in summary.troubles if t.kind != "fork"))
    return summary


def peer_rows(observer: Observer, summary: Summary) -> list[PeerRow]:
    if not (live := summary.node):
        return []
    links = {n.peer_id: "relayed" if n.relayed else "direct" for n in live.neighbours}
    line = list(observer.home.ledger.line.values()) if observer.home else []
    signed_at = list(accumulate((manifest.time_ms / 1000 for manifest in line), max))
    now, silent_s = time.time(), _SILENT_REPORTS * max(live.report_every_s, REPEAT_S)
    invited = invitees(observer.home)

    def state_of(peer: status.FleetEntry) -> State:
        newest = summary.newest
        if peer.peer_id in invited and invited[peer.peer_id].revoked:
            return "revoked"
        if peer.peer_id not in links:
            if now - peer.heard_at > silent_s:
                return "silent"
            if signed := bisect_right(signed_at, peer.heard_at):
                newest = line[signed - 1].version
        if peer.held is None:
            return "joining"
        if live.is_publisher and (summary.newest is None or peer.held > summary.newest):
            return "unknown version"
        if newest is None or peer.held >= newest:
            return "up to date"
        if peer.reason.startswith("skip_"):
            return "skipping"
        return "behind" if peer.reason or newest - peer.held > 1 else "fetching"

    return sorted(
        (
            PeerRow(
                peer.name,
                peer.peer_id,
                peer.held,
                peer.served,
                None if peer.held is None or summary.newest is None else summary.newest - peer.held,
                max(round(now - peer.heard_at), 0),
                links.get(peer.peer_id),
                state_of(peer),
                REASONS.get(peer.reason, peer.reason) or None,
                peer.reason or None,
                invited[peer.peer_id].name if peer.peer_id in invited else None,
            )
            for peer in status.known_peers(observer.path)
        ),
        key=lambda row: (row.name, row.peer_id),
    )
