"""Servers for the long checks and benchmarks, on top of tests/processes.py."""

import json
import multiprocessing
import os
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from pulse_p2p.cli import execute
from tests.processes import LOOPBACK, NodeProcess, cli, eventually

PATIENCE_S = 600  # a real model is slow to load on a busy machine
_SLOW_TO_IMPORT = "pulse_p2p.", "transformers.", "tests.", "httpx"


@contextmanager
def serving(checkpoint: Path, *arguments: object, release: Path | None = None):
    """`serve`, ready to answer, on the home of a new run whose version 0 is `checkpoint`."""
    options = {"cwd": release, "env": os.environ | {"PYTHONPATH": str(release)}} if release else {}
    with tempfile.TemporaryDirectory() as root:
        home, flags = Path(root, "home"), ("--port", 0, *arguments)
        cli("init", "--home", home, **options)
        cli("publish", checkpoint.absolute(), "--home", home, **options)
        with closing(NodeProcess(home, *flags, command="serve", **options)) as server:
            server.wait_for("serving", PATIENCE_S)
            yield server


class Forked:
    """A command that starts in a second, as it is forked from a process that has imported torch."""

    def __init__(
        self, home: Path, command: str, *arguments: object, listen: str = LOOPBACK
    ) -> None:
        self.home, self.log = home, home.with_suffix(".log")
        self._output = home.with_suffix(".jsonl")
        self._output.write_text("")
        flags = [command, "--home", home, "--listen", listen, "--json", *arguments]
        context = multiprocessing.get_context("forkserver")
        loaded = [name for name in sys.modules if name.startswith(_SLOW_TO_IMPORT)]
        context.set_forkserver_preload([*loaded, "scripts.check.preloaded"])
        self.process = context.Process(
            target=_execute, args=(list(map(str, flags)), self._output, self.log)
        )
        self.process.start()

    def find(self, event: str, **facts: object) -> dict | None:
        assert self.process.is_alive(), self.log.read_text()
        wanted = {"event": event, **facts}.items()
        with self._output.open() as lines:
            events = (json.loads(line) for line in lines if line.endswith("\n"))
            return next((each for each in events if wanted <= each.items()), None)

    def wait_for(self, event: str, **facts: object) -> dict:
        return eventually(lambda: self.find(event, **facts), PATIENCE_S)

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.process.close()


def _execute(flags: list[str], output: Path, log: Path) -> None:
    sys.stdout, sys.stderr = output.open("w", buffering=1), log.open("a", buffering=1)
    sys.exit(execute(flags))
