"""Disks that lose power or fill up, at every call that changes them.

A power cut runs no clean-up, so one pass is enough: after each call, note what the disk would hold
if the power went then. SQLite's transactions are taken to be atomic and durable.
"""

import errno
import os
import re
import sqlite3
import stat
import threading
from contextlib import closing, contextmanager, nullcontext
from itertools import count, product

import pytest

from pulse_p2p.store.index import Index

CHANGES = ["pwrite", "fsync", "rename", "replace", "mkdir", "symlink", "unlink", "rmdir"]
NEED_SPACE = CHANGES[:-2]


@contextmanager
def intercepted(names, root, around):
    """Puts `around(name, arguments)` round these calls of `os`, and transactions under `root`."""

    def wrapped(name, real):
        def call(*arguments, **options):
            with around(name, arguments):
                return real(*arguments, **options)

        return call

    @contextmanager
    def transaction(index, real=Index._transaction, **options):
        is_ours = index._path.is_relative_to(root)
        watched = around("transaction", (index,)) if is_ours else nullcontext()
        with watched, real(index, **options) as db:
            yield db

    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setattr(os, name, wrapped(name, getattr(os, name)))
        patch.setattr(Index, "_transaction", transaction)
        yield


class PowerCuts:
    """Inside `watching`, gathers each distinct image of `root` that a power cut could leave.

    Unsynced bytes and unsynced names are each either all dropped or all kept, which makes four
    images a moment. `images` maps each to whether the job had ended by the last such moment.
    """

    def __init__(self, root):
        self.root, self.images = root, {}
        self._files, self._live, self._durable = {}, {}, {}  # by inode
        self._lock = threading.RLock()

    @contextmanager
    def watching(self):
        self._top = self._scan(self.root)
        self._durable = dict(self._live)
        try:
            with intercepted(CHANGES, self.root, self._around):
                yield self
            self._note(ended=True)
        finally:
            for fd in self._files.values():
                os.close(fd)

    def each(self, folder):
        """Write out each image in turn. Yields its path, and whether the job had ended."""
        for number, (image, ended) in enumerate(self.images.items()):
            folder.mkdir(exist_ok=True)
            _write(folder / str(number), image)
            yield folder / str(number), ended

    @contextmanager
    def _around(self, name, arguments):
        with self._lock:
            yield
            self._note(synced=os.fstat(arguments[0]).st_ino if name == "fsync" else None)

    def _note(self, synced=None, ended=False):
        self._scan(self.root)
        if synced in self._live:
            self._durable[synced] = self._live[synced]
        for names, data in product((self._durable, self._live), repeat=2):
            self.images[self._image(self._top, names, data)] = ended

    def _scan(self, path):
        """A link is its target, a file its bytes, and a folder a dict of names to inodes."""
        status = path.lstat()
        inode = status.st_ino
        if inode not in self._files:  # while it is open, no new file can take its number
            self._files[inode] = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        if stat.S_ISLNK(status.st_mode):
            self._live[inode] = self._durable[inode] = str(path.readlink())
        elif stat.S_ISDIR(status.st_mode):
            children = (child for child in path.iterdir() if not _is_passing(child.name))
            self._live[inode] = {child.name: self._scan(child) for child in children}
        elif path.suffix == ".sqlite":
            self._live[inode] = self._durable[inode] = _committed(path)
        else:
            self._live[inode] = path.read_bytes()
        return inode

    def _image(self, inode, names, data):
        if not isinstance(live := self._live[inode], dict):
            return data.get(inode, b"")
        entries = names.get(inode, {}) | {n: i for n, i in live.items() if n.endswith(".sqlite")}
        return frozenset((name, self._image(child, names, data)) for name, child in entries.items())


def _is_passing(name):
    return re.search(r"(-wal|-shm|-journal|\.lock)$|^(status|fleet)\.", name)


def _committed(path):
    with closing(sqlite3.connect(path)) as db:
        return db.serialize() if db.execute("PRAGMA page_count").fetchone()[0] else b""


def _write(path, image):
    if isinstance(image, bytes):
        path.write_bytes(image)
    elif isinstance(image, str):
        path.symlink_to(image)
    else:
        path.mkdir()
        for name, child in image:
            _write(path / name, child)


class FullDisk:
    """Inside `filling`, the disk takes `room` more calls, and refuses all after that."""

    def __init__(self, room):
        self.room, self.refused = room, 0

    def filling(self, root):
        return intercepted(NEED_SPACE, root, self._around)

    @contextmanager
    def _around(self, name, arguments):
        self.room -= 1
        self.refused += self.room < 0
        if self.room < 0 and name == "transaction":
            with arguments[0]._explained(), closing(sqlite3.connect(":memory:")) as db:
                db.executescript("PRAGMA max_page_count = 1; CREATE TABLE too_large (x)")
        if self.room < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        yield


def full_disks():
    """Disks with ever more room, up to the first that refused nothing."""
    for room in count():
        yield (disk := FullDisk(room))
        if not disk.refused:
            return
