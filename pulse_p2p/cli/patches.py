"""Commands on checkpoints and patch files, with no run: hash, diff and apply."""

from pathlib import Path

from pulse_p2p.cli.checkpoints import note_skipped, open_checkpoint
from pulse_p2p.cli.options import AllowCodeOption, IncludeOption, OutputOption
from pulse_p2p.cli.output import showing_progress
from pulse_p2p.common.units import show_bytes


def hash_(checkpoint: str) -> None:
    """Print a checkpoint's weights id."""
    from pulse_p2p.weights.snapshot import hash_blocks

    with showing_progress():
        table = hash_blocks(open_checkpoint(checkpoint))
    print(table.weights_id.hex())


def diff(old: str, new: str, output: OutputOption, include: IncludeOption = None) -> None:
    """Write the patch that turns OLD into NEW."""
    from pulse_p2p.codec.standalone import diff_checkpoints

    before, after = open_checkpoint(old), open_checkpoint(new, include)
    with showing_progress():
        diff_checkpoints(before, after, output)
    note_skipped(after)
    size_bytes, model_bytes = output.stat().st_size, after.layout.size_bytes
    print(f"{show_bytes(size_bytes)} patch for {show_bytes(model_bytes)} of weights")


def apply(old: str, patch: Path, output: OutputOption, allow_code: AllowCodeOption = False) -> None:
    """Rebuild NEW from OLD and a patch. The output equals NEW, or is not created."""
    from pulse_p2p.codec.standalone import apply_patch

    with showing_progress():
        weights_id = apply_patch(open_checkpoint(old), patch, output, allow_code=allow_code)
    print(weights_id.hex())
