"""The notation of tool arguments with bare keys, as in a Python call: `city="Oslo", days=[1, 2])`.

Strings are either Python's, or lie without escapes between two markers.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from formwork.grammar.constraints import Tool
from formwork.grammar.schema.forms import LITERALS, Form
from formwork.grammar.schema.lark import literal
from formwork.grammar.schema.plan import Plan
from formwork.grammar.schema.reading.values import json_string
from formwork.grammar.tools.arguments.scalars import read_raw, read_scalar
from formwork.grammar.tools.arguments.syntax import Markup, Step
from formwork.grammar.tools.arguments.writers import (
    NOTHING,
    FixedLayoutWriter,
    either_spelling,
    limited,
    matching,
    unwritable,
    without,
)

_FREE_KEY = r"""/[^\s"'<,:=(){}\[\]][^\x00-\x1F"'<,:=(){}]*/"""
_SINGLE_QUOTED = r"""/'(?:[^'\\]|\\['"\\nrt])*'/"""
_NEEDS_NO_ESCAPE = r"/[^'\\]*/"


class Nesting(NamedTuple):
    brackets: bytes = b""
    """The brackets that are open in a tool call's arguments, the outermost first."""
    awaits_key: bool = False
    quote: bytes = b""
    """The delimiter that will close the open string in a tool call's arguments, if one is open."""


@dataclass(frozen=True)
class LiteralSyntax:
    assign: str
    """The text between an argument's name and its value, such as `=`."""
    closer: str
    space: str
    raw_quote: str = ""
    """The marker around an unescaped string, if the syntax has one.

    The keys of inner objects are then bare too.
    """

    def write(self, arguments: str) -> str:
        return self.write_members(json.loads(arguments))

    def write_members(self, members: dict[str, Any]) -> str:
        written = (key + self.assign + self.write_value(value) for key, value in members.items())
        return f",{self.space}".join(written) + self.closer

    def write_value(self, value: Any) -> str:
        if isinstance(value, list):
            return f"[{f',{self.space}'.join(map(self.write_value, value))}]"
        if self.raw_quote and isinstance(value, dict):
            return "{" + self.write_members(value)
        if self.raw_quote and isinstance(value, str):
            return self.raw_quote + value + self.raw_quote
        is_word = value is None or isinstance(value, bool)
        return repr(value) if is_word and not self.raw_quote else json.dumps(value, ensure_ascii=False)

    def lark(self, tool: Tool, plan: Plan, prefix: str, markup: Markup) -> tuple[str, list[str]]:
        values = (_RawWriter if self.raw_quote else _PythonWriter)(self, plan, f"{prefix}v", markup)
        start, rules = _ArgumentsWriter(self, plan, prefix, markup, values).rules(plan.root)
        return start, rules + values.lines

    def begin(self, tool: Tool) -> Nesting:
        return Nesting()

    def read(self, state: Nesting, text: bytes) -> Step[Nesting] | None:
        brackets, awaits_key, quote = state
        if not brackets:
            return Step(Nesting(b"{", True), b"{", 0)
        if not text:
            return None
        if quote:
            return self._read_string(state, text)
        byte = text[:1]
        if byte in b"}])":
            return Step(Nesting(brackets[:-1]) if brackets[1:] else None, byte.replace(b")", b"}"), 1)
        if byte == b" ":
            return Step(state, b"", 1)
        for opener in (self.raw_quote.encode(),) if self.raw_quote else (b'"', b"'"):
            if opener.startswith(text[: len(opener)]):
                return Step(Nesting(brackets, False, opener), b'"', len(opener)) if opener in text else None
        if awaits_key:
            key, found, _ = text.partition(self.assign.encode())
            return Step(Nesting(brackets), json_string(key.decode()), len(key)) if found else None
        if byte in b"{[":
            return Step(Nesting(brackets + byte, byte == b"{"), byte, 1)
        if byte == b",":
            return Step(Nesting(brackets, brackets.endswith(b"{")), b", ", 1)
        if byte in b":=":
            return Step(state, b": ", 1)
        scalar = read_scalar(text)
        return scalar and Step(state, *scalar)

    def exit(self, state: Nesting) -> bytes:
        if state.quote:
            return state.quote
        if len(state.brackets) == 1:
            return self.closer.encode()
        return b"]" if state.brackets.endswith(b"[") else b"}"

    def _read_string(self, state: Nesting, text: bytes) -> Step[Nesting] | None:
        if not self.raw_quote and text.startswith(b"\\"):
            return Step(state, text[:2].replace(b"\\'", b"'"), 2) if text[1:] else None
        if (piece := read_raw(text, (state.quote,))) is None:
            return None
        translated, used, closed = piece
        return Step(state._replace(quote=b"") if closed else state, translated, used)


class _Writer(FixedLayoutWriter):
    """Writes the Lark grammar of JSON-like values whose keys have no quotes."""

    def __init__(self, syntax: LiteralSyntax, plan: Plan, prefix: str, markup: Markup) -> None:
        super().__init__(plan, prefix, markup, syntax.space)
        self.syntax = syntax

    def listed(self, values: list[Any]) -> str:
        strings = [value for value in values if isinstance(value, str)]
        containers = [value for value in values if isinstance(value, dict | list)]
        others = either_spelling([value for value in values if not isinstance(value, str | dict | list)])
        options = [self.container(value) for value in containers]
        options += [self.listed_strings(strings)] if strings else []
        return " | ".join(options + ([self.any_of(others)] if others else []))

    def container(self, value: Any) -> str:
        """Writes the Lark expression for one constant object or array."""
        if isinstance(value, list):
            members = [f"({self.listed([item])})" for item in value]
            return f"{self.OPEN_ARRAY} {f' {self.COMMA} '.join(members)} {self.CLOSE_ARRAY}"
        members = [f"{self.key(key)} {self.COLON} ({self.value(item)})" for key, item in value.items()]
        return f"{self.OPEN_OBJECT} {f' {self.COMMA} '.join(members)} {self.CLOSE_OBJECT}"

    def value(self, value: Any) -> str:
        return self.listed([value])

    def scalar(self, form: Form) -> str:
        if form.type == "string":
            return self.string(form)
        if form.type == "number":
            return super().scalar(form)
        return self.listed(LITERALS[form.type])

    def listed_strings(self, strings: list[str]) -> str:
        return super().listed(strings)

    def string(self, form: Form) -> str:
        return super().scalar(form)

    def key(self, name: str) -> str:
        if not re.fullmatch(rf"""[^\s"'<}}\]){self.syntax.assign}][^\x00-\x1f{self.syntax.assign}]*""", name):
            raise unwritable(f"the key {name[:100]!r}", "Rename it.")
        return literal(name)

    def key_matching(self, pattern: str | None) -> str:
        return _FREE_KEY if pattern is None else f"({_FREE_KEY} & {matching(pattern)})"


class _RawWriter(_Writer):
    def listed_strings(self, strings: list[str]) -> str:
        if any(self.syntax.raw_quote in string for string in strings):
            raise unwritable(f"a string that holds `{self.syntax.raw_quote}`", "List other values.")
        return self._quoted(self.any_of(list(map(literal, strings))))

    def string(self, form: Form) -> str:
        return self._quoted(limited(without(self.syntax.raw_quote), form))

    def _quoted(self, body: str) -> str:
        return f"{self.text(self.syntax.raw_quote)} {self.ending_in(body, self.syntax.raw_quote)}"


class _PythonWriter(_Writer):
    def listed_strings(self, strings: list[str]) -> str:
        return self.any_of([spelling for string in strings for spelling in _in_quotes(string)])

    def string(self, form: Form) -> str:
        # Lengths and patterns are matched against the text as it is written, so it can then have no escape.
        single = f'"\'" ({limited(_NEEDS_NO_ESCAPE, form)}) "\'"' if form.keywords.keys() - {"type"} else None
        return f"{super().string(form)} | {self.define(single or _SINGLE_QUOTED, terminal=True)}"

    def key(self, name: str) -> str:
        return f"({' | '.join(_in_quotes(name))})"

    def key_matching(self, pattern: str | None) -> str:
        double = FixedLayoutWriter.key_matching(self, pattern)
        return double if pattern else f"""({double} | /'[^'"\\\\\\x00-\\x1F]*'/)"""


class _ArgumentsWriter(_Writer):
    """Writes the Lark grammar of a call's outermost object, which the call's markup has already opened."""

    def __init__(
        self, syntax: LiteralSyntax, plan: Plan, prefix: str, markup: Markup, values: _Writer
    ) -> None:
        super().__init__(syntax, plan, prefix, markup)
        self.OPEN_OBJECT, self.CLOSE_OBJECT, self.COLON = (
            NOTHING,
            literal(syntax.closer),
            literal(syntax.assign),
        )
        self._values = values

    def member(self, key: str, slot: int) -> str:
        return f"{key} {self.COLON} {self._values.rules(slot)[0]}"

    def value(self, value: Any) -> str:
        return self._values.value(value)


def _in_quotes(string: str) -> list[str]:
    single = [] if re.search(r"['\\]", string) else [f"'{string}'"]
    return list(map(literal, [json.dumps(string, ensure_ascii=False), *single]))
