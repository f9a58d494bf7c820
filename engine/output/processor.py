"""Turns a reply's final tokens into stream events and usage counts."""

import json

from formwork.engine.events import Finish, FinishReason, Logprobs, Token, Usage
from formwork.engine.output.channels import Channels
from formwork.engine.output.stream import Stream
from formwork.engine.request import Request
from formwork.engine.stats import Totals
from formwork.grammar.constraints import JsonSchema
from formwork.grammar.protocols import Grammar, Intervention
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
        self.prompt_logprobs: list[Logprobs] = []
        self.choice = choice
        self.stream = stream
        self._request = request
        self._grammar = grammar
        self._totals = totals
        self._channels = Channels(request, choice, vocabulary, self._may_end)
        self._answer = bytearray()
        self.finished = False
        """Whether nothing more will be sent: the choice has ended or failed, or its client has left."""
        self.hit_stop = False
        """Whether one of the request's own stop strings or tokens has ended the reply."""

    def add(self, token: Token, thinking: bool) -> None:
        usage = self.usage
        usage.completion_tokens += 1
        self._totals.generation_tokens += 1
        if token.origin == "forced":
            usage.forced_tokens += 1
            self._totals.forced_tokens += 1
        elif token.origin == "drafted":
            usage.drafted_tokens += 1
        if thinking:
            usage.reasoning_tokens += 1
        elif self._request.stop_tokens:
            self.hit_stop = token.id in self._request.stop_tokens and self._may_end(bytes(self._answer))
            self._answer += token.piece
        if not self.hit_stop:
            self.hit_stop = self._channels.add(token, thinking)

    def flush(self, last: bool = False) -> None:
        for delta in self._channels.take(last):
            self.stream.put(delta)

    def finish(self, reason: FinishReason, interventions: tuple[Intervention, ...]) -> None:
        self.flush(last=True)
        self.finished = True
        for intervention in interventions:
            self._totals.interventions[intervention.kind] += 1
        scores, stop_string = tuple(self.prompt_logprobs), self._channels.stop_string
        self.stream.put(Finish(self.choice, reason, self.usage, scores, interventions, stop_string))

    def fail(self, error: Exception) -> None:
        if not self.finished:
            self.finished = True
            self.stream.put(error)

    def _may_end(self, before_stop: bytes) -> bool:
        if self.usage.completion_tokens <= self._request.min_tokens:
            return False
        if self._grammar is None:
            return True
        text = self._request.written + before_stop.decode(errors="replace")
        # A stop string such as "," is met at every field; parsing spares most of those a full check.
        if isinstance(self._request.constraint, JsonSchema):
            try:
                json.loads(text)
            except ValueError:
                return False
        return self._grammar.check(text).accepted
