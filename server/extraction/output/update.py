"""A three-way merge of a table: as it was last written, as the user has it now, and the new records.

A cell is replaced only if it still holds what was last written there. Rows never move, so that a
spreadsheet's formulas go on pointing at them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from formwork.server.extraction.cells import may_respell
from formwork.server.extraction.output.layout import ERROR, ID, Row, Table

Same = Callable[[Any, Any], bool]
"""The type of a function that says whether a cell read from a file still holds the value written to it."""


@dataclass
class Block:
    """The rows that one document id has in one output table."""

    id: str
    digest: str | None
    """The hash of the document's content, by which its output rows are recognized if its id changes."""
    rows: list[Row]


@dataclass
class Sheet:
    """An output table as its file has it now, with the user's edits."""

    header: list[str]
    rows: list[Row]


@dataclass
class Written:
    """An output table as Formwork last wrote it, before the user's edits."""

    header: list[str]
    blocks: list[Block]


@dataclass
class Changes:
    """The cell, row and column changes to apply to an output table. Rows are named by their index."""

    columns: list[str] = field(default_factory=list)
    cells: dict[int, Row] = field(default_factory=lambda: defaultdict(dict))
    appended: list[Row] = field(default_factory=list)
    removed: set[int] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.columns or self.cells or self.appended or self.removed)


class Update:
    """The changes that bring a sheet up to date and keep the user's edits."""

    def __init__(self, table: Table, sheet: Sheet, before: Written, new: Iterable[Block], same: Same) -> None:
        self._table, self._sheet, self._same = table, sheet, same
        # A column that the user deleted stays deleted.
        known = {*sheet.header, *before.header}
        self.changes = Changes(columns=[name for name in table.header if name not in known])
        self._present = {*sheet.header, *self.changes.columns}
        self._users_columns = set(sheet.header) - set(before.header) - set(table.header)
        self.written = Written(list(dict.fromkeys([*before.header, *table.header])), [])
        self.conflicts: list[str] = []
        """The ids of the documents whose records have changed where the user had edited the output."""
        self.deleted: list[str] = []
        """The ids of the documents whose rows the user has deleted from an extraction's output."""
        self.returned: list[str] = []
        """The ids of documents whose rows the user deleted from the output, but which have changed since."""
        self.gone: list[str] = []
        """The ids of the documents that are no longer inputs, but whose rows stay in the output."""
        self._details = {name for _, *described in table.groups.values() for name in described}

        self._places: dict[str, list[int]] = defaultdict(list)
        for index, row in enumerate(sheet.rows):
            self._places[id_text(row.get(ID))].append(index)
        blocks = _one_for_each_id(new)
        earlier, vanished = _pair_blocks(blocks, _one_for_each_id(before.blocks))
        places = {
            block.id: self._places.pop(block.id.strip(), []) for block in [*earlier.values(), *vanished]
        }
        # A spreadsheet that saves a CSV file makes 7 of the id 007.
        for name in places:
            if not places[name] and name.isdecimal() and len(name) < 16:
                places[name] = self._places.pop(str(int(name)), [])
                self._rename(places[name], "", name)
        ends_with_records = not sheet.rows or any(len(sheet.rows) - 1 in each for each in places.values())
        for block in blocks:
            if old := earlier.get(block.id):
                self._merge(old, block, places[old.id])
            else:
                self._add(block, self._places.pop(block.id.strip(), []))
        taken = {block.id for block in [*blocks, *vanished]}
        reused = {block.id for block in blocks}
        for old in vanished:
            name = old.id
            while old.id in reused and name in taken:
                name += " (earlier)"
            taken.add(name)
            self._rename(places[old.id], old.id, name)
            self.written.blocks.append(Block(name, old.digest, old.rows))
            self.gone += [name] if places[old.id] and not table.name else []
        self.is_below_own_rows = bool(self.changes.appended) and not ends_with_records
        """Whether the rows appended to the output come after a row that the user added, such as a sum."""
        columns = table.columns if self.changes.appended else ()
        self.left_out = [each.name for each in columns if each.name not in self._present]
        """The fields that newly appended output rows lack, as the user deleted or renamed their columns."""

    def _add(self, new: Block, places: list[int]) -> None:
        """Adds a new document's rows to an output table.

        If the table has a row with its id already, only blank cells and an old error change.
        """
        if len(places) == len(new.rows) == 1 and not self._table.name:
            self._merge(Block(new.id, None, [{ERROR: self._sheet.rows[places[0]].get(ERROR)}]), new, places)
        else:
            self._merge(Block(new.id, None, []), new, places)

    def _merge(self, old: Block, new: Block, places: list[int]) -> None:
        self._rename(places, old.id, int(new.id) if _is_number(new.id) else new.id)
        is_other_text = None not in (old.digest, new.digest) and old.digest != new.digest
        if is_other_text and old.rows and not places:
            self.returned += [new.id] if new.rows else []
            old = Block(old.id, None, [])
        is_record = len(places) == len(old.rows) == len(new.rows) == 1 and not self._table.name
        paired = {0: places[0]} if is_record else self._unedited(old.rows, places)
        if old.rows and not places and not self._table.name:
            self.deleted.append(new.id)
        untouched = len(paired) == len(places) == len(old.rows) and not self._annotated(places)
        only_grew = len(new.rows) >= len(old.rows) and all(map(_agree, old.rows, new.rows))
        if not (is_record or untouched or (only_grew and (old.rows or not places))):
            self.conflicts.append(new.id)
            self.written.blocks.append(Block(new.id, new.digest, old.rows))
            return
        if is_record and self._needs_a_look(places[0], old.rows[0], new.rows[0], is_other_text):
            self.conflicts.append(new.id)
        rows = list(new.rows)
        for number, place in paired.items():
            if number < len(rows):
                rows[number] = self._merge_row(place, old.rows[number], rows[number])
            else:
                self.changes.removed.add(place)
        self.changes.appended += rows[len(old.rows) :]
        self.written.blocks.append(Block(new.id, new.digest, rows))

    def _needs_a_look(self, place: int, old: Row, new: Row, is_other_text: bool) -> bool:
        """Whether a row's document or values changed after the user edited it, as by adding "approved"."""
        values = [name for name in self._table.groups if name in old and name not in (ID, ERROR)]
        if not (is_other_text or any(old[name] != new.get(name) for name in values)):
            return False
        edited = (name for name in values if name in self._sheet.header and not self._holds(place, name, old))
        return self._annotated([place]) or any(not self._holds(place, name, new) for name in edited)

    def _holds(self, place: int, name: str, written: Row) -> bool:
        """Whether an output's cell is unedited. A spreadsheet's respelling of a passage is no edit."""
        cell, value = self._sheet.rows[place].get(name), written.get(name)
        is_passage = name in self._details and isinstance(cell, str) and isinstance(value, str)
        return self._same(cell, value) or (is_passage and may_respell(str(cell), str(value)))

    def _merge_row(self, place: int, old: Row, new: Row) -> Row:
        """Updates the cells of an output row that the user has not edited.

        Returns the row to remember as written.
        """
        written, conflict = dict(new), False
        for first, group in self._table.groups.items():
            names = [name for name in group if name in self._present and name != ID]
            changed = [name for name in names if old.get(name) != new.get(name)]
            edited = {name for name in names if changed and not self._holds(place, name, old)}
            for name in changed:
                # A column that is new describes the old value too, if that has not changed.
                is_filled_in = name not in old and name not in edited and first not in changed
                if (first in edited and not is_filled_in) or name in edited:
                    written[name] = old.get(name)
                    conflict |= name == first and not self._holds(place, name, new)
                else:
                    self.changes.cells[place][name] = new.get(name)
        if conflict:
            self.conflicts.append(str(new[ID]))
        return written

    def _unedited(self, rows: list[Row], places: list[int]) -> dict[int, int]:
        """Finds the rows that the user has not edited in an output table, which may have been re-sorted."""
        paired, free = {}, list(places)
        for number, row in enumerate(rows):
            names = [name for name in row if name in self._present and name != ID]
            for place in free:
                if all(self._holds(place, name, row) for name in names):
                    paired[number] = place
                    free.remove(place)
                    break
        return paired

    def _annotated(self, places: list[int]) -> bool:
        """Whether these output rows have cells in columns that the user added, such as notes."""
        rows = self._sheet.rows
        return any(
            rows[place].get(name) not in (None, "") for place in places for name in self._users_columns
        )

    def _rename(self, places: list[int], old: str, new: str | int) -> None:
        for place in places if old != str(new) else ():
            self.changes.cells[place][ID] = new


def _agree(old: Row, new: Row) -> bool:
    return all(new[name] == cell for name, cell in old.items() if name in new and name != ID)


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 15 and str(int(text)) == text


def id_text(cell: Any) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _one_for_each_id(blocks: Iterable[Block]) -> list[Block]:
    """Joins the output rows of documents that share an id, since a table can't tell them apart."""
    joined: dict[str, Block] = {}
    for block in blocks:
        joined.setdefault(block.id, Block(block.id, block.digest, [])).rows.extend(block.rows)
    return list(joined.values())


def _pair_blocks(new: list[Block], old: list[Block]) -> tuple[dict[str, Block], list[Block]]:
    """Matches each document's new output rows to its old ones. Also returns the old rows with no match.

    Content is matched before ids, since a row inserted in an input table renumbers all below it.
    """
    earlier: dict[str, Block] = {}
    left = {block.id: block for block in old}
    for key in (lambda each: (each.id, each.digest), lambda each: each.digest, lambda each: each.id):
        candidates: dict[Any, list[str]] = defaultdict(list)
        for block in reversed(left.values()):
            candidates[key(block)].append(block.id)
        for block in new:
            if block.id not in earlier and key(block) is not None and (ids := candidates.get(key(block))):
                earlier[block.id] = left.pop(ids.pop())
    return earlier, list(left.values())
