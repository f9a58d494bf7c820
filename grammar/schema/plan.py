"""A schema analysed: what goes into the mask, on which backend, and what is left to value checks."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from formwork.grammar.backends import Backends, Source, try_source
from formwork.grammar.backends.source import BackendName
from formwork.grammar.constraints import JsonSchema, Whitespace
from formwork.grammar.errors import ConstraintRefused, ConstraintUnmet
from formwork.grammar.schema.forms import ArrayForm, Form, ObjectForm, Slot
from formwork.grammar.schema.mask import mask_schema, suits_xgrammar, used_slots
from formwork.grammar.schema.reading.document import Blame
from formwork.grammar.schema.reading.graph import Graph, read_graph
from formwork.grammar.schema.reading.keywords import BY_TYPE
from formwork.grammar.schema.reading.validator import Validator
from formwork.grammar.schema.resolving.clauses import Logic
from formwork.grammar.schema.resolving.pruning import prune
from formwork.grammar.schema.resolving.slots import SlotBuilder

MAX_DIGITS = 25
HARMLESS_CHARACTERS = 20_000
HARMLESS_STEPS = 1_500
HARMLESS_FORMATS = 16
HARMLESS_MIN_LENGTH = 100
"""A schema within all these, and with no risky keyword, needs no process that can be killed."""
THOROUGH_STEPS_A_NODE = 10
MAX_STEPS = 200_000
_NUMERIC = {"const", *BY_TYPE["number"]}


@dataclass(frozen=True)
class Plan:
    """Plain data, so that a worker can make it."""

    graph: Graph
    slots: list[Slot]
    root: int
    mask: dict[str, Any]
    """A schema for either backend. Its whitespace is free under every layout, which the watcher enforces.

    Without whitespace, a small schema could force a text so long that a backend never finishes finding it.
    """
    backend: BackendName
    whitespace: Whitespace
    max_digits: int
    checked_on_close: tuple[str, ...]
    needs_scanner: bool
    """Whether there is a value to check, or an object in which a key could repeat."""

    def source(self, backend: BackendName | None = None) -> Source:
        return Source(backend or self.backend, "json_schema", json.dumps(self.mask))

    def validator(self) -> Validator:
        forms = [form for slot in self.slots for form in slot.forms if isinstance(form, ObjectForm)]
        roots = {0, *(node for slot in self.slots if slot.has_checks or slot.values for node in slot.nodes)}
        roots.update(node for form in forms for node in (*form.names, *(each.node for each in form.patterns)))
        return Validator(self.graph, roots)


class _OverBudget(Exception):
    pass


def plan_schema(constraint: JsonSchema, backends: Backends) -> Plan:
    """Blocks. What the plan holds is then safe to compile in this process."""
    if len(constraint.text) <= HARMLESS_CHARACTERS:
        try:
            return _plan(constraint, in_worker=False)
        except _OverBudget:
            pass
    return backends.workers.call(_plan_and_vet, constraint)


def _plan_and_vet(constraint: JsonSchema) -> Plan:
    try:
        plan = _plan(constraint, in_worker=True)
    except _OverBudget:
        raise Blame("").refusal(
            "has too many subschemas, or combinations of them. Use fewer unions."
        ) from None
    plan.validator()
    try:
        try_source(plan.source("llguidance"))
    except ConstraintRefused as error:
        raise Blame("").refusal(f"is too large for the masks. Make it smaller. {error}") from None
    return plan


class _Budget:
    def __init__(self, steps: int) -> None:
        self._steps = steps

    def __call__(self) -> None:
        self._steps -= 1
        if self._steps < 0:
            raise _OverBudget


def _resolve(constraint: JsonSchema, in_worker: bool) -> tuple[Graph, list[Slot], int]:
    """A schema that multiplies out to far more than its own size is done again, with more value checks."""
    graph = read_graph(constraint.text, _Budget(MAX_STEPS if in_worker else HARMLESS_STEPS))
    if not in_worker and _is_risky(graph):
        raise _OverBudget
    steps = HARMLESS_STEPS + (THOROUGH_STEPS_A_NODE * len(graph.nodes) + HARMLESS_STEPS) * in_worker
    try:
        return graph, *SlotBuilder(Logic(graph, _Budget(steps)), constraint, thorough=True).build()
    except _OverBudget:
        if not in_worker:
            raise
    return graph, *SlotBuilder(Logic(graph, _Budget(MAX_STEPS)), constraint, thorough=False).build()


def _plan(constraint: JsonSchema, in_worker: bool) -> Plan:
    try:
        graph, slots, root = _resolve(constraint, in_worker)
    except RecursionError:
        raise Blame("").refusal("is nested too deeply. Flatten it.") from None
    except ConstraintUnmet as error:
        raise ConstraintRefused(str(error), "") from None
    prune(graph, slots, root)
    _mark_checks(slots)
    used = [slots[number] for number in used_slots(slots, root)]
    forms = [form for slot in used for form in slot.forms]
    return Plan(
        graph,
        slots,
        root,
        mask_schema(slots, root) | {"x-guidance": {"json_allow_general_unicode_escapes": True}},
        "xgrammar" if suits_xgrammar(slots, root) else "llguidance",
        constraint.whitespace,
        _digits_needed(graph),
        tuple(sorted({blame.pointer for form in forms for blame in _checked(graph, form)})),
        slots[root].has_checks or any(isinstance(form, ObjectForm) and form.is_open for form in forms),
    )


def _is_risky(graph: Graph) -> bool:
    """Whether a few characters of the schema could make large automata."""
    return sum("format" in node for node in graph.nodes) > HARMLESS_FORMATS or any(
        "pattern" in node
        or "patternProperties" in node
        or node.get("multipleOf", 1) != 1
        or node.get("minLength", 0) > HARMLESS_MIN_LENGTH
        for node in graph.nodes
    )


def _checked(graph: Graph, form: Form) -> Iterator[Blame]:
    yield from form.unmasked
    if isinstance(form, ArrayForm) and form.unique:
        yield form.unique
    if isinstance(form, ObjectForm):
        yield from map(graph.blame, form.names)


def _mark_checks(slots: list[Slot]) -> None:
    holders: dict[int, list[int]] = {}
    pending = []
    for number, slot in enumerate(slots):
        for form in slot.forms:
            if form.has_check:
                pending.append(number)
            for member in form.members():
                holders.setdefault(member, []).append(number)
    while pending:
        number = pending.pop()
        slots[number].has_checks = True
        pending += holders.pop(number, [])


def _digits_needed(graph: Graph) -> int:
    """The usual bound on a run of digits, or a multiple of it where the schema's own numbers are long."""
    longest = 0.0
    for node in graph.nodes:
        for value in (*node.get("enum", ()), *(node.get(name) for name in _NUMERIC if name in node)):
            if isinstance(value, int | float) and value and abs(value) < math.inf:
                longest = max(longest, abs(math.log10(abs(value))))
    return MAX_DIGITS if longest < MAX_DIGITS - 2 else 16 * MAX_DIGITS
