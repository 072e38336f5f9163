"""The SQLite index of a home: its records, which items are complete, and a few settings.

Several processes share it. A row is written only once what it describes is durable.
"""

import os
import shutil
import sqlite3
import tempfile
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from pulse_p2p.common.disk import is_locked
from pulse_p2p.errors import Damaged, NewerFormat, Unavailable
from pulse_p2p.protocols.records.signed import Record, Span
from pulse_p2p.store.filesystem import can_share_memory
from pulse_p2p.store.state import Change, Key

T = TypeVar("T")

ALIVE_LOCK = "alive.lock"  # a node of any release holds this for as long as it runs
_VERSION = 2
# This makes a new index, and brings one of format 1 up to date. Running it twice does no harm.
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS records (
        position INTEGER PRIMARY KEY AUTOINCREMENT, digest BLOB UNIQUE NOT NULL, raw BLOB NOT NULL);
    -- Spans are kept apart, since a damaged record stops all signing and a damaged span must not.
    CREATE TABLE IF NOT EXISTS spans (
        position INTEGER PRIMARY KEY AUTOINCREMENT, digest BLOB UNIQUE NOT NULL, raw BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS items (item BLOB PRIMARY KEY, intact INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, json TEXT NOT NULL);

    -- The last changes, so that a reader need not load every row again. NULL stands for a deletion.
    CREATE TABLE IF NOT EXISTS changes (position INTEGER PRIMARY KEY, item BLOB);
    CREATE TRIGGER IF NOT EXISTS item_added AFTER INSERT ON items
        BEGIN INSERT INTO changes (item) VALUES (new.item); END;
    CREATE TRIGGER IF NOT EXISTS item_updated AFTER UPDATE ON items
        BEGIN INSERT INTO changes (item) VALUES (new.item); END;
    CREATE TRIGGER IF NOT EXISTS item_deleted AFTER DELETE ON items
        BEGIN INSERT INTO changes (item) VALUES (NULL); END;
    CREATE TRIGGER IF NOT EXISTS record_deleted AFTER DELETE ON records
        BEGIN INSERT INTO changes (item) VALUES (NULL); END;
    CREATE TRIGGER IF NOT EXISTS span_deleted AFTER DELETE ON spans
        BEGIN INSERT INTO changes (item) VALUES (NULL); END;
    CREATE TRIGGER IF NOT EXISTS change_logged AFTER INSERT ON changes
        BEGIN DELETE FROM changes WHERE position <= new.position - 128; END;

    -- Format 1 had a second setting for an epoch that ends the run. The later epoch is what counts.
    INSERT OR REPLACE INTO settings
        SELECT 'signs', json FROM settings JOIN records ON json = '"' || lower(hex(digest)) || '"'
        WHERE name IN ('signs', 'signs_end') ORDER BY position DESC LIMIT 1;
    DELETE FROM settings WHERE name = 'signs_end';
    PRAGMA user_version = {_VERSION};
    COMMIT;
"""
_ROWS = """SELECT position, CAST(digest AS BLOB), CAST(raw AS BLOB) FROM {}
    WHERE position > ? ORDER BY position"""
_BUSY_TIMEOUT_S = 60
_LACKS = "; its disk lacks {}, so name a --home on a local disk"
_HINTS = {
    sqlite3.SQLITE_IOERR_SHMMAP: _LACKS.format("shared mappings"),
    sqlite3.SQLITE_IOERR_LOCK: _LACKS.format("locks"),
    sqlite3.SQLITE_IOERR_RDLOCK: _LACKS.format("locks"),
    sqlite3.SQLITE_READONLY: "; copy the home to a disk that can be written to",
}


class Index:
    """Usable from any thread. Writes have their own connection, so a sync never blocks a read."""

    def __init__(self, path: Path) -> None:
        self._path, self._writing = path, threading.Lock()
        # From Python 3.12, threads that run one statement on one connection get each other's rows.
        self._reading = threading.Lock()
        self._writer: sqlite3.Connection | None = None
        self._copied: dict[Path, int] | None = None  # the files' times, if we read from a copy
        with self._explained():
            self._reader = self._connect()
            try:
                self._bring_up_to_date()
            except sqlite3.OperationalError:
                if os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
                    raise
                self._read_from_a_copy()

    def __del__(self) -> None:
        for connection in filter(None, (self._writer, getattr(self, "_reader", None))):
            connection.close()

    @property
    def generation(self) -> int:
        """A number that changes after any write by any process. It is cheap enough to poll."""
        if self._copied and self._copied != self._file_times():
            raise Unavailable(f"{self._path} is read-only here, and has changed; open it again")
        return int(self._query("PRAGMA data_version")[0][0])

    def records(self, after: int = 0) -> list[tuple[int, bytes, bytes]]:
        """Each record's position, hash and bytes, in the order in which they were accepted."""
        return self._query(_ROWS.format("records"), after)

    def spans(self, after: int = 0) -> list[tuple[int, bytes, bytes]]:
        """Each span's position, hash and bytes."""
        return self._query(_ROWS.format("spans"), after)

    def record_digests(self) -> set[bytes]:
        """The hashes of all stored records and spans."""
        rows = self._query("SELECT CAST(digest AS BLOB) FROM records")
        return {digest for (digest,) in rows} | {digest for _, digest, _ in self.spans()}

    def items(self) -> dict[bytes, bool]:
        """The finished items: True if intact, and False if damage has been found since."""
        return {item: bool(intact) for item, intact in self._query("SELECT * FROM items")}

    def changes(self, after: int | None) -> tuple[int, dict[bytes, bool | None] | None]:
        """The last change's position, and the items that changed after the position `after`.

        The items are None if the caller must load everything again: something was deleted, or
        the log does not reach back that far.
        """
        rows = self._query(
            "SELECT position, item, intact FROM changes LEFT JOIN items USING (item) "
            "WHERE position > ? ORDER BY position",
            after or 0,
        )
        last = rows[-1][0] if rows else after or 0
        changed = {item: None if intact is None else bool(intact) for _, item, intact in rows}
        is_whole = after is not None and last - after == len(rows) and None not in changed
        return last, changed if is_whole else None

    def add(
        self,
        records: Iterable[Record] = (),
        complete: Iterable[bytes] = (),
        *changes: Change,
        sync: bool = True,
    ) -> None:
        """Store records, mark items complete and change settings, in one transaction.

        Without `sync` every process sees it at once, and the next write makes it durable.
        """
        rows = [(name, msgspec.json.encode(value).decode()) for name, value in changes]
        with self._transaction(durable=sync) as db:
            _insert(db, records)
            db.executemany("INSERT OR REPLACE INTO items VALUES (?, 1)", zip(complete))
            db.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", rows)

    def mark_damaged(self, item: bytes) -> None:
        with self._transaction() as db:
            db.execute("UPDATE items SET intact = 0 WHERE item = ?", (item,))

    def remove(self, records: Collection[bytes], items: Iterable[bytes]) -> None:
        with self._transaction() as db:
            db.executemany("DELETE FROM spans WHERE digest = ?", zip(records))
            db.executemany("DELETE FROM records WHERE digest = ?", zip(records))
            db.executemany("DELETE FROM items WHERE item = ?", zip(items))

    def get(self, key: Key[T]) -> T:
        rows = self._query("SELECT CAST(json AS BLOB) FROM settings WHERE name = ?", key.name)
        try:
            return key.decode(rows[0][0]) if rows else key.default
        except (ValueError, msgspec.DecodeError):
            raise Damaged(f"the setting {key.name!r} in {self._path} is damaged") from None

    def set(self, *changes: Change) -> None:
        self.add((), (), *changes)

    def _bring_up_to_date(self) -> None:
        db, home = self._reader, self._path.parent
        ((version,),) = db.execute("PRAGMA user_version")
        if version > _VERSION:
            raise NewerFormat(f"the home {home}", version)
        if 0 < version < _VERSION and is_locked(home / ALIVE_LOCK):  # it could not open format 2
            raise Unavailable(f"a node of an earlier release is running on {home}; stop it first")
        if not can_share_memory(home):  # WAL mode would let two machines corrupt it
            db.execute("PRAGMA journal_mode = DELETE").fetchall()
        elif version == 0:
            db.execute("PRAGMA journal_mode = WAL").fetchall()
        if version < _VERSION:
            db.executescript(_SCHEMA)

    def _read_from_a_copy(self) -> None:
        """A backup may be read-only, but SQLite must write to migrate it or to replay its log."""
        self._reader.close()
        self._copied = self._file_times()
        self._reader = self._writer = sqlite3.connect(":memory:", check_same_thread=False)
        with tempfile.TemporaryDirectory() as folder:
            for file in self._copied:
                shutil.copyfile(file, Path(folder, file.name))
            with closing(sqlite3.connect(Path(folder, self._path.name))) as copy:
                copy.backup(self._reader)
        self._bring_up_to_date()
        self._reader.execute("PRAGMA query_only = ON")

    def _file_times(self) -> dict[Path, int]:
        logs = (self._path.with_name(self._path.name + end) for end in ("-wal", "-journal"))
        return {file: file.stat().st_mtime_ns for file in (self._path, *filter(Path.exists, logs))}

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, _BUSY_TIMEOUT_S, check_same_thread=False)
        db.execute("PRAGMA fullfsync = ON")  # or macOS would leave a commit in the drive's cache
        return db

    def _query(self, sql: str, *arguments: object) -> list[Any]:
        with self._reading, self._explained():
            return self._reader.execute(sql, arguments).fetchall()

    @contextmanager
    def _transaction(self, *, durable: bool = True) -> Iterator[sqlite3.Connection]:
        with self._writing, self._explained():
            # The connection is kept, since each new one syncs the folder as well as the log.
            db = self._writer = self._writer or self._connect()
            # Only a write-ahead log can skip a sync safely. EXTRA also syncs a journal's deletion.
            skips = not durable and db.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
            db.execute(f"PRAGMA synchronous = {'NORMAL' if skips else 'EXTRA'}")
            with db:
                yield db

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_IOERR_SHMSIZE:  # even reading takes room
                raise Unavailable(f"cannot use {self._path}: its disk is full; free 1 MB") from None
            hint = _HINTS.get(error.sqlite_errorcode, "")
            raise Unavailable(f"cannot use {self._path}: {error}{hint}") from None
        except sqlite3.DatabaseError as error:
            raise Damaged(f"{self._path} is damaged: {error}") from None


def _insert(db: sqlite3.Connection, records: Iterable[Record]) -> None:
    for record in records:
        if isinstance(record, Span):
            sql = "INSERT OR REPLACE INTO spans (digest, raw) VALUES (:digest, :raw)"
        else:  # a repaired record keeps its place
            sql = (
                "INSERT OR REPLACE INTO records (position, digest, raw) "
                "VALUES ((SELECT position FROM records WHERE digest = :digest), :digest, :raw)"
            )
        db.execute(sql, {"digest": record.digest, "raw": record.raw})
