"""The file H/credits.sqlite: who made each reply that a client got, and who has been proven."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

from pulse_p2p.errors import NewerFormat, Unavailable
from pulse_p2p.node import status
from pulse_p2p.rollouts.core.events import Credit
from pulse_p2p.store.work import CREDITS

_FORMAT = 1
_SCHEMA = (
    "CREATE TABLE volunteers (id TEXT PRIMARY KEY, name TEXT DEFAULT '', is_proven DEFAULT 0)",
    """CREATE TABLE replies (
        id TEXT, volunteer TEXT, time REAL, replies INT, tokens INT, is_checked, is_suspect)""",
    "CREATE INDEX by_volunteer ON replies (volunteer)",
    "CREATE INDEX suspects ON replies (volunteer) WHERE is_suspect",
    f"PRAGMA user_version = {_FORMAT}",
)
_BUSY_TIMEOUT_S = 60
_MAX_SUSPECTS = 10_000  # of one volunteer's; a trainer has long since used any older ones


class Total(msgspec.Struct):
    worker: str
    name: str
    replies: int
    tokens: int


class Accounts:
    """One transaction on the file. Use `opened` to get it."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def add(self, credit: Credit, name: str, at: float) -> None:
        row = credit.request, credit.volunteer, at, credit.is_whole, credit.tokens
        self._db.execute(
            "INSERT INTO replies VALUES (?, ?, ?, ?, ?, ?, 0)", (*row, credit.is_checked)
        )
        if name:
            self._set(credit.volunteer, "name", name)

    def trust(self, volunteer: str, *, is_proven: bool) -> None:
        self._set(volunteer, "is_proven", is_proven)

    def suspect(self, volunteer: str, since: float | None) -> None:
        """Mark its replies since a time, or else those after the last one that passed a check."""
        after = "(SELECT coalesce(max(rowid), 0) FROM replies WHERE volunteer = :id AND is_checked)"
        which = f"rowid > {after}" if since is None else "time >= :since"
        self._db.execute(
            f"UPDATE replies SET is_suspect = 1 WHERE volunteer = :id AND id NOTNULL AND {which}",
            {"id": volunteer, "since": since},
        )
        self.trust(volunteer, is_proven=False)

    def pardon(self, volunteer: str) -> None:
        self._db.execute(
            "UPDATE replies SET is_suspect = 0 WHERE volunteer = ? AND is_suspect", (volunteer,)
        )

    def proven(self) -> list[str]:
        return [id_ for (id_,) in self._db.execute("SELECT id FROM volunteers WHERE is_proven")]

    def names(self) -> dict[str, str]:
        return dict(self._db.execute("SELECT id, name FROM volunteers WHERE name != ''"))

    def suspected(self) -> list[str]:
        rows = self._db.execute("SELECT DISTINCT volunteer FROM replies WHERE is_suspect")
        return [volunteer for (volunteer,) in rows]

    def suspects(self, volunteer: str) -> list[str]:
        """The ids of its suspect replies, oldest first."""
        rows = self._db.execute(
            "SELECT id FROM replies WHERE volunteer = ? AND is_suspect ORDER BY rowid DESC LIMIT ?",
            (volunteer, _MAX_SUSPECTS),
        )
        return [id_ for (id_,) in rows][::-1]

    def totals(self, since: float, until: float) -> list[Total]:
        """Without the suspect replies. Whoever has the most tokens comes first."""
        rows = self._db.execute(
            """SELECT volunteer, coalesce(name, ''), sum(replies), sum(tokens)
            FROM replies LEFT JOIN volunteers ON volunteers.id = volunteer
            WHERE NOT is_suspect AND time >= ? AND time < ?
            GROUP BY volunteer ORDER BY sum(tokens) DESC, volunteer""",
            (since, until),
        )
        return [Total(*row) for row in rows]

    def _set(self, volunteer: str, column: str, value: object) -> None:
        self._db.execute(
            f"INSERT INTO volunteers (id, {column}) VALUES (:id, :value) "
            f"ON CONFLICT DO UPDATE SET {column} = :value",
            {"id": volunteer, "value": value},
        )


@contextmanager
def opened(home: Path) -> Iterator[Accounts]:
    """This blocks. What the body changes survives a power cut once the body has ended."""
    path = home / CREDITS
    try:
        with closing(sqlite3.connect(path, _BUSY_TIMEOUT_S)) as db:
            db.executescript("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON")
            if (found := _format_of(db)) > _FORMAT:
                raise NewerFormat(str(path), found)
            if not found:
                _create(db, home)
            with db:
                yield Accounts(db)
    except sqlite3.Error as error:
        raise Unavailable(f"cannot use {path}: {error}") from None


def _format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _create(db: sqlite3.Connection, home: Path) -> None:
    """Release 0.2.0 kept only totals. Each becomes one row, dated when they were last written."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        if _format_of(db):  # another process was first
            return
        for statement in _SCHEMA:
            db.execute(statement)
        at = time.time() - (status.age_s(home / status.VOLUNTEERS) or 0)
        rows = [(v.peer_id, at, v.replies, v.tokens) for v in status.volunteers(home) if v.tokens]
        db.executemany("INSERT INTO replies VALUES (NULL, ?, ?, ?, ?, 0, 0)", rows)
