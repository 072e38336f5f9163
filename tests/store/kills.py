"""One run whose commands are killed over and over. Also the program that starts those commands.

Importing takes far longer than any job on a small model. So a launcher imports once and forks for
each command, and every kill lands in the work itself.
"""

import json
import os
import random
import re
import select
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from pulse_p2p.common.disk import locked
from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import open_version
from pulse_p2p.weights.snapshot import hash_blocks
from tests.checkpoints import contents
from tests.processes import LOOPBACK, PATIENCE_S, NodeProcess
from tests.runs import Run
from tests.store.homes import assert_sound


def launch(arguments, until, kill_after_s):
    """Fork the command line. Kill it `kill_after_s` from its start, or once it matches `until`."""
    from pulse_p2p.cli import main

    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.dup2(writer, 1)
        sys.argv[1:] = arguments
        main()
    os.close(writer)
    began, printed = time.monotonic(), ""
    while not re.search(until, printed) and (left_s := began + kill_after_s - time.monotonic()) > 0:
        if select.select([reader], [], [], left_s)[0]:
            printed += (piece := os.read(reader, 1 << 16).decode())
            if not piece:
                break
    took_s = time.monotonic() - began
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    with open(reader) as rest:  # noqa: PTH123
        return printed + rest.read(), took_s


class Trial:
    def __init__(self, root, seed):
        self.run, self.rng = Run(root, weights=300_000), random.Random(seed)
        self.follower, self.out, self.served = root / "follower", root / "out", root / "served"
        self.kills, self.signed, self._usual_s = Counter(), {}, {}
        self.patient = True

    def __enter__(self):
        self.run.publish(2)
        self.publisher = NodeProcess(self.run.path)
        self.launcher = subprocess.Popen(
            [sys.executable, "-m", __name__, self.run.path],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        return self

    def __exit__(self, *_):
        self.publisher.kill()
        self.launcher.communicate()

    def run_for(self, kills):
        jobs = [self.publish, self.node, self.checkout, self.gc]
        for job in jobs:  # to time each
            job()
        self.patient = False
        while self.kills.total() < kills:
            min(jobs, key=lambda job: self.kills[job.__name__])()
        self.patient = True
        for job in jobs:  # each still works
            job()

    def command(self, *arguments, until):
        """What the command printed. Whether it finished shows in that."""
        job = arguments[0]
        wait_s = PATIENCE_S if self.patient else self.rng.uniform(0, self._usual_s[job])
        print(json.dumps([list(map(str, arguments)), until, wait_s]), file=self.launcher.stdin)
        self.launcher.stdin.flush()
        printed, took_s = json.loads(self.launcher.stdout.readline())
        if re.search(until, printed):
            self._usual_s[job] = 1.1 * took_s
        else:
            assert not self.patient and took_s >= wait_s, f"{job} failed by itself"
            self._usual_s[job] *= 1.1  # so that kills keep reaching the job's last writes
            self.kills[job] += 1
        return printed

    def publish(self):
        folder, version = self.run.next_checkpoint(), max(self.run.folders) + 1
        flags = ["--home", self.run.path, "--base-every", 3]
        printed = self.command("publish", folder, *flags, until=f"version {version} ")
        if printed or Home(self.run.path).ledger.head.version == version:
            self.run.folders[version] = folder
        self.check(self.run.path, max(self.run.folders))

    def node(self):
        newest = self.run.publish(base_every=2).version
        if self.rng.random() < 0.2:  # so that whole bases are downloaded too
            shutil.rmtree(self.follower, ignore_errors=True)
        flags = ["--home", self.follower, "--join", self.publisher.invite, "--out", self.served]
        done = f'"serving", "time": [0-9.]+, "version": {newest},'
        printed = self.command("node", *flags, "--listen", LOOPBACK, "--json", until=done)
        if Home.has_run(self.follower):
            held = map(int, re.findall(r'"held", "time": [0-9.]+, "version": (\d+),', printed))
            self.check(self.follower, max(held, default=-1))
        if (current := self.served / "current").is_symlink():
            version = int(current.readlink().name[1:7])
            assert contents(current) == contents(self.run.folders[version])

    def checkout(self):
        shutil.rmtree(self.out, ignore_errors=True)
        printed = self.command("checkout", "--home", self.run.path, "-o", self.out, until="version")
        if printed or self.out.exists():
            assert contents(self.out) == contents(self.run.folders[max(self.run.folders)])

    def gc(self):
        Home(self.run.path).index.set(state.KEEP_ALL(True))  # or publishing would prune first
        newest = self.run.publish(2, base_every=1).version
        self.command("gc", "--home", self.run.path, "--no-keep-all", until="freed")
        Home(self.run.path).index.set(state.KEEP_ALL(False))
        self.check(self.run.path, newest)

    def check(self, path, acknowledged):
        with locked(path / "publish.lock"):  # the publisher's node must not prune meanwhile
            home = Home(path)
            for version, manifest in home.ledger.line.items():
                assert self.signed.setdefault(version, manifest) == manifest
            assert max(home.held(), default=-1) >= acknowledged
            assert_sound(home, self.run.folders)


if __name__ == "__main__":
    warm = Home(Path(sys.argv[1]))
    hash_blocks(open_version(warm, warm.require()))  # loads the kernels
    del warm  # an SQLite connection must not cross a fork
    for request in sys.stdin:
        print(json.dumps(launch(*json.loads(request))), flush=True)
