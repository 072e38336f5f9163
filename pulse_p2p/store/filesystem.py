"""What a home needs of its file system: locks, shared memory for SQLite, and private modes."""

import logging
from pathlib import Path
from typing import NamedTuple

import psutil

from pulse_p2p.common.disk import FOLDER_LOCK, is_locked
from pulse_p2p.errors import Unavailable

log = logging.getLogger(__name__)

# Other machines may mount these too. `9p` and `drvfs` are a Windows drive under WSL.
_REMOTE = (
    *("nfs", "cifs", "smb", "afp", "webdav", "lustre", "gpfs", "ceph", "beegfs", "weka", "panfs"),
    *("gfs2", "ocfs2", "9p", "drvfs", "virtiofs", "vboxsf", "fuse"),
)
# With these mount options, a lock keeps out only the processes of this machine.
_LOCAL_LOCKS = {"nolock", "nolocks", "nobrl", "localflock"} | {
    f"local_lock={kind}" for kind in ("all", "flock", "posix")
}
_REMEDY = "name a --home on a local disk"


class _Mount(NamedTuple):
    kind: str
    options: set[str]


def can_share_memory(folder: Path) -> bool:
    """Whether all who open a file here see one mapping of it, as SQLite's WAL mode requires."""
    return not _mount_of(folder).kind.startswith(_REMOTE)


def require_locks(home: Path, *, is_new: bool) -> None:
    """Refuse a home whose locks would not keep two writers apart."""
    mount = _mount_of(home)
    if is_new and (options := mount.options & _LOCAL_LOCKS):
        raise Unavailable(
            f"{home} is on {mount.kind} mounted with {min(options)}, so its locks would not keep "
            f"other machines from damaging it; {_REMEDY}"
        )
    (probe := home / FOLDER_LOCK).touch()
    try:
        is_locked(probe)
    except OSError as error:
        raise Unavailable(f"cannot lock files in {home} ({error.strerror}); {_REMEDY}") from None


def make_private(home: Path) -> None:
    try:
        home.chmod(0o700)
    except OSError as error:
        raise Unavailable(
            f"cannot make {home} private ({error.strerror}): it is another user's, "
            f"or its disk is read-only or has no permissions, like exFAT; {_REMEDY}"
        ) from None
    if home.stat().st_mode & 0o077:
        log.warning("the disk of %s ignores permissions, so other users can read its keys", home)


def _mount_of(folder: Path) -> _Mount:
    mounts = {Path(mount.mountpoint): mount for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    mount = next((mounts[path] for path in (folder, *folder.parents) if path in mounts), None)
    return _Mount(mount.fstype, set(mount.opts.split(","))) if mount else _Mount("", set())
