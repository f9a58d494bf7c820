"""Splits a reply's tokens into reasoning and content."""

from collections.abc import Callable
from dataclasses import replace

from formwork.engine.events import Delta, Token
from formwork.engine.output.detokenizer import IncrementalDetokenizer
from formwork.engine.request import Request
from formwork.grammar.constraints import ToolCalls
from formwork.grammar.vocabulary import Vocabulary


class Channels:
    """Sorts a choice's tokens into reasoning and content. The markup around the thinking goes to neither."""

    def __init__(
        self, request: Request, choice: int, vocabulary: Vocabulary, may_end: Callable[[bytes], bool]
    ) -> None:
        """Sets up the detokenizers for one reply's reasoning and content.

        `may_end` says whether a stop string may end the reply after the given content.
        """
        thinking = request.thinking
        self._vocabulary = vocabulary
        self._special_tokens = vocabulary.special_tokens
        self._constrained = request.constraint is not None
        # Other constraints own every byte of their text.
        self._may_be_prose = isinstance(request.constraint, ToolCalls | None)
        self._opening_left = len(thinking.opening_tokens(vocabulary)) if thinking else 0
        self._gap = thinking.gap.encode() if thinking else b""
        self._after_thinking = False
        self._leading_space = request.leading_space
        ends = [f"\n{thinking.end}", thinking.end] if thinking else []
        self._reasoning = IncrementalDetokenizer(choice, "reasoning", ends, lambda _: True)
        self._content = IncrementalDetokenizer(choice, "content", request.stop, may_end)

    @property
    def stop_string(self) -> str | None:
        return self._content.stop_string

    def add(self, token: Token, thinking: bool) -> bool:
        """Adds a token to the reasoning if `thinking`, or else the content.

        Returns whether a stop string ended it.
        """
        is_special = token.id in self._special_tokens
        if is_special and token.id in self._vocabulary.stop_tokens:
            return False
        if thinking:
            self._add_reasoning(token)
        else:
            self._add_content(replace(token, piece=b"") if is_special and not self._constrained else token)
        return self._content.stop_string is not None

    def take(self, last: bool = False) -> list[Delta]:
        """Returns the deltas that can be sent now, or with `last` all that are left."""
        deltas = []
        for channel in self._reasoning, self._content:
            if channel.held and (delta := channel.take(last)):
                deltas.append(delta)
        return deltas

    def _add_reasoning(self, token: Token) -> None:
        self._after_thinking = self._may_be_prose
        if self._opening_left:
            self._opening_left -= 1
        elif not self._reasoning.stopped:
            rest = self._reasoning.add(token)
            if rest.strip() and not self._gap.startswith(rest):
                # One token ran past the end of the thinking. No grammar has seen the rest of it.
                (self._reasoning.add if self._constrained else self._add_content)(replace(token, piece=rest))

    def _add_content(self, token: Token) -> None:
        if self._after_thinking:
            # Models leave blank lines after their thinking.
            token = replace(token, piece=token.piece.lstrip())
            self._after_thinking = not token.piece
        elif self._leading_space:
            token = replace(token, piece=token.piece.removeprefix(b" "))
        self._leading_space = False
        self._content.add(token)
