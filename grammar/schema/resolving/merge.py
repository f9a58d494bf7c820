"""Reads the keywords of several subschemas that apply to one value, as if they were one schema."""

from typing import Any

from formwork.grammar.schema.forms import Impossible
from formwork.grammar.schema.reading.document import Blame
from formwork.grammar.schema.reading.graph import Graph
from formwork.grammar.schema.reading.values import Kinds
from formwork.grammar.schema.resolving.clauses import Clauses, Unmasked, atoms_of


class Merge:
    def __init__(self, graph: Graph, clauses: Clauses) -> None:
        self.graph = graph
        self.clauses = clauses
        self.atoms = atoms_of(clauses)
        self.unmasked_union = any(isinstance(clause, Unmasked) and clause.kinds is None for clause in clauses)

    def each(self, keyword: str) -> list[tuple[int, Any]]:
        """Returns each of the merged subschemas that has a keyword, with the keyword's value."""
        nodes = self.graph.nodes
        return [(atom, nodes[atom][keyword]) for atom in self.atoms if keyword in nodes[atom]]

    def values(self, keyword: str) -> list[Any]:
        return [value for _, value in self.each(keyword)]

    def blames(self, *keywords: str) -> list[Blame]:
        return [self.graph.blame(atom, keyword) for keyword in keywords for atom, _ in self.each(keyword)]

    def unmasked(self, kinds: Kinds | set[str]) -> list[Blame]:
        marks = (clause for clause in self.clauses if isinstance(clause, Unmasked))
        return [mark.blame for mark in marks if mark.kinds is None or mark.kinds & kinds]

    def limits(self, noun: str) -> tuple[int, int | None]:
        """Returns the tightest minimum and maximum that some subschemas set on a length or a count."""
        fewest, most = max(self.values(f"min{noun}"), default=0), min(self.values(f"max{noun}"), default=None)
        if most is not None and fewest > most:
            raise Impossible(self.blames(f"min{noun}")[0], f"is more than `max{noun}`")
        return fewest, most
