"""Splits a JSON schema into what token masks enforce, on which backend, and what is left to value checks."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from formwork.grammar.backends import Backends, Source, try_source
from formwork.grammar.backends.source import BackendName
from formwork.grammar.constraints import JsonSchema, KeyOrder, Whitespace
from formwork.grammar.errors import ConstraintRefused, ConstraintUnmet
from formwork.grammar.schema.forms import ArrayForm, Form, ObjectForm, Slot
from formwork.grammar.schema.key_order import KeyTracker, is_reordered
from formwork.grammar.schema.lark import LarkWriter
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
"""The largest `minLength` with which a schema may be compiled without a worker process."""
THOROUGH_STEPS_A_NODE = 10
MAX_STEPS = 200_000
_NUMERIC = {"const", *BY_TYPE["number"]}


@dataclass(frozen=True)
class Plan:
    """An analysed JSON schema: its grammar and its value checks. It is plain data, to cross processes."""

    graph: Graph
    slots: list[Slot]
    root: int
    mask: dict[str, Any]
    """The schema that either backend builds masks from, with keys in their declared order.

    Its whitespace is free under every layout, which the checker enforces. Without whitespace, a small schema
    could force a text so long that a backend never finishes finding it.
    """
    rules: str | None
    """A Lark grammar that takes the place of `mask`, where keys can move or an array has `contains`."""
    backend: BackendName
    whitespace: Whitespace
    key_order: KeyOrder
    max_digits: int
    checked_on_close: tuple[str, ...]

    def source(self, backend: BackendName | None = None) -> Source:
        if self.rules:
            return Source("llguidance", "lark", self.rules)
        return Source(backend or self.backend, "json_schema", json.dumps(self.mask))

    def lark(self) -> str:
        """Returns the schema's grammar as the body of a rule, for use in a larger Lark grammar."""
        return f"%lark {{\n{self.rules}\n}}" if self.rules else f"%json {json.dumps(self.mask)}"

    def validator(self, is_vetted: bool = True) -> Validator:
        forms = [form for slot in self.slots for form in slot.forms if isinstance(form, ObjectForm)]
        roots = {0, *(node for slot in self.slots if _is_validated(slot) for node in slot.nodes)}
        roots.update(node for form in forms for node in (*form.names, *(each.node for each in form.patterns)))
        return Validator(self.graph, roots, is_vetted)


class _OverBudget(Exception):
    pass


def plan_schema(constraint: JsonSchema, backends: Backends) -> Plan:
    """Analyses a schema, in a worker process if it could be costly. The plan is then safe to compile here."""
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
    plan.validator(is_vetted=False)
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
    """Resolves a schema's references and combinators into each value's alternatives.

    A schema that grows far past its own size is redone with more left to value checks.
    """
    graph = read_graph(constraint.text, constraint.quote, _Budget(MAX_STEPS if in_worker else HARMLESS_STEPS))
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
    _refuse_idle_quotes(graph, forms)
    for form in forms:
        if isinstance(form, ObjectForm):
            tracker = KeyTracker(form, constraint.key_order, list(form.properties))
            form.keys_can_repeat = form.is_open or bool(tracker.unflagged)
    rules = None
    if any(_needs_lark(form, constraint.key_order) for form in forms):
        start, lines = LarkWriter(slots, constraint.key_order).rules(root)
        rules = "\n".join([f"start: {start}", *lines])
    return Plan(
        graph,
        slots,
        root,
        mask_schema(slots, root),
        rules,
        "xgrammar" if not rules and suits_xgrammar(slots, root) else "llguidance",
        constraint.whitespace,
        constraint.key_order,
        _digits_needed(graph),
        tuple(sorted({blame.pointer for form in forms for blame in _checked(graph, form)})),
    )


def _needs_lark(form: Form, key_order: KeyOrder) -> bool:
    if isinstance(form, ObjectForm):
        return is_reordered(form, key_order)
    return isinstance(form, ArrayForm) and form.contains is not None


def _is_validated(slot: Slot) -> bool:
    """Whether a resolved schema's values may need the validator: for a check, or to try a quote or date."""
    return slot.has_checks or any(form.type == "string" and len(form.keywords) > 1 for form in slot.forms)


def _refuse_idle_quotes(graph: Graph, forms: list[Form]) -> None:
    enforced = {node for form in forms for node in form.quoted_by}
    for number, node in enumerate(graph.nodes):
        if node.get("x-quote") and number not in enforced:
            raise graph.blame(number, "x-quote").refusal(
                "applies to no string that the model writes freely. Put it on a string without `enum` or "
                "`const`, outside `not`, `contains`, `propertyNames` and unions that need a value check."
            )


def _is_risky(graph: Graph) -> bool:
    """Whether a schema has keywords, such as `pattern`, that can compile to very large automata."""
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
    counting: list[tuple[ArrayForm, int, Blame]] = []
    pending = []
    for number, slot in enumerate(slots):
        for form in slot.forms:
            if form.has_check:
                pending.append(number)
            for member in {*form.members(), *form.needed()}:
                holders.setdefault(member, []).append(number)
            if isinstance(form, ArrayForm) and form.contains is not None and form.contained_by:
                counting.append((form, form.contains, form.contained_by))
    while pending:
        number = pending.pop()
        slots[number].has_checks = True
        pending += holders.pop(number, [])
    for form, match, blame in counting:
        # The mask counts an item as a match without running the match's own checks.
        if slots[match].has_checks:
            form.unmasked.append(blame)


def _digits_needed(graph: Graph) -> int:
    """Returns the most digits in a row that a reply may have: more if the schema's own numbers are long."""
    longest = 0.0
    for node in graph.nodes:
        for value in (*node.get("enum", ()), *(node.get(name) for name in _NUMERIC if name in node)):
            if isinstance(value, int | float) and value and abs(value) < math.inf:
                longest = max(longest, abs(math.log10(abs(value))))
    return MAX_DIGITS if longest < MAX_DIGITS - 2 else 16 * MAX_DIGITS
