"""One sequence's part of a scheduled batch: its input tokens, and the positions at which it samples."""

from dataclasses import dataclass
from typing import Protocol

from formwork.engine.cache.specs import StatePlan
from formwork.engine.core.sequence import Sequence
from formwork.engine.protocols import Sample, SampleRow, Segment
from formwork.engine.request import SamplingParams
from formwork.grammar.protocols import Bitmask


class Learner(Protocol):
    """The drafter's prediction for one position of a reply, which learns from the token that is sampled."""

    def learn(self, token: int | None) -> None:
        """Tells the drafter which token was sampled at a position, or None if that led to a rollback."""

    def preview(self, token: int) -> None:
        """Tells the drafter the token that the model chose here after an earlier, wrong guess."""


@dataclass(slots=True)
class LogitRow:
    """A position in a pass at which a token is sampled, or a given one is scored."""

    position: int
    """How many reply tokens precede a logit row. It is negative for a row that scores the prompt."""
    sample: SampleRow
    constrained: bool
    mask: Bitmask | None = None
    """The row's token mask, if it was cached. Otherwise it is filled during the pass."""
    forecast: Learner | None = None


@dataclass(slots=True)
class Draft:
    token_ids: list[int]
    """A draft's tokens for the model to verify: guesses, and the tokens that the grammar then forces."""
    guesses: dict[int, bool]
    """The positions of a draft's guessed tokens, and whether each came from the request's `prediction`."""


_UNUSED_ROW = LogitRow(0, SampleRow(SamplingParams(temperature=0), 0), constrained=False)


class ScheduledRequest:
    def __init__(self, sequence: Sequence, num_scheduled_tokens: int) -> None:
        self.sequence = sequence
        self.size = num_scheduled_tokens
        """How many of a sequence's tokens the forward pass computes, draft tokens included."""
        self.start = start = sequence.allocation.num_computed
        self.end = end = start + num_scheduled_tokens
        """The position in the sequence at which this step's scheduled tokens end, before any draft tokens."""
        self.logit_rows = self._rows_to_score() if sequence.unscored else []
        """A sequence's logit rows in this pass: those that score its prompt, and then those that sample."""
        self.num_prompt_rows = len(self.logit_rows)
        self.chooses = end == len(sequence.tokens) and not sequence.state.ended
        """Whether this step samples a token for the sequence. False for a prefill chunk before the last."""
        self.rows: list[LogitRow] = []
        """A sequence's logit rows that sample: one after its known tokens, and one after each guess."""
        self.draft: Draft | None = None
        self.state_plan: StatePlan | None = None
        self.released_early = False
        """Whether overlap scheduling has made the sequence schedulable before this pass's samples came."""
        self.num_taken = 0
        """How many of the tokens that this step sampled were appended to the sequence."""
        self._num_settled = settled = sequence.num_settled if sequence.num_settled < end else end
        self._unsettled = sequence.tokens[settled:end]

    def set_rows(self, rows: list[LogitRow], draft: Draft) -> None:
        self.rows, self.draft = rows, draft
        self.logit_rows += rows
        self.size += len(draft.token_ids)
        self._unsettled += draft.token_ids

    def set_single_row(self) -> None:
        """Sets a sequence up to sample a single token in this step, with no draft."""
        sequence = self.sequence
        state, forced = sequence.state, sequence.pending_forced
        try:
            sample, mask = sequence.sample_row(forced[0] if forced else None), state.known_mask()
        except Exception as error:
            sequence.note_failure(error)
            self._drop_row()
        else:
            self.rows = [LogitRow(len(state.tokens), sample, state.constrained, mask)]
            self.logit_rows += self.rows

    def catch_up(self, samples: list[Sample]) -> None:
        """Under overlap scheduling, replaces a placeholder input with the token that the last pass sampled.

        If the sequence has changed otherwise meanwhile, this pass's sample for it is discarded.
        """
        sequence, fed = self.sequence, self._unsettled
        if fed and fed[-1] < 0:
            fed[-1] = samples[~fed[-1]].token
        if not self.chooses:
            return
        if sequence.tokens[self._num_settled :] != fed or sequence.error or sequence.output.finished:
            self._drop_row()
        else:
            self.set_single_row()

    def segment(self) -> Segment:
        sequence, request = self.sequence, self.sequence.request
        tables, tokens = sequence.allocation.tables, sequence.tokens[self.start : self.end]
        offsets = [len(tokens) - 1] if self.chooses and not self.draft else []
        if self.draft or sequence.unscored:
            last_of_prompt = len(request.prompt) - 1 - self.start
            rows = self.logit_rows if self.draft else self.logit_rows[: self.num_prompt_rows]
            offsets = [last_of_prompt + row.position for row in rows] + offsets
            tokens += self.draft.token_ids if self.draft else ()
        window_blocks = tuple(table.blocks for table in tables[1:]) if len(tables) > 1 else ()
        return Segment(
            tokens,
            self.start,
            tables[0].blocks,
            offsets,
            window_blocks,
            self.state_plan,
            request.adapter,
            request.images,
        )

    def num_still_valid(self) -> int:
        """Returns how many of the tokens that a step computed for a sequence are still in that sequence."""
        count, fed = self._num_settled, self._unsettled
        kept = self.sequence.tokens[count : count + len(fed)]
        if kept == fed:
            return count + len(fed)
        return count + next((index for index, token in enumerate(kept) if token != fed[index]), len(kept))

    def _drop_row(self) -> None:
        """Marks a sequence's logit row as unused.

        The row stays, since the launched pass may hold it already.
        """
        self.logit_rows.append(_UNUSED_ROW)

    def _rows_to_score(self) -> list[LogitRow]:
        request, unscored = self.sequence.request, self.sequence.unscored
        plain = SamplingParams(temperature=0, logprobs=request.sampling.logprobs or 0)
        return [
            LogitRow(
                position - len(request.prompt), SampleRow(plain, 0, fixed=request.prompt[position]), False
            )
            for position in range(unscored.start, min(unscored.stop, self.end + 1))
        ]
