"""python -m sim.lab.single_flows: the simulator's TCP beside the kernel's, on lines of many kinds.

Each host sends one plain flow to a server of its own, all at the same time.
"""

import random
from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from pulse_p2p.cli.output import print_table
from pulse_p2p.sim import household, population
from pulse_p2p.sim.link import Clock, Flow
from pulse_p2p.sim.population import Member
from pulse_p2p.sim.scenario import Scenario, parse

from . import command
from .network import Network
from .plain_flow import PlainFlow
from .setup import SERVER_BYTES_PER_S, Setup, check_machine

_LINE = {"up": "4 Mb/s", "down": "20 Mb/s", "latency": "100 ms"}
_CASES: dict[str, dict[str, object]] = {
    "clean": {},
    "a buffer of 20 ms": {"buffer": "20 ms"},
    "0.1% loss, 20 Mb/s": {"loss": "0.1%", "up": "20 Mb/s"},
    "1% loss": {"loss": "1%"},
    "1% loss, 30 ms, 20 Mb/s": {"loss": "1%", "latency": "30 ms", "up": "20 Mb/s"},
    "1% loss, 300 ms": {"loss": "1%", "latency": "300 ms"},
    "5% loss": {"loss": "5%"},
    "2% lost in bursts of 20 ms": {"loss_bursts": {"share": "2%", "lasts": "20 ms"}},
    "10% lost in bursts of 300 ms": {"loss_bursts": {"share": "10%", "lasts": "300 ms"}},
    "a rate that varies by 50%": {"variation": "50%"},
    "another upload, a buffer of 500 ms": {
        "other_uploads": {"share": "70%", "lasts": "5 s"},
        "buffer": "500 ms",
    },
}
_COPIES, _SIMULATIONS = 2, 10
_FIRST_SERVER = 100

app = command.new_app()


@app.command()
def single_flows(
    tcp: Annotated[str, typer.Option(metavar="cubic|bbr|reno")] = "cubic",
    seconds: Annotated[float, typer.Option(min=1, max=600)] = 60,
) -> None:
    """Compare each flow's mean rate, from its start."""
    share = f"{100 / len(_CASES):.4f}%"
    lines = [_LINE | keys | {"share": share} for keys in _CASES.values()]
    keys = {"nodes": _COPIES * len(lines), "regions": 1, "patch": "1 B", "tcp": tcp}
    scenario = parse(keys | {"publisher": _LINE, "lines": lines})
    check_machine(scenario, libtorrent=False)
    real, simulated = defaultdict(list), defaultdict(list)
    with TemporaryDirectory(prefix="pulse-lab-") as folder, ExitStack() as cleanup:
        setup = Setup.of(scenario, 0, "reachable", Path(folder), rest_s=0)
        network = Network(setup, cleanup)
        flows = {
            host: PlainFlow(network, host, network.add_server(_FIRST_SERVER + host.number, 0))
            for host in setup.nodes
        }
        for flow in flows.values():
            flow.run(seconds, after_s=1)
        for host, flow in flows.items():
            real[host.member.line].append(flow.bytes_per_s(flow.starts_at, flow.ends_at))
    for (host, flow), seed in product(flows.items(), range(_SIMULATIONS)):
        times = flow.starts_at - network.began_at, seconds
        simulated[host.member.line].append(_simulated(scenario, host.member, *times, seed))
    rows = [(tcp, "kernel, Mb/s", "simulator", "ratio")]
    for name, line in zip(_CASES, scenario.lines, strict=True):
        theirs, ours = 8e-6 * fmean(real[line]), 8e-6 * fmean(simulated[line])
        rows.append((name, f"{theirs:.2f}", f"{ours:.2f}", f"{ours / theirs:.2f}"))
    print_table(rows)


def _simulated(
    scenario: Scenario, member: Member, begins_at: float, for_s: float, seed: int
) -> float:
    clock, rng = Clock(), random.Random(seed)
    server = Member(SERVER_BYTES_PER_S, SERVER_BYTES_PER_S)
    ports = population.port_of(scenario, member), population.port_of(scenario, server)
    household.start(clock, rng, scenario, member, ports[0])
    path = population.path_between(scenario, member, server)
    clock.run(begins_at)
    flow = Flow(clock, rng, path, ports, lambda _: None, lambda: None)
    flow.write(None, 1 << 60)
    flow.flush()
    clock.run(begins_at + for_s)
    return flow.acked_bytes / for_s


if __name__ == "__main__":
    command.run(app, "python -m sim.lab.single_flows")
