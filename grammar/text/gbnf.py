"""Reads EBNF and GBNF, checks that every rule can end, and writes the dialect that xgrammar reads."""

import re
from dataclasses import dataclass
from typing import NoReturn

from formwork.grammar.errors import ConstraintRefused

MAX_DEPTH = 100

_WORD = re.compile(
    r"""(?P<skip> \s+ | \#[^\r\n]* )
      | (?P<rule> [\w-]+ )\s*::=
      | (?P<name> [\w-]+ )
      | (?P<string> "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*' )
      | (?P<set> \[(?:[^\]\\\n]|\\.)*\] | \. )
      | (?P<repeat> [*+?] | \{\s*(?:\d+\s*(?:,\s*(?:\d*|-1))?|,\s*\d+)\s*\} )
      | (?P<open> \(=? ) | (?P<close> \) ) | (?P<bar> \| ) | (?P<end> \Z ) | (?P<stray> . )""",
    re.VERBOSE | re.ASCII,
)
_IN_STRING = {r"\[": "[", r"\]": "]", r"\'": "'", '"': r"\""}
_ANY_CHARACTER = r"[\x00-\U0010FFFF]"


@dataclass(frozen=True)
class Item:
    text: str
    needs: "str | list[list[Item]] | None" = None
    """The rule, or the group of alternatives, that must be able to end for this grammar item to end."""


def to_xgrammar(text: str) -> str:
    rules = _Parser(text).rules()
    ending: set[str] = set()
    while True:
        before = len(ending)
        # Rules mostly use later ones, so going backwards needs few rounds.
        for name in reversed(rules):
            if name not in ending and _can_end(rules[name], ending):
                ending.add(name)
        if len(ending) == before:
            break
    if endless := [name for name in rules if name not in ending]:
        raise ConstraintRefused(
            f"The grammar's rule `{endless[-1]}` can never end. Give it an alternative that does."
        )
    return "\n".join(f"{_spelled(name)} ::= {body.text}" for name, body in rules.items())


def _can_end(item: Item, ending: set[str]) -> bool:
    if isinstance(item.needs, list):
        return any(all(_can_end(part, ending) for part in sequence) for sequence in item.needs)
    return item.needs is None or item.needs in ending


def _spelled(name: str) -> str:
    """Prefixes a grammar rule's name, so that it avoids xgrammar's keywords and may start with a digit."""
    return name if name == "root" else f"r_{name}"


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text.removeprefix("\ufeff")
        self._words = (word for word in _WORD.finditer(self._text) if not word["skip"])
        self._word = next(self._words)
        self._uses: dict[str, re.Match[str]] = {}

    def rules(self) -> dict[str, Item]:
        rules: dict[str, Item] = {}
        while self._word.lastgroup == "rule":
            name = self._word["rule"]
            if name in rules:
                self._refuse(self._word, f"the rule `{name}` is defined twice")
            self._advance()
            rules[name] = self._alternatives(0)
        if self._word.lastgroup != "end":
            problem = f"`{self._word[0][:50]}` is unexpected. Rules have the form `name ::= ...`"
            self._refuse(self._word, problem)
        for name, word in self._uses.items():
            if name not in rules:
                self._refuse(word, f"the rule `{name}` is not defined")
        if "root" not in rules:
            raise ConstraintRefused("The grammar has no rule `root`, which is where a reply starts.")
        return rules

    def _alternatives(self, depth: int) -> Item:
        sequences = [self._sequence(depth)]
        while self._word.lastgroup == "bar":
            self._advance()
            sequences.append(self._sequence(depth))
        texts = (" ".join(item.text for item in sequence) or '""' for sequence in sequences)
        return Item(f"({' | '.join(texts)})", sequences)

    def _sequence(self, depth: int) -> list[Item]:
        items = []
        while self._word.lastgroup in ("name", "string", "set", "open"):
            item = self._atom(depth)
            while self._word.lastgroup == "repeat":
                repeat = "".join(self._advance()[0].split()).replace("{,", "{0,").replace("-1", "")
                optional = re.match(r"[*?]|\{0+\D", repeat)
                item = Item(f"({item.text}{repeat})", None if optional else item.needs)
            items.append(item)
        return items

    def _atom(self, depth: int) -> Item:
        word = self._advance()
        text = word[0]
        if word["name"]:
            self._uses.setdefault(text, word)
            return Item(_spelled(text), text)
        if word["string"]:
            body = re.sub(r'\\.|"', lambda found: _IN_STRING.get(found[0], found[0]), text[1:-1])
            return Item(f'"{body}"')
        if word["set"]:
            return Item(_ANY_CHARACTER if text == "." else text)
        if depth == MAX_DEPTH:
            self._refuse(word, f"groups nest more than {MAX_DEPTH} deep")
        group = self._alternatives(depth + 1)
        if self._word.lastgroup != "close":
            self._refuse(word, "this `(` is never closed")
        self._advance()
        # xgrammar prints `(= ...)` in grammars as a hint to itself. It matches no text.
        return Item('""') if text == "(=" else group

    def _advance(self) -> re.Match[str]:
        word, self._word = self._word, next(self._words)
        return word

    def _refuse(self, word: re.Match[str], problem: str) -> NoReturn:
        line = self._text.count("\n", 0, word.start()) + 1
        column = word.start() - self._text.rfind("\n", 0, word.start())
        raise ConstraintRefused(f"The grammar is broken at line {line}, column {column}: {problem}.")
