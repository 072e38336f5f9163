"""What is measured of one delivery, in the same way for every contestant."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .network import Network


@dataclass(frozen=True)
class Delivery:
    """One version, to all nodes."""

    held_s: list[float]  # by node, from the start
    sent_bytes: dict[str, int] = field(default_factory=dict)  # by host, on the wire
    cpu_share: float | None = None  # of the whole machine
    rtts_s: list[float] = field(default_factory=list)  # the probe's, meanwhile


class Stopwatch:
    """Made just before a delivery, and stopped just after."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._sent_bytes = network.sent_bytes()
        self._ticks = _cpu_ticks()

    def stop(self, started_at: float, held_at: Sequence[float]) -> Delivery:
        idle, total = (now - then for now, then in zip(_cpu_ticks(), self._ticks, strict=True))
        sent = {host: n - self._sent_bytes[host] for host, n in self._network.sent_bytes().items()}
        pings = self._network.probe.events() if self._network.probe else []
        rtts_s = [ping["rtt_s"] for ping in pings if started_at <= ping["time"] <= max(held_at)]
        return Delivery([at - started_at for at in held_at], sent, 1 - idle / max(total, 1), rtts_s)


def _cpu_ticks() -> tuple[int, int]:
    """Idle, and in all."""
    ticks = [int(count) for count in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[3] + ticks[4], sum(ticks)
