"""The current position in the JSON being generated, with the schema and source text that apply there."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from formwork.grammar.guides.layout import QUOTE
from formwork.grammar.guides.passages import Passages
from formwork.grammar.json.frames import Frame, Scan
from formwork.grammar.json.quotes import Quotes
from formwork.grammar.protocols import Value
from formwork.grammar.schema.examples import example_of, string_examples
from formwork.grammar.schema.forms import ArrayForm, ObjectForm, Slot
from formwork.grammar.schema.reading.validator import Validator
from formwork.grammar.schema.reading.values import json_string

MAX_EXAMPLES = 16


@dataclass(slots=True)
class JsonCursor:
    """The current position in the JSON being generated, with its schema. Valid until the text changes."""

    scan: Scan
    text: bytearray
    call: int | None
    slots: list[Slot]
    quotes: Quotes
    validator: Validator
    _value: Value | None = field(default=None, init=False)
    _pointer: tuple[Frame, str] | None = None
    """The cached JSON pointer of the current value, with the open container for which it holds."""

    def moved_to(self, scan: Scan) -> "JsonCursor":
        return JsonCursor(scan, self.text, self.call, self.slots, self.quotes, self.validator, self._pointer)

    @property
    def written(self) -> bytes:
        """The text so far of the JSON string, number or literal that is being read."""
        return b"" if self.scan.scalar is None else bytes(self.text[self.scan.scalar :])

    @property
    def pointer(self) -> str:
        frame = self.scan.frame
        if self._pointer is None or self._pointer[0] is not frame:
            self._pointer = frame, frame.member_pointer() if self.scan.slot else frame.pointer
        return self._pointer[1]

    def value(self) -> Value | None:
        if self._value is None and (slot := self.scan.slot):
            is_independent = self.scan.frame.has_free_members and not slot.validates_literals
            is_quote = bool(slot.quotes and self.scan.quoted)
            self._value = Value(
                self.pointer, self.written, slot.listed, slot.is_closed, is_quote, self.call, is_independent
            )
        return self._value

    def continuation(self) -> tuple[bytes, int]:
        quoted = self._open_quote()
        return self.quotes.continuation(*quoted, self.written) if quoted else (b"", 0)

    def examples(self) -> Iterator[bytes]:
        frame, slot, written = self.scan.frame, self.scan.slot, self.written
        if quoted := self._open_quote():
            yield from sorted(islice(self.quotes.endings(*quoted, written), MAX_EXAMPLES), key=len)
        elif slot and written.startswith(b'"'):
            if patterned := [text for form in slot.forms for text in string_examples(form) if text]:
                yield from (b'"', *(text + b'"' for text in patterned))
        elif slot and frame.is_array:
            yield from self._items(frame, slot, written)
        if frame.parent and (slot is None or (frame.is_array and not written)):
            yield from self._ways_on(frame, written)
        elif frame.parent and written[:1] not in b'"':
            yield from self._after_gap(frame, b"]" if frame.is_array else b"}")

    def _ways_on(self, frame: Frame, written: bytes) -> Iterator[bytes]:
        """Yields texts that lead a JSON container to its end: its closer, or a missing required key.

        Where an object is open, single bytes would only lead from one made-up key to the next.
        """
        if not written:
            yield from self._after_gap(frame, b"]" if frame.is_array else b"}")
        if frame.member is None:
            forms = (form for form in frame.forms if isinstance(form, ObjectForm))
            missing = (json_string(key) for form in forms for key in form.required if key not in frame.seen)
            for key in islice((key for key in missing if key.startswith(written)), MAX_EXAMPLES):
                yield from [key[len(written) :]] if written else self._after_gap(frame, key)

    def _after_gap(self, frame: Frame, text: bytes) -> Iterator[bytes]:
        """Yields a key or a closing bracket, both bare and after the rest of its line break and indent."""
        yield text
        depth = sum(1 for _ in frame.outwards()) - 1 - (text in b"]}")
        gap, tail = b"\n" + b"  " * depth, bytes(self.text[-2 * depth - 2 :])
        if gap.startswith(written := tail[len(tail.rstrip()) :]):
            yield gap[len(written) :] + text

    def _items(self, frame: Frame, slot: Slot, written: bytes) -> Iterator[bytes]:
        for form in frame.forms:
            if isinstance(form, ArrayForm) and form.contains is not None and not written:
                yield example_of(self.slots, form.contains)
        if frame.unique and "number" in slot.types:
            numbers = range(len(frame.seen) + 1)
            yield from (b"]", *(b"%d%c" % (number, end) for end in b"]," for number in numbers))

    def _open_quote(self) -> tuple[Passages, Slot] | None:
        scalar = self.scan.scalar
        return self.scan.quoted if scalar is not None and self.text[scalar] == QUOTE else None
