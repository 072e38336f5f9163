"""The command line, run as users run it, for tests, long checks and benchmarks."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

COMMAND = [sys.executable, "-m", "pulse_p2p"]
LOOPBACK = "/ip4/127.0.0.1/tcp/0"
PATIENCE_S = 90
LONG_PATIENCE_S = 600  # a real model is slow to load on a busy machine
_SLOW_TO_IMPORT = "pulse_p2p.", "transformers.", "tests.", "httpx"


def cli(*arguments, **options):
    """Run a command that must succeed, and return its stdout."""
    done = run(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def refusal(*arguments, **options):
    """Run a command that must fail with one line, and return that line."""
    done = run(*arguments, **options)
    assert done.returncode != 0, done.stdout
    assert len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr.strip()


def run(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, **options)


def eventually(condition, patience_s=PATIENCE_S):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


class NodeProcess:
    """A long-running command on loopback, with its JSON events."""

    patience_s = PATIENCE_S

    def __init__(self, home, *arguments, command="node", listen=LOOPBACK, **options):
        self.home, self.events = home, []
        self.log = home.with_name(f"{home.name}.log")
        flags = [command, "--home", home, "--listen", listen, "--json", *arguments]
        lines = self._start(list(map(str, flags)), **options)
        threading.Thread(target=self._read, args=[lines], daemon=True).start()

    def _start(self, flags, **options):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*COMMAND, *flags], stdout=subprocess.PIPE, stderr=log, **options
            )
        return self.process.stdout

    def _read(self, lines):
        with lines:
            for line in lines:
                self.events.append(json.loads(line))

    def is_alive(self):
        return self.process.poll() is None

    def find(self, event, **facts):
        """The first such event so far. Without one, the command must still be running."""
        wanted = {"event": event, **facts}.items()
        match = next((each for each in self.events if wanted <= each.items()), None)
        assert match or self.is_alive(), self.log.read_text()
        return match

    def wait_for(self, event, patience_s=None, **facts):
        return eventually(lambda: self.find(event, **facts), patience_s or self.patience_s)

    @property
    def invite(self):
        return self.wait_for("ready")["invite"]

    @property
    def url(self):
        return self.wait_for("api")["url"]

    def kill(self):
        self.process.kill()
        self.process.wait()

    close = kill


class Forked(NodeProcess):
    """A command that starts in a second, as it is forked from a process that has imported torch."""

    patience_s = LONG_PATIENCE_S

    def _start(self, flags):
        context = multiprocessing.get_context("forkserver")
        loaded = [name for name in sys.modules if name.startswith(_SLOW_TO_IMPORT)]
        context.set_forkserver_preload([*loaded, "tests.preloaded"])
        reader, writer = context.Pipe(duplex=False)
        with reader, writer:
            self.process = context.Process(target=_execute, args=(flags, writer, self.log))
            self.process.start()
            return os.fdopen(os.dup(reader.fileno()))

    def is_alive(self):
        return self.process.is_alive()

    def kill(self):
        self.process.kill()
        self.process.join()
        self.process.close()

    close = kill


def _execute(flags, output, log):
    from pulse_p2p.cli import execute

    sys.stdout, sys.stderr = os.fdopen(output.fileno(), "w", 1), log.open("a", buffering=1)
    sys.exit(execute(flags))


@contextmanager
def serving(checkpoint, *arguments, **options):
    """`serve`, ready to answer, on the home of a new run whose version 0 is `checkpoint`."""
    with tempfile.TemporaryDirectory() as root:
        cli("init", "--home", home := Path(root, "home"))
        cli("publish", checkpoint, "--home", home)
        server = NodeProcess(home, "--port", 0, *arguments, command="serve", **options)
        with closing(server):
            server.wait_for("serving", LONG_PATIENCE_S)
            yield server
