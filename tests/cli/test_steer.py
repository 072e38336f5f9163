"""`rollback`, `keep`, `end` and `forget`, as a run's owner and its volunteers use them."""

import json
from contextlib import closing

import pytest

from pulse_p2p.node.background import BackgroundNode
from pulse_p2p.node.settings import Settings
from pulse_p2p.owner import forget
from pulse_p2p.store.home import Home
from tests.checkpoints import contents, write_chain
from tests.commands import cli, refusal
from tests.processes import LOOPBACK, PATIENCE_S


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    return write_chain(tmp_path_factory.mktemp("chain"), 5, weights=20_000)


@pytest.fixture
def run(tmp_path, chain):
    return Run(tmp_path / "home", chain)


class Run:
    """Versions 0 to 2, with ten steps between them."""

    def __init__(self, path, chain):
        self.path, self.chain, self._checkouts = path, chain, 0
        self("init")
        for version in range(3):
            self("publish", chain[version], "--step", 10 * version)

    def __call__(self, *arguments):
        return cli(*arguments, "--home", self.path)

    def refusal(self, *arguments):
        return refusal(*arguments, "--home", self.path)

    def checkout(self, *arguments):
        """Which of the chain's folders comes out."""
        self._checkouts += 1
        self("checkout", *arguments, "-o", out := self.path.parent / f"out{self._checkouts}")
        return list(map(contents, self.chain)).index(contents(out))

    def prune(self):
        """Two more bases leave only versions 3 and 4."""
        for version in (3, 4):
            self("publish", self.chain[version], "--step", 10 * version, "--base-every", 1)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.write_bytes(data)


def test_a_rollback_is_a_patch_back_to_the_earlier_weights(run, chain):
    made = json.loads(run("rollback", 1, "--json"))
    assert (made["version"], made["step"], made["restores"], made["base"]) == (3, 10, 1, False)
    assert made["patch_bytes"] < made["model_bytes"] / 4
    assert run("log").endswith("rollback to 1")
    run("publish", chain[3], "--step", 20)
    assert [run.checkout(version) for version in (2, 3, 4)] == [2, 1, 3]
    assert run.checkout("--step", 20) == 3  # the newer of two versions with that step


def test_a_rollback_that_cannot_be_meant_signs_nothing(run):
    assert "is the newest" in run.refusal("rollback", 2)
    assert "the newest 2" in run.refusal("rollback", 7)
    (run.path / "publishing.key").unlink()
    assert "publishing key" in run.refusal("rollback", 0)
    assert Home(run.path).ledger.head.version == 2


def test_a_milestone_outlives_pruning(run):
    run("keep", 1)
    run.prune()
    log = json.loads(run("log", "--json"))
    assert [(m["version"], m["kept"]) for m in log] == [(1, True), (3, False), (4, False)]
    assert run.checkout(1) == run.checkout("--step", 10) == 1
    assert "pulse-p2p keep" in run.refusal("checkout", 2, "-o", run.path / "out")
    assert "nearest is step 10" in run.refusal("checkout", "--step", 12, "-o", run.path / "out")
    run("rollback", 1)
    assert run.checkout() == 1
    run("keep", 1, "--remove")
    assert "not held" in run.refusal("keep", 1)
    assert len(run("keep").splitlines()) == 1


@pytest.mark.parametrize("name", ["blocks", "info", "manifest"])
def test_a_damaged_milestone_is_never_used_and_can_be_saved_again(run, name):
    run("keep", 1)
    (file,) = run.path.glob(f"milestones/*/{name}")
    flip_a_bit(file)
    assert "milestone at version 1 is damaged" in run.refusal("verify")
    run("keep", 1)
    run("verify")
    run.prune()
    flip_a_bit(file)
    assert "milestone at version 1 is damaged" in run.refusal("rollback", 1)
    assert Home(run.path).ledger.head.version == 4


def test_a_revoked_milestone_does_not_pass_for_the_version_that_took_its_number(run, chain):
    run("keep", 2)
    run("rotate-key", "--after", 1)
    run("publish", chain[4])
    assert run.checkout(2) == 4
    run.prune()
    assert "revoked" in run.refusal("rollback", 2)


def test_nothing_is_signed_after_the_end_until_the_owner_reopens_the_run(run, chain, tmp_path):
    key = (run.path / "owner.key").rename(tmp_path / "offline.key")
    assert "--owner-key" in run.refusal("end")
    assert run("end", "--owner-key", key) == run("end") == "the run has ended at version 2"
    for command in ("publish", chain[3]), ("rollback", 0), ("delegate", "none"):
        assert "the run has ended" in run.refusal(*command)
    assert "Its last version, 2, is held here" in run("status")
    assert run.checkout() == 2
    run("verify")
    run("rotate-key", "--owner-key", key)
    run("publish", chain[3])
    assert run.checkout(3) == 3


@pytest.mark.slow
def test_one_volunteer_forgets_the_run_and_another_exits_at_its_end(run, start_process, tmp_path):
    with closing(BackgroundNode(run.path, Settings(listen=(LOOPBACK,)))):
        invite, out = run("invite"), tmp_path / "out"
        leaver = start_process("leaver", "--join", invite)
        stayer = start_process("stayer", "--join", invite, "--exit-at-end", "--out", out)
        leaver.wait_for("held", version=2)
        assert "freed" in cli("forget", "--home", leaver.home)
        assert leaver.process.wait(PATIENCE_S) == 0
        assert not Home.has_run(leaver.home) and not (leaver.home / "items").exists()

        run("publish", run.chain[3])
        run("end")
        assert stayer.process.wait(PATIENCE_S) == 0
    assert [event["version"] for event in stayer.events if event["event"] == "ended"] == [3]
    assert contents(out / "current") == contents(run.chain[3])


def test_forget_needs_a_confirmation_for_keys_and_leaves_what_is_not_the_runs(run):
    run("keep", 1)
    (run.path / "engine").mkdir()
    for name in ("notes.txt", "engine/notes.txt"):
        (run.path / name).touch()
    assert "owner.key and publishing.key and milestones" in run.refusal("forget")
    assert run.checkout() == 2
    run("forget", "--yes")
    left = {str(path.relative_to(run.path)) for path in run.path.rglob("*")}
    assert {n for n in left if not n.endswith(".lock")} == {
        "notes.txt",
        "engine",
        "engine/notes.txt",
    }
    assert "holds no run" in run.refusal("forget")
    run("init")


def test_forget_deletes_nothing_under_a_node_that_does_not_stop(run, monkeypatch):
    monkeypatch.setattr(forget, "STOP_S", 0)
    with closing(BackgroundNode(run.path, Settings(listen=()))):
        assert "has not stopped" in run.refusal("forget", "--yes")
    assert run.checkout() == 2
