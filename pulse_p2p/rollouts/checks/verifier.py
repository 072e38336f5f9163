"""Checks a volunteer's reply on our own copy of the version that it names."""

from collections.abc import Sequence
from pathlib import Path

import torch

from pulse_p2p.api.backend import Event
from pulse_p2p.api.requests import Chat, Generation
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.rollouts.checks.claims import Untrue, spans_of
from pulse_p2p.rollouts.checks.model import OwnModel
from pulse_p2p.rollouts.checks.readings import read, slices
from pulse_p2p.rollouts.core.verdicts import Judge, Sample, Verdict


class Verifier:
    """For one thread at a time. It opens the home and loads the model at its first check."""

    def __init__(self, home: Path, device: torch.device, max_lag: int) -> None:
        # A version may be published while a reply is being made, so we keep one more.
        self._model = OwnModel(home, device, kept=max_lag + 1)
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
        judge, (_, texts) = self.judge, self._model.at(manifests[0])
        try:
            spans = spans_of(job, events, manifests, is_seeded, texts)
        except Untrue as error:
            if isinstance(job, Chat) and job.tools:  # its transformers may parse calls otherwise
                return judge.evidence(worker).doubt(str(error))
            return Verdict(fault=str(error))

        @torch.no_grad()
        def samples(measures: bool) -> list[Sample]:
            return [
                read(
                    span, slices(self._model.at(manifest)[0], span, measures=measures), judge.noise
                )
                for manifest, span in spans
            ]

        found = samples(judge.is_due)
        if not judge.is_due and judge.evidence(worker).is_alarmed_by(found, judge.noise):
            found = samples(True)
        return judge.weigh(worker, found)
