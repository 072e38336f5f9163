"""How the patch from a run's origin grows, and what a joiner with the origin takes from the swarm.

    python -m scripts.bench.make_chain typical --steps 60
    python -m scripts.bench.origin typical [--join-at 12 32 60]

Each joiner is a real node on loopback, with a new home. Its bytes are counted at its sockets.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from pulse_p2p.codec.diff import write_patch
from pulse_p2p.common.units import show_bytes
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.owner.publish import make_spans_without_a_node, publish
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.publishing.origin import name_origin
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.origin import PIN, Pin
from pulse_p2p.store.rebuild import verify
from pulse_p2p.weights.cast import Matched
from pulse_p2p.weights.checkpoint import Checkpoint

LOOPBACK = "/ip4/127.0.0.1/tcp/0"


def origin_patch(origin: Checkpoint, new: Checkpoint) -> tuple[int, float]:
    """The size that the patch would have if `new` were a base, and the CPU-seconds to encode it."""
    with TemporaryDirectory() as folder:
        path, began = Path(folder, "patch"), time.process_time()
        write_patch(path, Matched(origin, new.layout), Matched(new, new.layout))
        return path.stat().st_size, time.process_time() - began


def join(publisher: Home, head: Manifest, *, empty_cache: bool) -> int:
    """The bytes that a new node takes from the publisher's until it holds `head`."""
    seeder = BackgroundNode(publisher.path, Settings(listen=(LOOPBACK,)))
    with closing(seeder), TemporaryDirectory() as folder:
        home, invite = Path(folder, "home"), publisher.invite(publisher.index.get(state.ADDRESSES))
        flags = "--home", str(home), "--join", invite.encode(), "--listen", LOOPBACK, "--json"
        env = os.environ | ({"HF_HUB_CACHE": f"{folder}/cache"} if empty_cache else {})
        command = [sys.executable, "-m", "pulse_p2p", "node", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as node:
            events = map(json.loads, node.stdout or ())
            next(e for e in events if (e["event"], e.get("version")) == ("held", head.version))
            node.terminate()
        verify(joined := Home(home))
        return joined.index.get(state.USAGE).taken_bytes


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("chain", type=Path, help="a folder of checkpoints, from step_000 on")
    parser.add_argument("--origin", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--join-at", type=int, nargs="*", default=[12, 32, 60], metavar="STEP")
    parser.add_argument("--empty-cache", action="store_true", help="joiners download the origin")
    options = parser.parse_args()
    folders = sorted(options.chain.glob("step_*"))[: max(options.join_at) + 1]
    print("step   replayed   from the origin   of the base   CPU-s   joiner   of the base")
    with TemporaryDirectory() as scratch:
        home, previous, replayed_bytes = Home.create(Path(scratch, "home"), []), None, 0
        name_origin(home, options.origin)
        pin = home.index.get(PIN)
        assert isinstance(pin, Pin)
        origin = Checkpoint(Path(pin.folder))
        for step, new in enumerate(map(Checkpoint, folders)):
            head = publish(home, new, step=step, previous=previous, cache=False)
            make_spans_without_a_node(home, head)
            previous = new, head.weights_id
            replayed_bytes += head.patch.size_bytes if head.patch else 0
            if step in options.join_at or step.bit_count() == 1 or head.is_base:
                size_bytes, cpu_s = origin_patch(origin, new)
                line = f"{step:4}{show_bytes(replayed_bytes):>11}{show_bytes(size_bytes):>18}"
                line += f"{size_bytes / head.base_bytes:14.1%}{cpu_s:8.1f}"
                if step in options.join_at:
                    taken_bytes = join(home, head, empty_cache=options.empty_cache)
                    line += f"{show_bytes(taken_bytes):>9}{taken_bytes / head.base_bytes:14.1%}"
                print(
                    line + (f"   a base of {show_bytes(head.base_bytes)}" * head.is_base),
                    flush=True,
                )


if __name__ == "__main__":
    main()
