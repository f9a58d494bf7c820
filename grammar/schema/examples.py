"""Makes short example values for a schema, to end a document early. The caller checks that they are valid."""

import math

from formwork.grammar.schema.forms import ArrayForm, Form, ObjectForm, Slot
from formwork.grammar.schema.reading.patterns import shortest_match
from formwork.grammar.schema.reading.values import json_string

MAX_DEPTH = 4
MAX_MEMBERS = 16


def example_of(slots: list[Slot], number: int, depth: int = 0) -> bytes:
    slot = slots[number]
    if slot.listed:
        return min(slot.listed, key=len)
    form = min(slot.forms, key=lambda form: len(form.needed()))
    if form.type == "string":
        return b'"%s"' % b"".join(string_examples(form)).ljust(form.keywords.get("minLength", 0), b".")
    if form.type == "number":
        return b"%d" % _integer(form)
    needed = form.needed()[:MAX_MEMBERS] if depth < MAX_DEPTH else []
    members = [example_of(slots, member, depth + 1) for member in needed]
    if isinstance(form, ObjectForm):
        values = dict(zip(form.required, members, strict=False))
        return b"{%s}" % b",".join(
            json_string(key) + b":" + values[key] for key in form.properties if key in values
        )
    assert isinstance(form, ArrayForm)
    return b"[%s]" % b",".join(members)


def string_examples(form: Form) -> list[bytes]:
    """Returns, for each pattern of a string schema, a short JSON-escaped text that is likely to match it."""
    return [json_string(shortest_match(each["pattern"]))[1:-1] for each in form.keywords.get("allOf", ())]


def _integer(form: Form) -> int:
    """Returns the integer nearest to zero within a number schema's bounds."""
    bounds = form.keywords
    low = (
        math.floor(bounds["exclusiveMinimum"]) + 1 if "exclusiveMinimum" in bounds else bounds.get("minimum")
    )
    high = (
        math.ceil(bounds["exclusiveMaximum"]) - 1 if "exclusiveMaximum" in bounds else bounds.get("maximum")
    )
    return math.ceil(low) if low and low > 0 else math.floor(high) if high and high < 0 else 0
