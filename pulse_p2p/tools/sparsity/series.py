"""Which checkpoints a user means, in which order, and at which steps."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from pulse_p2p.errors import BadInput
from pulse_p2p.net.hub import locate
from pulse_p2p.publishing.folders import scan

_NUMBER = re.compile(r"([0-9]{1,18})")


def find_series(names: Sequence[str]) -> list[tuple[int, Path]]:
    """Each checkpoint's step and path. A single name means the checkpoints in that folder."""
    paths = [locate(name) for name in names]
    if len(paths) == 1:
        series = [(saved.step, saved.path) for saved in scan(paths[0], None)]
        if len({step for step, _ in series}) < len(series):
            raise BadInput(f"{paths[0]} has two checkpoints with one number; name those to compare")
    else:
        series = sorted(zip(_steps(names), paths, strict=True))
    if len(series) < 2:
        raise BadInput("give two checkpoints or more, or one folder of numbered checkpoints")
    return series


def natural_order(name: str) -> list[str | int]:
    """A sort key that reads digits as numbers, so that 9 comes before 10."""
    return [int(part) if n % 2 else part for n, part in enumerate(_NUMBER.split(name))]


def _steps(names: Sequence[str]) -> Sequence[int]:
    """Take the steps from the one number in which the names differ, or else from their order."""
    parts = [natural_order(os.path.normpath(name)) for name in names]
    if len(set(map(len, parts))) == 1:
        varying = [column for column in zip(*parts, strict=True) if len(set(column)) > 1]
        if len(varying) == 1 and isinstance(varying[0][0], int):
            if len(set(varying[0])) < len(names):
                raise BadInput("a checkpoint is named twice")
            return varying[0]
    return range(len(names))
