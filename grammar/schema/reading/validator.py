"""Validates values against nodes of a schema's graph with jsonschema-rs, under a limit on its work."""

import threading
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import jsonschema_rs

from formwork.grammar.errors import ConstraintUnmet
from formwork.grammar.schema.reading import keywords as kw
from formwork.grammar.schema.reading.document import Blame
from formwork.grammar.schema.reading.graph import Graph, map_children
from formwork.grammar.schema.reading.patterns import translate

Nodes = tuple[int, ...]
"""The indexes, in a schema's graph, of the subschemas that all apply to one value."""

MAX_VISITS = 200_000
MAX_EAGER_PATTERNS = 32
"""The most patterns that a validator compiles up front, since jsonschema-rs holds the GIL meanwhile."""
_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)


class _Fuel(threading.local):
    visits = 0


_fuel = _Fuel()


class _Meter:
    """A custom schema keyword that counts the validator's visits, and stops it at a limit.

    It is put on each shared subschema, since only those can make validation take exponential time.
    """

    def __init__(self, *where: object) -> None:
        pass

    def validate(self, instance: object) -> None:
        _fuel.visits += 1
        if _fuel.visits > MAX_VISITS:
            raise ValueError("out of fuel")


class _LazyPattern:
    """The keyword `pattern`, compiled on first use."""

    def __init__(self, schema: object, pattern: str, path: object) -> None:
        self._pattern = pattern

    @cached_property
    def _validator(self) -> jsonschema_rs.Draft202012Validator:
        schema = {"pattern": translate(self._pattern).search}
        return jsonschema_rs.Draft202012Validator(schema, pattern_options=_PATTERNS)

    def validate(self, instance: Any) -> None:
        if not self._validator.is_valid(instance):
            raise ValueError("no match")


class Validator:
    def __init__(self, graph: Graph, roots: Iterable[int], is_vetted: bool = False) -> None:
        """Builds a validator.

        Raises `ConstraintRefused` for a broken pattern, unless a worker has vetted them.
        """
        self._graph = graph
        entries = {str(node): _reference(node) for node in roots}
        nodes = graph.reachable(map(int, entries))
        self._is_lazy = is_vetted and sum("pattern" in graph.nodes[n] for n in nodes) > MAX_EAGER_PATTERNS
        keywords: dict[str, Any] = {"metered": _Meter} | ({"pattern": _LazyPattern} if self._is_lazy else {})
        uses = Counter(child for node in nodes for child in graph.children(node))
        definitions = {str(node): self._definition(node, uses[node] > 1) for node in nodes}
        try:
            self._validator = jsonschema_rs.Draft202012Validator(
                {"$defs": definitions, "properties": entries},
                validate_formats=True,
                pattern_options=_PATTERNS,
                keywords=keywords,
                offline=True,
            )
        except jsonschema_rs.ValidationError as error:
            raise self._broken_pattern(nodes).refusal(
                "is too large to compile, or uses a feature that is not supported. Simplify it."
            ) from error

    def admits(self, nodes: Nodes, value: Any) -> bool:
        _fuel.visits = 0
        verdict = self._validator.is_valid({str(node): value for node in nodes})
        if _fuel.visits > MAX_VISITS:
            raise ConstraintUnmet("The schema is too costly to validate. Nest fewer unions.")
        return verdict

    def objection(self, nodes: Nodes, value: Any) -> Blame | None:
        """Returns the schema keyword that a value breaks, or None if the value is valid."""
        if self.admits(nodes, value):
            return None
        _fuel.visits = 0
        error = next(self._validator.iter_errors({str(node): value for node in nodes}))
        path = error.schema_path
        node = int(path[1]) if len(path) > 1 else nodes[0]
        known = [str(step) for step in path[2:] if step in self._graph.nodes[node]]
        return self._graph.blame(node, known[-1] if known else None)

    def _definition(self, number: int, shared: bool) -> dict[str, Any]:
        node = self._graph.nodes[number]
        schema = {name: map_children(name, value, _reference) for name, value in node.items()}
        targets = [schema.pop(name) for name in kw.REFERENCES if name in schema]
        if "dependencies" in schema:
            targets.append({"dependentSchemas": schema.pop("dependencies")})
        if targets:
            schema["allOf"] = schema.get("allOf", []) + targets
        if "pattern" in schema and not self._is_lazy:
            schema["pattern"] = translate(schema["pattern"]).search
        if "patternProperties" in schema:
            # Empty groups keep apart two patterns that translate to the same text.
            schema["patternProperties"] = {
                translate(pattern).search + "(?:)" * index: child
                for index, (pattern, child) in enumerate(schema["patternProperties"].items())
            }
        if schema.get("type") == []:
            schema = {"enum": []}
        if schema.get("prefixItems") == []:
            del schema["prefixItems"]
        is_leaf = next(self._graph.children(number), None) is None
        return {"allOf": [{"metered": True}, schema]} if shared and not is_leaf else schema

    def _broken_pattern(self, nodes: set[int]) -> Blame:
        for number in sorted(nodes):
            node = self._graph.nodes[number]
            patterns = [("patternProperties", pattern) for pattern in node.get("patternProperties", ())]
            for keyword, pattern in patterns + [item for item in node.items() if item[0] == "pattern"]:
                try:
                    jsonschema_rs.Draft202012Validator({"pattern": translate(pattern).search})
                except jsonschema_rs.ValidationError:
                    return self._graph.blame(number, keyword)
        return Blame("")


def _reference(node: int, step: object = None) -> dict[str, str]:
    return {"$ref": f"#/$defs/{node}"}
