"""Our model's logits for tracks, read as their volunteers read them.

The model goes through the versions in rising order, and each version reads its stretch of every
track. It reads a slice at a time through a cache, so memory is linear in a track's length.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product

import torch

from pulse_p2p.errors import PulseError
from pulse_p2p.model.live import LiveModel
from pulse_p2p.model.loading import Recipe, explained
from pulse_p2p.protocols.records.signed import Manifest
from pulse_p2p.rollouts.checks.devices import free_bytes
from pulse_p2p.rollouts.checks.forward import SLICE_TOKENS, Cursor, Forward
from pulse_p2p.rollouts.checks.noise import dithered
from pulse_p2p.rollouts.checks.rounding import EightBits
from pulse_p2p.rollouts.checks.routing import replayed
from pulse_p2p.rollouts.checks.tracks import Track
from pulse_p2p.store.home import Home
from pulse_p2p.weights.precision import Precision

_BATCH_TOKENS = 1 << 14  # in the cache of a batch of short choices, which each copy the prompt's
_CACHE_SHARE = 0.5  # of a device's free memory, for the caches that wait for a later version

# Takes a track, the position of one of its tokens, and the logits for that token and the next ones.
See = Callable[[Track, int, torch.Tensor], None]
Failures = dict[Track, PulseError]


class Reader:
    """Our copy of the model on one device, in its own dtype. For one thread at a time."""

    def __init__(
        self, home: Home, device: torch.device, kept: int, on_step: Callable[[], None]
    ) -> None:
        self._live, self._device = LiveModel(home, Recipe(device), kept=kept), device
        self._forward: Forward | None = None
        self._eight_bits: EightBits | None = None
        self._rounded: Manifest | None = None  # whose 8-bit values the model has, if it has all
        self._is_overwritten = False
        self._on_step = on_step

    @property
    def is_routed(self) -> bool:
        """Whether the model is a mixture of experts."""
        return bool(self._forward and self._forward.is_routed)

    @property
    def remembered(self) -> dict[int, Manifest]:
        return self._live.remembered

    @torch.no_grad()
    def move_to(self, manifest: Manifest, precision: Precision | None = None) -> Forward:
        """Without a `precision`, whichever takes less work."""
        if self._forward and self._rounded == manifest and precision != Precision.FULL:
            return self._forward
        with explained():
            if self._is_overwritten:  # a patch is for the published values
                self._rounded = None
                self._live.refill()
                self._is_overwritten = False
            self._live.move_to(manifest)
            if not self._forward or self._forward.model is not self._live.model:
                self._forward, self._eight_bits = Forward(self._live.model, self._on_step), None
            if precision == Precision.EIGHT_BIT:
                self._eight_bits = self._eight_bits or EightBits(
                    self._live.model, self._live.tensors
                )
                self._is_overwritten = True
                self._eight_bits.round_weights()
                self._rounded = manifest
        self._on_step()
        return self._forward

    @torch.no_grad()
    def read(
        self,
        tracks: Sequence[Track],
        manifests: Mapping[int, Manifest],
        see: See,
        dither: torch.Generator | None = None,
    ) -> Failures:
        """Show `see` the logits of each track's tokens, in order. Returns the tracks that fail."""
        failed: Failures = {}
        unread = list(tracks)
        while unread:
            count = self._how_many_fit(unread)
            wave, unread = unread[:count], unread[count:]
            families = {p: _families([t for t in wave if t.precision == p]) for p in Precision}
            versions = sorted({version for track in wave for version in track.versions})
            for version, precision in product(versions, Precision):
                alike = (t for t in wave if t.precision == precision and t not in failed)
                if due := [track for track in alike if version in track.versions]:
                    with _failing(due, failed), ExitStack() as hooks:
                        forward = self.move_to(manifests[version], precision)
                        if dither:
                            hooks.enter_context(dithered(forward.model, dither))
                        if dither and self._rounded and self._eight_bits:
                            hooks.enter_context(self._eight_bits.rounding_inputs())
                        for family in families[precision]:
                            family.read(forward, version, see, failed)
        return failed

    def _how_many_fit(self, tracks: Sequence[Track]) -> int:
        """A track of one version is read in one go. The others all keep their caches at once."""
        room = 0.0  # in tokens, which we cannot tell before there is a model
        if self._forward:
            room = _CACHE_SHARE * free_bytes(self._device) / self._forward.cache_bytes_per_token
        for count, track in enumerate(tracks):
            room -= len(track.ids) if track.stretches[1:] else 0
            if room < 0 and count:
                return count
        return len(tracks)


class _Family:
    """Tracks whose prompts were read alike. That stem is read once, and its cache is copied."""

    def __init__(self, tracks: list[Track]) -> None:
        self._unforked, self._stem, self._stem_length = tracks, Cursor(), _stem_length(tracks[0])
        self._forked: dict[Track, Cursor] = {}

    def read(self, forward: Forward, version: int, see: See, failed: Failures) -> None:
        for track in [track for track in self._forked if version in track.versions]:
            with _failing([track], failed):
                if track not in failed:
                    _read(forward, self._forked[track], [track], track.read_after(version), see)
            if track in failed or version == track.versions[-1]:
                del self._forked[track]
        if waiting := [track for track in self._unforked if track not in failed]:
            with _failing(waiting, failed):
                end = min(waiting[0].read_after(version), self._stem_length)
                _read(forward, self._stem, waiting[:1], end, see)
        due = [t for t in waiting if t not in failed and t.read_after(version) > self._stem_length]
        self._unforked = [t for t in waiting if t.read_after(version) <= self._stem_length]
        for batch in self._batches(due, version):
            with _failing(batch, failed):
                cursor = forward.fork(self._stem, len(batch))
                _read(forward, cursor, batch, max(t.read_after(version) for t in batch), see)
                if version < batch[0].versions[-1]:
                    self._forked[batch[0]] = cursor
        if not self._unforked:
            self._stem = Cursor()

    def _batches(self, tracks: list[Track], version: int) -> Iterator[list[Track]]:
        """Short tracks that end with this version share a pass. The others each have their own."""
        yield from ([track] for track in tracks if version < track.versions[-1])
        ending = sorted((t for t in tracks if version == t.versions[-1]), key=lambda t: len(t.ids))
        while ending:
            length = len(ending[-1].ids) - 1
            count = min(SLICE_TOKENS // (length - self._stem_length), _BATCH_TOKENS // length) or 1
            yield ending[-count:]
            del ending[-count:]


def _stem_length(track: Track) -> int:
    return track.prompt_length - 1  # the last token gives the first logits, so each track reads it


def _families(tracks: Sequence[Track]) -> list[_Family]:
    alike: dict[object, list[Track]] = {}
    for track in tracks:
        length = _stem_length(track)
        starts = [0, *(stretch.end for stretch in track.stretches)]
        history = tuple(
            (v, at) for v, at in zip(track.versions, starts, strict=False) if at < length
        )
        routes = track.routes
        experts = routes and routes.ids[: max(length - routes.first, 0)].tobytes()
        key = tuple(track.ids[:length]), history, track.is_long, experts
        alike.setdefault(key, []).append(track)
    return [_Family(each) for each in alike.values()]


def _read(forward: Forward, cursor: Cursor, tracks: list[Track], end: int, see: See) -> None:
    """The logits at one position are those of the token at the next."""
    rows, earliest = [track.ids for track in tracks], min(track.first for track in tracks)
    for start, stop in forward.slices(cursor.read, end):
        count = stop - max(start, earliest - 1)
        with replayed(forward.model, tracks, 0 if cursor.cache is None else start, stop):
            found = forward.read(cursor, rows, stop, count, is_long=tracks[0].is_long)
        for track, logits in zip(tracks, found, strict=True):
            first, last = max(start + 1, track.first), min(stop, len(track.ids) - 1)
            if first <= last:
                see(track, first, logits[first - 1 - stop :][: last + 1 - first])


@contextmanager
def _failing(tracks: Sequence[Track], failed: Failures) -> Iterator[None]:
    """An error, such as a lack of memory, fails these tracks. The others go on."""
    try:
        with explained():
            yield
    except PulseError as error:
        error.__context__ = None  # tracebacks would keep the tensors of the failed pass alive
        failed |= dict.fromkeys(tracks, error.with_traceback(None))
