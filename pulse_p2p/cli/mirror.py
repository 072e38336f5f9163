"""Commands that write a mirror, and that tell volunteers where it is."""

from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated

import typer

from pulse_p2p.cli.options import DEFAULT_HOME, HomeOption, option
from pulse_p2p.cli.output import note, showing_progress
from pulse_p2p.cli.runs import OwnerKeyOption, note_joinable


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
    from pulse_p2p.protocols.policy.mirrors import HEAD_PATH
    from pulse_p2p.store.home import Home
    from pulse_p2p.store.mirror import MirrorWriter

    store, is_new = Home(home), not (folder / HEAD_PATH).exists()
    writer = MirrorWriter(store, folder, private_destination=private_destination)
    if is_new and not store.secret():
        note_joinable()
    with suppress(KeyboardInterrupt) if watch else nullcontext(), showing_progress():
        for newest in writer.watch(note) if watch else [writer.update()]:
            line = f"mirrored version {newest.version}" if newest else "nothing is held yet"
            print(line, flush=True)


def mirrors(
    home: HomeOption = DEFAULT_HOME,
    add: Annotated[list[str] | None, option("URL", "Where a mirror is served. Repeatable.")] = None,
    remove: Annotated[list[str] | None, option("URL", "Repeatable.")] = None,
    owner_key: OwnerKeyOption = None,
) -> None:
    """List or change the mirrors that the run names."""
    from pulse_p2p.owner import epochs
    from pulse_p2p.store.home import Home

    store = Home(home)
    if add or remove:
        epochs.change_mirrors(store, owner_key, add or (), remove or ())
    if add:
        note_joinable()
    for url in store.mirrors():
        print(url)
    if not store.mirrors():
        note("The run names no mirror.")
