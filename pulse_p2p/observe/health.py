"""Judges a summary: what is wrong with the node, and what it is doing.

`status`, `doctor`, /health, /metrics and the dashboard all show this one judgement. It is worked
out afresh from the home each time, so a trouble lasts exactly as long as its cause.
"""

import logging
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pulse_p2p.common.units import show_bytes, show_duration, show_rate
from pulse_p2p.errors import PulseError, printable
from pulse_p2p.node import status
from pulse_p2p.node.status import Live
from pulse_p2p.observe.summary import Summary, Trouble, gather
from pulse_p2p.owner.signing import left_behind
from pulse_p2p.protocols.policy.pace import AT_CAP, Skipping
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.verify import known_damage

log = logging.getLogger(__name__)

_NARRATE_S = 5.0
_FULL_BYTES = 1 << 20  # with less free space than this, the index and the status can't be written
_BEHIND_S = 60.0  # how long a version may be missing before a slow download counts as a trouble
_SILENT_S = 70  # three heartbeats missed
_ALLOWS = {
    "slow_link": "this link has given",
    "rate_cap": "--max-down allows",
    "data_budget": "to last the month, --monthly-data allows downloads of",
}


class Observer:
    """Looks at one home again and again. A running bootstrap node's home need hold no run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.home: Home | None = None

    def summary(self) -> Summary:
        path = self.path
        if not self.home and (Home.has_run(path) or not status.is_running(path)):
            self.home = Home(path)  # refuses a folder that has neither a run nor a node
        return _explain(path, self.home)


def summarise(home: Home) -> Summary:
    return _explain(home.path, home)


def narrate(path: Path) -> None:
    """Log what the node is doing whenever it is not simply up to date. Never returns."""
    observer, said = Observer(path), ""
    while True:
        time.sleep(_NARRATE_S)
        with suppress(PulseError, OSError):
            summary = observer.summary()
            is_idle = summary.lag == 0 and summary.peers and not summary.troubles
            is_idle = is_idle and not summary.ended
            if summary.activity != said and not is_idle:
                log.info("%s", printable(said := summary.activity))


def _explain(path: Path, home: Home | None) -> Summary:
    summary = gather(path, home)
    summary.troubles = list(find_troubles(summary, path, home))
    if summary.troubles:
        summary.activity = summary.troubles[0].detail
        if summary.ended:
            summary.activity += f" {ended(summary)}"
    elif summary.node:
        summary.activity = describe(summary, summary.node)
    return summary


def find_troubles(summary: Summary, path: Path, home: Home | None) -> Iterator[Trouble]:
    """The most basic come first, since they may cause the rest."""
    live = summary.node
    if summary.forked_at is not None:
        yield Trouble(
            "fork",
            f"Halted: two different records were signed for version {summary.forked_at}. "
            "What is held is still served; the run goes on once its owner runs `rotate-key`.",
        )
    if not live:
        yield _no_report(path)
    elif live.obstacle:
        yield Trouble("paused", f"Paused: {live.obstacle}.")
    if (free_bytes := shutil.disk_usage(path).free) < _FULL_BYTES:
        yield Trouble("disk_full", f"The disk of {path} is full: {show_bytes(free_bytes)} is free.")
    if home and (ignored := left_behind(home)):
        yield Trouble("ignored", ignored)
    has_all = summary.ended and summary.held == summary.newest  # so it needs no peers
    if home and live and not live.is_publisher and not has_all:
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


def _no_report(path: Path) -> Trouble:
    if not status.is_running(path):
        return Trouble("stopped", "No node is running on this home.")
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
    elif _waited_s(summary, home) > _BEHIND_S and is_held_up(summary, live):
        yield Trouble("behind", fetching(summary, live))


def _why_alone(live: status.Live, home: Home) -> str:
    remedy = "get a new invite, and restart with `--join INVITE`"
    if live.mirror_failure:
        return f"the mirror fails: {live.mirror_failure}"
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


def describe(summary: Summary, live: Live) -> str:
    if summary.run is None:
        return f"Introducing and relaying for {summary.peers} peers."
    if summary.ended and summary.held == summary.newest:
        return ended(summary)
    if live.is_publisher and summary.held == summary.newest:
        if summary.held is None:
            return "Waiting for the first `pulse-p2p publish`."
        return f"Seeding version {summary.held} to {summary.peers} peers."
    if live.deriving:
        return "Making the newest base from what is already here."
    if live.skipping and summary.held is not None:
        is_idle = not live.missing_bytes
        now = (
            f"Version {summary.held} is held, of {summary.newest}."
            if is_idle
            else fetching(summary, live)
        )
        return f"{skipping(summary, live.skipping)} {now}"
    if live.origin:
        return f"Downloading the run's origin, {live.origin}, from the Hugging Face Hub."
    if summary.held != summary.newest:
        return fetching(summary, live)
    if live.needs_upgrade:  # not a trouble, since any stranger could cause it
        return f"A peer sent something that this release cannot read: {live.needs_upgrade}."
    return _idle(summary, live)


def ended(summary: Summary) -> str:
    if summary.newest is None:
        return "The run has ended with no version."
    here = "is held here" if summary.held == summary.newest else "is not held here yet"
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
    what = "the next one" if live.skipping else f"version {summary.newest}"
    left = f"Fetching {what}: {show_bytes(live.missing_bytes)} to go"
    if lack := _lack_of_sources(live):
        return f"{left}, but {lack}."
    if live.skipping and not is_held_up(summary, live):
        return f"{left}."
    left += f", about {show_duration(summary.eta_s)}." if summary.eta_s else "."
    rate, cap = summary.down_bytes_per_s, summary.limits.max_down_bytes_per_s
    is_capped = cap and rate >= AT_CAP * cap
    link = f"--max-down allows {show_rate(cap)}" if cap and is_capped else None
    if _is_too_slow(summary):
        link = link or f"This link gives {show_rate(rate)}"
        return f"{left} {link}, and keeping up needs {show_rate(summary.needed_bytes_per_s or 0)}."
    return f"{left} {link}." if link else left


def is_held_up(summary: Summary, live: Live) -> bool:
    """Whether the node will not catch up as things are."""
    if live.deriving or live.origin:
        return False
    if live.skipping and summary.lag is not None and summary.lag <= live.skipping.usual_lag:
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


def _is_too_slow(summary: Summary) -> bool:
    """Being one version behind is normal, at any rate."""
    return summary.lag != 1 and summary.down_bytes_per_s < (summary.needed_bytes_per_s or 0)


def _idle(summary: Summary, live: Live) -> str:
    held = summary.held
    state = "Nothing is published yet" if held is None else f"Up to date at version {held}"
    if not summary.peers:
        return f"{state}, as far as the mirror knows. No peer is connected."
    if live.heartbeat_age_s is None:
        return f"{state}, as far as the peers know. Nothing heard from the publisher yet."
    if not hears_publisher(live):
        return (
            f"{state}, as far as the peers know, but the publisher is down or cut off: "
            f"silent for {show_duration(live.heartbeat_age_s)}."
        )
    return f"{state}. The publisher is online."
