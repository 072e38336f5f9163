"""What spans save and what they cost, on a real chain of checkpoints.

python -m scripts.bench.make_chain typical --steps 60
python -m scripts.bench.spans costs typical    # sizes, and the publisher's CPU and disk
python -m scripts.bench.spans nodes typical    # real nodes that were away, and a slow one
python -m scripts.bench.spans links            # simulated swarms with slow links
"""

import json
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from pulse_p2p.owner.publish import make_spans_without_a_node, publish
from pulse_p2p.protocols.policy.strides import STRIDES
from pulse_p2p.sim import swarm
from pulse_p2p.sim.scenario import parse
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.weights.checkpoint import Checkpoint
from tests.processes import NodeProcess, cli

AWAY = 16
FIRST_STEP = 12  # the first steps of a run change more weights than the rest
STEP_S = 4.0
SHARE = 0.7  # of the rate that every version needs


def patch_bytes(home: Home, start: int, end: int) -> int:
    return sum(home.ledger.line[version].patch.size_bytes for version in range(start + 1, end + 1))


def costs(home: Home, chain: list[Path]) -> None:
    publish_s = spans_s = 0.0
    for folder in chain:
        began = time.process_time()
        manifest = publish(home, Checkpoint(folder))
        published = time.process_time()
        make_spans_without_a_node(home, manifest)
        if manifest.version:
            publish_s += published - began
            spans_s += time.process_time() - published
    for stride in STRIDES:
        spans = [span for span in home.spans.values() if span.version - span.start == stride]
        shares = [s.patch.size_bytes / patch_bytes(home, s.start, s.version) for s in spans]
        if shares:
            print(
                f"{len(spans)} spans of {stride}: {statistics.median(shares):.2f} of their patches"
            )
    disk_share = sum(s.patch.size_bytes for s in home.spans.values())
    disk_share /= patch_bytes(home, 0, len(chain) - 1)
    print(f"all spans take {disk_share:.1f} times the disk of the patches")
    print(f"making them takes {spans_s / publish_s:.1f} times the CPU of publishing those versions")


def nodes(home: Home, chain: list[Path], stack: ExitStack) -> None:
    def start(name: str, *arguments: object) -> NodeProcess:
        stack.callback((node := NodeProcess(home.path.with_name(name), *arguments)).kill)
        return node

    def stop_at(node: NodeProcess, version: int) -> int:
        """Returns all that the node has ever taken, headers included."""
        node.wait_for("held", version=version)
        node.process.terminate()
        node.process.wait()
        return Home(node.home).index.get(state.USAGE).taken_bytes

    publish(home, Checkpoint(chain[0]))
    invite = start(home.path.name).invite
    leaving = {version: start(f"away-{version}", "--join", invite) for version in range(4)}
    stop_at(start("slow", "--join", invite), 0)
    taken = {0: stop_at(leaving[0], 0)}
    for version, folder in enumerate(chain[1 : AWAY + 4], 1):
        publish(home, Checkpoint(folder))
        time.sleep(STEP_S)
        if version in leaving:
            taken[version] = stop_at(leaving[version], version)
        if (left_at := version - AWAY) in leaving:
            time.sleep(2 * STEP_S)
            share = stop_at(start(f"away-{left_at}"), version) - taken[left_at]
            share /= patch_bytes(home, left_at, version)
            print(f"from version {left_at} to {version}: {share:.3f} of the patches", flush=True)

    stop_at(start("slow"), version)
    cap = SHARE * patch_bytes(home, version - 4, version) / (4 * STEP_S)
    slow, lags, due = start("slow", "--max-down", f"{cap:.0f} B/s"), [], time.monotonic()
    for folder in chain[AWAY + 4 :]:
        time.sleep(max((due := due + STEP_S) - time.monotonic(), 0))
        version = publish(home, Checkpoint(folder)).version
        lags.append(version - Home(slow.home).newest_held().version)
    print(f"at {SHARE} of the rate needed, the lag at each version was {lags}")
    print(json.loads(cli("status", "--home", slow.home, "--json"))["activity"])


def links() -> None:
    """Two of eight nodes have a slow downlink, which nothing tells them of."""
    step_s, patch_bytes, versions, part = 10, 200_000, 144, 36
    lines = [
        {"up": "2 Mb/s", "down": "4 Mb/s", "share": "75%"},
        {"up": "2 Mb/s", "down": f"{SHARE * patch_bytes / step_s:.0f} B/s", "share": "25%"},
    ]
    keys = {"nodes": 8, "lines": lines, "publisher": {"up": "10 Mb/s", "down": "10 Mb/s"}}
    keys |= {"patch": f"{patch_bytes} B", "versions": versions, "interval": f"{step_s} s"}
    traces = swarm.run(parse(keys | {"rtt": "50 ms"}), 0)
    slow = [t for t in traces if t.member.down_bytes_per_s < patch_bytes / step_s]
    waits = [
        max(trace.completed_at[version] / step_s - version + 1 for trace in slow)
        for version in range(1, versions + 1)
    ]
    worst = [f"{max(waits[first : first + part]):.0f}" for first in range(0, versions, part)]
    print(f"at {SHARE} of the rate, the worst lag in each {part} versions:", *worst, flush=True)


def main() -> None:
    match sys.argv[1:]:
        case ["links"]:
            links()
        case ["costs" | "nodes" as part, folder]:
            chain = sorted(Path(folder).glob("step_*"))[FIRST_STEP:]
            with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
                home = Home.create(Path(root) / "publisher", [])
                home.index.set(state.KEEP_ALL(True))
                costs(home, chain) if part == "costs" else nodes(home, chain, stack)
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
