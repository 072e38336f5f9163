"""python -m sim.lab SCENARIO"""

from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from pulse_p2p.cli.output import note, print_json
from pulse_p2p.common.units import parse_duration
from pulse_p2p.errors import BadInput
from pulse_p2p.sim.population import Nat

from . import command, pulse, torrent
from .network import Network
from .report import Report, Result, show, simulate
from .setup import Setup, check_machine, check_scenario, load_with, slowed

app = command.new_app()


@app.command()
def lab(
    name: Annotated[str, typer.Argument(metavar="SCENARIO", help="A file or a preset.")],
    changes: command.Changes = None,
    libtorrent: command.Libtorrent = False,
    slow: Annotated[float, typer.Option(min=0.01, max=100, help="Divide every rate by this.")] = 1,
    publisher: Annotated[Nat, typer.Option(help="Put the publisher behind a NAT.")] = "reachable",
    rest: Annotated[str, typer.Option(help="The longest quiet between versions.")] = "2 s",
    under: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="Where the nodes' homes go.")
    ] = Path("/var/tmp"),
    seed: Annotated[int, typer.Option(help="Decides which node gets which line.")] = 0,
    json: Annotated[bool, typer.Option("--json", help="Print all figures as JSON.")] = False,
) -> None:
    """Run real nodes on a scenario's links, in network namespaces."""
    scenario = slowed(load_with(name, changes, {}), slow)
    check_scenario(scenario)
    check_machine(scenario, libtorrent=libtorrent)
    with TemporaryDirectory(prefix="pulse-lab-", dir=under) as folder:
        setup = Setup.of(scenario, seed, publisher, Path(folder), parse_duration(rest))
        if libtorrent and not torrent.can_deliver(setup):
            raise BadInput("libtorrent needs a reachable node, and cannot honour `download_only`")
        report = _measure(setup, seed, libtorrent=libtorrent)
    (print_json if json else show)(report)


def _measure(setup: Setup, seed: int, *, libtorrent: bool) -> Report:
    with ExitStack() as cleanup:
        note("building the network")
        network = Network(setup, cleanup)
        ours = pulse.deliver(setup, network)
        deliveries = {"pulse-p2p": ours.deliveries}
        if libtorrent:
            cold, warm = torrent.deliver(setup, network, ours.patches)
            deliveries |= {"libtorrent": cold, "libtorrent, connected": warm}
    if setup.publisher.is_reachable:  # as the simulator's always is
        deliveries["simulator"] = simulate(setup, seed)
    return Report(
        nodes=len(setup.nodes),
        tcp=setup.scenario.tcp,
        bound_s=median(map(setup.bound_s, setup.versions)),
        delay=network.delay,
        results={name: Result.of(setup, each) for name, each in deliveries.items()},
        nats={host.name: host.member.nat for host in setup.swarm},
        links=ours.links,
        uploaded_bytes=ours.uploaded_bytes,
    )


if __name__ == "__main__":
    command.run(app, "python -m sim.lab")
