"""Pydantic classes as schemas: the `Quote` type, and JSON schemas that admit only what a class accepts."""

from typing import Annotated, Any

from pydantic import BaseModel, Field
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

Quote = Annotated[str, Field(json_schema_extra={"x-quote": True})]
"""The type of a string field whose value must be a passage of the source text."""

_BOUNDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema(schema_generator=_Generator)


class _Generator(GenerateJsonSchema):
    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        """Returns a schema for a `Decimal` field that admits only what the field accepts.

        Pydantic's own admits any string. Only a number can have bounds, and only a pattern can count digits.
        """
        given: dict[str, Any] = dict(schema)
        digits, places = given.get("max_digits"), given.get("decimal_places")
        bounds = {
            theirs: float(given[ours]) for ours, theirs in _BOUNDS.items() if given.get(ours) is not None
        }
        number = {"type": "number"} | bounds
        if bounds:
            return (
                number if digits is None and places is None else number | {"allOf": [_within(digits, places)]}
            )
        string = {"type": "string", "pattern": _pattern(digits, places)}
        return {"anyOf": [number, string]} if digits is None and places is None else string


def _within(digits: int | None, places: int | None) -> JsonSchemaValue:
    """Returns a schema for decimals of at most `digits` digits, with at most `places` after the point."""

    def number(whole: int | None, fraction: int | None) -> JsonSchemaValue:
        size = {} if whole is None else {"exclusiveMinimum": -(10**whole), "exclusiveMaximum": 10**whole}
        return size | {"multipleOf": float(f"1e-{fraction}")}

    return {"anyOf": [number(*split) for split in _splits(digits, places)]}


def _pattern(digits: int | None, places: int | None) -> str:
    def number(whole: int | None, fraction: int | None) -> str:
        before = "0" if whole == 0 else f"[0-9]{{1,{whole or ''}}}"
        return before if fraction == 0 else rf"{before}(\.[0-9]{{1,{fraction or ''}}})?"

    return f"^-?({'|'.join(number(*split) for split in _splits(digits, places))})$"


def _splits(digits: int | None, places: int | None) -> list[tuple[int | None, int | None]]:
    """Lists the ways to share a decimal's digits as (most before the point, most after). None is no limit."""
    if digits is None:
        return [(None, places)]
    return [(digits - each, each) for each in (range(digits + 1) if places is None else [places])]
