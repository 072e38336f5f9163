"""A node's status over HTTP: /metrics for Prometheus, and /health for a supervisor. Read-only."""

import re
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import get_args

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from pulse_p2p.api import asgi
from pulse_p2p.errors import BadInput, PulseError, describe, printable
from pulse_p2p.observe.fleet import State
from pulse_p2p.observe.health import Observer
from pulse_p2p.observe.summary import Summary, Trouble, TroubleKind


def serving_metrics(home: Path, where: str) -> AbstractContextManager[str]:
    """Serve while the body runs. `where` is a port, on loopback, or HOST:PORT."""
    match = re.fullmatch(r"(?:(?:\[(.+)\]|([^:\[\]]*)):)?([0-9]{1,5})", where.strip())
    if not match or not 0 < int(match[3]) < 65536:
        raise BadInput(f"--metrics {where!r} is not like 9465, 0.0.0.0:9465 or [::1]:9465")
    return asgi.listening(metrics_app(home), match[1] or match[2] or "127.0.0.1", int(match[3]))


def metrics_app(home: Path) -> Starlette:
    pages = _Pages(home)
    return Starlette(routes=[Route("/metrics", pages.metrics), Route("/health", pages.health)])


class _Pages(Collector):
    def __init__(self, home: Path) -> None:
        self._observer, self._lock = Observer(home), threading.Lock()

    def health(self, _: Request) -> Response:
        summary, troubles = self._look()
        lines = [t.detail for t in troubles] if troubles or not summary else [summary.activity]
        text = "".join(f"{printable(line)}\n" for line in lines)
        return PlainTextResponse(text, 503 if troubles else 200)

    def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self), media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        summary, troubles = self._look()
        family = GaugeMetricFamily("pulse_p2p_trouble", "1 while it lasts.", labels=["kind"])
        for kind in get_args(TroubleKind):
            family.add_metric([kind], any(trouble.kind == kind for trouble in troubles))
        yield family
        if summary and summary.fleet:
            family = GaugeMetricFamily("pulse_p2p_fleet_nodes", "By state.", labels=["state"])
            for state in get_args(State):
                family.add_metric([state], summary.fleet.get(state, 0))
            yield family
        for name, value, meaning in _figures(summary) if summary else ():
            if value is not None:
                make = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                yield make(f"pulse_p2p_{name}", meaning, value)

    def _look(self) -> tuple[Summary | None, list[Trouble]]:
        try:
            with self._lock:  # requests are answered on several threads
                summary = self._observer.summary()
        except (PulseError, OSError) as error:
            return None, [Trouble("unreadable", f"The home cannot be read: {describe(error)}.")]
        return summary, summary.troubles


def _figures(summary: Summary) -> Iterator[tuple[str, float | None, str]]:
    limits = summary.limits
    yield "version_newest", summary.newest, "The newest version known."
    yield "version_held", summary.held, "The newest version held."
    yield "version_served", summary.served, "The version being served."
    yield "lag_versions", summary.lag, "Newest minus held."
    yield "needed_bytes_per_second", summary.needed_bytes_per_s, "What keeping up takes."
    yield "disk_bytes", summary.disk_bytes, "Patches and bases on disk."
    yield "max_disk_bytes", summary.max_disk_bytes, "--max-disk."
    yield "max_up_bytes_per_second", limits.max_up_bytes_per_s, "--max-up."
    yield "max_down_bytes_per_second", limits.max_down_bytes_per_s, "--max-down."
    yield "max_month_bytes", limits.monthly_bytes, "--monthly-data."
    if live := summary.node:
        yield "peers", summary.peers, "Connected peers."
        yield "missing_bytes", live.missing_bytes, "What is still to be fetched."
        yield "heartbeat_age_seconds", live.heartbeat_age_s, "Since the publisher was heard."
        yield "month_bytes", live.month_bytes, "Traffic in this calendar month."
        yield "given_bytes_total", live.given_bytes, "Sent to peers."
        yield "taken_bytes_total", live.taken_bytes, "Received."
        yield "mirror_bytes_total", live.mirror_bytes, "Received from mirrors."
        yield "relayed_bytes_total", live.relayed_bytes, "Carried for other peers."
    for name, section in summary.sections.items():
        for figure in section.figures:
            yield f"{name}_{figure.name}", figure.value, figure.meaning
