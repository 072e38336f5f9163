"""Tells whoever started a node what it is doing: one live line on a terminal, or else a log."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_p2p.cli.output import start_logging
from pulse_p2p.errors import PulseError, printable
from pulse_p2p.observe.glance import Glance, glance
from pulse_p2p.observe.health import Observer

if TYPE_CHECKING:
    from rich.live import Live

log = logging.getLogger(__name__)

_DRAW_S, _LOOK_S = 1.0, 5.0  # between looks at the home, with a live line and without
_CPU_SHARE = 0.01  # at most; a publisher's summary judges its whole fleet
_REPEAT_S = {"ok": 600.0, "note": 60.0, "problem": 60.0}  # between log lines on one state
_COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}


class Journal:
    """Logs each new state, and now and then the figures that have changed within one."""

    def __init__(self) -> None:
        self._said: Glance | None = None
        self._said_at = 0.0

    def note(self, now: Glance, at: float) -> None:
        said, is_due = self._said, at >= self._said_at + _REPEAT_S[now.tone]
        if not said or now.state != said.state or (is_due and now != said):
            self._said, self._said_at = now, at
            log.info("%s; %s", printable(now.doing.rstrip(".")), now.given)


@contextmanager
def narrating(home: Path, *, may_draw: bool) -> Iterator[None]:
    with ExitStack() as stack:
        journal = Journal()
        if may_draw and sys.stderr.isatty() and (live := _live_line()):
            stack.callback(start_logging)
            stack.enter_context(live)
            start_logging()  # to the stream that prints above the live line
            show, every_s = _drawing(live), _DRAW_S
        else:
            show, every_s = lambda now: journal.note(now, time.monotonic()), _LOOK_S
        stop = threading.Event()
        thread = threading.Thread(target=_watch, args=[home, show, every_s, stop], daemon=True)
        thread.start()
        stack.callback(thread.join, _DRAW_S)
        stack.callback(stop.set)
        yield


def _watch(
    home: Path, show: Callable[[Glance], None], every_s: float, stop: threading.Event
) -> None:
    observer, took_s = Observer(home), 0.0
    while not stop.wait(max(every_s, min(took_s / _CPU_SHARE, 2 * _LOOK_S))):
        began = time.thread_time()
        with suppress(PulseError, OSError):
            show(glance(observer.summary()))
        took_s = time.thread_time() - began


def _live_line() -> "Live | None":
    from rich.console import Console
    from rich.live import Live

    # A soft wrap leaves an invite in one piece, and a peer's text is never markup.
    console = Console(stderr=True, soft_wrap=True, markup=False, emoji=False, highlight=False)
    options = {"auto_refresh": False, "transient": True, "redirect_stdout": sys.stdout.isatty()}
    return Live(console=console, **options) if console.is_interactive else None  # type: ignore[arg-type]


def _drawing(live: "Live") -> Callable[[Glance], None]:
    """A problem is logged too, since its remedy would not fit the line."""
    from rich.text import Text

    problems = Journal()

    def draw(now: Glance) -> None:
        nonlocal problems
        if now.tone == "problem":
            problems.note(now, 0)
        else:
            problems = Journal()
        line = Text(printable(now.doing.rstrip(".")), _COLOURS[now.tone])
        given = Text(f"  {now.given}", "dim not bold default")
        line.truncate(max(live.console.width - len(given), len(given)), overflow="ellipsis")
        live.update(line + given, refresh=True)

    return draw
