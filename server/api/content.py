"""A message's content: a string, or parts that are all text."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from formwork.server.body import Json

_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "refusal": "refusal",
}


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return "\n".join(_text_of(part, index) for index, part in enumerate(content))


def _text_of(part: Any, index: int) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if not isinstance(kind, str):
        raise ValueError(f"part {index} must be an object with a `type`")
    if kind not in _TEXT_KEYS:
        raise ValueError(f"part {index} has the type `{kind[:50]}`, but only text is supported")
    text = part.get(_TEXT_KEYS[kind])
    if not isinstance(text, str):
        raise ValueError(f"part {index} needs a string as its `{_TEXT_KEYS[kind]}`")
    return text


Text = Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[Json])]
