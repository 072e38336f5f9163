"""A summary in a few words: what the machine is doing, and what it has given."""

from typing import NamedTuple

from pulse_p2p.common.units import show_bytes
from pulse_p2p.observe import health
from pulse_p2p.observe.summary import Summary


class Glance(NamedTuple):
    tone: health.Tone
    state: str  # it stays the same while only figures change
    doing: str
    given: str


def glance(summary: Summary) -> Glance:
    tokens, sent_bytes = summary.contributed.tokens, summary.node.given_bytes if summary.node else 0
    gifts = [f"{tokens:,} tokens"] if tokens or "work" in summary.sections else []
    return Glance(*_doing(summary), f"given {' and '.join([*gifts, show_bytes(sent_bytes)])}")


def _doing(summary: Summary) -> tuple[health.Tone, str, str]:
    tone, headline, detail = health.verdicts(summary)[0]
    live = summary.node
    if summary.troubles or summary.ended or not live:
        return tone, headline, detail
    if summary.pause:
        holds = "" if summary.held is None else f"; holding version {summary.held}"
        return tone, summary.pause.text, f"Work is {summary.pause.text}{holds}"
    if summary.served is not None:
        behind = "" if health.keeps_up(summary, live) else f" ({summary.lag} behind)"
        return tone, "Serving", f"Serving version {summary.served}{behind}{_load(summary)}"
    if summary.held is not None and "serving" in summary.sections:
        return "note", "Loading", f"Loading version {summary.held}"
    is_following = not live.is_publisher and health.keeps_up(summary, live)
    return tone, "Following" if is_following else headline, detail


def _load(summary: Summary) -> str:
    figures = {f.name: f.value for section in summary.sections.values() for f in section.figures}
    jobs, rate = figures.get("running"), figures.get("tokens_per_second")
    parts = [] if jobs is None else [f"{jobs:.0f} job{'s' * (jobs != 1)}"]
    parts += [f"{rate:,.0f} tokens/s"] if rate else []
    return f": {', '.join(parts)}" if parts else ""
