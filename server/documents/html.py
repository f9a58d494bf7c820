"""Reads HTML as a browser shows it, at any depth. Mail bodies and Word files come this way too."""

import base64
import binascii
import re
from dataclasses import dataclass, field

from bs4.dammit import EncodingDetector
from selectolax.lexbor import LexborHTMLParser, LexborNode

from formwork.server.documents.content import Content
from formwork.server.documents.context import Context
from formwork.server.documents.text import decode, table_text

_UNSEEN = {"head", "script", "style", "template", "title", "datalist", "iframe", "-comment"}
_PARAGRAPHS = {"p", "h1", "h2", "h3", "h4", "h5", "h6", "blockquote", "pre", "table", "hr"}
_LINES = {
    *("address", "article", "aside", "caption", "center", "dd", "details", "dialog", "div", "dl", "dt"),
    *("fieldset", "figcaption", "figure", "footer", "form", "header", "legend", "li", "main", "nav", "ol"),
    *("section", "summary", "ul", "text"),
}
_SPACED = {"button", "label", "select", "textarea", "rt"}
_STRUCK = {"del", "s", "strike"}
_STYLE = re.compile(
    r"(?:^|;)\s*(display|visibility|vertical-align|white-space|text-decoration)\s*:\s*([\w-]+)"
)
_REPEATED_CHARACTERS = 200
"""The longest table cell, in characters, that is repeated in each row that it spans."""
_MOST_COLUMNS = 1000
"""The most columns that one table cell may span, as in the HTML standard."""


def read_html_file(data: bytes, context: Context) -> Content:
    label = EncodingDetector.find_declared_encoding(data, is_html=True)
    # A declaration that could be read as ASCII is not in UTF-16, whatever it says.
    return read_html(decode(data, None if label and label.startswith("utf-16") else label), context)


def read_html(markup: str, context: Context) -> Content:
    walk = _Walk(context)
    pending: list[LexborNode | _Open] = [root] if (root := LexborHTMLParser(markup).root) else []
    while pending:
        item = pending.pop()
        if isinstance(item, _Open):
            walk.leave(item)
        elif opened := walk.enter(item):
            pending += [opened, *reversed(list(item.iter(include_text=True)))]
    walk.content.text = walk.flows[0].text()
    return walk.content


class _Flow:
    """A builder of text that collapses runs of spaces, and of breaks between blocks, as a browser does."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._newlines = 0
        self._space = False
        self._follows_marker = False
        self._follows_script = False

    def write(self, text: str, verbatim: bool = False) -> None:
        shown = text if verbatim else " ".join(text.split())
        self._space |= not verbatim and text[:1].isspace()
        if shown:
            self._space |= self._follows_script and shown[0].isdigit() and self.ends_in_digit()
            self._follows_marker = self._follows_script = False
            if self._pieces:
                self._pieces.append("\n" * self._newlines or " " * self._space)
            self._pieces.append(shown)
            self._newlines, self._space = 0, not verbatim and text[-1].isspace()

    def write_marker(self, marker: str) -> None:
        """Starts a list item's line with its bullet or number.

        Its text stays on that line, even as a paragraph.
        """
        self._newlines = max(self._newlines, 1)
        self.write(f"{marker} ")
        self._follows_marker = True

    def end_script(self) -> None:
        """Ends a superscript or subscript, so that its digits don't join the next number."""
        self._follows_script = True

    def end_line(self, newlines: int = 1) -> None:
        if not self._follows_marker:
            self._newlines = max(self._newlines, newlines)

    def end_item(self) -> None:
        self._follows_marker = False

    def add_break(self) -> None:
        self._newlines = min(self._newlines + 1, 2)

    def ends_in_digit(self) -> bool:
        return bool(self._pieces) and self._pieces[-1][-1].isdigit()

    def text(self) -> str:
        return "".join(self._pieces).strip("\n")


@dataclass
class _Table:
    rows: list[dict[int, str]] = field(default_factory=list)
    spans: dict[int, tuple[int, str]] = field(default_factory=dict)
    """For each column of an HTML table, the last row that a `rowspan` cell reaches, and that cell's text."""
    column: int = 0
    holds_grid: bool = False
    """Whether this HTML table contains a table of several columns, and so is only there for layout."""

    def add_row(self) -> None:
        self.spans = {column: span for column, span in self.spans.items() if span[0] >= len(self.rows)}
        self.rows.append({column: text for column, (_, text) in self.spans.items() if text})
        self.column = 0

    def add_cell(self, text: str, columns: int, rows: int) -> None:
        while self.column in self.spans:
            self.column += 1
        self.rows[-1][self.column] = text
        if rows > 1:
            last = len(self.rows) + rows - 2
            self.spans |= dict.fromkeys(range(self.column, self.column + columns), (last, ""))
            self.spans[self.column] = last, text if len(text) <= _REPEATED_CHARACTERS else ""
        self.column += columns

    @property
    def is_grid(self) -> bool:
        return any(sum(bool(cell.strip()) for cell in row.values()) > 1 for row in self.rows)

    def text(self) -> str:
        if self.is_grid and not self.holds_grid:
            return table_text(self.rows)
        return "\n".join(cell for row in self.rows for _, cell in sorted(row.items()) if cell.strip())


@dataclass
class _Open:
    """An HTML element whose children are being read."""

    tag: str
    attributes: dict[str, str | None]
    newlines: int = 0
    suffix: str = ""
    verbatim: bool = False
    is_script: bool = False
    """Whether the element is a superscript or a subscript."""


class _Walk:
    def __init__(self, context: Context) -> None:
        self.content = Content()
        self.flows = [_Flow()]
        """The stack of texts being built from HTML: the page's, and one for each open table cell."""
        self._context = context
        self._tables: list[_Table] = []
        self._lists: list[int | None] = []
        """For each open list, the number of its next item if it is ordered."""
        self._verbatim = 0
        self._pictures = 0

    def enter(self, node: LexborNode) -> _Open | None:
        """Starts reading an HTML node. Returns its open element, or None if it has no children to read."""
        flow, tag = self.flows[-1], node.tag or ""
        if tag == "-text":
            flow.write((node.text_content or "").replace("\u00ad", ""), bool(self._verbatim))
            return None
        if tag in _UNSEEN or not node.is_element_node:
            return None
        attributes = node.attributes
        style = dict(_STYLE.findall((attributes.get("style") or "").lower()))
        if "hidden" in attributes or style.get("display") == "none" or style.get("visibility") == "hidden":
            return None
        if self._write_control(node, tag, attributes):
            return None
        opened = _Open(tag, attributes, 2 if tag in _PARAGRAPHS else int(tag in _LINES))
        if display := style.get("display"):
            opened.newlines = max(opened.newlines, 1) if display in ("block", "flex", "grid") else 0
        flow.end_line(opened.newlines)
        opened.verbatim = tag in ("pre", "textarea") or style.get("white-space", "").startswith("pre")
        self._verbatim += opened.verbatim
        if tag in _SPACED or (display and display != "inline"):
            flow.write(" ")
            opened.suffix = " "
        elif tag == "sup" or style.get("vertical-align") == "super":
            opened.is_script = True
            flow.write("^" if node.text(strip=True)[:1].isalnum() and flow.ends_in_digit() else "")
        elif tag == "sub":
            opened.is_script = True
            flow.write("_" * flow.ends_in_digit())
        elif tag in _STRUCK or style.get("text-decoration") == "line-through":
            flow.write("~~")
            opened.suffix = "~~"
        self._open_structure(tag, attributes)
        return opened

    def leave(self, opened: _Open) -> None:
        self._verbatim -= opened.verbatim
        if opened.tag in ("td", "th") and self._tables and self._tables[-1].rows:
            columns = min(_number(opened.attributes.get("colspan")), _MOST_COLUMNS)
            rows = _number(opened.attributes.get("rowspan"))
            self._tables[-1].add_cell(self.flows.pop().text(), max(columns, 1), rows)
        elif opened.tag == "table":
            table = self._tables.pop()
            if self._tables:
                self._tables[-1].holds_grid |= table.holds_grid or (table.is_grid and len(table.rows) > 1)
            self.flows[-1].end_line()
            self.flows[-1].write(table.text(), verbatim=True)
        elif opened.tag in ("ol", "ul"):
            self._lists.pop()
        elif opened.tag == "li":
            self.flows[-1].end_item()
        if opened.is_script:
            self.flows[-1].end_script()
        self.flows[-1].write(opened.suffix)
        self.flows[-1].end_line(opened.newlines)

    def _open_structure(self, tag: str, attributes: dict[str, str | None]) -> None:
        if tag == "table":
            self._tables.append(_Table())
        elif tag == "tr" and self._tables:
            self._tables[-1].add_row()
        elif tag in ("td", "th") and self._tables and self._tables[-1].rows:
            self.flows.append(_Flow())
        elif tag in ("ol", "ul"):
            self._lists.append(_number(attributes.get("start")) if tag == "ol" else None)
        elif tag == "li":
            number = self._lists[-1] if self._lists else None
            self.flows[-1].write_marker("*" if number is None else f"{number}.")
            if number is not None:
                self._lists[-1] = number + 1

    def _write_control(self, node: LexborNode, tag: str, attributes: dict[str, str | None]) -> bool:
        """Writes an HTML element that shows something other than its children, such as a form control."""
        flow = self.flows[-1]
        if tag == "br":
            flow.add_break()
        elif tag == "img":
            flow.write(f" {self._picture(attributes.get('src') or '') or attributes.get('alt') or ''} ")
        elif tag == "input":
            kind = (attributes.get("type") or "").lower()
            if kind in ("checkbox", "radio"):
                flow.write(" [x] " if "checked" in attributes else " [ ] ")
            elif kind not in ("hidden", "password"):
                flow.write(f" {attributes.get('value') or ''} ")
        elif tag == "select":
            chosen = node.css("option[selected]") or node.css("option")[:1]
            flow.write(f" {', '.join(option.text() for option in chosen)} ")
        else:
            return False
        return True

    def _picture(self, source: str) -> str:
        """Reads the text of a picture that is embedded in an HTML page. A linked one is never fetched."""
        header, _, encoded = source.partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")) or "svg" in header:
            return ""
        self._pictures += 1
        try:
            data = base64.b64decode(encoded)
        except binascii.Error:
            data = b""
        read = self._context.pictures.read_embedded(data, f"Picture {self._pictures}")
        self.content.images += read.images
        self.content.missing += read.missing
        return read.text


def _number(attribute: str | None) -> int:
    digits = re.match(r"\s*(\d{1,9})", attribute or "")
    return int(digits[1]) if digits else 1
