"""The sentence that says what a node is doing, when nothing is wrong with it."""

from pulse_p2p.common.units import show_bytes, show_duration, show_rate
from pulse_p2p.node.status import Live
from pulse_p2p.observe.facts import Summary
from pulse_p2p.protocols.policy.pace import AT_CAP, Skipping

_SILENT_S = 70  # three heartbeats missed
_ALLOWS = {
    "slow_link": "this link has given",
    "rate_cap": "--max-down allows",
    "data_budget": "to last the month, --monthly-data allows downloads of",
}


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
