"""Which version read each token of a choice, as its volunteer's events tell it.

A volunteer keeps its keys and values across a switch of versions, so a token depends on every
version that read one of the tokens before it. A track is the history of one such cache. A choice
has another track for each time that its volunteer read it again.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pulse_p2p.api.backend import Piece, Token
from pulse_p2p.weights.precision import Precision

# These two bound what a reply can make us do, since each version costs a move of the whole model
# and each track costs a pass over its tokens.
_OLDEST_CACHED = 64  # versions before the one that a token was drawn with
_SPARE_REREADS = 3  # besides one for each switch, for a volunteer whose cache was full


class TooCostly(Exception):
    """A history that may be true, but that we will not follow."""


class Stretch(NamedTuple):
    """This version read the tokens from the end of the stretch before it up to `end`."""

    version: int
    end: int


class Routes(NamedTuple):
    """The experts that a volunteer reports for the positions of a track from `first` on."""

    first: int
    ids: NDArray[Any]
    expert_count: int
    shortfalls: NDArray[np.float32]  # for every position, once it has been read


@dataclass(eq=False)
class Track:
    choice: int | None  # None for a prompt that was only scored
    ids: list[int]  # the prompt and the choice's tokens, up to the last of `tokens`
    prompt_length: int
    stretches: list[Stretch]  # they cover all of `ids` but the last, which nothing was drawn after
    is_long: bool  # whether LongRoPE used its long factors from the first position on
    tokens: list[Token] = field(default_factory=list)  # those that were drawn with this cache
    precision: Precision = Precision.FULL

    @property
    def first(self) -> int:
        """The position of the first of `tokens`."""
        return len(self.ids) - len(self.tokens)

    @property
    def versions(self) -> list[int]:
        return [stretch.version for stretch in self.stretches]

    @cached_property
    def routes(self) -> Routes | None:
        if not (reported := [token.experts for token in self.tokens if token.experts]):
            return None
        ids, read = np.concatenate([each.rows for each in reported]), len(self.ids) - 1
        unread = np.full(read, np.nan, np.float32)
        return Routes(read - len(ids), ids, reported[0].mixture.count, unread)

    def read_after(self, version: int) -> int:
        """How many tokens had been read when this version was replaced."""
        return max((s.end for s in self.stretches if s.version <= version), default=0)

    def add(self, version: int, tokens: list[Token]) -> None:
        self.ids += (token.id for token in tokens)
        self.tokens += tokens
        _extend(self.stretches, version, len(self.ids) - 1)


def tracks_of(
    prompt: list[int], given: list[int], pieces: Sequence[tuple[int, Piece]], boundary: float
) -> list[Track]:
    """One choice's tracks. It resumed after `given`, and each piece comes with its version."""
    most = len({version for version, _ in pieces}) + _SPARE_REREADS
    tracks: list[Track] = []
    for version, piece in pieces:
        last = tracks[-1] if tracks else None
        if not last or piece.read_by is not None:
            ids = last.ids if last else prompt + given
            history = _history(piece.read_by or [], version, len(ids) - 1), len(ids) > boundary
            if not last or history != (last.stretches, last.is_long):
                tracks.append(Track(piece.choice, ids[:], len(prompt), *history))
            if len(tracks) > most:
                raise TooCostly("it read a choice again more often than we can follow")
        tracks[-1].add(version, piece.tokens)
    return [track for track in tracks if track.tokens]


def scored_prompt(version: int, tokens: list[Token], boundary: float) -> Track:
    """A prompt is scored in one pass of one version. Its first token has no score."""
    track = Track(None, [tokens[0].id], 1, [], len(tokens) > boundary)
    track.add(version, tokens[1:])
    return track


def long_ropes(config: Any) -> list[dict[str, Any]]:
    """The LongRoPE settings in a config. A model may have one for each kind of layer."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    settings = [rope, *(each for each in rope.values() if isinstance(each, dict))]
    return [each for each in settings if each.get("rope_type") == "longrope"]


def rope_boundary(config: Any) -> float:
    """A pass that reads a position from here on uses the long factors for all that it reads."""
    lengths = (rope["original_max_position_embeddings"] for rope in long_ropes(config))
    return min(lengths, default=math.inf)


def _history(read_by: Iterable[tuple[int, int]], version: int, end: int) -> list[Stretch]:
    stretches: list[Stretch] = []
    read = 0
    for older, count in read_by:
        if older < version - _OLDEST_CACHED:
            raise TooCostly(f"it used a cache more than {_OLDEST_CACHED} versions old")
        read += count
        _extend(stretches, older, min(read, end))
    _extend(stretches, version, end)
    return stretches


def _extend(stretches: list[Stretch], version: int, end: int) -> None:
    if end > (stretches[-1].end if stretches else 0):
        if stretches and stretches[-1].version == version:
            stretches.pop()
        stretches.append(Stretch(version, end))
