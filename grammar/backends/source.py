"""A grammar as a backend takes it."""

from dataclasses import dataclass
from typing import Literal

BackendName = Literal["xgrammar", "llguidance"]

MAX_FORCED_BYTES = 1024


@dataclass(frozen=True)
class Source:
    backend: BackendName
    form: Literal["json_schema", "lark", "ebnf"]
    """Both backends take a JSON schema. Lark is for llguidance, and EBNF for xgrammar."""
    text: str
