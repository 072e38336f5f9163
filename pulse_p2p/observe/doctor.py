"""Checks a node: its troubles, and whether its machine can be reached and can keep up."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pulse_p2p.common.units import show_bytes, show_rate
from pulse_p2p.engines.builtin.sizing import planner
from pulse_p2p.engines.builtin.sizing.machine import has_torch, why_unservable
from pulse_p2p.engines.builtin.sizing.plan import Plan, Wishes, decide
from pulse_p2p.engines.builtin.sizing.sizes import Sizes
from pulse_p2p.errors import Unavailable
from pulse_p2p.node.status import Live, Section
from pulse_p2p.observe import health
from pulse_p2p.observe.summary import Summary
from pulse_p2p.protocols.policy.relaying import has_relay
from pulse_p2p.protocols.records.addresses import Scope, scope_of
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.store.home import Home
from pulse_p2p.weights.precision import Precision

_NODE_BYTES = 300 << 20  # a node's own memory, with some to spare
_NOT_FOLLOWING = "fork", "paused", "cut_off", "frozen_mirror"


class Finding(NamedTuple):
    check: str
    verdict: health.Tone
    detail: str
    facts: Mapping[str, object] = {}  # the same in figures, for JSON


def examine(home: Home | None, summary: Summary) -> Iterator[Finding]:
    """`home` is None for a bootstrap node without a run. This is quick; `examine_memory` is not."""
    for trouble in summary.troubles:
        yield Finding("node", "problem", trouble.detail)
    if not summary.troubles:
        yield Finding("node", health.verdicts(summary)[0].tone, summary.activity)
    if live := summary.node:
        yield _reachability(live)
        yield _congestion(live)
        if live.uploads and not live.is_bootstrap:
            yield _uplink(summary, live)
        if live.is_bootstrap:
            yield Finding(
                "relay", "ok", f"Relayed {show_bytes(live.relayed_bytes)} since the start."
            )
        if live.mirror_failure:
            yield Finding("mirror", "note", f"{live.mirror_failure}.")
        if home and not summary.is_complete:
            yield _link(summary, live)
            yield from _budget(summary, live)
    if home and (head := home.ledger.head):
        room_bytes = shutil.disk_usage(home.path).free + summary.disk_bytes
        yield disk_finding(head, room_bytes, summary.max_disk_bytes)
    for name, section in summary.sections.items():
        yield Finding(name, _tone(summary, name, section), section.text)


def _tone(summary: Summary, name: str, section: Section) -> health.Tone:
    """Judges a service beside the node. A volunteer can work only while its server does."""
    if section.trouble or (name != "gateway" and summary.running and summary.serving_error):
        return "problem"
    return "note" if section.is_waiting or (name == "serving" and summary.served is None) else "ok"


def reached_from(live: Live) -> str | None:
    """The IP of a peer that dialled this node, a public one if there is any.

    A publisher or a bootstrap node may never dial out, and then gets no dial-back test. A caller
    proves nothing of a node with a relayed address, as it may have come by hole punching.
    """
    if live.is_bootstrap or (live.reachable is None and not has_relay(live.addresses)):
        callers = (n.ip for n in live.neighbours if n.inbound and not n.relayed)
        return max(callers, key=_is_public, default=None)
    return None


def _reachability(live: Live) -> Finding:
    if live.port is None:
        return Finding("reach", "note", "Not listening, so outbound only. That works.")
    seen_at = live.seen_at_ip if live.reachable else None
    if ip := seen_at or reached_from(live):
        where = f"{'at' if seen_at else 'from'} {ip}, TCP port {live.port}"
        proof = f"Reachable: a peer reached this node {where}."
        if _is_public(ip):
            return Finding("reach", "ok", proof)
        doubt = "That address is private, so peers on the internet may still be shut out."
        return Finding("reach", "note", f"{proof} {doubt}")
    advice = f"Open or forward TCP port {live.port} to this machine"
    if live.reachable is None:
        return Finding("reach", "note", f"Untested, as no peer has tried it yet. {advice}.")
    if live.is_bootstrap:
        return Finding("reach", "problem", f"Peers cannot dial this bootstrap node. {advice}.")
    return Finding("reach", "note", f"Outbound only, which works. {advice} to get more peers.")


def lanes_in_use(live: Live) -> str | None:
    if not (counts := [each.lanes for each in live.neighbours if each.lanes]):
        return None
    peers = "1 peer" if len(counts) == 1 else f"{len(counts)} peers"
    return f"{sum(counts)} more connections to {peers}, to make up for lost packets"


def _congestion(live: Live) -> Finding:
    """None of them needs mending: where loss holds a connection back, the node opens more."""
    name, lanes = live.congestion, lanes_in_use(live)
    if name == "bbr" and not lanes:
        return Finding("tcp", "ok", "Its connections use BBR, which random loss hardly slows.")
    known = {"cubic": "CUBIC", "reno": "Reno", "bbr": "BBR"}
    uses = known.get(name, name) if name else "the system's own congestion control"
    more = f"It has {lanes}" if lanes else "Where loss slows one, the node opens more beside it"
    return Finding("tcp", "ok", f"Its connections use {uses}. {more}.")


def _uplink(summary: Summary, live: Live) -> Finding:
    if not summary.limits.yields:
        detail = "With --no-yield, uploads can delay everything else on this line."
    elif rate := live.pace_bytes_per_s:
        detail = f"Uploads are paced at {show_rate(rate)}, to keep the router's queue short."
    else:
        detail = "Uploads have not filled the line yet. Once they do, they give way to others."
    return Finding("uplink", "ok", detail)


def _is_public(ip: str) -> bool:
    try:
        return scope_of(ip) is Scope.PUBLIC
    except ValueError:  # the address came from a peer
        return False


def _link(summary: Summary, live: Live) -> Finding:
    if (needed := summary.needed_bytes_per_s) is None:
        return Finding("link", "note", "The run has too few versions yet to tell what it needs.")
    need, is_held_up = f"The run needs {show_rate(needed)}", health.is_held_up(summary, live)
    if any(trouble.kind in _NOT_FOLLOWING for trouble in summary.troubles):
        return Finding("link", "note", f"{need}, and this node is not following it now.")
    if summary.ended:
        return Finding("link", "note", health.fetching(summary, live))
    if live.skipping and not is_held_up:
        return Finding("link", "note", health.skipping(summary, live.skipping))
    if (cap := live.max_down_bytes_per_s) and cap < needed:
        return Finding("link", "problem", f"{need}, but --max-down is {show_rate(cap)}.")
    if summary.lag is None:
        return Finding("link", "note", f"{need}; joining at {show_rate(summary.down_bytes_per_s)}.")
    if is_held_up or not health.keeps_up(summary, live):
        tone: health.Tone = "problem" if is_held_up and summary.lag > 1 else "note"
        return Finding("link", tone, f"{need}. {health.fetching(summary, live)}")
    return Finding("link", "ok", f"{need}, and this node keeps up.")


def _budget(summary: Summary, live: Live) -> Iterator[Finding]:
    if (budget := live.monthly_budget_bytes) and (forecast := summary.forecast_month_bytes):
        detail = f"A month takes about {show_bytes(forecast)}; the budget is {show_bytes(budget)}."
        yield Finding("budget", "problem" if forecast > budget else "ok", detail)


def disk_finding(head: Manifest, room_bytes: int, max_bytes: int | None) -> Finding:
    """A home keeps two bases, each with patches of up to its own size, while it makes a third."""
    usual_bytes, least_bytes = 5 * head.base_bytes, 3 * head.base_bytes
    have = f"there is room for {show_bytes(room_bytes)}"
    if room_bytes >= min(usual_bytes, max(max_bytes or usual_bytes, least_bytes)):
        return Finding("disk", "ok", f"The store may grow to {show_bytes(usual_bytes)}; {have}.")
    remedy = f"Set --max-disk {show_bytes(least_bytes).replace(' ', '')}"
    if room_bytes < least_bytes:
        remedy = f"It needs {show_bytes(least_bytes)} even with --max-disk"
    return Finding("disk", "problem", f"{remedy}: {have}.")


def examine_memory(home: Home | None, summary: Summary, max_bytes: int | None) -> Iterator[Finding]:
    """A server reports its own plan. A node that runs without one has no need of the memory."""
    if not (home and home.ledger.head) or "memory" in summary.sections:
        return
    finding = next(fit_findings(home, Wishes(max_bytes=max_bytes), home.path))
    if finding.verdict == "problem" and (summary.running or summary.publishes):
        finding = finding._replace(verdict="note")
    yield finding._replace(
        detail=f"{finding.detail} Seeding takes under {show_bytes(_NODE_BYTES)}."
    )


def fit_findings(
    home: Home, wishes: Wishes, path: Path, *, why_no_work: str | None = None
) -> Iterator[Finding]:
    """How `serve --work` would run the model in the home `path`, and whether it would get work."""
    if not (outline := planner.outline_of(home)):
        yield Finding("memory", "note", "The model's size is not known here yet.")
        return
    if reason := why_unservable(outline.files):
        detail = f"`pulse-p2p serve` cannot run this model, since {reason}."
        yield Finding("memory", "note", detail, {"fits": None})
        return
    sizes, taken = Sizes.of(*outline), planner.taken_precision(home)
    machine = planner.Planner(home, wishes, near=path).machine(outline)
    plan, refusal = None, why_no_work
    try:
        plan = decide(sizes, machine, wishes)
        if taken == Precision.FULL:
            plan = decide(sizes, machine, wishes, may_fall=False)
    except Unavailable as error:
        refusal = f"{str(error)[0].upper()}{str(error)[1:]}."
    if plan:
        yield _fits(plan)
    else:
        yield Finding("memory", "problem", f"It does not fit. {refusal}", {"fits": False})
        refusal = why_no_work
    yield _work(taken, refusal)


def _fits(plan: Plan) -> Finding:
    facts = {
        "fits": True,
        "precision": plan.precision,
        "backend": plan.place.backend,
        "device": plan.place.device,
        "memory_bytes": plan.host_bytes,
        "device_bytes": plan.device_bytes,
        "cache_bytes": plan.cache_bytes,
    }
    doubt = "" if has_torch() else " torch is not installed, so only an NVIDIA card would be seen."
    return Finding("memory", "ok", f"The model {plan.text}.{doubt}", facts)


def _work(taken: Precision | None, refusal: str | None) -> Finding:
    facts = {"lowest_precision": taken}
    if refusal:
        return Finding("work", "problem", refusal, facts)
    if not taken:
        detail = "No gateway is known yet, so the run has not said what work it takes."
        return Finding("work", "note", detail, facts)
    also = "only" if taken == Precision.FULL else "and in 8 bits"
    return Finding("work", "ok", f"The run takes work at full precision {also}.", facts)
