"""Parses a request's bytes into a validated body, or raises an error that names the field."""

from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from formwork.server import limits
from formwork.server.errors import ApiError, unsupported
from formwork.server.jsontext import NotJson, decode, parse, with_whole_characters

Json = dict[str, Any]
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
"""A list type that reports only its first invalid item, since a long list could hold millions."""
_PROMPT_FIELDS = ("messages", "input", "system", "instructions", "tools", "prompt", "state", "prediction")
_FEW_VALUES = 50_000
"""The most values of a JSON text that is quick to parse, whatever its size."""


class Wire(BaseModel):
    """The base class of a request's JSON objects. A null member counts as absent."""

    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > limits.FIELDS:
            raise ValueError(f"it has more than {limits.FIELDS} fields")
        return {key: value for key, value in data.items() if value is not None}


class ClosedWire(Wire):
    """The base class of request objects that refuse unknown members, which could be a lost constraint."""

    model_config = ConfigDict(extra="forbid")


Body = TypeVar("Body", bound=Wire)


def parse_json(text: bytes, param: str | None = None) -> Any:
    try:
        _check_structure(text)
        return parse(decode(text))
    except NotJson as error:
        subject = f"`{param}`" if param else "The request body"
        raise ApiError(f"{subject} is {error}.", param, code="invalid_json") from None


def _check_structure(text: bytes) -> None:
    """Refuses a body with too much JSON structure, whose parsing would hold the GIL for long."""
    if sum(map(text.count, b"[{,")) <= _FEW_VALUES:
        return
    codes = np.frombuffer(text.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = codes[~np.logical_xor.accumulate(codes == ord('"'))]
    if len(outside_strings) > limits.STRUCTURE_BYTES:
        raise NotJson(f"larger than {limits.STRUCTURE_BYTES} bytes, even without its strings")
    if sum(map(outside_strings.tobytes().count, b"[{")) > limits.CONTAINERS:
        raise NotJson(f"made of more than {limits.CONTAINERS} arrays and objects")


def parse_request(body: bytes) -> Any:
    """Parses a request's JSON. A lone surrogate becomes U+FFFD in a prompt, and is refused elsewhere.

    JavaScript clients leave one behind when they cut a text short, and send it with every later turn.
    """
    try:
        return parse_json(body)
    except ApiError as error:
        if "lone surrogate" not in str(error):
            raise
    text = decode(body)
    data, other = (parse_json(with_whole_characters(text, mark).encode()) for mark in "\ufffd?")
    for name in data if isinstance(data, dict) else ():
        if name not in _PROMPT_FIELDS and (name not in other or data[name] != other[name]):
            message = f"`{name[:100]}` holds a lone surrogate, which is half of a character."
            raise ApiError(message, name[:100], code="invalid_json")
    return data


def read_body(model: type[Body], body: bytes) -> Body:
    return validate_body(model, parse_request(body))


def validate_body(model: type[Body], data: Any) -> Body:
    if not isinstance(data, dict):
        raise ApiError("The request body must be a JSON object.")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
    # Of a union's branches, the one that got furthest is the one that was meant.
    param, problem = max(
        ((_path(data, problem["loc"], problem["type"] == "missing"), problem) for problem in problems),
        key=lambda found: (found[0].count(".") + found[0].count("["), found[1]["type"] != "string_type"),
    )
    if problem["type"] == "extra_forbidden":
        raise unsupported(param)
    subject = f"`{param}`" if param else "The request body"
    raise ApiError(f"{subject}: {problem['msg'].removeprefix('Value error, ')}.", param or None)


def _path(data: Any, location: tuple[int | str, ...], missing: bool) -> str:
    """Write a location as `messages[0].role`, without the names that pydantic gives to union branches."""
    path = ""
    for step in location[:-1] if missing else location:
        if isinstance(data, list) and isinstance(step, int) and step < len(data):
            path, data = f"{path}[{step}]", data[step]
        elif isinstance(data, dict) and step in data:
            path, data = f"{path}.{step}", data[step]
    return (f"{path}.{location[-1]}" if missing else path).removeprefix(".")
