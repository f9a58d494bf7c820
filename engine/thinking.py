"""The thinking that a model may write before its answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thinking:
    """The prompt ends inside a thinking block, which the text `end` closes."""

    end: str
    budget: int | None = None
    gap: str = ""
    """The whitespace that the model expects after `end`. It is supplied where a constraint would mask it."""
