"""Removes a schema's alternatives that no finite value satisfies, so that a mask never leads into one."""

import math

from formwork.grammar.schema.forms import MAX_DEPTH, ArrayForm, Form, Impossible, ObjectForm, Slot
from formwork.grammar.schema.reading.document import Blame
from formwork.grammar.schema.reading.graph import Graph


def prune(graph: Graph, slots: list[Slot], root: int) -> None:
    """Removes the unsatisfiable alternatives from a resolved schema.

    Raises `ConstraintRefused` if the root has none left.
    """
    while True:
        depths = _least_depths(slots)
        if depths[root] > MAX_DEPTH:
            obstacle = _explain(graph, slots, depths, root)
            raise obstacle.blame.refusal(
                f"{obstacle.problem}, so no document can be valid. Loosen it, or make that value optional."
            )
        alive = [depth <= MAX_DEPTH for depth in depths]
        # Trimming can show that a count is out of reach, which may take other forms with it.
        lost = [_trim(slot, slots, alive) for slot, lives in zip(slots, alive, strict=True) if lives]
        if not any(lost):
            break
    for slot, lives in zip(slots, alive, strict=True):
        if not lives:
            slot.forms = []


def _least_depths(slots: list[Slot]) -> list[float]:
    """Returns, for each resolved subschema, the least nesting depth of a valid value."""
    depths = [0 if slot.values else math.inf for slot in slots]
    for _ in range(MAX_DEPTH + 1):
        before = depths[:]
        for number in reversed(range(len(slots))):
            for form in slots[number].forms:
                depth = max((depths[member] for member in form.needed()), default=0)
                depths[number] = min(depths[number], depth + isinstance(form, ArrayForm | ObjectForm))
        if depths == before:
            break
    return depths


def _trim(slot: Slot, slots: list[Slot], alive: list[bool]) -> bool:
    """Drops a resolved subschema's unsatisfiable alternatives and members.

    Returns whether a minimum number of items or properties then proved out of reach.
    """
    slot.forms = [form for form in slot.forms if all(alive[member] for member in form.needed())]
    for form in slot.forms:
        try:
            if isinstance(form, ArrayForm):
                _trim_array(form, slots, alive)
            elif isinstance(form, ObjectForm):
                _trim_object(form, alive)
        except Impossible as obstacle:
            slot.forms.remove(form)
            slot.obstacle = obstacle
            return True
    return False


def _trim_array(form: ArrayForm, slots: list[Slot], alive: list[bool]) -> None:
    dead = [index for index, member in enumerate(form.members()) if not alive[member]]
    if dead:
        form.prefix, form.rest = form.prefix[: dead[0]], None
    if form.rest is None:
        form.most = min(len(form.prefix), len(form.prefix) if form.most is None else form.most)
    elif form.unique and not form.prefix and slots[form.rest].is_listed:
        count = len(slots[form.rest].values)
        if form.fewest > count:
            raise Impossible(form.unique, "needs more different items than there are")
        form.most = min(count, count if form.most is None else form.most)


def _trim_object(form: ObjectForm, alive: list[bool]) -> None:
    if form.rest is not None and not alive[form.rest]:
        form.rest = None
    # An open object keeps its impossible keys and patterns, which the mask must then forbid.
    if form.rest is None:
        form.patterns = [pattern for pattern in form.patterns if alive[pattern.slot]]
    if not form.is_open:
        form.properties = {key: member for key, member in form.properties.items() if alive[member]}
        if form.counted_by and form.fewest > len(form.properties):
            raise Impossible(form.counted_by, "is more than the number of properties that are allowed")


def _explain(graph: Graph, slots: list[Slot], depths: list[float], number: int) -> Impossible:
    """Explains why a schema admits nothing, by following required values to the first impossible one."""
    seen: set[int] = set()
    while number not in seen and len(seen) <= MAX_DEPTH:
        seen.add(number)
        slot = slots[number]
        if not slot.forms or not slot.forms[0].needed():
            break
        form = slot.forms[0]
        blame = _demand(graph, slot, form)
        number = max(form.needed(), key=depths.__getitem__)
    if not slot.forms and slot.obstacle and not slot.values:
        return slot.obstacle
    if depths[number] == math.inf and number in seen:
        return Impossible(blame, "demands a value that must contain itself without end")
    return Impossible(blame, f"demands more than {MAX_DEPTH} levels of nesting")


def _demand(graph: Graph, slot: Slot, form: Form) -> Blame:
    if isinstance(form, ArrayForm) and form.contained_by:
        return form.contained_by
    return graph.blame(slot.nodes[0], "required" if isinstance(form, ObjectForm) else "minItems")
