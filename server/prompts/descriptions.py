"""Tells the model what a schema's descriptions say: a mask enforces structure, but can't convey meaning."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from formwork.grammar.schema.annotations import schemas_by_path

_SEARCH_BUDGET = 2**27
"""The most work, as descriptions times characters, spent on finding descriptions in a prompt.

Past it, repeating a description is cheaper than finding it.
"""


class Description(NamedTuple):
    label: str
    """The dotted path of the schema's field that has this description."""
    text: str


def missing_descriptions(schema_text: str, purpose: str, prompt: str) -> list[Description]:
    """Returns the descriptions in a JSON schema that the prompt doesn't already contain."""
    described = [("", purpose)]
    if '"description"' in schema_text:
        described += _descriptions(json.loads(schema_text))
    searched = prompt if len(described) * len(prompt) <= _SEARCH_BUDGET else ""
    distinct = dict.fromkeys(Description(label, text.strip()) for label, text in described)
    return [description for description in distinct if description.text not in searched]


def list_descriptions(descriptions: list[Description]) -> str:
    lines = [f"- {label}: {text}" if label else text for label, text in descriptions]
    return "\n".join(["Answer in JSON, as described here.", *lines]) if lines else ""


def _descriptions(root: Any) -> Iterator[tuple[str, str]]:
    """Yields each description in a JSON schema with its field's path, in declared order."""
    for path, schema in schemas_by_path(root):
        if isinstance(schema.get("description"), str):
            constant = f" = {json.dumps(schema['const'], ensure_ascii=False)}" if "const" in schema else ""
            yield ".".join(path) + constant, schema["description"]
