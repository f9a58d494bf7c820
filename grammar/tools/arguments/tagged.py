"""The notation with each tool argument between its own tags: strings as they are, other values as JSON."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

from formwork.grammar.constraints import Tool
from formwork.grammar.guides.layout import Place
from formwork.grammar.schema.forms import LITERALS, Slot
from formwork.grammar.schema.lark import literal
from formwork.grammar.schema.plan import Plan
from formwork.grammar.schema.reading.values import json_string
from formwork.grammar.tools.arguments.json import read_container
from formwork.grammar.tools.arguments.parameter_types import ALL, Types, parameter_types, type_of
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

_STRING: Types = frozenset({"string"})
_KEY = r'[^<>"\x00-\x1F]+'
_ENDS_SCALAR = r"(?:[\n<](?s:.*))?"
_STARTS = {
    "null": f"(?:null|None){_ENDS_SCALAR}",
    "boolean": f"(?:[tT]rue|[fF]alse){_ENDS_SCALAR}",
    "number": rf"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?{_ENDS_SCALAR}",
    "array": r"\[(?s:.*)",
    "object": r"\{(?s:.*)",
}
"""Patterns for how a value of each non-string type starts. Such a text is never read as a string."""
_MAY_BE_SCALAR = re.compile(rb"[-+.\w]*")


class Mode(Enum):
    START = auto()
    FIRST_KEY = auto()
    KEY = auto()
    VALUE = auto()
    STRING = auto()
    SCALAR = auto()
    CONTAINER = auto()


class Member(NamedTuple):
    parameters: str
    mode: Mode = Mode.START
    types: Types = ALL
    place: Place = Place()
    closer: bytes = b""
    """The bracket that will close a tool argument's outermost array or object."""


@dataclass(frozen=True)
class TaggedSyntax:
    before_key: str
    before_value: str
    after_value: str
    separator: str
    """The text that follows each argument of a tool call."""
    before_literal: str = ""
    """The markup before a tool argument that is not a string, if that differs from `before_value`."""

    @property
    def end_tag(self) -> str:
        """Returns the tag that ends an argument, without the line break that may precede it."""
        return self.after_value.lstrip()

    def write(self, arguments: str) -> str:
        return "".join(self._write_member(*member) for member in json.loads(arguments).items())

    def lark(self, tool: Tool, plan: Plan, prefix: str, markup: Markup) -> tuple[str, list[str]]:
        writer = _Writer(self, tool, plan, prefix, markup)
        start, rules = writer.rules(plan.root)
        return start, rules + writer.nested.lines

    def begin(self, tool: Tool) -> Member:
        return Member(tool.parameters)

    def read(self, state: Member, text: bytes) -> Step[Member] | None:
        mode = state.mode
        if mode is Mode.START:
            return Step(state._replace(mode=Mode.FIRST_KEY), b"{", 0)
        if mode is Mode.VALUE:
            return _begin_value(state, text)
        if not text:
            return None
        if mode in (Mode.FIRST_KEY, Mode.KEY):
            return self._read_key(state, text)
        if mode is Mode.CONTAINER:
            step = read_container(state.place, text, state.closer)
            assert step
            following = state._replace(place=step.state) if step.state else state._replace(mode=Mode.SCALAR)
            return Step(following, step.json, step.used)
        after = Member(state.parameters, Mode.KEY)
        if mode is Mode.STRING:
            piece = read_raw(text, (self.after_value.encode(), self.end_tag.encode()))
            return piece and Step(after if piece[2] else state, *piece[:2])
        if text.startswith(self.after_value.encode()):
            return Step(after, b"", len(self.after_value.encode()))
        scalar = read_scalar(text)
        return scalar and Step(state, *scalar)

    def exit(self, state: Member) -> bytes:
        if state.mode is Mode.CONTAINER:
            return b'"' if state.place.in_string else state.closer
        return b"" if state.mode in (Mode.FIRST_KEY, Mode.KEY) else self.after_value.encode()

    @cached_property
    def _head(self) -> re.Pattern[bytes]:
        ends = "|".join(map(re.escape, filter(None, (self.before_value, self.before_literal))))
        return re.compile(f"{re.escape(self.before_key)}(.+?)({ends})".encode())

    def _read_key(self, state: Member, text: bytes) -> Step[Member] | None:
        if text.startswith(b"\n"):
            return Step(state, b"", 1)
        opener = self.before_key.encode()
        if not opener.startswith(text[: len(opener)]):
            return Step(None, b"}", 0)
        if (head := self._head.match(text)) is None:
            return None
        key = head[1].decode()
        if self.before_literal:
            types = ALL - _STRING if head[2].decode() == self.before_literal else _STRING
        else:
            types = parameter_types(state.parameters, key)
        comma = b", " if state.mode is Mode.KEY else b""
        return Step(Member(state.parameters, Mode.VALUE, types), comma + json_string(key) + b": ", head.end())

    def _write_member(self, key: str, value: Any) -> str:
        if isinstance(value, str):
            return self.before_key + key + self.before_value + value + self.after_value + self.separator
        written = (self.before_literal or self.before_value) + json.dumps(value, ensure_ascii=False)
        return self.before_key + key + written + self.after_value + self.separator


def _begin_value(state: Member, text: bytes) -> Step[Member] | None:
    if state.types != _STRING:
        if _MAY_BE_SCALAR.fullmatch(text):
            return None
        if "string" not in state.types or re.fullmatch(_not_strings(state.types).encode(), text):
            closer = {b"{": b"}", b"[": b"]"}.get(text[:1], b"")
            return Step(state._replace(mode=Mode.CONTAINER if closer else Mode.SCALAR, closer=closer), b"", 0)
    return Step(state._replace(mode=Mode.STRING), b'"', 0)


def _not_strings(types: Types) -> str:
    return "|".join(start for name, start in _STARTS.items() if name in types)


class _Writer(FixedLayoutWriter):
    """Writes the Lark grammar of the outermost object, with each argument between tags."""

    OPEN_OBJECT = CLOSE_OBJECT = NOTHING

    def __init__(self, syntax: TaggedSyntax, tool: Tool, plan: Plan, prefix: str, markup: Markup) -> None:
        super().__init__(plan, prefix, markup)
        self.COMMA = NOTHING
        self.nested = FixedLayoutWriter(plan, f"{prefix}v", markup)
        self._syntax = syntax
        self._tool = tool
        self._keys: dict[str, str] = {}

    def listed(self, values: list[Any]) -> str:
        raise unwritable("arguments that are listed as a whole", "List the values of each parameter instead.")

    def key(self, name: str) -> str:
        if not re.fullmatch(_KEY, name):
            raise unwritable(f"the parameter name {name[:100]!r}", "Rename it.")
        self._keys[literal(name)] = name
        return literal(name)

    def key_matching(self, pattern: str | None) -> str:
        return f"/{_KEY}/" if pattern is None else f"(/{_KEY}/ & {matching(pattern)})"

    def member(self, key: str, slot: int) -> str:
        syntax, name = self._syntax, self._keys.get(key)
        types = ALL if syntax.before_literal else parameter_types(self._tool.parameters, name)
        options = [
            f"{self.text(syntax.before_value)} {each}" for each in self._strings(self.slots[slot], types)
        ]
        before_literal, after = (
            self.text(syntax.before_literal or syntax.before_value),
            self.text(syntax.after_value),
        )
        options += [f"{before_literal} {each} {after}" for each in self._literals(self.slots[slot], types)]
        if not options:
            raise unwritable(f"any value of the parameter `{name}`", "Give it one type.")
        value = self.define(" | ".join(options))
        return f"{self.text(syntax.before_key)} {key} {value} {self.text(syntax.separator)}"

    def _strings(self, slot: Slot, types: Types) -> Iterator[str]:
        """Yields the Lark expressions for a string argument, each with the markup that ends it."""
        syntax = self._syntax
        if "string" not in types:
            return
        others = "" if syntax.before_literal else _not_strings(types)
        listed = [value for value in slot.values if isinstance(value, str) and syntax.end_tag not in value]
        if listed := [value for value in listed if not (others and re.fullmatch(others, value))]:
            yield self.ending_in(self.any_of(list(map(literal, listed))), syntax.after_value)
        body = without(syntax.end_tag) + (f" & ~/{others}/" if others else "")
        for form in (form for form in slot.forms if form.type == "string"):
            is_free = form.keywords.keys() == {"type"}
            yield self.ending_in(limited(body, form), syntax.end_tag if is_free else syntax.after_value)

    def _literals(self, slot: Slot, types: Types) -> Iterator[str]:
        values = [value for value in slot.values if type_of(value) in types - _STRING]
        forms = [form for form in slot.forms if form.type in types - _STRING]
        scalars = [value for value in values if not isinstance(value, dict | list)]
        scalars += [value for form in forms for value in LITERALS.get(form.type, ())]
        if scalars:
            yield self.any_of(either_spelling(scalars))
        rest = Slot((), [value for value in values if isinstance(value, dict | list)])
        rest.forms = [form for form in forms if form.type not in LITERALS]
        if rest.is_possible:
            self.nested.slots.append(rest)
            yield self.nested.rules(len(self.nested.slots) - 1)[0]
