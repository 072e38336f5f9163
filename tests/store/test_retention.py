import errno

import pytest

from pulse_p2p.store import state
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import open_version
from pulse_p2p.store.retention import hold, prune
from pulse_p2p.weights.snapshot import hash_blocks
from tests.runs import Run


def test_the_two_newest_bases_and_their_chains_are_kept(tmp_path):
    run = Run(tmp_path)
    run.publish(11, base_every=3)
    home = Home(run.path)
    assert list(home.ledger.line) == list(home.held()) == [6, 7, 8, 9, 10]
    assert {path.name for path in home.items.iterdir()} == {item.hex() for item in home.complete}
    run.assert_exact(run.path, 6)
    run.assert_exact(run.path, 10)


def test_an_archive_loses_nothing_until_it_is_told_to(tmp_path):
    run = Run(tmp_path)
    home = Home(run.path)
    home.index.set(state.KEEP_ALL(True))
    run.publish(8, base_every=2)
    assert prune(home) == 0
    run.assert_exact(run.path, 0)
    home.index.set(state.KEEP_ALL(False))
    assert prune(home) > 0
    assert list(home.held()) == [4, 5, 6, 7]


def test_a_tight_disk_keeps_one_base_and_the_last_patches_before_it(tmp_path):
    run = Run(tmp_path, lr=1e-7, weights=400_000)
    head = run.publish(8, base_every=6)
    home = Home(run.path)
    home.index.set(state.MAX_DISK(1))
    prune(home)
    assert list(home.held()) == [6, 7]
    assert home.has_patch(home.ledger.line[5])
    assert home.disk_bytes() < 1.1 * head.base_bytes
    run.assert_exact(run.path)


@pytest.mark.parametrize("max_disk", [None, 1])
def test_a_hold_keeps_versions_with_one_more_base_until_it_lapses(tmp_path, monkeypatch, max_disk):
    run = Run(tmp_path, lr=1e-7, weights=400_000)
    (home := Home(run.path)).index.set(state.MAX_DISK(max_disk))
    hold(home, 3)
    run.publish(11, base_every=2)
    prune(home)
    assert list(home.held()) == list(range(2, 11))
    assert [m.version for m in home.bases() if home.has_base(m) and m.version < 8] == [2]
    run.assert_exact(run.path, 5)
    monkeypatch.setattr("pulse_p2p.store.retention.HOLD_S", 0)
    hold(home, 3)
    prune(home)
    assert min(home.held()) >= 8


def test_a_checkout_in_progress_survives_pruning(tmp_path):
    run = Run(tmp_path)
    old = run.publish(2)
    reading = open_version(Home(run.path), old)
    run.publish(4, base_every=1)
    assert old.version not in Home(run.path).held()
    assert hash_blocks(reading).weights_id == old.weights_id


def test_bases_are_marked_sooner_when_patches_are_large(tmp_path):
    dense, sparse = Run(tmp_path, name="dense", lr=1.0, weights=2000), Run(tmp_path, lr=1e-7)
    assert dense.publish(34).base_version == 32
    assert sparse.publish(34).base_version == 0


def test_a_reader_sees_every_change_however_far_behind_it_is(tmp_path):
    run = Run(tmp_path, weights=100)
    head = run.publish(2)
    reader, writer = Home(run.path), Home(run.path)
    for count in (1, 500):  # within the log of changes, and beyond it
        writer.index.add(complete=[(count + n).to_bytes(16) for n in range(count)])
        writer.index.mark_damaged(count.to_bytes(16))
        reader.refresh()
        assert (reader.complete, reader.damaged) == (
            Home(run.path).complete,
            Home(run.path).damaged,
        )
    writer.index.remove((), head.patch_items)
    reader.refresh()
    assert list(reader.held()) == [0]


@pytest.mark.parametrize("chore", ["prune", "Cache.update"])
def test_a_version_that_was_signed_is_reported_though_tidying_up_fails(
    tmp_path, monkeypatch, caplog, chore
):
    def fail(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(f"pulse_p2p.owner.publish.{chore}", fail)
    run = Run(tmp_path, weights=400)
    assert run.publish(2, base_every=1).version == 1
    assert "version 1 is published, but tidying up failed: Permission denied" in caplog.text
    run.assert_exact(run.path)
