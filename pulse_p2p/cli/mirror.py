"""The mirror command."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from pulse_p2p.cli.options import DEFAULT_HOME, HomeOption
from pulse_p2p.cli.output import note, showing_progress
from pulse_p2p.errors import Damaged, describe


def mirror(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    home: HomeOption = DEFAULT_HOME,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it current.")] = False,
    private_destination: Annotated[
        bool,
        typer.Option("--private-destination", help="Only a private run's members can read it."),
    ] = False,
) -> None:
    """Write the run as a folder for a static web server."""
    from pulse_p2p.store.home import Home
    from pulse_p2p.store.mirror import MirrorWriter

    store = Home(home)
    writer = MirrorWriter(store, folder, private_destination=private_destination)
    said = None

    def update() -> None:
        nonlocal said
        with showing_progress():
            newest = writer.update()
        line = f"mirrored version {newest.version}" if newest else "nothing is held yet"
        if line != said:
            print(said := line, flush=True)

    update()
    with suppress(KeyboardInterrupt):
        while watch:
            time.sleep(0.25)
            try:
                if store.refresh():
                    update()
            except Damaged as error:  # pruned meanwhile, or about to be repaired
                note(describe(error))
