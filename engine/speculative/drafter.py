"""Chains of guesses and forced runs, laid out for one pass to verify."""

from collections import deque
from weakref import WeakKeyDictionary

from formwork.engine.core.constraint_state import ConstraintState
from formwork.engine.core.scheduled import LogitRow, ScheduledRequest
from formwork.engine.core.sequence import Sequence
from formwork.engine.speculative.cost_model import CostModel
from formwork.engine.speculative.history import History
from formwork.engine.speculative.proposer import Forecast, Guess, Proposer
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.retokenizer import retokenizer_for

MAX_ROWS = 24
"""For one sequence in one pass."""


class Drafter:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.cost_model = CostModel()
        self.history = History()
        self._vocabulary = vocabulary
        self._retokenizer = retokenizer_for(vocabulary)
        self._proposers: WeakKeyDictionary[Sequence, Proposer] = WeakKeyDictionary()

    def extend(self, work: ScheduledRequest, max_tokens: int, max_rows: int, batch_size: int) -> None:
        """Give `work` its rows, and a chain of at most `max_tokens`. Leaves the reply at the chain's end."""
        sequence, reply = work.sequence, work.sequence.reply
        known = len(reply.tokens)
        proposer = self._proposer(sequence)
        owed, tail, chance = deque(sequence.owed), sequence.tail, 1.0
        while True:
            position = len(reply.tokens)
            forecast = proposer.forecast(reply, tail) if proposer and not owed else None
            row = sequence.sample_row(fixed=owed[0] if owed else None)
            work.rows.append(LogitRow(position, row, reply.constrained, forecast.learn if forecast else None))
            if len(work.rows) >= min(max_rows, MAX_ROWS):
                break
            guess = None
            if owed:
                if not reply.accept(owed.popleft()):
                    break
            elif forecast and (guess := self._accept_best(reply, forecast, chance, batch_size)):
                chance *= guess.chance
                forced, tail = reply.forced_run()
                if sequence.scores_forced_tokens:
                    owed += forced
                elif not all(not reply.ended and reply.accept(token) for token in forced):
                    break
            else:
                break
            # A chain ends with a row: tokens that no choice follows need not be computed.
            if reply.ended or len(reply.tokens) - known > max_tokens:
                break
            if not self.cost_model.pays(chance, len(reply.tokens) - position, batch_size):
                break
            if guess:
                work.guesses[position] = guess.predicted
        reply.truncate(work.rows[-1].position)
        work.chain = reply.tokens[known:]

    def _accept_best(
        self, reply: ConstraintState, forecast: Forecast, chance: float, batch_size: int
    ) -> Guess | None:
        """Advance by the likeliest legal guess, if that may pay."""
        legal = 1.0
        for guess in forecast.guesses():
            guess = guess._replace(chance=min(guess.chance / max(legal, 0.05), 0.99))
            if guess.token in self._vocabulary.stop_tokens or not self.cost_model.pays(
                chance * guess.chance, 1, batch_size
            ):
                break
            if reply.accept(guess.token):
                return guess
            legal *= 1 - guess.chance
        return None

    def _proposer(self, sequence: Sequence) -> Proposer | None:
        if not sequence.request.speculate:
            return None
        if sequence not in self._proposers:
            pieces = self._vocabulary.pieces
            self._proposers[sequence] = Proposer(sequence.request, self.history, self._retokenizer, pieces)
        proposer = self._proposers[sequence]
        proposer.study(sequence.reply)
        return proposer
