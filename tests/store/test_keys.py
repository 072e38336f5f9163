"""Key files, and `rotate-key` on one home."""

import os
import shutil

import pytest

from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.owner.epochs import rotate_key
from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import OWNER_KEY, PUBLISHING_KEY, Home
from pulse_p2p.store.keys import read_key
from pulse_p2p.weights.checkpoint import Checkpoint
from tests.processes import cli
from tests.runs import Run
from tests.store.homes import assert_sound, damage_record, state


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path, weights=2000, private=True)
    run.publish(3)
    return run


def rotate(run, after=None):
    return rotate_key(Home(run.path), run.path / OWNER_KEY, after)


def test_keys_are_private_to_their_user_whatever_the_umask(tmp_path):
    umask = os.umask(0)
    try:
        (tmp_path / "publisher").mkdir()
        rotate(run := Run(tmp_path, private=True))
    finally:
        os.umask(umask)
    assert [key.stat().st_mode & 0o777 for key in run.path.rglob("*.key")] == [0o600] * 3
    assert run.path.stat().st_mode & 0o777 == 0o700


def test_a_key_that_strays_into_a_checkpoint_is_not_published(run):
    for key in run.path.glob("*.key"):
        shutil.copy(key, (folder := run.next_checkpoint()) / "notes.txt")
        with pytest.raises(BadInput, match=f"'notes.txt' holds this home's {key.name}"):
            publish(Home(run.path), Checkpoint(folder))


def test_a_key_file_may_be_retyped_but_not_mistyped(tmp_path):
    (path := tmp_path / "key").write_text("5A " * 32 + "\r\n", "utf-8-sig")
    assert read_key(path) == b"\x5a" * 32
    for content in (b"5a" * 31, b"5a" * 31 + b"5g", b"\xff" * 64):
        path.write_bytes(content)
        with pytest.raises(BadInput, match="not a key file") as refusal:
            read_key(path)
        assert "5a5a" not in str(refusal.value)


def test_rotating_keeps_the_versions_up_to_the_named_one(run, tmp_path):
    old_key, kept = read_key(run.path / PUBLISHING_KEY), Home(run.path).require(1)
    offline = (run.path / OWNER_KEY).rename(tmp_path / "offline.key")
    flags = ["--owner-key", offline, "--after", kept.digest.hex()[:12]]
    assert cli("rotate-key", "--home", run.path, *flags) == "epoch 1 starts at version 2"
    assert read_key(run.path / PUBLISHING_KEY) != old_key and not (run.path / OWNER_KEY).exists()
    assert (run.publish().previous, Home(run.path).invite([]).lowest_epoch) == (kept.digest, 1)
    assert_sound(Home(run.path), run.folders)


def test_rotating_after_none_starts_again_from_version_0(run):
    rotate(run, "none")
    assert Home(run.path).held() == {}
    assert (run.publish().version, list(Home(run.path).held())) == (0, [0])
    run.assert_exact(run.path, 0)


def test_a_refused_rotation_changes_nothing(run, tmp_path):
    before, home = state(run.path), Home(run.path)
    for key, after, cause in [
        (tmp_path / "gone", None, "does not exist"),
        (run.path / PUBLISHING_KEY, None, "not the owner key"),
        (run.path / OWNER_KEY, "7", "no manifest here"),
        (run.path / OWNER_KEY, home.require().digest.hex()[:11], "no manifest here"),
    ]:
        with pytest.raises(BadInput, match=cause):
            rotate_key(home, key, after)
    assert state(run.path) == before


def test_a_home_that_has_not_heard_the_head_does_not_revoke_every_version(run, tmp_path):
    new = Home.join(tmp_path / "new", Home(run.path).invite([]))
    for heard in ([], [Home(run.path).ledger.epoch]):
        new.index.add(heard)
        with pytest.raises(Unavailable, match="let its node run"):
            rotate_key(new, run.path / OWNER_KEY)


def test_no_epoch_number_is_signed_twice_when_its_record_is_damaged(run):
    damage_record(run.path, lost := rotate(run))
    assert rotate(run).epoch > lost.epoch
    run.publish()
    assert_sound(Home(run.path), run.folders)
