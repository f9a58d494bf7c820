"""Estimates the probability of each candidate draft token at one position of a reply.

A token's score is the sum of its cues' weights. A softmax over the scores, with a score of zero for any
other token, gives the chances. Each real token then moves the weights by a step of gradient descent, which
keeps the chances calibrated, and shows which cues to trust in which field.
"""

from collections.abc import Hashable
from math import exp, sqrt

from formwork.engine.speculative.cues import MAX_WEIGHTS, Cue, Weights
from formwork.engine.speculative.history import FieldHistory, History
from formwork.grammar.protocols import Bitmask

TENANT_RATE = 0.05
FIELD_RATE, LEAST_FIELD_RATE, FIRST_SURPRISE = 0.8, 0.15, 0.5
"""The learning rate of a JSON field's cue weights. As in AdaGrad, it falls with each error."""
NEGLIGIBLE_ERROR = 0.04
MAX_SCORE = 30.0


class Forecast:
    def __init__(
        self, history: History, weights: Weights, field: FieldHistory, previews: dict[Hashable, int]
    ) -> None:
        self._history = history
        self._weights = weights
        self._previews = previews
        self.field = field
        self.cues: dict[int, list[Cue]] = {}
        """The reasons for which each candidate draft token was proposed."""
        self.chances: list[tuple[float, int]] = []
        """The proposed tokens with their chances, best first."""
        self.contexts: list[int] = []
        """The contexts whose past next tokens the drafter looked up here, from general to specific."""
        self.place: Hashable = None
        """A key for a position in a JSON reply that stays the same if earlier values change."""
        self.predicted: int | None = None
        """The token that the request's `prediction` has at this position."""

    def propose(self, token: int | None, *cues: Cue) -> None:
        if token in self.cues:
            self.cues[token] += cues
        elif token is not None:
            self.cues[token] = ["proposed", *cues]

    def propose_followers(self, name: str, context: Hashable) -> None:
        self.contexts.append(key := hash(context))
        if followers := self._history.followers.get(key):
            self.propose(followers.best, (name, followers.level))
            if followers.second_count > 1:
                self.propose(
                    followers.second, (f"{name}, second", int(8 * followers.second_count / followers.total))
                )

    def weigh(self, mask: Bitmask | None) -> None:
        """Computes the chance of each proposed draft token. Those that the mask rules out get none."""
        general, own, total, odds = self._weights, self.field.weights, 1.0, []
        for token, cues in self.cues.items():
            if mask is None or mask.item(token >> 5) >> (token & 31) & 1:
                score = 0.0
                for cue in cues:
                    score += general[cue] + own.get(cue, 0.0)
                total += (each := exp(score if score < MAX_SCORE else MAX_SCORE))
                odds.append((each, token))
        odds.sort(reverse=True)
        self.chances = [(each / total, token) for each, token in odds]

    def rule_out_best(self) -> None:
        """Drops the likeliest draft token, which the constraint refused. The others share its chance."""
        rest = max(1 - self.chances[0][0], 1e-9)
        self.chances = [(min(chance / rest, 1), token) for chance, token in self.chances[1:]]

    def has_come_before(self, token: int) -> bool:
        """Whether a draft token has often followed the same context in earlier replies."""
        followers = self._history.followers.get(self.contexts[-1])
        return followers is not None and token in (followers.best, followers.second)

    def preview(self, token: int) -> None:
        """Notes the token that the model chose after a wrong draft token, to propose it again later.

        A wrong guess in one field seldom changes what the model writes in the next.
        """
        if self.place:
            self._previews[self.place] = token

    def learn(self, token: int | None) -> None:
        if self._previews:
            self._previews.pop(self.place, None)
        general, own, surprises = self._weights, self.field.weights, self.field.surprises
        for chance, proposed in self.chances:
            error = (proposed == token) - chance
            if not -NEGLIGIBLE_ERROR < error < NEGLIGIBLE_ERROR:
                for cue in self.cues[proposed]:
                    general[cue] += TENANT_RATE * error
                    surprises[cue] = surprise = surprises.get(cue, FIRST_SURPRISE) + error * error
                    own[cue] = own.get(cue, 0.0) + max(FIELD_RATE / sqrt(surprise), LEAST_FIELD_RATE) * error
        if len(own) > MAX_WEIGHTS:
            own.clear()
            surprises.clear()
        if token is not None:
            self._history.observe(self.contexts, token)
