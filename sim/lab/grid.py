"""python -m sim.lab.grid: the simulator beside real nodes, over settings that leave cores to spare.

The model was tuned on the first half of them. The second half was chosen afterwards.
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, stdev
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from pulse_p2p.errors import BadInput
from pulse_p2p.sim.scenario import Scenario, load

from . import command, pulse
from .network import Network
from .report import Result, simulate
from .setup import Setup, check_machine

_USUAL: dict[str, object] = {"nodes": 4, "patch": "2 MB", "interval": "5 s"}
_USUAL |= {"up": "8 Mb/s", "down": "50 Mb/s", "publisher.up": "16 Mb/s"}
SETTINGS: dict[str, dict[str, object]] = {
    "clean": {"rtt": "10 ms"},
    "far": {"nodes": 6, "rtt": "200 ms"},
    "loss-1": {"loss": "1%"},
    "loss-5": {"loss": "5%", "rtt": "50 ms", "patch": "1 MB"},
    "bursts": {"loss_bursts": {"share": "2%", "lasts": "50 ms"}},
    "dsl": {"kind": "dsl", "rtt": "20 ms", "patch": "1 MB"},
    "mobile": {"kind": "mobile", "rtt": "20 ms", "patch": "1 MB"},
    "satellite": {"kind": "satellite", "lines.down": "40 Mb/s", "rtt": "40 ms"},
    "wi-fi": {"variation": "60%", "publisher.variation": "30%", "rtt": "60 ms", "jitter": "5 ms"},
    "backups": {"other_uploads": {"share": "40%", "lasts": "4 s"}, "buffer": "500 ms"},
    "reno": {"tcp": "reno", "nodes": 3, "loss": "2%", "rtt": "150 ms", "patch": "1.5 MB"},
    "mixed": {"nodes": 8, "rtt": "20-200 ms", "loss": "0.3%", "outbound_only": "25%"},
}
_MOST_ERROR = 0.2
_SEEDS = range(5)
_ROW = "{:<12}{:>16}{:>16}{:>8}{:>8}  {}"

app = command.new_app()


@app.command()
def grid(
    names: Annotated[list[str] | None, typer.Argument(help="Only these settings.")] = None,
    versions: Annotated[int, typer.Option(min=2, max=100)] = 8,
) -> None:
    """Compare the last node's time, as a mean over the versions with its standard error."""
    if unknown := set(names or ()) - SETTINGS.keys():
        raise BadInput(f"{min(unknown)!r} is not one of {', '.join(SETTINGS)}")
    print(_ROW.format("", "real, s", "simulator, s", "ratio", "cores", ""))
    misses = []
    for name in names or SETTINGS:
        scenario = load("lab-wan", _USUAL | {"versions": versions} | SETTINGS[name])
        real_s, simulated_s, cores = _measure(scenario)
        ratio = fmean(simulated_s) / fmean(real_s)
        misses += [name] * (is_miss := abs(ratio - 1) > _MOST_ERROR)
        figures = _shown(real_s), _shown(simulated_s), f"{ratio:.2f}", f"{cores:.2f}"
        print(_ROW.format(name, *figures, "a miss" * is_miss), flush=True)
    if misses:
        sys.exit(f"lab: the simulator is over {_MOST_ERROR:.0%} out in {', '.join(misses)}")


def _measure(scenario: Scenario) -> tuple[list[float], list[float], float]:
    check_machine(scenario, libtorrent=False)
    with TemporaryDirectory(prefix="pulse-lab-", dir="/dev/shm") as folder, ExitStack() as cleanup:
        setup = Setup.of(scenario, 0, "reachable", Path(folder), rest_s=scenario.interval)
        real = Result.of(setup, pulse.deliver(setup, Network(setup, cleanup)).deliveries)
    simulated_s = [max(each.held_s) for seed in _SEEDS for each in simulate(setup, seed)]
    return [max(each.held_s) for each in real.deliveries], simulated_s, real.cores or 0


def _shown(times_s: list[float]) -> str:
    return f"{fmean(times_s):.2f} +- {stdev(times_s) / len(times_s) ** 0.5:.2f}"


if __name__ == "__main__":
    command.run(app, "python -m sim.lab.grid")
