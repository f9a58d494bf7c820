"""Helpers that write Lark grammars for tool arguments in notations other than JSON."""

import json
from typing import Any

from llguidance import regex_to_lark

from formwork.grammar.errors import ConstraintRefused
from formwork.grammar.schema.forms import Form
from formwork.grammar.schema.lark import LarkWriter, literal
from formwork.grammar.schema.mask import JSON_OPTIONS
from formwork.grammar.schema.plan import Plan
from formwork.grammar.tools.arguments.syntax import Markup

ANY_TEXT = "/(?s:.*)/"
NOTHING = '""'

_NO_WHITESPACE = {"x-guidance": JSON_OPTIONS["x-guidance"] | {"whitespace_flexible": False}}


class FixedLayoutWriter(LarkWriter):
    """Writes a Lark grammar of JSON in a template's layout: `space` after each comma and colon."""

    OPEN_OBJECT, CLOSE_OBJECT, OPEN_ARRAY, CLOSE_ARRAY = map(literal, "{}[]")

    def __init__(self, plan: Plan, prefix: str, markup: Markup, space: str = " ") -> None:
        super().__init__(list(plan.slots), plan.key_order, prefix)
        self.COMMA = literal(f",{space}")
        self.COLON = literal(f":{space}")
        self.markup = markup

    def listed(self, values: list[Any]) -> str:
        return self.any_of([literal(json.dumps(value, ensure_ascii=False)) for value in values])

    def scalar(self, form: Form) -> str:
        return self.define(f"%json {json.dumps(form.keywords | _NO_WHITESPACE)}")

    def any_of(self, terminals: list[str]) -> str:
        return self.define(" | ".join(terminals), terminal=True)

    def text(self, markup: str) -> str:
        return " ".join(self.markup(markup)) or NOTHING

    def ending_in(self, body: str, closer: str) -> str:
        """Returns the Lark for text that matches `body`, followed by `closer`.

        The lexer takes the longest match, so the closer is part of the same terminal as far as it is text.
        """
        first, *rest = self.markup(closer)
        if first.startswith('"'):
            return " ".join([self.define(f"({body}) {first}", terminal=True), *rest])
        return " ".join([self.define(body, terminal=True), first, *rest])


def either_spelling(values: list[Any]) -> list[str]:
    """Returns Lark terminals for numbers, booleans and null, as JSON and Python write them."""
    return list(dict.fromkeys(literal(text) for value in values for text in (json.dumps(value), repr(value))))


def without(marker: str) -> str:
    """Returns a Lark terminal for any text that doesn't contain `marker`."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})"


def matching(pattern: str) -> str:
    """Converts a schema's regex, anchored at both ends, to a Lark terminal."""
    return f"/{regex_to_lark(pattern[1:-1], 'dw')}/"


def limited(body: str, form: Form) -> str:
    """Narrows the Lark terminal `body` to a string schema's lengths and patterns."""
    keywords = form.keywords
    limits = [matching(each["pattern"]) for each in keywords.get("allOf", ())]
    if "minLength" in keywords or "maxLength" in keywords:
        limits.append(f"/(?s:.){{{keywords.get('minLength', 0)},{keywords.get('maxLength', '')}}}/")
    return " & ".join([body, *limits])


def unwritable(what: str, advice: str) -> ConstraintRefused:
    return ConstraintRefused(f"This model's format for calls has no way to write {what}. {advice}")
