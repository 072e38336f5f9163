"""A trainer, a gateway and eight volunteers through many versions, with all that can befall a run.

    python -m scripts.check.soak [--versions 4000] [--volunteers 8]

This process is an asynchronous trainer. It publishes a tiny model, takes a group from `Rollouts` at
each version, and reports its rewards, while the volunteers work ahead and the gateway checks them.
Every rollout is then recomputed on the trainer's own copies of the versions that it names.

Volunteers are killed, restarted and replaced throughout. The run makes a new base every 50
versions, is rolled back, loses its bootstrap node, and has its last versions revoked by a new key.
Memory, threads, files and disk are measured on processes that are never restarted, since a restart
hides a leak. Bounded caches take 2,000 versions to fill, so nothing may grow from the third quarter
of the run to the last.
"""

import argparse
import inspect
import itertools
import os
import random
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import torch
import transformers

from pulse_p2p import Publisher, Rollouts
from pulse_p2p.common import memory
from pulse_p2p.model import follow
from pulse_p2p.model.loading import cache_name
from pulse_p2p.node import status
from pulse_p2p.rollouts import volunteer
from pulse_p2p.rollouts.client.groups import Group, Rollout
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import checkout
from tests.model.models import byte_tokenizer, load, tiny
from tests.processes import LONG_PATIENCE_S, LOOPBACK, Forked, cli, eventually

BASE_EVERY, CHURN_EVERY, SAMPLE_EVERY = 50, 40, 5
CHOICES, MAX_STALENESS, LENGTHS = 2, 4, (4, 8, 16, 48)  # the long ones often span versions
KEPT_COPIES = 64
FIRST_EVENTS = 16  # of a node, among which it says that it is ready
TOLERANCE = 0.02  # in a logprob; llama.cpp keeps its keys and values in 16 bits
STEADY = "gateway", "volunteer-0", "volunteer-1"
# What may be added between the two quarters. A leak of 2 KB a version would add 2 MB.
SLACK = {"MB": 2.0, "threads": 1.5, "files": 3.0, "disk MB": 0.5}
# Once in a few thousand versions, a block of this size moves in the gateway. Its heap in use stays
# the same, but the place that the block left stays resident.
GATEWAY_STEP_MB = 4.0


def keep_trimming() -> None:
    """glibc keeps freed memory, by an amount that swings by more than a leak would add."""
    while True:
        time.sleep(1)
        memory.trim()


# Every forked process runs this too. Looking for a new version less often saves much CPU.
follow.POLL_S = volunteer._LOOK_S = 0.4
threading.Thread(target=keep_trimming, daemon=True).start()


class Trainer:
    """Keeps its own copies of the recent versions, which never pass through the product."""

    def __init__(self, publisher: Publisher, home: Path) -> None:
        self.head, self.model = -1, tiny(num_hidden_layers=1)
        self._publisher, self._home = publisher, home
        self._copies: dict[int, tuple[str, dict[str, torch.Tensor]]] = {}  # with the weights id
        self._scorer = tiny(num_hidden_layers=1, dtype=torch.float32)
        self._cache_name = cache_name(inspect.signature(self._scorer.forward).parameters)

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
        self._copies = {each: copy for each, copy in self._copies.items() if each <= version}
        self._resume(version)
        self.head = version

    def verdict(self, group: Group) -> str:
        versions = {version for rollout in group.rollouts for version in rollout.versions}
        is_known = versions | {group.first_version} <= self._copies.keys()
        if not (is_known and self._copies[group.first_version][0] == group.weights_id):
            return "of weights that were revoked or never published"
        if self.head - group.version > MAX_STALENESS:
            return "too stale"
        lengths = [len(rollout.tokens) for rollout in group.rollouts]
        if lengths != [group.row["sampling"]["max_tokens"]] * CHOICES:
            return "of the wrong length"
        is_right = all(self.agrees(group, rollout) for rollout in group.rollouts)
        return "right" if is_right else "with wrong tokens"

    @torch.no_grad()
    def agrees(self, group: Group, rollout: Rollout, earlier_by: int = 0) -> bool:
        """Reads each span with its own version, and carries the keys and values across."""
        prompt, at, true = group.row["prompt"], 0, []
        cache = {self._cache_name: transformers.DynamicCache()}
        for version, span in itertools.groupby(rollout.versions):
            self._scorer.load_state_dict(self._copies[version - earlier_by][1])
            end = at + (count := len(list(span)))
            unread = rollout.tokens[at - 1 : end - 1] if at else prompt + rollout.tokens[: end - 1]
            logits = self._scorer(torch.tensor([unread]), **cache).logits[0, -count:]
            true += logits.log_softmax(-1)[range(count), rollout.tokens[at:end]].tolist()
            at = end
        return all(abs(a - b) < TOLERANCE for a, b in zip(true, rollout.logprobs, strict=True))

    def _resume(self, version: int) -> str:
        weights_id, weights = self._copies[version]
        self.model.load_state_dict(weights)
        return weights_id

    def _keep(self, version: int, weights_id: str) -> None:
        self.head = version
        weights = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        self._copies[version] = weights_id, weights
        self._copies.pop(version - KEPT_COPIES, None)


class Swarm:
    """Every other volunteer has no open port, and uses llama.cpp if that is installed."""

    def __init__(self, root: Path, volunteer_count: int, stack: ExitStack) -> None:
        self.counts, self.nodes, self._root = Counter(), {}, root
        self._rng, self._count = random.Random(0), volunteer_count
        stack.callback(lambda: [node.close() for node in self.nodes.values()])
        self.home = root / "gateway"
        Home.create(self.home, self._start("bootstrap", "bootstrap").wait_for("ready")["addresses"])
        flags = "--port", 0, "--max-wait", f"{LONG_PATIENCE_S}s"
        self._start("gateway", "gateway", *flags).wait_for("api")
        eventually(lambda: "gateway" in status.sections(self.home), LONG_PATIENCE_S)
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
        flags = "--work", "--port", 0, "--dtype", "float32", "--max-batch", 2 * CHOICES, *joining
        listen, backend = ("none", "auto") if number % 2 else (LOOPBACK, "torch")
        self._start(f"volunteer-{number}", "serve", *flags, "--backend", backend, listen=listen)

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
    use = process.memory_info()
    own_bytes = use.rss - use.shared
    return [own_bytes / 1e6, process.num_threads(), process.num_fds(), disk_bytes / 1e6]


def means(samples: list[list[float]]) -> list[float]:
    return [statistics.mean(column) for column in zip(*samples, strict=True)]


def rows(rng: random.Random) -> Iterator[dict]:
    while True:
        prompt = rng.choices(range(256), k=12)
        yield {"prompt": prompt, "sampling": {"max_tokens": rng.choice(LENGTHS)}}


def steps(trainer: Trainer, publisher: Publisher, versions: int, seen: Counter) -> Iterator[int]:
    """A trainer that goes back to earlier weights with a new key starts its `Rollouts` again."""
    dataset, revoke_at = rows(random.Random(0)), versions * 4 // 10
    options = {"max_staleness": MAX_STALENESS, "timeout_s": LONG_PATIENCE_S}
    for counts in (range(1, revoke_at), range(revoke_at, versions + 1)):
        if counts.start == revoke_at:
            trainer.revoke_after(trainer.head - 3)
        trainer.step()
        with Rollouts(publisher, n=CHOICES, ignore_eos=True, **options) as rollouts:
            for count, group in zip(counts, rollouts.groups(dataset), strict=False):
                note(trainer, group, seen)
                rollouts.report(group, [each.tokens[0] % 2 for each in group.rollouts])
                if count == versions * 2 // 10:
                    trainer.roll_back(trainer.head - 5)
                else:
                    trainer.step()
                yield count
            stats = rollouts.stats()
        seen["stale"] += int(stats["pulse/dropped_stale"])


def note(trainer: Trainer, group: Group, seen: Counter) -> None:
    seen["groups"] += 1
    if (verdict := trainer.verdict(group)) != "right":
        print(f"group {seen['groups']}, at version {trainer.head}: {verdict}", flush=True)
        return
    seen["right"] += 1
    seen["older"] += group.version < trainer.head
    seen["spanning"] += group.first_version < group.version
    if seen["right"] % 20 == 0 and group.first_version:  # it must fail on the versions before
        seen["controls"] += 1
        seen["blind"] += trainer.agrees(group, group.rollouts[0], earlier_by=1)


def train(swarm: Swarm, counts: Iterator[int], versions: int) -> dict[str, list[list[float]]]:
    watched = {name: (swarm.nodes[name].process.pid, swarm.nodes[name].home) for name in STEADY}
    watched["trainer"] = None, swarm.home
    samples = defaultdict(list)
    print("versions  " + "".join(f"{name + ': ' + ', '.join(SLACK):44}" for name in watched))
    for count in counts:
        if count == versions * 3 // 10:
            swarm.nodes.pop("bootstrap").close()
        if count % CHURN_EVERY == 0:
            swarm.strike()
        if count % SAMPLE_EVERY == 0:
            for node in swarm.nodes.values():  # or this process would grow by their events
                del node.events[FIRST_EVENTS:]
            for name, (pid, home) in watched.items():
                samples[name].append(measure(pid, home))
        if count % (2 * BASE_EVERY) == 0:
            recent = (means(each[-2 * BASE_EVERY // SAMPLE_EVERY :]) for each in samples.values())
            cells = ("{:.1f}  {:.1f}  {:.1f}  {:.2f}".format(*each).ljust(44) for each in recent)
            print(f"{count:<10}{''.join(cells)}", flush=True)
    return samples


def growth(samples: dict[str, list[list[float]]]) -> list[str]:
    faults = []
    for name, each in samples.items():
        quarter = len(each) // 4
        third, last = means(each[-2 * quarter : -quarter]), means(each[-quarter:])
        for what, early, late in zip(SLACK, third, last, strict=True):
            print(f"{name}, {what}: {early:.2f} in the third quarter, {late:.2f} in the last")
            slack = SLACK[what] + GATEWAY_STEP_MB * ((name, what) == ("gateway", "MB"))
            faults += [f"{name} grew in {what}"] if late - early > slack else []
    return faults


def is_exact(node: Forked, trainer: Trainer, folder: Path) -> bool:
    node.wait_for("ready")
    home = Home(node.home)
    head = eventually(lambda: (home.refresh(), home.held().get(trainer.head))[1], LONG_PATIENCE_S)
    checkout(home, head, folder)
    ours, theirs = trainer.model.state_dict(), load(folder, dtype="auto").state_dict()
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def soak(root: Path, versions: int, volunteer_count: int, stack: ExitStack) -> list[str]:
    swarm = Swarm(root, volunteer_count, stack)
    publisher = Publisher(swarm.home, tokenizer=byte_tokenizer(), base_every=BASE_EVERY)
    trainer = Trainer(stack.enter_context(closing(publisher)), swarm.home)
    seen = Counter()
    faults = growth(train(swarm, steps(trainer, publisher, versions, seen), versions))
    print(f"{seen['right']} of {versions} groups are right; {seen['stale']} more went stale")
    print(f"{seen['older']} were older than the trainer, and {seen['spanning']} spanned versions")
    print(f"{seen['blind']} of {seen['controls']} also pass on the versions before their own")
    faults += ["some groups are not right"] * (seen["right"] != versions)
    faults += ["the training was not asynchronous"] * (not (seen["older"] and seen["spanning"]))
    faults += ["the scoring cannot tell versions apart"] * (seen["blind"] > seen["controls"] / 10)
    for name, node in swarm.nodes.items():
        faults += [f"{name} is not exact"] * (not is_exact(node, trainer, root / f"{name}-out"))
    figures = {f.name: f.value for f in status.sections(swarm.home)["gateway"].figures}
    workers = sum(bool(worker.replies) for worker in status.volunteers(swarm.home))
    print(f"{workers} volunteers answered; {figures['checked_total']:.0f} replies were checked")
    faults += ["no reply was checked"] * (not figures["checked_total"])
    print(f"{len(swarm.nodes)} homes were compared at the head, after {dict(swarm.counts)}")
    for log, alarm in itertools.product(root.glob("*.log"), ("Traceback", "dropped the")):
        if alarm in (text := log.read_text()):
            faults.append(f"{log.name} has: {text[text.index(alarm) :][:2000]}")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--versions", type=int, default=4000)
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
