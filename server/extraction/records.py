"""The types of an extraction's result: a record for each document, its evidence, and the run's error."""

import json
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, Generic

from pydantic import BaseModel, Field
from typing_extensions import TypeVar

from formwork.grammar.pointers import pointer_of

Value = TypeVar("Value", default=Any)
RecordId = str | int
Keys = tuple[str | int, ...]
"""The object keys and array indexes that lead to a value in a record."""


class ExtractionError(Exception):
    """An extraction run as a whole can't start or go on."""


def _if_given() -> Any:
    """Declares an optional field that is left out of a record's JSON when it is None."""
    return Field(default=None, exclude_if=lambda value: value is None)


class Passage(BaseModel):
    """A part of the document's text. Offsets count code points from the start of the whole document."""

    start: int
    end: int
    text: str
    context: str | None = _if_given()
    """The line of the document that holds the passage."""
    page: int | None = _if_given()
    box: list[float] | None = _if_given()
    """The passage's rectangle: left, top, right and bottom, as shares of the page."""


class FieldEvidence(BaseModel):
    """How sure the model was of one value, and where the document has it."""

    pointer: str
    confidence: float
    span: Passage | None = None
    probabilities: Any = _if_given()
    """For an enum or a boolean, each option's probability."""
    intervention: str | None = _if_given()
    """The kind of change that the server made to the model's value, such as `rewritten`, if any."""
    reason: str | None = _if_given()
    """A sentence that says how the server changed the value."""
    review: bool | None = _if_given()
    """Whether the value needs review, by a tuned model's certified threshold. None without one."""
    uncertified: str | None = _if_given()
    """Why the tuned model's threshold doesn't hold under these settings, so that every value needs review."""
    signals: dict[str, float] | None = _if_given()
    """The raw signals that `formwork tune` calibrates confidence on.

    Only an uncalibrated adapter gives them.
    """


class Record(BaseModel, Generic[Value]):
    id: RecordId
    value: Value | None = None
    evidence: list[FieldEvidence] = []
    error: str | None = None
    kept: dict[str, Any] = Field(default={}, exclude_if=lambda cells: not cells)
    """The cells of the input row that `--keep` copies to the output."""


def evidence_under(evidence: Iterable[FieldEvidence], keys: Keys) -> Iterator[FieldEvidence]:
    """Yields the evidence of a record's value at the path `keys`, or of all the values inside it."""
    prefix = pointer_of(keys) + "/"
    return (item for item in evidence if (item.pointer + "/").startswith(prefix))


def comparable(value: Any) -> str:
    """A value's JSON in a form in which equal values are equal text. An empty member counts as absent."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: plain(member) for key, member in value.items() if member not in (None, "")}
        if isinstance(value, list):
            return [plain(item) for item in value]
        if isinstance(value, float) and value.is_integer():
            return int(value)
        return " ".join(value.split()) if isinstance(value, str) else value

    return unicodedata.normalize("NFC", json.dumps(plain(value), sort_keys=True, ensure_ascii=False))
