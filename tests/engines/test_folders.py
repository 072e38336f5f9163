import os
import shutil
import threading

import pytest

from pulse_p2p.engines import hook
from pulse_p2p.engines.folders import Folders, claimed
from pulse_p2p.errors import BadInput, Unavailable
from pulse_p2p.store import rebuild
from pulse_p2p.store.home import Home
from tests.checkpoints import CONFIG, contents, flip_bit, training, write_folder
from tests.model.following import Stepped, publish_folder, revoke_after
from tests.runs import Run


@pytest.fixture
def run(tmp_path):
    made = Run(tmp_path, weights=20_000)
    made.publish()
    return made


@pytest.fixture
def out(tmp_path):
    return tmp_path / "modèle out"


def follow(run, out, allow_code=False, hooks=None, **options):
    home = Home(run.path)
    out.mkdir(exist_ok=True)
    folders = Folders(home, out, allow_code=allow_code)
    hooks = hook.Hooks(home, folders, **hooks or {})
    return Stepped(home, folders, on_update=hooks.updated, on_withdraw=hooks.withdrawn, **options)


def assert_current(node, run, version, after_s=0.0):
    assert node.step(after_s) == version, node.error
    assert contents(node.target.root / "current") == contents(run.folders[version])


def damage(path):
    path.chmod(0o600)
    flip_bit(path, path.stat().st_size // 2)


def test_the_last_two_versions_are_kept_untouched_beside_the_users_own_files(run, out):
    node = follow(run, out)
    (out / "v1-notes").mkdir()
    for version in range(4):
        assert_current(node, run, version)
        run.publish()
    before, current = sorted(out.glob("v0*"))
    assert (out / "current").resolve() == current
    assert contents(before) == contents(run.folders[2])
    assert not (current / "model.safetensors").stat().st_mode & 0o222
    assert {path.name for path in out.iterdir()} == {
        before.name,
        current.name,
        "current",
        "v1-notes",
    }


def test_a_step_reads_only_its_own_patch_even_after_a_restart(run, out, monkeypatch):
    run.publish(5)
    assert_current(follow(run, out), run, 5)
    run.publish()
    opened, open_patch = [], rebuild.Patch
    monkeypatch.setattr(rebuild, "Patch", lambda path: opened.append(path) or open_patch(path))
    assert_current(follow(run, out), run, 6)
    assert len(opened) == 1


def test_a_restart_reuses_a_sound_folder_and_rewrites_a_damaged_one(run, out):
    assert_current(follow(run, out), run, 0)
    shard = out / "current" / "model.safetensors"
    written = shard.stat().st_mtime_ns
    assert_current(follow(run, out), run, 0)
    assert shard.stat().st_mtime_ns == written
    damage(shard)
    assert_current(follow(run, out), run, 0)


def test_a_damaged_or_deleted_folder_does_not_pass_to_the_next_version(run, out):
    assert_current(node := follow(run, out), run, 0)
    damage(out / "current" / "model.safetensors")
    run.publish()
    assert_current(node, run, 1)
    shutil.rmtree((out / "current").resolve())
    assert_current(node, run, 1)


def test_a_node_that_fell_behind_the_pruning_goes_through_the_base(run, out):
    assert_current(node := follow(run, out), run, 0)
    run.publish(7, base_every=2)
    assert_current(node, run, 7)
    assert 1 not in node.home.held() and node.announced == [0, 7]


def test_a_new_epoch_moves_the_link_back_and_reuses_a_version_number(run, out):
    run.publish(2)
    assert_current(node := follow(run, out), run, 2)
    revoke_after(run.path, 1)
    run.publish()
    assert_current(node, run, 2)
    revoke_after(run.path, 0)
    assert_current(node, run, 0)
    assert node.announced == [2, 2, 0]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_disowned_version_takes_the_link_away_until_a_good_one(run, out, restarts):
    seen = run.root / "seen"
    note = f'echo "$PULSE_P2P_VERSION $(ls "{out}" | grep -c current)" >> {seen}'
    run.publish()
    assert_current(node := follow(run, out, hooks={"on_withdraw": note}), run, 1)
    revoke_after(run.path, "none")
    node = follow(run, out, hooks={"on_withdraw": note}) if restarts else node
    assert node.step() is node.step() is None
    assert not (out / "current").is_symlink() and "version 1 is no longer" in node.error
    run.publish()
    assert_current(node, run, 0)
    assert (seen.read_text(), node.error) == ("1 0\n", None)


def test_a_restart_keeps_the_link_to_a_pruned_version_that_a_new_key_kept(run, out):
    assert_current(follow(run, out), run, 0)
    run.publish(6, base_every=2)
    revoke_after(run.path, 6)
    assert_current(node := follow(run, out), run, 6)
    assert 0 not in node.home.ledger.line and node.withdrawn == []


def test_a_hook_that_is_loading_a_disowned_version_is_ended(run, out):
    os.mkfifo(started := run.root / "started")
    node = follow(run, out, hooks={"on_update": f"echo > {started}; sleep 60"})
    owner = threading.Thread(target=lambda: started.read_text() and revoke_after(run.path, "none"))
    owner.start()
    assert node.step() is None
    owner.join()
    assert "command for version 0 was ended" in node.error and node.withdrawn == [0]


def test_a_damaged_patch_is_reported_and_marked_for_repair(run, out):
    assert_current(node := follow(run, out), run, 0)
    manifest = run.publish()
    patch = node.home.item_path(manifest.patch.item)
    damage(patch)
    assert_current(node, run, 0)
    assert_current(node, run, 0)
    assert "patch of version 1 is damaged" in node.error
    assert manifest.patch.item in node.home.damaged
    damage(patch)
    node.home.index.add(complete=[manifest.patch.item])
    assert_current(node, run, 1, after_s=2)
    assert node.error is None


def test_damage_behind_the_served_version_does_not_move_the_link_back(run, out):
    first = run.publish()
    run.publish()
    assert_current(node := follow(run, out), run, 2)
    node.home.index.mark_damaged(first.patch.item)
    assert_current(node, run, 2)


def test_the_minimum_interval_skips_versions(run, out):
    assert_current(node := follow(run, out, min_interval_s=600), run, 0)
    run.publish(2)
    assert_current(node, run, 0, after_s=599)
    assert_current(node, run, 2, after_s=1)


def test_a_full_disk_is_retried_ever_less_often(run, out, monkeypatch):
    assert_current(node := follow(run, out), run, 0)
    run.publish()
    tries, full = [], shutil.disk_usage(out)._replace(free=0)
    with monkeypatch.context() as patched:
        patched.setattr(shutil, "disk_usage", lambda _: tries.append(node.now) or full)
        for _ in range(16):
            assert_current(node, run, 0, after_s=1)
    assert tries == [1, 2, 4, 8, 16] and "0 B free" in node.error
    assert_current(node, run, 1, after_s=60)


def test_code_needs_the_opt_in_even_if_an_earlier_node_wrote_it(run, out):
    files = {**CONFIG, "modeling.py": b"print()"}
    assert_current(node := follow(run, out), run, 0)
    run.folders[1] = write_folder(run.root / "code", next(training()), files=files)
    publish_folder(run.path, run.folders[1], ["*.py"])
    assert_current(node, run, 0)
    assert "'modeling.py'" in node.error and not list(out.rglob("*.py"))
    assert_current(follow(run, out, allow_code=True), run, 1)
    assert follow(run, out).step() is None


def test_a_folder_in_use_or_in_the_way_is_refused(run, out):
    with claimed(out), pytest.raises(Unavailable, match="in use"), claimed(out):
        pass
    (out / "current").mkdir()
    with pytest.raises(BadInput, match="not a link"):
        follow(run, out)


@pytest.mark.parametrize(("command", "words"), [("exit 3", "status 3"), ("sleep 60", "was ended")])
def test_a_failed_hook_is_reported_and_the_version_is_served(run, out, monkeypatch, command, words):
    monkeypatch.setattr(hook, "TIMEOUT_S", 0.05 if "sleep" in command else 60)
    node = follow(run, out, hooks={"on_update": command})
    assert_current(node, run, 0)
    assert words in node.error


def test_a_volunteer_gets_folders_and_hooks_from_an_invite(run, out, start_process):
    seen = run.root / "seen"
    facts = "$PULSE_P2P_VERSION|$PULSE_P2P_STEP|$PULSE_P2P_WEIGHTS_ID|$PULSE_P2P_PATH"
    command = f'echo not json; echo "{facts}" >> {seen}'
    invite = start_process("publisher").invite
    hooks = "--on-update", command, "--on-withdraw", f'echo "gone $PULSE_P2P_VERSION" >> {seen}'
    node = start_process("volunteer", "--join", invite, "--out", out, *hooks)
    node.wait_for("serving", version=0)
    weights_id = run.publish(step=40).weights_id.hex()
    node.wait_for("serving", version=1, step=40, weights_id=weights_id)
    assert contents(out / "current") == contents(run.folders[1])
    assert seen.read_text().splitlines()[1] == f"1|40|{weights_id}|{(out / 'current').resolve()}"
    assert "--min-interval" in node.log.read_text()
    revoke_after(run.path, "none")
    node.wait_for("withdrawn", version=1)
    assert not (out / "current").is_symlink()
    node.wait_for("serving", version=0, weights_id=run.publish().weights_id.hex())
    assert contents(out / "current") == contents(run.folders[0])
    assert seen.read_text().splitlines()[2] == "gone 1"
    node.process.terminate()
    assert node.process.wait() == 0
