"""The tokens that a grammar allows next. The sampler and the checker both ask here.

llguidance runs in a process of its own, which is started for the first grammar. Each request has a
budget of that process's time. One that overspends ends the process, and is refused. The others lose
nothing, since a new process can follow their tokens from the start.
"""

import itertools
import multiprocessing
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection

import msgspec
import numpy as np
from numpy.typing import NDArray

from pulse_p2p.api.grammars import process
from pulse_p2p.api.grammars.process import Answer, Call, Vocabulary
from pulse_p2p.api.requests import BadField
from pulse_p2p.api.structured import CALL_MARKS, Source
from pulse_p2p.errors import Unavailable

BYTES = Vocabulary("byte", None, None, CALL_MARKS)  # to try a grammar without a model's tokenizer
# A request starts with the most CPU time that it can save up, and earns more with each token.
# A usual mask takes under a millisecond.
_MOST_SAVED_S, _EARNED_S = 2.0, 0.02
_REREAD_S = 0.001  # more for each token that a call must follow
_MAX_ERROR_CHARS = 300

Made = Mapping[int, Sequence[int] | NDArray[np.int64]]  # each choice's tokens so far


class BrokenGrammar(BadField):
    """A choice has a token that its grammar does not allow."""


class _Process:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            child = subprocess.Popen(
                [sys.executable, "-P", process.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the parent
            )
        weakref.finalize(self, _stop, child, self._connection)
        if not self.ask(vocabulary):
            raise Unavailable("llguidance cannot read this version's tokenizer")

    def ask(self, message: Vocabulary | Call) -> Answer | None:
        """None if the process has ended."""
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(message))
            return msgspec.msgpack.decode(self._connection.recv_bytes(), type=Answer)
        except (EOFError, OSError):
            return None


def _stop(child: "subprocess.Popen[bytes]", connection: Connection) -> None:
    connection.close()
    child.kill()
    child.wait()


class Grammars:
    """The grammars of one tokenizer. Its methods block, and may be called from any thread."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary, self._numbers = vocabulary, itertools.count()
        self.lock = threading.Lock()
        self.running: _Process | None = None
        self.ended = deque[int]()  # grammars that the process has yet to be told to forget

    def open(self, source: Source) -> "Grammar":
        """Raises `BadField` if the grammar is not valid, or is too complex."""
        grammar = Grammar(self, source, number := next(self._numbers))
        weakref.finalize(grammar, self.ended.append, number)
        grammar.allowed({0: []})
        return grammar

    def process(self) -> _Process:
        self.running = self.running or _Process(self._vocabulary())
        return self.running


class Grammar:
    """One request's grammar. A choice is named by any number, and its tokens may only grow."""

    def __init__(self, grammars: Grammars, source: Source, number: int) -> None:
        self._grammars, self._source, self._number = grammars, source, number
        self._process: _Process | None = None  # which has followed `_counts`
        self._counts: dict[int, int] = {}
        self._saved_s = _MOST_SAVED_S

    def allowed(self, made: Made) -> NDArray[np.bool_]:
        """For each choice, which token ids may follow those that it has made."""
        param = self._source.param
        with self._grammars.lock:
            if not (answer := self._call(made)):
                self._grammars.running = None
                raise BadField(param, f"the grammar of `{param}` is too complex")
        if answer.error:
            reason = answer.error.partition("\n")[0][:_MAX_ERROR_CHARS]
            raise BadField(param, f"the grammar of `{param}` cannot be used: {reason}")
        earned_s = _EARNED_S * len(made)
        self._saved_s = min(max(self._saved_s - answer.spent_s, 0) + earned_s, _MOST_SAVED_S)
        if len(masks := [mask for mask in answer.masks if mask]) < len(made):
            raise BrokenGrammar(param, "a choice has a token that its grammar does not allow")
        bits = np.frombuffer(b"".join(masks), np.uint8).reshape(len(made), -1)
        return np.unpackbits(bits, axis=1, bitorder="little").view(np.bool_)

    def _call(self, made: Made) -> Answer | None:
        grammars, source = self._grammars, None
        if (running := grammars.process()) is not self._process:
            self._process, self._counts, source = running, {}, self._source[1:]
        new = {n: list(map(int, ids[self._counts.get(n, 0) :])) for n, ids in made.items()}
        self._counts |= {n: len(ids) for n, ids in made.items()}
        saved_s = _MOST_SAVED_S if source else self._saved_s
        budget_s = saved_s + _REREAD_S * sum(map(len, new.values()))
        ended = [grammars.ended.popleft() for _ in range(len(grammars.ended))]
        return running.ask(Call(self._number, source, new, budget_s, ended))
