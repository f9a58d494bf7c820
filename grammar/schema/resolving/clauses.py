"""Flattens the subschemas of one value into a list of clauses, and finds which values they leave possible."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from formwork.grammar.schema.reading import keywords as kw
from formwork.grammar.schema.reading.document import Blame
from formwork.grammar.schema.reading.graph import Graph
from formwork.grammar.schema.reading.validator import Nodes, Validator
from formwork.grammar.schema.reading.values import ALL_KINDS, Kinds, identity, kind_of, kinds_of_types

LOOKAHEAD_DEPTH = 3
"""How many levels of required properties are searched for a contradiction in a schema."""
LISTING = frozenset({"type", "enum", "const", "x-quote"})


@dataclass(frozen=True, eq=False)
class Either:
    """A clause that holds if one of its branches does, as for `anyOf`."""

    blame: Blame
    branches: "list[Clauses]"


@dataclass(frozen=True, eq=False)
class Neither:
    """A schema clause that holds if none of its subschemas matches, apart from the one at index `but`."""

    blame: Blame
    nodes: list[int]
    but: int | None = None


@dataclass(frozen=True)
class Unmasked:
    """A schema clause that leaves a keyword to validation after generation, for some JSON types."""

    blame: Blame
    kinds: Kinds | None = None
    """The JSON types for which the mask doesn't enforce the keyword. None for a union left out whole."""


Clauses = tuple[int | Either | Neither | Unmasked, ...]
"""A conjunction of schema clauses on one value. An integer is a subschema without its combinators."""


class Outline(NamedTuple):
    """An upper bound on what a subschema allows: its possible JSON types and `enum` values."""

    kinds: Kinds
    values: dict[Hashable, Any] | None = None


def atoms_of(clauses: Clauses) -> list[int]:
    return [clause for clause in clauses if isinstance(clause, int)]


class Logic:
    def __init__(self, graph: Graph, spend: Callable[[], None]) -> None:
        self.graph = graph
        self.spend = spend
        # Each is cached for this schema alone.
        self._of_node = cache(self._read_node)
        self._outline_of = cache(self._outline_clause)
        self._satisfiable = cache(self._may_be_satisfiable)
        self.pattern_node = cache(self._add_pattern)
        self._pattern_validator = cache(lambda pattern: Validator(graph, [self.pattern_node(pattern)]))

    def clauses(self, nodes: Iterable[int]) -> Clauses:
        return tuple(dict.fromkeys(clause for node in nodes for clause in self._of_node(node)))

    def never(self, blame: Blame) -> int:
        return self.graph.add({"enum": []}, blame)

    def matches(self, pattern: str, key: str) -> bool:
        return self._pattern_validator(pattern).admits((self.pattern_node(pattern),), key)

    def member(self, atom: int, key: str) -> list[int]:
        """Returns the subschemas that one node of a schema applies to a key's value."""
        node = self.graph.nodes[atom]
        found = [node["properties"][key]] if key in node.get("properties", ()) else []
        found += [
            child for text, child in node.get("patternProperties", {}).items() if self.matches(text, key)
        ]
        return found or ([node["additionalProperties"]] if "additionalProperties" in node else [])

    def outline(self, clauses: Clauses) -> Outline:
        kinds, values = ALL_KINDS, None
        for clause in clauses:
            own = self._outline_of(clause)
            kinds &= own.kinds
            if own.values is not None:
                values = (
                    own.values if values is None else {k: v for k, v in values.items() if k in own.values}
                )
        for clause in clauses:
            if (
                isinstance(clause, Neither)
                and clause.but is None
                and (listed := self._listed(clause.nodes[0]))
            ):
                if listed.values is None:
                    kinds -= listed.kinds
                elif values is not None:
                    values = {key: value for key, value in values.items() if key not in listed.values}
        if values is None:
            return Outline(kinds)
        values = {key: value for key, value in values.items() if kind_of(value) in kinds}
        return Outline(frozenset(map(kind_of, values.values())), values)

    def possible(self, clauses: Clauses, depth: int = LOOKAHEAD_DEPTH) -> Kinds:
        """Returns the kinds of JSON value for which the clauses show no contradiction."""
        self.spend()
        kinds = self.outline(clauses).kinds
        if "object" in kinds and depth:
            atoms = atoms_of(clauses)
            for key in (key for atom in atoms for key in self.graph.nodes[atom].get("required", ())):
                members = tuple(child for atom in atoms for child in self.member(atom, key))
                if not self._satisfiable(members, depth - 1):
                    return kinds - {"object"}
        return kinds

    def _may_be_satisfiable(self, nodes: Nodes, depth: int) -> bool:
        clauses = self.clauses(nodes)
        negated = {
            clause.nodes[0] for clause in clauses if isinstance(clause, Neither) and clause.but is None
        }
        return negated.isdisjoint(nodes) and bool(self.possible(clauses, depth if len(nodes) > 1 else 0))

    def _listed(self, node: int) -> Outline | None:
        """Returns the types and values that a subschema allows, or None if it has other keywords too."""
        clauses = self._of_node(node)
        if all(isinstance(clause, int) and self.graph.nodes[clause].keys() <= LISTING for clause in clauses):
            return self.outline(clauses)
        return None

    def _outline_clause(self, clause: int | Either | Neither | Unmasked) -> Outline:
        if isinstance(clause, Either):
            outlines = [self.outline(branch) for branch in clause.branches]
            kinds = frozenset(kind for outline in outlines for kind in outline.kinds)
            if any(outline.values is None for outline in outlines):
                return Outline(kinds)
            return Outline(kinds, {k: v for outline in outlines for k, v in (outline.values or {}).items()})
        if not isinstance(clause, int):
            return Outline(ALL_KINDS)
        node = self.graph.nodes[clause]
        kinds = kinds_of_types(node["type"]) if "type" in node else node.get("kinds", ALL_KINDS)
        values = {identity(value): value for value in node["enum"]} if "enum" in node else None
        if "const" in node:
            only = identity(node["const"])
            values = {only: node["const"]} if values is None or only in values else {}
        return Outline(kinds, values)

    def _read_node(self, number: int) -> Clauses:
        """Converts a subschema to a conjunction of clauses.

        Its own clause stands where its `properties` do, which orders merged keys.
        """
        node = self.graph.nodes[number]
        own = (number,) if node.keys() - kw.IN_PLACE - {"dependentRequired"} else ()
        ordered: list[int | Either | Neither | Unmasked] = [] if "properties" in node else [*own]
        conditions: list[Either | Neither] = []
        for keyword, value in node.items():
            blame = self.graph.blame(number, keyword)
            if keyword == "properties":
                ordered += own
            elif keyword in kw.REFERENCES:
                ordered += self._of_node(value)
            elif keyword == "allOf" or (keyword in ("anyOf", "oneOf") and len(value) == 1):
                ordered += self.clauses(value)
            elif keyword == "anyOf":
                ordered.append(Either(blame, list(dict.fromkeys(map(self._of_node, value)))))
            elif keyword == "oneOf":
                branches = [
                    (*self._of_node(b), Neither(blame, value, index)) for index, b in enumerate(value)
                ]
                ordered.append(Either(blame, branches))
            else:
                conditions += self._conditions(blame, keyword, node)
        return tuple(dict.fromkeys([*ordered, *conditions]))

    def _conditions(self, blame: Blame, keyword: str, node: dict[str, Any]) -> Iterator[Either | Neither]:
        value = node[keyword]
        if keyword == "not":
            yield Neither(blame, [value])
        elif keyword == "if":
            then, otherwise = (
                self.clauses([node[name]] if name in node else []) for name in ("then", "else")
            )
            yield Either(blame, [(*then, *self._of_node(value)), (*otherwise, Neither(blame, [value]))])
        elif keyword in ("dependencies", "dependentSchemas", "dependentRequired"):
            for key, demand in value.items():
                if isinstance(demand, list):
                    demand = self.graph.add({"required": demand}, blame)
                absent = self.graph.add({"properties": {key: self.never(blame)}}, blame)
                present = self.graph.add({"type": ["object"], "required": [key]}, blame)
                yield Either(blame, [(absent,), (present, *self._of_node(demand))])

    def _add_pattern(self, pattern: str) -> int:
        """Adds a subschema that tests object keys against a pattern, and returns its node number.

        Its errors point at the first keyword with that pattern.
        """
        blame = next(
            self.graph.blame(number, "pattern" if node.get("pattern") == pattern else "patternProperties")
            for number, node in enumerate(self.graph.nodes)
            if node.get("pattern") == pattern or pattern in node.get("patternProperties", ())
        )
        return self.graph.add({"pattern": pattern}, blame)
