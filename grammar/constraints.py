"""The kinds of constraint on a reply, as plain, hashable data. Each is its own cache key."""

import re
from dataclasses import dataclass
from typing import Literal

Whitespace = Literal["auto", "compact", "indent"]
KeyOrder = Literal["auto", "declared", "any"]
"""The order in which an object's keys may come. `auto` fixes only the order of the required ones."""
NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
"""The arguments' schema of a tool that declares none: an empty object."""


@dataclass(frozen=True)
class JsonSchema:
    text: str
    """The schema as JSON text, which keeps the declared order of its keys."""
    strict: bool = False
    """Whether to forbid extra keys in each object that has `properties` and is silent on others."""
    whitespace: Whitespace = "auto"
    key_order: KeyOrder = "auto"
    quote: bool = False
    """Whether free strings must be quotes: text copied from the request's source.

    A string is free if it has no `enum`, `const`, `format`, `pattern` or `"x-quote": false`.
    """
    open_if_empty: bool = False
    """Whether an object with empty `properties` still allows any key under `strict`."""


@dataclass(frozen=True)
class Regex:
    pattern: str


@dataclass(frozen=True)
class Choice:
    options: tuple[str, ...]


@dataclass(frozen=True)
class Ebnf:
    """A grammar in EBNF or GBNF, starting at the rule `root`."""

    text: str


@dataclass(frozen=True)
class Lark:
    """A grammar in llguidance's dialect of Lark, starting at the rule `start`."""

    text: str


def grammar_constraint(text: str) -> Ebnf | Lark:
    """Wraps a grammar's text as `Ebnf` or `Lark`, by whether its first rule has `::=` or `:`."""
    first_rule = re.search(
        r"^[ \t]*[?!]?[\w.-]+(?:\[[^\]\n]{0,200}\])?\s*(::=|:)", text.lstrip("\ufeff"), re.MULTILINE
    )
    return Lark(text) if first_rule and first_rule[1] == ":" else Ebnf(text)


@dataclass(frozen=True)
class Dfa:
    """An automaton over token ids."""

    start: int
    accept: frozenset[int]
    transitions: tuple[tuple[int, int, int], ...]
    """The automaton's transitions, each as (state, token id, next state)."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: str
    """The arguments' schema as JSON text. Its objects are closed as under `JsonSchema.strict`."""
    strict: bool = False
    """Whether to forbid extra keys even in an object whose `properties` is empty."""
    grammar: Regex | Lark | None = None
    """A custom tool's grammar, which holds for the value of its one parameter, `input`."""


@dataclass(frozen=True)
class ToolCalls:
    """A constraint that allows calls to `tools` or, unless a call is `required`, an answer."""

    tools: tuple[Tool, ...]
    format: str
    """How the model writes a call: a name from `grammar.tools.formats`."""
    required: bool = False
    parallel: bool = True
    answer: JsonSchema | None = None
    """The JSON schema of an answer that is given in place of tool calls.

    Without it, an answer is free text.
    """
    key_order: KeyOrder = "auto"
    quote: bool = False
    """Whether the tools' string arguments must be copied from the source, as with `JsonSchema.quote`."""


Constraint = JsonSchema | Regex | Choice | Ebnf | Lark | Dfa | ToolCalls
