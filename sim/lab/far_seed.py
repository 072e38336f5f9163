"""python -m sim.lab.far_seed: one volunteer fetches a base from one far seed, over a lossy path.

A plain TCP flow crosses the same path meanwhile. Loss keeps both far below the line's rate.
"""

import random
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from pulse_p2p.cli.output import print_table

from . import command, pulse, torrent
from .network import Network
from .plain_flow import PlainFlow
from .setup import Setup, check_machine, check_scenario, load_with

_KEYS = {"tcp": "cubic", "nodes": 1, "patch": "1 kB", "base": "16 MB"}
_FLOW_S, _SLOW_START_S = 25.0, 3.0

app = command.new_app()


@app.command()
def far_seed(changes: command.Changes = None, libtorrent: command.Libtorrent = False) -> None:
    """Compare a base's download, from the node's start, with a single flow's steady rate."""
    scenario = load_with("lab-wan-loss-1", changes, _KEYS)
    check_scenario(scenario)
    check_machine(scenario, libtorrent=libtorrent)
    size_bytes = int(scenario.base or 0)
    with TemporaryDirectory(prefix="pulse-lab-") as folder, ExitStack() as cleanup:
        setup = Setup.of(scenario, 0, "reachable", Path(folder), rest_s=0)
        network = Network(setup, cleanup)
        flow = PlainFlow(
            network, setup.publisher, network.add_server(253, setup.nodes[0].member.region)
        )

        def on_start(version: int) -> None:
            if not version:
                flow.run(_FLOW_S)

        ours = pulse.deliver(setup, network, base_bytes=size_bytes, on_start=on_start)
        single = flow.bytes_per_s(flow.starts_at + _SLOW_START_S, flow.ends_at)
        rates = {"one plain flow": single, "pulse-p2p": size_bytes / max(ours.join.held_s)}
        if libtorrent:
            (base := setup.folder / "base").write_bytes(random.randbytes(size_bytes))
            (theirs,) = torrent.deliver_cold(setup, network, [base], lambda _: None)
            rates["libtorrent"] = size_bytes / max(theirs.held_s)
    rows = [(name, f"{8e-6 * rate:.2f}", f"{rate / single:.2f}") for name, rate in rates.items()]
    print_table([(scenario.tcp, "Mb/s", "/ one flow"), *rows])


if __name__ == "__main__":
    command.run(app, "python -m sim.lab.far_seed")
