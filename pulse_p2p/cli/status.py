"""Commands that look at a node from outside: status, peers and doctor."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_p2p.cli.options import DEFAULT_HOME, HomeOption, JsonOption, option
from pulse_p2p.cli.output import note, print_json, print_table
from pulse_p2p.cli.serve import MaxMemoryOption, memory_cap
from pulse_p2p.common.units import show_bytes, show_duration, show_rate
from pulse_p2p.errors import Unavailable, printable

if TYPE_CHECKING:
    from pulse_p2p.node.status import Live
    from pulse_p2p.observe.summary import Summary

Rows = Iterator[tuple[str, str]]


def status(
    home: HomeOption = DEFAULT_HOME,
    json: JsonOption = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date.")] = False,
) -> None:
    """Say what the node is doing, and why it waits."""
    from pulse_p2p.observe.health import Observer

    observer = Observer(home)
    with suppress(KeyboardInterrupt):
        while True:
            summary = observer.summary()
            if json:
                print_json(summary)
            else:
                clear = "\x1b[H\x1b[J" if watch and sys.stdout.isatty() else ""
                print(f"{clear}{printable(summary.activity)}\n")
                print_table(list(_status_rows(summary)))
                sys.stdout.flush()
            if not watch:
                return
            time.sleep(1)


def peers(home: HomeOption = DEFAULT_HOME, json: JsonOption = False) -> None:
    """List this node's neighbours. On the publisher, list the whole fleet."""
    from pulse_p2p.node.status import is_running
    from pulse_p2p.observe.fleet import PeerRow, peer_rows
    from pulse_p2p.observe.health import Observer

    if not is_running(home):
        raise Unavailable(f"no node is running on {home}; start `pulse-p2p node` on it")
    if not (summary := (observer := Observer(home)).summary()).node:
        raise Unavailable(next(t.detail for t in summary.troubles if t.kind != "fork"))
    rows = peer_rows(home, observer.home(), summary)
    if json:
        print_json([row._asdict() | {"self_reported": True} for row in rows])
        return
    hidden = ["reason"] if any(row.invite for row in rows) else ["reason", "invite"]
    shown = [field for field in PeerRow._fields if field not in hidden]
    print_table([shown, *([getattr(row, field) for field in shown] for row in rows)])
    note("Names, versions, software and reasons are self-reported: nothing here checks them.")


def doctor(
    home: HomeOption = DEFAULT_HOME,
    join: Annotated[
        str | None, option("INVITE", "Ask about a run before joining it. No weights are fetched.")
    ] = None,
    max_memory: MaxMemoryOption = None,
    json: JsonOption = False,
) -> None:
    """Check this node and its link, or whether a run would fit here."""
    from pulse_p2p.observe.doctor import examine, examine_memory
    from pulse_p2p.observe.health import Observer
    from pulse_p2p.observe.joining import foresee
    from pulse_p2p.store.invites import read_invite

    max_bytes = memory_cap(home, max_memory)
    if join is not None:
        findings = list(foresee(read_invite(join), home, max_bytes))
    else:
        summary, held = (observer := Observer(home)).summary(), observer.home()
        findings = [*examine(held, summary), *examine_memory(held, summary, max_bytes)]
    if json:
        print_json([dict(check=c, verdict=v, detail=d, **facts) for c, v, d, facts in findings])
    else:
        print_table([finding[:3] for finding in findings])
    if any(finding.verdict == "problem" for finding in findings):
        raise typer.Exit(1)


def _status_rows(summary: "Summary") -> Rows:
    """The first trouble is left out, since it is the activity above the table."""
    for trouble in summary.troubles[1:]:
        yield "trouble", trouble.detail
    if summary.pause and summary.troubles:  # or the activity says so
        yield "pause", summary.pause.text
    if summary.run:
        yield from _run_rows(summary, summary.run)
    if summary.node:
        yield from _node_rows(summary, summary.node)
    for name, section in summary.sections.items():
        yield name, section.text
    if summary.contributed.replies and "work" not in summary.sections:
        yield "work", summary.contributed.text
    yield "limits", " ".join(_limit_flags(summary)) or "none"
    if summary.needed_bytes_per_s is not None:
        month = show_bytes(summary.forecast_month_bytes or 0)
        yield (
            "forecast",
            f"{month} a month; keeping up takes {show_rate(summary.needed_bytes_per_s)}",
        )


def _run_rows(summary: "Summary", run: str) -> Rows:
    def version(number: int | None) -> str:
        return "none" if number is None else str(number)

    behind = f" ({summary.lag} behind)" if summary.lag else ""
    yield "run", run[:12]  # people share this output, and the whole id lets anyone join
    yield "newest", version(summary.newest)
    yield "held", f"{version(summary.held)}{behind}  {(summary.weights_id or '')[:12]}"
    yield "served", version(summary.served)
    yield "disk", _used(summary.disk_bytes, summary.max_disk_bytes)


def _node_rows(summary: "Summary", live: "Live") -> Rows:
    from pulse_p2p.observe.doctor import lanes_in_use, reached_from

    yield "peers", str(summary.peers)
    if live.reachable:
        yield "reachable", f"yes, at {live.seen_at_ip} port {live.port}"
    elif caller := reached_from(live):
        yield "reachable", f"yes, from {caller}"
    elif live.reachable is None:
        yield "reachable", "not tested yet"
    else:
        yield "reachable", "no, outbound only (that works; `pulse-p2p doctor` says more)"
    if live.mirror_failure:
        yield "mirror", live.mirror_failure
    down, up = show_rate(summary.down_bytes_per_s), show_rate(live.up_bytes_per_s)
    eta = f"; done in {show_duration(summary.eta_s)}" if summary.eta_s else ""
    yield "rates", f"{down} down, {up} up{eta}"
    if rate := live.pace_bytes_per_s:
        yield "uplink", f"paced at {show_rate(rate)}, to keep the router's queue short"
    if lanes := lanes_in_use(live):
        yield "lanes", lanes
    if live.is_bootstrap:
        yield "relayed", f"{show_bytes(live.relayed_bytes)} since the start"
    yield "in all", f"{show_bytes(live.taken_bytes)} taken, {show_bytes(live.given_bytes)} given"
    yield "this month", _used(live.month_bytes, live.monthly_budget_bytes)


def _limit_flags(summary: "Summary") -> Iterator[str]:
    limits = summary.limits
    for flag, value, show in (
        ("--max-up", limits.max_up_bytes_per_s, show_rate),
        ("--max-down", limits.max_down_bytes_per_s, show_rate),
        ("--monthly-data", limits.monthly_bytes, show_bytes),
        ("--max-disk", summary.max_disk_bytes, show_bytes),
        ("--max-memory", limits.max_memory_bytes, show_bytes),
    ):
        if value is not None:
            yield f"{flag} {show(value).replace(' ', '')}"
    if not limits.upload:
        yield "--no-upload"
    if not limits.yields:
        yield "--no-yield"
    if not limits.report:
        yield "--no-report"


def _used(size_bytes: int, limit_bytes: int | None) -> str:
    return show_bytes(size_bytes) + (f" of {show_bytes(limit_bytes)}" if limit_bytes else "")
