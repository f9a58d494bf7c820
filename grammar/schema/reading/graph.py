"""A schema of any draft as a graph of numbered nodes, in the keywords of draft 2020-12.

A node holds only keywords that constrain, in their declared order, with numbers for subschemas.
"""

from collections.abc import Callable, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from formwork.grammar.pointers import child_pointer, value_at
from formwork.grammar.schema.reading import keywords as kw
from formwork.grammar.schema.reading.document import LATEST_DRAFT, Blame, Document
from formwork.grammar.schema.reading.formats import FORMATS
from formwork.grammar.schema.reading.patterns import PatternError, translate

Node = dict[str, Any]

MAX_COMBINATOR_DEPTH = 100
MAX_COUNT = 2**31 - 1
"""The largest limit on a length or a count. A schema's larger one is cut to this, unnoticeably."""


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._origins: list[Blame] = []
        self._derived: dict[tuple[str, Blame], int] = {}
        self._aliases: dict[tuple[int, str], str] = {}

    def add(self, node: Node, origin: Blame) -> int:
        """Adds a node to the schema's graph, and returns its number.

        A derived node's origin names the keyword that it stems from.

        Equal derived nodes share a number, or a recursive schema would give rise to them without end.
        """
        if origin.keyword:
            number = self._derived.setdefault((repr(node), origin), len(self.nodes))
            if number < len(self.nodes):
                return number
        self.nodes.append(node)
        self._origins.append(origin)
        return len(self.nodes) - 1

    def is_derived(self, node: int) -> bool:
        return self._origins[node].keyword is not None

    def blame(self, node: int, keyword: str | None = None) -> Blame:
        """Returns a schema keyword's location and name as its author wrote them, for error messages."""
        origin = self._origins[node]
        if origin.keyword or keyword is None:
            return origin
        return Blame(origin.schema, self._aliases.get((node, keyword), keyword) or None)

    def set_alias(self, node: int, keyword: str, alias: str) -> None:
        self._aliases[node, keyword] = alias

    def children(self, node: int, among: frozenset[str] | None = None) -> Iterator[int]:
        for keyword, value in self.nodes[node].items():
            if among is None or keyword in among:
                if keyword in kw.ONE_CHILD:
                    yield value
                elif keyword in kw.CHILD_LIST:
                    yield from value
                elif keyword in kw.CHILD_MAP:
                    yield from value.values()

    def has_cycles(self) -> bool:
        try:
            TopologicalSorter({node: self.children(node) for node in range(len(self.nodes))}).prepare()
        except CycleError:
            return True
        return False

    def reachable(self, roots: Iterable[int], among: frozenset[str] | None = None) -> set[int]:
        found = set(roots)
        pending = list(found)
        while pending:
            new = set(self.children(pending.pop(), among)) - found
            found |= new
            pending += new
        return found


def map_children(keyword: str, value: Any, convert: Callable[[Any, str | int | None], Any]) -> Any:
    """Applies a function to each subschema in a keyword's value. `convert` also gets its index or name."""
    if keyword in kw.ONE_CHILD:
        return convert(value, None)
    if keyword in kw.CHILD_LIST:
        return [convert(child, index) for index, child in enumerate(value)]
    if keyword in kw.CHILD_MAP:
        return {name: convert(child, name) for name, child in value.items()}
    return value


def read_graph(text: str, quote: bool, spend: Callable[[], None]) -> Graph:
    """Reads a schema's text into a graph whose root is node 0. `spend` is called for each node."""
    graph = _Reader(Document(text), quote, spend).read()
    _refuse_endless(graph)
    return graph


class _Reader:
    def __init__(self, document: Document, quote: bool, spend: Callable[[], None]) -> None:
        self._document = document
        self._draft = document.draft or LATEST_DRAFT
        self._quote = quote
        self._spend = spend
        self._graph = Graph()
        self._numbers: dict[str, int] = {}
        self._pending: list[tuple[int, str, Any]] = []

    def read(self) -> Graph:
        self._number("", self._document.root)
        while self._pending:
            self._fill(*self._pending.pop())
        return self._graph

    def _number(self, pointer: str, schema: Any) -> int:
        """Returns a subschema's node number in the graph. A bare `$ref` shares its target's node."""
        aliases: dict[str, None] = {}
        while pointer not in self._numbers:
            self._spend()
            schema = self._constraining(pointer, schema)
            if isinstance(schema, dict) and list(schema) == ["$ref"]:
                if pointer in aliases:
                    raise _endless(Blame(pointer, "$ref"))
                aliases[pointer] = None
                pointer = self._document.resolve(Blame(pointer, "$ref"), schema["$ref"])
                schema = value_at(self._document.root, pointer)
            else:
                self._numbers[pointer] = self._graph.add({}, Blame(pointer))
                self._pending.append((self._numbers[pointer], pointer, schema))
        self._numbers.update(dict.fromkeys(aliases, self._numbers[pointer]))
        return self._numbers[pointer]

    def _constraining(self, pointer: str, schema: Any) -> dict[str, Any] | bool:
        """Returns a subschema with only the keywords that constrain a value.

        Refuses a keyword whose value has the wrong shape.
        """
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise Blame(pointer).refusal("must be an object or a boolean.")
        if "$ref" in schema and self._draft <= 7:
            schema = {name: schema[name] for name in ("$ref", "x-quote") if name in schema}
        kept = {}
        for name, value in schema.items():
            keyword = kw.KEYWORDS.get(name)
            if keyword and keyword.since <= self._draft:
                if not keyword.shape.fits(value):
                    raise Blame(pointer, name).refusal(f"must be {keyword.shape.wording}.")
                if name != "format" or value in FORMATS:
                    kept[name] = value
        if self._quote and "format" in schema:
            # A format that is not asserted leaves no other trace.
            kept.setdefault("x-quote", False)
        if kept and schema.get("nullable") is True and not self._document.declares_draft:
            kept["nullable"] = True
        return kept

    def _fill(self, number: int, pointer: str, schema: dict[str, Any] | bool) -> None:
        graph = self._graph
        if isinstance(schema, bool):
            graph.nodes[number].update({} if schema else {"enum": []})
            graph.set_alias(number, "enum", "")
            return
        if schema.pop("nullable", False):
            inner = graph.add({}, Blame(pointer))
            graph.nodes[number]["anyOf"] = [inner, graph.add({"type": ["null"]}, Blame(pointer, "nullable"))]
            graph.set_alias(number, "anyOf", "nullable")
            number = inner
        for alias, value in schema.items():
            keyword = _modern_name(alias, schema)
            if keyword:
                graph.nodes[number][keyword] = self._value(keyword, value, Blame(pointer, alias))
                if keyword != alias:
                    graph.set_alias(number, keyword, alias)

    def _value(self, keyword: str, value: Any, source: Blame) -> Any:
        if keyword in kw.REFERENCES:
            target = self._document.resolve(source, value)
            return self._number(target, value_at(self._document.root, target))
        if keyword == "type":
            return list(dict.fromkeys(value)) if isinstance(value, list) else [value]
        if keyword == "required":
            return list(dict.fromkeys(value))
        if keyword in kw.COUNTS:
            return min(int(value), MAX_COUNT)
        if keyword in ("pattern", "patternProperties"):
            _refuse_broken_patterns([value] if keyword == "pattern" else value, source)
        if keyword == "dependentRequired":
            return {name: list(dict.fromkeys(names)) for name, names in value.items()}

        def child(schema: Any, step: str | int | None) -> int:
            if keyword == "dependencies" and isinstance(schema, list):
                return self._graph.add({"required": list(dict.fromkeys(schema))}, source)
            return self._number(
                source.pointer if step is None else child_pointer(source.pointer, step), schema
            )

        return map_children(keyword, value, child)


def _modern_name(keyword: str, schema: dict[str, Any]) -> str | None:
    """Returns a keyword's name in draft 2020-12, given its siblings, or None where it has no effect."""
    is_tuple = isinstance(schema.get("items"), list)
    if keyword == "items" and is_tuple:
        return "prefixItems"
    if keyword == "additionalItems":
        return "items" if is_tuple else None
    if keyword in ("minimum", "maximum") and schema.get(f"exclusive{keyword.title()}") is True:
        return f"exclusive{keyword.title()}"
    if keyword.startswith("exclusive") and isinstance(schema[keyword], bool):
        return None
    if keyword in ("then", "else") and "if" not in schema:
        return None
    return None if keyword == "uniqueItems" and not schema[keyword] else keyword


def _refuse_broken_patterns(patterns: Iterable[str], source: Blame) -> None:
    for pattern in patterns:
        try:
            translate(pattern)
        except PatternError as error:
            raise source.refusal(f"is not a regular expression: {error}. Use ECMAScript's syntax.") from None


def _refuse_endless(graph: Graph) -> None:
    edges = {
        node: below for node in range(len(graph.nodes)) if (below := set(graph.children(node, kw.IN_PLACE)))
    }
    depths: dict[int, int] = {}
    try:
        for node in TopologicalSorter(edges).static_order():
            depths[node] = 1 + max((depths[child] for child in edges.get(node, ())), default=0)
            if depths[node] > MAX_COMBINATOR_DEPTH:
                raise graph.blame(node).refusal(
                    f"nests combinators and references more than {MAX_COMBINATOR_DEPTH} deep. Flatten them."
                )
    except CycleError as error:
        node = error.args[1][0]
        raise _endless(graph.blame(node, next(filter(kw.IN_PLACE.__contains__, graph.nodes[node])))) from None


def _endless(blame: Blame) -> Exception:
    return blame.refusal(
        "leads back to itself for the same value. Put the recursion under a property or an item."
    )
