"""The headline figures at the top of the page, for each role."""

import time
from collections.abc import Callable, Iterator
from statistics import median

import msgspec

from pulse_p2p.common.units import show_bytes, show_duration, show_rate
from pulse_p2p.node import status
from pulse_p2p.observe.fleet import PeerRow
from pulse_p2p.observe.summary import Summary
from pulse_p2p.protocols.policy.pace import RECENT_VERSIONS
from pulse_p2p.store import state
from pulse_p2p.store.home import Home

_NONE = "None yet"


class Tile(msgspec.Struct):
    label: str
    value: str
    note: str = ""
    is_claim: bool = False  # it rests on what other nodes say of themselves
    share: float | None = None  # of a limit that is used


def of_owner(
    home: Home, summary: Summary, peers: list[PeerRow], volunteers: list[status.VolunteerEntry]
) -> Iterator[Tile]:
    yield _head(home, summary, "Head")
    if summary.running:
        peers = [peer for peer in peers if peer.state != "revoked"]
        keeping_up = sum(peer.state in ("up to date", "fetching") for peer in peers)
        value = f"{keeping_up:,} of {len(peers):,}" if peers else _NONE
        yield Tile("Keeping up", value, f"{summary.peers:,} connected here", is_claim=bool(peers))
    else:
        yield Tile("Keeping up", "Unknown", "only a running node hears reports")
    spreads, recent = (
        status.spreads(home.path),
        home.ledger.ancestry(home.ledger.head, RECENT_VERSIONS),
    )
    if timed := [spread for m in recent if (spread := spreads.get(m.digest.hex()))]:
        half_s, most_s = median(s.median_s for s in timed), median(s.p90_s for s in timed)
        note = f"to half of the nodes; 90% in {show_duration(most_s)}"
        yield Tile("Usual spread", show_duration(half_s), note, is_claim=True)
    else:
        yield Tile("Usual spread", _NONE, "no node has timed a recent version")
    if (last := next((m for m in recent if m.patch), None)) and last.patch:
        size_bytes = last.patch.size_bytes
        note = f"{size_bytes / max(last.model_bytes, 1):.2%} of {show_bytes(last.model_bytes)}"
        yield Tile("Last patch", show_bytes(size_bytes), note)
    else:
        yield Tile("Last patch", _NONE, "the second version brings the first")
    if volunteers:
        dropped = sum(volunteer.state == "dropped" for volunteer in volunteers)
        note = f"{sum(w.passed for w in volunteers):,} checks passed; {dropped:,} dropped"
        yield Tile("Replies", f"{sum(volunteer.replies for volunteer in volunteers):,}", note)


def of_volunteer(home: Home, summary: Summary) -> Iterator[Tile]:
    serves = "" if summary.served is None else f"; serving {summary.served}"
    if summary.held is None:
        left = summary.node.missing_bytes if summary.node else 0
        yield Tile("You hold", _NONE, f"{show_bytes(left)} to go" if left else "")
    else:
        lag = f"{summary.lag:,} behind" if summary.lag else "the newest known"
        yield Tile("You hold", f"Version {summary.held}", lag + serves)
    yield _head(home, summary, "Newest")
    totals = summary.node or home.index.get(state.USAGE)
    taken = f"to other nodes; {show_bytes(totals.taken_bytes)} taken"
    yield Tile("You have given", show_bytes(totals.given_bytes), taken)
    replies, tokens = summary.contributed.replies, summary.contributed.tokens
    if replies or "work" in summary.sections:
        yield Tile("You have generated", f"{tokens:,} tokens", f"replies: {replies:,}")
    else:
        yield Tile("You have generated", "Nothing", "`serve --work` takes the run's jobs")


def of_bootstrap(summary: Summary) -> Iterator[Tile]:
    if live := summary.node:
        yield Tile("Peers", f"{summary.peers:,}", "connected here")
        yield Tile("Relayed", show_bytes(live.relayed_bytes), "since the start")


def of_limits(home: Home, summary: Summary) -> Iterator[Tile]:
    limits, live, usage = summary.limits, summary.node, home.index.get(state.USAGE)
    down, up = summary.down_bytes_per_s, live.up_bytes_per_s if live else 0
    is_this_month = usage.month == time.strftime("%Y-%m", time.gmtime())
    month_bytes = live.month_bytes if live else usage.month_bytes * is_this_month
    yield _limit("Download", down, limits.max_down_bytes_per_s, show_rate, "--max-down")
    if limits.upload:
        yield _limit("Upload", up, limits.max_up_bytes_per_s, show_rate, "--max-up")
    else:
        yield Tile("Upload", "Off", "--upload turns it on")
    yield _limit("This month", month_bytes, limits.monthly_bytes, show_bytes, "--monthly-data")
    yield _limit("Disk", summary.disk_bytes, summary.max_disk_bytes, show_bytes, "--max-disk")


def _head(home: Home, summary: Summary, label: str) -> Tile:
    if summary.newest is None:
        return Tile(label, _NONE, "no version is known here")
    note = "its manifest has yet to come"
    if (head := home.ledger.head) and head.version == summary.newest:
        age = show_duration(max(round(time.time() - head.time_ms / 1000), 0))
        note = f"signed {age} ago" + ("" if head.step is None else f", at step {head.step:,}")
        note += "" if head.restores is None else f"; a rollback to version {head.restores}"
    return Tile(label, f"Version {summary.newest}", note)


def _limit(
    label: str, used: float, most: float | None, show: Callable[[float], str], flag: str
) -> Tile:
    if most is None:
        return Tile(label, show(used), f"no cap; {flag} sets one")
    return Tile(label, show(used), f"of {show(most)} ({flag})", share=used / most if most else 1)
