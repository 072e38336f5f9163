"""The follow loop's own rules, with a target that only remembers what it was told."""

import shutil
import time

import pytest

from pulse_p2p.errors import Unavailable
from pulse_p2p.store.home import Home
from pulse_p2p.store.pause import PAUSE, Pause
from tests.commands import cli, refusal
from tests.model.following import Stepped, revoke_after
from tests.runs import Run


class Slot:
    def __init__(self):
        self.manifest, self.during_switch = None, lambda: None

    def served(self):
        return self.manifest

    def switch(self, manifest):
        self.during_switch()
        self.manifest = manifest

    def withdraw(self, reason):
        self.manifest = None


@pytest.fixture
def run(tmp_path):
    made = Run(tmp_path, weights=2_000)
    made.publish(3, base_every=2)
    return made


def follow(run, **options):
    return Stepped(Home(run.path), Slot(), **options)


def refuse():
    raise Unavailable("no room")


def test_a_disowned_version_is_withdrawn_at_once_and_the_next_good_one_is_served(run):
    told = []
    node = follow(run, min_interval_s=600, on_withdraw=told.append)
    assert node.step() == 2
    revoke_after(run.path, "none")
    assert node.step() is node.step() is node.target.manifest is None
    assert "version 2 is no longer part of the run" in node.error
    run.publish()
    assert (node.step(), node.error, node.withdrawn, told) == (0, None, [2], [2])


def test_a_disowned_version_is_withdrawn_even_if_its_replacement_fails(run):
    node = follow(run)
    assert node.step() == 2
    revoke_after(run.path, 1)
    node.target.during_switch = refuse
    assert node.step() is None
    assert "version 2 is no longer" in node.error and "version 1: no room" in node.error


def test_a_version_that_is_disowned_while_it_loads_is_neither_announced_nor_hooked(run):
    hooked = []
    node = follow(run, on_update=hooked.append)
    node.target.during_switch = lambda: revoke_after(run.path, "none")
    assert node.step() is node.target.manifest is None
    assert node.announced == hooked == []


def test_a_cut_to_a_version_that_is_not_held_withdraws(run):
    node = follow(run)
    assert node.step() == 2
    node.home.index.remove((), node.home.complete)
    assert node.step() == 2
    revoke_after(run.path, 1)
    assert node.step() is None


def test_a_new_key_that_keeps_every_version_withdraws_nothing(run):
    node = follow(run, min_interval_s=600)
    assert node.step() == 2
    run.publish(6, base_every=2)
    revoke_after(run.path, 8)
    assert (node.step(), node.withdrawn, node.error) == (2, [], None)
    assert 2 not in node.home.ledger.line


@pytest.mark.parametrize("ours", [0, 1, 2])
def test_a_cut_ahead_of_us_withdraws_only_a_branch_that_it_does_not_lead_back_to(run, ours):
    owner = shutil.copytree(run.path, run.root / "owner")
    if ours:
        run.publish(ours)  # by whoever stole the key
    node = follow(run)
    assert node.step() == 2 + ours
    honest = [run.publish(home=owner) for _ in range(3)]
    revoke_after(owner, 5)
    node.home.index.add([Home(owner).ledger.epoch])
    assert node.step() == 2 + ours  # nothing is known against it yet
    node.home.index.add(honest)
    assert node.step() == 2 and node.withdrawn == ([2 + ours] if ours else [])


def test_a_pin_waits_for_its_version_and_outlasts_pruning_but_not_a_cut(run):
    node = follow(run, pin=3)
    assert node.step() is None and "waiting for the pinned version 3" in node.error
    run.publish(2, base_every=2)
    assert (node.step(), node.error) == (3, None)
    run.publish(6, base_every=2)
    revoke_after(run.path, 9)
    assert node.step() == 3 and 3 not in node.home.held()
    revoke_after(run.path, "none")
    run.publish(3)
    assert node.step() is None and node.withdrawn == [3]
    assert run.publish() == (node.step() and node.target.manifest)


def test_a_pin_on_a_pruned_version_is_refused(run):
    run.publish(4, base_every=2)
    with pytest.raises(Unavailable, match=r"cannot pin version 1: the oldest .* is 4"):
        follow(run, pin=1).step()


def test_a_report_that_a_full_disk_refused_is_written_later(run, monkeypatch):
    node = follow(run)
    with monkeypatch.context() as patched:
        patched.setattr(node.home.index, "set", lambda *_: refuse())
        assert node.step() is None and node.announced == [2]
    assert node.step() == 2


def releasing(run, told):
    slot = Slot()
    return Stepped(Home(run.path), slot, release=lambda why: (told.append(why), slot.withdraw(why)))


def test_a_pause_releases_the_target_until_resume_and_outlasts_a_restart(run):
    node = releasing(run, told := [])
    assert node.step() == 2
    cli("pause", "--home", run.path)
    run.publish()
    assert (node.step(), node.step(), node.error) == (None, None, None)
    assert told == ["this server is paused until `pulse-p2p resume`"]
    node = releasing(run, told)
    assert node.step() is None
    cli("resume", "--home", run.path)
    assert node.step() == 3


def test_a_pause_for_a_while_ends_by_itself(run, monkeypatch):
    cli("pause", "--for", "2h", "--home", run.path)
    node, now = releasing(run, []), time.time()
    monkeypatch.setattr(time, "time", lambda: now + 7100)
    assert node.step() is None
    monkeypatch.setattr(time, "time", lambda: now + 7300)
    assert node.step() == 2


@pytest.mark.parametrize("duration", ["0", "soon", "2", "-1h", "99999999999d"])
def test_a_pause_of_no_usable_length_is_refused(run, duration):
    refusal("pause", f"--for={duration}", "--home", run.path)
    assert releasing(run, []).step() == 2


def test_a_switch_that_a_pause_cut_short_is_no_failure(run):
    node = releasing(run, [])
    node.target.during_switch = lambda: (node.home.index.set(PAUSE(Pause())), refuse())
    assert (node.step(), node.error) == (None, None)
    node.target.during_switch = lambda: None
    node.home.index.set(PAUSE(None))
    assert node.step() == 2


def test_a_target_that_cannot_be_released_is_kept_up_to_date_during_a_pause(run):
    cli("pause", "--home", run.path)
    assert follow(run).step() == 2
