"""Network namespaces and processes that cannot outlive the lab.

A namespace here has no name, only a file that the lab keeps open, and each process asks the kernel
to kill it when the lab ends. So even after `kill -9` there is nothing to clean up.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

from pulse_p2p.errors import Unavailable

T = TypeVar("T")
Event = dict[str, Any]

_POLL_S = 0.1  # events carry their own times, so this costs no precision
_PLAIN = "address 02:00:00:00:00:01 arp off"  # with one address for all, no link needs ARP


def program(name: str) -> list[str]:
    """The command for a script in `programs`."""
    return [sys.executable, str(Path(__file__).with_name("programs") / f"{name}.py")]


def wait_until(
    condition: Callable[[], T | None], patience_s: float, what: str, poll_s: float = _POLL_S
) -> T:
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise Unavailable(f"gave up after waiting {patience_s:.0f} s for {what}")
        time.sleep(poll_s)
    return value


class Namespace:
    def __init__(self, cleanup: ExitStack) -> None:
        pipe = subprocess.PIPE
        command = ["unshare", "--net", "sh", "-c", "echo; read _"]
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as maker:
            assert maker.stdout and maker.stderr
            if not maker.stdout.readline():
                raise Unavailable(f"cannot make a network namespace: {maker.stderr.read().strip()}")
            handle = os.open(f"/proc/{maker.pid}/ns/net", os.O_RDONLY)
        cleanup.callback(os.close, handle)
        self.path = f"/proc/{os.getpid()}/fd/{handle}"
        self.enter = ["nsenter", f"--net={self.path}"]

    def run(self, *command: str, stdin: str = "") -> str:
        done = subprocess.run([*self.enter, *command], input=stdin, capture_output=True, text=True)
        if done.returncode:
            raise Unavailable(f"{command[0]} failed: {' '.join(done.stderr.split())}")
        return done.stdout

    def batch(self, tool: str, *lines: str) -> None:
        """Run several commands of `ip` or `tc`."""
        self.run(tool, "-batch", "-", stdin="\n".join(lines))

    def set(self, ipv4_settings: Mapping[str, object]) -> None:
        writes = (f"echo {v} > /proc/sys/net/ipv4/{k}" for k, v in ipv4_settings.items())
        self.run("sh", "-ec", "\n".join(writes))

    def cable(self, device: str, far: "Namespace", far_device: str) -> None:
        peer = f"peer name {far_device} {_PLAIN} netns {far.path}"
        self.batch("ip", f"link add {device} {_PLAIN} type veth {peer}", f"link set {device} up")
        far.batch("ip", f"link set {far_device} up")

    def start(
        self, cleanup: ExitStack, logs: Path, command: Sequence[object], **variables: str
    ) -> "Process":
        return cleanup.enter_context(closing(Process([*self.enter, *command], logs, variables)))


class Process:
    """A program that prints JSON events, one a line, and may take orders in the same form."""

    def __init__(self, command: Sequence[object], logs: Path, variables: Mapping[str, str]) -> None:
        self.name = logs.name
        self._errors, output = logs.with_suffix(".log"), logs.with_suffix(".jsonl")
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PULSE_P2P_")}
        with output.open("w") as stdout, self._errors.open("w") as stderr:
            self._child = subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                env=inherited | dict(variables),
                process_group=0,  # Ctrl-C is for the lab, which then ends this
            )
        self._output = output.open()
        self._torn = ""
        self._events: list[Event] = []

    @property
    def cpu_s(self) -> float:
        fields = Path(f"/proc/{self._child.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def order(self, **order: object) -> None:
        assert self._child.stdin
        os.write(self._child.stdin.fileno(), json.dumps(order).encode() + b"\n")

    def events(self) -> list[Event]:
        if (status := self._child.poll()) is not None:
            last_line = self._errors.read_text().strip().rpartition("\n")[2]
            raise Unavailable(f"{self.name} stopped with status {status}: {last_line}")
        *lines, self._torn = (self._torn + self._output.read()).split("\n")
        self._events += map(json.loads, lines)
        return self._events

    def find(self, event: str, **facts: object) -> Event | None:
        wanted = {"event": event, **facts}.items()
        return next((each for each in self.events() if wanted <= each.items()), None)

    def wait_for(self, event: str, patience_s: float, **facts: object) -> Event:
        what = f"{self.name} to say {event!r}"
        return wait_until(lambda: self.find(event, **facts), patience_s, what)

    def kill(self) -> None:
        self._child.kill()

    def close(self) -> None:
        with self._child, self._output:
            self.kill()
