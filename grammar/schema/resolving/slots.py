"""Turns a schema's graph into resolved schemas (`Slot`), one for each set of subschemas on one value."""

from collections.abc import Iterable
from typing import Any

from formwork.grammar.constraints import JsonSchema
from formwork.grammar.schema.forms import Form, Impossible, Slot
from formwork.grammar.schema.reading.validator import Nodes, Validator
from formwork.grammar.schema.reading.values import NUMBERS, Kinds
from formwork.grammar.schema.resolving.alternatives import Alternatives
from formwork.grammar.schema.resolving.clauses import LISTING, Clauses, Logic, atoms_of
from formwork.grammar.schema.resolving.containers import Containers
from formwork.grammar.schema.resolving.merge import Merge
from formwork.grammar.schema.resolving.scalars import MAX_EXACT, number_form, string_form

MAX_LISTED_CHARACTERS = 20_000
_ORDER = ("object", "array", "string", "number", "boolean", "null")


class SlotBuilder:
    def __init__(self, logic: Logic, constraint: JsonSchema, thorough: bool) -> None:
        self._logic = logic
        self._graph = logic.graph
        self._alternatives = Alternatives(logic, thorough)
        self._containers = Containers(logic, self._number, constraint)
        self._quote = constraint.quote
        self._numbers: dict[Nodes, int] = {}
        self._slots: list[Slot] = []

    def build(self) -> tuple[list[Slot], int]:
        """Resolves every subschema that the root reaches, and returns them with the root's index."""
        self._number([])
        root = self._number([0])
        # Filling a slot appends those of its members.
        for slot in self._slots:
            self._fill(slot)
        return self._slots, root

    def _number(self, nodes: Iterable[int]) -> int:
        self._logic.spend()
        key = tuple(node for node in dict.fromkeys(nodes) if self._graph.nodes[node])
        if key not in self._numbers:
            self._numbers[key] = len(self._slots)
            self._slots.append(Slot(key))
        return self._numbers[key]

    def _fill(self, slot: Slot) -> None:
        listed: dict[Any, Any] = {}
        needs_sifting = False
        forms: dict[str, Form] = {}
        for clauses in self._alternatives.of(slot.nodes):
            kinds, values = self._logic.outline(clauses)
            if values is not None:
                listed |= values
                needs_sifting |= not self._only_lists(clauses)
                continue
            merge = Merge(self._graph, clauses)
            for name in _ORDER:
                try:
                    if own := kinds & (NUMBERS if name == "number" else {name}):
                        form = self._form(name, merge, own)
                        forms.setdefault(repr(form), form)
                except Impossible as obstacle:
                    slot.obstacle = slot.obstacle or obstacle
        slot.forms = list(forms.values())
        slot.values = list(listed.values())
        if needs_sifting and listed:
            validator = Validator(self._graph, slot.nodes)
            slot.values = [value for value in slot.values if validator.admits(slot.nodes, value)]
        if not slot.values and not slot.forms:
            slot.obstacle = slot.obstacle or self._contradiction(slot.nodes)
        if any(map(_is_too_large, slot.values)):
            blame = self._graph.blame(
                slot.nodes[0], "const" if "const" in self._graph.nodes[slot.nodes[0]] else "enum"
            )
            raise blame.refusal(
                f"lists an integer beyond 2^53, or a string over {MAX_LISTED_CHARACTERS:,} characters. "
                "The masks can't hold it: use a shorter value."
            )

    def _form(self, name: str, merge: Merge, kinds: Kinds) -> Form:
        if name == "object":
            return self._containers.object_form(merge)
        if name == "array":
            return self._containers.array_form(merge)
        if name == "string":
            return string_form(merge, self._quote)
        if name == "number":
            return number_form(merge, kinds)
        return Form(name, {"type": name}, merge.unmasked(kinds))

    def _only_lists(self, clauses: Clauses) -> bool:
        atoms = atoms_of(clauses)
        return len(atoms) == len(clauses) and all(self._graph.nodes[atom].keys() <= LISTING for atom in atoms)

    def _contradiction(self, nodes: Nodes) -> Impossible:
        """Finds the keyword to name in the error when some subschemas together admit no value."""
        clauses = self._logic.clauses(nodes)
        counts = range(1, len(clauses) + 1)
        culprit = next((clauses[n - 1] for n in counts if not self._logic.outline(clauses[:n]).kinds), None)
        if culprit is None:
            culprit = next(
                (clause for clause in reversed(clauses) if not isinstance(clause, int)), clauses[-1]
            )
        if not isinstance(culprit, int):
            return Impossible(culprit.blame, "can't be met together with the keywords beside it")
        node = self._graph.nodes[culprit]
        blame = self._graph.blame(culprit, next((k for k in ("enum", "const", "type") if k in node), None))
        if node.get("enum") == []:
            return Impossible(blame, "allows no value")
        return Impossible(blame, "allows no value that the other keywords allow")


def _is_too_large(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_too_large, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return len(value) > MAX_LISTED_CHARACTERS
    return isinstance(value, int) and abs(value) > MAX_EXACT
