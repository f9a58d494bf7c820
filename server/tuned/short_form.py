"""The form in which a tuned adapter writes a record: compact JSON without its nulls.

The adapter writes under a schema in which nullable keys are optional, and the server puts the nulls back.
That is done only where no other keyword could depend on a key's presence, so the result is always valid.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import jsonschema_rs

from formwork.grammar.pointers import child_pointer, local_target

_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "$schema", *_DEFINITIONS}
_PLAIN = {"type", "properties", "required", "additionalProperties", "items", "minItems", "maxItems"}
_DEPENDS_ON_PLACE = re.compile(
    r'"\$(id|anchor|dynamic\w+|recursive\w+)": "|"\$ref": "(?!#/(\$defs|definitions)/)'
)
_NULL = {"type": "null"}
_MAX_NODES = 2000
"""The most subschemas whose nullable keys are made optional, since references can multiply them."""


@dataclass
class _Shape:
    """One node of a record's schema: its members or items, and which keys the adapter must write."""

    members: dict[str, "_Shape"] = field(default_factory=dict)
    items: "_Shape | None" = None
    required: set[str] = field(default_factory=set)
    """The object's keys that the adapter must always write."""
    filled: set[str] = field(default_factory=set)
    """The object's keys that the server fills with null where the adapter leaves them out."""


class _Number(str):
    """A JSON number kept as the text that the model wrote, since a float could lose digits."""


class ShortForm:
    def __init__(self, schema: Any) -> None:
        self._root = schema
        self._nodes_left = 0 if _DEPENDS_ON_PLACE.search(json.dumps(schema)) else _MAX_NODES
        self._shape = _Shape()
        self.schema = self._shortened(schema, self._shape, ())
        """The schema that the adapter writes under, in which nullable keys are optional."""
        if isinstance(schema, dict) and self.schema is not schema:
            self.schema |= {name: schema[name] for name in ("$schema", *_DEFINITIONS) if name in schema}

    def write(self, record: Any, text: str) -> str:
        """Returns a training row's target: its record as compact JSON, without the nulls."""
        return json.dumps(
            _without_nulls(record, self._shape, text), ensure_ascii=False, separators=(",", ":")
        )

    def complete(self, written: str, indent: bool = False) -> str:
        """Expands an adapter's compact JSON to the full record, with nulls and in the schema's order."""
        value = json.loads(written, parse_float=_Number, parse_int=_Number)
        return _dumped(_with_nulls(value, self._shape), "\n" if indent else "")

    def differs_at(self, other: "ShortForm") -> str | None:
        """Returns a JSON pointer to where two schemas differ in more than wording, or None if they don't."""
        return _difference(_essence(self.schema), _essence(other.schema), "")

    def _shortened(self, node: Any, shape: _Shape, enclosing: tuple[int, ...]) -> Any:
        if not isinstance(node, dict) or id(node) in enclosing or self._nodes_left <= 0:
            return node
        self._nodes_left -= 1
        enclosing, keywords = (*enclosing, id(node)), node.keys() - _ANNOTATIONS
        if keywords == {"$ref"} and isinstance(target := local_target(self._root, node["$ref"]), dict):
            return node if id(target) in enclosing else dict(self._shortened(target, shape, enclosing))
        if keywords == {"anyOf"} and len(node["anyOf"]) == 2 and _NULL in node["anyOf"]:
            return {"anyOf": [self._shortened(each, shape, enclosing) for each in node["anyOf"]]}
        if not keywords <= _PLAIN:
            return node
        short = dict(node)
        if isinstance(node.get("items"), dict):
            shape.items = _Shape()
            short["items"] = self._shortened(node["items"], shape.items, enclosing)
        if members := node.get("properties"):
            required = node.get("required", [])
            shape.members = {name: _Shape() for name in members}
            shape.filled = {name for name in required if name in members and self._admits_null(members[name])}
            shape.required = set(required) - shape.filled
            short["required"] = [name for name in required if name in shape.required]
            short["properties"] = {
                name: self._shortened(member, shape.members[name], enclosing)
                for name, member in members.items()
            }
        return short

    def _admits_null(self, node: Any) -> bool:
        shared = {name: self._root[name] for name in ("$schema", *_DEFINITIONS) if name in self._root}
        return jsonschema_rs.validator_for(shared | {"allOf": [node]}, offline=True).is_valid(None)


def _without_nulls(value: Any, shape: _Shape, text: str) -> Any:
    if isinstance(value, list) and shape.items:
        return [_without_nulls(item, shape.items, text) for item in value]
    if not (isinstance(value, dict) and shape.members):
        return value
    members = {
        name: _without_nulls(value[name], shape.members.get(name, _Shape()), text)
        for name in shape.members | value
        if name in value
    }
    kept = [
        name
        for name, member in members.items()
        if name in shape.required
        or not (member is None or (member == {} and shape.members.get(name, _Shape()).members))
    ]
    # A small model learns best to go through a text once, from left to right.
    if not shape.required and all(isinstance(members[name], str) and members[name] in text for name in kept):
        kept.sort(key=lambda name: text.index(members[name]))
    return {name: members[name] for name in kept}


def _with_nulls(value: Any, shape: _Shape) -> Any:
    if isinstance(value, list) and shape.items:
        return [_with_nulls(item, shape.items) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        name: _with_nulls(value.get(name), shape.members.get(name, _Shape()))
        for name in shape.members | value
        if name in value or name in shape.filled
    }


def _dumped(value: Any, line: str) -> str:
    """Writes a value as JSON. `line` is what starts a line at this depth, or empty for compact JSON."""
    if not (value and isinstance(value, dict | list)):
        return str(value) if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
    inner = line and f"{line}  "
    if isinstance(value, list):
        return f"[{','.join(inner + _dumped(item, inner) for item in value)}{line}]"
    colon = ": " if line else ":"
    members = (inner + _dumped(name, "") + colon + _dumped(each, inner) for name, each in value.items())
    return f"{{{','.join(members)}{line}}}"


def _essence(node: Any) -> Any:
    """Normalizes a schema for comparison, by dropping what SDKs vary: wording, `required`, closed objects."""
    if not isinstance(node, dict):
        return node
    if len(options := node.get("anyOf", ())) == 2 and _NULL in options:
        other = _essence(options[options[0] == _NULL])
        if isinstance(other, dict) and "type" in other:
            return other | {"type": sorted({*other["type"], "null"})}
    essence = {name: value for name, value in node.items() if name not in _ANNOTATIONS}
    if essence.get("additionalProperties") is False:
        del essence["additionalProperties"]
    essence.pop("required", None)
    if types := essence.get("type"):
        essence["type"] = [types] if isinstance(types, str) else sorted(types)
    if "enum" in essence:
        essence["enum"] = sorted(json.dumps(option) for option in essence["enum"] if option is not None)
    if "properties" in essence:
        essence["properties"] = {name: _essence(member) for name, member in essence["properties"].items()}
    if "items" in essence:
        essence["items"] = _essence(essence["items"])
    if "anyOf" in essence:
        essence["anyOf"] = [_essence(option) for option in essence["anyOf"]]
    if '"$ref"' in json.dumps(essence):
        essence |= {
            name: {key: _essence(each) for key, each in node[name].items()}
            for name in _DEFINITIONS
            if name in node
        }
    return essence


def _difference(first: Any, second: Any, pointer: str) -> str | None:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return None if first == second else pointer
    places = (
        _difference(first.get(name), second.get(name), child_pointer(pointer, name))
        for name in first | second
    )
    return next((place for place in places if place is not None), None)
