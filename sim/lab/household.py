"""python -m sim.lab.household: what a node's uploads do to the others in its home.

The home has a 10 Mb/s uplink with a deep buffer, and pings an idle server all the time. Its node
uploads a base and then patches, and during the last one a plain TCP flow competes with it. That
node is the publisher, which never runs out of things to send, or one of the volunteers.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from pulse_p2p.cli.output import print_table

from . import command, pulse, torrent
from .namespaces import Process
from .network import Network
from .plain_flow import PlainFlow
from .setup import Setup, check_machine, check_scenario, load_with
from .stopwatch import Delivery

_KEYS = {"tcp": "cubic", "nodes": 4, "rtt": "40 ms", "buffer": "500 ms", "publisher.up": "10 Mb/s"}
_KEYS |= {"base": "8 MB", "patch": "8 MB", "versions": 3}
_VOLUNTEER_KEYS = {"publisher.up": "15 Mb/s", "lines": [{"up": "10 Mb/s", "down": "100 Mb/s"}]}
_FLOW_AFTER_S, _FLOW_S = 1.0, 10.0  # it comes second, which is the harder case for it
_PAYLOAD_SHARE = 1448 / 1514  # of a line's rate, after headers

app = command.new_app()


@app.command()
def household(
    changes: command.Changes = None,
    libtorrent: command.Libtorrent = False,
    volunteer: Annotated[bool, typer.Option(help="The home's node is a volunteer.")] = False,
) -> None:
    """Measure a ping's rise, and a competing flow's share of the line, while a node uploads."""
    scenario = load_with("lab-wan", changes, _KEYS | (_VOLUNTEER_KEYS if volunteer else {}))
    check_scenario(scenario)
    check_machine(scenario, libtorrent=libtorrent)
    with TemporaryDirectory(prefix="pulse-lab-") as folder, ExitStack() as cleanup:
        setup = Setup.of(scenario, 0, "reachable", Path(folder), rest_s=2)
        network = Network(setup, cleanup)
        home = setup.nodes[0] if volunteer else setup.publisher
        server = network.add_server(253, home.member.region)
        ping = network.start(home, "probe", server.ip)
        flow = PlainFlow(network, home, server)

        def on_start(version: int) -> None:
            if version == scenario.versions:
                flow.run(_FLOW_S, _FLOW_AFTER_S)

        def rows(name: str, deliveries: Sequence[Delivery]) -> Iterator[tuple[str, ...]]:
            *alone, shared = deliveries
            if alone:
                yield f"{name}, patches", *_figures(ping, alone), ""
            rate = flow.bytes_per_s(flow.starts_at, min(flow.ends_at, shared.ended_at))
            share = rate / _PAYLOAD_SHARE / home.member.up_bytes_per_s
            yield f"{name}, beside a flow", f"{max(shared.held_s):.2f} s", "", "", f"{share:.0%}"

        ours = pulse.deliver(setup, network, base_bytes=int(scenario.base or 0), on_start=on_start)
        table: list[tuple[str, ...]] = [("pulse-p2p, a base", *_figures(ping, [ours.join]), "")]
        table += rows("pulse-p2p", ours.deliveries)
        if libtorrent:
            table += rows(
                "libtorrent", torrent.deliver_cold(setup, network, ours.patches, on_start)
            )
    print_table([(scenario.tcp, "last", "ping's rise, p50", "p95", "the flow's share"), *table])


def _figures(ping: Process, deliveries: Sequence[Delivery]) -> tuple[str, str, str]:
    pings = ping.events()
    idle_s = min(each["rtt_s"] for each in pings)
    rises_ms = [
        1000 * (each["rtt_s"] - idle_s)
        for each in pings
        if any(d.started_at <= each["time"] <= d.ended_at for d in deliveries)
    ]
    p50, p95 = (quantiles(rises_ms, n=100, method="inclusive")[n] for n in (49, 94))
    return f"{median(max(d.held_s) for d in deliveries):.2f} s", f"{p50:.0f} ms", f"{p95:.0f} ms"


if __name__ == "__main__":
    command.run(app, "python -m sim.lab.household")
