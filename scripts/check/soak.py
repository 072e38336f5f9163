"""A trainer, a gateway and eight volunteers through many versions, with all that can befall a run.

    python -m scripts.check.soak [--versions 2000] [--volunteers 8]

This process is the trainer. It publishes a tiny model, and asks the gateway for a reply at each
version. Every reply is then recomputed on the trainer's own copy of the weights that it names.

Volunteers are killed, restarted and replaced throughout. The run makes a new base every 50
versions, is rolled back, loses its bootstrap node, and has its last versions revoked by a new key.
Memory, threads, files and disk are measured on processes that are never restarted, since a restart
hides a leak. None may grow from the second quarter of the run to the last.
"""

import argparse
import itertools
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import psutil
import torch
import transformers

from pulse_p2p import Publisher
from pulse_p2p.model import follow
from pulse_p2p.node import status
from pulse_p2p.rollouts import volunteer
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import checkout
from scripts.check.gateway import ask, judge
from tests.model.models import byte_tokenizer, load, tiny
from tests.processes import LONG_PATIENCE_S, LOOPBACK, Forked, cli, eventually

BASE_EVERY, CHURN_EVERY, SAMPLE_EVERY = 50, 40, 5
TOKENS, MAX_LAG, AHEAD = 16, 2, 8  # the trainer runs this far ahead of the replies
STEADY = "gateway", "volunteer-0", "volunteer-1"
# What may be added between the two quarters. A leak of 2 KB a version would add 2 MB.
SLACK = {"MB": 2.0, "threads": 1.5, "files": 3.0, "disk MB": 0.5}

# Every forked process runs this too. Looking for a new version less often saves much CPU.
follow.POLL_S = volunteer._LOOK_S = 0.4


class Trainer:
    """Keeps its own copies of the recent versions, which never pass through the product."""

    def __init__(self, publisher: Publisher, home: Path) -> None:
        self.head, self.model = -1, tiny(num_hidden_layers=1)
        self._publisher, self._home = publisher, home
        self._copies: dict[tuple[int, str], dict[str, torch.Tensor]] = {}
        self._revoked_at: dict[tuple[int, str], float] = {}
        self._scorer = tiny(num_hidden_layers=1, dtype=torch.float32)

    @torch.no_grad()
    def step(self) -> None:
        for weight in self.model.parameters():
            if weight.dim() > 1:
                is_new = torch.rand(weight.shape) < 0.01
                weight.copy_(torch.where(is_new, 0.3 * torch.randn_like(weight), weight))
        published = self._publisher.publish(self.model)
        self._keep(published.version, published.weights_id)

    def roll_back(self, version: int) -> None:
        cli("rollback", version, "--home", self._home)
        self._keep(self.head + 1, self._resume(version))

    def revoke_after(self, version: int) -> None:
        """The next versions have the numbers of the revoked ones, and other weights."""
        flags = "--home", self._home, "--owner-key", self._home / "owner.key", "--after", version
        cli("rotate-key", *flags)
        self._revoked_at = {name: time.monotonic() for name in self._copies if name[0] > version}
        self._resume(version)
        self.head = version

    def verdict(self, asked_at: float, prompt: list[int], oldest: int, chunks: list[dict]) -> str:
        names = {(c["version"], c["system_fingerprint"]) for c in chunks if "version" in c}
        if not names <= self._copies.keys():
            return "of weights that were never published"
        if any(self._revoked_at.get(name, asked_at) < asked_at for name in names):
            return "of revoked weights"
        return judge(prompt, oldest, chunks, TOKENS, self._scorer_of)

    def can_tell_from_the_last(self, prompt: list[int], oldest: int, chunks: list[dict]) -> bool:
        """A control: the same reply must fail on the weights of the version before its own."""

        def earlier(version: int, weights_id: str):
            names = list(self._copies)
            return self._scorer_of(*names[names.index((version, weights_id)) - 1])

        return judge(prompt, oldest, chunks, TOKENS, earlier) == "with wrong tokens"

    def _scorer_of(self, version: int, weights_id: str):
        self._scorer.load_state_dict(self._copies[version, weights_id])
        return self._scorer

    def _resume(self, version: int) -> str:
        name = next(name for name in reversed(self._copies) if name[0] == version)
        self.model.load_state_dict(self._copies[name])
        return name[1]

    def _keep(self, version: int, weights_id: str) -> None:
        self.head = version
        self._copies[version, weights_id] = {
            name: tensor.clone() for name, tensor in self.model.state_dict().items()
        }
        if len(self._copies) > 4 * AHEAD:
            del self._copies[next(iter(self._copies))]


class Swarm:
    """Every other volunteer has no open port, and goes on with its replies across a switch."""

    def __init__(self, root: Path, volunteer_count: int, stack: ExitStack) -> None:
        self.counts, self.nodes, self._root = Counter(), {}, root
        self._rng, self._count = random.Random(0), volunteer_count
        stack.callback(lambda: [node.close() for node in self.nodes.values()])
        self.home = root / "gateway"
        Home.create(self.home, self._start("bootstrap", "bootstrap").wait_for("ready")["addresses"])
        flags = (
            "--port",
            0,
            "--check",
            0.05,
            "--max-lag",
            MAX_LAG,
            "--max-wait",
            f"{LONG_PATIENCE_S}s",
        )
        self.url = self._start("gateway", "gateway", *flags).wait_for("api")["url"]
        for number in range(volunteer_count):
            self._volunteer(number, "--join", Home(self.home).invite([]).encode())

    def strike(self) -> None:
        """One comes back, or leaves for good and is replaced by a newcomer who knows one peer."""
        victim = self.nodes[f"volunteer-{(number := self._rng.randrange(2, self._count))}"]
        victim.wait_for("ready")
        victim.close()
        if self._rng.random() < 0.3:
            shutil.rmtree(victim.home)
            self._volunteer(number, "--join", self.nodes["volunteer-0"].wait_for("ready")["invite"])
            self.counts["newcomers"] += 1
        else:
            self._volunteer(number)
            self.counts["restarts"] += 1

    def _volunteer(self, number: int, *joining: str) -> None:
        listen, on_switch = ("none", "continue") if number % 2 else (LOOPBACK, "drain")
        flags = "--work", "--port", 0, "--dtype", "float32", "--max-batch", 2, *joining
        self._start(f"volunteer-{number}", "serve", *flags, "--on-switch", on_switch, listen=listen)

    def _start(self, name: str, command: str, *arguments: object, **options: str) -> Forked:
        self.nodes[name] = Forked(self._root / name, *arguments, command=command, **options)
        return self.nodes[name]


def measure(pid: int | None, home: Path) -> list[float]:
    """The figures of SLACK. Mapped files are not counted as memory, as the kernel evicts them."""
    process, disk_bytes = psutil.Process(pid), 0
    for folder, _, names in os.walk(home):  # unlike rglob, it survives a folder that vanishes
        for name in names:
            with suppress(FileNotFoundError):
                disk_bytes += Path(folder, name).stat().st_size
    memory = process.memory_info()
    own_bytes = memory.rss - memory.shared
    return [own_bytes / 1e6, process.num_threads(), process.num_fds(), disk_bytes / 1e6]


def means(samples: list[list[float]]) -> list[float]:
    return [statistics.mean(column) for column in zip(*samples, strict=True)]


def train(trainer: Trainer, swarm: Swarm, versions: int, stack: ExitStack) -> tuple[Counter, dict]:
    client = stack.enter_context(httpx.Client(base_url=swarm.url, timeout=None, trust_env=False))
    pool, asked = ThreadPoolExecutor(AHEAD + 1), deque()
    stack.callback(pool.shutdown, wait=False)
    watched = {name: (swarm.nodes[name].process.pid, swarm.nodes[name].home) for name in STEADY}
    watched["trainer"] = None, swarm.home
    verdicts, samples = Counter(), defaultdict(list)

    def take_reply() -> None:
        number, asked_at, reply = asked.popleft()
        verdicts[verdict := trainer.verdict(asked_at, *reply.result())] += 1
        if verdict != "right":
            print(f"request {number}: {verdict}", flush=True)
        elif number % 20 == 19:
            verdicts["controls"] += 1
            verdicts["blind controls"] += not trainer.can_tell_from_the_last(*reply.result())

    print("versions  " + "".join(f"{name + ': ' + ', '.join(SLACK):44}" for name in watched))
    for count in range(1, versions + 1):
        if count == versions * 3 // 10:
            trainer.roll_back(trainer.head - 5)
        else:
            if count == versions * 6 // 10:
                trainer.revoke_after(trainer.head - 3)
            trainer.step()
        reply = pool.submit(ask, client, count, trainer.head, MAX_LAG, TOKENS)
        asked.append((count, time.monotonic(), reply))
        while len(asked) > AHEAD * (count < versions):
            take_reply()
        if count == versions * 4 // 10:
            swarm.nodes.pop("bootstrap").close()
        if count % CHURN_EVERY == 0:
            swarm.strike()
        if count % SAMPLE_EVERY == 0:
            for name, (pid, home) in watched.items():
                samples[name].append(measure(pid, home))
        if count % (2 * BASE_EVERY) == 0:
            recent = (means(each[-2 * BASE_EVERY // SAMPLE_EVERY :]) for each in samples.values())
            cells = ("{:.1f}  {:.1f}  {:.1f}  {:.2f}".format(*each).ljust(44) for each in recent)
            print(f"{count:<10}{''.join(cells)}", flush=True)
    return verdicts, samples


def growth(samples: dict[str, list[list[float]]]) -> list[str]:
    faults = []
    for name, each in samples.items():
        quarter = len(each) // 4
        pairs = zip(SLACK, means(each[quarter : 2 * quarter]), means(each[-quarter:]), strict=True)
        for what, early, late in pairs:
            print(f"{name}, {what}: {early:.2f} in the second quarter, {late:.2f} in the last")
            faults += [f"{name} grew in {what}"] if late - early > SLACK[what] else []
    return faults


def is_exact(node: Forked, trainer: Trainer, folder: Path) -> bool:
    home = Home(node.home)
    head = eventually(lambda: (home.refresh(), home.held().get(trainer.head))[1], LONG_PATIENCE_S)
    checkout(home, head, folder)
    ours, theirs = trainer.model.state_dict(), load(folder, dtype="auto").state_dict()
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def soak(root: Path, versions: int, volunteer_count: int, stack: ExitStack) -> list[str]:
    swarm = Swarm(root, volunteer_count, stack)
    publisher = Publisher(swarm.home, tokenizer=byte_tokenizer(), base_every=BASE_EVERY)
    trainer = Trainer(stack.enter_context(closing(publisher)), swarm.home)
    verdicts, samples = train(trainer, swarm, versions, stack)
    faults = growth(samples)
    controls, blind = verdicts.pop("controls", 0), verdicts.pop("blind controls", 0)
    print("replies:", ", ".join(f"{count} {name}" for name, count in verdicts.items()))
    print(f"{controls - blind} of {controls} fail when scored on the version before their own")
    faults += ["some replies are not right"] * (verdicts["right"] != versions)
    faults += ["the scoring cannot tell versions apart"] * (blind > controls / 10)
    for name, node in swarm.nodes.items():
        faults += [f"{name} is not exact"] * (not is_exact(node, trainer, root / f"{name}-out"))
    figures = {f.name: f.value for f in status.sections(swarm.home)["gateway"].figures}
    workers = sum(bool(worker.replies) for worker in status.volunteers(swarm.home))
    print(f"{workers} volunteers answered; {figures['checked_total']:.0f} replies were checked")
    print(f"{len(swarm.nodes)} homes were compared at the head, after {dict(swarm.counts)}")
    for log, alarm in itertools.product(root.glob("*.log"), ("Traceback", "dropped the")):
        if alarm in (text := log.read_text()):
            faults.append(f"{log.name} has: {text[text.index(alarm) :][:2000]}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--versions", type=int, default=2000)
    parser.add_argument("--volunteers", type=int, default=8)
    parser.add_argument("--folder", type=Path, help="keep the homes and their logs here")
    options = parser.parse_args()
    if options.versions < 40 or options.volunteers < 3:
        parser.error("it takes at least 40 versions and 3 volunteers")
    transformers.utils.logging.disable_progress_bar()
    with ExitStack() as stack:
        root = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        root.mkdir(exist_ok=True)
        faults = soak(root, options.versions, options.volunteers, stack)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
