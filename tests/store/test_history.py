"""A long history costs a step no more work, and a rebuild no more open files."""

import cProfile
import os
import resource
from contextlib import contextmanager

import pytest

from pulse_p2p.errors import Unavailable
from pulse_p2p.owner.publish import publish
from pulse_p2p.store import rebuild, state
from pulse_p2p.store.home import Home
from pulse_p2p.store.retention import prune
from pulse_p2p.store.verify import known_damage
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.snapshot import hash_blocks
from tests.checkpoints import contents, write_chain, write_folder
from tests.runs import Run

pytestmark = pytest.mark.usefixtures("quick_syncs")


@contextmanager
def open_files_limited():
    """To 64, or in a test process that has many open already, to half as many again."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(64, len(os.listdir("/dev/fd")) * 3 // 2)  # noqa: PTH208
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_long_chain_rebuilds_with_few_open_files(tmp_path):
    head = (run := Run(tmp_path, weights=400, lr=1e-4)).publish(90, base_every=100)
    home = Home(run.path)
    with open_files_limited():
        run.assert_exact(run.path)
        reading = rebuild.open_version(home, head)
    run.publish(2, base_every=1)
    with pytest.raises(Unavailable, match="was pruned"), rebuild.diagnosed(home, head):
        hash_blocks(reading)


def test_many_shards_need_few_open_files(tmp_path):
    tensors = {f"w{n}": ("U8", [1], bytes([n])) for n in range(90)}
    folder, home = write_folder(tmp_path / "model", tensors, 90), Home.create(tmp_path / "home", [])
    with open_files_limited():
        rebuild.checkout(home, publish(home, Checkpoint(folder)), tmp_path / "out")
    assert contents(tmp_path / "out") == contents(folder)


def test_a_step_makes_no_more_calls_late_in_a_run(tmp_path):
    home, calls = Home.create(tmp_path / "home", []), {}
    home.index.set(state.KEEP_ALL(True))

    def step(folder):
        head = publish(home, Checkpoint(folder), base_every=5, cache=False)
        rebuild.checkout(home, home.require(), tmp_path / f"out-{head.version}")
        prune(home), home.disk_bytes(), known_damage(home)

    for version, folder in enumerate(write_chain(tmp_path, 63, weights=400, lr=1e-4)):
        if version % 50 in (11, 12):
            with cProfile.Profile() as profile:
                step(folder)
            calls[version] = sum(entry.callcount for entry in profile.getstats())
        else:
            publish(home, Checkpoint(folder), base_every=5, cache=False)
    waiting = 150  # calls that depend on how the threads happen to take turns
    assert calls[62] < calls[12] + waiting


def test_disk_use_follows_downloads_damage_and_pruning(tmp_path):
    home = Home((run := Run(tmp_path, weights=400)).path)

    def assert_counted():
        home.refresh()
        assert home.disk_bytes() == sum(path.stat().st_size for path in home.items.iterdir())

    for _ in range(8):
        head = run.publish(base_every=2)
        assert_counted()
    home.index.mark_damaged(home.bases()[-1].blocks_item)
    home.index.remove((), head.patch_items)  # as if it were still being downloaded
    assert_counted()
    os.truncate(home.item_path(head.patch.item), 10)
    assert_counted()


def test_verify_does_not_take_pruning_for_damage(tmp_path, monkeypatch):
    (run := Run(tmp_path, weights=400)).publish(4, base_every=2)

    def find_damage(home, manifests, real=rebuild.find_damage):
        if len(run.folders) == 4:
            run.publish(2, base_every=1)
        return real(home, manifests)

    monkeypatch.setattr(rebuild, "find_damage", find_damage)
    rebuild.verify(home := Home(run.path))
    assert (list(home.held()), known_damage(home)) == ([4, 5], [])


@pytest.mark.parametrize("read", ["records", "spans", "get", "changes", "record_digests", "items"])
def test_a_refresh_that_fails_once_is_made_up_by_the_next(tmp_path, monkeypatch, read):
    def fail(*_):
        raise Unavailable("the index is busy")

    home = Home((run := Run(tmp_path, weights=400)).path)
    run.publish(4, base_every=1)
    with monkeypatch.context() as patched, pytest.raises(Unavailable):
        patched.setattr(home.index, read, fail)
        home.refresh()
    assert home.refresh()
    assert list(home.held()) == [2, 3]
