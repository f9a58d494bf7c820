"""Writes a resolved schema as a Lark grammar, for free key order and `contains`, which backends lack."""

import json
from collections.abc import Iterator
from typing import Any

from formwork.grammar.constraints import KeyOrder
from formwork.grammar.schema.forms import ArrayForm, Form, ObjectForm, Slot
from formwork.grammar.schema.key_order import KeyTracker, all_of
from formwork.grammar.schema.mask import JSON_OPTIONS
from formwork.grammar.schema.reading.values import json_string

_SPACE = r"[ \t\r\n]*"
"""The pattern of whitespace around JSON punctuation. `%ignore` doesn't apply before a nested `%json`."""
_ANY_KEY = r'/"(?:[^"\\\x00-\x1F]|\\["\\bfnrt]|\\u00[0-9a-f]{2})*"/'
_UNESCAPED_KEY = r'/"[^"\\\x00-\x1F]*"/'


def literal(text: str) -> str:
    return json_string(text).decode()


class LarkWriter:
    """Writes a resolved schema as a Lark grammar of JSON. A subclass can write another syntax."""

    OPEN_OBJECT, CLOSE_OBJECT = rf"/\{{{_SPACE}/", rf"/{_SPACE}\}}/"
    OPEN_ARRAY, CLOSE_ARRAY = rf"/\[{_SPACE}/", rf"/{_SPACE}\]/"
    COMMA, COLON = f"/,{_SPACE}/", f"/:{_SPACE}/"

    def __init__(self, slots: list[Slot], key_order: KeyOrder, prefix: str = "r") -> None:
        self.slots = slots
        self.lines: list[str] = []
        self._key_order = key_order
        self._prefix = prefix
        self._names: dict[str, str] = {}
        self._count = 0
        self._reached: set[int] = set()
        self._pending: list[int] = []

    def rules(self, root: int) -> tuple[str, list[str]]:
        """Returns the name of the root schema's Lark rule, and the text of all rules."""
        name = self.slot(root)
        while self._pending:
            number = self._pending.pop()
            self.lines.append(f"{self.slot(number)}: {' | '.join(self.alternatives(self.slots[number]))}")
        return name, self.lines

    def slot(self, number: int) -> str:
        """Returns the name of a resolved subschema's Lark rule, and queues that rule to be written."""
        if number not in self._reached:
            self._reached.add(number)
            self._pending.append(number)
        return f"{self._prefix}_slot{number}"

    def define(self, body: str, terminal: bool = False) -> str:
        """Defines a Lark rule or terminal with this body, unless there is one, and returns its name."""
        if body not in self._names:
            self._names[body] = self._new_name().upper() if terminal else self._new_name()
            self.lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def alternatives(self, slot: Slot) -> Iterator[str]:
        if slot.values:
            yield self.listed(slot.values)
        for form in slot.forms:
            if isinstance(form, ObjectForm):
                yield self.object(form)
            else:
                yield self.array(form) if isinstance(form, ArrayForm) else self.scalar(form)

    def listed(self, values: list[Any]) -> str:
        return self.define(f"%json {json.dumps({'enum': values} | JSON_OPTIONS)}")

    def scalar(self, form: Form) -> str:
        return self.define(f"%json {json.dumps(form.keywords | JSON_OPTIONS)}")

    def key(self, name: str) -> str:
        """Returns the Lark terminal for a declared key."""
        return literal(json_string(name).decode())

    def key_matching(self, pattern: str | None) -> str:
        """Returns the Lark terminal for any object key, or for the keys that match an anchored pattern."""
        return _ANY_KEY if pattern is None else f'({_UNESCAPED_KEY} & /"{pattern[1:-1]}"/)'

    def member(self, key: str, slot: int) -> str:
        return f"{key} {self.COLON} {self.slot(slot)}"

    def object(self, form: ObjectForm) -> str:
        keys = [key for key, slot in form.properties.items() if self.slots[slot].is_possible]
        tracker = KeyTracker(form, self._key_order, keys)
        steps = [(self.member(self.key(key), form.properties[key]), step) for key, step in tracker.declared()]
        if undeclared := tracker.undeclared():
            steps += [(member, undeclared) for member in self._undeclared_members(form)]
        if not steps:
            return f"{self.OPEN_OBJECT} {self.CLOSE_OBJECT}"
        members = self._sequence(
            [(member, *step) for member, step in steps],
            _when(self.CLOSE_OBJECT, tracker.may_close()),
            tracker.may_continue(is_open=len(steps) > len(keys)),
        )
        may_be_empty = not form.required and "minProperties" not in form.keywords
        return f"{self.OPEN_OBJECT} {members}" + f" | {self.OPEN_OBJECT} {self.CLOSE_OBJECT}" * may_be_empty

    def array(self, form: ArrayForm) -> str:
        if form.contains is not None:
            return self._array_containing(form, form.contains)
        first = (form.prefix or form.members())[: form.most]
        if not first:
            return f"{self.OPEN_ARRAY} {self.CLOSE_ARRAY}"
        items = ""
        if form.rest is not None and form.most != len(first):
            most = "" if form.most is None else form.most - len(first)
            items = f"({self.COMMA} {self.slot(form.rest)}){{{max(form.fewest - len(first), 0)},{most}}}"
        for index, slot in reversed(list(enumerate(first))):
            items = self.define(f"{self.COMMA if index else ''} {self.slot(slot)} {items}")
            items += "?" * (index >= form.fewest)
        return f"{self.OPEN_ARRAY} {items} {self.CLOSE_ARRAY}"

    def _array_containing(self, form: ArrayForm, match: int) -> str:
        """Writes the Lark rule of an array with `contains`.

        Its parameter counts the matches and the other items.
        """
        assert form.rest is not None
        matches, others, needed = "[0:32]", "[32:64]", form.fewest_matches
        lacks_match = f"lt({matches}, {needed})"
        has_room = "" if form.most is None else f"lt({others}, {form.most - needed})"
        is_counted = has_room or form.fewest > needed
        steps = [
            (self.slot(match), lacks_match, f"incr({matches})"),
            (self.slot(form.rest), has_room, f"incr({others})" if is_counted else "_"),
        ]
        may_close = all_of(f"not({lacks_match})", f"ge({others}, {form.fewest - needed})")
        may_continue = has_room and f"or({lacks_match}, {has_room})"
        return f"{self.OPEN_ARRAY} {self._sequence(steps, _when(self.CLOSE_ARRAY, may_close), may_continue)}"

    def _undeclared_members(self, form: ObjectForm) -> Iterator[str]:
        declared = list(map(self.key, form.properties))
        patterns = [self.key_matching(pattern.mask) for pattern in form.patterns]
        choices = [(key, declared, each.slot) for key, each in zip(patterns, form.patterns, strict=True)]
        if form.rest is not None:
            # Patterns are matched against a key as it is written, so beside them it can have no escape.
            choices.append(
                (self.key_matching(r"^[\s\S]*$" if patterns else None), declared + patterns, form.rest)
            )
        for key, taken, slot in choices:
            if self.slots[slot].is_possible:
                body = f"{key} & ~({' | '.join(taken)})" if taken else key
                yield self.member(self.define(body, terminal=True), slot)

    def _sequence(self, steps: list[tuple[str, str, str]], closer: str, may_continue: str) -> str:
        """Writes Lark rules for members between commas.

        Each step is a member, its condition and the next parameter.
        """
        member, after = self._new_name(), self._new_name()
        options = (_when(f"{text} {after}::{parameter}", condition) for text, condition, parameter in steps)
        self.lines.append(f"{member}::_ : {' | '.join(options)}")
        self.lines.append(f"{after}::_ : {closer} | {_when(f'{self.COMMA} {member}::_', may_continue)}")
        return f"{member}::0"

    def _new_name(self) -> str:
        self._count += 1
        return f"{self._prefix}_{self._count}"


def _when(expansion: str, condition: str) -> str:
    return f"{expansion} %if {condition}" if condition else expansion
