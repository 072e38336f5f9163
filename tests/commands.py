"""Short commands, run in this process, which saves starting Python and numba for each."""

import io
import logging
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from subprocess import CompletedProcess

from pulse_p2p.cli import execute


@contextmanager
def _restoring_logging():
    """A command that runs a node takes over our logger, which later tests read."""
    logger = logging.getLogger("pulse_p2p")
    level, handlers, propagate = logger.level, list(logger.handlers), logger.propagate
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.handlers, logger.propagate = handlers, propagate


def run(*arguments):
    with (
        _restoring_logging(),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
    ):
        status = execute(list(map(str, arguments)))
    return CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def cli(*arguments):
    """Run a command that must succeed, and return its stdout."""
    done = run(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def refusal(*arguments):
    """Run a command that must fail with one line, and return that line."""
    done = run(*arguments)
    assert done.returncode != 0, done.stdout
    assert len(done.stderr.splitlines()) == 1, done.stderr
    return done.stderr.strip()
