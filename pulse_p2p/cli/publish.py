"""The publish command."""

from typing import Annotated

import typer

from pulse_p2p.cli.checkpoints import note_skipped, open_checkpoint
from pulse_p2p.cli.options import DEFAULT_HOME, HomeOption, IncludeOption, JsonOption
from pulse_p2p.cli.output import print_json, showing_progress
from pulse_p2p.cli.runs import manifest_facts
from pulse_p2p.units import show_bytes


def publish(
    checkpoint: str,
    home: HomeOption = DEFAULT_HOME,
    step: Annotated[int | None, typer.Option(min=0, help="The trainer's step, as a label.")] = None,
    base_every: Annotated[
        int | None, typer.Option(min=1, max=512, help="Mark a base every N versions.", metavar="N")
    ] = None,
    include: IncludeOption = None,
    json: JsonOption = False,
) -> None:
    """Append a checkpoint to the run, whether or not a node is running on the home."""
    from pulse_p2p.store.home import Home
    from pulse_p2p.store.publish import publish

    store, new = Home(home), open_checkpoint(checkpoint, include)
    with showing_progress():
        manifest = publish(store, new, step=step, base_every=base_every)
    note_skipped(new)
    if json:
        print_json(manifest_facts(manifest, held=True))
    else:
        patch = manifest.patch
        size = (
            f"patch {show_bytes(patch.size_bytes)}"
            if patch
            else f"base {show_bytes(manifest.base_bytes)}"
        )
        print(f"version {manifest.version}  {manifest.weights_id.hex()}  {size}")
