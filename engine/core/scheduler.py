"""Which sequences share the next pass, and how many tokens each gets."""

from dataclasses import dataclass
from math import ceil

from formwork.engine.cache.manager import CacheManager
from formwork.engine.core.policy import FairPolicy
from formwork.engine.core.residency import Residency
from formwork.engine.core.scheduled import ScheduledRequest
from formwork.engine.core.sequence import Sequence, SequenceStatus
from formwork.engine.protocols import RunnerInfo
from formwork.engine.stats import Totals


@dataclass
class Budget:
    """What a pass still has room for."""

    tokens: int
    logit_rows: int
    sequences: int


class Scheduler:
    """There are no prefill and decode phases: a step spends its budget on uncomputed tokens of any kind."""

    def __init__(self, info: RunnerInfo, cache: CacheManager, max_running: int, totals: Totals) -> None:
        self._policy = FairPolicy(info.step_tokens)
        max_running = min(max_running, info.recurrent.ring_count) if info.recurrent else max_running
        self.residency = Residency(cache, self._policy, max_running, totals)
        self.step_tokens = info.step_tokens
        self._info = info
        self._cache = cache
        self._before_image: Sequence | None = None
        """Its next image can't be split and did not fit the last step, so it goes first in this one."""

    def add(self, sequence: Sequence) -> None:
        self.residency.enqueue(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Its client has left. A step that holds it hands it to `update_from_output` first."""
        if sequence.status not in (SequenceStatus.IN_FLIGHT, SequenceStatus.FINISHED):
            self.residency.remove(sequence)

    def schedule(self) -> tuple[list[ScheduledRequest], Budget]:
        """The next batch, and what it leaves for drafts."""
        residency, heavy_tokens = self.residency, self._policy.heavy_tokens
        residency.secure()
        budget = self._next_budget()
        urgent, self._before_image = [self._before_image] if self._before_image else [], None
        ordinary, heavy = self._policy.order(residency.running + residency.waiting)
        batch = self._fill(urgent, budget, budget.tokens)
        batch += self._fill(ordinary, budget, budget.tokens - heavy_tokens * bool(heavy), bool(heavy))
        contended = heavy and not all(map(self._policy.is_heavy, residency.running))
        batch += self._fill(heavy, budget, heavy_tokens if contended else budget.tokens)
        for scheduled in batch:
            sequence = scheduled.sequence
            hashes = sequence.settled_hashes(scheduled.end) if sequence.allocation.state else []
            scheduled.state_plan = self._cache.plan_state(
                sequence.allocation, hashes, sequence.num_stable, scheduled.end
            )
        return batch, budget

    def update_from_output(self, scheduled: ScheduledRequest) -> None:
        """Take a sequence back from its step, and bring its caches in line with the tokens that it kept."""
        sequence, allocation = scheduled.sequence, scheduled.sequence.allocation
        sequence.status = SequenceStatus.RUNNING
        self._cache.commit(allocation, scheduled.size)
        valid = scheduled.num_still_valid()
        self._cache.share(allocation, sequence.settled_hashes(valid))
        if sequence.error or sequence.output.finished:
            self.residency.remove(sequence)
            return
        # The last token is always left to compute, for its logits.
        self._cache.roll_back(allocation, min(valid, len(sequence.tokens) - 1))
        if not allocation.tables:
            self.residency.requeue(sequence)
            return
        self._cache.slide_windows(allocation, sequence.num_stable)
        if scheduled.chooses:
            self._policy.note_choice(sequence)

    def undo(self, batch: list[ScheduledRequest]) -> None:
        """Take back the sequences of a pass that failed."""
        # The batch's blocks were shared in advance, and now hold no KV.
        self._cache.reset_prefix_cache()
        for scheduled in batch:
            sequence = scheduled.sequence
            if sequence.error or sequence.output.finished:
                self.residency.remove(sequence)
            else:
                sequence.state.truncate(len(sequence.tokens) - len(sequence.request.prompt))
                self.residency.preempt(sequence)

    def _next_budget(self) -> Budget:
        tokens = self.step_tokens
        # A budget that was cut for want of memory creeps back.
        self.step_tokens = min(tokens + 1, self._info.step_tokens)
        residency = self.residency
        sequences = min(len(residency.running) + len(residency.waiting), residency.max_running)
        # Batches in flight split the sequences evenly.
        return Budget(tokens, self._info.max_logit_rows, ceil(sequences / self._info.batches_in_flight))

    def _fill(
        self, sequences: list[Sequence], budget: Budget, limit: int, keep_row: bool = False
    ) -> list[ScheduledRequest]:
        """Schedule up to `limit` tokens, in order. `keep_row` leaves a logit row for later work."""
        batch: list[ScheduledRequest] = []
        tokens_kept = budget.tokens - min(max(limit, 1), budget.tokens)
        rows_kept = keep_row and budget.logit_rows > 1
        for sequence in sequences:
            if budget.tokens <= tokens_kept or budget.logit_rows <= rows_kept or not budget.sequences:
                break
            if sequence.status in (SequenceStatus.NEW, SequenceStatus.WAITING):
                self.residency.admit(sequence)
            if sequence.status is not SequenceStatus.RUNNING:
                continue
            if num_tokens := self._chunk(
                sequence, budget.tokens - tokens_kept, budget.logit_rows - rows_kept
            ):
                batch.append(self._take(sequence, num_tokens, budget))
        return batch

    def _chunk(self, sequence: Sequence, max_tokens: int, max_rows: int) -> int:
        start, images = sequence.allocation.num_computed, sequence.request.images
        end = min(len(sequence.tokens), start + max_tokens)
        if sequence.unscored:
            end = min(end, sequence.unscored.start - 1 + max_rows)
        if images and images.bidirectional:
            end = next((max(span.start, start) for span in images.spans if span.start < end < span.end), end)
            if end == start:
                self._before_image = self._before_image or sequence
        return end - start

    def _take(self, sequence: Sequence, num_tokens: int, budget: Budget) -> ScheduledRequest:
        scheduled = ScheduledRequest(sequence, num_tokens)
        sequence.status = SequenceStatus.IN_FLIGHT
        # Shared before they are computed, so that prompts which arrive together compute a prefix once.
        self._cache.share(sequence.allocation, sequence.settled_hashes(scheduled.end))
        self._policy.advance(num_tokens)
        budget.tokens -= num_tokens
        budget.logit_rows -= len(scheduled.prompt_rows) + scheduled.chooses
        budget.sequences -= 1
        return scheduled
