"""A schema with its combinators resolved: for each place in a document, the forms a value may take."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from formwork.grammar.schema.reading.document import Blame
from formwork.grammar.schema.reading.validator import Nodes
from formwork.grammar.schema.reading.values import json_string

MAX_DEPTH = 100
"""The most levels of nesting in a generated document."""
ANYTHING = 0
"""The number of the slot that admits every JSON value."""


@dataclass(eq=False)
class Form:
    """One shape that a value may take: here a null, boolean, number or string.

    Subclasses describe containers, which refer to the slots of their members by number.
    """

    type: str
    keywords: dict[str, Any] = field(default_factory=dict)
    """The constraints on the value that the mask enforces, in the keywords that llguidance reads."""
    unmasked: list[Blame] = field(default_factory=list)
    """The keywords that the mask can't enforce. The value is validated against them as it closes."""
    rounds: bool = False
    """Whether a number that the mask admits may be out of range once a client has read it as a double."""
    is_quote: bool = False
    """Whether the value is a string that must be a passage of the source."""
    quoted_by: Nodes = ()
    """The subschemas whose `x-quote` makes this string a quote."""

    @property
    def is_validated(self) -> bool:
        return bool(self.unmasked) or self.rounds

    @property
    def has_check(self) -> bool:
        """Whether a value of this form, or its items or keys, must be checked beyond the mask."""
        return self.is_validated

    def members(self) -> list[int]:
        return []

    def needed(self) -> list[int]:
        """Returns the slots of the members that the shortest value of this form must have."""
        return []


@dataclass(eq=False)
class ArrayForm(Form):
    prefix: list[int] = field(default_factory=list)
    rest: int | None = ANYTHING
    fewest: int = 0
    most: int | None = None
    unique: Blame | None = None
    contains: int | None = None
    """The slot of an array's items that meet the keyword `contains`, where the mask counts those."""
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
    """The number of a graph node that matches the same keys as this pattern, for the validator."""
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
    """Whether the mask admits some key twice, which leaves that to a value check."""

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
    nodes: Nodes
    """The subschemas that apply to a value in this slot."""
    values: list[Any] = field(default_factory=list)
    """The values that the schema lists for this slot, as by `enum`. All of them are valid."""
    forms: list[Form] = field(default_factory=list)
    obstacle: "Impossible | None" = None
    """The reason why a form, or every value, is impossible in this slot."""
    has_checks: bool = False
    """Whether a value in this slot, or any value inside it, needs a check beyond the mask."""

    @property
    def is_listed(self) -> bool:
        return not self.forms

    @property
    def is_possible(self) -> bool:
        return bool(self.values or self.forms)

    @cached_property
    def types(self) -> frozenset[str]:
        """Returns the JSON types of the slot's forms. Its listed values don't count."""
        return frozenset(form.type for form in self.forms)

    @cached_property
    def is_closed(self) -> bool:
        """Whether the slot allows only its listed values."""
        return self.types <= {"null", "boolean"}

    @cached_property
    def takes_any_string(self) -> bool:
        """Whether the mask holds a string here to no pattern and no source."""
        return "string" in self.types and not any(f.is_quote or "allOf" in f.keywords for f in self.forms)

    @cached_property
    def lists_containers(self) -> bool:
        return any(isinstance(value, dict | list) for value in self.values)

    @cached_property
    def lists_strings(self) -> bool:
        return any(isinstance(value, str) for value in self.values)

    @cached_property
    def validates_literals(self) -> bool:
        return any(form.is_validated for form in self.forms if form.type in ("null", "boolean"))

    @cached_property
    def quotes(self) -> list[Form]:
        """Returns the slot's quote forms. If there are any, a string here is a passage or a listed value."""
        return [form for form in self.forms if form.is_quote]

    @cached_property
    def listed(self) -> tuple[bytes, ...]:
        """The JSON texts of the listed values, with `null`, `true` and `false` where they may stand."""
        literals: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
        values = self.values + [value for form in self.forms for value in literals.get(form.type, ())]
        return tuple(dict.fromkeys(map(json_string, values)))


class Impossible(Exception):
    """Raised when the keywords of a form contradict each other, so that no value can take it."""

    def __init__(self, blame: Blame, problem: str) -> None:
        super().__init__(blame, problem)
        self.blame = blame
        self.problem = problem
