"""A `Verifier` in a process of its own, for a gateway that runs inside a trainer.

Building a model changes settings of the whole process for a moment, such as torch's default dtype,
and under DeepSpeed's ZeRO-3 it waits for ranks that never come. Checks also hold the interpreter's
lock, and may run out of memory or hang. None of that may reach the trainer.

A check may take hours, so it has no deadline as a whole. The process sends an empty frame after
each step of its work, and is ended if it has sent nothing for far longer than a step takes.
"""

import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from pulse_p2p.api.backend import Event
from pulse_p2p.api.requests import Chat, Completion
from pulse_p2p.errors import PulseError, Unavailable, describe
from pulse_p2p.rollouts.core.verdicts import Reply, Verdict

# The longest step is to load the model from a slow disk, or for a CPU to read a slice of tokens.
_PATIENCE_S, _SLOWEST_BYTES_PER_S = 300.0, 20e6
_DYING_S = 10.0  # a process that is stuck in a device's driver may never end
_LENGTH_BYTES = 8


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
        self._patience_s = _PATIENCE_S
        self._start()
        if devices:  # a wrong name is refused at once
            self._call(_Call(self._settings, "open"))

    def fit(self, model_bytes: int) -> None:
        self._call(_Call(self._settings, "fit", model_bytes))
        self._patience_s = _PATIENCE_S + model_bytes / _SLOWEST_BYTES_PER_S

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
        self._pipe, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,  # it closes when we die, however that happens
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the trainer, which then ends this
            )
        self._stop = weakref.finalize(self, _end, self._process, self._pipe, os.getpid())

    def _call(self, call: _Call) -> list[Verdict | str]:
        with self._starting:
            if self._is_closed:
                raise Unavailable("the checker has been closed")
            if not self._stop.alive:
                self._start()
        try:
            self._pipe.settimeout(self._patience_s)
            _send(self._pipe, msgspec.msgpack.encode(call))
            while not (frame := _receive(self._pipe)):
                pass
            answer: _Answer = msgspec.msgpack.decode(frame, type=_Answer)
        except TimeoutError:
            self._stop()
            answer = f"the checker did nothing for {self._patience_s:.0f} s, so it was restarted"
        except (EOFError, OSError):
            self._stop()
            answer = "the checker's process has ended, perhaps for lack of memory"
        if isinstance(answer, str):
            raise Unavailable(answer)
        return answer


def _send(pipe: socket.socket, frame: bytes) -> None:
    pipe.sendall(len(frame).to_bytes(_LENGTH_BYTES) + frame)


def _receive(pipe: socket.socket) -> bytearray:
    return _read(pipe, int.from_bytes(_read(pipe, _LENGTH_BYTES)))


def _read(pipe: socket.socket, size_bytes: int) -> bytearray:
    unread = memoryview(data := bytearray(size_bytes))
    while unread:
        if not (count := pipe.recv_into(unread)):
            raise EOFError
        unread = unread[count:]
    return data


def _end(process: "subprocess.Popen[bytes]", pipe: socket.socket, owner: int) -> None:
    if os.getpid() == owner:  # and not one of a data loader's forks
        process.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(_DYING_S)
        assert process.stdin
        process.stdin.close()
        pipe.close()


def _exit_with_the_gateway() -> None:
    """A check can take minutes, and would hold its memory all that time for nobody."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def _serve(pipe: socket.socket) -> None:
    import transformers

    from pulse_p2p.rollouts.checks.verifier import Verifier

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    on_step = partial(_send, pipe, b"")
    verifier_of = cache(lambda home, devices, lag: Verifier(Path(home), devices, lag, on_step))
    while True:
        call = msgspec.msgpack.decode(_receive(pipe), type=_Call)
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
        _send(pipe, msgspec.msgpack.encode(answer))


if __name__ == "__main__":
    threading.Thread(target=_exit_with_the_gateway, daemon=True).start()
    with suppress(EOFError, ConnectionError):  # the gateway has gone
        _serve(socket.socket(fileno=int(sys.argv[1])))
