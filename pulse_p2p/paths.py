"""Paths as users type them."""

import os
from pathlib import Path

from pulse_p2p.errors import BadInput


def expanded(path: str | os.PathLike[str]) -> Path:
    """`path`, with a leading `~` or `~user` replaced by that home folder."""
    try:
        return Path(path).expanduser()
    except (RuntimeError, ValueError):
        start = Path(path).parts[0][:32]
        raise BadInput(f"the home folder {start!r} does not exist; yours is written ~/") from None
