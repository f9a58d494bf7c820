"""Expands a schema's unions, conditionals and negations into alternatives that a token mask can enforce.

Where that would take too many, the keyword is marked `Unmasked`, and the alternative admits more.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

from formwork.grammar.schema.reading import keywords as kw
from formwork.grammar.schema.reading.document import Blame
from formwork.grammar.schema.reading.graph import Node
from formwork.grammar.schema.reading.validator import Nodes
from formwork.grammar.schema.reading.values import ALL_KINDS, NUMBERS, Kinds
from formwork.grammar.schema.resolving.clauses import Clauses, Either, Logic, Neither, Unmasked, atoms_of

MAX_PRODUCT = 32
"""The most alternatives that combining a schema's unions may give. A single union can have any number."""
MAX_WAYS_TO_DIFFER = 4
MAX_EXCLUDED_CHARACTERS = 500

_OPPOSITES = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}
_GROUPS = {"number": NUMBERS} | {kind: frozenset({kind}) for kind in sorted(ALL_KINDS - NUMBERS)}


class Alternatives:
    def __init__(self, logic: Logic, thorough: bool) -> None:
        """Prepares to expand a schema's unions into alternatives.

        Unless `thorough`, none are multiplied and nothing is negated.
        """
        self._thorough = thorough
        self._logic = logic
        self._graph = logic.graph
        self._of_rival = cache(lambda node: self._choose(logic.clauses([node])))
        self._chosen: dict[tuple[Clauses, Either], list[Clauses]] = {}

    def of(self, nodes: Nodes) -> list[Clauses]:
        """Expands the subschemas of a value into alternatives, each a list of clauses that all hold.

        One whose values are listed keeps its `Neither` clauses, since the validator sifts those values.
        """
        chosen = self._choose(self._logic.clauses(nodes))
        return [settled for clauses in chosen for settled in self._exclude(clauses)]

    def _choose(self, clauses: Clauses, among: Clauses | None = None) -> list[Clauses]:
        """Multiplies out the unions among a schema's clauses (or those in `among`) into alternatives."""
        results = [clauses]
        for either in clauses if among is None else among:
            if isinstance(either, Either):
                grown = list(dict.fromkeys(new for old in results for new in self._branch(old, either)))
                if len(results) > 1 and len(grown) > max(MAX_PRODUCT * self._thorough, len(results)):
                    grown = [_splice(old, either, (Unmasked(either.blame),)) for old in results]
                results = grown
        return results

    def _branch(self, clauses: Clauses, either: Either) -> list[Clauses]:
        if either not in clauses:
            return [clauses]
        if (clauses, either) not in self._chosen:
            spliced = ((_splice(clauses, either, branch), branch) for branch in either.branches)
            self._chosen[clauses, either] = [
                chosen
                for new, branch in spliced
                if self._logic.possible(new)
                for chosen in self._choose(new, branch)
            ]
        return self._chosen[clauses, either]

    def _exclude(self, clauses: Clauses) -> list[Clauses]:
        if self._logic.outline(clauses).values is not None:
            return [clauses]
        results: list[Clauses] = [tuple(clause for clause in clauses if not isinstance(clause, Neither))]
        for neither in (clause for clause in clauses if isinstance(clause, Neither)):
            rivals = (node for index, node in enumerate(neither.nodes) if index != neither.but)
            for rival in (rival for node in rivals for rival in self._of_rival(node)):
                roomy = len(results) <= MAX_PRODUCT // MAX_WAYS_TO_DIFFER
                results = [new for old in results for new in self._avoid(old, rival, neither.blame, roomy)]
        return results

    def _avoid(self, clauses: Clauses, rival: Clauses, blame: Blame, roomy: bool) -> Iterator[Clauses]:
        """Yields the alternatives that satisfy `clauses` and don't match the subschema `rival`."""
        checked = {
            kind for clause in clauses if isinstance(clause, Unmasked) for kind in clause.kinds or ALL_KINDS
        }
        overlap = self._logic.possible(clauses + rival) - checked if checked != ALL_KINDS else frozenset()
        remaining, unmasked = ALL_KINDS, frozenset[str]()
        for group, members in _GROUPS.items():
            if kinds := overlap & members:
                ways = self._ways_to_differ(clauses, rival, group, kinds, blame) if self._thorough else None
                if ways is None or len(ways) > (MAX_WAYS_TO_DIFFER if roomy else 1):
                    unmasked |= kinds
                else:
                    remaining -= kinds
                    yield from ways
        if remaining != ALL_KINDS:
            clauses += (self._graph.add({"kinds": remaining}, blame),)
        if not overlap or self._logic.possible(clauses):
            yield (*clauses, Unmasked(blame, unmasked)) if unmasked else clauses

    def _ways_to_differ(
        self, clauses: Clauses, rival: Clauses, group: str, kinds: Kinds, blame: Blame
    ) -> list[Clauses] | None:
        """Lists the ways for a value to satisfy `clauses` but break a keyword of the subschema `rival`.

        None if a mask can't express that.
        """
        atoms = atoms_of(rival)
        if len(atoms) < len(rival):
            return None
        demands = [item for atom in atoms for item in self._graph.nodes[atom].items()]
        demands = [(keyword, value) for keyword, value in demands if keyword in kw.BY_TYPE.get(group, ())]
        values = self._logic.outline(rival).values
        if values is None:
            opposites = [self._opposites(keyword, value, blame) for keyword, value in demands]
        else:
            opposites = [None if demands else _other_values(group, list(values.values()))]
        if None in opposites:
            return None
        nodes = [
            self._graph.add(node | {"kinds": kinds}, blame) for found in opposites for node in found or ()
        ]
        return [(*clauses, node) for node in nodes if self._logic.possible((*clauses, node))]

    def _opposites(self, keyword: str, value: Any, blame: Blame) -> list[Node] | None:
        if keyword in _OPPOSITES:
            return [{_OPPOSITES[keyword]: value}]
        if keyword in ("minLength", "minItems"):
            return [{keyword.replace("min", "max"): value - 1}] if value else []
        if keyword in ("maxLength", "maxItems"):
            return [{keyword.replace("max", "min"): value + 1}]
        if keyword == "required":
            return [{"properties": {key: self._logic.never(blame)}} for key in value]
        if keyword == "properties":
            return [
                {"required": [key], "properties": {key: self._graph.add({"not": child}, blame)}}
                for key, child in value.items()
            ]
        return None


def _other_values(group: str, values: list[Any]) -> list[Node] | None:
    if group == "null":
        return []
    if group == "boolean":
        return [{"enum": [flag]} for flag in (True, False) if not any(value is flag for value in values)]
    strings = [value for value in values if isinstance(value, str)]
    if group == "string" and sum(map(len, strings)) <= MAX_EXCLUDED_CHARACTERS:
        return [{"except": strings}]
    return None


def _splice(clauses: Clauses, either: Either, branch: Clauses) -> Clauses:
    if either not in clauses:
        return clauses
    index = clauses.index(either)
    return tuple(dict.fromkeys(clauses[:index] + branch + clauses[index + 1 :]))
