"""Walks a schema as it is written, for code that reads annotations such as descriptions."""

from collections.abc import Iterator
from typing import Any

from formwork.grammar.pointers import local_target

_SAME_VALUE = ("allOf", "anyOf", "oneOf", "then", "else")
_INNER_VALUES = ("items", "prefixItems", "additionalItems", "contains", "additionalProperties")
_PATH_DEPTH = 4


def schemas_by_path(root: Any) -> Iterator[tuple[tuple[str, ...], dict]]:
    """Yields each subschema once, in declared order, with the last few property names on its path."""
    pending: list[tuple[tuple[str, ...], Any]] = [((), root)]
    seen: set[int] = set()
    while pending:
        path, schema = pending.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield path, schema
            pending += reversed(list(_subschemas(root, schema, path)))


def _subschemas(root: Any, schema: dict, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield path, local_target(root, schema.get("$ref"))
    for keyword in ("properties", "patternProperties"):
        if isinstance(members := schema.get(keyword), dict):
            yield from (((*path, name)[-_PATH_DEPTH:], member) for name, member in members.items())
    for keyword in _SAME_VALUE + _INNER_VALUES:
        value = schema.get(keyword)
        yield from ((path, each) for each in (value if isinstance(value, list) else [value]))
