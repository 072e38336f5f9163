"""python -m sim.lab.grpo: TRL's GRPOTrainer learns from volunteers behind NAT.

One volunteer cheats from the start, and the busiest is killed half way. The run
fails unless the reward rises, the cheat alone is dropped, and none of its rollouts is used.
"""

import json
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from pulse_p2p.cli.output import note
from pulse_p2p.common.units import show_bytes, show_duration
from pulse_p2p.errors import Unavailable, describe
from pulse_p2p.node import status
from pulse_p2p.sim.scenario import load
from pulse_p2p.store.home import Home

from . import command
from .namespaces import Event, Process, program, wait_until
from .network import Network
from .setup import Host, Setup, check_machine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LINKS = {"outbound_only": "50%", "punchable": "50%", "rtt": "0 ms"}
_RATES = {"up": "20 Mb/s", "down": "200 Mb/s", "publisher.up": "1 Gb/s"}
_MODEL_FILES = ["*config.json", "token*", "*.jinja", "model*.safetensors*"]
_PATIENCE_S = 900.0
_BUSY_CPU_S = 0.3
_VARIABLES = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
_ROW = "{:>4}  {:>6}  {:>5}  {:>8}  {:>7}  {}"

app = command.new_app()


@app.command()
def grpo(
    model: Annotated[str, typer.Option(help="A model id, a folder, or 'tiny'.")] = MODEL,
    steps: Annotated[int, typer.Option(min=4, max=1000)] = 16,
    volunteers: Annotated[int, typer.Option(min=3, max=16)] = 3,
    check: Annotated[float, typer.Option(min=0.01, max=1, help="The share to check.")] = 0.1,
    under: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="Where the homes go.")
    ] = Path("/dev/shm"),
) -> None:
    """Train with TRL on rollouts from volunteers behind NAT. One cheats, and one is killed."""
    scenario = load("lab-wan", {**_LINKS, **_RATES, "nodes": volunteers})
    check_machine(scenario, libtorrent=False)
    with TemporaryDirectory(prefix="pulse-lab-", dir=under) as folder, ExitStack() as cleanup:
        setup = Setup.of(scenario, 0, "reachable", Path(folder), rest_s=0)
        run = _Run(setup, cleanup, [_fetched(model), str(steps), str(check)])
        run.conclude(run.train(steps))


def _fetched(model: str) -> str:
    """The namespaces have no way out, so a model is downloaded before."""
    from huggingface_hub import snapshot_download

    if model == "tiny" or Path(model).is_dir():
        return model
    try:
        return snapshot_download(model, allow_patterns=_MODEL_FILES)
    except (OSError, ValueError) as error:
        raise Unavailable(f"cannot download {model}: {describe(error)}") from None


class _Run:
    def __init__(self, setup: Setup, cleanup: ExitStack, arguments: list[str]) -> None:
        self._setup, self._cleanup, self._network = setup, cleanup, Network(setup, cleanup)
        self._home = setup.folder / setup.publisher.name
        self._made = Counter[str]()  # the rollouts that were used, by volunteer
        self._checked, self._killed_cpu_s = 0, 0.0
        self._began_at = 0.0
        self._dropped: set[str] = set()

        note("starting the trainer")
        self._trainer = self._start(
            setup.publisher, *program("grpo_trainer"), self._home, *arguments
        )
        invite = self._trainer.wait_for("ready", _PATIENCE_S)["invite"]
        self._cheat = setup.nodes[0].name
        self._volunteers = {host.name: self._volunteer(host, invite) for host in setup.nodes}
        self._names: dict[str, str] = {}
        for host in setup.nodes:
            process = self._volunteers[host.name]
            self._names[process.wait_for("ready", _PATIENCE_S)["peer_id"]] = host.name
            process.wait_for("serving", _PATIENCE_S)
            cheats = ", and has rounded its weights to 4 bits" * (host.name == self._cheat)
            note(f"{host.name} serves from behind a NAT ({host.member.nat}){cheats}")

    def _start(self, host: Host, *words: object) -> Process:
        logs = self._setup.folder / host.name
        return self._network[host].start(self._cleanup, logs, words, **_VARIABLES)

    def _volunteer(self, host: Host, invite: str) -> Process:
        """Each has room for one question at a time. Most CPUs multiply BF16 slowly."""
        module = "pulse_p2p.tools.demo.cheat" if host.name == self._cheat else "pulse_p2p"
        flags = ["--work", "--max-batch", "8", "--device", "cpu", "--dtype", "float32", "--json"]
        joining = ["--join", invite, "--home", self._setup.folder / host.name]
        return self._start(host, sys.executable, "-m", module, "serve", *joining, *flags)

    def train(self, steps: int) -> list[Event]:
        self._began_at, lessons = time.monotonic(), []
        self._trainer.order(train=True)
        print(_ROW.format("step", "reward", "right", "finished", "checked", "rollouts from"))
        for step in range(1, steps + 1):
            if step == steps // 2 + 1:
                self._kill_the_busiest(step)
            rollouts = self._trainer.wait_for("rollouts", _PATIENCE_S, step=step)
            made = {self._names[worker]: count for worker, count in rollouts["workers"].items()}
            self._made.update(made)
            self._checked += rollouts["checked"]
            self._note_drops()
            lessons.append(lesson := self._trainer.wait_for("learnt", _PATIENCE_S, step=step))
            scores = [f"{lesson[name]:.2f}" for name in ("reward", "right", "finished")]
            print(_ROW.format(step, *scores, rollouts["checked"], _listed(made)), flush=True)
        self._trainer.wait_for("done", _PATIENCE_S)
        return lessons

    def _kill_the_busiest(self, step: int) -> None:
        """While it generates, which its CPU time shows; or after the step, if it gets no job."""
        ((name, _),) = self._made.most_common(1)
        victim = self._volunteers.pop(name)
        victim.wait_for("serving", _PATIENCE_S, step=step - 1)
        busy_cpu_s = victim.cpu_s + _BUSY_CPU_S
        wait_until(
            lambda: victim.cpu_s > busy_cpu_s or self._trainer.find("rollouts", step=step),
            _PATIENCE_S,
            f"{name} to work",
        )
        self._killed_cpu_s = victim.cpu_s
        victim.kill()
        note(f"killed {name}")

    def _note_drops(self) -> None:
        for worker, name in self._names.items():
            path = self._home / "evidence" / f"{worker}.json"
            if name not in self._dropped and path.exists():
                self._dropped.add(name)
                note(f"the gateway dropped {name}: {json.loads(path.read_bytes())['reason']}")

    def conclude(self, lessons: list[Event]) -> None:
        self._note_drops()
        count = len(lessons) // 4
        first, last = (
            mean(e["reward"] for e in each) for each in (lessons[:count], lessons[-count:])
        )
        line = Home(self._home).ledger.line.values()
        patch_bytes = mean(each.patch.size_bytes for each in line if each.patch and each.step)
        cpu_s = self._killed_cpu_s + sum(
            p.cpu_s for p in (self._trainer, *self._volunteers.values())
        )
        counts = {f.name: f.value for f in status.sections(self._home)["gateway"].figures}
        print(
            f"\nThe reward was {first:.2f} in the first quarter, and {last:.2f} in the last.",
            f"The rollouts came from {_listed(self._made)}.",
            f"{self._checked} of {self._made.total()} were checked.",
            f"{counts['replies_total']:g} requests took {counts['jobs_total']:g} attempts.",
            f"A patch averaged {show_bytes(round(patch_bytes))}.",
            f"Training took {show_duration(time.monotonic() - self._began_at)}.",
            f"The trainer and the volunteers used {cpu_s:.0f} CPU-seconds in all.",
            sep="\n",
        )
        failures = {
            "the cheat's rollouts were used": self._made[self._cheat],
            "the cheat was not dropped": self._cheat not in self._dropped,
            "an honest volunteer was dropped": self._dropped - {self._cheat},
            "the reward did not rise": last <= first,
        }
        if failed := [failure for failure, is_so in failures.items() if is_so]:
            sys.exit(f"lab: {'; '.join(failed)}")


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name}: {count}" for name, count in sorted(counts.items()))


if __name__ == "__main__":
    command.run(app, "python -m sim.lab.grpo")
