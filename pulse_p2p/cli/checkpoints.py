"""Turns a CHECKPOINT argument into a snapshot."""

from pathlib import Path
from typing import TYPE_CHECKING

from pulse_p2p.cli.output import note

if TYPE_CHECKING:
    from pulse_p2p.weights.checkpoint import Checkpoint

_MOST_NAMED = 20


def open_checkpoint(name: str, include: list[str] | None = None) -> "Checkpoint":
    from pulse_p2p.weights.checkpoint import Checkpoint

    return Checkpoint(Path(name).expanduser(), include or ())


def note_skipped(checkpoint: "Checkpoint") -> None:
    if skipped := checkpoint.skipped:
        more = f" and {len(skipped) - _MOST_NAMED} more" if len(skipped) > _MOST_NAMED else ""
        note(f"skipped: {', '.join(skipped[:_MOST_NAMED])}{more}")
