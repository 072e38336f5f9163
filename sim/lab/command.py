"""How the lab's commands start and end."""

import signal
import sys
from typing import Annotated

import typer

from pulse_p2p.errors import PulseError, describe

Changes = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Replace a key.")
]
Libtorrent = Annotated[bool, typer.Option(help="Race tuned libtorrent too.")]


def new_app() -> typer.Typer:
    return typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


def run(app: typer.Typer, name: str) -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):  # remove the homes, as for Ctrl-C
        signal.signal(ending, signal.default_int_handler)
    try:
        app(prog_name=name)
    except (PulseError, OSError) as error:
        sys.exit(f"lab: {describe(error)}")
