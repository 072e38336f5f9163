"""Delete a run from a home, and nothing that the user put there.

The node's identity stays, since invites and gateways know the node by it. The index goes last, so
after a crash the command can be run again.
"""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from pulse_p2p.common.disk import is_locked, locked, sync
from pulse_p2p.errors import Unavailable
from pulse_p2p.node import status
from pulse_p2p.store import drafts, milestones, spans
from pulse_p2p.store.home import OWNER_KEY, PUBLISH_LOCK, PUBLISHING_KEY, SECRET_KEY, Home
from pulse_p2p.store.work import CREDITS

STOP_S = 60.0  # for a node to finish a switch of versions, and stop
_POLL_S = 0.05
_LOCK = "forget.lock"
_ENGINE_ENTRY = re.compile(
    r"\.?v\d{6,}-[0-9a-f]{12}(\.partial)?|current|vllm\.log|\.(withdrawn|lock|sparse_disk|imports)"
)


def irreplaceable(path: Path) -> list[str]:
    """What the home has that joining the run again would not bring back."""
    found = [name for name in (OWNER_KEY, PUBLISHING_KEY, CREDITS) if (path / name).exists()]
    return found + ["milestones"] * bool(milestones.folders(path))


def is_being_forgotten(path: Path) -> bool:
    """A command that runs a node on the home stops when it sees this."""
    return is_locked(path / _LOCK)


def forget(home: Home) -> int:
    """Stop the home's node, delete the run, and return the bytes freed."""
    path = home.path
    with ExitStack() as stack:
        stack.enter_context(locked(path / _LOCK))
        deadline = time.monotonic() + STOP_S
        while status.is_running(path):
            if time.monotonic() >= deadline:
                raise Unavailable(f"the node on {path} has not stopped; stop it, and try again")
            time.sleep(_POLL_S)
        stack.enter_context(status.claim(path, wait=True))
        stack.enter_context(locked(path / PUBLISH_LOCK))
        freed_bytes = sum(map(_delete, list(_contents(path))))
        for name in ("items", "cache", "tmp", drafts.DRAFTS, "engine", milestones.MILESTONES):
            with suppress(OSError):  # it is missing, or has something of the user's in it
                (path / name).rmdir()
        sync(path)
        freed_bytes += sum(map(_delete, sorted(path.glob("index.sqlite*"))))
        sync(path)
    return freed_bytes


def _contents(path: Path) -> Iterator[Path]:
    for pattern in (
        "items/*",
        "cache/*",
        "tmp/*",
        drafts.FOLDERS,
        milestones.STAGING,
        spans.STAGING,
        *status.LASTING,
        f"{CREDITS}*",
    ):
        yield from path.glob(pattern)
    yield from (folder for folder, _ in milestones.folders(path))
    yield from (entry for entry in path.glob("engine/*") if _ENGINE_ENTRY.fullmatch(entry.name))
    yield from filter(Path.exists, map(path.joinpath, (SECRET_KEY, PUBLISHING_KEY, OWNER_KEY)))


def _delete(path: Path) -> int:
    size_bytes = path.lstat().st_size
    if path.is_symlink() or not path.is_dir():
        path.unlink()
        return size_bytes
    size_bytes = sum(entry.lstat().st_size for entry in path.rglob("*") if not entry.is_dir())
    shutil.rmtree(path)
    return size_bytes
