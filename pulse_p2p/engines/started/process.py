"""Runs a program that, with all its children, cannot outlive this process. Tells why it ended.

They run in a process group that is led by a shell, which only waits for its input to end. We hold
the other end of that pipe, so it ends however we die, and the shell then ends the group.
"""

import os
import re
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from pulse_p2p.errors import printable

GRACE_S = 5  # between SIGTERM and SIGKILL
WATCH_S = 1.0
_KEEPER = "trap '' HUP TERM; read _; kill -TERM 0; sleep {}; kill -KILL 0"
_MAX_LOG_BYTES = 10_000_000  # the log then starts afresh
_LAST_LINES = 1000  # each of an engine's processes prints a long traceback
_MAX_CAUSE_CHARS = 400
_PERHAPS = "perhaps for lack of memory"

# Python's last line of a traceback, pydantic's line under that, and argparse's refusal.
_CAUSE = re.compile(
    r"(?:^|[\])] +)[\w.]*?(\w*(?:Error|Exception): .+)|Value error, (.+?) \[type=|: error: (.+)"
)
# When one of vLLM's processes fails, each of those that wait for it adds one of these.
_ECHO = re.compile(r"root cause|EngineDeadError|WARNING ")


class Process:
    """Its output is added to the file `log`."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.lines = deque[str](maxlen=_LAST_LINES)  # complete once it has been closed
        self._was_broken = False
        with ExitStack() as if_it_fails:
            file = if_it_fails.enter_context(log.open("ab", buffering=0))
            self._keeper = subprocess.Popen(
                ["/bin/sh", "-c", _KEEPER.format(GRACE_S)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
            if_it_fails.enter_context(self._keeper)
            if_it_fails.callback(self._keeper.kill)
            self._child = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=self._keeper.pid,
            )
            if_it_fails.pop_all()
        self._copier = threading.Thread(target=self._copy, args=[file], daemon=True)
        self._copier.start()

    def wait(self, timeout_s: float = 0.0) -> int | None:
        """Its exit status, or None while it runs."""
        with suppress(subprocess.TimeoutExpired):
            return self._child.wait(timeout_s)
        return None

    @property
    def is_over(self) -> bool:
        return self._was_broken or self.wait() is not None

    def end_if(self, is_broken: Callable[[], bool]) -> None:
        """Keep asking in a thread, so that whoever waits for a broken program is set free."""

        def watch() -> None:
            assert self._keeper.stdin
            while not self.is_over:
                if is_broken() and self.wait() is None:
                    self._was_broken = True
                    self._keeper.stdin.close()
                time.sleep(WATCH_S)

        threading.Thread(target=watch, daemon=True).start()

    def close(self) -> None:
        """Ask the whole group to end, and kill what is left of it."""
        assert self._keeper.stdin
        if self._keeper.returncode is not None:
            return
        self._keeper.stdin.close()
        self._copier.join(GRACE_S)  # the output ends when the last of them has gone
        with suppress(ProcessLookupError, PermissionError):  # macOS's word for an empty group
            os.killpg(self._keeper.pid, signal.SIGKILL)
        self._keeper.wait()
        self._child.wait()
        self._copier.join(GRACE_S)

    def cause(self) -> str:
        """Why it ended, in one line. Call this once it `is_over`, since it stops the children."""
        self.close()
        if self._was_broken:
            return _cause_in(self.lines.copy()) or f"one of its processes died, {_PERHAPS}"
        if (status := self._child.returncode) < 0:
            hint = f", {_PERHAPS}" if -status == signal.SIGKILL else ""
            return f"it was ended by signal {-status}{hint}"
        return _cause_in(self.lines.copy()) or f"it exited with status {status}"

    def _copy(self, file: IO[bytes]) -> None:
        assert self._child.stdout
        with file, self._child.stdout as output:
            for line in output:
                self.lines.append(line.decode(errors="replace").rstrip())
                with suppress(OSError):  # a full disk must not block the program
                    if file.tell() > _MAX_LOG_BYTES:
                        file.truncate(0)
                    file.write(line)


def _cause_in(lines: Iterable[str]) -> str | None:
    found = [each for line in lines if not _ECHO.search(line) and (each := _CAUSE.search(line))]
    return printable(next(filter(None, found[-1].groups()))[:_MAX_CAUSE_CHARS]) if found else None
