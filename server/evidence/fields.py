"""Reads the descriptions and formats of a schema's fields, which help to compute their values' confidence."""

import json
from typing import NamedTuple

from formwork.grammar.schema.annotations import schemas_by_path


class Fields(NamedTuple):
    """What a schema says of each field. A field is known by its own key alone."""

    descriptions: dict[str, str]
    formatted: set[str]
    """The keys of fields with a `format` or a `pattern`, whose values may differ in form from the source."""


def read_fields(schema_text: str) -> Fields:
    fields = Fields({}, set())
    for path, schema in schemas_by_path(json.loads(schema_text)):
        key = "".join(path[-1:])
        if path and isinstance(schema.get("description"), str):
            fields.descriptions.setdefault(key, schema["description"])
        if "format" in schema or "pattern" in schema:
            fields.formatted.add(key)
    return fields
