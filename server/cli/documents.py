"""Where, and why, a document that someone saved leaves a compiled schema."""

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
class Departure:
    line: int
    column: int
    ahead: str
    """The start of the rest of that line."""
    reason: str


def find_departure(grammar: SchemaGrammar, text: str) -> Departure | None:
    """Raises `NotJson`, or a `GrammarError` where the document is too costly to check."""
    document = parse(text)
    offset = _rejected_offset(grammar, text)
    if offset is None:
        return None
    # The masks know only where, so the validator gives the reason.
    blame = grammar.plan.validator().objection((0,), document)
    return Departure(
        line=text.count("\n", 0, offset) + 1,
        column=offset - text.rfind("\n", 0, offset),
        ahead=text[offset : offset + 30].partition("\n")[0].rstrip(),
        reason=_NOT_WRITABLE if blame is None else f"{blame} is not met.",
    )


def _rejected_offset(grammar: SchemaGrammar, text: str) -> int | None:
    """Layout and escapes are the choice of whatever saved the file, so they are left out of the check."""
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
