"""The one list of what is wrong with a node, which `status`, `doctor`, /health and /metrics show.

Each trouble is worked out afresh from the home, so it lasts exactly as long as its cause.
"""

import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from pulse_p2p.common.units import show_bytes, show_duration
from pulse_p2p.node import status
from pulse_p2p.observe import activity
from pulse_p2p.observe.facts import Summary, Trouble
from pulse_p2p.owner.signing import left_behind
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.verify import known_damage

_FULL_BYTES = 1 << 20  # with less free space than this, the index and the status can't be written
_BEHIND_S = 60.0  # how long a version may be missing before a slow download counts as a trouble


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
    if live.mirror_is_frozen and not activity.hears_publisher(live):
        yield Trouble(
            "frozen_mirror", f"This node may miss versions and new keys: {live.mirror_failure}."
        )
    elif live.obstacle:  # which says better why it is behind, or alone
        return
    elif not summary.peers and not activity.follows_mirror(live):
        yield Trouble("cut_off", f"Waiting for peers: {_why_alone(live, home)}.")
    elif _waited_s(summary, home) > _BEHIND_S and activity.is_held_up(summary, live):
        yield Trouble("behind", activity.fetching(summary, live))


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
