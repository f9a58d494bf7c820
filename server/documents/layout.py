"""Puts the words of a page in reading order, from where they stand. PDFs and OCR share it.

Words on one baseline form a row, and wide gaps part a row into cells. Blocks that stand side by side
and have nothing to do with each other are read one after the other. All else is read row by row,
and a run of rows with several cells is a table, in which an empty cell keeps its place.
"""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from formwork.server.documents.content import Box, Content, Place, PlacedWord
from formwork.server.documents.text import SEPARATOR

# Distances are in ems: multiples of the size of the text.
_SAME_ROW = 0.5
_CELL_GAP = 1.1
_PIECE_GAP = 0.55
"""The narrowest gap on a page that separates two table cells whose text was drawn separately."""
_WIDE_SPACE = 0.4
_GUTTER = 0.8
_PARAGRAPH = 1.9
"""The line spacing on a page, relative to the font size, past which a new paragraph starts."""
_TABLE_BREAK = 3.2
_PROSE_WIDTH = 12
"""The least width of a line of prose on a page, by which it is told from a table's cell."""
_HYPHENS = ("-", "\u2010", "\u00ad")


@dataclass(slots=True)
class Word:
    """A word on a page. Its coordinates are in a frame in which it is upright, with y downwards."""

    text: str
    left: float
    right: float
    baseline: float
    size: float
    box: Box
    """The word's box on the page as it is shown."""
    order: int | None = None
    """The word's index in the order in which the PDF draws its text. None for a word from OCR."""
    apart: bool = False
    """Whether the PDF drew this word as a new piece of text, with no space before it."""
    direction: int = 0
    """The direction of the word's line, in degrees. Each direction is laid out separately."""


class _Cell:
    def __init__(self, word: Word) -> None:
        self.words = [word]
        self.left, self.right, self.baseline, self.size = word.left, word.right, word.baseline, word.size
        self.order = word.order
        self.column = 0


Row = list[_Cell]


def lay_out(words: list[Word], page: int) -> Content:
    directions: dict[int, list[Word]] = defaultdict(list)
    for word in words:
        directions[word.direction].append(word)
    writer = _Writer(page, {_bare(word.text) for word in words})
    for group in sorted(directions.values(), key=len, reverse=True):
        for block in _blocks(group):
            writer.add_block(block)
    return Content.of_page("".join(writer.pieces), writer.words)


def _rows(words: list[Word]) -> list[Row]:
    lines: list[list[Word]] = []
    anchor = words[0]
    for word in sorted(words, key=lambda word: word.baseline):
        # Raised text, such as an exponent, is smaller than its line and comes before it here.
        reach = _SAME_ROW * min(word.size, 1.5 * anchor.size)
        if not lines or word.baseline - anchor.baseline > reach:
            lines.append([])
            anchor = word
        elif word.size > 1.2 * anchor.size:
            anchor = word
        lines[-1].append(word)
    return [_cells(line) for line in lines]


def _cells(line: list[Word]) -> Row:
    # A piece is a run of words that were drawn in a row. It stays whole even where another overlaps it.
    pieces: list[_Cell] = []
    for word in sorted(line, key=lambda word: (word.order is None, word.order or 0, word.left)):
        last = pieces[-1] if pieces else None
        if last and not word.apart and -0.3 * word.size < word.left - last.right < _CELL_GAP * word.size:
            last.words.append(word)
            last.right = word.right
        else:
            pieces.append(_Cell(word))
    row: Row = []
    for piece in sorted(pieces, key=lambda piece: piece.left):
        if row and _is_space(row[-1], piece):
            row[-1].words += piece.words
            row[-1].right = max(row[-1].right, piece.right)
        else:
            row.append(piece)
    for cell in row:
        if cell.order is not None and any(_is_right_to_left(word.text) for word in cell.words):
            cell.words.sort(key=lambda word: word.order or 0)
    return row


def _is_space(left: _Cell, right: _Cell) -> bool:
    """Whether two pieces of text on a line are no more than a space apart.

    In a monospaced font, a space is as wide as a letter.
    """
    gap, size = right.left - left.right, min(left.size, right.size)
    pitches = [(word.right - word.left) / len(word.text) for word in (left.words[-1], right.words[0])]
    return gap < _PIECE_GAP * size or all(abs(gap - pitch) < 0.02 * size for pitch in pitches)


def _is_right_to_left(text: str) -> bool:
    return unicodedata.bidirectional(text[0]) in ("R", "AL")


def _blocks(words: list[Word]) -> Iterator[list[Row]]:
    """Yields a page's rows of text in reading order, in blocks.

    Side-by-side columns become separate blocks.
    """
    rows = _rows(words)
    tried: dict[int, list[tuple[float, float]]] = defaultdict(list)
    done = index = 0
    while index < len(rows):
        found = None
        for gap in _gaps(rows, index):
            if any(left < gap[1] and gap[0] < right for left, right in tried[index]):
                continue
            start, end, gutter = _follow(rows, index, gap, done)
            for covered in range(index, end):
                tried[covered].append(gutter)
            spans = [(start, end), *_paragraphs(rows, start, end)]
            if found := next((span for span in spans if _is_parted(rows[slice(*span)], gutter[0])), None):
                break
        if not found:
            index += 1
            continue
        if found[0] > done:
            yield rows[done : found[0]]
        for side in _sides(rows[slice(*found)], gutter[0]):
            yield from _blocks([word for cell in side for word in cell.words])
        done = index = found[1]
        tried.clear()
    if done < len(rows):
        yield rows[done:]


def _gaps(rows: list[Row], index: int) -> Iterator[tuple[float, float]]:
    """Yields the wide horizontal gaps that a row of text on a page shares with the next row."""
    cells = sorted((cell for row in rows[index : index + 2] for cell in row), key=lambda cell: cell.left)
    right = cells[0].right
    for cell in cells[1:]:
        if cell.left - right >= _GUTTER * cell.size:
            yield right, cell.left
        right = max(right, cell.right)


def _follow(
    rows: list[Row], index: int, gutter: tuple[float, float], first: int
) -> tuple[int, int, tuple[float, float]]:
    """Follows a gap between columns of text up and down the page.

    Returns the range of rows that it runs through, and its left and right edges there.
    """
    start = end = index
    while end < len(rows) and (narrowed := _narrowed(gutter, rows[end])):
        gutter, end = narrowed, end + 1
    while start > first and _is_near(rows[start - 1], rows[start], _TABLE_BREAK):
        if not (narrowed := _narrowed(gutter, rows[start - 1])):
            break
        gutter, start = narrowed, start - 1
    return start, end, gutter


def _narrowed(gutter: tuple[float, float], row: Row) -> tuple[float, float] | None:
    left, right = gutter
    for cell in row:
        if cell.right > left and cell.left < right:
            left, right = (left, cell.left) if cell.left - left > right - cell.right else (cell.right, right)
    return (left, right) if right - left >= _GUTTER * min(cell.size for cell in row) else None


def _is_near(upper: Row, lower: Row, ems: float) -> bool:
    return lower[0].baseline - upper[0].baseline <= ems * max(upper[0].size, lower[0].size)


def _paragraphs(rows: list[Row], start: int, end: int) -> list[tuple[int, int]]:
    cuts = [at for at in range(start + 1, end) if not _is_near(rows[at - 1], rows[at], _PARAGRAPH)]
    return list(pairwise([start, *cuts, end])) if cuts else []


def _sides(rows: list[Row], x: float) -> tuple[list[_Cell], list[_Cell]]:
    cells = [cell for row in rows for cell in row]
    return [cell for cell in cells if cell.left < x], [cell for cell in cells if cell.left >= x]


def _is_parted(rows: list[Row], x: float) -> bool:
    """Whether the texts on either side of a vertical gap are separate blocks, and not a table's columns."""
    sides = _sides(rows, x)
    lines = min(sum(row[0].left < x for row in rows), sum(row[-1].left >= x for row in rows))
    if lines < 2:
        return False
    is_prose = all(map(_is_prose, sides))
    drawn = sorted((c.order, c.left < x) for side in sides for c in side if c.order is not None)
    # OCR can't show how rows were drawn, and a stamp on a scan says nothing of them.
    if any(2 * sum(c.order is not None for c in side) <= len(side) for side in sides):
        # A table's rows may be long too.
        return is_prose and lines >= 6
    # A table is mostly drawn row by row, and blocks one after the other.
    if sum(one[1] != other[1] for one, other in pairwise(drawn)) > max(1, lines // 4):
        return False
    # Labels may be drawn before all their values, but they share their baselines.
    shared = sum(
        any(one.left < x <= other.left and _is_level(one, other) for one, other in pairwise(row))
        for row in rows
    )
    return (is_prose and lines >= 3) or (shared < lines / 2 and not _is_shifted(*sides))


def _is_prose(cells: list[_Cell]) -> bool:
    """Whether most of a block's text is in long lines, as prose is.

    A column of an article may hold a table too.
    """
    widths = [(cell.right - cell.left) / cell.size for cell in cells]
    return 2 * sum(width for width in widths if width >= _PROSE_WIDTH) > sum(widths)


def _is_level(one: _Cell, other: _Cell) -> bool:
    return abs(one.baseline - other.baseline) < 0.25 * max(one.size, other.size)


def _is_shifted(left: list[_Cell], right: list[_Cell]) -> bool:
    """Whether the text right of a gap lines up loosely with the text left of it, as in a filled-in form."""
    shifts = [min((cell.baseline - other.baseline for other in left), key=abs) / cell.size for cell in right]
    return max(map(abs, shifts)) <= _SAME_ROW


def _tables(rows: list[Row]) -> Iterator[list[Row]]:
    """Groups a page's rows of text into tables that share columns.

    A line that crosses columns stands alone.
    """
    table: list[Row] = []
    widest: Row = []
    for row in rows:
        fits = bool(table) and _goes_on(table[-1], widest, row)
        if not fits and table:
            yield table
            table, widest = [], []
        table.append(row)
        widest = max(widest, row, key=len)
    yield table


def _goes_on(last: Row, widest: Row, row: Row) -> bool:
    """Whether a row of text continues a table, whose last row is `last` and whose fullest is `widest`."""
    if len(widest) < 2 or not _is_near(last, row, _TABLE_BREAK * (2 if len(widest) > 3 else 1)):
        return False
    crossings = _crossings(row, widest) + _crossings(widest, row)
    return crossings <= (min(len(row), len(widest)) > 2)


def _split_headings(table: list[Row]) -> None:
    """Splits table cells that hold two columns' entries, which stand too close to tell by their gap."""
    widest = max(table, key=len)
    for row in (row for row in table if 1 < len(row) < len(widest)):
        cells = []
        for cell in row:
            cells.append(_Cell(cell.words[0]))
            for last, word in pairwise(cell.words):
                is_gap = word.apart or word.left - last.right > _WIDE_SPACE * word.size
                if is_gap and any(
                    cells[-1].left < one.right < word.left
                    and last.right < other.right
                    and other.left < cell.right
                    for one, other in pairwise(widest)
                    if last.right < other.left + word.size
                ):
                    cells.append(_Cell(word))
                else:
                    cells[-1].words.append(word)
                    cells[-1].right = max(cells[-1].right, word.right)
        row[:] = cells


def _crossings(row: Row, other: Row) -> int:
    """Counts how often a cell in one row of a page spans several cells of another row."""
    return sum(max(0, sum(c.left < o.right and o.left < c.right for o in other) - 1) for c in row)


def _number_columns(table: list[Row]) -> None:
    """Assigns a table's cells to columns. The fullest rows set them, and other cells join by overlap."""
    columns: list[list[float]] = []
    members: list[dict[int, _Cell]] = []
    for number, row in sorted(enumerate(table), key=lambda item: -len(item[1])):
        for cell in row:
            overlaps = [
                (min(cell.right, right) - max(cell.left, left), -left, index)
                for index, (left, right) in enumerate(columns)
                if number not in members[index]
            ]
            if overlaps and (best := max(overlaps))[0] > 0:
                members[best[2]][number] = cell
            else:
                columns.append([cell.left, cell.right])
                members.append({number: cell})
    ordered = sorted(zip(columns, members, strict=True), key=lambda column: column[0])
    # A heading that is flush left need not overlap its numbers, which are flush right.
    while joins := [
        (right[0][0] - left[0][1], index)
        for index, (left, right) in enumerate(pairwise(ordered))
        if left[1].keys().isdisjoint(right[1])
    ]:
        index = min(joins)[1]
        (one, these), (other, those) = ordered[index : index + 2]
        ordered[index : index + 2] = [([one[0], max(one[1], other[1])], these | those)]
    for column, (_, cells) in enumerate(ordered):
        for cell in cells.values():
            cell.column = column


def _bare(word: str) -> str:
    return word.strip(".,;:!?()\"'").casefold()


class _Writer:
    def __init__(self, page: int, vocabulary: set[str]) -> None:
        self.pieces: list[str] = []
        self.words: list[PlacedWord] = []
        self._page = page
        self._vocabulary = vocabulary
        self._length = 0

    def add_block(self, rows: list[Row]) -> None:
        above: Row = []
        for table in _tables(rows):
            _split_headings(table)
            _number_columns(table)
            for row in table:
                is_close = bool(above) and _is_near(above, row, _PARAGRAPH)
                is_text = len(above) == len(row) == 1 and above[0].column == row[0].column == 0
                if self.pieces and not (is_close and is_text and self._mend(row[0].words[0].text)):
                    self._write("\n" if is_close or row is not table[0] else "\n\n")
                self._add_row(row)
                above = row

    def _add_row(self, row: Row) -> None:
        column = 0
        for cell in row:
            self._write(SEPARATOR * max(cell.column - column, cell is not row[0]))
            column = cell.column
            for word in cell.words:
                if word is not cell.words[0]:
                    self._write(" ")
                place = Place(self._page, word.box)
                self.words.append(PlacedWord(self._length, self._length + len(word.text), place))
                self._write(word.text)

    def _mend(self, rest: str) -> bool:
        """Whether a line's last word ends in a hyphen and continues in `rest`, on the next line.

        The hyphen may be the word's own, as in "well-known". So it stays, unless it is a soft hyphen or the
        page spells the word without it.
        """
        head = self.pieces[-1]
        if not (head.endswith(_HYPHENS) and head[-2:-1].isalnum() and rest[0].isalnum()):
            return False
        if head[-1] == "\u00ad" or (rest[0].islower() and _bare(head[:-1] + rest) in self._vocabulary):
            self.pieces[-1] = head[:-1]
            self._length -= 1
            self.words[-1] = self.words[-1]._replace(end=self._length)
        return True

    def _write(self, text: str) -> None:
        self.pieces.append(text)
        self._length += len(text)
