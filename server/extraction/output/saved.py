"""The `.resume` file beside an output: the finished records, and the rows that the output was given.

It is SQLite, so it costs no memory, and a record is saved as soon as it is ready. The rows are what a
later run compares the output with, to tell the user's edits from its own cells.

Version 1 had only `records`, under a hash that named the model and not its weights.
"""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from formwork.server.extraction.output.update import Block, Written
from formwork.server.extraction.records import ExtractionError, Record

VERSION = 2

# The lock is held until the process ends. Commits outlast a kill without waiting for the disk.
_OPEN = """
PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE; COMMIT;
"""
_FROM_VERSION_1 = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS records (key BLOB PRIMARY KEY, record TEXT);
ALTER TABLE records RENAME TO records_1;
ALTER TABLE records_1 ADD COLUMN digest TEXT;
CREATE TABLE records (key BLOB PRIMARY KEY, record TEXT);
CREATE TABLE files (file TEXT, pending INTEGER, digest TEXT, headers TEXT);
CREATE TABLE blocks (file TEXT, pending INTEGER, sheet TEXT, id TEXT, digest TEXT, rows TEXT);
PRAGMA user_version = {VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class RunKey:
    """Hashes of an extraction's task and model. A saved record is reused only under the same hashes."""

    current: bytes
    version_1: bytes | None = None
    """The hash of the extraction as version 1 of the `.resume` file computed it. None if it can't be."""


@dataclass
class Writing:
    """Copies the rows of an output file into the `.resume` file while the output is being written."""

    saved: "SavedRun"
    file: str
    headers: dict[str, list[str]] = field(default_factory=dict)
    digest: str | None = None
    """The hash of an output file as it was written. None if the file holds edits of the user's."""

    def add(self, sheet: str, block: Block) -> None:
        row = self.file, sheet, block.id, block.digest, json.dumps(block.rows)
        self.saved.execute("INSERT INTO blocks VALUES (?, 1, ?, ?, ?, ?)", *row)


class SavedRun:
    """The SQLite `.resume` file of an extraction.

    A file of the output is named here by its first table, so that the user can rename both.
    """

    def __init__(self, output: Path, key: RunKey) -> None:
        self.path = output.with_name(f".{output.name}.resume")
        self._key = key
        if output.exists() and output.stat().st_size and not self.path.exists():
            raise ExtractionError(
                f"{output} exists, and without {self.path.name} beside it there is no run to resume: "
                "name another output, or delete it"
            )
        try:
            self._database = sqlite3.connect(self.path, timeout=0, isolation_level=None)
        except sqlite3.Error as error:
            raise ExtractionError(f"can't write {self.path}: {error}") from None
        try:
            self._open(output)
        except ExtractionError:
            self.close()
            raise

    def _open(self, output: Path) -> None:
        try:
            self._database.executescript(_OPEN)
            if (version := self.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise ExtractionError(f"{self.path} is from a later release of Formwork: upgrade")
            if version < VERSION:
                self._database.executescript(_FROM_VERSION_1)
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise ExtractionError(f"another run is writing {output}") from None
            raise ExtractionError(f"can't use {self.path}: {error}") from None
        self.execute("CREATE TEMP TABLE staged (digest TEXT, record TEXT)")
        # Deleting the output is the way to start again.
        if not output.exists() and (version < VERSION or self.header_of("")):
            with self._transaction():
                self.execute("DELETE FROM records")
                self.execute("DELETE FROM records_1")
                self._forget("", pending=0)

    def close(self) -> None:
        self._database.close()

    def execute(self, statement: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.Error as error:
            raise ExtractionError(f"can't write {self.path}: {error}") from None

    def get(self, document_digest: bytes) -> Record | None:
        """Returns the record that an earlier run saved for a document, if any.

        A record in version 1 of the file is moved to the key of the first run that uses it.
        """
        key = _key(self._key.current, document_digest)
        row = self.execute("SELECT record FROM records WHERE key = ?", key).fetchone()
        if row is None and self._key.version_1:
            old = _key(self._key.version_1, document_digest)
            row = self.execute(
                "SELECT record FROM records_1 WHERE key = ? AND digest IS NULL", old
            ).fetchone()
            if row:
                with self._transaction():
                    self.execute("REPLACE INTO records VALUES (?, ?)", key, row[0])
                    self.execute("UPDATE records_1 SET digest = ? WHERE key = ?", document_digest.hex(), old)
        return row and Record.model_validate_json(row[0])

    def put(self, document_digest: bytes, record: Record) -> None:
        key = _key(self._key.current, document_digest)
        self.execute("REPLACE INTO records VALUES (?, ?)", key, record.model_dump_json())

    def version_1_records(self) -> Iterator[tuple[str | None, Record]]:
        """Yields a version 1 `.resume` file's records, each with its document's hash if a run reused it.

        The reused ones come last, and the newest last among them.
        """
        return self._records("SELECT digest, record FROM records_1 ORDER BY digest IS NOT NULL, rowid")

    def stage(self, document_digest: bytes | None, record: Record) -> None:
        """Holds a document's record in the `.resume` file until the extraction's output is written."""
        digest = document_digest and document_digest.hex()
        self.execute("INSERT INTO staged VALUES (?, ?)", digest, record.model_dump_json())

    def staged(self) -> Iterator[tuple[str | None, Record]]:
        return self._records("SELECT digest, record FROM staged ORDER BY rowid")

    def shared_ids(self) -> list[str]:
        """Returns the document ids that occur more than once in this extraction run."""
        query = "SELECT CAST(json_extract(record, '$.id') AS TEXT) FROM staged GROUP BY 1 HAVING COUNT(*) > 1"
        return [name for (name,) in self.execute(query)]

    def dropped_ids(self) -> list[str]:
        """Returns the ids of the documents that the old output has and the new one lacks under any id."""
        query = """
            SELECT id FROM blocks WHERE sheet = '' AND NOT pending
            AND id NOT IN (SELECT id FROM blocks WHERE sheet = '' AND pending)
            AND IFNULL(digest, '') NOT IN (SELECT digest FROM staged WHERE digest IS NOT NULL)
        """
        return [name for (name,) in self.execute(query)]

    def digest_of(self, file: str) -> str | None:
        row = self.execute("SELECT digest FROM files WHERE file = ? AND NOT pending", file).fetchone()
        return row and row[0]

    def header_of(self, sheet: str) -> list[str] | None:
        files = self.execute("SELECT headers FROM files WHERE NOT pending").fetchall()
        return next((headers[sheet] for (text,) in files if sheet in (headers := json.loads(text))), None)

    def written(self, sheet: str) -> Written:
        query = "SELECT id, digest, rows FROM blocks WHERE sheet = ? AND NOT pending ORDER BY rowid"
        blocks = [Block(name, digest, json.loads(rows)) for name, digest, rows in self.execute(query, sheet)]
        return Written(self.header_of(sheet) or [], blocks)

    @contextmanager
    def writing(self, file: str) -> Iterator[Writing]:
        """Saves an output file's new rows as pending, until `recover` sees that the file was replaced."""
        with self._transaction():
            yield (writing := Writing(self, file))
            self.execute(
                "INSERT INTO files VALUES (?, 1, ?, ?)", file, writing.digest, json.dumps(writing.headers)
            )

    def recover(self, file: str, scratch: Path) -> None:
        """Commits the pending rows of an output file if the file was replaced, and otherwise discards them.

        The file was replaced if its scratch file is gone. This also works after a kill.
        """
        if self.execute("SELECT 1 FROM files WHERE file = ? AND pending", file).fetchone():
            with self._transaction():
                self._forget(file, pending=scratch.exists())
                for table in ("files", "blocks"):
                    self.execute(f"UPDATE {table} SET pending = 0 WHERE file = ?", file)
        scratch.unlink(missing_ok=True)

    def _forget(self, file: str, pending: int) -> None:
        for table in ("files", "blocks"):
            self.execute(f"DELETE FROM {table} WHERE file = ? AND pending = ?", file, pending)

    def _records(self, query: str) -> Iterator[tuple[str | None, Record]]:
        return ((digest, Record.model_validate_json(record)) for digest, record in self.execute(query))

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self.execute("BEGIN")
        try:
            yield
            self.execute("COMMIT")
        finally:
            self._database.rollback()


def _key(run: bytes, document: bytes) -> bytes:
    return hashlib.sha256(run + document).digest()[:16]
