"""An incremental JSON parser that checks each value against its schema as the value closes.

The text has passed the mask, so it is JSON. States are immutable, and share all but their top frame.
"""

import json
import re
from functools import lru_cache
from typing import Any

from formwork.grammar.errors import ConstraintUnmet
from formwork.grammar.guides.checker import Violation
from formwork.grammar.guides.layout import BACKSLASH, COMMA, QUOTE, STRING_BODY
from formwork.grammar.guides.passages import Passages, no_passage
from formwork.grammar.json.frames import NOTHING_HELD, Frame, Member, Scan
from formwork.grammar.json.quotes import Quotes, is_restricted
from formwork.grammar.schema.forms import ANYTHING, ArrayForm, Form, ObjectForm, Slot
from formwork.grammar.schema.plan import Plan
from formwork.grammar.schema.reading.document import Blame
from formwork.grammar.schema.reading.validator import Nodes, Validator
from formwork.grammar.schema.reading.values import identity, json_string

MAX_UNIONS = 1024

_SCALAR_BODY = re.compile(rb"[-+.\w]*")
_TYPE_OF_FIRST_BYTE = dict(
    zip(b'{["tfn', ("object", "array", "string", "boolean", "boolean", "null"), strict=True)
)


class Failed(Exception):
    def __init__(self, violation: Violation) -> None:
        self.violation = violation


class Scanner:
    def __init__(self, plan: Plan, validator: Validator, quotes: Quotes) -> None:
        self._graph = plan.graph
        self._slots = plan.slots
        self._anything = plan.slots[ANYTHING]
        self._root = plan.slots[plan.root]
        self._validator = validator
        self._quotes = quotes
        self._union = lru_cache(MAX_UNIONS)(self._merge_slots)

    def begin(self, offset: int, passages: Passages | None) -> Scan:
        return Scan(
            Frame(None, self._anything, (), offset, NOTHING_HELD, self._root, offset), offset, passages
        )

    def read(self, scan: Scan, text: bytearray, end: int) -> Scan:
        """Scans a document's text up to `end`, and raises `Failed` if a value fails its check."""
        frame, index, passages, scalar = scan
        while index < end:
            if scalar is not None:
                is_string = text[scalar] == QUOTE
                body = (STRING_BODY if is_string else _SCALAR_BODY).match(text, index, end)
                index = body.end() if body else index
                if index == end or text[index] == BACKSLASH:
                    break
                index += is_string
                if is_string and frame.member and frame.member.quotes:
                    self._check_quote(Scan(frame, index, passages, scalar), text, index, is_closed=True)
                frame, scalar = self._close_scalar(frame, text, scalar, index), None
                continue
            byte = text[index]
            if byte in b"{[":
                frame = self._open(frame, byte, index)
            elif byte in b"}]":
                frame = self._close_container(frame, text, index + 1)
            elif byte == COMMA:
                frame = self._next_member(frame, index)
            elif byte not in b": \t\r\n":
                scalar = index
            index += 1
        scan = Scan(frame, index, passages, scalar)
        if scalar is not None and frame.member and frame.member.quotes and text[scalar] == QUOTE:
            self._check_quote(scan, text, end, is_closed=False)
        return scan

    def finish(self, scan: Scan, text: bytearray, end: int) -> None:
        """Checks a number or literal that is the whole document, since no later byte closes it."""
        if scan.scalar is not None:
            self._close_scalar(scan.frame, text, scan.scalar, end)

    def held(self, scan: Scan) -> int:
        frame, slot = scan.frame, scan.frame.member
        if scan.scalar is None or slot is None or not (slot.has_checks or slot.quotes):
            return frame.held
        may_fail = any(form.is_validated for form in slot.forms if type(form) is Form) or is_restricted(slot)
        return min(scan.scalar, frame.held) if may_fail else frame.held

    def _check_quote(self, scan: Scan, text: bytearray, end: int, is_closed: bool) -> None:
        quoted = scan.quoted
        if quoted and not self._quotes.admits(*quoted, bytes(text[scan.scalar : end]), is_closed):
            raise Failed(Violation(no_passage(scan.frame.member_pointer()), end))

    def _open(self, parent: Frame, byte: int, index: int) -> Frame:
        slot = parent.member or self._anything
        name = _TYPE_OF_FIRST_BYTE[byte]
        forms = tuple(form for form in slot.forms if form.type == name)
        in_listed = parent.in_listed or not forms
        # The text may be following a listed value, of which the forms know nothing.
        is_listed = slot.lists_containers
        if is_listed or not forms:
            forms = tuple(form for form in self._anything.forms if form.type == name)
        frame = Frame(
            parent, slot, forms, index, parent.held, None, index + 1, is_listed and slot.has_checks, in_listed
        )
        if name == "object":
            return frame
        if len(forms) > 1 and any(form.has_check for form in forms):
            frame = frame._replace(deferred=True)
        return self._enter_item(frame)

    def _next_member(self, frame: Frame, index: int) -> Frame:
        frame = frame._replace(member=None, separator=index, in_member=True)
        if isinstance(frame.forms[0], ArrayForm):
            return self._enter_item(frame)
        form = frame.forms[0]
        if (
            len(frame.forms) == 1
            and isinstance(form, ObjectForm)
            and form.counted_by
            and form.most == frame.members
        ):
            raise _failure(form.counted_by, "allows no more properties", index + 1)
        return frame

    def _enter_item(self, frame: Frame) -> Frame:
        return self._enter(
            frame, [form.item(frame.members) for form in frame.forms if isinstance(form, ArrayForm)]
        )

    def _enter(self, frame: Frame, members: list[int | None]) -> Frame:
        """Starts a JSON container's next member, keeping only the schema alternatives that allow it."""
        forms = tuple(form for form, member in zip(frame.forms, members, strict=True) if member is not None)
        slots = frozenset(member for member in members if member is not None)
        if len(slots) == 1:
            return frame._replace(forms=forms, member=self._slots[min(slots)])
        deferred = frame.deferred or any(self._slots[slot].has_checks for slot in slots)
        member = self._union(slots) if slots else self._anything
        return frame._replace(forms=forms or frame.forms, member=member, deferred=deferred)

    def _merge_slots(self, numbers: frozenset[int]) -> Slot:
        """Returns the union of several resolved schemas, without their value checks.

        The container is validated whole instead.
        """
        slots = [self._slots[number] for number in sorted(numbers)]
        values = [value for slot in slots for value in slot.values]
        return Slot((), values, [form for slot in slots for form in slot.forms])

    def _close_scalar(self, frame: Frame, text: bytearray, start: int, end: int) -> Frame:
        if frame.member is None:
            return self._close_key(frame, text, start, end)
        slot = frame.member
        if slot.has_checks:
            name = _TYPE_OF_FIRST_BYTE.get(text[start], "number")
            if any(form.is_validated for form in slot.forms if form.type == name):
                # Only the byte after a number shows that it has ended.
                known = end + (name == "number")
                retreats = (end, start, start) if name == "string" else (start, end)
                self._validate(slot.nodes, _parse(text, start, end), known, retreats)
        return self._close_member(frame, text, start, end)

    def _close_key(self, frame: Frame, text: bytearray, start: int, end: int) -> Frame:
        raw = bytes(text[start:end])
        key = json.loads(raw) if b"\\" in raw else raw[1:-1].decode()
        retreats = (start, frame.separator)
        if key in frame.seen or (b"\\" in raw and raw != json_string(key)):
            blame = self._graph.blame(frame.slot.nodes[0] if frame.slot.nodes else 0)
            raise _failure(blame, "allows no key that repeats, or has a needless escape", end, retreats)
        form = frame.forms[0]
        if len(frame.forms) == 1 and isinstance(form, ObjectForm) and key in form.properties:
            member = self._slots[form.properties[key]]
            return frame._replace(key=key, seen=frame.seen | {key}, in_member=False, member=member)
        forms = [form for form in frame.forms if isinstance(form, ObjectForm)]
        checked = [form for form in forms if form.names and key not in form.properties]
        if checked and len(forms) == 1:
            self._validate(forms[0].names, key, end, retreats)
        deferred = frame.deferred or (bool(checked) and len(forms) > 1)
        frame = frame._replace(key=key, seen=frame.seen | {key}, in_member=False, deferred=deferred)
        return self._enter(frame, [self._member(form, key) for form in forms])

    def _member(self, form: ObjectForm, key: str) -> int | None:
        if key in form.properties:
            return form.properties[key]
        if form.rest is None and len(form.patterns) == 1 and form.names:
            return form.patterns[0].slot
        return next(
            (each.slot for each in form.patterns if self._validator.admits((each.node,), key)), form.rest
        )

    def _close_container(self, frame: Frame, text: bytearray, end: int) -> Frame:
        if frame.is_validated:
            retreats = (end, end, frame.separator, end, frame.start, (frame.start + end) // 2)
            self._validate(frame.slot.nodes, _parse(text, frame.start, end), end, retreats)
        assert frame.parent is not None
        return self._close_member(frame.parent, text, frame.start, end)

    def _close_member(self, frame: Frame, text: bytearray, start: int, end: int) -> Frame:
        forms, seen = frame.forms, frame.seen
        if len(forms) > 1 and isinstance(forms[0], ObjectForm) and text[start] not in b"{[":
            forms = self._discriminate(frame, _parse(text, start, end))
        elif unique := frame.unique:
            item = identity(_parse(text, start, end))
            if item in seen:
                known = end + (text[start] not in b'"{[tfn')
                raise _failure(
                    unique, "allows no item twice", known, (start, frame.separator, (start + end) // 2)
                )
            seen |= {item}
        last = Member(frame.separator, start, end, frame.member or self._anything, frame.last)
        return frame._replace(forms=forms, seen=seen, members=frame.members + 1, in_member=False, last=last)

    def _discriminate(self, frame: Frame, value: Any) -> tuple[Form, ...]:
        """Drops an object's schema alternatives that list other values for this key, as the mask did."""

        def fits(form: Form) -> bool:
            slot = self._slots[
                form.properties.get(frame.key, ANYTHING) if isinstance(form, ObjectForm) else ANYTHING
            ]
            return not slot.is_listed or value in slot.values

        return tuple(filter(fits, frame.forms)) or frame.forms

    def _validate(self, nodes: Nodes, value: Any, end: int, retreats: tuple[int, ...]) -> None:
        if blame := self._validator.objection(nodes, value):
            raise _failure(blame, "was broken by every value that the model tried", end, retreats)


def _parse(text: bytearray, start: int, end: int) -> Any:
    return json.loads(text[start:end].decode())


def _failure(blame: Blame, problem: str, end: int, retreats: tuple[int, ...] = ()) -> Failed:
    message = f"{blame} {problem}, and the retries ran out. Loosen it, or describe it in the prompt."
    return Failed(Violation(ConstraintUnmet(message, blame.pointer, blame.keyword), end, retreats))
