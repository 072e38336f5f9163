"""A `Verifier` in a process of its own, for a gateway that runs inside a trainer.

Building a model changes settings of the whole process for a moment, such as torch's default dtype,
and under DeepSpeed's ZeRO-3 it waits for ranks that never come. Checks also hold the interpreter's
lock, and may run out of memory. None of that may reach the trainer.
"""

import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from pulse_p2p.api.backend import Event
from pulse_p2p.api.requests import Chat, Completion
from pulse_p2p.errors import PulseError, Unavailable, describe
from pulse_p2p.rollouts.core.verdicts import Reply, Verdict


class _Call(Struct):
    settings: tuple[str, tuple[str, ...], int]  # the arguments of `Verifier`
    method: Literal["open", "fit", "follow", "check"]
    model_bytes: int = 0
    replies: list[tuple[str, Completion | Chat, list[Event], bool]] = []


_Answer = list[Verdict | str] | str  # a string says what went wrong


class VerifierProcess:
    """It has the methods of `Verifier`. If the process dies, the next call starts another."""

    def __init__(self, home: Path, devices: Sequence[str], max_lag: int) -> None:
        self._settings = str(home), tuple(devices), max_lag
        self._is_closed, self._starting = False, threading.Lock()
        self._start()
        if devices:  # a wrong name is refused at once
            self._call(_Call(self._settings, "open"))

    def fit(self, model_bytes: int) -> None:
        self._call(_Call(self._settings, "fit", model_bytes))

    def follow(self) -> None:
        self._call(_Call(self._settings, "follow"))

    def check(self, replies: Sequence[Reply]) -> list[Verdict | PulseError]:
        """Raises if the whole batch fails, so that the caller can try each reply alone."""
        sent: Any = replies
        found = self._call(_Call(self._settings, "check", replies=sent))
        return [Unavailable(each) if isinstance(each, str) else each for each in found]

    def close(self) -> None:
        """Any thread may call it. A call that is under way then fails, as do all later ones."""
        with self._starting:
            self._is_closed = True
            self._stop()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,  # it closes when we die, however that happens
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the trainer, which then ends this
            )
        self._stop = weakref.finalize(self, _end, self._process, os.getpid())

    def _call(self, call: _Call) -> list[Verdict | str]:
        with self._starting:
            if self._is_closed:
                raise Unavailable("the checker has been closed")
            if not self._stop.alive:
                self._start()
        try:
            self._pipe.send_bytes(msgspec.msgpack.encode(call))
            answer: _Answer = msgspec.msgpack.decode(self._pipe.recv_bytes(), type=_Answer)
        except (EOFError, OSError):
            self._stop()
            answer = "the checker's process has ended, perhaps for lack of memory"
        if isinstance(answer, str):
            raise Unavailable(answer)
        return answer


def _end(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if os.getpid() == owner:  # and not one of a data loader's forks
        with process:  # this closes its pipe, and waits for it
            process.kill()


def _exit_with_the_gateway() -> None:
    """A check can take minutes, and would hold its memory all that time for nobody."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _serve(pipe: Connection) -> None:
    import transformers

    from pulse_p2p.rollouts.checks.verifier import Verifier

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    verifier_of = cache(lambda home, devices, max_lag: Verifier(Path(home), devices, max_lag))
    while True:
        call = msgspec.msgpack.decode(pipe.recv_bytes(), type=_Call)
        answer: _Answer = []
        try:
            verifier = verifier_of(*call.settings)
            if call.method == "fit":
                verifier.fit(call.model_bytes)
            elif call.method == "follow":
                verifier.follow()
            elif call.method == "check":
                found = verifier.check([Reply(*each) for each in call.replies])
                answer = [each if isinstance(each, Verdict) else describe(each) for each in found]
        except Exception as error:  # a volunteer's reply must not wipe what we know of it
            answer = describe(error)
        pipe.send_bytes(msgspec.msgpack.encode(answer))


if __name__ == "__main__":
    threading.Thread(target=_exit_with_the_gateway, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the gateway has gone
        _serve(Connection(int(sys.argv[1])))
