"""Publish checkpoints from disk. This needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pulse_p2p.owner.publish import publish
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.publishing.complete import open_whole
from pulse_p2p.store.home import Home
from pulse_p2p.weights.cast import AsBf16, main_float
from pulse_p2p.weights.checkpoint import Checkpoint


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
    _skipped: list[str] | None = None  # by the last checkpoint, so that a watcher says it once

    def open(self, path: Path) -> Checkpoint:
        return open_whole(path, self.include, allow_partial=self.allow_partial)

    def publish(self, checkpoint: Checkpoint, step: int | None) -> Manifest:
        new = AsBf16(checkpoint, self.keep_fp32) if self.to_bf16 else checkpoint
        manifest = publish(self.home, new, step=step, base_every=self.base_every)
        if self._skipped is None and not self.to_bf16 and main_float(new.layout) == "F32":
            self.note("hint: these weights are FP32; --dtype bf16 makes patches far smaller")
        if checkpoint.skipped != self._skipped:
            self._skipped = checkpoint.skipped
            self.note_skipped(checkpoint)
        return manifest
