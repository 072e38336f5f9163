"""The headline figures at the top of the page, for each role."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from statistics import median

import msgspec

from pulse_p2p.common.units import show_bytes, show_duration, show_rate
from pulse_p2p.node import status
from pulse_p2p.observe.fleet import KEEPING_UP
from pulse_p2p.observe.summary import Summary
from pulse_p2p.protocols.policy.pace import RECENT_VERSIONS
from pulse_p2p.protocols.records.signed import Manifest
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
    home: Home, summary: Summary, volunteers: list[status.VolunteerEntry]
) -> Iterator[Tile]:
    yield _head(home, summary, "Newest")
    if summary.running:
        total = sum(summary.fleet.values())
        keeping_up = sum(summary.fleet.get(state, 0) for state in KEEPING_UP)
        value = f"{keeping_up:,} of {total:,}" if total else _NONE
        yield Tile("Keeping up", value, f"{summary.peers:,} connected here", is_claim=bool(total))
    else:
        yield Tile("Keeping up", "Unknown", "start the node to see this")
    recent = home.ledger.ancestry(home.ledger.head, RECENT_VERSIONS)
    yield _spread(home, recent)
    if (last := next((m for m in recent if m.patch), None)) and last.patch:
        size_bytes = last.patch.size_bytes
        note = f"{size_bytes / max(last.model_bytes, 1):.2%} of {show_bytes(last.model_bytes)}"
        yield Tile("Last patch", show_bytes(size_bytes), note)
    else:
        yield Tile("Last patch", _NONE, "patches start with the second version")
    if volunteers:
        dropped = sum(volunteer.state == "dropped" for volunteer in volunteers)
        note = f"{sum(w.passed for w in volunteers):,} checks passed; {dropped:,} dropped"
        yield Tile("Replies", f"{sum(volunteer.replies for volunteer in volunteers):,}", note)


def of_volunteer(home: Home, summary: Summary) -> Iterator[Tile]:
    serves = "" if summary.served is None else f"; serving {summary.served}"
    missing_bytes = summary.node.missing_bytes if summary.node else 0
    left = f"{show_bytes(missing_bytes)} to go" if missing_bytes else ""
    if summary.held is None:
        yield Tile("You hold", _NONE, left)
    else:
        lag = f"{summary.lag:,} behind" if summary.lag else "no newer one is known"
        lag += f", {left}" if summary.lag and left else ""
        yield Tile("You hold", f"Version {summary.held}", lag + serves)
    yield _head(home, summary, "Newest")
    totals = summary.node or home.index.get(state.USAGE)
    taken = f"to other nodes; {show_bytes(totals.taken_bytes)} received"
    yield Tile("You have given", show_bytes(totals.given_bytes), taken)
    replies, tokens = summary.contributed.replies, summary.contributed.tokens
    if replies or "work" in summary.sections:
        yield Tile("You have generated", f"{tokens:,} tokens", f"replies: {replies:,}")
    else:
        yield Tile("You have generated", "Nothing", "run `serve --work` to make rollouts")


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


def _spread(home: Home, recent: list[Manifest]) -> Tile:
    spreads = status.spreads(home.path)
    timed = [(m.version, spread) for m in recent if (spread := spreads.get(m.digest.hex()))]
    if not timed:
        return Tile("Usual spread", _NONE, "no node has reported a recent version")
    version, latest = timed[0]
    if latest.p90_s is None:
        value = f"{latest.lacking:,} of {latest.expected:,} lack it"
        return Tile("Spread", value, f"version {version} has not reached 90%", is_claim=True)

    def usual(times_s: Iterable[float | None]) -> str:
        usual_s = median(math.inf if each is None else each for each in times_s)
        return "Not reached" if usual_s == math.inf else show_duration(usual_s)

    known = [spread for _, spread in timed if spread.nodes]
    half, most = usual(s.median_s for s in known), usual(s.p90_s for s in known)
    note = f"to half of the nodes; to 90%: {most.replace('Not', 'not')}"
    note += f"; {latest.lacking:,} still lack version {version}" if latest.lacking else ""
    return Tile("Usual spread", half, note, is_claim=True)


def _head(home: Home, summary: Summary, label: str) -> Tile:
    if summary.newest is None:
        return Tile(label, _NONE, "no version is known here")
    note = "announced, but its details have not arrived"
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
