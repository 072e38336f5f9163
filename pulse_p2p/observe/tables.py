"""The rows that `status` prints."""

from collections.abc import Iterator

from pulse_p2p.common.units import show_bytes, show_duration, show_rate
from pulse_p2p.node import status
from pulse_p2p.observe.doctor import reached_from
from pulse_p2p.observe.facts import Summary

Rows = Iterator[tuple[str, str]]


def status_rows(summary: Summary) -> Rows:
    """The first trouble is left out, since it is the activity above the table."""
    for trouble in summary.troubles[1:]:
        yield "trouble", trouble.detail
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


def _run_rows(summary: Summary, run: str) -> Rows:
    def version(number: int | None) -> str:
        return "none" if number is None else str(number)

    behind = f" ({summary.lag} behind)" if summary.lag else ""
    yield "run", run
    yield "newest", version(summary.newest)
    yield "held", f"{version(summary.held)}{behind}  {(summary.weights_id or '')[:12]}"
    yield "served", version(summary.served)
    yield "disk", _used(summary.disk_bytes, summary.max_disk_bytes)


def _node_rows(summary: Summary, live: status.Live) -> Rows:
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
    if live.is_bootstrap:
        yield "relayed", f"{show_bytes(live.relayed_bytes)} since the start"
    yield "in all", f"{show_bytes(live.taken_bytes)} taken, {show_bytes(live.given_bytes)} given"
    yield "this month", _used(live.month_bytes, live.monthly_budget_bytes)


def _limit_flags(summary: Summary) -> Iterator[str]:
    limits = summary.limits
    for flag, value, show in (
        ("--max-up", limits.max_up_bytes_per_s, show_rate),
        ("--max-down", limits.max_down_bytes_per_s, show_rate),
        ("--monthly-data", limits.monthly_bytes, show_bytes),
        ("--max-disk", summary.max_disk_bytes, show_bytes),
    ):
        if value is not None:
            yield f"{flag} {show(value).replace(' ', '')}"
    if not limits.upload:
        yield "--no-upload"
    if not limits.report:
        yield "--no-report"


def _used(size_bytes: int, limit_bytes: int | None) -> str:
    return show_bytes(size_bytes) + (f" of {show_bytes(limit_bytes)}" if limit_bytes else "")
