"""The logs of one session in an SQLite file. Every method blocks, and the caller serializes them."""

import json
import sqlite3
from pathlib import Path
from typing import NamedTuple

from livesub.bus.base import Entry
from livesub.bus.subjects import RETENTION, get_log_kind
from livesub.errors import LivesubError

FORMAT_VERSION = 1
MAX_BATCH_SIZE = 500

_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE entry (
    subject TEXT NOT NULL,
    position INTEGER NOT NULL,
    end_offset INTEGER NOT NULL,  -- The size of this message and all earlier ones, including those deleted.
    headers TEXT NOT NULL,
    message BLOB NOT NULL,
    PRIMARY KEY (subject, position)
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_LAST_ROW_QUERY = """
SELECT subject, position, end_offset, headers, message FROM entry
WHERE subject = (SELECT min(subject) FROM entry WHERE subject > ?) ORDER BY position DESC LIMIT 1
"""


class LogEnd(NamedTuple):
    entry: Entry[bytes]
    offset: int


class SessionFile:
    """It is opened on demand, and created by the first append."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None

    def read_log_ends(self) -> dict[str, LogEnd]:
        ends, subject = {}, ""
        while row := self._connect().execute(_LAST_ROW_QUERY, [subject]).fetchone():
            subject, position, offset, headers, message = row
            ends[subject] = LogEnd(Entry(message, position, json.loads(headers)), offset)
        return ends

    def read_entries(self, subject: str, after: int) -> list[Entry[bytes]]:
        if not self._path.exists():
            return []
        rows = self._connect().execute(
            "SELECT message, position, headers FROM entry WHERE subject = ? AND position > ? ORDER BY position LIMIT ?",
            (subject, after, MAX_BATCH_SIZE),
        )
        return [Entry(message, position, json.loads(headers)) for message, position, headers in rows]

    def append_entry(self, subject: str, end: LogEnd, released_position: int) -> None:
        """Also delete the earlier entries that are released, or exceed the log's retention."""
        retention, entry = RETENTION[get_log_kind(subject)], end.entry
        with self._connect() as connection:
            row = subject, entry.position, end.offset, json.dumps(dict(entry.headers)), entry.message
            connection.execute("INSERT OR REPLACE INTO entry VALUES (?, ?, ?, ?, ?)", row)
            expired_position = max(released_position, entry.position - retention.max_count)
            if retention.max_age_s and (min_offset := end.offset - retention.max_memory_log_bytes) > 0:
                query = "SELECT position FROM entry WHERE subject = ? AND end_offset > ? ORDER BY position LIMIT 1"
                (first_position,) = connection.execute(query, (subject, min_offset)).fetchone()
                expired_position = max(expired_position, first_position - 1)
            if expired_position > 0:
                connection.execute("DELETE FROM entry WHERE subject = ? AND position <= ?", (subject, expired_position))

    def delete_log(self, subject: str) -> None:
        with self._connect() as connection:
            connection.execute("DELETE FROM entry WHERE subject = ?", [subject])
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def sync_to_disk(self) -> None:
        if self._connection:
            self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def delete_file(self) -> None:
        self.close()
        for suffix in ("-wal", "-shm", ""):
            self._path.with_name(self._path.name + suffix).unlink(missing_ok=True)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _connect(self) -> sqlite3.Connection:
        if not self._connection:
            if not self._path.exists():
                self._path.touch(0o600)  # SQLite gives its other files the same permissions.
            connection = sqlite3.connect(self._path, check_same_thread=False)
            try:
                connection.executescript("PRAGMA synchronous = NORMAL; PRAGMA cache_size = -256")
                if not (version := connection.execute("PRAGMA user_version").fetchone()[0]):
                    connection.executescript(_SCHEMA)
                elif version != FORMAT_VERSION:
                    raise LivesubError(f"{self._path} has format {version}: it needs a later release of livesub")
            except BaseException:
                connection.close()
                raise
            self._connection = connection
        return self._connection
