"""One sequence's share of a pass: what the model is fed, and what is made of the samples."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from formwork.engine.core.sequence import Sequence
from formwork.engine.protocols import Masks, Sample, Sampler, SampleRow, Segment
from formwork.grammar.protocols import Bitmask


class LogitRow(NamedTuple):
    """A place where a token is chosen."""

    position: int
    """The reply's length there."""
    sample: SampleRow
    constrained: bool
    learn: Callable[[int], None] | None = None
    """Tells the drafter which token came."""


@dataclass
class ScheduledRequest:
    sequence: Sequence
    count: int
    """How many known tokens the pass computes."""
    chain: list[int] = field(default_factory=list)
    """Tokens after the known ones: guesses, and the forced runs behind them."""
    rows: list[LogitRow] = field(default_factory=list)
    """Empty for a chunk that stops short of the last known token."""
    guesses: dict[int, bool] = field(default_factory=dict)
    """The guesses' positions, and whether each came from the request's prediction."""
    bits: Bitmask | None = None
    """The masks of the constrained rows."""

    @property
    def size(self) -> int:
        return self.count + len(self.chain)

    def segment(self) -> Segment:
        sequence = self.sequence
        start = sequence.computed
        before_reply = len(sequence.request.prompt) - 1 - start
        tokens = sequence.tokens[start : start + self.count] + self.chain
        return Segment(
            tokens, start, sequence.table.blocks, [before_reply + row.position for row in self.rows]
        )

    def fill_masks(self) -> None:
        """Walk back along the chain, from where drafting left the reply."""
        assert self.bits is not None
        if self.sequence.next_mask is not None:
            self.bits[:] = self.sequence.next_mask
            return
        with self.sequence.isolated():
            constrained = [row for row in self.rows if row.constrained]
            for row, mask in zip(reversed(constrained), self.bits[::-1], strict=True):
                self.sequence.reply.truncate(row.position)
                self.sequence.reply.fill_mask(mask)

    def verify(self, samples: list[Sample]) -> int:
        """Take samples for as long as the reply follows the chain. Returns how many guesses held.

        Each is taken just as it would be without drafts, which is why drafts can't change the output.
        """
        sequence = self.sequence
        reply, usage = sequence.reply, sequence.output.usage
        sequence.computed += self.count
        usage.forward_passes += 1
        if not self.rows:
            return 0
        sequence.next_mask = None
        known, retries, held = self.rows[0].position, sequence.retries, []
        reply.truncate(known)
        for row, sample in zip(self.rows, samples, strict=True):
            offset = row.position - known
            on_chain = reply.tokens[known:] == self.chain[:offset] and sequence.retries == retries
            if not on_chain or row.sample.fixed != next(iter(sequence.owed), None):
                break
            drafted = row.position in self.guesses and self.chain[offset] == sample.token
            if drafted:
                held.append(self.guesses[row.position])
            # The drafter's history belongs to the event loop, and a slow sequence is verified off it.
            if row.learn and sample.token >= 0 and not sequence.slow:
                row.learn(sample.token)
            sequence.take(sample, drafted)
        usage.accepted_prediction_tokens += sum(held)
        usage.rejected_prediction_tokens += sum(self.guesses.values()) - sum(held)
        if sequence.retries == retries:
            self._keep_matching_kv(known)
        return len(held)

    def _keep_matching_kv(self, known: int) -> None:
        sequence = self.sequence
        for fed, taken in zip(self.chain, sequence.reply.tokens[known:], strict=False):
            if fed != taken:
                break
            sequence.computed += 1
        sequence.computed = min(sequence.computed, len(sequence.tokens) - 1)


def lay_out_masks(batch: list[ScheduledRequest], sampler: Sampler) -> Masks | None:
    """Give each sequence its slice of the batch's masks, which are not yet filled."""
    total = sum(row.constrained for work in batch for row in work.rows)
    if not total:
        return None
    masks = Masks(sampler.mask_buffer(total), [])
    used = 0
    for work in batch:
        first = used
        for row in work.rows:
            masks.rows.append(used if row.constrained else -1)
            used += row.constrained
        if used > first:
            work.bits = masks.bits[first:used]
    return masks
