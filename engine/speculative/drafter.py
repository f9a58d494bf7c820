"""Builds each sequence's draft for speculative decoding, from guessed tokens and forced ones."""

from collections import deque
from weakref import WeakKeyDictionary

from formwork.engine.cache.manager import CacheManager
from formwork.engine.core.constraint_state import ConstraintState
from formwork.engine.core.host_time import Stopwatch
from formwork.engine.core.scheduled import Draft, LogitRow, ScheduledRequest
from formwork.engine.core.scheduler import Budget
from formwork.engine.core.sequence import FINISHED, Sequence
from formwork.engine.core.stepper import Overlap
from formwork.engine.speculative.cost_model import CostModel, Prices
from formwork.engine.speculative.forecast import Forecast
from formwork.engine.speculative.history import History
from formwork.engine.speculative.next_tokens import NextTokens
from formwork.engine.speculative.overlap import OverlapChooser
from formwork.engine.speculative.proposer import Proposer
from formwork.grammar.vocabulary import Vocabulary
from formwork.grammar.vocabulary.retokenizer import retokenizer_for

MAX_ROWS = 24
"""The most logit rows that one sequence's draft may have in a pass."""
REST_STEPS = 16
"""For how many steps a sequence is not drafted for, once drafting has cost more than it could save."""
HOST_BOUND = 0.75
"""The host's share of an overlapped step's time above which that time says nothing of the device."""


class Drafter:
    def __init__(self, vocabulary: Vocabulary, cache: CacheManager, step_tokens: int) -> None:
        self._cost_model = CostModel(step_tokens)
        self._overlaps = OverlapChooser(self._cost_model)
        self._history = History()
        self._cache = cache
        self._vocabulary = vocabulary
        self._next_tokens = NextTokens(retokenizer_for(vocabulary))
        self._proposers: WeakKeyDictionary[Sequence, Proposer] = WeakKeyDictionary()

    def extend(self, batch: list[ScheduledRequest], budget: Budget) -> None:
        choosing = [scheduled for scheduled in batch if scheduled.chooses]
        if not choosing:
            return
        tokens, stopwatch = sum([each.size for each in batch]), Stopwatch()
        prices = self._cost_model.prices(tokens, len(choosing), len(batch))
        patience = prices.patience if prices else 0
        for scheduled in choosing:
            sequence, known = scheduled.sequence, len(scheduled.sequence.tokens)
            # A forced run leads to another value, which may be easier to guess.
            is_new = scheduled.size > 1 or sequence.healing_text
            sequence.steps_unguessed = 0 if is_new else sequence.steps_unguessed + 1
            guesses = (
                sequence.request.speculate and sequence.steps_unguessed % (patience + REST_STEPS) < patience
            )
            if not guesses and not sequence.pending_forced:
                scheduled.set_single_row()
                continue
            max_tokens = min(budget.tokens, self._cache.room_for_draft(sequence.allocation, known))
            max_rows = 1 if sequence.host_time.slow else min(1 + budget.logit_rows, MAX_ROWS)
            try:
                proposer = self._proposer(sequence) if guesses else None
                rows, draft = self._draft(sequence, proposer, max_tokens, max_rows, prices)
            except Exception as error:
                sequence.note_failure(error)
                scheduled.chooses = False
                continue
            stopwatch.end_turn(sequence.host_time)
            scheduled.set_rows(rows, draft)
            if draft.token_ids:
                sequence.steps_unguessed = 0
                self._cache.allocate(sequence.allocation, known + len(draft.token_ids))
                budget.tokens -= len(draft.token_ids)
                budget.logit_rows -= len(rows) - 1

    def choose_overlap(self, sequences: int) -> Overlap:
        return self._overlaps.choose(sequences)

    def observe(
        self, batch: list[ScheduledRequest], seconds: float, host_seconds: float, overlap: Overlap
    ) -> None:
        tokens, rows = sum([each.size for each in batch]), sum([len(each.logit_rows) for each in batch])
        if overlap is Overlap.NONE:
            self._cost_model.observe(tokens, rows, seconds - host_seconds)
        elif host_seconds < HOST_BOUND * seconds:
            self._cost_model.observe(tokens, rows, seconds)
        for scheduled in batch:
            # No later draft will study a reply's last values.
            if scheduled.sequence.status is FINISHED and scheduled.sequence in self._proposers:
                self._proposers.pop(scheduled.sequence).study(scheduled.sequence.state)
        sampled = [scheduled for scheduled in batch if scheduled.num_taken]
        if overlap is Overlap.SCHEDULING:
            self._overlaps.observe_undrafted(len(sampled), tokens, host_seconds)
        else:
            self._overlaps.observe_drafted(list(map(_passes_saved, sampled)), tokens, host_seconds)

    def _draft(
        self,
        sequence: Sequence,
        proposer: Proposer | None,
        max_tokens: int,
        max_rows: int,
        prices: Prices | None,
    ) -> tuple[list[LogitRow], Draft]:
        """Builds one sequence's draft and its logit rows, and leaves the constraint at the draft's end."""
        state = sequence.state
        known = len(state.tokens)
        rows: list[LogitRow] = []
        guesses: dict[int, bool] = {}
        pending, healing_text, chance = deque(sequence.pending_forced), sequence.healing_text, 1.0
        while True:
            position, mask = len(state.tokens), state.known_mask()
            forecast = proposer.forecast(state, healing_text, mask) if proposer and not pending else None
            row = sequence.sample_row(fixed=pending[0] if pending else None)
            rows.append(LogitRow(position, row, state.constrained, mask, forecast))
            if len(rows) >= max_rows:
                break
            if pending:
                if not state.accept(pending.popleft()):
                    break
            elif forecast and prices and (own_chance := self._accept_best(state, forecast, chance, prices)):
                chance, healing_text = chance * own_chance, b""
            else:
                break
            # A draft ends with a row: tokens that no choice follows need not be computed.
            if (left := _accept_forced(state, pending, healing_text)) is None:
                break
            healing_text = left
            if len(state.tokens) - known > max_tokens:
                break
            if prices:
                if not prices.pays(chance, len(state.tokens) - position):
                    break
                prices.free_tokens -= len(state.tokens) - position
            if forecast:
                guesses[position] = state.tokens[position] == forecast.predicted
        state.truncate(rows[-1].position)
        return rows, Draft(state.tokens[known:], guesses)

    def _accept_best(
        self, state: ConstraintState, forecast: Forecast, reached: float, prices: Prices
    ) -> float:
        """Extends a draft by the likeliest legal token, if that may pay, and gives its chance. Otherwise 0.

        `reached` is the chance that the draft so far is right.
        """
        while forecast.chances:
            chance, token = forecast.chances[0]
            if token in self._vocabulary.stop_tokens or not prices.pays(reached * chance, 1):
                break
            if _accept_guess(state, forecast, token):
                return chance
            forecast.rule_out_best()
        return 0

    def _proposer(self, sequence: Sequence) -> Proposer:
        if (proposer := self._proposers.get(sequence)) is None:
            proposer = self._proposers[sequence] = Proposer(
                sequence.request, self._history, self._next_tokens
            )
        proposer.study(sequence.state)
        return proposer


def _accept_guess(state: ConstraintState, forecast: Forecast, token: int) -> bool:
    """Advances a reply's grammar by a guessed draft token, and says whether it could.

    Models seldom break the schema, so that is guessed only at a place where this one has.
    """
    was_in_form = state.constrained and state.is_in_form
    if not state.accept(token):
        return False
    if was_in_form and not state.is_in_form and not forecast.has_come_before(token):
        state.truncate(len(state.tokens) - 1)
        return False
    return True


def _passes_saved(scheduled: ScheduledRequest) -> int:
    """Returns how many forward passes a sequence's draft saved, compared with overlap scheduling."""
    forced = len(scheduled.sequence.tokens) - scheduled.end - scheduled.num_taken
    return scheduled.num_taken - 1 + min(max(forced, 0), scheduled.num_taken)


def _accept_forced(state: ConstraintState, pending: deque[int], healing_text: bytes) -> bytes | None:
    """Extends a draft by the tokens that the grammar forces, and returns the forced text left over.

    It does so as `Sequence.take` would. None if the reply ends, or a forced token is refused.
    """
    while not state.ended:
        if not pending and not healing_text:
            tokens, healing_text = state.forced_run()
            pending += tokens
        if not pending or state.scores_forced_token():
            return healing_text
        if not state.accept(pending.popleft()):
            break
    return None
