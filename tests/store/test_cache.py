import shutil
import sqlite3
from contextlib import closing

import pytest

from pulse_p2p.owner import cache
from pulse_p2p.owner.publish import publish
from pulse_p2p.store import rebuild
from pulse_p2p.store.home import Home
from pulse_p2p.weights.checkpoint import Checkpoint
from tests.checkpoints import contents, flip_bit
from tests.runs import Run
from tests.store.homes import assert_sound

pytestmark = pytest.mark.usefixtures("quick_syncs")


def cached_version(run):
    held = contents(run.path / "cache")
    return next(version for version, folder in run.folders.items() if contents(folder) == held)


def publish_and_look(run, count):
    return [run.publish(base_every=100) and cached_version(run) for _ in range(count)]


@pytest.fixture
def run(tmp_path):
    made = Run(tmp_path, lr=1e-8)
    made.publish()
    return made


@pytest.fixture
def without_base(monkeypatch):
    monkeypatch.delattr(rebuild, "open_base")


def test_the_copy_is_rewritten_at_every_sixth_small_patch(run, without_base):
    assert publish_and_look(run, 12) == [0] * 5 + [6] * 6 + [12]


def test_the_copy_is_rewritten_after_each_large_patch(tmp_path, without_base):
    assert publish_and_look(Run(tmp_path, lr=1e-3), 3) == [0, 1, 2]


def test_a_copy_that_an_earlier_release_left_without_its_id_is_replaced(run):
    with closing(sqlite3.connect(run.path / "index.sqlite")) as db, db:
        assert db.execute("DELETE FROM settings WHERE name = 'cached_weights_id'").rowcount
    assert publish_and_look(run, 3) == [1, 1, 1]
    assert_sound(Home(run.path), run.folders)


def test_a_copy_that_is_behind_and_damaged_is_replaced(run):
    run.publish(2)
    flip_bit(run.path / "cache" / "model.safetensors", -6)
    assert publish_and_look(run, 2) == [3, 3]
    assert_sound(Home(run.path), run.folders)


def test_a_checkpoint_that_goes_once_it_is_signed_is_published_but_not_cached(
    run, monkeypatch, caplog
):
    folder, writer = run.next_checkpoint(), cache.FolderWriter
    run.folders[1] = shutil.copytree(folder, run.root / "kept")
    shutil.rmtree(run.path / "cache")
    with monkeypatch.context() as patched:
        patched.setattr(cache, "FolderWriter", lambda *a: shutil.rmtree(folder) or writer(*a))
        assert publish(Home(run.path), Checkpoint(folder)).version == 1
    assert "version 1 is published, but not cached" in caplog.text
    assert not (run.path / "cache").exists()
    assert publish_and_look(run, 1) == [2]
    assert_sound(Home(run.path), run.folders)
