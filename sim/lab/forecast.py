"""python -m sim.lab.forecast: the simulator's forecast of a training run, beside real processes.

The gateway, the nodes, the work protocol, `Rollouts` and the links are real. The model is only a
pace, so nothing is checked, and the trainer's steps only take time.
"""

import random
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from msgspec import structs

from pulse_p2p.cli.output import note, print_table
from pulse_p2p.errors import BadInput
from pulse_p2p.sim import population
from pulse_p2p.sim.results import Outcome
from pulse_p2p.sim.training import Training

from . import command
from .namespaces import Process
from .network import Network
from .setup import Host, Setup, check_machine, check_scenario, load_with

_SCENARIO = Path(__file__).with_suffix(".toml")
_SEEDS = range(5)

app = command.new_app()


@app.command()
def forecast(changes: command.Changes = None) -> None:
    """Train with paced volunteers in network namespaces, and compare that with the forecast."""
    scenario = load_with(str(_SCENARIO), changes, {})
    if not (training := scenario.training) or training.check or training.stay or training.cheats:
        raise BadInput("the lab cannot honour `check`, `stay` or `cheats`; use the simulator")
    check_scenario(structs.replace(scenario, apply=0))
    check_machine(scenario, libtorrent=False)
    with TemporaryDirectory(prefix="pulse-lab-") as folder, ExitStack() as cleanup:
        setup = Setup.of(scenario, 0, "reachable", Path(folder), rest_s=0)
        real = _train(setup, training, cleanup, [_SCENARIO, *(changes or ())])
    note("simulating")
    forecasts = [Outcome(scenario, seed).result.training for seed in _SEEDS]
    rows = [("", "real", "forecast", f"over {len(_SEEDS)} seeds")]
    for key, value in real.items():
        each = sorted(getattr(found, key) for found in forecasts)
        spread = f"{each[0]:,.3f} to {each[-1]:,.3f}"
        rows.append((key, f"{value:,.3f}", f"{fmean(each):,.3f}", spread))
    print_table(rows)


def _train(
    setup: Setup, training: Training, cleanup: ExitStack, scenario: list[object]
) -> dict[str, float]:
    network, patience_s = Network(setup, cleanup), setup.patience_s()

    def start(host: Host, name: str, module: str, *words: object) -> Process:
        logs = setup.folder / f"{name}-{host.name}"
        return network[host].start(cleanup, logs, [sys.executable, "-m", module, *words])

    note("starting the trainer, the gateway and the volunteers")
    home, programs = setup.folder / setup.publisher.name, "sim.lab.programs"
    trainer = start(setup.publisher, "trainer", f"{programs}.paced_trainer", home, *scenario)
    trainer.wait_for("ready", patience_s)
    flags = "--home", home, "--check", 0, "--json"
    gateway = start(setup.publisher, "gateway", "pulse_p2p", "gateway", *flags)
    invite, volunteers = gateway.wait_for("ready", patience_s)["invite"], []
    shares = [(number, kind.share) for number, kind in enumerate(training.volunteers)]
    kinds = population.deal(shares, len(shares) - 1, len(setup.nodes), random.Random(0))
    for host, kind in zip(setup.nodes, kinds, strict=True):
        words = setup.folder / host.name, invite, kind, *scenario
        volunteers.append(start(host, "volunteer", f"{programs}.paced_volunteer", *words))
    for volunteer in volunteers:
        volunteer.wait_for("slots", patience_s)
    note("training")
    trainer.order(url=gateway.wait_for("api", patience_s)["url"])
    steps = [trainer.wait_for("step", patience_s, step=step) for step in range(training.steps)]
    before, *measured = steps[training.steps // 3 - 1 :]
    since, until = before["time"], measured[-1]["time"]
    used = (fmean(e["used"] for e in v.events() if since <= e["time"] <= until) for v in volunteers)
    group_count = len(measured) * training.batch
    return {
        "rollouts_per_hour": group_count * training.choices * 3600 / (until - since),
        "step_s": (until - since) / len(measured),
        "idle_share": sum(step["pulse/wait_s"] for step in measured) / (until - since),
        "busy_share": sum(used) / sum(training.volunteers[kind].slots for kind in kinds),
        "staleness_mean": fmean(each for step in measured for each in step["staleness"]),
        "token_age_mean": fmean(step["pulse/token_age_mean"] for step in measured),
    }


if __name__ == "__main__":
    command.run(app, "python -m sim.lab.forecast")
