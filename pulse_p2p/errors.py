"""Errors, split by how their reader should respond. Any other exception is a bug.

A message is one line that names the cause and, where there is one, the remedy.
"""

import re

# Python calls these unprintable, but names are written with them: the joiners inside emoji and
# Persian words, the letters of a region's flag, emoji that are newer than Python, and a wide space.
_HARMLESS = (
    r"(?<=[^\x00-\x7f\u200c\u200d])[\u200c\u200d](?=[^\x00-\x7f\u200c\u200d])"
    r"|\U0001f3f4[\U000e0030-\U000e007a]{1,6}\U000e007f|[\U0001f300-\U0001faff\u3000]"
)
_UNUSUAL = re.compile(f"({_HARMLESS})|[^ -~]")


class PulseError(Exception):
    """A refusal that the user can act on."""


class BadInput(PulseError):
    """An argument, file or message is not what it must be. From a peer, it is an offence."""


class Damaged(BadInput):
    """Bytes do not match their hash or do not decode: get them again."""


class Incomplete(BadInput):
    """A checkpoint lacks a part that its writer may yet add."""


class NotFinite(BadInput):
    """Training has diverged: a weight that was finite is now NaN or infinite."""


class NewerFormat(PulseError):
    """A later release wrote this: upgrade. From a peer, it is no offence."""

    def __init__(self, what: str, version: int) -> None:
        super().__init__(f"{what} has format {version}, which is too new; upgrade pulse-p2p")


class Unavailable(PulseError):
    """A resource (a port, a lock, a peer, a version, disk space) cannot be had right now."""


class Withdrawn(Unavailable):
    """The weights in use are no longer part of the run: stop offering them."""

    def __init__(self, version: int) -> None:
        super().__init__(f"version {version} is no longer part of the run, so it is out of service")
        self.version = version


def describe(error: BaseException) -> str:
    """One line that is safe to print, whatever a file or a peer put into the message."""
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return printable(text[:1000])


def printable(text: str) -> str:
    """`text` with line breaks and terminal escapes spelt out."""
    return _UNUSUAL.sub(lambda m: m[0] if m[1] or m[0].isprintable() else ascii(m[0])[1:-1], text)
