"""File operations that are safe across threads, processes and power cuts.

Whatever must survive a crash is written, synced and renamed through this module.
"""

import errno
import fcntl
import os
import resource
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from pulse_p2p.common.units import show_bytes
from pulse_p2p.errors import Damaged, Unavailable

T = TypeVar("T")

FOLDER_LOCK = ".lock"
_FILLING = ".pulse-p2p.partial"
_UNSUPPORTED = errno.EINVAL, errno.ENOTSUP, errno.ENOTTY  # how a file system declines a sync
_CALL_BYTES = 1 << 30  # one call moves less than 2 GiB, and a tensor may be larger
_kept_open: set[int] = set()  # the descriptors of all handles


class Handle:
    """A file that any thread may read and write by offset.

    A handle keeps its file open, so it stays readable even if it is deleted. But a long chain has
    hundreds of patches, so all handles together use only a quarter of the process's limit on open
    files. Any further handle opens its file again for each call.
    """

    def __init__(self, path: Path, *, write: bool = False, mode: int = 0o666) -> None:
        self.path, self._flags = path, os.O_RDWR if write else os.O_RDONLY
        fd = os.open(path, self._flags | os.O_CREAT * write, mode)
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._fd = None if 0 <= limit <= 4 * len(_kept_open) else fd
        if self._fd is None:
            os.close(fd)
        else:
            _kept_open.add(fd)
            weakref.finalize(self, _close, fd)

    @property
    def size_bytes(self) -> int:
        return self._call(os.fstat).st_size

    def read(self, offset: int, size_bytes: int) -> bytes:
        data = self._call(os.pread, size_bytes, offset)
        self._expect(len(data), size_bytes)
        return data

    def read_array(self, offset: int, size_bytes: int) -> npt.NDArray[np.uint8]:
        data = np.empty(size_bytes, np.uint8)
        for start in range(0, size_bytes, _CALL_BYTES):
            part = data[start : start + _CALL_BYTES]
            self._expect(self._call(os.preadv, [part.data], offset + start), part.size)
        return data

    def write(self, offset: int, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            done = self._call(os.pwrite, rest[:_CALL_BYTES], offset)
            offset, rest = offset + done, rest[done:]

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        fd = os.open(self.path, self._flags) if self._fd is None else self._fd
        try:
            return function(fd, *arguments)
        except OSError as error:
            error.filename = str(self.path)  # so that the message says which disk is full
            raise
        finally:
            if self._fd is None:
                os.close(fd)

    def _expect(self, got_bytes: int, size_bytes: int) -> None:
        if got_bytes != size_bytes:
            raise Damaged(f"{self.path} is cut short")


class UnnamedFile(Handle):
    """A new file in a folder. It is gone with its last reference, however the process ends."""

    def __init__(self, folder: Path) -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            self.path, self._fd = folder, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._fd)


def _close(fd: int) -> None:
    _kept_open.discard(fd)
    os.close(fd)


def size_of(path: Path) -> int:
    """A file's size, or 0 if it is missing."""
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's list of names, durable."""
    fd = os.open(path, os.O_RDONLY)
    try:
        _flush(fd)
    except OSError as error:  # SMB shares, and Windows drives under WSL, cannot sync a folder
        if error.errno not in _UNSUPPORTED or not path.is_dir():
            raise
    finally:
        os.close(fd)


def _flush(fd: int) -> None:
    """On macOS, `fsync` leaves the bytes in the drive's own cache, and F_FULLFSYNC empties that."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(fd, full_sync)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        else:
            return
    os.fsync(fd)


def make_folder(path: Path, mode: int = 0o777) -> None:
    """Make a folder and its parents, durably, if they are missing."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(mode, exist_ok=True)
        sync(path.parent)


def install(source: Path, target: Path) -> None:
    """Rename a finished file or folder into place. After a crash, `target` is old or whole."""
    for path in (*source.rglob("*"), source):
        sync(path)
    source.replace(target)
    sync(target.parent)


@contextmanager
def locked(path: Path, busy: str | None = None) -> Iterator[None]:
    """Lock a file or a folder. If it is taken, wait for it, or with `busy` raise that message."""
    import filelock  # it is slow to import, and commands that only read take no lock

    path = path / FOLDER_LOCK if path.is_dir() else path
    lock = filelock.FileLock(path, thread_local=False, poll_interval=0.01)
    try:
        lock.acquire(blocking=not busy)
    except filelock.Timeout:
        raise Unavailable(busy) from None
    except OSError as error:
        error.filename = str(path)
        raise
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    """Whether someone holds a lock file.

    The probe is a shared lock, which filelock lacks, so two probes never take each other for that.
    """
    with suppress(FileNotFoundError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(file, fcntl.LOCK_UN)  # a child that was forked meanwhile would keep it
    return False


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """A locked folder for the length of the body. Whatever a killed process left is deleted."""
    make_folder(folder.parent)
    folder.mkdir(0o700, exist_ok=True)
    try:
        with locked(folder, f"another process is writing in {folder}"):
            try:
                clear(folder)
                yield folder
            finally:
                clear(folder)
                (folder / FOLDER_LOCK).unlink(missing_ok=True)
    finally:
        with suppress(OSError):  # another process is using it
            folder.rmdir()


def clear(folder: Path) -> None:
    """Delete everything in a folder but its lock."""
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != FOLDER_LOCK:
            path.unlink()


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or folder. On success it is renamed to `target`."""
    target = target.resolve()
    with scratch(target.with_name(f".{target.name}.partial")) as folder:
        yield folder / "new"
        install(folder / "new", target)


def is_vacant(folder: Path) -> bool:
    """Whether a folder is empty, apart from `lost+found` and the remains of a killed `filled`."""
    return all(path.name in (_FILLING, "lost+found") for path in folder.iterdir())


@contextmanager
def filled(folder: Path) -> Iterator[Path]:
    """Like `staged`, for an empty folder that must stay, such as a mount point or the current one.

    The files are built inside it, and moved up only once all are finished. The largest go first,
    so a crash between the moves leaves a model without its config, which no loader accepts.
    """
    with scratch(folder / _FILLING) as inner:
        yield inner / "new"
        for path in (inner / "new").rglob("*"):
            sync(path)
        for path in sorted(inner.glob("new/*"), key=lambda p: (p.is_file(), -p.stat().st_size)):
            path.rename(folder / path.name)
        sync(folder)


def require_symlinks(folder: Path) -> None:
    """Refuse a locked folder in which symbolic links cannot be made, as on exFAT."""
    (probe := folder / ".link").unlink(missing_ok=True)
    try:
        probe.symlink_to(".")
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOSYS, errno.ENOTSUP):
            raise
        raise Unavailable(f"{folder} is on a disk without symbolic links; name another") from None
    probe.unlink()


def free_space(path: Path) -> int:
    """In bytes, on the disk where `path` is or would be."""
    path = path.resolve()
    return shutil.disk_usage(next(each for each in (path, *path.parents) if each.exists())).free


def require_space(path: Path, size_bytes: int) -> None:
    """Refuse before writing `size_bytes` at `path`, which need not exist yet, if they can't fit."""
    if (free_bytes := free_space(path := path.resolve())) < size_bytes:
        raise Unavailable(
            f"{path} needs {show_bytes(size_bytes)}, but its disk has {show_bytes(free_bytes)} free"
        )
