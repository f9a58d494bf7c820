"""The incremental JSON parser's state: the open arrays and objects, and their members so far."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from formwork.grammar.guides.passages import Passages
from formwork.grammar.pointers import child_pointer
from formwork.grammar.schema.forms import ArrayForm, Form, ObjectForm, Slot
from formwork.grammar.schema.reading.document import Blame

NOTHING_HELD = 1 << 62


class Member(NamedTuple):
    """A finished member of a JSON array or object, as offsets in the reply's text."""

    separator: int
    start: int
    end: int
    slot: Slot
    previous: "Member | None"


class Frame(NamedTuple):
    """An open JSON array or object on the parser's stack. The bottom frame is the document itself."""

    parent: "Frame | None"
    slot: Slot
    forms: tuple[Form, ...]
    """The schema's alternatives that an open JSON array or object may still be following."""
    start: int
    held_outside: int
    member: Slot | None
    """The resolved schema of a JSON container's present member. None while a key is awaited."""
    separator: int
    """The offset of the present member's comma, or of the byte after the container's opener."""
    deferred: bool = False
    """Whether a JSON container is validated whole at its end, as its schema's alternatives disagreed."""
    in_listed: bool = False
    """Whether a JSON container is, or is inside, one of the schema's `enum` or `const` values."""
    members: int = 0
    seen: frozenset[Hashable] = frozenset()
    key: str = ""
    in_member: bool = True
    last: Member | None = None

    @property
    def is_array(self) -> bool:
        return bool(self.forms) and isinstance(self.forms[0], ArrayForm)

    @property
    def has_value(self) -> bool:
        """Whether the value of the JSON container's current member is complete."""
        return self.last is not None and self.last.separator == self.separator

    @property
    def is_validated(self) -> bool:
        return self.deferred or any(form.is_validated for form in self.forms)

    @property
    def unique(self) -> Blame | None:
        """Returns the `uniqueItems` keyword, if each item is checked against the earlier ones."""
        form = self.forms[0] if len(self.forms) == 1 and not self.deferred else None
        return form.unique if isinstance(form, ArrayForm) else None

    @property
    def has_free_members(self) -> bool:
        """Whether any valid member keeps this JSON container, and those around it, valid."""
        if self.parent is None:
            return True
        form = self.forms[0]
        if len(self.forms) > 1 or self.deferred or self.slot.lists_containers or form.is_validated:
            return False
        relates_items = isinstance(form, ArrayForm) and (form.unique or form.contains is not None)
        return not relates_items and self.parent.has_free_members

    @property
    def held(self) -> int:
        """The earliest offset to which a failed check on an open JSON container may roll the reply back."""
        if self.held_outside < NOTHING_HELD or not self.forms:
            return self.held_outside
        if self.slot.has_checks and (len(self.forms) > 1 or self.is_validated):
            return self.start
        if self.in_member:
            can_repeat = any(isinstance(form, ObjectForm) and form.keys_can_repeat for form in self.forms)
            if can_repeat or (self.members and self.unique):
                return self.separator
        return NOTHING_HELD

    @property
    def pointer(self) -> str:
        """Returns the JSON pointer of the container itself."""
        return self.parent.member_pointer() if self.parent else ""

    def member_pointer(self, index: int | None = None) -> str:
        """Returns the JSON pointer of the present member, or in an array of the item at `index`."""
        if self.parent is None:
            return ""
        return child_pointer(
            self.pointer, (self.members if index is None else index) if self.is_array else self.key
        )

    def outwards(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.parent


class Scan(NamedTuple):
    frame: Frame
    offset: int
    """The offset in the reply at which the JSON parser continues."""
    passages: Passages | None
    """The index of the source text that quoted strings must be copied from. None if that is not enforced."""
    scalar: int | None = None
    """The offset at which the JSON string, number or literal that is being read starts."""

    @property
    def slot(self) -> Slot | None:
        """The resolved schema of the JSON value that is being read, or that comes next."""
        return None if self.frame.has_value else self.frame.member

    @property
    def quoted(self) -> tuple[Passages, Slot] | None:
        """The source text's index and the value's schema, if a string here must quote the source."""
        slot = self.frame.member
        if self.passages and slot and slot.quotes and not self.frame.in_listed and not self.frame.has_value:
            return self.passages, slot
        return None
