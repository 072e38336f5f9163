"""The demo: one process trains, three volunteers generate for it, and this one directs them."""

import json
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from pulse_p2p.errors import Damaged, Unavailable
from pulse_p2p.observe.dashboard import serving_dashboard
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import open_version
from pulse_p2p.tools.demo.processes import LOOPBACK, Crew, Process
from pulse_p2p.weights.snapshot import hash_blocks

NODES = 3  # the last of them cheats
ANSWERS = 8  # to each question
_STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

Spinner = Callable[[str], AbstractContextManager[object]]  # shows a text while a step runs


class Step(NamedTuple):
    """What the trainer got from the volunteers, and what it made of that."""

    rollouts: int
    checked: int  # of the rollouts
    volunteers: int  # that made them
    reward: float
    changed: float  # the share of the BF16 weights


class Delivery(NamedTuple):
    """A version that every node serves and has rebuilt exactly. The first has no step or patch."""

    version: int
    step: Step | None  # the one that led to it
    patch_bytes: int | None
    seconds: float  # from the call of `publish`, so it includes copying and encoding


@contextmanager
def started(model: str | None, doing: Spinner) -> Iterator["Demo"]:
    """Start the trainer and the nodes. On leaving, end them and delete their files."""
    if not (find_spec("torch") and find_spec("transformers")):
        raise Unavailable("demo needs torch and transformers: pip install 'pulse-p2p[torch]'")
    for stop in _STOPS:
        signal.signal(stop, _stop_once)
    # On so small a model, more threads would only wait for each other.
    threads = {"OMP_NUM_THREADS": "1"} if model in (None, "tiny") else {}
    with (
        tempfile.TemporaryDirectory(prefix="pulse-p2p-") as folder,
        Crew(Path(folder), **threads) as crew,
    ):
        yield Demo(crew, model, doing)


def _stop_once(*_: object) -> None:
    """Stop the demo, and ignore further signals so that they cannot interrupt the clean-up."""
    for stop in _STOPS:
        signal.signal(stop, signal.SIG_IGN)
    raise KeyboardInterrupt


class Demo:
    def __init__(self, crew: Crew, model: str | None, doing: Spinner) -> None:
        self._doing, self._nodes = doing, dict[Path, Process]()
        self._home = crew.folder / "publisher"
        with doing("Preparing the model"):
            compiler = crew.start("compiler", f"{__package__}.warm")
            arguments = [self._home, *([] if model is None else [model])]
            self._trainer = crew.start("trainer", f"{__package__}.trainer", *map(str, arguments))
            ready = self._trainer.wait_for("ready")
        self.weights: int = ready["weights"]
        with doing("Starting the volunteers, and compiling the codec if this is its first use"):
            for number in range(1, NODES + 1):
                home = crew.folder / f"volunteer-{number}"
                flags = ["--home", str(home), "--join", ready["invite"], "--listen", LOOPBACK]
                # With room for one question each, all of them get work.
                work = "--work", "--max-batch", str(ANSWERS), "--port", "0", "--json"
                flags += "--name", home.name
                module = f"{__package__}.cheat" if number == NODES else "pulse_p2p"
                self._nodes[home] = crew.start(home.name, module, "serve", *flags, *work)
            self._working = {  # the names of those that have not been dropped, by peer id
                node.wait_for("ready")["peer_id"]: home.name for home, node in self._nodes.items()
            }
            compiler.wait_for("ready")

    def deliveries(self, steps: int) -> Iterator[Delivery]:
        """Deliver the untrained model, then generate, check, learn and deliver for each step."""
        step = None
        for number in range(steps + 1):
            if number:
                with self._doing(f"Generating, checking and learning: step {number} of {steps}"):
                    self._trainer.tell("train")
                    trained = self._trainer.wait_for("trained")
                    step = Step(*(trained[name] for name in Step._fields))
            with self._doing("Delivering"):
                delivery = self._deliver(step)
            yield delivery

    def dashboard(self) -> AbstractContextManager[str]:
        """Serve the owner's page while the body runs. The body is given its URL."""
        return serving_dashboard(self._home, "127.0.0.1", 0)

    def newly_dropped(self) -> dict[str, str]:
        """The gateway's reason for dropping each node, by its name."""
        return {
            self._working.pop(path.stem): json.loads(path.read_bytes())["reason"]
            for path in (self._home / "evidence").glob("*.json")
            if path.stem in self._working
        }

    def _deliver(self, step: Step | None) -> Delivery:
        self._trainer.tell("publish")
        published = self._trainer.wait_for("published")
        version, weights_id = published["version"], published["weights_id"]
        arrivals = [node.wait_for("held", version=version)["time"] for node in self._nodes.values()]
        for node in self._nodes.values():
            node.wait_for("serving", version=version)
        matching = sum(_rebuild(home, version) == weights_id for home in self._nodes)
        if matching < NODES:
            raise Damaged(f"only {matching} of {NODES} nodes rebuilt version {version} exactly")
        seconds = max(arrivals) - published["started"]
        return Delivery(version, step, published["patch_bytes"], seconds)


def _rebuild(path: Path, version: int) -> str:
    """The weights id of what a node's base and patches really give."""
    home = Home(path)
    return hash_blocks(open_version(home, home.require(version))).weights_id.hex()
