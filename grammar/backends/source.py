"""A grammar as an engine takes it."""

from dataclasses import dataclass
from typing import Literal

EngineName = Literal["xgrammar", "llguidance"]

MAX_FORCED_BYTES = 1024


@dataclass(frozen=True)
class Source:
    engine: EngineName
    form: Literal["json_schema", "lark", "ebnf"]
    """Both backends take a JSON schema. Lark is for llguidance, and EBNF for xgrammar."""
    text: str
