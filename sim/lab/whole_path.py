"""python -m sim.lab.whole_path CHECKPOINT...

Times the path from `publish()` in a trainer to a reply from the new weights in `pulse-p2p serve`.
Each has half of the cores. Every other version has no draft, so its stages run one after another
and can be timed alone. docs/benchmarks.md has the method.
"""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import typer

from pulse_p2p.cli.output import note, print_table
from pulse_p2p.common.units import show_bytes
from pulse_p2p.errors import BadInput, Damaged
from pulse_p2p.node import status
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.sim import population
from pulse_p2p.sim.scenario import load
from pulse_p2p.store.home import Home

from . import command
from .namespaces import Process, program, wait_until
from .network import Network
from .setup import Host, Setup, check_machine

_LINKS = "lab-10mb"
_QUICK_POLL_S = 0.002

app = command.new_app()


class Trip(NamedTuple):
    """One version's way to a reply."""

    ends_s: list[float]  # of each stage, from the call of `publish`
    cpu_s: float  # of all processes

    @property
    def stages_s(self) -> list[float]:
        return [end - start for start, end in pairwise([0.0, *self.ends_s])]


class Limit(NamedTuple):
    stage: str
    least_s: float
    cause: str


class _Path:
    def __init__(self, setup: Setup, layers: int, first: Path, cleanup: ExitStack) -> None:
        self._setup, self._cleanup, self._network = setup, cleanup, Network(setup, cleanup)
        self._processes: list[Process] = []
        self._patience_s, cores = setup.patience_s(), sorted(os.sched_getaffinity(0))
        self.core_count = len(cores) // 2
        near, far = cores[: self.core_count], cores[-self.core_count :]

        note("publishing the base")
        path = setup.folder / setup.publisher.name
        trainer = [*program("tiled_trainer"), path, layers, first]
        self._trainer = self._start(setup.publisher, trainer, near)
        self._load(0, first, overlaps=False)
        self._trainer.order()
        invite = self._trainer.wait_for("published", self._patience_s, version=0)["invite"]
        self._home = Home(path)

        note("starting the server and the other nodes")
        host, *others = setup.nodes
        for other in others:
            self._start(other, self._follow(other, invite, "node"), cores)
        self._server = self._start(host, self._follow(host, invite, "serve", "--max-batch", 1), far)
        asker = [*program("asker"), self._server.wait_for("api", self._patience_s)["url"]]
        self._asker = self._network[host].start(cleanup, setup.folder / "asker", asker)
        self._server.wait_for("serving", self._patience_s, version=0)
        wait_until(self._is_linked, self._patience_s, "the nodes to link up")

    def time(self, version: int, checkpoint: Path, *, overlaps: bool) -> Trip:
        self._load(version, checkpoint, overlaps=overlaps)
        cpu_s, patience_s = sum(each.cpu_s for each in self._processes), self._patience_s
        self._trainer.order()
        is_served = partial(self._server.find, "serving", version=version)
        serving = wait_until(is_served, patience_s, "the server to switch", _QUICK_POLL_S)
        self._asker.order()
        reply = self._asker.wait_for("replied", patience_s, version=version)
        cpu_s = sum(each.cpu_s for each in self._processes) - cpu_s

        self._home.refresh()
        if reply["weights_id"] != self._home.require(version).weights_id.hex():
            raise Damaged(f"the reply is not from the weights of version {version}")
        published = self._trainer.wait_for("published", patience_s, version=version)
        held = self._server.wait_for("held", patience_s, version=version)
        ends = [published["copied_at"], published["signed_at"]]
        ends += (event["time"] for event in (held, serving, reply))
        trip = Trip([at - published["began_at"] for at in ends], cpu_s)
        note(f"version {version}: {' + '.join(f'{each:.2f}' for each in trip.stages_s)} s")
        return trip

    def limits(self) -> list[Limit]:
        """How fast each stage could be. This ends the trainer's run."""
        setup, versions = self._setup, list(self._home.held().values())[2:]
        patch_bytes = median(each.patch.size_bytes for each in versions if each.patch)
        note(f"{show_bytes(versions[0].model_bytes)} of weights, {show_bytes(patch_bytes)} a patch")
        self._trainer.order()
        one_core = self._trainer.wait_for("limits", self._patience_s)
        hash_s, peers = one_core["hash_s"] / self.core_count, [node.member for node in setup.nodes]
        links_s = population.bound_s(patch_bytes, [setup.publisher.member], peers)
        return [
            Limit("copy, the trainer's stall", one_core["copy_s"], "memcpy"),
            Limit("encode and sign", hash_s, "BLAKE3"),
            Limit("deliver", links_s, "the links"),
            Limit("decode, verify and switch", hash_s, "BLAKE3"),
            Limit("reply with one token", one_core["read_s"], "reading the weights"),
        ]

    def _load(self, version: int, checkpoint: Path, *, overlaps: bool) -> None:
        self._trainer.order(checkpoint=str(checkpoint), overlaps=overlaps)
        self._trainer.wait_for("loaded", self._patience_s, version=version)
        time.sleep(self._setup.rest_s)

    def _follow(self, host: Host, invite: str, *words: object) -> list[object]:
        """The command for a node that starts with the base, which its link would take long over."""
        home, base = (
            Home.join(self._setup.folder / host.name, Invite.decode(invite)),
            self._home.require(),
        )
        for item in base.base_items:
            home.item_path(item).hardlink_to(self._home.item_path(item))
        home.index.add(self._home.ledger.records.values(), base.base_items)
        return [sys.executable, "-m", "pulse_p2p", *words, "--home", home.path, "--json"]

    def _start(self, host: Host, words: Sequence[object], cores: Sequence[int]) -> Process:
        pinned = ["taskset", "--cpu-list", ",".join(map(str, cores)), *words]
        variables = {
            "OMP_NUM_THREADS": str(len(cores)),
        }
        logs = self._setup.folder / host.name
        self._processes.append(self._network[host].start(self._cleanup, logs, pinned, **variables))
        return self._processes[-1]

    def _is_linked(self) -> bool:
        swarm, folder = self._setup.swarm, self._setup.folder
        lives = (status.read(folder / host.name / status.LIVE, status.Live) for host in swarm)
        return all(live and len(live.neighbours) == len(swarm) - 1 for live in lives)


@app.command()
def whole_path(
    checkpoints: Annotated[list[Path], typer.Argument(exists=True, help="Consecutive steps.")],
    layers: Annotated[int, typer.Option(min=1, help="Each has all of the real MLPs.")] = 13,
    nodes: Annotated[int, typer.Option(min=1, max=16, help="Of which one serves.")] = 4,
    up: Annotated[str, typer.Option(help="Every uplink, the publisher's too.")] = "20 Mb/s",
    under: Annotated[
        Path, typer.Option(exists=True, file_okay=False, help="Where the homes go.")
    ] = Path("/var/tmp"),
) -> None:
    """Time the whole path, from `publish()` to a reply, with and without overlapping its stages."""
    if len(checkpoints) < 4 or len(os.sched_getaffinity(0)) < 2:
        raise BadInput("this needs at least four checkpoints, and two cores")
    scenario = load(_LINKS, {"nodes": nodes, "up": up, "publisher.up": up})
    check_machine(scenario, libtorrent=False)
    with ExitStack() as cleanup:
        folder = cleanup.enter_context(TemporaryDirectory(prefix="pulse-lab-", dir=under))
        setup = Setup.of(scenario, 0, "reachable", Path(folder), rest_s=0.5)
        path = _Path(setup, layers, checkpoints[0], cleanup)
        trips = [
            path.time(version, checkpoint, overlaps=version % 2 == 1)
            for version, checkpoint in enumerate(checkpoints[1:], 1)
        ]
        # Version 1 is left out: it first touches the publisher's second buffer, and the kernel.
        apart, overlapped = trips[1::2], trips[2::2]
        _show_stages(path.limits(), apart, overlapped)
        print()
        _show_totals(apart, overlapped, 2 * path.core_count)


def _stages_s(trips: list[Trip]) -> list[float]:
    return [median(stage) for stage in zip(*(trip.stages_s for trip in trips), strict=True)]


def _show_stages(limits: list[Limit], apart: list[Trip], overlapped: list[Trip]) -> None:
    rows = [["stage", "alone", "limit", "set by", "alone / limit", "added when overlapped"]]
    for limit, alone_s, added_s in zip(
        limits, _stages_s(apart), _stages_s(overlapped), strict=True
    ):
        times = f"{alone_s:.2f} s", f"{limit.least_s:.2f} s"
        ratio = f"{alone_s / limit.least_s:.2f}"
        rows.append([limit.stage, *times, limit.cause, ratio, f"{added_s:.2f} s"])
    print_table(rows)


def _show_totals(apart: list[Trip], overlapped: list[Trip], core_count: int) -> None:
    rows = [["stages", "to the switch", "/ slowest", "to the reply", "/ slowest", "CPU / cores"]]
    for name, trips in (("one after another", apart), ("overlapped", overlapped)):
        row = [name]
        for end_s in (median(trip.ends_s[stage] for trip in trips) for stage in (-2, -1)):
            row += f"{end_s:.2f} s", f"{end_s / max(_stages_s(apart)):.2f}"
        rows.append([*row, f"{median(trip.cpu_s for trip in trips) / core_count:.2f} s"])
    print_table(rows)


if __name__ == "__main__":
    command.run(app, "python -m sim.lab.whole_path")
