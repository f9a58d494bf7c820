"""Reads a batch's input file. Each line gives a request, or the reason why it is not one."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from formwork.server.api.constraints import ConstrainedBody
from formwork.server.clientside import CHAT
from formwork.server.jsontext import NotJson, numbered_lines, parse_line

CustomId = str | int

_FIELDS = ("custom_id", "method", "url", "body")
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_CONSTRAINTS = {*ConstrainedBody.model_fields, "tools", "output_format"}


@dataclass(frozen=True)
class RequestLine:
    number: int
    custom_id: CustomId
    url: str
    body: dict[str, Any]

    @property
    def must_finish(self) -> bool:
        """Whether a batch line has a constraint, so that a reply cut off at the token limit is invalid."""
        given = [value for name, value in self.body.items() if name in _CONSTRAINTS]
        holders = [self.body.get("text"), self.body.get("output_config")]
        given += [holder.get("format") for holder in holders if isinstance(holder, dict)]
        closes = self.body.get("on_length") == "close"
        return not closes and any(value and value != {"type": "text"} for value in given)

    def without_token_limit(self) -> dict[str, Any]:
        return {name: value for name, value in self.body.items() if name not in _TOKEN_LIMITS}

    def with_token_limit(self, least: int) -> dict[str, Any]:
        """Returns the request's body with its token limit raised to `least`.

        A body with no limit keeps none.
        """
        limits = {name: self.body.get(name) for name in _TOKEN_LIMITS}
        return self.body | {name: max(limit, least) for name, limit in limits.items() if type(limit) is int}


@dataclass(frozen=True)
class BadLine:
    number: int
    custom_id: CustomId | None
    """The bad line's id, or None if it has none or repeats one, so that each id has one row in the output."""
    code: str
    message: str


def read_lines(path: Path) -> Iterator[RequestLine | BadLine]:
    first_use: dict[CustomId, int] = {}
    for number, line in numbered_lines(path):
        try:
            fields = parse_line(line)
        except NotJson as error:
            yield BadLine(number, None, "invalid_json_line", f"It is {error}.")
            continue
        custom_id = fields.get("custom_id")
        if not is_custom_id(custom_id):
            yield BadLine(number, None, "missing_custom_id", "custom_id must be a string that is not empty.")
        elif first_use.setdefault(custom_id, number) != number:
            message = f"custom_id {json.dumps(custom_id)} is already used on line {first_use[custom_id]}."
            yield BadLine(number, None, "duplicate_custom_id", message)
        elif fault := _fault(fields):
            yield BadLine(number, custom_id, "invalid_request_line", fault)
        else:
            yield RequestLine(number, custom_id, fields.get("url") or CHAT, fields["body"])


def is_custom_id(value: Any) -> TypeGuard[CustomId]:
    return type(value) in (str, int) and value != ""


def _fault(fields: dict[str, Any]) -> str | None:
    # A response_format beside the body, and not in it, must not be dropped in silence.
    if unknown := [name for name, value in fields.items() if name not in _FIELDS and value is not None]:
        return f"{json.dumps(unknown[0])} is not one of {', '.join(_FIELDS)}. Request fields go in body."
    if str(fields.get("method") or "POST").upper() != "POST":
        return "method must be POST."
    if not isinstance(fields.get("url") or "", str):
        return "url must be a string."
    if not isinstance(fields.get("body"), dict):
        return "body must be an object."
    return None
