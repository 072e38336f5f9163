"""What must be true of a home, whatever befell it."""

import sqlite3
from contextlib import closing

from pulse_p2p.store.home import Home
from pulse_p2p.store.rebuild import open_version
from pulse_p2p.store.verify import check_records, find_damage, known_damage
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.snapshot import hash_blocks


def assert_sound(home, folders):
    """Nothing is signed twice or damaged, and each held version is the one in `folders`."""
    assert home.ledger.fork is None
    assert (
        known_damage(home) + check_records(home) + find_damage(home, home.ledger.line.values())
        == []
    )
    for version, manifest in list(home.held().items()):  # a running node may add to it
        held, published = open_version(home, manifest), Checkpoint(folders[version])
        assert held.files == published.files
        assert hash_blocks(held).weights_id == hash_blocks(published).weights_id


def state(path):
    """All that a refusal must leave as it was."""
    home = Home(path)
    files = [*home.items.iterdir(), *path.glob("*.key"), *path.glob("cache/*"), *path.glob("tmp/*")]
    return home.index.records(), home.complete, {file: file.read_bytes() for file in files}


def damage_record(path, record):
    with closing(sqlite3.connect(path / "index.sqlite")) as db, db:
        damaged = record.raw[:-1] + bytes([record.raw[-1] ^ 1])
        db.execute("UPDATE records SET raw = ? WHERE digest = ?", (damaged, record.digest))
