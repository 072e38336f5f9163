"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import io
import signal
import sys
from typing import Annotated

import typer

from pulse_p2p.cli import (
    credits,
    dashboard,
    demo,
    gateway,
    inspect,
    mirror,
    node,
    patches,
    pause,
    publish,
    runs,
    serve,
    sim,
    sparsity,
    status,
    steer,
)
from pulse_p2p.cli.options import Commands
from pulse_p2p.cli.output import note
from pulse_p2p.common.sockets import allow_many_sockets
from pulse_p2p.errors import PulseError, describe

app = typer.Typer(
    cls=Commands,
    help="Deliver RL model weights through a swarm of peers, as lossless sparse patches.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(demo.demo)
app.command("hash")(patches.hash_)
for command in (
    patches.diff,
    patches.apply,
    inspect.inspect,
    runs.init,
    publish.publish,
    node.node,
    serve.serve,
    pause.pause,
    pause.resume,
    gateway.gateway,
    gateway.delegate,
    credits.credits,
    credits.pardon,
    node.invite,
    steer.revoke,
    status.status,
    status.peers,
    status.doctor,
    dashboard.dashboard,
    runs.log,
    runs.checkout,
    runs.verify,
    runs.gc,
    steer.keep,
    steer.rollback,
    steer.end,
    steer.forget,
    runs.rotate_key,
    node.bootstrap,
    mirror.mirror,
    mirror.mirrors,
    sim.sim,
    sparsity.sparsity,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"pulse-p2p {version('pulse-p2p')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Print the release.", callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a peer's name must not fail in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    allow_many_sockets()
    sys.exit(execute(sys.argv[1:]))


def execute(arguments: list[str]) -> int:
    """Run one command, and return its exit status. A refusal is printed as one line."""
    try:
        return int(app(arguments or ["--help"], prog_name="pulse-p2p", standalone_mode=False) or 0)
    except typer.TyperException as error:
        note(f"pulse-p2p: {describe(Exception(error.format_message()))}")
        return 2
    except (PulseError, OSError) as error:
        note(f"pulse-p2p: {describe(error)}")
        return 1
    except typer.Abort:
        return 128 + signal.SIGINT
