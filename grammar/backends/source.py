"""The source text of a grammar, in a form that a backend compiles."""

from dataclasses import dataclass
from typing import Literal

BackendName = Literal["xgrammar", "llguidance"]

MAX_FORCED_BYTES = 1024


@dataclass(frozen=True)
class Source:
    backend: BackendName
    form: Literal["json_schema", "lark", "ebnf"]
    """The notation of the source. Both backends take a JSON schema, llguidance Lark, and xgrammar EBNF."""
    text: str
