"""Decides which logprobs the sampler must compute for a reply: for the client, confidence and repairs."""

from dataclasses import replace
from functools import cached_property

from formwork.engine.events import Belief, Logprobs, Token
from formwork.engine.request import Request, SamplingParams
from formwork.engine.values.policy import WANTS_LEGAL_MASS, WANTS_RIVALS, Pick
from formwork.grammar.protocols import Value

RIVALS = 24
"""How many top logprobs are kept for a token that chooses among an enum's values."""
FREE_RIVALS = 8
"""How many top logprobs are kept for confidence scores, at a token that is not an enum's choice."""


class Scores:
    """Decides which logprobs the sampler must report for each token of a reply.

    Each `value` is the one that the reply stands in or before, at the token in question.
    """

    def __init__(self, request: Request, pieces: list[bytes]) -> None:
        self._sampling = request.sampling
        self._evidence = request.evidence
        self._pieces = pieces
        self.are_wanted = request.evidence or request.sampling.logprobs is not None
        """Whether the request asks for logprobs or confidence scores, whatever the repair policies need."""

    @cached_property
    def _with_logprobs(self) -> SamplingParams:
        return replace(self._sampling, logprobs=self._sampling.logprobs or 0)

    @cached_property
    def _with_free_rivals(self) -> SamplingParams:
        return replace(self._sampling, logprobs=max(self._sampling.logprobs or 0, FREE_RIVALS))

    @cached_property
    def _with_rivals(self) -> SamplingParams:
        return replace(self._sampling, logprobs=max(self._sampling.logprobs or 0, RIVALS))

    def scores_forced_token(self, value: Value | None) -> bool:
        """Whether the request's logprobs or confidence scores need the model to score a forced token."""
        return self._sampling.logprobs is not None or bool(self._evidence and value and value.written)

    def sampling(self, value: Value | None, wanted: int) -> tuple[SamplingParams, bool]:
        """Returns sampling settings with enough top logprobs, and whether to measure the legal tokens."""
        measures_mask = self._evidence or bool(wanted & WANTS_LEGAL_MASS)
        if wanted & WANTS_RIVALS or (self._evidence and value and _is_choice(value)):
            return self._with_rivals, measures_mask
        if self._evidence:
            return self._with_free_rivals, True
        return self._with_logprobs if measures_mask else self._sampling, measures_mask

    def token(self, pick: Pick, value: Value | None) -> Token:
        scores, wanted = pick.scores, self._sampling.logprobs
        if scores is None:
            return Token(pick.token, pick.origin, self._pieces[pick.token])
        logprobs = None if wanted is None else Logprobs(scores.chosen, scores.top[:wanted])
        belief = self._belief(pick.token, scores, value) if self._evidence else None
        return Token(pick.token, pick.origin, self._pieces[pick.token], logprobs, belief)

    def _belief(self, chosen: int, scores: Logprobs, value: Value | None) -> Belief:
        others = ((token, logprob) for token, logprob in scores.top if token != chosen)
        rivals = tuple((self._pieces[token], logprob + scores.legal) for token, logprob in others)
        options = value.listed if value and value.is_closed else ()
        blocked = scores.blocked_best and (self._pieces[scores.blocked_best[0]], scores.blocked_best[1])
        return Belief(scores.chosen + scores.legal, rivals, options, scores.legal, blocked)


def _is_choice(value: Value) -> bool:
    return bool(value.listed) and (value.is_closed or not value.written)
