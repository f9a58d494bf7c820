"""Putting a run's records in the output: in one step, and without losing what the user did to it."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from formwork.server.extraction.output.files import CsvFile, JsonlFile, OutputFile
from formwork.server.extraction.output.layout import JsonRecords, Row, Table, list_file, tables_of
from formwork.server.extraction.output.saved import SavedRun
from formwork.server.extraction.output.update import Block, Sheet, Update, Written, id_text
from formwork.server.extraction.records import ExtractionError
from formwork.server.extraction.schema import RecordSchema

_SUFFIXES = (".jsonl", ".csv", ".xlsx")
_TRIES = 3


@dataclass
class Edits:
    """The user's edits to an extraction's output and what a rerun did about them, for its summary."""

    files: list[Path] = field(default_factory=list)
    conflicts: dict[str, None] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    returned: dict[str, None] = field(default_factory=dict)
    gone: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    """The ids of documents that are no longer inputs, whose rows were dropped from an unedited output."""
    left_out: list[str] = field(default_factory=list)
    below_own_rows: bool = False
    shared_ids: list[str] = field(default_factory=list)
    copies: list[Path] = field(default_factory=list)
    """The backups made of workbooks whose charts or comments openpyxl might not save whole."""


class Output:
    """An extraction's output: the file that the user named and, for CSV, one beside it for each list."""

    def __init__(self, path: Path, schema: RecordSchema, kept: Sequence[str], reviewed: bool) -> None:
        suffix = path.suffix.lower()
        if suffix not in _SUFFIXES:
            raise ExtractionError(f"the output's extension must be one of {', '.join(_SUFFIXES)}")
        if not path.parent.is_dir():
            raise ExtractionError(f"there is no folder {path.parent} for the output")
        self.path = path
        self._format: type[OutputFile] = JsonlFile if suffix == ".jsonl" else CsvFile
        tables = [JsonRecords(kept)] if suffix == ".jsonl" else tables_of(schema, kept, reviewed)
        self.files = {list_file(path, table.name): [table] for table in tables}
        if suffix == ".xlsx":
            from formwork.server.extraction.output.workbook import Workbook

            self._format, self.files = Workbook, {path: list(tables)}

    def check(self, saved: SavedRun, documents: int) -> None:
        """Checks before any work that the output can be written, and raises what would stop `publish`."""
        if self.path.suffix.lower() == ".xlsx":
            from formwork.server.extraction.output.workbook import check_rows

            check_rows(documents)
        for path, tables in self.files.items():
            saved.recover(tables[0].name, _scratch(path))
            _check_closed(path)
            if _digest(path) not in (None, saved.digest_of(tables[0].name)):
                self._sheet(path, self._format(path), tables[0], saved.header_of(tables[0].name))

    def publish(self, saved: SavedRun) -> Edits:
        edits = Edits(shared_ids=saved.shared_ids())
        # The records' file goes last, so that its lists are complete once it is.
        for path, tables in reversed(self.files.items()):
            try:
                if not any(self._publish(path, tables, saved, edits) for _ in range(_TRIES)):
                    raise ExtractionError(f"{path} keeps changing while it is written")
            except OSError as error:
                raise ExtractionError(f"can't write {path}: {error.strerror or error}") from None
            finally:
                saved.recover(tables[0].name, _scratch(path))
        return edits

    def _publish(self, path: Path, tables: list[Table], saved: SavedRun, edits: Edits) -> bool:
        """Writes one output file atomically. Returns False if another program saved the file meanwhile."""
        name, scratch, found = tables[0].name, _scratch(path), _digest(path)
        is_ours = found in (None, saved.digest_of(name))
        saved.recover(name, scratch)
        scratch.touch()
        with saved.writing(name) as writing:
            if is_ours:

                def rows_of(table: Table) -> Iterator[Row]:
                    for block in _blocks(table, saved):
                        writing.add(table.name, block)
                        yield from block.rows

                self._format.create(scratch, tables, rows_of)
                writing.headers = {table.name: table.header for table in tables}
                writing.digest = _digest(scratch)
                if not name:
                    edits.dropped = saved.dropped_ids()
            else:
                for table, written in self._update(path, tables, saved, edits):
                    writing.headers[table.name] = written.header
                    for block in written.blocks:
                        writing.add(table.name, block)
            with scratch.open("rb") as file:
                os.fsync(file.fileno())
        _check_closed(path)
        if _digest(path) != found:
            return False
        if found:
            shutil.copymode(path, scratch)
        scratch.replace(path.resolve())
        return True

    def _update(
        self, path: Path, tables: list[Table], saved: SavedRun, edits: Edits
    ) -> list[tuple[Table, Written]]:
        file, updates = self._format(path), []
        for table in tables:
            header = saved.header_of(table.name)
            sheet: Sheet | None
            if table is tables[0]:
                sheet = self._sheet(path, file, table, header)
            elif (sheet := file.sheet(table, header or ())) is None:
                sheet, header = file.add_sheet(table), None
            assert sheet is not None
            before = saved.written(table.name) if header else _before_version_2(table, sheet, saved)
            updates.append(update := Update(table, sheet, before, _blocks(table, saved), file.same))
            file.apply(table, update.changes)
            edits.conflicts |= dict.fromkeys(update.conflicts)
            edits.returned |= dict.fromkeys(update.returned)
            edits.deleted += update.deleted
            edits.gone += update.gone
            edits.left_out += update.left_out
            edits.below_own_rows |= update.is_below_own_rows
        edits.files.append(path)
        if not any(update.changes for update in updates):
            shutil.copyfile(path, _scratch(path))
        else:
            if file.fragile_parts():
                copy = path.with_name(f".{path.stem}.{time.strftime('%Y%m%d-%H%M%S')}{path.suffix}")
                edits.copies.append(Path(shutil.copy2(path, copy)))
            file.save(_scratch(path))
        return [(table, update.written) for table, update in zip(tables, updates, strict=True)]

    def _sheet(self, path: Path, file: OutputFile, table: Table, header: list[str] | None) -> Sheet:
        if (sheet := file.sheet(table, header or ())) is None:
            raise ExtractionError(
                f"{path} has no table with the column `id` and the schema's fields, so new records can't be "
                "added to it: restore that column, or name another output"
            )
        return sheet


def _blocks(table: Table, saved: SavedRun) -> Iterator[Block]:
    return (Block(str(record.id), digest, table.rows(record)) for digest, record in saved.staged())


def _before_version_2(table: Table, sheet: Sheet, saved: SavedRun) -> Written:
    """Rebuilds the output rows that were last written, from the records in a version 1 `.resume` file.

    The run that made that file may have been killed before it wrote some of the rows.
    """
    header = [name for name in table.header if name in sheet.header]
    ids = {id_text(row.get("id")) for row in sheet.rows}
    blocks = {
        str(record.id): Block(str(record.id), digest, [{name: row[name] for name in header}])
        for digest, record in (() if table.name else saved.version_1_records())
        for row in table.rows(record)
        if str(record.id) in ids
    }
    return Written(header, list(blocks.values()))


def _scratch(path: Path) -> Path:
    return path.resolve().with_name(f".{path.name}.writing")


def _digest(path: Path) -> str | None:
    """Returns a file's SHA-256, or None if it is missing or empty."""
    if not (path.exists() and path.stat().st_size):
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_closed(path: Path) -> None:
    """Raises if a spreadsheet program has the output open, since it would save old rows over the new."""
    for lock in (f"~${path.name}", f".~lock.{path.name}#"):
        if path.exists() and path.with_name(lock).exists():
            raise ExtractionError(
                f"{path} is open in a spreadsheet: close it, or if it is not, delete {lock}"
            )
