"""python -m sim.lab.grpo: TRL learns from volunteers behind NAT, asynchronously and in lock-step.

Both runs meet the same trouble. One volunteer is ten times slower than the rest, the gateway is
killed and restarted a third of the way through, and a fast volunteer is killed at two thirds. The
command fails unless the reward rises in both, and no honest volunteer is dropped.
"""

import json
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from pulse_p2p.cli.output import note
from pulse_p2p.common.units import show_bytes, show_duration
from pulse_p2p.errors import Unavailable, describe
from pulse_p2p.sim.scenario import load

from . import command
from .namespaces import Event, Process, program
from .network import Network
from .setup import Host, Setup, check_machine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WAYS = {"asynchronous": "tab:blue", "synchronous": "tab:orange"}  # with their colours
_LINKS = {"outbound_only": "50%", "punchable": "50%", "rtt": "0 ms"}
_RATES = {"up": "20 Mb/s", "down": "200 Mb/s", "publisher.up": "1 Gb/s"}
_MODEL_FILES = ["*config.json", "token*", "*.jinja", "model*.safetensors*"]
_PATIENCE_S = 900.0
_TOKEN_S, _SLOWER = 0.3, 10  # a fast volunteer's time for a token, and the slow one's factor
_VARIABLES = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
_PULSE = sys.executable, "-m", "pulse_p2p"
_ROW = "{:>4}  {:>7}  {:>6}  {:>6}  {:>12}  {:>10}"

app = command.new_app()


@dataclass
class _History:
    """Times are in seconds since training began."""

    lessons: list[Event] = field(default_factory=list)  # one for each step
    mishaps: dict[str, float] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    @property
    def rewards(self) -> list[tuple[float, float]]:
        """An asynchronous step has none if no new rollouts were scored during it."""
        return [(e["time"], e["reward"]) for e in self.lessons if e["reward"] is not None]


@app.command()
def grpo(
    model: Annotated[str, typer.Option(help="A model id, a folder, or 'tiny'.")] = MODEL,
    steps: Annotated[int, typer.Option(min=4, max=1000)] = 12,
    volunteers: Annotated[int, typer.Option(min=3, max=16)] = 3,
    check: Annotated[float, typer.Option(min=0.01, max=1, help="The share to check.")] = 0.1,
    cheat: Annotated[bool, typer.Option(help="Add a volunteer with 4-bit weights.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw reward against time here.")] = None,
    under: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="Where the homes go.")
    ] = Path("/dev/shm"),
) -> None:
    """Train with TRL in both ways, on volunteers behind NAT, while things go wrong."""
    scenario = load("lab-wan", {**_LINKS, **_RATES, "nodes": volunteers + cheat})
    check_machine(scenario, libtorrent=False)
    model, histories = _fetched(model), {}
    for way in _WAYS:
        print(f"\n{way.capitalize()} training", flush=True)
        with TemporaryDirectory(prefix="pulse-lab-", dir=under) as folder, ExitStack() as cleanup:
            setup = Setup.of(scenario, 0, "reachable", Path(folder), rest_s=0)
            run = _Run(setup, cleanup, [model, str(steps), way], check, has_cheat=cheat)
            histories[way] = run.conclude(run.train(steps))
    ours, theirs = (history.lessons[-1]["time"] for history in histories.values())
    print(f"\nAsynchronous steps came {theirs / ours:.2f} times as fast.")
    if plot:
        _draw(histories, plot)
    if failed := [f"{way}: {each}" for way, h in histories.items() for each in h.failures]:
        sys.exit(f"lab: {'; '.join(failed)}")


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
    def __init__(
        self, setup: Setup, cleanup: ExitStack, training: list[str], check: float, has_cheat: bool
    ) -> None:
        self._setup, self._cleanup, self._network = setup, cleanup, Network(setup, cleanup)
        self._home, self._check = setup.folder / setup.publisher.name, check
        slow, doomed, *_, last = (host.name for host in setup.nodes)
        self._slow, self._doomed, self._cheat = slow, doomed, last if has_cheat else None

        self._network[setup.publisher].run(*_PULSE, "init", "--home", str(self._home))
        self._gateway = self._start_gateway("gateway")
        invite = self._gateway.wait_for("ready", _PATIENCE_S)["invite"]
        trainer = *program("grpo_trainer"), self._home, *training
        self._trainer = self._start(setup.publisher, "trainer", *trainer)
        self._volunteers = {host.name: self._volunteer(host, invite) for host in setup.nodes}
        self._trainer.wait_for("ready", _PATIENCE_S)
        self._names: dict[str, str] = {}
        for host in setup.nodes:
            process = self._volunteers[host.name]
            self._names[process.wait_for("ready", _PATIENCE_S)["peer_id"]] = host.name
            process.wait_for("serving", _PATIENCE_S)
            traits = {slow: f", {_SLOWER} times slower", self._cheat: ", with 4-bit weights"}
            trait = traits.get(host.name, "")
            note(f"{host.name} serves from behind a NAT ({host.member.nat}){trait}")

    def _start(self, host: Host, name: str, *words: object) -> Process:
        logs = self._setup.folder / name
        return self._network[host].start(self._cleanup, logs, words, **_VARIABLES)

    def _start_gateway(self, name: str) -> Process:
        flags = "--home", self._home, "--check", self._check, "--device", "cpu", "--json"
        return self._start(self._setup.publisher, name, *_PULSE, "gateway", *flags)

    def _volunteer(self, host: Host, invite: str) -> Process:
        """Each has room for one question at a time. Most CPUs multiply BF16 slowly."""
        token_s = _TOKEN_S * (_SLOWER if host.name == self._slow else 1)
        words: list[object] = [*program("slowed_volunteer"), token_s]
        if host.name == self._cheat:
            words = [sys.executable, "-m", "pulse_p2p.tools.demo.cheat"]
        flags = ["--work", "--max-batch", "8", "--device", "cpu", "--dtype", "float32", "--json"]
        joining = ["--join", invite, "--home", self._setup.folder / host.name]
        return self._start(host, host.name, *words, "serve", *joining, *flags)

    def train(self, steps: int) -> _History:
        self._trainer.order(train=True)
        began_at, history = self._trainer.wait_for("began", _PATIENCE_S)["time"], _History()
        print(_ROW.format("step", "seconds", "reward", "waited", "oldest token", "volunteers"))
        for step in range(1, steps + 1):
            lesson = self._trainer.wait_for("learnt", _PATIENCE_S, step=step)
            history.lessons.append(lesson := lesson | {"time": lesson["time"] - began_at})
            reward = "-" if lesson["reward"] is None else f"{lesson['reward']:.2f}"
            figures = f"{lesson['wait_s']:.1f}", f"{lesson.get('token_age_max', 0):g}"
            row = step, f"{lesson['time']:.0f}", reward, *figures, f"{lesson['volunteers']:g}"
            print(_ROW.format(*row), flush=True)
            if step == steps // 3:
                self._gateway.kill()
                self._gateway = self._start_gateway("second-gateway")
                history.mishaps["gateway restarted"] = time.time() - began_at
                note("killed the gateway, and started it again")
            elif step == 2 * steps // 3:
                self._volunteers.pop(self._doomed).kill()
                history.mishaps["volunteer killed"] = time.time() - began_at
                note(f"killed {self._doomed}")
        self._trainer.wait_for("done", _PATIENCE_S)
        return history

    def conclude(self, history: _History) -> _History:
        lessons, rewards = history.lessons, [reward for _, reward in history.rewards]
        count, took_s = max(len(rewards) // 4, 1), lessons[-1]["time"]
        first, last = fmean(rewards[:count]), fmean(rewards[-count:])
        counted = "wait_s", "dropped_stale", "used_suspect"
        total = {name: sum(each[name] for each in lessons) for name in counted}
        listing = *_PULSE, "credits", "--json", "--home", str(self._home)
        credits = json.loads(self._network[self._setup.publisher].run(*listing))
        replies = sorted(f"{self._names[e['worker']]}: {e['replies']}" for e in credits)
        dropped = {self._names[path.stem] for path in self._home.glob("evidence/*.json")}
        print(
            f"The reward was {first:.2f} in the first quarter, and {last:.2f} in the last.",
            f"Training took {show_duration(took_s)}, and {total['wait_s'] / took_s:.0%} of that "
            "was spent waiting for rollouts.",
            f"The replies came from {', '.join(replies)}; {total['dropped_stale']:g} went stale.",
            f"The last patch had {show_bytes(round(lessons[-1]['patch_bytes']))}.",
            *(f"The gateway dropped {name}." for name in sorted(dropped)),
            sep="\n",
        )
        failures = {
            "the cheat's rollouts were used": total["used_suspect"],
            "the cheat was not dropped": self._cheat and self._cheat not in dropped,
            "an honest volunteer was dropped": dropped - {self._cheat},
            "the reward did not rise": last <= first,
        }
        history.failures = [failure for failure, is_so in failures.items() if is_so]
        return history


def _draw(histories: dict[str, _History], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for way, history in histories.items():
        times, rewards = zip(*history.rewards, strict=True)
        means = [fmean(rewards[max(at - 1, 0) : at + 2]) for at in range(len(rewards))]
        axes.plot(times, rewards, ".", color=_WAYS[way], alpha=0.35)
        axes.plot(times, means, color=_WAYS[way], label=f"{way}, mean of three steps")
        for at_s, marker in zip(history.mishaps.values(), "^x", strict=True):
            axes.plot(at_s, 0.02, marker, color=_WAYS[way])
    for mishap, marker in zip(history.mishaps, "^x", strict=True):
        axes.plot([], [], marker, color="grey", label=mishap)
    axes.set(xlabel="seconds", ylabel="reward", xlim=(0, None), ylim=(0, 1.03))
    axes.set_title(f"{len(history.lessons)} steps of GRPO on volunteers behind NAT", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    command.run(app, "python -m sim.lab.grpo")
