"""The finished records, in a SQLite file beside the output, so that a later run need not ask again.

A record is kept under a hash of the task, the model and the document's content. It is on disk, and
so costs no memory, and it is written as soon as it is ready, whatever the output's order and format.
"""

import hashlib
import sqlite3
from pathlib import Path

from formwork.server.extraction.documents import Document
from formwork.server.extraction.records import ExtractionError, Record


class SavedRecords:
    def __init__(self, output: Path, task_digest: bytes) -> None:
        self.path = output.with_name(f".{output.name}.resume")
        self._task_digest = task_digest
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
            # The lock is held until the process ends. Commits outlast a kill without waiting for the disk.
            self._database.executescript(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "BEGIN EXCLUSIVE; CREATE TABLE IF NOT EXISTS records (key BLOB PRIMARY KEY, record TEXT);"
                "COMMIT;"
            )
            # Deleting the output is the way to start again.
            if not output.exists():
                self._database.execute("DELETE FROM records")
        except sqlite3.Error as error:
            self.close()
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise ExtractionError(f"another run is writing {output}") from None
            raise ExtractionError(f"can't use {self.path}: {error}") from None

    def close(self) -> None:
        self._database.close()

    def key(self, document: Document) -> bytes | None:
        digest = document.digest()
        return digest and hashlib.sha256(self._task_digest + digest).digest()[:16]

    def get(self, key: bytes | None) -> Record | None:
        row = self._database.execute("SELECT record FROM records WHERE key = ?", (key,)).fetchone()
        return row and Record.model_validate_json(row[0])

    def put(self, key: bytes, record: Record) -> None:
        try:
            self._database.execute("REPLACE INTO records VALUES (?, ?)", (key, record.model_dump_json()))
        except sqlite3.Error as error:
            raise ExtractionError(f"can't write {self.path}: {error}") from None
