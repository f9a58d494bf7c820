"""Finds where, and why, a JSON file fails to match a compiled schema, for `formwork check`."""

import json
import re
from dataclasses import dataclass

from formwork.grammar.json.grammar import SchemaGrammar
from formwork.server.jsontext import parse

_STRING_OR_RUN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[^\s"]+')
_NOT_WRITABLE = (
    "It is valid, but a model could not write it so. Required keys come in declared order, strict "
    "admits no undeclared ones, and numbers have one plain form."
)


@dataclass(frozen=True)
class Rejection:
    line: int
    column: int
    ahead: str
    """The start of the document's text from the point of failure to the end of its line."""
    reason: str


def find_rejection(grammar: SchemaGrammar, text: str) -> Rejection | None:
    """Finds where a JSON text first fails to match a grammar, or returns None if it matches.

    Raises `NotJson`, or a `GrammarError` if the document is too costly to check.
    """
    document = parse(text)
    offset = _rejected_offset(grammar, text)
    if offset is None:
        return None
    # The masks know only where, so the validator gives the reason.
    blame = grammar.plan.validator().objection((0,), document)
    return Rejection(
        line=text.count("\n", 0, offset) + 1,
        column=offset - text.rfind("\n", 0, offset),
        ahead=text[offset : offset + 30].partition("\n")[0].rstrip(),
        reason=_NOT_WRITABLE if blame is None else f"{blame} is not met.",
    )


def _rejected_offset(grammar: SchemaGrammar, text: str) -> int | None:
    """Returns the offset at which a grammar rejects a JSON text, ignoring its layout and needless escapes."""
    matches = list(_STRING_OR_RUN.finditer(text))
    plain = [_without_needless_escapes(match[0]) for match in matches]
    verdict = grammar.check("".join(plain))
    if verdict.offset is None:
        return None
    offset = verdict.offset
    for match, token in zip(matches, plain, strict=True):
        if offset < len(token):
            return match.start() + (offset if token == match[0] else 0)
        offset -= len(token)
    return matches[-1].end()


def _without_needless_escapes(text: str) -> str:
    return json.dumps(json.loads(text), ensure_ascii=False) if "\\" in text else text
