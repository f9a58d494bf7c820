"""Translates a schema's ECMAScript patterns to a syntax on which the validator and the masks agree."""

import re
import string
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import regex

ANY = r"[\s\S]"
MAX_NESTING = 50
MAX_EXAMPLE_CHARACTERS = 4096

Ranges = list[tuple[int, int]]
_SPACES = [(9, 13), (32, 32), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A), (0x2028, 0x2029)]
_SPACES += [(code, code) for code in (0x202F, 0x205F, 0x3000, 0xFEFF)]
_SHORTHANDS = {"d": [(48, 57)], "w": [(48, 57), (65, 90), (95, 95), (97, 122)], "s": _SPACES}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0, "b": 8}
_DOT = r"[^\n\r\u2028\u2029]"

_QUANTIFIER = re.compile(r"([*+?]|\{[0-9]+(?:,[0-9]*)?\})\??")
_OPENER = re.compile(r"\((?:\?(?:[:=!]|<[=!]|P?<\w+>|[ims]+[:)]))?")
_BACKREFERENCE = re.compile(r"\\(?:[1-9][0-9]*|k<\w+>)")
_PROPERTY = re.compile(r"\\[pP]\{[\w=]+\}")
_SURROGATE_PAIR = re.compile(r"\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})", re.IGNORECASE)
_CODE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|[ux]\{([0-9a-fA-F]{1,6})\})")
_CONTROL_LETTER = re.compile(r"\\c([a-zA-Z])")
_ASSERTION = re.compile(r"[$^]|\\[bBAzZ]")
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


class PatternError(ValueError):
    pass


class Translation(NamedTuple):
    search: str
    """The schema's whole pattern, translated for the validator."""
    masks: tuple[str, ...]
    """Anchored regular patterns for the mask. Every match of the original pattern matches all of them."""
    exact: bool
    """Whether a string that matches all of the mask's patterns also matches the original pattern."""


@dataclass
class _Term:
    text: str
    """The text of a pattern's term: a character, class, assertion, backreference or group opener."""
    branches: "list[list[_Term]] | None" = None
    quantifier: str = ""


@lru_cache(maxsize=256)
def translate(pattern: str) -> Translation:
    parser = _Parser(pattern)
    branches = parser.parse()
    if parser.has_flags:
        return Translation(_write(branches), (), False)
    relaxer = _Relaxer()
    searches = [branches]
    if len(branches) == 1 and branches[0][:1] == [_Term("^")]:
        # Lookaheads at the start are patterns of their own, which the mask intersects.
        start, *rest = branches[0]
        searches = []
        while rest and rest[0].text == "(?=" and not rest[0].quantifier:
            searches.append([[start, _Term("(?:", rest.pop(0).branches)]])
        searches.insert(0, [[start, *rest]])
    masks = tuple(f"^(?:{relaxer.branches(search, True, True)})$" for search in searches)
    return Translation(_write(branches), masks, relaxer.exact)


def any_string_but(strings: list[str]) -> str:
    """Builds an anchored pattern that matches every string except the given ones."""
    prefixes: dict[str, set[str]] = {}
    for text in strings:
        for length in range(len(text) + 1):
            prefixes.setdefault(text[:length], set()).update(text[length : length + 1])
    options = []
    for prefix, following in prefixes.items():
        other = f"[^{_literal(sorted(following))}]" if following else ANY
        options.append(f"{_literal(list(prefix))}(?:{other}{ANY}*){'' if prefix in strings else '?'}")
    return f"^(?:{'|'.join(options)})$"


@lru_cache(maxsize=256)
def shortest_match(pattern: str) -> str:
    """Returns a short text that is likely to match a pattern.

    It ignores assertions, and is empty for a broken pattern.
    """
    try:
        return _shortest(_Parser(pattern[:MAX_EXAMPLE_CHARACTERS]).parse())
    except PatternError:
        return ""


def _shortest(branches: list[list[_Term]]) -> str:
    def of_term(term: _Term) -> str:
        count = (
            int(re.findall(r"\d{1,9}", term.quantifier)[0])
            if "{" in term.quantifier
            else term.quantifier in "+"
        )
        if not count or term.text in _LOOKAROUNDS:
            return ""
        once = _character_in(term.text) if term.branches is None else _shortest(term.branches)
        return once * min(count, MAX_EXAMPLE_CHARACTERS // (len(once) or 1))

    return min(("".join(map(of_term, terms)) for terms in branches), key=len)


def _character_in(characters: str) -> str:
    """Returns one character that a regex class matches, or "" for an assertion."""
    named = re.sub(r"\\u(....)", lambda code: chr(int(code[1], 16)), characters)
    with suppress(regex.error):
        candidates = regex.findall(characters, string.printable + named)
        return "" if _ASSERTION.fullmatch(characters) else "".join(candidates[:1])
    return ""


def _write(branches: list[list[_Term]]) -> str:
    def term(term: _Term) -> str:
        body = "" if term.branches is None else f"{_write(term.branches)})"
        return f"{term.text}{body}{term.quantifier}"

    return "|".join("".join(map(term, terms)) for terms in branches)


class _Relaxer:
    """Rewrites a search pattern as a full match, leaving out the parts that are not regular."""

    def __init__(self) -> None:
        self.exact = True

    def branches(self, branches: list[list[_Term]], first: bool, last: bool) -> str:
        """Rewrites a pattern's alternatives.

        `first` and `last` say if they stand at the pattern's start and end.
        """
        return "|".join(self._sequence(terms, first, last) for terms in branches)

    def _sequence(self, terms: list[_Term], first: bool, last: bool) -> str:
        terms = terms[:]
        while first and terms[:1] == [_Term("^")]:
            first = terms.pop(0) in terms[:1]
        while last and terms[-1:] == [_Term("$")]:
            last = terms.pop() in terms[-1:]
        opens = first and bool(terms) and _may_anchor(terms[0], "^")
        closes = last and bool(terms) and _may_anchor(terms[-1], "$")
        body = "".join(
            self._term(term, opens and index == 0, closes and index == len(terms) - 1)
            for index, term in enumerate(terms)
        )
        return f"{ANY}*" * (first and not opens) + body + f"{ANY}*" * (last and not closes)

    def _term(self, term: _Term, first: bool, last: bool) -> str:
        if term.text in _LOOKAROUNDS or _ASSERTION.fullmatch(term.text):
            self.exact = False
            return ""
        if _BACKREFERENCE.fullmatch(term.text):
            self.exact = False
            return f"{ANY}*"
        if term.branches is None:
            return term.text + term.quantifier
        return f"(?:{self.branches(term.branches, first, last)}){term.quantifier}"


def _may_anchor(term: _Term, anchor: str) -> bool:
    if term.branches is None or term.quantifier or term.text in _LOOKAROUNDS:
        return term == _Term(anchor)
    return any(_may_anchor(terms[0 if anchor == "^" else -1], anchor) for terms in term.branches if terms)


class _Parser:
    def __init__(self, pattern: str) -> None:
        self.has_flags = False
        self._pattern = pattern
        self._index = 0

    def parse(self) -> list[list[_Term]]:
        branches = self._branches(0)
        if self._index < len(self._pattern):
            raise PatternError("a `)` has no `(`")
        return branches

    def _peek(self, count: int = 1) -> str:
        return self._pattern[self._index : self._index + count]

    def _next(self, unclosed: str = "it ends in a backslash") -> str:
        if not self._peek():
            raise PatternError(unclosed)
        self._index += 1
        return self._pattern[self._index - 1]

    def _take(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        match = syntax.match(self._pattern, self._index)
        if match:
            self._index = match.end()
        return match

    def _branches(self, depth: int) -> list[list[_Term]]:
        if depth > MAX_NESTING:
            raise PatternError(f"its groups nest more than {MAX_NESTING} deep")
        branches: list[list[_Term]] = [[]]
        while self._peek() not in ("", ")"):
            if self._peek() == "|":
                self._next()
                branches.append([])
                continue
            term = self._atom(depth)
            if quantifier := self._take(_QUANTIFIER):
                term.quantifier = quantifier[1]
            branches[-1].append(term)
        return branches

    def _atom(self, depth: int) -> _Term:
        if self._take(_QUANTIFIER):
            raise PatternError(f"there is nothing to repeat at character {self._index}")
        if opener := self._take(_OPENER):
            self.has_flags |= opener[0][2:3] in ("i", "m", "s")
            if opener[0].endswith(")"):
                return _Term(opener[0])
            branches = self._branches(depth + 1)
            self._next("a `(` is never closed")
            return _Term(opener[0], branches)
        if assertion := self._take(_ASSERTION):
            return _Term({r"\A": "^", r"\z": "$", r"\Z": "$"}.get(assertion[0], assertion[0]))
        if backreference := self._take(_BACKREFERENCE):
            return _Term(backreference[0])
        if self._peek() == "[":
            return _Term(self._class())
        if self._peek() == ".":
            return _Term(self._next() if self.has_flags else self._next().replace(".", _DOT))
        member = self._member()
        return _Term(_bracket(_members([(member, member)]) if isinstance(member, int) else member, False))

    def _class(self) -> str:
        negated = self._peek(2) == "[^"
        self._index += 1 + negated
        body = ""
        while self._peek() != "]":
            low = high = self._member()
            if isinstance(low, int) and self._peek() == "-" and self._peek(2) != "-]":
                self._next()
                high = self._member()
            if isinstance(low, int) and isinstance(high, int):
                if high < low:
                    raise PatternError("a range in a class runs backwards")
                body += _members([(low, high)])
            else:
                body += _members([(low, low), (45, 45)]) + str(high) if isinstance(low, int) else low
        self._next()
        return _bracket(body, negated)

    def _member(self) -> int | str:
        """Parses one member of a character class: a character's code, or the text of a nested class."""
        if pair := self._take(_SURROGATE_PAIR):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if code := self._take(_CODE):
            return min(int(code[1] or code[2] or code[3], 16), 0x10FFFF)
        if control := self._take(_CONTROL_LETTER):
            return ord(control[1]) % 32
        if unicode_property := self._take(_PROPERTY):
            return unicode_property[0]
        character = self._next("a `[` is never closed")
        if character != "\\":
            return ord(character)
        letter = self._next()
        if letter.lower() in _SHORTHANDS:
            ranges = _SHORTHANDS[letter.lower()]
            return _members(ranges if letter.islower() else _complement(ranges))
        return _CONTROLS.get(letter, ord(letter))


def _complement(ranges: Ranges) -> Ranges:
    starts = [0] + [high + 1 for _, high in ranges]
    return list(zip(starts, [low - 1 for low, _ in ranges] + [0x10FFFF], strict=True))


def _members(ranges: Ranges) -> str:
    """Writes ranges of code points as the inside of a regex class, without surrogates."""
    parts = [part for low, high in ranges for part in ((low, min(high, 0xD7FF)), (max(low, 0xE000), high))]
    return "".join("-".join(_literal([chr(c)]) for c in sorted({a, b})) for a, b in parts if a <= b)


def _bracket(body: str, negated: bool) -> str:
    if not body:
        return ANY if negated else r"[^\s\S]"
    return f"[^{body}]" if negated else body if len(body) == 1 else f"[{body}]"


def _literal(characters: list[str]) -> str:
    return "".join(c if c.isalnum() or c > "\uffff" else f"\\u{ord(c):04x}" for c in characters)
