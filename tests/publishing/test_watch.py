import os
import shutil

import pytest

from pulse_p2p.errors import Unavailable
from pulse_p2p.owner.publish import publish
from pulse_p2p.owner.rollback import roll_back
from pulse_p2p.publishing.checkpoints import CheckpointPublisher
from pulse_p2p.publishing.watch import MARKED_QUIET_S, PATIENCE_S, QUIET_S, RETRY_S, Watcher
from pulse_p2p.store.home import Home
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.files import files_id
from pulse_p2p.weights.snapshot import hash_blocks
from tests.checkpoints import training, write_folder
from tests.store.disks import full_disks

SHARD = "model-00002-of-00002.safetensors"
TRACKER = "latest_checkpointed_iteration.txt"


class Rig:
    """A trainer's folder and a watcher, on a clock of their own."""

    def __init__(self, root):
        self.root, self.out = root, root / "out"
        self.home = Home.create(root / "home", [])
        self.now_s, self.notes, self.ids = 0.0, [], []
        self.before_publish = self.after_publish = lambda: None
        self._weights = training(2000, lr=1e-3)
        self._written_s = 4_000_000_000
        self.restart()

    def restart(self, **options):
        publisher = CheckpointPublisher(Home(self.home.path), self.notes.append)

        def append(checkpoint, step):
            self.before_publish()
            manifest = CheckpointPublisher.publish(publisher, checkpoint, step)
            self.after_publish()
            return manifest

        publisher.publish = append
        self.watcher = Watcher(publisher, self.out, **options)

    def write(self, name, data=b""):
        """Each file is later than the last, however coarse the disk's clock."""
        (path := self.out / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        self._written_s += 1
        os.utime(path, (self._written_s, self._written_s))

    def save(self, name, marker=None, without=None):
        """Returns the bytes of the file that was left out."""
        source = write_folder(self.root / f"source{len(self.ids)}", next(self._weights), shards=2)
        checkpoint = Checkpoint(source)
        self.ids.append((hash_blocks(checkpoint).weights_id, files_id(checkpoint.files)))
        for file in sorted(source.iterdir()):
            if file.name != without:
                self.write(f"{name}/{file.name}", file.read_bytes())
        if marker:
            self.write(f"{name}/{marker}", b"{}")
        return without and (source / without).read_bytes()

    def checkpoint(self, *steps):
        for step in steps:
            self.save(f"checkpoint-{step}", "trainer_state.json")

    def run(self, seconds=QUIET_S):
        """Returns every step published so far."""
        for wait_s in (0, 1.01 * seconds):
            self.now_s += wait_s
            while self.watcher.poll(self.now_s):
                pass
        self.home.refresh()
        return [manifest.step for manifest in self.home.ledger.line.values()]

    def published(self):
        """Which of the saves each version is."""
        return [self.ids.index((m.weights_id, m.files_id)) for m in self.home.held().values()]


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


def test_a_backlog_goes_out_once_in_order_of_step(rig):
    assert rig.run() == []
    rig.checkpoint(10, 9, 100)
    for name in ("tmp-checkpoint-11", ".checkpoint-12", "runs"):
        rig.save(name, "trainer_state.json")
    assert rig.run(MARKED_QUIET_S) == [9, 10, 100]
    assert rig.run(PATIENCE_S) == [9, 10, 100]
    assert rig.published() == [1, 0, 2]


@pytest.mark.parametrize(
    ("name", "marker", "text"),
    [
        ("checkpoint-7", "checkpoint-7/trainer_state.json", b"{}"),
        ("global_step_7/actor/huggingface", TRACKER, b"7\n"),
        ("global_step_7/huggingface", TRACKER, b"7"),
        ("broadcasts/step_7", "broadcasts/step_7/STABLE", b""),
    ],
)
def test_each_trainers_marker_is_awaited(rig, name, marker, text):
    rig.write(TRACKER, b"6")
    rig.save(name)
    assert rig.run(10 * PATIENCE_S) == []
    assert len(rig.notes) == 1
    assert marker in rig.notes[0]
    rig.write(marker, text)
    assert rig.run(MARKED_QUIET_S) == [7]


def test_without_a_marker_a_folder_must_have_stopped_changing(rig):
    tokenizer = rig.save("weight_v000123", without="tokenizer.json")
    assert rig.run(QUIET_S / 2) == []
    rig.write("weight_v000123/tokenizer.json", tokenizer)
    assert rig.run(QUIET_S / 2) == []
    assert rig.run() == [123]
    assert rig.published() == [0]


def test_the_marker_can_be_named_or_waived(rig):
    rig.save("checkpoint-1")
    rig.restart(marker="DONE")
    assert rig.run() == []
    rig.restart(marker="none")
    assert rig.run() == [1]
    rig.restart(marker="DONE")
    rig.save("checkpoint-2", "DONE")
    assert rig.run() == [1, 2]


@pytest.mark.parametrize("part", [None, slice(0), slice(-1)])
def test_a_missing_or_short_shard_holds_back_later_steps_for_a_while(rig, part):
    shard = rig.save("step_1", without=SHARD)
    if part:
        rig.write(f"step_1/{SHARD}", shard[part])
    rig.save("step_2")
    assert rig.run() == []
    assert SHARD in rig.notes[0]
    rig.write(f"step_1/{SHARD}", shard)
    assert rig.run() == [1, 2]


def test_a_stalled_step_is_skipped_and_never_published_late(rig):
    shard = rig.save("step_1", without=SHARD)
    rig.save("step_2")
    assert rig.run(PATIENCE_S) == [2]
    assert "skipped step 1" in rig.notes[-1]
    rig.write(f"step_1/{SHARD}", shard)
    rig.restart()
    assert rig.run() == [2]


def test_a_restart_carries_on_where_it_left_off(rig):
    rig.checkpoint(1, 2)
    rig.run()
    rig.checkpoint(3)
    rig.restart()
    assert rig.run() == [1, 2, 3]


@pytest.mark.parametrize("moment", ["before_publish", "after_publish"])
def test_a_crash_at_either_side_of_a_version_neither_loses_nor_repeats_it(rig, moment):
    rig.checkpoint(1)
    rig.run()
    rig.checkpoint(2)
    setattr(rig, moment, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rig.run()
    setattr(rig, moment, lambda: None)
    rig.restart()
    assert rig.run() == [1, 2]


def test_steps_that_were_published_by_hand_are_not_repeated(rig):
    rig.checkpoint(1, 2, 3)
    for file in rig.out.rglob("*"):
        os.utime(file, (1e9, 1e9))
    publish(rig.home, Checkpoint(rig.out / "checkpoint-2"), step=2)
    assert rig.run() == [2, 3]


@pytest.mark.parametrize("rotated_away", [True, False])
def test_a_resumed_trainer_appends_its_earlier_steps(rig, rotated_away):
    rig.checkpoint(1, 2, 3, 4)
    if rotated_away:
        rig.run()
        shutil.rmtree(rig.out / "checkpoint-4")
    rig.checkpoint(5)
    rig.run()
    rig.checkpoint(4)
    assert rig.run() == [1, 2, 3, 4, 5, 4]
    rig.restart()
    assert rig.run() == [1, 2, 3, 4, 5, 4]
    rig.checkpoint(5, 6)
    assert rig.run() == [1, 2, 3, 4, 5, 4, 5, 6]
    assert rig.published() == list(range(8))


def test_steps_that_the_trainer_abandoned_unseen_are_passed_over(rig):
    rig.checkpoint(1, 2)
    rig.run()
    rig.checkpoint(3, 4, 2)
    assert rig.run() == [1, 2, 2]


@pytest.mark.parametrize(("name", "marker"), [("checkpoint-1", "trainer_state.json"), ("s1", None)])
def test_a_folder_half_way_through_being_saved_again_is_not_mixed(rig, name, marker):
    rig.save(name, marker)
    rig.run()
    shard = rig.save(name, without=SHARD)
    assert rig.run(PATIENCE_S) == [1]
    rig.write(f"{name}/{SHARD}", shard)
    rig.write(f"{name}/trainer_state.json")
    assert rig.run() == [1, 1]
    assert rig.published() == [0, 1]


def test_a_folder_that_is_deleted_during_the_read_is_skipped(rig):
    rig.checkpoint(1)
    rig.run()
    rig.checkpoint(2, 3)
    rig.before_publish = lambda: shutil.rmtree(rig.out / "checkpoint-2", ignore_errors=True)
    rig.run()
    assert rig.run() == [1, 3]
    assert rig.published() == [0, 2]
    assert "step 2 is not published" in rig.notes[0]


def test_a_folder_that_is_half_deleted_is_not_published_without_its_tokenizer(rig):
    rig.checkpoint(1, 2)
    rig.watcher.poll(rig.now_s)
    (rig.out / "checkpoint-1" / "tokenizer.json").unlink()
    rig.now_s += QUIET_S
    assert rig.watcher.poll(rig.now_s) is None
    shutil.rmtree(rig.out / "checkpoint-1")
    assert rig.run() == [2]


def test_a_disk_that_fills_at_any_point_pauses_the_watcher_and_loses_no_step(rig, caplog):
    for step, disk in enumerate(full_disks()):
        rig.checkpoint(step)
        rig.watcher.poll(rig.now_s)
        rig.notes.clear()
        caplog.clear()
        with disk.filling(rig.home.path):
            reported = [rig.watcher.poll(rig.now_s + n * RETRY_S) for n in (1, 2)]
        rig.now_s += 4 * RETRY_S
        reported += [rig.watcher.poll(rig.now_s), rig.watcher.poll(rig.now_s)]
        assert [manifest.step for manifest in reported if manifest] == [step]
        is_paused = bool(disk.refused) and "published, but not cached" not in caplog.text
        assert [note[:7] for note in rig.notes] == ["paused,", "resumed"] * is_paused
    rig.restart()
    assert step > 3
    assert rig.run() == list(range(step + 1))


def test_a_paused_watcher_does_not_encode_at_every_poll(rig):
    def no_room():
        attempts.append(rig.now_s)
        raise Unavailable("its disk has 1 MB free")

    attempts, rig.before_publish = [], no_room
    rig.checkpoint(1)
    for _ in range(4):
        rig.run(RETRY_S / 5)
    assert len(attempts) == 1
    assert "its disk has 1 MB free" in rig.notes[0]


@pytest.mark.parametrize(
    ("shard", "setting"),
    [
        ("pytorch_model_fsdp_0/__0_0.distcp", "FULL_STATE_DICT"),
        ("zero_to_fp32.py", "stage3_gather_16bit_weights_on_model_save"),
    ],
)
def test_a_trainer_that_does_not_gather_is_told_which_setting_to_change(rig, shard, setting):
    for name in (f"checkpoint-1/{shard}", "checkpoint-1/trainer_state.json"):
        rig.write(name)
    assert rig.run() == []
    assert setting in rig.notes[0]
    rig.write(f"checkpoint-2/{shard}")  # with the setting, these are saved beside the weights
    rig.checkpoint(2)
    assert rig.run(PATIENCE_S) == [2]


def test_numbered_files_are_checkpoints_too(rig):
    for step in (2, 1):
        folder = write_folder(rig.root / str(step), next(training(2000, seed=step)))
        rig.write(f"policy-{step}.safetensors", (folder / "model.safetensors").read_bytes())
    assert rig.run() == [1, 2]


def test_after_a_rollback_only_what_is_saved_later_goes_out(rig):
    rig.checkpoint(1, 2)
    assert rig.run() == [1, 2]
    rig.checkpoint(3)  # the bad run goes on for one more step
    for path in (rig.out / "checkpoint-3").iterdir():
        os.utime(path, (1e9, 1e9))
    roll_back(rig.home, 0)
    assert rig.run() == [1, 2, 1]
    rig.checkpoint(2)
    assert rig.run() == rig.run() == [1, 2, 1, 2]
    assert rig.published() == [0, 1, 0, 3]


def test_a_step_that_diverged_is_skipped_once_and_taken_if_it_is_saved_again(rig):
    rig.checkpoint(1)
    shard = rig.save("checkpoint-2", without=SHARD)
    rig.write(f"checkpoint-2/{SHARD}", shard[:-2] + b"\xc0\x7f")  # a NaN
    rig.write("checkpoint-2/trainer_state.json")
    assert rig.run() == [1]
    rig.restart()
    assert rig.run() == [1]
    assert rig.notes == [
        "skipped step 2: the tensor 'mlp' has become NaN, so the run stays on version 0"
    ]
    rig.checkpoint(2, 3)
    assert rig.run() == [1, 2, 3]
    assert rig.published() == [0, 2, 3]
