"""Builds a resolved schema's array and object alternatives from the keywords that apply to them."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

from formwork.grammar.constraints import JsonSchema
from formwork.grammar.schema.forms import ArrayForm, Impossible, KeyPattern, ObjectForm
from formwork.grammar.schema.reading import keywords as kw
from formwork.grammar.schema.reading.patterns import translate
from formwork.grammar.schema.reading.validator import Nodes, Validator
from formwork.grammar.schema.resolving.clauses import LISTING, Logic, atoms_of
from formwork.grammar.schema.resolving.merge import Merge
from formwork.grammar.schema.resolving.scalars import backend_verdict


class Containers:
    def __init__(self, logic: Logic, slot_of: Callable[[Iterable[int]], int], constraint: JsonSchema) -> None:
        self._logic = logic
        self._graph = logic.graph
        self._slot_of = slot_of
        self._constraint = constraint
        self._has_cycles = cache(logic.graph.has_cycles)
        self._in_place = cache(lambda node: logic.graph.reachable([node], kw.IN_PLACE))

    def array_form(self, merge: Merge) -> ArrayForm:
        form = ArrayForm("array", unmasked=merge.unmasked({"array"}))
        form.fewest, form.most = merge.limits("Items")
        length = max(map(len, merge.values("prefixItems")), default=0)
        *form.prefix, form.rest = (self._slot_of(self._item(merge, index)) for index in range(length + 1))
        for atom, child in merge.each("contains"):
            node = self._graph.nodes[atom]
            fewest: int = node.get("minContains", 1)
            if fewest > min(node.get("maxContains", fewest), fewest if form.most is None else form.most):
                raise Impossible(
                    self._graph.blame(atom, "contains"), "needs more matches than the array may hold"
                )
            if fewest and not self._logic.possible(self._logic.clauses([child])):
                raise Impossible(self._graph.blame(atom, "contains"), "matches no value")
            form.fewest = max(form.fewest, fewest)
            blame = self._graph.blame(atom, "contains")
            is_masked = fewest and not form.prefix and form.contains is None
            if is_masked:
                form.contains = self._slot_of([*self._item(merge, 0), child])
                form.fewest_matches, form.contained_by = fewest, blame
            if not is_masked or "maxContains" in node:
                form.unmasked.append(blame)
        form.unique = next(iter(merge.blames("uniqueItems")), None)
        return form

    def _item(self, merge: Merge, index: int) -> list[int]:
        def own(atom: int) -> list[int]:
            node = self._graph.nodes[atom]
            return node.get("prefixItems", [])[index : index + 1] or (
                [node["items"]] if "items" in node else []
            )

        return self._applying(merge, own, "unevaluatedItems")

    def _applying(self, merge: Merge, own: Callable[[int], list[int]], unevaluated: str) -> list[int]:
        """Returns the subschemas for an item or a property, with `unevaluated` where no other applies."""
        found = {atom: own(atom) for atom in merge.atoms}
        # A union that was not multiplied out may evaluate any member. Its value check covers this.
        for atom, child in [] if merge.unmasked_union else merge.each(unevaluated):
            below = (other for other in merge.atoms if other in self._in_place(atom))
            if not any(
                found[other] or (other != atom and unevaluated in self._graph.nodes[other]) for other in below
            ):
                found[atom] = [child]
        return [child for children in found.values() for child in children]

    def object_form(self, merge: Merge) -> ObjectForm:
        form = ObjectForm("object", unmasked=merge.unmasked({"object"}))
        form.required = list(dict.fromkeys(key for keys in merge.values("required") for key in keys))
        names = tuple(merge.values("propertyNames"))
        listed = self._logic.outline(self._logic.clauses(names)).values
        allowed = [key for key in (listed or {}).values() if isinstance(key, str)]
        closed = self._is_closed_by_strict(merge)
        keys = dict.fromkeys([*self._declared(merge), *form.required, *([] if closed else allowed)])
        validator = Validator(self._graph, names) if names and keys else None
        for key in keys:
            applying = self._applying(merge, partial(self._logic.member, key=key), "unevaluatedProperties")
            if validator and not validator.admits(names, key):
                applying = [self._logic.never(merge.blames("propertyNames")[0])]
            form.properties[key] = self._slot_of(applying)
        form.rest = None if closed or listed is not None else self._slot_of(self._undeclared(merge, None))
        if listed is None:
            self._add_patterns(form, merge)
            self._add_names(form, names)
        self._add_counts(form, merge)
        return form

    def _declared(self, merge: Merge) -> list[str]:
        """Returns an object's declared keys.

        The author's own come first and in order, then those of conditions.
        """
        tables = sorted(merge.each("properties"), key=lambda each: self._graph.is_derived(each[0]))
        return [key for _, properties in tables for key in properties]

    def _is_closed_by_strict(self, merge: Merge) -> bool:
        return (
            self._constraint.strict
            and any(
                not self._graph.is_derived(atom) and (properties or not self._constraint.open_if_empty)
                for atom, properties in merge.each("properties")
            )
            and not merge.blames("additionalProperties", "unevaluatedProperties")
            and not merge.unmasked_union
        )

    def _undeclared(self, merge: Merge, pattern: str | None) -> list[int]:
        """Returns the subschemas for an object's undeclared key that matches only this pattern, or none."""

        def own(atom: int) -> list[int]:
            node = self._graph.nodes[atom]
            child = node.get("patternProperties", {}).get(pattern, node.get("additionalProperties"))
            return [] if child is None else [child]

        return self._applying(merge, own, "unevaluatedProperties")

    def _add_patterns(self, form: ObjectForm, merge: Merge) -> None:
        texts = list(
            dict.fromkeys(text for patterns in merge.values("patternProperties") for text in patterns)
        )
        if not texts:
            return
        translations = [translate(text) for text in texts]
        masks = [translation.masks[0] if translation.masks else "" for translation in translations]
        if self._may_mask(form, texts, masks) and all(
            each.exact and len(each.masks) == 1 for each in translations
        ):
            form.patterns = [
                KeyPattern(mask, self._logic.pattern_node(text), self._slot_of(self._undeclared(merge, text)))
                for text, mask in zip(texts, masks, strict=True)
            ]
            return
        # The mask lets any undeclared key have a value that suits one of the patterns.
        blame = merge.blames("patternProperties")[0]
        options = [[child] for patterns in merge.values("patternProperties") for child in patterns.values()]
        options += [] if form.rest is None else [self._undeclared(merge, None)]
        branches = [self._graph.add({"allOf": nodes} if nodes else {}, blame) for nodes in options]
        if form.rest is None or not self._logic.possible(self._logic.clauses(self._undeclared(merge, None))):
            form.names = (self._graph.add({"anyOf": list(map(self._logic.pattern_node, texts))}, blame),)
        form.rest = self._slot_of([self._graph.add({"anyOf": branches}, blame)])
        form.unmasked += merge.blames("patternProperties")

    def _add_names(self, form: ObjectForm, names: Nodes) -> None:
        """Applies `propertyNames` to an object: a pattern in the mask, and the rest as a check."""
        clauses = self._logic.clauses(names)
        atoms = atoms_of(clauses)
        if "string" not in self._logic.outline(clauses).kinds:
            form.rest, form.patterns = None, []
            return
        demands = [
            item for atom in atoms for item in self._graph.nodes[atom].items() if item[0] not in LISTING
        ]
        is_masked = len(atoms) == len(clauses) and not demands
        patterns = [self._graph.nodes[atom].get("pattern") for atom in atoms]
        for pattern in patterns:
            if pattern is not None and form.rest is not None and not form.patterns:
                masks, exact = translate(pattern)[1:]
                if masks and self._may_mask(form, [pattern], masks[:1]):
                    form.patterns, form.rest = (
                        [KeyPattern(masks[0], self._logic.pattern_node(pattern), form.rest)],
                        None,
                    )
                    is_masked = exact and len(masks) == len(demands) == 1 and len(atoms) == len(clauses)
        if not is_masked:
            form.names += names

    def _may_mask(self, form: ObjectForm, texts: list[str], masks: Sequence[str]) -> bool:
        """Whether llguidance can mask an object's key patterns.

        It takes several only if no key can match two. It also merges a pattern's schema into each declared
        key that matches, and fails at recursive ones.
        """
        matching = (key for key in form.properties if any(self._logic.matches(text, key) for text in texts))
        if self._has_cycles() and any(True for _ in matching):
            return False
        schema = {"type": "object", "patternProperties": {mask: {"type": "null"} for mask in masks}}
        return len(set(masks)) == len(masks) and backend_verdict(json.dumps(schema)) == "fits"

    def _add_counts(self, form: ObjectForm, merge: Merge) -> None:
        fewest, most = merge.limits("Properties")
        if most is not None and most < len(form.required):
            raise Impossible(
                merge.blames("maxProperties")[0], "is less than the number of required properties"
            )
        counts = {"minProperties": fewest} if fewest > len(form.required) else {}
        counts |= {} if most is None else {"maxProperties": most}
        # llguidance counts members only where none of the declared ones is optional.
        if len(form.properties) == len(form.required):
            form.keywords = counts
        else:
            form.unmasked += merge.blames(*counts)
        form.fewest, form.most = fewest, most
        form.counted_by = next(iter(merge.blames(*counts)), None)
