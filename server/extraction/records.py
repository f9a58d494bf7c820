"""What an extraction gives for each document, and how it fails."""

from collections.abc import Iterator
from typing import Any, Generic

from pydantic import BaseModel, Field
from typing_extensions import TypeVar

from formwork.grammar.pointers import pointer_of

Value = TypeVar("Value", default=Any)
RecordId = str | int
Keys = tuple[str | int, ...]
"""The keys and indexes that lead to a value."""


class ExtractionError(Exception):
    """The whole run can't start or go on."""


class DocumentError(Exception):
    """One document failed. The message goes into its record, and the run goes on."""


class Passage(BaseModel):
    """A part of the document's text. Offsets count code points from the start of the whole document."""

    start: int
    end: int
    text: str


class FieldEvidence(BaseModel):
    """How sure the model was of one value, and where the document has it."""

    pointer: str
    confidence: float
    span: Passage | None = None
    probabilities: Any = Field(default=None, exclude_if=lambda value: value is None)
    """For an enum or a boolean, each option's probability."""


class Record(BaseModel, Generic[Value]):
    id: RecordId
    value: Value | None = None
    evidence: list[FieldEvidence] = []
    error: str | None = None


def evidence_under(record: Record, keys: Keys) -> Iterator[FieldEvidence]:
    """The evidence for the value at `keys`, or for all the values inside it."""
    prefix = pointer_of(keys) + "/"
    return (item for item in record.evidence if (item.pointer + "/").startswith(prefix))
