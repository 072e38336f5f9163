"""Paths as users type them."""

import errno
import os
from pathlib import Path

from pulse_p2p.errors import BadInput


def expanded(path: str | os.PathLike[str]) -> Path:
    """`path`, with a leading `~` or `~user` replaced by that home folder.

    Every path from a user passes through here, so this also refuses those that can name nothing.
    """
    if not (text := os.fspath(path)):
        raise BadInput("the path is empty; the current folder is written .")
    if "\0" in text:
        raise BadInput(f"the path {text[:200]!r} has a NUL character")
    try:
        result = Path(path).expanduser()
    except (RuntimeError, ValueError):
        if (start := Path(path).parts[0][:32]) == "~":
            raise BadInput(f"this user has no home folder for {text}; give a full path") from None
        raise BadInput(f"the home folder {start!r} does not exist; yours is written ~/") from None
    try:
        result.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise BadInput(f"{result} leads into a loop of symbolic links") from None
    return result
