"""Checks a node: its troubles, and whether its machine can be reached and can keep up."""

import os
import shutil
from collections.abc import Iterator
from typing import Literal, NamedTuple

from pulse_p2p.common.units import show_bytes, show_rate
from pulse_p2p.node.status import Live
from pulse_p2p.observe import health
from pulse_p2p.observe.summary import Summary
from pulse_p2p.protocols.records.addresses import Scope, scope_of
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home

_NODE_BYTES = 300 << 20  # a node's own memory, with some to spare


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "note", "problem"]
    detail: str


def examine(home: Home | None, summary: Summary) -> Iterator[Finding]:
    """`home` is None for a bootstrap node without a run."""
    for trouble in summary.troubles:
        yield Finding("node", "problem", trouble.detail)
    if not summary.troubles:
        yield Finding("node", "ok", summary.activity)
    if live := summary.node:
        yield _reachability(live)
        if live.is_bootstrap:
            yield Finding(
                "relay", "ok", f"Relayed {show_bytes(live.relayed_bytes)} since the start."
            )
        if live.mirror_failure:
            yield Finding("mirror", "note", f"{live.mirror_failure}.")
        if home:
            yield _link(summary, live)
            yield from _budget(summary, live)
    if home and (head := home.ledger.head):
        yield _disk(home, summary, head)
        yield _memory(head)


def reached_from(live: Live) -> str | None:
    """The IP of a peer that dialled this bootstrap node, a public one if there is any.

    A bootstrap node may never dial out, so it gets no dial-back test. For other nodes an inbound
    connection proves nothing, as it may come from hole punching.
    """
    callers = (n.ip for n in live.neighbours if live.is_bootstrap and n.inbound and not n.relayed)
    return max(callers, key=_is_public, default=None)


def _reachability(live: Live) -> Finding:
    if live.port is None:
        return Finding("reach", "note", "Not listening, so outbound only. That works.")
    seen_at = live.seen_at_ip if live.reachable else None
    if ip := seen_at or reached_from(live):
        where = f"A peer reached this node {'at' if seen_at else 'from'} {ip}, TCP port {live.port}"
        if _is_public(ip):
            return Finding("reach", "ok", f"{where}.")
        return Finding("reach", "note", f"{where}: a private address, so untested from outside.")
    advice = f"Open or forward TCP port {live.port} to this machine"
    if live.reachable is None:
        return Finding("reach", "note", f"Untested, as no peer has tried it yet. {advice}.")
    if live.is_bootstrap:
        return Finding("reach", "problem", f"Peers cannot dial this bootstrap node. {advice}.")
    return Finding("reach", "note", f"Outbound only, which works. {advice} to get more peers.")


def _is_public(ip: str) -> bool:
    try:
        return scope_of(ip) is Scope.PUBLIC
    except ValueError:  # the address came from a peer
        return False


def _link(summary: Summary, live: Live) -> Finding:
    if (needed := summary.needed_bytes_per_s) is None:
        return Finding("link", "note", "The run has too few versions yet to tell what it needs.")
    if live.skipping and not health.is_held_up(summary, live):
        return Finding("link", "note", health.skipping(summary, live.skipping))
    need = f"The run needs {show_rate(needed)}"
    if (cap := live.max_down_bytes_per_s) and cap < needed:
        return Finding("link", "problem", f"{need}, but --max-down is {show_rate(cap)}.")
    if live.missing_bytes and (summary.lag or 0) > 1 and live.down_bytes_per_s < needed:
        rate = show_rate(live.down_bytes_per_s)
        return Finding("link", "problem", f"{need}, and this node is behind at {rate}.")
    if summary.lag is None:
        return Finding("link", "note", f"{need}; joining at {show_rate(live.down_bytes_per_s)}.")
    return Finding("link", "ok", f"{need}, and this node keeps up.")


def _budget(summary: Summary, live: Live) -> Iterator[Finding]:
    if (budget := live.monthly_budget_bytes) and (forecast := summary.forecast_month_bytes):
        detail = f"A month takes about {show_bytes(forecast)}; the budget is {show_bytes(budget)}."
        yield Finding("budget", "problem" if forecast > budget else "ok", detail)


def _disk(home: Home, summary: Summary, head: Manifest) -> Finding:
    """A home keeps two bases, each with patches of up to its own size, while it makes a third."""
    usual_bytes, least_bytes = 5 * head.base_bytes, 3 * head.base_bytes
    room_bytes = shutil.disk_usage(home.path).free + summary.disk_bytes
    have = f"there is room for {show_bytes(room_bytes)}"
    if room_bytes >= min(usual_bytes, max(summary.max_disk_bytes or usual_bytes, least_bytes)):
        return Finding("disk", "ok", f"The store may grow to {show_bytes(usual_bytes)}; {have}.")
    remedy = f"Set --max-disk {show_bytes(least_bytes).replace(' ', '')}"
    if room_bytes < least_bytes:
        remedy = f"It needs {show_bytes(least_bytes)} even with --max-disk"
    return Finding("disk", "problem", f"{remedy}: {have}.")


def _memory(head: Manifest) -> Finding:
    total_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    serving_bytes = 2 * head.model_bytes + _NODE_BYTES
    detail = (
        f"Seeding takes under {show_bytes(_NODE_BYTES)}, and serving on the CPU about "
        f"{show_bytes(serving_bytes)}; this machine has {show_bytes(total_bytes)}."
    )
    return Finding("memory", "ok" if total_bytes >= serving_bytes else "note", detail)
