"""Each job, stopped at each write by a power cut and by a full disk, and at random by a kill."""

import shutil

import pytest

from pulse_p2p.common.disk import Handle, sync
from pulse_p2p.engines.folders import Folders, claimed
from pulse_p2p.errors import PulseError
from pulse_p2p.owner.epochs import rotate_key
from pulse_p2p.owner.publish import publish
from pulse_p2p.protocols.records.invite import Invite
from pulse_p2p.store import state
from pulse_p2p.store.home import OWNER_KEY, Home
from pulse_p2p.store.rebuild import checkout
from pulse_p2p.store.retention import prune
from pulse_p2p.weights.checkpoint import Checkpoint
from tests.checkpoints import contents, write_folder
from tests.runs import Run
from tests.store.disks import PowerCuts, full_disks
from tests.store.homes import assert_sound
from tests.store.kills import Trial

pytestmark = pytest.mark.usefixtures("quick_syncs")


class Job:
    """`act` works in the folder `disk`. `check` judges what is left, and then finishes the job."""

    versions = 0

    def __init__(self, tmp_path):
        self.run = Run(tmp_path, weights=400)
        Home(self.run.path).index.set(state.KEEP_ALL(True))
        self.signed = [self.run.publish(base_every=2) for _ in range(self.versions)]
        self.disk = tmp_path / "disk"
        shutil.copytree(self.run.path, self.disk / "home")


class Init(Job):
    def act(self, disk):
        Home.create(disk / "new" / "home", [], private=True)

    def check(self, disk, ended):
        if not Home.has_run(disk / "new" / "home"):
            assert not ended
            self.act(disk)
        home = Home(disk / "new" / "home")
        assert (len(home.ledger.records), home.items.is_dir()) == (1, True)
        assert home.publishing_key() and home.secret()
        rotate_key(home, home.path / OWNER_KEY)


class Join(Job):
    def act(self, disk):
        Home.join(disk / "new", Invite(bytes(32), 0, (), b"s" * 32))

    def check(self, disk, ended):
        if not Home.has_run(disk / "new"):
            assert not ended
            self.act(disk)
        assert Home(disk / "new").secret() == b"s" * 32 and (disk / "new" / "items").is_dir()


class PublishFirst(Job):
    def __init__(self, tmp_path):
        super().__init__(tmp_path)
        self.new, self.next = self.run.next_checkpoint(), self.run.next_checkpoint()

    def act(self, disk):
        publish(Home(disk / "home"), Checkpoint(self.new), base_every=2)

    def check(self, disk, ended):
        home, folders = Home(disk / "home"), [*self.run.folders.values(), self.new]
        stored = list(home.held().values())
        assert stored == list(home.ledger.line.values())  # nothing is signed that is not held
        assert stored[: self.versions] == self.signed
        assert len(stored) >= self.versions + ended
        assert publish(home, Checkpoint(self.next)).version == len(stored)
        assert_sound(home, [*folders[: len(stored)], self.next])


class PublishPatch(PublishFirst):
    versions = 1


class PublishBase(PublishFirst):
    versions = 2


class RotateKey(Job):
    versions = 1

    def act(self, disk):
        rotate_key(Home(disk / "home"), disk / "home" / OWNER_KEY)

    def check(self, disk, ended):
        if Home(disk / "home").ledger.epoch.epoch == 0:
            assert not ended
            self.act(disk)
        home = Home(disk / "home")
        manifest = publish(home, Checkpoint(self.run.folders[0]))
        assert (manifest.epoch, manifest.version) == (1, 1)
        assert_sound(home, [self.run.folders[0]] * 2)


class Gc(Job):
    versions = 7

    def act(self, disk):
        (home := Home(disk / "home")).index.set(state.KEEP_ALL(False))
        prune(home)

    def check(self, disk, ended):
        assert Home(disk / "home").held().keys() >= {4, 5, 6}
        assert_sound(Home(disk / "home"), self.run.folders)
        self.act(disk)
        home = Home(disk / "home")
        assert list(home.held()) == [4, 5, 6]
        assert {path.name for path in home.items.iterdir()} == {i.hex() for i in home.complete}


class Checkout(Job):
    versions = 2

    def act(self, disk):
        checkout(Home(disk / "home"), self.signed[1], disk / "new" / "out")

    def check(self, disk, ended):
        if not (disk / "new" / "out").exists():
            assert not ended
            self.act(disk)
            assert [path.name for path in (disk / "new").iterdir()] == ["out"]
        assert contents(disk / "new" / "out") == contents(self.run.folders[1])


class FirstFolder(Job):
    versions, before = 3, ()

    def __init__(self, tmp_path):
        super().__init__(tmp_path)
        for version in self.before:
            self.act(self.disk, version)

    def act(self, disk, version=2):
        with claimed(disk / "out"):
            Folders(Home(disk / "home"), disk / "out").switch(self.signed[version])

    def check(self, disk, ended):
        current, new = disk / "out" / "current", contents(self.run.folders[2])
        old = contents(self.run.folders[1]) if self.before else None
        assert (contents(current) if current.is_symlink() else None) in (new, new if ended else old)
        self.act(disk)
        assert contents(current) == new


class SwitchFolder(FirstFolder):
    before = (0, 1)


JOBS = [Init, Join, PublishFirst, PublishPatch, PublishBase, RotateKey, Gc, Checkout]
JOBS += [FirstFolder, SwitchFolder]


@pytest.mark.parametrize("kind", JOBS)
def test_a_power_cut_at_any_moment_loses_nothing_that_was_acknowledged(kind, tmp_path):
    job = kind(tmp_path)
    with PowerCuts(job.disk).watching() as cuts:
        job.act(job.disk)
    assert len(cuts.images) > 4
    for disk, ended in cuts.each(tmp_path / "after"):
        job.check(disk, ended)


@pytest.mark.parametrize("kind", JOBS)
def test_a_disk_that_fills_at_any_write_gives_an_error_and_loses_nothing(kind, tmp_path):
    job = kind(tmp_path)
    for number, full in enumerate(full_disks()):
        disk, ended = shutil.copytree(job.disk, tmp_path / f"disk-{number}", symlinks=True), False
        try:
            with full.filling(disk):
                job.act(disk)
            ended = True
        except (PulseError, OSError) as error:
            assert "No space left" in str(error) or "disk is full" in str(error)
        job.check(disk, ended)
    assert number > 0


@pytest.mark.slow
def test_kill_9_at_random_moments_loses_nothing_that_was_acknowledged(tmp_path):
    """scripts/check/kills.py does this 200 times."""
    with Trial(tmp_path, seed=0) as trial:
        trial.run_for(kills=8)
    assert len(trial.kills) == 4


def test_the_model_of_a_power_cut_drops_what_was_not_synced(tmp_path):
    disk = write_folder(tmp_path / "disk", {}, files={})
    with PowerCuts(disk).watching() as cuts:
        for name in ("synced", "unsynced", "unnamed"):
            Handle(disk / name, write=True).write(0, b"data")
            sync(disk if name == "unsynced" else disk / name)
    after = [contents(path) for path, ended in cuts.each(tmp_path / "after") if ended]
    outcomes = {(image["synced"], image["unsynced"], image.get("unnamed")) for image in after}
    assert outcomes == {(b"data", u, n) for u in (b"", b"data") for n in (None, b"data")}
