"""Turns a choice's settled tokens into events and counts."""

import json

from formwork.engine.events import Delta, Finish, FinishReason, Logprobs, Origin, Token, Usage
from formwork.engine.output.detokenizer import IncrementalDetokenizer
from formwork.engine.output.stream import Stream
from formwork.engine.request import Request
from formwork.engine.stats import Totals
from formwork.grammar.constraints import JsonSchema, ToolCalls
from formwork.grammar.protocols import Grammar
from formwork.grammar.vocabulary import Vocabulary


class OutputProcessor:
    def __init__(
        self,
        request: Request,
        choice: int,
        grammar: Grammar | None,
        vocabulary: Vocabulary,
        stream: Stream,
        totals: Totals,
    ) -> None:
        self.usage = Usage(prompt_tokens=len(request.prompt))
        self.choice = choice
        self.stream = stream
        self._request = request
        self._grammar = grammar
        self._vocabulary = vocabulary
        self._totals = totals
        # Models leave blank lines after their thinking. Other constraints own every byte of their text.
        may_be_prose = isinstance(request.constraint, ToolCalls | None)
        self._after_thinking = request.thinking is not None and may_be_prose
        thinking_end = [f"\n{request.thinking.end}", request.thinking.end] if request.thinking else []
        self._reasoning = IncrementalDetokenizer(choice, "reasoning", thinking_end, lambda _: True)
        self._content = IncrementalDetokenizer(choice, "content", request.stop, self._may_end)

    @property
    def hit_stop_string(self) -> bool:
        return self._content.stopped

    def add(self, token: int, origin: Origin, logprobs: Logprobs | None, thinking: bool) -> None:
        self.usage.completion_tokens += 1
        self.usage.reasoning_tokens += thinking
        self.usage.forced_tokens += origin == "forced"
        self.usage.drafted_tokens += origin == "drafted"
        self._totals.generation_tokens += 1
        self._totals.forced_tokens += origin == "forced"
        in_gap = thinking and self._reasoning.stopped
        if token in self._vocabulary.stop_tokens or in_gap:
            return
        spelled = thinking or self._request.keep_special_tokens or self._grammar is not None
        hidden = token in self._vocabulary.special_tokens and not spelled
        piece = b"" if hidden else self._vocabulary.pieces[token]
        if thinking:
            piece = self._reasoning.add(Token(token, origin, piece, logprobs))
            if not piece.strip():
                return
            # One token ran past the end of the thinking. No grammar has seen the rest of it.
            if self._grammar is not None:
                self._reasoning.add(Token(token, origin, piece, logprobs))
                return
        if self._after_thinking:
            piece = piece.lstrip()
            self._after_thinking = not piece
        self._content.add(Token(token, origin, piece, logprobs))

    def flush(self, last: bool = False) -> None:
        if self._request.thinking:
            self._send(self._reasoning.take(last or self._reasoning.stopped))
        self._send(self._content.take(last))

    def finish(self, reason: FinishReason) -> None:
        self.flush(last=True)
        self.stream.put(Finish(self.choice, reason, self.usage))

    def _send(self, delta: Delta | None) -> None:
        if delta:
            self.stream.put(delta)

    def _may_end(self, before_stop: bytes) -> bool:
        if self.usage.completion_tokens <= self._request.min_tokens:
            return False
        if self._grammar is None:
            return True
        text = before_stop.decode(errors="replace")
        # A stop string such as "," is met at every field; parsing spares most of those a full check.
        if isinstance(self._request.constraint, JsonSchema):
            try:
                json.loads(text)
            except ValueError:
                return False
        return self._grammar.check(text).accepted
