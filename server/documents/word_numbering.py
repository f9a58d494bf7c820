"""Writes out the numbers of a Word file's lists and headings, such as "4.2" or "(b)".

Word stores only the rules, and mammoth would number each run of items from 1. See ECMA-376, part 1, 17.9.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from lxml import etree

_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_MOST_SPELLED = 4000
"""The largest list number that is written in letters or Roman numerals. Larger ones get digits."""


class _Level(NamedTuple):
    start: int
    format: str
    pattern: str
    """The template of a Word list level's label, in which `%1` stands for the first level's number."""
    style: str | None
    all_decimal: bool


class Numbering:
    """Numbers the list items and headings of one Word document, from its numbering and styles XML."""

    def __init__(self, numbering: Any, styles: Any) -> None:
        self._definitions = _by_attribute(numbering, "abstractNum", "abstractNumId")
        self._lists = _by_attribute(numbering, "num", "numId")
        self._styles = _by_attribute(styles, "style", "styleId")
        self._levels: dict[str, tuple[str, dict[int, _Level]]] = {}
        self._counts: dict[str, dict[int, int]] = defaultdict(dict)
        """The last number used at each level of each Word list definition.

        Lists of one definition share it.
        """

    def write_into(self, root: Any) -> None:
        """Start each numbered paragraph with its number as text."""
        for paragraph in list(root.iter("{*}p")):
            properties = paragraph.find("{*}pPr")
            # A text box is stored twice, and mammoth reads the fallback.
            if properties is None or next(paragraph.iterancestors("{*}Choice"), None) is not None:
                continue
            if properties.find("{*}rPr/{*}del") is None and (label := self._next_label(properties)):
                namespace = paragraph.tag.removesuffix("p")
                properties.addnext(run := etree.Element(f"{namespace}r"))
                etree.SubElement(run, f"{namespace}t").text = f"{label} "

    def _next_label(self, properties: Any) -> str:
        styles = list(self._inherited(_value(properties, "pStyle")))
        chain = [properties, *(self._styles[name].find("{*}pPr") for name in styles)]
        list_id, depth = (
            next(filter(None, (_value(each, "numPr", key) for each in chain)), None)
            for key in ("numId", "ilvl")
        )
        if list_id is None or list_id not in self._lists:
            return ""
        definition, levels = self._levels.get(list_id) or self._open(list_id)
        by_style = next((at for at, level in levels.items() if level.style in styles), 0)
        if (level := levels.get(at := int(depth or by_style))) is None:
            return ""
        last = self._counts[definition]
        counts = {upper: last.get(upper, levels[upper].start) for upper in levels if upper < at}
        self._counts[definition] = counts = counts | {at: last.get(at, level.start - 1) + 1}

        def number(match: re.Match[str]) -> str:
            if (shown := int(match[1]) - 1) not in counts:
                return ""
            return _spelled(counts[shown], "decimal" if level.all_decimal else levels[shown].format)

        return "*" if level.format == "bullet" else re.sub(r"%(\d)", number, level.pattern)

    def _inherited(self, style: str | None) -> Iterator[str]:
        seen = set()
        while style is not None and style in self._styles and style not in seen:
            seen.add(style)
            yield style
            style = _value(self._styles[style], "basedOn")

    def _open(self, list_id: str) -> tuple[str, dict[int, _Level]]:
        """Loads a Word list's numbering definition and levels, and applies the list's own start numbers."""
        name = _value(self._lists[list_id], "abstractNumId") or ""
        if link := _value(self._definitions.get(name), "numStyleLink"):
            name = next(
                (key for key, each in self._definitions.items() if _value(each, "styleLink") == link), name
            )
        elements = _by_attribute(self._definitions.get(name), "lvl", "ilvl")
        levels = {int(at): _level(element) for at, element in elements.items()}
        for at, override in _by_attribute(self._lists[list_id], "lvlOverride", "ilvl").items():
            if (element := override.find("{*}lvl")) is not None:
                levels[int(at)] = _level(element)
            if start := _value(override, "startOverride"):
                self._counts[name][int(at)] = int(start) - 1
        self._levels[list_id] = name, levels
        return name, levels


def _by_attribute(parent: Any, tag: str, name: str) -> dict[str, Any]:
    children = [] if parent is None else parent.iterfind(f"{{*}}{tag}")
    return {key: each for each in children if (key := each.get(each.tag.removesuffix(tag) + name))}


def _value(parent: Any, *path: str) -> str | None:
    element = None if parent is None else parent.find("/".join(f"{{*}}{tag}" for tag in path))
    return None if element is None else element.get(element.tag.removesuffix(path[-1]) + "val", "")


def _level(element: Any) -> _Level:
    start, format, pattern, style, legal = (
        _value(element, tag) for tag in ("start", "numFmt", "lvlText", "pStyle", "isLgl")
    )
    return _Level(
        int(start or 0), format or "decimal", pattern or "", style, legal in ("", "1", "true", "on")
    )


def _spelled(number: int, format: str) -> str:
    """Writes a list item's number in Word's format: digits, letters or Roman. Other scripts become digits."""
    if format == "none":
        return ""
    if not (format.endswith(("Letter", "Roman")) and 0 < number < _MOST_SPELLED):
        return f"{number:02}" if format == "decimalZero" else str(number)
    if format.endswith("Letter"):
        rounds, letter = divmod(number - 1, 26)
        text = chr(ord("a") + letter) * (rounds + 1)
    else:
        text = ""
        for letters, value in _ROMAN.items():
            count, number = divmod(number, value)
            text += letters * count
    return text.upper() if format.startswith("upper") else text
