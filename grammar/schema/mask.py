"""Writes a resolved schema as a plain JSON schema for a grammar backend, and chooses that backend."""

import re
from collections import Counter
from typing import Any

from formwork.grammar.schema.forms import ANYTHING, ArrayForm, Form, ObjectForm, Slot
from formwork.grammar.schema.reading.values import kind_of

JSON_OPTIONS = {"x-guidance": {"json_allow_general_unicode_escapes": True}}
_PLAIN_TEXT = re.compile(r"[ !#-\[\]-~]{0,200}")
XGRAMMAR_MAX_SLOTS = 300
XGRAMMAR_MAX_VALUES = 100
XGRAMMAR_MAX_OPTIONAL_KEYS = 16
XGRAMMAR_MAX_COUNT = 32


def used_slots(slots: list[Slot], root: int) -> Counter[int]:
    """Counts the references to each resolved subschema that can be reached from the root."""
    uses = Counter([root])
    pending = [root]
    while pending:
        for member in (member for form in slots[pending.pop()].forms for member in form.members()):
            uses[member] += 1
            if uses[member] == 1:
                pending.append(member)
    return uses


def mask_schema(slots: list[Slot], root: int) -> dict[str, Any]:
    """Writes a resolved schema as a JSON schema that backends enforce in full, with no union but `anyOf`."""
    uses = used_slots(slots, root)

    def is_defined(number: int) -> bool:
        slot = slots[number]
        is_bulky = len(slot.values) > 1 or any(len(form.keywords) > 1 for form in slot.forms)
        has_members = any(form.members() for form in slot.forms)
        return (is_bulky or has_members) if uses[number] > 1 else has_members and number != root

    defined = {number for number in uses if number != ANYTHING and is_defined(number)}

    def refer(number: int | None) -> Any:
        if number is None or not slots[number].is_possible:
            return False
        if number in defined:
            return {"$ref": f"#/$defs/s{number}"}
        return {} if number == ANYTHING else slot_schema(slots[number])

    def slot_schema(slot: Slot) -> dict[str, Any]:
        options = [{"enum": slot.values}] * bool(slot.values) + [form_schema(form) for form in slot.forms]
        return options[0] if len(options) == 1 else {"anyOf": options}

    def form_schema(form: Form) -> dict[str, Any]:
        schema = {"type": form.type} | form.keywords
        if isinstance(form, ArrayForm):
            schema |= {"prefixItems": list(map(refer, form.prefix))} if form.prefix else {}
            schema |= {"items": refer(form.rest)} | ({"minItems": form.fewest} if form.fewest else {})
            schema |= {} if form.most is None else {"maxItems": form.most}
        elif isinstance(form, ObjectForm):
            schema["properties"] = {key: refer(member) for key, member in form.properties.items()}
            schema |= {"required": form.required, "additionalProperties": refer(form.rest)}
            if form.patterns:
                schema["patternProperties"] = {pattern.mask: refer(pattern.slot) for pattern in form.patterns}
        return schema

    definitions = {f"s{number}": slot_schema(slots[number]) for number in sorted(defined)}
    return refer(root) | ({"$defs": definitions} if definitions else {}) | JSON_OPTIONS


def suits_xgrammar(slots: list[Slot], root: int) -> bool:
    """Whether a schema uses only what xgrammar enforces exactly, with quick masks and a harmless compile."""
    used = used_slots(slots, root)
    return ANYTHING not in used and len(used) <= XGRAMMAR_MAX_SLOTS and all(_is_plain(slots[n]) for n in used)


def _is_plain(slot: Slot) -> bool:
    # xgrammar has no fuel limit, so it gets no union that a value's first byte doesn't decide.
    types = [form.type for form in slot.forms]
    return (
        len(set(types)) == len(types)
        and len(slot.values) <= XGRAMMAR_MAX_VALUES
        and all(map(_is_plain_value, slot.values))
        and all(map(_is_plain_form, slot.forms))
    )


def _is_plain_value(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_PLAIN_TEXT.fullmatch(value))
    return kind_of(value) in ("null", "boolean", "integer") and not isinstance(value, float)


def _is_plain_form(form: Form) -> bool:
    if isinstance(form, ArrayForm):
        return (
            not form.prefix
            and form.rest is not None
            and max(form.fewest, form.most or 0) <= XGRAMMAR_MAX_COUNT
        )
    if isinstance(form, ObjectForm):
        return (
            not form.is_open
            and not form.keywords
            and 0 < len(form.properties) <= len(form.required) + XGRAMMAR_MAX_OPTIONAL_KEYS
            and all(map(_is_plain_value, form.properties))
        )
    return form.keywords.keys() == {"type"}
