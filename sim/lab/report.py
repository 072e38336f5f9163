"""The contestants side by side, with the simulator's forecast."""

from dataclasses import dataclass
from statistics import median, quantiles

from pulse_p2p.cli.output import print_table
from pulse_p2p.common.units import show_duration
from pulse_p2p.sim import swarm

from .pulse import Links
from .setup import Setup
from .stopwatch import Delivery


@dataclass(frozen=True)
class Result:
    """Medians over the versions, and the deliveries that they come from."""

    last_s: float
    last_over_bound: float
    p50_s: float
    wire_ratio: float | None  # all bytes sent, over the patch's for each node
    cores: float | None  # kept busy by its processes
    deliveries: list[Delivery]

    @classmethod
    def of(cls, setup: Setup, deliveries: list[Delivery]) -> "Result":
        each = list(zip(setup.versions, deliveries, strict=True))
        wire = [
            sum(d.sent_bytes.values()) / setup.scenario.patch_bytes(version) / len(setup.nodes)
            for version, d in each
            if d.sent_bytes
        ]
        cpu = [d.cpu_s / max(d.held_s) for d in deliveries if d.cpu_s is not None]
        return cls(
            last_s=median(max(d.held_s) for d in deliveries),
            last_over_bound=median(max(d.held_s) / setup.bound_s(version) for version, d in each),
            p50_s=median(median(d.held_s) for d in deliveries),
            wire_ratio=median(wire) if wire else None,
            cores=median(cpu) if cpu else None,
            deliveries=deliveries,
        )


@dataclass(frozen=True)
class Report:
    nodes: int
    tcp: str
    bound_s: float
    delay: str | None  # what provided it
    results: dict[str, Result]
    nats: dict[str, str]
    links: dict[str, Links]
    uploaded_bytes: dict[str, int]


def simulate(setup: Setup, seed: int) -> list[Delivery]:
    _, *traces = swarm.run(setup.scenario, seed)
    interval_s = setup.scenario.interval
    return [
        Delivery([trace.completed_at[version] - (version - 1) * interval_s for trace in traces])
        for version in setup.versions
    ]


def show(report: Report) -> None:
    print(f"{report.nodes} nodes, {report.tcp}, T = {report.bound_s:.2f} s, all bit-exact")
    rows = [
        (
            name,
            f"{result.last_s:.2f} s",
            f"{result.last_over_bound:.2f}",
            f"{result.p50_s:.2f} s",
            result.wire_ratio and f"{result.wire_ratio:.2f}",
            result.cores and f"{result.cores:.2f}",
            " ".join(f"{max(delivery.held_s):.2f}" for delivery in result.deliveries),
        )
        for name, result in report.results.items()
    ]
    print_table([("", "last", "/ T", "median", "wire", "cores", "last, by version"), *rows])
    ours_s = report.results["pulse-p2p"].last_s
    for name, result in report.results.items():
        if name.startswith("libtorrent"):
            print(f"pulse-p2p / {name}: {ours_s / result.last_s:.2f}")
    direct = sum(len(links.direct) for links in report.links.values()) // 2
    relayed = sum(len(links.relayed) for links in report.links.values()) // 2
    print(f"links: {direct} direct, {relayed} relayed")
    deliveries = [each for result in report.results.values() for each in result.deliveries]
    if len(rtts_s := [rtt_s for delivery in deliveries for rtt_s in delivery.rtts_s]) > 1:
        p50, p99 = (
            show_duration(quantiles(rtts_s, n=100, method="inclusive")[n]) for n in (49, 98)
        )
        print(f"longest idle path under load ({report.delay}): RTT p50 {p50}, p99 {p99}")
