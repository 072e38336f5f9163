"""Checks a volunteer's reply on our own copy of the version that it names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pulse_p2p.api.backend import Event
from pulse_p2p.api.requests import Chat, Generation
from pulse_p2p.api.tokenizer import Texts
from pulse_p2p.model.differences import changed_file
from pulse_p2p.model.live import LiveModel
from pulse_p2p.model.loading import Recipe
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.rollouts.checks.claims import Untrue, spans_of
from pulse_p2p.rollouts.checks.readings import read, slices
from pulse_p2p.rollouts.core.verdicts import Judge, Sample, Verdict
from pulse_p2p.store.home import Home


class Verifier:
    """For one thread at a time. It opens the home and loads the model at its first check."""

    def __init__(self, home: Path, device: torch.device, max_lag: int) -> None:
        # A version may be published while a reply is being made, so we keep one more.
        self._open = lambda: LiveModel(Home(home), Recipe(device, "float32"), kept=max_lag + 1)
        self._live: LiveModel | None = None
        self._texts: Texts | None = None
        self.judge = Judge()

    def check(
        self,
        worker: str,
        job: Generation,
        events: Sequence[Event],
        manifests: Sequence[Manifest],
        is_seeded: bool,
    ) -> Verdict:
        """Raises `PulseError` if we cannot tell, such as when the version is no longer held."""
        judge, (_, texts) = self.judge, self._at(manifests[0])
        try:
            spans = spans_of(job, events, manifests, is_seeded, texts)
        except Untrue as error:
            if isinstance(job, Chat) and job.tools:  # its transformers may parse calls otherwise
                return judge.evidence(worker).doubt(str(error))
            return Verdict(fault=str(error))

        @torch.no_grad()
        def samples(measures: bool) -> list[Sample]:
            return [
                read(span, slices(self._at(manifest)[0], span, measures=measures), judge.noise)
                for manifest, span in spans
            ]

        found = samples(judge.is_due)
        if not judge.is_due and judge.evidence(worker).is_alarmed_by(found, judge.noise):
            found = samples(True)
        return judge.weigh(worker, found)

    def _at(self, manifest: Manifest) -> tuple[Any, Texts]:
        live = self._live = self._live or self._open()
        files = live.files
        live.move_to(manifest)
        if not self._texts or changed_file(files, live.files):
            self._texts = Texts(live.files)
        return live.model, self._texts
