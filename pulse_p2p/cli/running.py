"""Runs a node beside a command's own work, until Ctrl-C, SIGTERM, `forget` or the run's end."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from pulse_p2p.cli.checkpoints import open_checkpoint
from pulse_p2p.cli.console import narrating
from pulse_p2p.cli.node_options import NodeOptions
from pulse_p2p.cli.options import parse_option
from pulse_p2p.cli.output import print_json, start_logging
from pulse_p2p.cli.runs import retention_settings
from pulse_p2p.common.units import parse_bytes, parse_rate
from pulse_p2p.errors import BadInput, printable
from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.roles import Role
from pulse_p2p.node.settings import REMEMBERED, Settings
from pulse_p2p.owner.forget import is_being_forgotten
from pulse_p2p.store.home import Home
from pulse_p2p.store.invites import read_invite

log = logging.getLogger(__name__)


class _Stop(Exception):
    """The command has nothing more to do."""


class Running:
    """A command's handle on its node."""

    def __init__(self, options: NodeOptions, *, bootstrap: bool, **parts: Any) -> None:
        self.home = options.home
        self._json = options.json
        self._has_finished = False
        invite = read_invite(options.join) if options.join is not None else None
        settings = replace(_settings(options, bootstrap), **parts)
        self._node = BackgroundNode(self.home, settings, invite, self.emit)

    def emit(self, event: str, **facts: object) -> None:
        """Print an event. Callable from any thread."""
        if event == "finished":
            self._has_finished = True
        with suppress(BrokenPipeError):  # a reader that left does not stop the node
            if self._json:
                print_json({"event": event, "time": time.time(), **facts})
            elif event not in ("held", "serving"):  # which the console tells without their hashes
                print(_in_words(event, facts), flush=True)

    def check(self, is_done: Callable[[], bool] = lambda: True) -> None:
        """Raise whatever stopped the node, if something did, or end the command quietly.

        `--exit-at-end` also waits until the command's own work `is_done`.
        """
        self._node.check()
        if is_being_forgotten(self.home):
            log.info("stopping, since `pulse-p2p forget` is deleting this run")
            raise _Stop
        if self._has_finished and is_done():
            raise _Stop

    def wait_forever(self) -> None:
        while True:
            self.check()
            time.sleep(0.5)

    def close(self) -> None:
        self._node.close()


@contextmanager
def running(
    options: NodeOptions,
    *,
    bootstrap: bool = False,
    role: Role | None = None,
    wants_weights: Callable[[], bool] = lambda: True,
) -> Iterator[Running]:
    """Ctrl-C and SIGTERM end the body quietly, and the node with it."""
    start_logging()
    has_started = False
    with suppress(KeyboardInterrupt, _Stop), ExitStack() as stack:
        if options.metrics:
            from pulse_p2p.observe.metrics import serving_metrics

            stack.enter_context(serving_metrics(options.home, options.metrics))
        node = Running(options, bootstrap=bootstrap, role=role, wants_weights=wants_weights)
        stack.callback(node.close)
        if Home.has_run(options.home):
            stack.enter_context(narrating(options.home, may_draw=not options.json))
        has_started = True
        yield node
    if not has_started:  # it was interrupted while starting, so the body must not run
        raise SystemExit(0)


def _settings(options: NodeOptions, bootstrap: bool) -> Settings:
    listen = options.listen and [text for text in options.listen if text.lower() != "none"]
    if options.listen and bootstrap and not listen:
        raise BadInput("a bootstrap node must listen")
    limits: dict[str, Any] = {
        field: parse_option(flag, text, parse)
        for field, flag, text, parse in [
            ("max_up_bytes_per_s", "max-up", options.max_up, parse_rate),
            ("max_down_bytes_per_s", "max-down", options.max_down, parse_rate),
            ("monthly_bytes", "monthly-data", options.monthly_data, parse_bytes),
        ]
        if text is not None
    }
    choices = {
        name: getattr(options, name) for name in ("upload", "yields", "report", "name", "origin")
    }
    limits |= {field: value for field, value in choices.items() if value is not None}
    changes = [REMEMBERED[field](value) for field, value in limits.items()]
    return Settings(
        listen=tuple(listen or ()) if options.listen else None,
        announce=tuple(options.announce or ()),
        bootstrap=bootstrap,
        every=options.every,
        exit_at_end=options.exit_at_end,
        mirrors=tuple(options.mirror or ()),
        have=open_checkpoint(options.have).path if options.have else None,
        remember=[*changes, *retention_settings(options.max_disk, options.keep_all)],
        **limits,
    )


def _in_words(event: str, facts: dict[str, object]) -> str:
    if event != "ready":
        details = " ".join(f"{name}={value}" for name, value in facts.items() if value is not None)
        return printable(f"{event} {details}")
    addresses = facts["addresses"]
    assert isinstance(addresses, list)
    lines = [f"listening on {address}" for address in addresses] or ["not listening"]
    return "\n".join([*lines, *([f"invite: {facts['invite']}"] if "invite" in facts else [])])
