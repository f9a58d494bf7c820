"""Runs the value checks on a reply with tools: each call's arguments, or the answer, under its own schema."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from formwork.grammar.constraints import ToolCalls
from formwork.grammar.errors import GrammarError
from formwork.grammar.guides.checker import Cursor, Violation
from formwork.grammar.guides.passages import Passages
from formwork.grammar.json.checker import JsonChecker
from formwork.grammar.protocols import Bitmask
from formwork.grammar.tools.reader import Phase, Reader, Reading
from formwork.grammar.tools.translation import TranslatedChecker
from formwork.grammar.tools.trial import keep_viable
from formwork.grammar.vocabulary import Vocabulary

DocumentChecker = JsonChecker | TranslatedChecker


class ToolState(NamedTuple):
    reading: Reading
    passages: Passages | None
    document: Any = None
    """The value checker's state for the tool arguments or the answer being written, if any."""


class ToolChecker:
    def __init__(
        self, constraint: ToolCalls, checkers: Mapping[str | None, DocumentChecker], vocabulary: Vocabulary
    ) -> None:
        """Creates the value checker of a reply's tool calls.

        `checkers` are by tool name, with the answer's under None.
        """
        self._reader = Reader(constraint)
        self._checkers = checkers
        self._vocabulary = vocabulary

    def begin(self, offset: int, passages: Passages | None = None) -> ToolState:
        return ToolState(Reading(offset=offset), passages)

    def advance(self, state: ToolState, text: bytearray, end: int) -> ToolState | Violation:
        reading, spans = self._reader.read(state.reading, bytes(text[state.reading.end : end]))
        document = state.document
        for span in spans:
            if (checker := self._checkers.get(span.tool)) is None:
                continue
            if document is None:
                document = checker.begin(span.start, state.passages)
            if isinstance(checker, TranslatedChecker):
                document = checker.advance(document, span, end)
            else:
                document = checker.advance(document, text, span.end)
            if span.ends_call and not isinstance(document, Violation):
                document = checker.finish(document, text)
            if isinstance(document, Violation):
                return _naming(span.tool, document)
        return ToolState(reading, state.passages, document)

    def finish(self, state: ToolState, text: bytearray) -> Violation | None:
        return None if state.document is None else self._open(state).finish(state.document, text)

    def narrow(self, state: ToolState, text: bytearray, mask: Bitmask) -> None:
        if state.document is None:
            return
        checker = self._open(state)
        checker.narrow(state.document, text, mask)
        if isinstance(checker, TranslatedChecker) and checker.in_quote(state.document):
            # Few tokens can go on in a quote, and retries would not find them.
            keep_viable(mask, self._vocabulary, bool(state.reading.held), (state, text), self._after_byte)

    def held(self, state: ToolState) -> int:
        if state.document is not None:
            return self._open(state).held(state.document)
        may_be_answer = state.reading.phase is Phase.START and None in self._checkers
        return 0 if may_be_answer else state.reading.end

    def cursor(self, state: ToolState, text: bytearray) -> Cursor | None:
        if state.document is None:
            return None
        checker, reading = self._open(state), state.reading
        if isinstance(checker, TranslatedChecker):
            return checker.cursor(state.document, reading.calls - 1, self._reader.exits(reading))
        return checker.cursor(state.document, text, None if reading.tool is None else reading.calls - 1)

    def between_values(self, state: ToolState) -> bool:
        return state.document is not None and self._open(state).between_values(state.document)

    def _after_byte(
        self, place: tuple[ToolState, bytearray], byte: bytes
    ) -> tuple[ToolState, bytearray] | None:
        state, text = place
        checker = self._open(state)
        assert isinstance(checker, TranslatedChecker)
        if not checker.in_quote(state.document):
            # What follows the string is the matcher's to judge.
            return place
        text = text + byte
        following = self.advance(state, text, len(text))
        if isinstance(following, Violation):
            return None
        held = following.reading.held
        return (following, text) if not held or checker.may_hold(following.document, held) else None

    def _open(self, state: ToolState) -> DocumentChecker:
        return self._checkers[state.reading.tool]


def _naming(tool: str | None, violation: Violation) -> Violation:
    return violation if tool is None else violation._replace(error=about_tool(tool, violation.error))


def about_tool(name: str, error: GrammarError) -> GrammarError:
    return type(error)(f"In the parameters of the tool `{name}`: {error}", error.pointer, error.keyword)
