"""A slow or failing disk holds up `held`, and never the passing on of chunks."""

import errno
import os
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import trio

from pulse_p2p.codec.envelope import pack
from pulse_p2p.common.formats import digest_of
from pulse_p2p.node.driver import TrioDriver
from pulse_p2p.node.storage import Storage
from pulse_p2p.protocols.core import discovery, events
from pulse_p2p.protocols.records.metainfo import Metainfo
from pulse_p2p.store.home import Home
from tests.node.swarms import publish, until
from tests.runs import Run


@pytest.fixture
async def line(tmp_path, start, monkeypatch):
    """A publisher, a node that it feeds, and a node that only the middle one feeds."""
    monkeypatch.setattr(discovery.Discovery, "introduced", lambda *_: None)
    run = Run(tmp_path)
    await publish(run)
    middle = await start("middle", (await start("publisher")).invite)
    last = await start("last", middle.invite)
    await last.holds(0)
    await middle.holds(0)
    return run, middle, last


def on_sync_in(folder, monkeypatch, happen):
    def fsync(fd, real=os.fsync):
        if any(os.path.samestat(os.fstat(fd), path.stat()) for path in folder.iterdir()):
            happen()
        real(fd)

    monkeypatch.setattr(os, "fsync", fsync)


async def test_a_patch_is_passed_on_before_it_is_durable_but_held_only_after(line, monkeypatch):
    (run, middle, last), disk_answers = line, threading.Event()
    on_sync_in(middle.path / "items", monkeypatch, disk_answers.wait)
    try:
        await publish(run)
        await last.holds(1)
        assert middle.held == list(Home(middle.path).held()) == [0]
    finally:
        disk_answers.set()
    await middle.holds(1)
    run.assert_exact(middle.path)


async def test_chunks_that_could_not_be_synced_are_fetched_again(line, monkeypatch):
    (run, middle, _), failures = line, [OSError(errno.EIO, "Input/output error")]

    def fail_once():
        if failures:
            patch_path = Home(middle.path).item_path(middle.node.home.ledger.head.patch_items[-1])
            patch_path.write_bytes(b"")
            raise failures.pop()

    for name in ("storage.PAUSE_S", "transfers.RETRY_S"):
        monkeypatch.setattr(f"pulse_p2p.protocols.core.{name}", 0.02)
    on_sync_in(middle.path / "items", monkeypatch, fail_once)
    await publish(run)
    await until(lambda: not failures)
    await middle.holds(1)
    run.assert_exact(middle.path)


@pytest.mark.parametrize("size_bytes", [4096, 1 << 20], ids=["from memory", "in a thread"])
async def test_a_discarded_item_stays_gone_though_a_write_was_pending(tmp_path, size_bytes):
    home, told, chunk = Home(Run(tmp_path).path), [], np.zeros(size_bytes, np.uint8)
    blob = Metainfo(2 * size_bytes, size_bytes, 2 * digest_of(chunk.data))
    async with trio.open_nursery() as nursery:
        driver = Mock(nursery=nursery, performers={}, tell=told.append)
        storage = Storage(driver, home, None)
        driver.performers[events.Scan](events.Scan(blob.item, Mock(), blob))
        finish = storage.start_write(None, blob.item, 0, pack(chunk, None))
        told.clear()
        for kind in events.Close, events.Discard:
            driver.performers[kind](kind(blob.item))
        if finish:
            await finish()
    assert not home.item_path(blob.item).exists()
    assert told == []


async def test_a_slow_deletion_stalls_no_link_and_the_item_is_then_fetched_afresh(
    tmp_path, monkeypatch
):
    home, told, chunk = Home(Run(tmp_path).path), [], bytes(range(256)) * 16
    blob = Metainfo(len(chunk), len(chunk), digest_of(chunk))
    home.item_path(blob.item).write_bytes(chunk)
    is_deleting, may_finish = threading.Event(), threading.Event()

    def unlink(path, real=os.unlink):
        is_deleting.set()
        assert may_finish.wait(10)
        real(path)

    monkeypatch.setattr(os, "unlink", unlink)
    async with trio.open_nursery() as nursery:
        driver = TrioDriver(Mock(), nursery)
        driver.tell = told.append
        Storage(driver, home, None)
        driver.performers[events.Discard](events.Discard(blob.item))
        driver.performers[events.Scan](events.Scan(blob.item, Mock(), blob))
        await until(is_deleting.is_set)
        may_finish.set()
    assert [scanned.missing for scanned in told] == [{0}]
