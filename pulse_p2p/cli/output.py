"""Results go to stdout. Notes, logs and progress go to stderr."""

import json
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pulse_p2p.common.units import show_bytes
from pulse_p2p.errors import printable

_QUIET_S = 1.0  # quicker passes show no progress
_LINE_EVERY_S = 5.0  # where stderr is a log, not a terminal


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    import msgspec

    # json.dumps escapes all but ASCII, so a peer's text cannot steer a terminal.
    sys.stdout.write(json.dumps(msgspec.to_builtins(value)) + "\n")
    sys.stdout.flush()


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("pulse_p2p")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Shows how far each pass over a model has come."""
    from pulse_p2p.weights.parallel import progress

    is_terminal = sys.stderr.isatty()
    show_at = time.monotonic() + _QUIET_S

    def show(label: str, done_bytes: int, total_bytes: int) -> None:
        nonlocal show_at
        if time.monotonic() >= show_at and done_bytes < total_bytes:
            show_at = time.monotonic() + (0.1 if is_terminal else _LINE_EVERY_S)
            line = f"{label}: {done_bytes / total_bytes:.0%} of {show_bytes(total_bytes)}"
            sys.stderr.write(f"\x1b[K{line}\r" if is_terminal else f"{line}\n")
            sys.stderr.flush()

    token = progress.set(show)
    try:
        yield
    finally:
        progress.reset(token)
        if is_terminal:
            sys.stderr.write("\x1b[K")
