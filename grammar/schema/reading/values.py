"""JSON values: their kinds, their equality and their text."""

import json
from collections.abc import Hashable
from typing import Any

Kinds = frozenset[str]
"""JSON's types, with numbers split into `integer` and `fraction` so that no two overlap."""

NUMBERS = frozenset({"integer", "fraction"})
ALL_KINDS = NUMBERS | {"null", "boolean", "string", "array", "object"}
_KIND_OF_CLASS = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


def kinds_of_types(names: list[str]) -> Kinds:
    return frozenset(names) - {"number"} | (NUMBERS if "number" in names else frozenset())


def kind_of(value: Any) -> str:
    return _KIND_OF_CLASS.get(type(value)) or ("fraction" if value % 1 else "integer")


def identity(value: Any) -> Hashable:
    """Returns a key that is equal for values that JSON Schema calls equal: 1 and 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return (bool, value) if isinstance(value, bool) else value


def json_string(value: Any) -> bytes:
    """Serializes a value as JSON the way the token masks spell it, with no needless escape."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f").encode()
