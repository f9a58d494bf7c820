"""The types that each of a tool's parameters can have, which tell the string `12` from the number.

The parser has no compiled schema, so this reads the schema's own text, and errs towards more types.
The mask is built from the same answer, and so admits no value that would be read as another.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from formwork.grammar.pointers import local_target

Kinds = frozenset[str]

ALL: Kinds = frozenset({"string", "number", "boolean", "null", "array", "object"})
_KINDS = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_MAX_DEPTH = 50


def kind_of(value: Any) -> str:
    return _KINDS.get(type(value), "null")


def parameter_kinds(parameters: str, key: str | None) -> Kinds:
    """Returns the JSON types that a tool's parameter `key` can have. None stands for an undeclared one."""
    root = _parse(parameters)
    value_kinds = _combining(root, _own_kinds)

    def member_kinds(schema: dict[str, Any]) -> Kinds:
        if key in schema.get("properties", ()):
            return value_kinds(schema["properties"][key])
        others = [schema.get("additionalProperties", True), *schema.get("patternProperties", {}).values()]
        return frozenset().union(*map(value_kinds, others))

    return _combining(root, member_kinds)(root)


@lru_cache(maxsize=64)
def _parse(parameters: str) -> Any:
    return json.loads(parameters)


def _own_kinds(schema: dict[str, Any]) -> Kinds:
    names = schema.get("type", ALL)
    kinds = ALL & {"number" if n == "integer" else n for n in ([names] if isinstance(names, str) else names)}
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return kinds if listed is None else kinds & set(map(kind_of, listed))


def _combining(root: Any, own: Callable[[dict[str, Any]], Kinds]) -> Callable[[Any], Kinds]:
    """Extends a function that reads one subschema's types so that it follows references and combinators."""
    known: dict[int, Kinds] = {}

    def kinds(schema: Any, depth: int = 0) -> Kinds:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return frozenset() if schema is False else ALL
        if id(schema) not in known:
            known[id(schema)] = ALL
            found = own(schema)
            for part in (local_target(root, schema.get("$ref")), *schema.get("allOf", ())):
                found &= kinds(part, depth + 1)
            for options in filter(None, map(schema.get, ("anyOf", "oneOf"))):
                found &= frozenset().union(*(kinds(option, depth + 1) for option in options))
            known[id(schema)] = found
        return known[id(schema)]

    return kinds
