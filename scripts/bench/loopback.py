"""One base between two processes on loopback, beside libtorrent with the same file.

    python -m scripts.bench.loopback [--size 1GB] [--rounds 3] [--under /dev/shm]

Ours is timed from the joiner's `ready` to its `held`, and libtorrent from its dial to its finish.
Both rates count the model's bytes, although a base crosses the wire in two thirds of them.
The last line times the steps that each end takes for a block, without sockets, files or Python.
"""

import argparse
import shutil
import sys
import timeit
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from pulse_p2p.codec.envelope import unpack
from pulse_p2p.common.formats import digest_of
from pulse_p2p.common.units import parse_bytes, show_bytes
from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import checkout
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.shard import make_header
from pulse_p2p.weights.table import BLOCK_BYTES, Tensor
from sim.lab.namespaces import Process, program
from sim.lab.torrent import write_torrent
from sim.lab.trainer import digest_of_file

PATIENCE_S = 120
TENSOR_WEIGHTS = 1 << 23

Round = tuple[float, float, float]  # seconds: in all, the sender's CPU, the receiver's


def write_model(path: Path, size_bytes: int) -> None:
    count = max(round(size_bytes / 2 / TENSOR_WEIGHTS), 1)
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(make_header(Tensor(f"w{n}", "BF16", (TENSOR_WEIGHTS,)) for n in range(count)))
        for _ in range(count):
            weights = 0.02 * rng.standard_normal(TENSOR_WEIGHTS, np.float32)
            file.write((weights.view(np.uint32) >> 16).astype("<u2").data)


def start(running: ExitStack, logs: Path, *command: object) -> Process:
    return running.enter_context(closing(Process(command, logs, {})))


def ours(model: Path, folder: Path) -> Round:
    node = [sys.executable, "-m", "pulse_p2p", "node", "--json", "--listen", "/ip4/127.0.0.1/tcp/0"]
    with ExitStack() as running:
        sender = start(running, folder / "sender", *node, "--home", model.with_name("publisher"))
        sender.wait_for("held", PATIENCE_S)
        invite, sender_cpu_s = sender.wait_for("ready", PATIENCE_S)["invite"], sender.cpu_s
        receiver = start(
            running, folder / "receiver", *node, "--home", folder / "home", "--join", invite
        )
        began, receiver_cpu_s = receiver.wait_for("ready", PATIENCE_S)["time"], receiver.cpu_s
        seconds = receiver.wait_for("held", PATIENCE_S)["time"] - began
        measured = seconds, sender.cpu_s - sender_cpu_s, receiver.cpu_s - receiver_cpu_s
    home = Home(folder / "home")
    checkout(home, home.require(), folder / model.name)
    return measured


def libtorrent(model: Path, folder: Path) -> Round:
    command = [*program("torrent_peer"), "127.0.0.1:0", "default"]
    with ExitStack() as running:
        sender, receiver = (start(running, folder / name, *command) for name in ("from", "to"))
        for peer, where in ((sender, model.parent), (receiver, folder)):
            peer.order(
                do="add", torrent=str(model.with_name("torrent")), folder=str(where), hold=False
            )
            peer.wait_for("added", PATIENCE_S)
        sender_cpu_s, receiver_cpu_s = sender.cpu_s, receiver.cpu_s
        receiver.order(
            do="dial", peers=[("127.0.0.1", sender.wait_for("ready", PATIENCE_S)["port"])]
        )
        began = receiver.wait_for("dialled", PATIENCE_S)["time"]
        seconds = receiver.wait_for("held", PATIENCE_S)["time"] - began
        receiver.order(do="flush")
        receiver.wait_for("flushed", PATIENCE_S)
        return seconds, sender.cpu_s - sender_cpu_s, receiver.cpu_s - receiver_cpu_s


def bare_steps(envelope: bytes) -> dict[str, float]:
    """CPU-seconds for a GB of the model, at one end."""
    raw, cipher = unpack(envelope, BLOCK_BYTES), ChaCha20Poly1305(bytes(32))
    steps = {
        "decompress": lambda: unpack(envelope, BLOCK_BYTES),
        "hash": lambda: (digest_of(raw.data), digest_of(envelope)),
        "cipher": lambda: cipher.encrypt(bytes(12), envelope, None),
    }
    return {
        name: min(timeit.repeat(step, number=20)) / 20 * 1e9 / BLOCK_BYTES
        for name, step in steps.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=parse_bytes, default="1 GB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--under", default="/dev/shm", help="where the files go")
    options = parser.parse_args()
    with TemporaryDirectory(prefix="pulse-loopback-", dir=options.under) as scratch:
        model, folder = Path(scratch, "model.safetensors"), Path(scratch, "round")
        write_model(model, options.size)
        home = Home.create(model.with_name("publisher"), [])
        base = publish(home, Checkpoint(model), cache=False)
        steps = bare_steps(home.blocks(base).read(0))
        write_torrent(model, model.with_name("torrent"), BLOCK_BYTES, model.name)
        digest = digest_of_file(model)
        print(f"{show_bytes(base.model_bytes)} of BF16; its base is {show_bytes(base.base_bytes)}")
        rounds: dict[str, list[Round]] = {"pulse-p2p": [], "libtorrent": []}
        for _ in range(options.rounds):
            for name, transfer in zip(rounds, (ours, libtorrent), strict=True):
                folder.mkdir()
                rounds[name].append(transfer(model, folder))
                assert digest_of_file(folder / model.name) == digest, f"{name} changed the file"
                shutil.rmtree(folder)
    rates, gigabytes = [], base.model_bytes / 1e9
    for name, measured in rounds.items():
        seconds, sender_s, receiver_s = map(median, zip(*measured, strict=True))
        rates.append(1000 * gigabytes / seconds)
        print(
            f"{name:10}  {rates[-1]:4.0f} MB/s  "
            f"CPU-s/GB {sender_s / gigabytes:.1f} to send, "
            f"{receiver_s / gigabytes:.1f} to receive  "
            f"seconds {' '.join(f'{each[0]:.2f}' for each in measured)}"
        )
    print(f"ratio {rates[0] / rates[1]:.2f}")
    print("CPU-s/GB at each end:", ", ".join(f"{name} {s:.2f}" for name, s in steps.items()))


if __name__ == "__main__":
    main()
