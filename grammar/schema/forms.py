"""A schema with its combinators resolved: for each value (`Slot`), its alternatives (`Form`)."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from formwork.grammar.schema.reading.document import Blame
from formwork.grammar.schema.reading.validator import Nodes
from formwork.grammar.schema.reading.values import json_string

MAX_DEPTH = 100
"""The most levels of nesting in a generated document."""
ANYTHING = 0
"""The index of the resolved schema that admits every JSON value."""
LITERALS: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}


@dataclass(eq=False)
class Form:
    """One alternative of a resolved schema, with a single JSON type: null, boolean, number or string.

    Subclasses describe containers, which refer to the schemas of their members by index.
    """

    type: str
    keywords: dict[str, Any] = field(default_factory=dict)
    """The constraints on the value that the mask enforces, in the keywords that llguidance reads."""
    unmasked: list[Blame] = field(default_factory=list)
    """The keywords that the mask can't enforce. The value is validated against them as it closes."""
    rounds: bool = False
    """Whether a number that the mask admits may be out of range once a client has read it as a double."""
    is_quote: bool = False
    """Whether the value is a string that must be copied from the source text."""
    quoted_by: Nodes = ()
    """The subschemas whose `x-quote` says that this string must be copied from the source text."""

    @property
    def is_validated(self) -> bool:
        return bool(self.unmasked) or self.rounds

    @property
    def has_check(self) -> bool:
        """Whether a value of this schema alternative, or its items or keys, needs a check beyond masks."""
        return self.is_validated

    def members(self) -> list[int]:
        return []

    def needed(self) -> list[int]:
        """Returns the schema indexes of the members that this alternative's shortest value must have."""
        return []


@dataclass(eq=False)
class ArrayForm(Form):
    prefix: list[int] = field(default_factory=list)
    rest: int | None = ANYTHING
    fewest: int = 0
    most: int | None = None
    unique: Blame | None = None
    contains: int | None = None
    """The index of the resolved schema of an array's `contains` matches, where the mask counts them."""
    fewest_matches: int = 0
    contained_by: Blame | None = None

    @property
    def has_check(self) -> bool:
        return self.is_validated or self.unique is not None

    def item(self, index: int) -> int | None:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def members(self) -> list[int]:
        return self.prefix if self.rest is None else [*self.prefix, self.rest]

    def needed(self) -> list[int]:
        return self.members()[: self.fewest] + ([] if self.contains is None else [self.contains])


class KeyPattern(NamedTuple):
    mask: str
    node: int
    """The schema graph's node with which the validator tests a key against this pattern."""
    slot: int


@dataclass(eq=False)
class ObjectForm(Form):
    properties: dict[str, int] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)
    patterns: list[KeyPattern] = field(default_factory=list)
    """The patterns for the object's undeclared keys. No key matches two of them."""
    rest: int | None = ANYTHING
    names: Nodes = ()
    """The subschemas that an object's undeclared key must match, where the mask can't enforce them."""
    fewest: int = 0
    most: int | None = None
    counted_by: Blame | None = None
    keys_can_repeat: bool = False
    """Whether the mask lets an object repeat a key, so that a value check must catch that."""

    @property
    def has_check(self) -> bool:
        return self.is_validated or bool(self.names)

    @property
    def is_open(self) -> bool:
        return self.rest is not None or bool(self.patterns)

    def members(self) -> list[int]:
        rest = [] if self.rest is None else [self.rest]
        return [*self.properties.values(), *(pattern.slot for pattern in self.patterns), *rest]

    def needed(self) -> list[int]:
        return [self.properties[key] for key in self.required]


@dataclass(eq=False)
class Slot:
    """The resolved schema of one value in a document: its listed values and its other alternatives."""

    nodes: Nodes
    """The subschemas that all apply to this value."""
    values: list[Any] = field(default_factory=list)
    """The values that the schema lists here, as by `enum` or `const`. All of them are valid."""
    forms: list[Form] = field(default_factory=list)
    obstacle: "Impossible | None" = None
    """The reason why one of this schema's alternatives, or all of them, can match no value."""
    has_checks: bool = False
    """Whether this schema's value, or any value inside it, needs a check beyond the token mask."""

    @property
    def is_listed(self) -> bool:
        return not self.forms

    @property
    def is_possible(self) -> bool:
        return bool(self.values or self.forms)

    @cached_property
    def types(self) -> frozenset[str]:
        """The JSON types of this schema's alternatives. Its `enum` and `const` values don't count."""
        return frozenset(form.type for form in self.forms)

    @cached_property
    def is_closed(self) -> bool:
        """Whether this schema allows only `enum` or `const` values, null and booleans."""
        return self.types <= {"null", "boolean"}

    @cached_property
    def takes_any_string(self) -> bool:
        """Whether this schema allows a string that has no pattern and need not quote the source."""
        return "string" in self.types and not any(f.is_quote or "allOf" in f.keywords for f in self.forms)

    @cached_property
    def lists_containers(self) -> bool:
        return any(isinstance(value, dict | list) for value in self.values)

    @cached_property
    def lists_strings(self) -> bool:
        return any(isinstance(value, str) for value in self.values)

    @cached_property
    def validates_literals(self) -> bool:
        return any(form.is_validated for form in self.forms if form.type in LITERALS)

    @cached_property
    def quotes(self) -> list[Form]:
        """This schema's string alternatives that must quote the source text.

        If there are any, a string here is a passage of the source or a listed value.
        """
        return [form for form in self.forms if form.is_quote]

    @cached_property
    def listed(self) -> tuple[bytes, ...]:
        """The JSON texts of this schema's `enum` and `const` values, and of its null and booleans."""
        values = self.values + [value for form in self.forms for value in LITERALS.get(form.type, ())]
        return tuple(dict.fromkeys(map(json_string, values)))


class Impossible(Exception):
    """Raised when the keywords of a schema's alternative contradict each other, so that no value fits."""

    def __init__(self, blame: Blame, problem: str) -> None:
        super().__init__(blame, problem)
        self.blame = blame
        self.problem = problem
