"""Publish checkpoints from disk. This needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pulse_p2p.errors import BadInput
from pulse_p2p.net.hub import locate
from pulse_p2p.owner.publish import publish
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.publishing.complete import open_whole
from pulse_p2p.store.home import Home
from pulse_p2p.weights.cast import AsBf16, main_float
from pulse_p2p.weights.checkpoint import Checkpoint, read_companions
from pulse_p2p.weights.files import Files


@dataclass
class CheckpointPublisher:
    home: Home
    note: Callable[[str], None]
    note_skipped: Callable[[Checkpoint], None] = lambda _: None
    include: Sequence[str] = ()
    to_bf16: bool = False
    keep_fp32: Sequence[str] = ()
    base_every: int | None = None
    allow_partial: bool = False
    companions: Files | None = None  # a config and a tokenizer, for checkpoints that have none
    _skipped: list[str] | None = None  # by the last checkpoint, so that a watcher says it once

    def open(self, path: Path) -> Checkpoint:
        return open_whole(
            path, self.include, allow_partial=self.allow_partial, companions=self.companions
        )

    def publish(self, checkpoint: Checkpoint, step: int | None) -> Manifest:
        new = AsBf16(checkpoint, self.keep_fp32) if self.to_bf16 else checkpoint
        manifest = publish(self.home, new, step=step, base_every=self.base_every)
        if self._skipped is None and not self.to_bf16 and main_float(new.layout) == "F32":
            self.note("hint: these weights are FP32; --dtype bf16 makes patches far smaller")
        if checkpoint.skipped != self._skipped:
            self._skipped = checkpoint.skipped
            self.note_skipped(checkpoint)
        return manifest


def companions_of(model: str) -> Files:
    """The config and the tokenizer of a folder or a Hugging Face id."""
    folder = locate(model, weights=False)
    files = read_companions(folder) if folder.is_dir() else {}
    if "config.json" not in files:
        raise BadInput(f"{model} is not a folder with a config.json")
    return files
