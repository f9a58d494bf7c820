"""One sequence's share of a step: the tokens that the model is fed, and the places where one is chosen."""

from typing import NamedTuple, Protocol

from formwork.engine.cache.specs import StatePlan
from formwork.engine.core.sequence import Sequence
from formwork.engine.protocols import SampleRow, Segment
from formwork.engine.request import SamplingParams
from formwork.grammar.protocols import Bitmask


class Learner(Protocol):
    """What the drafter expected at one row."""

    def learn(self, token: int | None) -> None:
        """This token came, or None if it led to a rollback."""

    def preview(self, token: int) -> None:
        """The model chose this token, but after an earlier guess that was wrong."""


class LogitRow(NamedTuple):
    """A place where a token is chosen, or a given one is scored."""

    position: int
    """The reply's length there. It is negative within the prompt."""
    sample: SampleRow
    constrained: bool
    forecast: Learner | None = None


class ScheduledRequest:
    def __init__(self, sequence: Sequence, num_scheduled_tokens: int) -> None:
        self.sequence = sequence
        self.num_scheduled_tokens = num_scheduled_tokens
        """How many known tokens the pass computes."""
        self.start = sequence.allocation.num_computed
        self.end = self.start + num_scheduled_tokens
        self.prompt_rows = self._rows_to_score()
        self.chooses = self.end == len(sequence.tokens) and not sequence.state.ended
        """False for a chunk that stops short of the last known token."""
        self.rows: list[LogitRow] = []
        """Where it chooses: after the known tokens, and after each guess with its forced run."""
        self.draft_token_ids: list[int] = []
        """Tokens after the known ones: guesses, and the forced runs behind them."""
        self.guesses: dict[int, bool] = {}
        """The guesses' positions, and whether each came from the request's prediction."""
        self.masks: Bitmask | None = None
        """One for each constrained row."""
        self.state_plan: StatePlan | None = None
        self._num_settled = min(sequence.num_settled, self.end)
        self._unsettled = sequence.tokens[self._num_settled : self.end]

    @property
    def size(self) -> int:
        return self.num_scheduled_tokens + len(self.draft_token_ids)

    @property
    def logit_rows(self) -> list[LogitRow]:
        return self.prompt_rows + self.rows

    def segment(self) -> Segment:
        sequence, request = self.sequence, self.sequence.request
        last_of_prompt = len(request.prompt) - 1 - self.start
        blocks, *window_blocks = (table.blocks for table in sequence.allocation.tables)
        return Segment(
            sequence.tokens[self.start : self.end] + self.draft_token_ids,
            self.start,
            blocks,
            [last_of_prompt + row.position for row in self.logit_rows],
            tuple(window_blocks),
            self.state_plan,
            request.adapter,
            request.images,
        )

    def num_still_valid(self) -> int:
        """After the step, how many of the computed tokens the sequence has kept."""
        count = self._num_settled
        for fed, kept in zip(
            self._unsettled + self.draft_token_ids, self.sequence.tokens[count:], strict=False
        ):
            if fed != kept:
                break
            count += 1
        return count

    def _rows_to_score(self) -> list[LogitRow]:
        request, unscored = self.sequence.request, self.sequence.unscored
        if not unscored:
            return []
        plain = SamplingParams(temperature=0, logprobs=request.sampling.logprobs or 0)
        return [
            LogitRow(
                position - len(request.prompt), SampleRow(plain, 0, fixed=request.prompt[position]), False
            )
            for position in range(unscored.start, min(unscored.stop, self.end + 1))
        ]
