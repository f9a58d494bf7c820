"""Parses a JSON schema's text, detects its draft, and resolves its references."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.pointers import child_pointer, value_at

MAX_CHARACTERS = 4 << 20
LATEST_DRAFT = 2020
_DRAFTS = {"draft-03": 3, "draft-04": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019, "2020-12": 2020}
_BASE = "https://schema.invalid/root"
_DATA_KEYWORDS = {"enum", "const", "default", "examples", "example"}
_MAP_KEYWORDS = {
    "properties",
    "patternProperties",
    "$defs",
    "definitions",
    "dependentSchemas",
    "dependencies",
}


class Blame(NamedTuple):
    """The place in a schema that an error is due to: a subschema's JSON pointer, and a keyword."""

    schema: str
    keyword: str | None = None

    @property
    def pointer(self) -> str:
        return child_pointer(self.schema, self.keyword) if self.keyword else self.schema

    def __str__(self) -> str:
        place = f'at "{self.pointer}"' if self.pointer else "at the root"
        return f"`{self.keyword}` {place}" if self.keyword else f"The schema {place}"

    def refusal(self, problem: str) -> ConstraintRefused:
        return ConstraintRefused(f"{self} {problem}", self.pointer, self.keyword)


class Document:
    def __init__(self, text: str) -> None:
        self.root = _parse(text)
        declared = self.root.get("$schema") if isinstance(self.root, dict) else None
        self.declares_draft = declared is not None
        self.draft = next((draft for name, draft in _DRAFTS.items() if name in str(declared)), None)
        """The JSON Schema draft that the schema declares. With None, the keywords of every draft are read."""
        if self.draft == 3:
            raise Blame("", "$schema").refusal("names draft 3, which is not supported. Use draft 4 or later.")
        self._bases: dict[str, str] = {}
        self._named: dict[str, str] = {_BASE: ""}
        self._dynamic: dict[str, list[str]] = {}

    def resolve(self, source: Blame, reference: str) -> str:
        """The pointer of the subschema that a reference names. Nothing is ever fetched."""
        if not self._bases:
            self._index()
        try:
            resource, fragment = _join(self._bases.get(source.schema, _BASE), reference)
            if resource not in self._named:
                raise source.refusal(
                    f'names "{reference}", which is outside this schema. '
                    "Remote references are never fetched: copy the target into `$defs`."
                )
            fragment = unquote(fragment)
            is_pointer = fragment[:1] in ("", "/")
            target = self._named[resource] + fragment if is_pointer else self._named[f"{resource}#{fragment}"]
            value_at(self.root, target)
        except (LookupError, ValueError):
            raise source.refusal(
                f'names "{reference}", which does not exist. Define it, or fix the path.'
            ) from None
        return target if source.keyword == "$ref" else self._outermost(source, fragment, target)

    def _outermost(self, source: Blame, anchor: str, target: str) -> str:
        """Resolves a schema's dynamic reference, where its target is the same on every path to it."""
        candidates = self._dynamic.get(anchor, [])
        if target not in candidates or len(candidates) == 1:
            return target
        for candidate in candidates:
            if self._bases[candidate] == self._bases[""]:
                return candidate
        raise source.refusal("has a target that depends on the path taken to it. Use `$ref`.")

    def _index(self) -> None:
        pending = [("", self.root, _BASE)]
        while pending:
            pointer, schema, base = pending.pop()
            if isinstance(schema, dict):
                base = self._name(pointer, schema, base)
                pending += [(place, child, base) for place, child in _nested(pointer, schema)]
            self._bases[pointer] = base

    def _name(self, pointer: str, schema: dict[str, Any], base: str) -> str:
        """Record the names that a subschema gives itself, and return its base URI."""
        name = schema.get("id" if self.draft == 4 else "$id")
        if self.draft is None and not pointer:
            name = name or schema.get("id")
        if isinstance(name, str) and not ("$ref" in schema and (self.draft or LATEST_DRAFT) <= 7):
            try:
                base, fragment = _join(base, name)
            except ValueError:
                raise Blame(pointer, "$id").refusal("is not a URI. Fix it, or leave it out.") from None
            self._named.setdefault(base, pointer)
            if fragment:
                self._named.setdefault(f"{base}#{fragment}", pointer)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(schema.get(keyword), str):
                self._named.setdefault(f"{base}#{schema[keyword]}", pointer)
        anchor = "" if schema.get("$recursiveAnchor") is True else schema.get("$dynamicAnchor")
        if isinstance(anchor, str):
            self._dynamic.setdefault(anchor, []).append(pointer)
        return base


def _nested(pointer: str, schema: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields everything in a schema that may be a subschema, even under keywords that no draft knows."""
    for keyword, value in schema.items():
        if keyword in _DATA_KEYWORDS or not isinstance(value, dict | list):
            continue
        place = child_pointer(pointer, keyword)
        if isinstance(value, list):
            yield from (
                (f"{place}/{index}", item) for index, item in enumerate(value) if isinstance(item, dict)
            )
        elif keyword in _MAP_KEYWORDS:
            yield from ((child_pointer(place, name), item) for name, item in value.items())
        else:
            yield place, value


def _join(base: str, reference: str) -> tuple[str, str]:
    # urljoin ignores a base such as a URN, even for a bare fragment.
    if reference.startswith("#"):
        return base, reference[1:]
    resource, fragment = urldefrag(urljoin(base, reference))
    return resource, fragment


def _parse(text: str) -> Any:
    whole = Blame("")
    if len(text) > MAX_CHARACTERS:
        raise whole.refusal(f"is longer than {MAX_CHARACTERS:,} characters. Make it smaller.")
    try:
        root = json.loads(text.removeprefix("\ufeff"))
        json.dumps(root, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise whole.refusal("is nested too deeply. Flatten it.") from None
    except UnicodeEncodeError:
        raise whole.refusal("holds a lone surrogate, which is not a character. Remove it.") from None
    except ValueError as error:
        raise whole.refusal(f"is not valid JSON: {error}.") from None
    return root
