"""The JSON Schema keywords that constrain a value: each one's allowed shape, and its first draft."""

from collections.abc import Callable
from typing import Any, NamedTuple

TYPE_NAMES = ("null", "boolean", "integer", "number", "string", "array", "object")


class Shape(NamedTuple):
    fits: Callable[[Any], bool]
    wording: str


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_types(value: Any) -> bool:
    return all(name in TYPE_NAMES for name in (value if isinstance(value, list) else [value]))


def _map_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(fits, value.values()))


SCHEMA = Shape(_is_schema, "a schema (an object or a boolean)")
SCHEMAS = Shape(lambda value: isinstance(value, list) and bool(value), "a non-empty array of schemas")
SCHEMA_MAP = Shape(lambda value: isinstance(value, dict), "an object whose values are schemas")
_NUMBER = Shape(_is_number, "a number")
_BOUND = Shape(lambda value: isinstance(value, int | float), "a number")
_COUNT = Shape(lambda value: _is_number(value) and value >= 0 and value % 1 == 0, "a whole number, 0 or more")
_BOOLEAN = Shape(lambda value: isinstance(value, bool), "true or false")
_STRING = Shape(lambda value: isinstance(value, str), "a string")


class Keyword(NamedTuple):
    shape: Shape
    since: int = 4


KEYWORDS = {
    "type": Keyword(Shape(_is_types, f"one of {', '.join(TYPE_NAMES)}, or an array of them")),
    "enum": Keyword(Shape(lambda value: isinstance(value, list), "an array")),
    "const": Keyword(Shape(lambda value: True, "a value"), 6),
    "minimum": Keyword(_NUMBER),
    "maximum": Keyword(_NUMBER),
    "exclusiveMinimum": Keyword(_BOUND),
    "exclusiveMaximum": Keyword(_BOUND),
    "multipleOf": Keyword(Shape(lambda value: _is_number(value) and value > 0, "a number above 0")),
    "minLength": Keyword(_COUNT),
    "maxLength": Keyword(_COUNT),
    "pattern": Keyword(_STRING),
    "format": Keyword(_STRING),
    "x-quote": Keyword(_BOOLEAN),
    "items": Keyword(Shape(lambda value: isinstance(value, dict | bool | list), SCHEMA.wording)),
    "additionalItems": Keyword(SCHEMA),
    "prefixItems": Keyword(Shape(lambda value: isinstance(value, list), "an array of schemas"), 2020),
    "unevaluatedItems": Keyword(SCHEMA, 2019),
    "minItems": Keyword(_COUNT),
    "maxItems": Keyword(_COUNT),
    "uniqueItems": Keyword(_BOOLEAN),
    "contains": Keyword(SCHEMA, 6),
    "minContains": Keyword(_COUNT, 2019),
    "maxContains": Keyword(_COUNT, 2019),
    "properties": Keyword(SCHEMA_MAP),
    "patternProperties": Keyword(SCHEMA_MAP),
    "additionalProperties": Keyword(SCHEMA),
    "unevaluatedProperties": Keyword(SCHEMA, 2019),
    "propertyNames": Keyword(SCHEMA, 6),
    "required": Keyword(Shape(_is_names, "an array of property names")),
    "minProperties": Keyword(_COUNT),
    "maxProperties": Keyword(_COUNT),
    "dependencies": Keyword(
        Shape(
            _map_of(lambda value: _is_names(value) or _is_schema(value)),
            "an object of name arrays or schemas",
        )
    ),
    "dependentRequired": Keyword(Shape(_map_of(_is_names), "an object of name arrays"), 2019),
    "dependentSchemas": Keyword(SCHEMA_MAP, 2019),
    "allOf": Keyword(SCHEMAS),
    "anyOf": Keyword(SCHEMAS),
    "oneOf": Keyword(SCHEMAS),
    "not": Keyword(SCHEMA),
    "if": Keyword(SCHEMA, 7),
    "then": Keyword(SCHEMA, 7),
    "else": Keyword(SCHEMA, 7),
    "$ref": Keyword(_STRING),
    "$recursiveRef": Keyword(_STRING, 2019),
    "$dynamicRef": Keyword(_STRING, 2020),
}

REFERENCES = ("$ref", "$recursiveRef", "$dynamicRef")
COUNTS = frozenset(name for name, keyword in KEYWORDS.items() if keyword.shape is _COUNT)

# How the subschemas of a node in the graph are held.
ONE_CHILD = frozenset({"items", *REFERENCES} | {n for n, k in KEYWORDS.items() if k.shape is SCHEMA})
CHILD_LIST = frozenset({"prefixItems", "allOf", "anyOf", "oneOf"})
CHILD_MAP = frozenset({"properties", "patternProperties", "dependentSchemas", "dependencies"})
IN_PLACE = frozenset(
    {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies", *REFERENCES}
)
"""The keywords whose subschemas apply to the value itself, and not to a part of it."""

BY_TYPE = {
    "number": frozenset({"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}),
    "string": frozenset({"minLength", "maxLength", "pattern", "format"}),
    "array": frozenset(name for name in KEYWORDS if name.lower().endswith(("items", "contains"))),
    "object": frozenset(
        {"required", "propertyNames"} | {name for name in KEYWORDS if name.lower().endswith("properties")}
    ),
}
