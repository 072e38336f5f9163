"""Publishing, checking out and verifying, and what each refuses."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from pulse_p2p.errors import BadInput, Damaged, NewerFormat, PulseError, Unavailable
from pulse_p2p.owner.publish import publish
from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import checkout
from pulse_p2p.store.retention import prune
from pulse_p2p.store.state import KEEP_ALL
from pulse_p2p.store.verify import find_damage, known_damage
from pulse_p2p.weights.checkpoint import Checkpoint
from tests.checkpoints import CONFIG, contents, flip_bit, training, write_folder, write_shard
from tests.commands import cli, refusal
from tests.runs import Run
from tests.store.homes import assert_sound, damage_record, state


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path, weights=2000)
    run.publish(3)
    return run


def test_every_version_checks_out_byte_for_byte_as_files_and_tensors_change(tmp_path):
    run, steps = Run(tmp_path), training(weights=2000)
    head = {"head": ("I64", (2,), bytes(16)), "empty": ("F32", (0, 3), b"")}
    versions = [
        (next(steps), 1, CONFIG),
        (next(steps), 3, CONFIG),
        (next(steps) | head, 2, {**CONFIG, "README.md": b"new", "tokenizer.json": b"{}"}),
        (next(steps) | {"norm": ("F32", (7,), bytes(28))}, 1, {"config.json": b"{}"}),
        ({"only": ("U8", (), b"\x01")}, 1, CONFIG),
        (next(steps), 1, CONFIG),
    ]
    for version, parts in enumerate(versions):
        run.folders[version] = write_folder(tmp_path / f"step-{version}", *parts)
        publish(Home(run.path), Checkpoint(run.folders[version]), base_every=4)
    for version in run.folders:
        run.assert_exact(run.path, version)


def test_a_single_file_comes_back_as_a_file(tmp_path):
    home, file = Home(Run(tmp_path).path), tmp_path / "in.safetensors"
    manifest = publish(home, Checkpoint(write_shard(file, next(training(2000)))))
    checkout(home, manifest, tmp_path / "out.safetensors")
    assert contents(tmp_path / "out.safetensors") == contents(file)


def test_a_checkout_from_an_earlier_folder_does_not_read_the_bases_blocks(run, tmp_path):
    home = Home(run.path)
    flip_bit(home.item_path(home.require(0).blocks_item), -20)
    checkout(home, home.require(2), tmp_path / "out", start=Checkpoint(run.folders[1]))
    assert contents(tmp_path / "out") == contents(run.folders[2])
    with pytest.raises(BadInput, match="no held patches lead"):
        checkout(home, home.require(1), tmp_path / "back", start=Checkpoint(run.folders[2]))


def test_a_trainer_that_resumes_from_an_earlier_step_appends_a_version(run):
    manifest = publish(Home(run.path), Checkpoint(run.folders[0]), step=0)
    run.folders[3] = run.folders[0]
    assert (manifest.version, manifest.step, manifest.is_base) == (3, 0, False)
    run.publish(step=1)
    assert_sound(Home(run.path), run.folders)


@pytest.mark.parametrize(
    "damage",
    [
        lambda cache: flip_bit(cache / "model.safetensors", -5),
        lambda cache: flip_bit(cache / "model.safetensors", 12),
        lambda cache: (cache / "tokenizer.json").write_text("{}"),
        lambda cache: (cache / "model.safetensors").write_bytes(b""),
        shutil.rmtree,
    ],
    ids=["weights", "header", "file", "empty", "gone"],
)
def test_a_damaged_cache_costs_time_but_never_gives_a_wrong_patch(run, damage):
    damage(run.path / "cache")
    assert not run.publish().is_base
    assert_sound(Home(run.path), run.folders)


def test_publishers_that_race_take_turns(run):
    folders = [run.next_checkpoint() for _ in range(4)]
    with ThreadPoolExecutor() as pool:
        signed = list(pool.map(lambda f: publish(Home(run.path), Checkpoint(f)), folders))
    assert sorted(manifest.version for manifest in signed) == [3, 4, 5, 6]
    assert_sound(
        Home(run.path), run.folders | {m.version: folders[n] for n, m in enumerate(signed)}
    )


def test_a_refused_publish_changes_nothing(run):
    before, folder = state(run.path), run.next_checkpoint()
    with pytest.raises(BadInput, match="step"):
        publish(Home(run.path), Checkpoint(folder), step=-1)
    overwritten = Checkpoint(folder)
    (folder / "config.json").write_text("{}")
    with pytest.raises(BadInput, match="changed while it was being read"):
        publish(Home(run.path), overwritten)
    cut = Checkpoint(folder)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1])
    with pytest.raises(BadInput, match=r"cut short|changed"):
        publish(Home(run.path), cut)
    assert state(run.path) == before


def test_a_refused_checkout_leaves_no_output_and_overwrites_nothing(run, tmp_path):
    home, mine = Home(run.path), contents(run.folders[0])
    with pytest.raises(Unavailable, match="the oldest is 0 and the newest 2"):
        home.require(3)
    with pytest.raises(BadInput, match="already exists"):
        checkout(home, home.require(), run.folders[0])
    assert contents(run.folders[0]) == mine


@pytest.mark.parametrize("what", ["patch", "base info", "base"])
def test_a_flipped_bit_anywhere_is_found_or_harmless(run, tmp_path, what):
    home, outputs = Home(run.path), tmp_path / "outputs"
    items = [*home.require(1).patch_items, *home.require(0).base_items]
    item = items[["patch", "base info", "base"].index(what)]
    path, found = home.item_path(item), 0
    for offset in [0, 8, 9, 17, -1, -35, *range(30, path.stat().st_size, path.stat().st_size // 8)]:
        flip_bit(path, offset)
        try:
            checkout(home, home.require(2), outputs / "out")
            assert contents(outputs / "out") == contents(run.folders[2])
        except Damaged as error:
            assert f"the {what} of version" in str(error)
            assert not list(outputs.glob("*")) and item in Home(run.path).damaged
            found += 1
        flip_bit(path, offset)
        home.index.add(complete=[item])
        home.refresh()
        shutil.rmtree(outputs, ignore_errors=True)
    assert found >= 10


def test_verify_names_the_damage_and_stops_counting_on_it(run):
    assert cli("verify", "--home", run.path) == "ok: 3 versions held, of 3 known"
    home = Home(run.path)
    home.item_path(home.require(2).patch_items[0]).unlink()
    assert "the patch of version 2 is damaged" in refusal("verify", "--home", run.path)
    assert list(Home(run.path).held()) == [0, 1]


@pytest.mark.parametrize("number", [0, 1, 2], ids=["base's table", "base", "patch"])
def test_damage_that_a_checkout_found_is_reported_until_it_is_repaired(run, tmp_path, number):
    home = Home(run.path)
    path = home.item_path([*home.require(0).base_items, *home.require(1).patch_items][number])
    flip_bit(path, -50)
    with pytest.raises(Damaged):
        checkout(home, home.require(2), tmp_path / "out")
    damage = f"the {'patch of version 1' if number == 2 else 'base of version 0'} is damaged"
    for _ in range(2):
        assert damage in refusal("verify", "--home", run.path)
        assert known_damage(Home(run.path)) == [damage]
    flip_bit(path, -50)  # as if from a backup
    assert cli("verify", "--home", run.path) == "ok: 3 versions held, of 3 known"
    assert known_damage(Home(run.path)) == []


def test_a_publisher_whose_store_is_damaged_goes_on_from_a_new_base(run):
    home = Home(run.path)
    flip_bit(home.item_path(home.require(1).patch_items[0]), 20)
    assert find_damage(home, home.held().values())
    assert run.publish().is_base
    run.assert_exact(run.path)


def test_a_publisher_with_a_damaged_manifest_signs_nothing(run):
    damage_record(run.path, Home(run.path).ledger.head)
    assert "is damaged" in known_damage(Home(run.path))[0]
    with pytest.raises(Damaged, match="could be signed twice"):
        run.publish()


def test_a_damaged_manifest_stops_mattering_once_its_version_is_pruned(run):
    Home(run.path).index.set(KEEP_ALL(True))
    run.publish(2, base_every=1)
    damage_record(run.path, Home(run.path).require(1))
    Home(run.path).index.set(KEEP_ALL(False))
    prune(Home(run.path))
    assert run.publish().version == 5
    assert_sound(Home(run.path), run.folders)


def test_a_home_that_is_ruined_or_newer_says_so(run):
    with closing(sqlite3.connect(run.path / "index.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(NewerFormat, match="upgrade"):
        Home(run.path)
    (run.path / "index.sqlite").write_bytes(b"ruined" * 1000)
    with pytest.raises(PulseError, match="is damaged"):
        Home(run.path)


@pytest.mark.parametrize("name", ["tmp", "cache", "items"])
def test_a_folder_whose_contents_we_would_delete_is_not_made_a_home(tmp_path, name):
    mine = contents(write_folder(tmp_path / name, {}))
    with pytest.raises(BadInput, match="in use for something else"):
        Home.create(tmp_path, [])
    assert contents(tmp_path) == {f"{name}/{file}": content for file, content in mine.items()}


def test_a_home_keeps_one_run(run, tmp_path):
    before, other = state(run.path), Home.create(tmp_path / "other", [])
    with pytest.raises(BadInput, match="already holds a run"):
        Home.create(run.path, [])
    with pytest.raises(BadInput, match="holds another run"):
        Home.join(run.path, other.invite([]))
    assert state(run.path) == before
