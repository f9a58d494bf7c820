"""The schema of a record: a JSON Schema or a Pydantic class, and the table columns that it makes."""

import json
import os
import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import jsonschema_rs
from pydantic import BaseModel, PydanticUserError, ValidationError

from formwork.grammar.pointers import local_target
from formwork.server.class_schemas import schema_of
from formwork.server.extraction.records import ExtractionError
from formwork.server.jsontext import NotJson, decode, parse

SchemaSource = type[BaseModel] | dict[str, Any] | str | os.PathLike[str]

_NAMED_SCHEMA_FIELDS = {"type", "name", "description", "strict", "schema"}
_COMBINATORS = {"allOf", "anyOf", "oneOf", "if"}
_SHAPES = {"type", "properties", "items", "enum", "const", "$ref", *_COMBINATORS}
_OPEN_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "dependentSchemas"}


@dataclass(frozen=True)
class Column:
    """A field of the record as a table has it. An object's members are columns, and a list is one."""

    keys: tuple[str, ...]
    textual: bool
    """Whether the column's cells hold plain strings. Other cells hold JSON."""
    is_date: bool = False
    is_number: bool = False
    is_integer: bool = False
    options: tuple[Any, ...] = field(default=(), compare=False)
    """The values that an enum's or a boolean's column can have, with null. The schema may rule out some."""
    items: tuple["Column", ...] = ()
    """For a field that is a list of objects, the columns of the table that has a row for each item."""

    @property
    def name(self) -> str:
        name = ".".join(self.keys)
        return f"value.{name}" if name.casefold() in ("id", "error") else name or "value"


class RecordSchema:
    def __init__(self, source: SchemaSource) -> None:
        """Loads a JSON Schema or a Pydantic class, given itself, as a path or as `module:Class`."""
        loaded = _load(os.fspath(source)) if isinstance(source, str | os.PathLike) else source
        self.model = loaded if isinstance(loaded, type) and issubclass(loaded, BaseModel) else None
        try:
            definition = schema_of(self.model) if self.model else unwrap_schema(loaded)[0]
            if not isinstance(definition, dict) or not _SHAPES & definition.keys():
                raise ExtractionError(
                    'the schema must be a Pydantic class or a JSON Schema, such as {"type": "object", '
                    '"properties": {"city": {"type": "string"}}, "required": ["city"]}'
                )
            self.validator = jsonschema_rs.validator_for(definition, validate_formats=False, offline=True)
        except jsonschema_rs.ValidationError as error:
            raise ExtractionError(
                f"the schema is not valid: {_placed(error.instance_path, error.message)}"
            ) from None
        except (ValueError, PydanticUserError, jsonschema_rs.ReferencingError) as error:
            raise ExtractionError(f"the schema is not valid: {str(error).splitlines()[0]}") from None
        self.definition: dict[str, Any] = definition
        self.columns = list(self._columns(definition, (), ()))

    def instance(self, value: Any) -> Any:
        """Converts a record to an instance of the schema's Pydantic class, if the schema is a class."""
        return self.model.model_validate_json(json.dumps(value)) if self.model else value

    def objection(self, value: Any) -> str | None:
        """Why `value` is not a valid record. A class's own validators have their say too."""
        if error := next(self.validator.iter_errors(value), None):
            return _placed(error.instance_path, error.message)
        try:
            self.instance(value)
        except ValidationError as invalid:
            return _placed(invalid.errors()[0]["loc"], invalid.errors()[0]["msg"])
        return None

    def label_fault(self, value: Any) -> str | None:
        """Why `value` can't be a label. A label may leave a field out, or say with null that it has none."""
        stated = (error for error in self._with_formats.iter_errors(value) if not _is_about_a_gap(error))
        return next((_placed(error.instance_path, error.message) for error in stated), None)

    @cached_property
    def _with_formats(self) -> jsonschema_rs.Validator:
        return jsonschema_rs.validator_for(self.definition, validate_formats=True, offline=True)

    def as_written(self, value: Any, drop_nulls: bool, node: Any = None) -> Any:
        """Puts a record's keys in declared order. `drop_nulls` removes its optional nulls."""
        node = self._resolve(self.definition if node is None else node)
        if isinstance(value, list):
            return [self.as_written(item, drop_nulls, node.get("items", {})) for item in value]
        if not isinstance(value, dict):
            return value
        members, required = node.get("properties", {}), node.get("required", ())
        return {
            key: self.as_written(value[key], drop_nulls, members.get(key, {}))
            for key in members | value
            if key in value and not (drop_nulls and value[key] is None and key not in required)
        }

    def _columns(self, node: Any, keys: tuple[str, ...], enclosing: tuple[int, ...]) -> Iterator[Column]:
        node = self._resolve(node)
        is_open = any(node.get(keyword) for keyword in _OPEN_KEYS | _COMBINATORS | {"$ref"})
        if not node.get("properties") or is_open or id(node) in enclosing:
            yield self._column(node, keys, enclosing)
            return
        for name, member in node["properties"].items():
            yield from self._columns(member, (*keys, name), (*enclosing, id(node)))

    def _column(self, node: dict[str, Any], keys: tuple[str, ...], enclosing: tuple[int, ...]) -> Column:
        types = {*([kind] if isinstance(kind := node.get("type", ()), str) else kind)} - {"null"}
        listed = node.get("enum", (True, False) if types == {"boolean"} else ())
        options = [option for option in listed if not isinstance(option, dict | list)]
        items: tuple[Column, ...] = ()
        if types == {"array"} and "prefixItems" not in node and id(node) not in enclosing:
            items = tuple(self._columns(node.get("items", {}), (), (*enclosing, id(node))))
        return Column(
            keys,
            self._admits_text(node),
            is_date=types == {"string"} and node.get("format") == "date",
            is_number=bool(types) and types <= {"number", "integer"},
            is_integer=types == {"integer"},
            options=(*dict.fromkeys([*options, None]),) if options else (),
            items=items if all(item.keys for item in items) else (),
        )

    def _admits_text(self, node: dict[str, Any]) -> bool:
        options = [node, *map(self._resolve, node.get("anyOf", node.get("oneOf", ())))]
        return any(
            "string" in option.get("type", ())
            or any(isinstance(value, str) for value in option.get("enum", [option.get("const")]))
            for option in options
        )

    def _resolve(self, node: Any) -> dict[str, Any]:
        """Follows local references, and `anyOf` where it only adds null, as Pydantic writes `X | None`."""
        seen = set()
        while isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            options = [option for option in node.get("anyOf", ()) if option != {"type": "null"}]
            if "properties" in node:
                return node
            if len(options) == 1:
                node = options[0]
            elif (target := local_target(self.definition, node.get("$ref"))) is not None:
                node = target
            else:
                return node
        return {}


def unwrap_schema(given: Any) -> tuple[Any, bool]:
    """Returns the JSON Schema inside a `response_format` or its inner object, and whether it is strict.

    Anything else is returned as given. Read as a schema, such a wrapper would admit every document.
    """
    named = given
    if isinstance(named, dict) and named.get("type") == "json_schema":
        named = named.get("json_schema", named)
    if isinstance(named, dict) and {"name", "schema"} <= named.keys() <= _NAMED_SCHEMA_FIELDS:
        return named["schema"], named.get("strict") is True
    return given, False


def _load(name: str) -> Any:
    if ":" in name and not Path(name).exists():
        return _import_class(name)
    try:
        return parse(decode(Path(name).read_bytes()))
    except NotJson as error:
        raise ExtractionError(f"{name} is {error}") from None
    except OSError as error:
        raise ExtractionError(f"can't read the schema {name}: {error.strerror}") from None


def _import_class(name: str) -> Any:
    """Imports a class named `module:Class`. The module may be in the current folder, or be a file's path."""
    module, _, attribute = name.rpartition(":")
    file = Path(module.removesuffix(".py"))
    sys.path.append(folder := str(file.parent.absolute()))
    try:
        return pkgutil.resolve_name(f"{file.name}:{attribute}")
    except Exception as error:
        raise ExtractionError(f"can't import {name}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)


def _is_about_a_gap(error: jsonschema_rs.ValidationError) -> bool:
    if error.kind.name == "anyOf":
        return any(all(map(_is_about_a_gap, branch)) for branch in error.kind.as_dict()["context"])
    return error.instance is None or error.kind.name == "required"


def _placed(keys: Any, message: str) -> str:
    return f"{'.'.join(map(str, keys))}: {message}" if keys else message
