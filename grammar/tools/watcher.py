"""Gives each call's arguments, and an answer, to the watcher of their own schema."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from formwork.grammar.constraints import ToolCalls
from formwork.grammar.errors import GrammarError
from formwork.grammar.guides.watcher import Violation, Watcher
from formwork.grammar.protocols import Bitmask
from formwork.grammar.tools.reader import Phase, Reader, Reading


class ToolState(NamedTuple):
    offset: int
    reading: Reading
    document: Any = None
    """The state of the watcher whose document is open, if one is."""


class ToolWatcher:
    def __init__(self, constraint: ToolCalls, watchers: Mapping[str | None, Watcher[Any]]) -> None:
        """`watchers` are by tool name, with the answer's under None."""
        self._reader = Reader(constraint)
        self._watchers = watchers

    def begin(self, offset: int) -> ToolState:
        return ToolState(offset, Reading())

    def advance(self, state: ToolState, text: bytearray, end: int) -> ToolState | Violation:
        reading, spans = self._reader.read(state.reading, bytes(text[state.offset : end]))
        document = state.document
        for span in spans:
            if (watcher := self._watchers.get(span.tool)) is None:
                continue
            span_end = end - span.unread
            if document is None:
                document = watcher.begin(span_end - len(span.text))
            document = watcher.advance(document, text, span_end)
            if span.ends_call and not isinstance(document, Violation):
                document = watcher.finish(document, text)
            if isinstance(document, Violation):
                return _naming(span.tool, document)
        return ToolState(end, reading, document)

    def finish(self, state: ToolState, text: bytearray) -> Violation | None:
        return None if state.document is None else self._open(state).finish(state.document, text)

    def narrow(self, state: ToolState, text: bytearray, mask: Bitmask) -> None:
        if state.document is not None:
            self._open(state).narrow(state.document, text, mask)

    def held(self, state: ToolState) -> int:
        if state.document is not None:
            return self._open(state).held(state.document)
        may_be_answer = state.reading.phase is Phase.START and None in self._watchers
        return 0 if may_be_answer else state.offset

    def between_values(self, state: ToolState) -> bool:
        return state.document is not None and self._open(state).between_values(state.document)

    def _open(self, state: ToolState) -> Watcher[Any]:
        return self._watchers[state.reading.tool]


def _naming(tool: str | None, violation: Violation) -> Violation:
    return violation if tool is None else violation._replace(error=about_tool(tool, violation.error))


def about_tool(name: str, error: GrammarError) -> GrammarError:
    return type(error)(f"In the parameters of the tool `{name}`: {error}", error.pointer, error.keyword)
