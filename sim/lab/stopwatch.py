"""What is measured of one delivery, in the same way for every contestant."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from .namespaces import Process
from .network import Network


@dataclass(frozen=True)
class Delivery:
    """One version, to all nodes."""

    held_s: list[float]  # by node, from the start
    sent_bytes: dict[str, int] = field(default_factory=dict)  # by host, on the wire
    cpu_s: float | None = None  # of all its processes
    rtts_s: list[float] = field(default_factory=list)  # the probe's, meanwhile
    started_at: float = 0.0  # on the wall clock

    @property
    def ended_at(self) -> float:
        return self.started_at + max(self.held_s)


class Stopwatch:
    """Made just before a delivery, and stopped just after."""

    def __init__(self, network: Network, processes: Collection[Process]) -> None:
        self._network, self._processes = network, processes
        self._sent_bytes = network.sent_bytes()
        self._cpu_s = sum(process.cpu_s for process in processes)

    def stop(self, started_at: float, held_at: Sequence[float]) -> Delivery:
        cpu_s = sum(process.cpu_s for process in self._processes) - self._cpu_s
        sent = {host: n - self._sent_bytes[host] for host, n in self._network.sent_bytes().items()}
        pings = self._network.probe.events() if self._network.probe else []
        rtts_s = [ping["rtt_s"] for ping in pings if started_at <= ping["time"] <= max(held_at)]
        return Delivery([at - started_at for at in held_at], sent, cpu_s, rtts_s, started_at)
