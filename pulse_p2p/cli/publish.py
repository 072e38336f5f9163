"""The publish command."""

from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_p2p.cli.checkpoints import note_skipped
from pulse_p2p.cli.options import DEFAULT_HOME, HomeOption, IncludeOption, JsonOption, option
from pulse_p2p.cli.output import note, print_json, showing_progress
from pulse_p2p.cli.runs import manifest_facts, manifest_line
from pulse_p2p.common.units import show_bytes
from pulse_p2p.errors import BadInput

if TYPE_CHECKING:
    from pulse_p2p.protocols.records.signed import Manifest


class Cast(StrEnum):
    BF16 = "bf16"


def publish(
    checkpoint: Annotated[
        str | None, typer.Argument(help="A folder, a safetensors file or a Hugging Face id.")
    ] = None,
    home: HomeOption = DEFAULT_HOME,
    step: Annotated[int | None, typer.Option(min=0, help="The trainer's step, as a label.")] = None,
    watch: Annotated[
        Path | None, option("DIR", "Publish each numbered checkpoint that appears in DIR.")
    ] = None,
    marker: Annotated[
        str | None, option("FILE", "What marks a watched one as finished, or 'none'.")
    ] = None,
    dtype: Annotated[
        Cast | None, typer.Option(case_sensitive=False, help="Cast the weights on the way.")
    ] = None,
    keep_fp32: Annotated[
        list[str] | None, option("PATTERN", "Tensors that --dtype leaves alone.")
    ] = None,
    base_every: Annotated[
        int | None, option("N", "Mark a base every N versions.", min=1, max=512)
    ] = None,
    origin: Annotated[
        str | None, option("HF_ID", "The model that the run began from, or 'none'. Remembered.")
    ] = None,
    config: Annotated[
        str | None, option("MODEL", "Where to take a config and tokenizer that are missing.")
    ] = None,
    include: IncludeOption = None,
    allow_partial: Annotated[
        bool, typer.Option("--allow-partial", help="Publish less than the config describes.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Append a checkpoint to the run. A node may be running on the home, or not."""
    from pulse_p2p.net.hub import locate
    from pulse_p2p.owner.publish import make_spans_without_a_node
    from pulse_p2p.publishing.checkpoints import CheckpointPublisher, companions_of
    from pulse_p2p.publishing.origin import name_origin, suggest_origin
    from pulse_p2p.publishing.watch import Watcher
    from pulse_p2p.store.home import Home

    if (checkpoint is None) == (watch is None):
        raise BadInput("give either a CHECKPOINT or --watch DIR")
    if watch and step is not None:
        raise BadInput("--watch takes each step from its checkpoint's name, so leave out --step")
    if marker and not watch:
        raise BadInput("--marker needs --watch")
    if keep_fp32 and not dtype:
        raise BadInput("--keep-fp32 needs --dtype")
    publisher = CheckpointPublisher(
        Home(home),
        note,
        note_skipped,
        include=include or (),
        to_bf16=dtype is Cast.BF16,
        keep_fp32=keep_fp32 or (),
        base_every=base_every,
        allow_partial=allow_partial,
        companions=companions_of(config) if config else None,
    )

    def published(manifest: "Manifest", **event: str) -> None:
        _report(manifest, json, **event)
        with showing_progress():
            make_spans_without_a_node(publisher.home, manifest)

    if origin is not None:
        name_origin(publisher.home, origin)
    if watch:
        watcher = Watcher(publisher, watch, marker)
        with suppress(KeyboardInterrupt):  # Ctrl-C or SIGTERM is how a watcher ends
            watcher.run(showing_progress, lambda new: published(new, event="published"))
    else:
        opened = publisher.open(locate(checkpoint or "", publisher.include))
        suggest_origin(publisher.home, str(opened.path))
        with showing_progress():
            manifest = publisher.publish(opened, step)
        published(manifest)


def _report(manifest: "Manifest", json: bool, **event: str) -> None:
    if json:
        print_json({**event, **manifest_facts(manifest, held=True)})
        return
    if origin := manifest.origin:
        note(f"joiners can start from {origin.files}, with {show_bytes(origin.patch.size_bytes)}")
    print(manifest_line(manifest) + (f"  step {manifest.step}" if event else ""), flush=True)
