"""The command line, run as users run it."""

import json
import subprocess
import sys
import threading
import time

COMMAND = [sys.executable, "-m", "pulse_p2p"]
LOOPBACK = "/ip4/127.0.0.1/tcp/0"
PATIENCE_S = 90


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

    def __init__(self, home, *arguments, command="node", listen=LOOPBACK, **options):
        self.home, self.events = home, []
        self.log = home.with_name(f"{home.name}.log")
        flags = [command, "--home", home, "--listen", listen, "--json", *arguments]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*COMMAND, *map(str, flags)], stdout=subprocess.PIPE, stderr=log, **options
            )
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.events.append(json.loads(line))

    def wait_for(self, event, patience_s=PATIENCE_S, **facts):
        def found():
            wanted = {"event": event, **facts}.items()
            match = next((e for e in self.events if wanted <= e.items()), None)
            assert match or self.process.poll() is None, self.log.read_text()
            return match

        return eventually(found, patience_s)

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
