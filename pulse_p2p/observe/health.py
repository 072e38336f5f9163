"""Judges a summary: what is wrong with the node, and what it is doing.

`status`, `doctor`, /health, /metrics and the dashboard all show this one judgement. It is worked
out afresh from the home each time, so a trouble lasts exactly as long as its cause.
"""

import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from pulse_p2p.common.units import show_bytes, show_duration, show_rate
from pulse_p2p.node import status
from pulse_p2p.node.status import Live
from pulse_p2p.observe.fleet import BEHIND_S, KEEPING_UP, count_states, peer_rows
from pulse_p2p.observe.summary import Summary, Trouble, gather
from pulse_p2p.owner.signing import left_behind
from pulse_p2p.protocols.policy.pace import AT_CAP, Skipping
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.verify import known_damage

_FULL_BYTES = 1 << 20  # with less free space than this, the index and the status can't be written
_HEALTHY_SHARE = 0.9  # of the fleet; among hundreds of volunteers, a few are always away
_SILENT_S = 70  # three heartbeats missed
_ALLOWS = {
    "slow_link": "this link has given",
    "rate_cap": "--max-down allows",
    "data_budget": "to last the month, --monthly-data allows downloads of",
}


_HEADLINES = {
    "fork": "The run is halted",
    "stopped": "Stopped",
    "stale": "Not reporting",
    "paused": "Not keeping up",
    "disk_full": "The disk is full",
    "ignored": "A version was ignored",
    "cut_off": "Cut off",
    "frozen_mirror": "The mirror is out of date",
    "behind": "Falling behind",
    "damage": "Damaged data",
    "serving": "Not serving",
}

Tone = Literal["ok", "note", "problem"]


class Verdict(NamedTuple):
    tone: Tone
    headline: str
    detail: str


class Observer:
    """Looks at one folder again and again, even if its run is forgotten and another is joined.

    A running bootstrap node's home need hold no run.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._home: Home | None = None
        self._inode: int | None = None

    def home(self) -> Home | None:
        """Refuses a folder that has neither a run nor a node."""
        # While we have the old index open, a new one cannot take its inode.
        inode = next((index.stat().st_ino for index in self.path.glob("index.sqlite")), None)
        if inode != self._inode:
            self._home, self._inode = None, inode
        if not self._home and (Home.has_run(self.path) or not status.is_running(self.path)):
            self._home = Home(self.path)
        return self._home

    def summary(self) -> Summary:
        summary = gather(self.path, home := self.home())
        if summary.publishes:
            summary.fleet = count_states(peer_rows(self.path, home, summary))
        summary.troubles = list(_troubles(summary, self.path, home))
        summary.activity = verdicts(summary)[0].detail
        return summary


def verdicts(summary: Summary) -> list[Verdict]:
    """One for each trouble, or else the one that says what the node is doing."""
    if summary.node and not summary.troubles:
        doing = _activity(summary, summary.node)
        if summary.pause and not summary.is_complete:
            doing = Verdict("note", "Paused", f"Work is {summary.pause.text}. {doing.detail}")
        return [doing]
    found = [_of_trouble(summary, trouble) for trouble in summary.troubles]
    if summary.ended:
        found[0] = found[0]._replace(detail=f"{found[0].detail} {_ended(summary)}")
    return found


def _of_trouble(summary: Summary, trouble: Trouble) -> Verdict:
    """A supervisor must hear of any stopped node. To a person, two such stops are no surprise."""
    if trouble.kind == "stopped" and summary.is_new:
        return Verdict("note", "The run is new", trouble.detail)
    if trouble.kind == "stopped" and summary.is_complete:
        return Verdict("ok", "The run is over", trouble.detail)
    if any(s.is_dropped and s.trouble == trouble.detail for s in summary.sections.values()):
        return Verdict("problem", "Dropped by the gateway", trouble.detail)
    return Verdict("problem", _HEADLINES[trouble.kind], trouble.detail)


def _troubles(summary: Summary, path: Path, home: Home | None) -> Iterator[Trouble]:
    """The most basic come first, since they may cause the rest."""
    live = summary.node
    if summary.forked_at is not None:
        yield Trouble(
            "fork",
            f"Halted: two different records were signed for version {summary.forked_at}. "
            "What is held is still served; the run goes on once its owner runs `rotate-key`.",
        )
    if not live:
        yield _no_report(summary, path)
    elif live.obstacle:
        yield Trouble("paused", f"Paused: {live.obstacle}.")
    if (free_bytes := shutil.disk_usage(path).free) < _FULL_BYTES:
        yield Trouble("disk_full", f"The disk of {path} is full: {show_bytes(free_bytes)} is free.")
    if home and (ignored := left_behind(home)):
        yield Trouble("ignored", ignored)
    if home and live and not live.is_publisher and not summary.is_complete:
        yield from _not_following(summary, live, home)
    if home and (damage := known_damage(home)):
        more = f", with {len(damage) - 1} more" if len(damage) > 1 else ""
        yield Trouble(
            "damage",
            f"In this home {damage[0]}{more}. A running node repairs that from peers or mirrors.",
        )
    if live and summary.serving_error:
        yield Trouble("serving", f"Serving failed: {summary.serving_error.rstrip('.')}.")
    for section in summary.sections.values():
        if section.trouble:
            yield Trouble("serving", section.trouble)


def _no_report(summary: Summary, path: Path) -> Trouble:
    if not status.is_running(path):
        step = " Start the trainer, or publish a first checkpoint and start a node."
        return Trouble("stopped", "No node is running on this home." + step * summary.is_new)
    if (age_s := status.age_s(path / status.LIVE)) is None:
        return Trouble("stale", f"The node is starting, or cannot write its status in {path}.")
    return Trouble(
        "stale",
        f"The node has not reported for {show_duration(age_s)}, so it may be far behind: "
        f"it is stuck, or cannot write in {path}.",
    )


def _not_following(summary: Summary, live: status.Live, home: Home) -> Iterator[Trouble]:
    if live.mirror_is_frozen and not hears_publisher(live):
        yield Trouble(
            "frozen_mirror", f"This node may miss versions and new keys: {live.mirror_failure}."
        )
    elif live.obstacle:  # which says better why it is behind, or alone
        return
    elif not summary.peers and not follows_mirror(live):
        yield Trouble("cut_off", f"Waiting for peers: {_why_alone(live, home)}.")
    elif _waited_s(summary, home) > BEHIND_S and is_held_up(summary, live):
        yield Trouble("behind", fetching(summary, live))


def _why_alone(live: status.Live, home: Home) -> str:
    remedy = "get a new invite, and restart with `--join INVITE`"
    if live.mirror_failure:
        return f"the mirror fails: {live.mirror_failure}"
    if live.dial_failure and live.dial_failure.startswith("the peer "):
        return live.dial_failure  # it answered, and one side refused the other
    if live.dial_failure:
        moved = f"if the peers have moved, {remedy}"
        if port := re.search(
            r"/tcp/(\d+)\S*: (?:no answer|no route|network is)", live.dial_failure
        ):
            moved += (
                f". If a firewall blocks outgoing TCP port {port[1]}, open it or set HTTPS_PROXY"
            )
        return f"{live.dial_failure}. No known address answers; {moved}"
    return "dialling" if home.index.get(state.BOOTSTRAP) else f"no address is known; {remedy}"


def _waited_s(summary: Summary, home: Home) -> float:
    """The age of the first version that the node lacks."""
    if summary.held == summary.newest:
        return 0.0
    after_held = None if summary.held is None else home.ledger.line.get(summary.held + 1)
    wanted = after_held or next(iter(home.ledger.line.values()), None)
    return time.time() - wanted.time_ms / 1000 if wanted else 0.0


def _activity(summary: Summary, live: Live) -> Verdict:
    if summary.run is None:
        return Verdict("ok", "Running", f"Introducing and relaying for {summary.peers} peers.")
    if summary.is_complete:
        return _with_fleet(summary, Verdict("ok", "The run is over", _ended(summary)))
    if summary.is_new:
        return Verdict("note", "The run is new", "Waiting for the first `pulse-p2p publish`.")
    if live.is_publisher and summary.held == summary.newest:
        seeding = f"Seeding version {summary.held} to {summary.peers} peers."
        if not summary.peers:
            return _with_fleet(summary, Verdict("note", "No peer is connected", seeding))
        return _with_fleet(summary, Verdict("ok", "Seeding", seeding))
    if summary.ended:
        progress = f"The run has ended. {_catching_up(summary, live)}"
        return Verdict("note", "Fetching the last version", progress)
    if live.skipping and summary.held is not None and not live.deriving:
        now = f"It holds version {summary.held}, and the newest is {summary.newest}."
        now = fetching(summary, live) if live.missing_bytes else now
        tone: Tone = "ok" if live.skipping.limit == "every" and keeps_up(summary, live) else "note"
        return Verdict(tone, "Skipping versions", f"{skipping(summary, live.skipping)} {now}")
    if summary.held != summary.newest or live.deriving or live.origin:
        headline = "Joining" if summary.held is None else "Catching up"
        headline = "Held back by its cap" if _is_held_by_cap(summary, live) else headline
        return Verdict("note", headline, _catching_up(summary, live))
    return _idle(summary, live)


def _with_fleet(summary: Summary, verdict: Verdict) -> Verdict:
    """A publisher is only as well as its fleet. Once the run is over, nodes are meant to leave."""
    others = {state: count for state, count in summary.fleet.items() if state not in KEEPING_UP}
    if summary.ended:
        others = {s: count for s, count in others.items() if s not in ("disconnected", "silent")}
    if not others:
        return verdict
    total, counts = sum(summary.fleet.values()), (f"{n:,} {state}" for state, n in others.items())
    detail = f"{verdict.detail} Not keeping up: {', '.join(counts)}. `pulse-p2p peers` lists them."
    well = total - sum(others.values())
    if verdict.tone != "ok" or summary.ended or well >= _HEALTHY_SHARE * total:
        return verdict._replace(detail=detail)
    return Verdict("note", f"Seeding, with {well:,} of {total:,} nodes keeping up", detail)


def _catching_up(summary: Summary, live: Live) -> str:
    if live.deriving:
        return "Making the newest base from what is already here."
    if live.origin:
        return f"Downloading the run's origin, {live.origin}, from the Hugging Face Hub."
    return fetching(summary, live)


def _ended(summary: Summary) -> str:
    if summary.newest is None:
        return "The run has ended with no version."
    here = "is held here" if summary.is_complete else "is not held here yet"
    return f"The run has ended. Its last version, {summary.newest}, {here}."


def skipping(summary: Summary, why: Skipping) -> str:
    following = f"Following one version in {why.every}"
    if why.limit == "every":
        return f"{following}, as --every asks."
    allowed, needed = why.allowed_bytes_per_s or 0, summary.needed_bytes_per_s or 0
    return (
        f"{following}, since {_ALLOWS[why.limit]} {show_rate(allowed)}, "
        f"and following all of them needs {show_rate(needed)}."
    )


def fetching(summary: Summary, live: Live) -> str:
    if not live.missing_bytes:  # it lacks manifests, so it does not know what to fetch yet
        but = f", but the mirror fails: {live.mirror_failure}" if live.mirror_failure else ""
        return f"Catching up to version {summary.newest}{but}."
    is_skipping = live.skipping and not summary.ended
    what = "the next one" if is_skipping else f"version {summary.newest}"
    left = f"Fetching {what}: {show_bytes(live.missing_bytes)} to go"
    if lack := _lack_of_sources(live):
        return f"{left}, but {lack}."
    if is_skipping and keeps_up(summary, live):
        return f"{left}."
    left += f", about {show_duration(summary.eta_s)}." if summary.eta_s else "."
    rate, cap = summary.down_bytes_per_s, summary.limits.max_down_bytes_per_s
    link = f"--max-down allows {show_rate(cap)}" if cap and _is_at_cap(summary) else None
    if _is_held_by_cap(summary, live):
        left += f" Its cap holds this node {summary.lag:,} versions behind."
    if _is_too_slow(summary) and not summary.ended:
        link = link or f"This link gives {show_rate(rate)}"
        return f"{left} {link}, and keeping up needs {show_rate(summary.needed_bytes_per_s or 0)}."
    return f"{left} {link}." if link else left


def keeps_up(summary: Summary, live: Live) -> bool:
    """Whether the node is no further behind than any node is between two versions."""
    usual_lag = live.skipping.usual_lag if live.skipping else 1
    return summary.lag is not None and summary.lag <= usual_lag


def is_held_up(summary: Summary, live: Live) -> bool:
    """Whether the node will not catch up as things are."""
    if live.deriving or live.origin:
        return False
    if live.skipping and keeps_up(summary, live) and not summary.ended:
        return False
    if not live.missing_bytes:
        return not summary.peers and live.mirror_failure is not None
    return _lack_of_sources(live) is not None or _is_too_slow(summary)


def hears_publisher(live: Live) -> bool:
    return live.heartbeat_age_s is not None and live.heartbeat_age_s <= _SILENT_S


def follows_mirror(live: Live) -> bool:
    return bool(live.mirror_bytes) and (live.mirror_gives_news or not live.mirror_failure)


def _lack_of_sources(live: Live) -> str | None:
    if not live.sources and live.mirror_failure:
        return f"the mirror fails: {live.mirror_failure}"
    return None if live.sources or live.mirror_bytes else "no peer offers it yet"


def _is_at_cap(summary: Summary) -> bool:
    cap = summary.limits.max_down_bytes_per_s
    return bool(cap and summary.down_bytes_per_s >= AT_CAP * cap)


def _is_held_by_cap(summary: Summary, live: Live) -> bool:
    return bool(summary.lag) and not keeps_up(summary, live) and _is_at_cap(summary)


def _is_too_slow(summary: Summary) -> bool:
    """Being one version behind is normal at any rate, and so is any progress once the run ends."""
    if summary.ended:
        return not summary.down_bytes_per_s
    return summary.lag != 1 and summary.down_bytes_per_s < (summary.needed_bytes_per_s or 0)


def _idle(summary: Summary, live: Live) -> Verdict:
    headline, state = "Up to date", f"Up to date at version {summary.held}"
    if summary.held is None:
        headline, state = "Waiting for the first version", "Nothing is published yet"
    if live.needs_upgrade:  # not a trouble, since any stranger could cause it
        unreadable = f"A peer sent something that this release cannot read: {live.needs_upgrade}."
        return Verdict("note", "An upgrade may be needed", unreadable)
    if not summary.peers:
        doubt = "as far as the mirror knows. No peer is connected"
    elif live.heartbeat_age_s is None:
        doubt = "as far as the peers know. Nothing heard from the publisher yet"
    elif not hears_publisher(live):
        silence = f"silent for {show_duration(live.heartbeat_age_s)}"
        doubt = f"as far as the peers know, but the publisher is down or cut off: {silence}"
    else:
        tone: Tone = "note" if summary.held is None else "ok"
        return Verdict(tone, headline, f"{state}. The publisher is online.")
    headline += "" if summary.held is None else ", as far as is known"
    return Verdict("note", headline, f"{state}, {doubt}.")
