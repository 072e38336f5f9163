"""Checks volunteers' replies on our own copy of the versions that they name."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import torch

from pulse_p2p.api.backend import Start
from pulse_p2p.api.files import SmallFiles
from pulse_p2p.api.requests import Chat
from pulse_p2p.errors import PulseError, Unavailable
from pulse_p2p.model.loading import explained, usable_device
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.rollouts.checks.claims import Untrue, check_claims
from pulse_p2p.rollouts.checks.devices import choose
from pulse_p2p.rollouts.checks.passes import Reader
from pulse_p2p.rollouts.checks.readings import Findings
from pulse_p2p.rollouts.checks.tracks import TooCostly, Track, long_ropes
from pulse_p2p.rollouts.core.verdicts import Judge, Noise, Reply, Sample, Verdict
from pulse_p2p.store.home import Home
from pulse_p2p.weights.precision import Precision

_MOST_MEASUREMENTS = 2  # one can miss a rounding that the volunteer's machine happened to make


@dataclass(eq=False)
class _Case:
    """One reply on its way to a verdict."""

    reply: Reply
    outcome: Verdict | PulseError | None = None
    manifests: dict[int, Manifest] = field(default_factory=dict)
    findings: list[Findings] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    has_long_rope: bool = False

    @property
    def distance(self) -> float:
        return sum(r.gap + r.margin for sample in self.samples for r in sample.readings)


class Verifier:
    """Its methods block, and are for one thread at a time. The home need not exist until they run.

    Each of `devices` gets a copy of the model and a share of the work. Without any, it takes a GPU
    that has room to spare, or else the CPU. It calls `on_step` after each piece of work, from any
    thread, so that the caller can tell a long check from a hung one.
    """

    def __init__(
        self,
        home: Path,
        devices: Sequence[str],
        max_lag: int,
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        self.judge = Judge()
        self.devices: list[torch.device] = []  # once `fit` has chosen them
        self._path, self._named = home, [usable_device(name) for name in devices]
        self._kept = max_lag + 1  # a version may be published while a reply is being made
        self._small_files, self._readers = SmallFiles(home), list[Reader]()
        self._measurements, self._on_step = 0, on_step

    def fit(self, model_bytes: int) -> None:
        """Choose the devices, or refuse for lack of memory. The other methods call it too."""
        self.devices = self.devices or choose(self._named, model_bytes)

    def follow(self) -> None:
        """Move to the newest held version, if there is one. Raises if it cannot be loaded.

        Checks work without this. With it, they can go back to versions that the home has pruned.
        """
        self._home.refresh()
        if newest := self._home.newest_held():
            for reader in self._readers_for(newest):
                reader.move_to(newest)

    def check(self, replies: Sequence[Reply]) -> list[Verdict | PulseError]:
        """A verdict on each reply, or else why we cannot tell, which is no fault of its volunteer.

        The replies go through their versions together, so many at once cost less than one by one.
        """
        cases = [self._open(reply) for reply in replies]
        self._read(cases, Findings.read)
        self._try_other_ropes(self._alarming([case for case in cases if case.has_long_rope]))
        firsts = {case.reply.precision: case for case in reversed(_unsettled(cases))}
        routine = [case for case in firsts.values() if self._noise(case).is_due]
        for _ in range(_MOST_MEASUREMENTS):
            self._measure([*dict.fromkeys([*routine, *self._alarming(cases)])])
            routine = []
        at_fault: set[str] = set()
        return [self._close(case, at_fault) for case in cases]

    @cached_property
    def _home(self) -> Home:
        return Home(self._path)

    def _readers_for(self, manifest: Manifest) -> list[Reader]:
        if not self._readers:
            self.fit(manifest.model_bytes)
            self._readers = [
                Reader(Home(self._path), each, self._kept, self._on_step) for each in self.devices
            ]
        return self._readers

    def _open(self, reply: Reply) -> _Case:
        """Check all that needs no model, and find what the model must read."""
        case, request = _Case(reply), reply.request
        try:
            self._home.refresh()
            starts = [event for event in reply.events if isinstance(event, Start)]
            first, *_ = (self._manifest(start.version, start.weights_id) for start in starts)
            self._readers_for(first)
            with explained():
                texts = self._small_files.texts(first)
            grammar = texts.grammar(request)
            tracks = check_claims(request, reply.events, texts, grammar)
            for track in tracks:
                track.precision = reply.precision
            case.has_long_rope = bool(long_ropes(texts.config))
            case.manifests = {v: self._manifest(v) for track in tracks for v in track.versions}
            case.findings = [
                Findings(track, request, texts.ends, grammar, is_seeded=reply.is_seeded)
                for track in tracks
            ]
        except (Untrue, TooCostly) as error:
            # Another release of transformers may parse tool calls differently.
            if isinstance(error, TooCostly) or (isinstance(request, Chat) and request.tools):
                case.outcome = self.judge.suspicion(reply.volunteer).doubt(str(error))
            else:
                case.outcome = Verdict(fault=str(error))
        except PulseError as error:
            case.outcome = error
        self._on_step()
        return case

    def _manifest(self, version: int, weights_id: bytes | None = None) -> Manifest:
        ledger, remembered = self._home.ledger, self._readers[0].remembered if self._readers else {}
        manifest = ledger.line.get(version) or remembered.get(version)
        if (
            not manifest
            or ledger.disowns(manifest)
            or weights_id not in (None, manifest.weights_id)
        ):
            raise Unavailable(f"version {version} of this reply has been pruned or revoked")
        return manifest

    def _alarming(self, cases: Sequence[_Case]) -> list[_Case]:
        """The cases of each volunteer whose replies would, together, count against it."""
        by_volunteer: dict[tuple[str, Precision], list[_Case]] = {}
        for case in _unsettled(cases):
            by_volunteer.setdefault((case.reply.volunteer, case.reply.precision), []).append(case)
        alarming: list[_Case] = []
        for (volunteer, _), own in by_volunteer.items():
            samples = [sample for case in own for sample in case.samples]
            if self.judge.suspicion(volunteer).is_alarmed_by(samples, self._noise(own[0]).level):
                alarming += own
        return alarming

    def _noise(self, case: _Case) -> Noise:
        return self.judge.noises[case.reply.precision]

    def _try_other_ropes(self, cases: Sequence[_Case]) -> None:
        """Engines differ on where LongRoPE's long factors begin: vLLM may use them for all."""
        others = [replace(c, findings=[f.with_other_rope() for f in c.findings]) for c in cases]
        self._read(others, Findings.read)
        for case, other in zip(cases, others, strict=True):
            if other.outcome is not None or other.distance < case.distance:
                case.outcome, case.findings = other.outcome, other.findings
                case.samples = other.samples

    def _measure(self, cases: Sequence[_Case]) -> None:
        """Find the noise of these replies themselves, by which they are then judged."""
        self._measurements += bool(cases)
        self._read(cases, Findings.measure, seed=self._measurements)
        again = [case for case in cases if any(each.depends_on_noise for each in case.findings)]
        self._read(again, Findings.read)

    def _read(
        self,
        cases: Sequence[_Case],
        see: Callable[[Findings, int, torch.Tensor], None],
        seed: int | None = None,
    ) -> None:
        """One pass over these cases, shared among the devices. With a `seed`, it is dithered."""
        if not (cases := _unsettled(cases)):
            return
        manifests = {v: manifest for case in cases for v, manifest in case.manifests.items()}
        findings = {each.track: each for case in cases for each in case.findings}
        for each in findings.values():
            each.noise = self.judge.noises[each.track.precision].level

        def read(reader: Reader, tracks: list[Track]) -> dict[Track, PulseError]:
            dither = None if seed is None else torch.Generator().manual_seed(seed)
            return reader.read(tracks, manifests, lambda t, *rest: see(findings[t], *rest), dither)

        with ThreadPoolExecutor(len(self._readers), "pulse-p2p checker") as threads:
            found = threads.map(read, self._readers, _shares(list(findings), len(self._readers)))
            failed = {track: error for errors in found for track, error in errors.items()}
        is_routed = any(reader.is_routed for reader in self._readers)
        for case in cases:
            case.outcome = next((failed[f.track] for f in case.findings if f.track in failed), None)
            if case.outcome is None:
                case.samples = [each.sample(is_routed=is_routed) for each in case.findings]

    def _close(self, case: _Case, at_fault: set[str]) -> Verdict | PulseError:
        volunteer, outcome = case.reply.volunteer, case.outcome
        if outcome is None and volunteer in at_fault:
            return Verdict(doubt="an earlier reply of its volunteer has just failed")
        if outcome is None:
            outcome = self.judge.weigh(volunteer, case.samples, case.reply.precision)
        if isinstance(outcome, Verdict) and outcome.fault:
            at_fault.add(volunteer)
        return outcome


def _unsettled(cases: Sequence[_Case]) -> list[_Case]:
    return [case for case in cases if case.outcome is None]


def _shares(tracks: list[Track], count: int) -> list[list[Track]]:
    """Parts with about as many tokens each. Neighbours stay together, as they share a prompt."""
    ends = list(accumulate(len(track.ids) for track in tracks))
    shares: list[list[Track]] = [[] for _ in range(count)]
    for track, end in zip(tracks, ends, strict=True):
        shares[(end - 1) * count // ends[-1]].append(track)
    return shares
