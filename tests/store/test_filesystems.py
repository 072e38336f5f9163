"""Homes on disks that lack something. The mount table and the failing calls are stand-ins."""

import errno
import fcntl
import os
import sqlite3
import stat
from contextlib import closing, nullcontext
from types import SimpleNamespace

import psutil
import pytest

from pulse_p2p.common.disk import sync
from pulse_p2p.engines.folders import claimed
from pulse_p2p.errors import Unavailable
from pulse_p2p.store import state
from pulse_p2p.store.home import Home, open_index
from tests.commands import refusal
from tests.runs import Run


@pytest.fixture
def mount(tmp_path, monkeypatch):
    def mount(fstype, opts="rw"):
        root = SimpleNamespace(mountpoint="/", fstype="ext4", opts="rw")
        ours = SimpleNamespace(mountpoint=str(tmp_path.resolve()), fstype=fstype, opts=opts)
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: [ours, root])

    return mount


def failing(code):
    def call(*_, **__):
        raise OSError(code, os.strerror(code))

    return call


def journal_mode(home):
    with closing(sqlite3.connect(home / "index.sqlite")) as db:
        return db.execute("PRAGMA journal_mode").fetchone()[0]


def test_a_home_on_nfs_works_without_shared_memory(tmp_path, monkeypatch, mount):
    def flock(file, how, real=fcntl.flock):
        if how & fcntl.LOCK_EX and not fcntl.fcntl(file, fcntl.F_GETFL) & os.O_RDWR:
            failing(errno.EBADF)()  # as flock(2) says of NFS
        real(file, how)

    mount("nfs4", "rw,local_lock=none")
    monkeypatch.setattr(fcntl, "flock", flock)
    reader = Home((run := Run(tmp_path, weights=400)).path)
    run.publish(4, base_every=1)
    assert reader.refresh() and list(reader.held()) == [2, 3]
    assert journal_mode(run.path) == "delete"
    run.assert_exact(run.path)


def test_a_home_that_was_moved_to_nfs_leaves_wal_mode(tmp_path, mount):
    mount("ext4")
    (run := Run(tmp_path, weights=400)).publish()
    assert journal_mode(run.path) == "wal"
    mount("nfs", "rw,nolock")
    run.assert_exact(run.path)
    assert journal_mode(run.path) == "delete"
    assert "nfs mounted with nolock" in refusal("init", "--home", tmp_path / "new")


@pytest.mark.parametrize(
    ("call", "code", "cause"),
    [
        ("fcntl.flock", errno.ENOLCK, "cannot lock files"),
        ("fcntl.flock", errno.ENOSYS, "cannot lock files"),
        ("os.chmod", errno.EPERM, "has no permissions"),
    ],
)
def test_a_disk_without_locks_or_modes_is_refused_first(tmp_path, monkeypatch, call, code, cause):
    monkeypatch.setattr(call, failing(code))
    assert cause in refusal("init", "--home", tmp_path / "home")
    assert {path.name for path in (tmp_path / "home").iterdir()} <= {".lock"}


def test_a_windows_drive_works_with_a_warning_but_not_for_out(tmp_path, monkeypatch, mount, caplog):
    def fsync(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            failing(errno.EINVAL)()

    mount("9p")
    (tmp_path / "publisher").mkdir()
    (tmp_path / "publisher").chmod(0o777)
    monkeypatch.setattr(os, "chmod", lambda *_, **__: None)
    monkeypatch.setattr(os, "symlink", failing(errno.EPERM))
    monkeypatch.setattr(os, "fsync", fsync)
    (run := Run(tmp_path, weights=400)).publish(2)
    run.assert_exact(run.path)
    assert "other users can read its keys" in caplog.text
    with pytest.raises(Unavailable, match="without symbolic links"), claimed(tmp_path / "out"):
        pass


@pytest.mark.parametrize("code", [None, errno.ENOTSUP, errno.EIO])
def test_a_sync_on_macos_empties_the_drives_cache_where_it_can(tmp_path, monkeypatch, code):
    calls = []

    def control(_, command):
        calls.append(command)
        if code:
            failing(code)()

    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    with pytest.raises(OSError) if code == errno.EIO else nullcontext():
        sync(tmp_path)
    assert calls == ([51, "fsync"] if code == errno.ENOTSUP else [51])


def test_every_connection_to_the_index_asks_for_full_syncs(tmp_path):
    (index := open_index(tmp_path / "home")).set(state.NAME("attic"))
    for db in (index._reader, index._writer):
        assert db.execute("PRAGMA fullfsync").fetchall() == [(1,)]
