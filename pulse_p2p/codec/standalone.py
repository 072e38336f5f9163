"""Patch files between two checkpoints, outside any run."""

from pathlib import Path

from pulse_p2p.codec.chain import Chain
from pulse_p2p.codec.diff import write_patch
from pulse_p2p.codec.patch import PATCH, Patch
from pulse_p2p.common.disk import Handle, staged
from pulse_p2p.errors import BadInput
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.export import check_vacant, export
from pulse_p2p.weights.snapshot import hash_blocks


def diff_checkpoints(old: Checkpoint, new: Checkpoint, out: Path) -> None:
    """Write the patch `out`. It replaces an earlier patch, but no other kind of file."""
    if out.exists() and not (out.is_file() and _is_replaceable(Handle(out))):
        raise BadInput(f"{out} already exists and is not a patch; remove it or name another")
    with staged(out) as path:
        write_patch(path, old, new, is_file=new.is_file)


def apply_patch(old: Checkpoint, path: Path, out: Path, *, allow_code: bool = False) -> bytes:
    """Write the checkpoint `out`, and return its weights id."""
    patch = Patch(path)
    check_vacant(out, as_file=patch.is_file)
    try:
        export(Chain(old, [patch]), patch.new_id, out, as_file=patch.is_file, allow_code=allow_code)
    except BadInput:
        # The old weights are hashed only after a failure, so that success takes a single pass.
        if (old_id := hash_blocks(old).weights_id) != patch.old_id:
            hint = "it is already patched" if old_id == patch.new_id else "wrong or damaged parent"
            raise BadInput(
                f"the patch applies to the weights {patch.old_id.hex()[:12]}, "
                f"but {old.path} holds {old_id.hex()[:12]}: {hint}"
            ) from None
        raise
    return patch.new_id


def _is_replaceable(file: Handle) -> bool:
    return PATCH.magic.startswith(file.read(0, min(file.size_bytes, len(PATCH.magic))))
