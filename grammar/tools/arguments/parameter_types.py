"""The types that each of a tool's parameters can have, which tell the string `12` from the number.

The parser has no compiled schema, so this reads the schema's own text, and errs towards more types.
The mask is built from the same answer, and so admits no value that would be read as another.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from formwork.grammar.pointers import local_target

Types = frozenset[str]

ALL: Types = frozenset({"string", "number", "boolean", "null", "array", "object"})
_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_MAX_DEPTH = 50


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def parameter_types(parameters: str, key: str | None) -> Types:
    """Returns the JSON types that a tool's parameter `key` can have. None stands for an undeclared one."""
    root = _parse(parameters)
    value_types = _combining(root, _own_types)

    def member_types(schema: dict[str, Any]) -> Types:
        if key in schema.get("properties", ()):
            return value_types(schema["properties"][key])
        others = [schema.get("additionalProperties", True), *schema.get("patternProperties", {}).values()]
        return frozenset().union(*map(value_types, others))

    return _combining(root, member_types)(root)


@lru_cache(maxsize=64)
def _parse(parameters: str) -> Any:
    return json.loads(parameters)


def _own_types(schema: dict[str, Any]) -> Types:
    names = schema.get("type", ALL)
    types = ALL & {"number" if n == "integer" else n for n in ([names] if isinstance(names, str) else names)}
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return types if listed is None else types & set(map(type_of, listed))


def _combining(root: Any, own: Callable[[dict[str, Any]], Types]) -> Callable[[Any], Types]:
    """Extends a function that reads one subschema's types so that it follows references and combinators."""
    known: dict[int, Types] = {}

    def types(schema: Any, depth: int = 0) -> Types:
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return frozenset() if schema is False else ALL
        if id(schema) not in known:
            known[id(schema)] = ALL
            found = own(schema)
            for part in (local_target(root, schema.get("$ref")), *schema.get("allOf", ())):
                found &= types(part, depth + 1)
            for options in filter(None, map(schema.get, ("anyOf", "oneOf"))):
                found &= frozenset().union(*(types(option, depth + 1) for option in options))
            known[id(schema)] = found
        return known[id(schema)]

    return types
