"""Turns a CHECKPOINT argument into a snapshot."""

from typing import TYPE_CHECKING

from pulse_p2p.cli.output import note

if TYPE_CHECKING:
    from pulse_p2p.weights.checkpoint import Checkpoint

_MOST_NAMED = 20


def open_checkpoint(name: str, include: list[str] | None = None) -> "Checkpoint":
    """A folder, a safetensors file, or a Hugging Face model id."""
    from pulse_p2p.net.hub import locate
    from pulse_p2p.weights.checkpoint import Checkpoint

    return Checkpoint(locate(name, include or ()), include or ())


def note_skipped(checkpoint: "Checkpoint") -> None:
    if skipped := checkpoint.skipped:
        more = f" and {len(skipped) - _MOST_NAMED} more" if len(skipped) > _MOST_NAMED else ""
        note(f"skipped: {', '.join(skipped[:_MOST_NAMED])}{more}")
