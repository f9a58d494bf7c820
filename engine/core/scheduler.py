"""Which sequences share the next pass, and how many tokens each gets."""

from dataclasses import dataclass

from formwork.engine.cache.manager import CacheManager
from formwork.engine.core.policy import FairPolicy
from formwork.engine.core.residency import Residency
from formwork.engine.core.scheduled import ScheduledRequest
from formwork.engine.core.sequence import FINISHED, IN_FLIGHT, NEW, RUNNING, WAITING, Sequence
from formwork.engine.protocols import RunnerInfo
from formwork.engine.stats import Totals


@dataclass
class Budget:
    """The tokens and logit rows that a pass still has room for."""

    tokens: int
    logit_rows: int


class Scheduler:
    """Chooses the sequences of each pass, and how many tokens each gets.

    There are no prefill and decode phases: a step spends its budget on uncomputed tokens of any kind.
    """

    def __init__(self, info: RunnerInfo, cache: CacheManager, max_running: int, totals: Totals) -> None:
        self._policy = FairPolicy(info.step_tokens)
        max_running = min(max_running, info.recurrent.ring_count) if info.recurrent else max_running
        self.residency = Residency(cache, self._policy, max_running, totals)
        self.step_tokens = info.step_tokens
        self._info = info
        self._cache = cache
        self._before_image: Sequence | None = None
        """A sequence that is scheduled first, since its next image can't be split and missed a step."""

    def add(self, sequence: Sequence) -> None:
        self.residency.enqueue(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Removes a sequence whose client has left. If a pass holds it, that happens after the pass."""
        if sequence.status not in (IN_FLIGHT, FINISHED):
            self.residency.remove(sequence)

    def schedule(self, most_rows: int | None = None) -> tuple[list[ScheduledRequest], Budget]:
        """Chooses the next pass's batch, and returns it with the budget that is left for drafts.

        `most_rows` limits the logit rows before drafts.
        """
        residency, heavy_tokens = self.residency, self._policy.heavy_tokens
        residency.secure()
        budget = self._next_budget()
        withheld = max(budget.logit_rows - most_rows, 0) if most_rows else 0
        budget.logit_rows -= withheld
        urgent, self._before_image = [self._before_image] if self._before_image else [], None
        ordinary, heavy = self._policy.order(residency.running + residency.waiting)
        batch = self._fill(urgent, budget, budget.tokens)
        batch += self._fill(ordinary, budget, budget.tokens - heavy_tokens * bool(heavy), bool(heavy))
        contended = heavy and not all(each.priority.is_heavy for each in residency.running)
        batch += self._fill(heavy, budget, heavy_tokens if contended else budget.tokens)
        for scheduled in batch if self._info.recurrent else ():
            sequence = scheduled.sequence
            hashes = sequence.settled_hashes(scheduled.end)
            scheduled.state_plan = self._cache.plan_state(
                sequence.allocation, hashes, sequence.num_stable, scheduled.end
            )
        budget.logit_rows += withheld
        return batch, budget

    def release_early(self, batch: list[ScheduledRequest]) -> None:
        """For overlap scheduling: makes a pass's sequences schedulable again while the pass still runs.

        A sequence that samples gets a placeholder for its token. The device runs passes in order, so the
        caches can be treated as if this one had ended.
        """
        rows = 0
        for scheduled in batch:
            sequence = scheduled.sequence
            rows += len(scheduled.logit_rows)
            if scheduled.num_prompt_rows or sequence.host_time.slow:
                continue
            if scheduled.rows:
                row = scheduled.rows[0]
                if row.position + 1 == sequence.state.limit:
                    continue
                sequence.tokens.append(~(rows - 1) if row.sample.fixed is None else row.sample.fixed)
            self.update_from_output(scheduled)
            scheduled.released_early = True

    def update_from_output(self, scheduled: ScheduledRequest) -> None:
        """Returns a sequence to the scheduler after a pass, and rolls rejected tokens out of its caches."""
        sequence, allocation = scheduled.sequence, scheduled.sequence.allocation
        if not scheduled.released_early:
            sequence.status = RUNNING
            self._cache.commit(allocation, scheduled.size)
        elif sequence.status is IN_FLIGHT:
            return  # The next pass holds it, and is brought in line in its turn.
        if sequence.status is RUNNING and (scheduled.rows or not scheduled.released_early):
            self._keep_valid_tokens(scheduled)
        elif sequence.status is not FINISHED and (sequence.error or sequence.output.finished):
            self.residency.remove(sequence)

    def undo(self, batch: list[ScheduledRequest]) -> None:
        """Requeues the sequences of a forward pass that failed, and resets the prefix cache."""
        # The batch's blocks were shared in advance, and now hold no KV.
        self._cache.reset_prefix_cache()
        for scheduled in batch:
            sequence = scheduled.sequence
            sequence.output.usage.forward_passes -= 1
            if sequence.error or sequence.output.finished:
                self.residency.remove(sequence)
            else:
                sequence.state.truncate(len(sequence.tokens) - len(sequence.request.prompt))
                self.residency.preempt(sequence)

    def _keep_valid_tokens(self, scheduled: ScheduledRequest) -> None:
        sequence, allocation = scheduled.sequence, scheduled.sequence.allocation
        valid = min(scheduled.num_still_valid(), allocation.num_computed)
        if valid >= allocation.next_share and sequence.has_block_to_share:
            self._cache.share(allocation, sequence.settled_hashes(valid))
        if sequence.error or sequence.output.finished:
            self.residency.remove(sequence)
            return
        # The last token is always left to compute, for its logits.
        if valid < allocation.num_computed or valid == len(sequence.tokens):
            self._cache.roll_back(allocation, min(valid, len(sequence.tokens) - 1))
            if not allocation.tables:
                self.residency.requeue(sequence)
                return
        if self._info.windows:
            self._cache.slide_windows(allocation, sequence.num_stable)
        if scheduled.rows:
            self._policy.note_choice(sequence)

    def _next_budget(self) -> Budget:
        tokens = self.step_tokens
        # A budget that was cut for want of memory creeps back.
        self.step_tokens = min(tokens + 1, self._info.step_tokens)
        return Budget(tokens, self._info.max_logit_rows)

    def _fill(
        self, sequences: list[Sequence], budget: Budget, limit: int, keep_row: bool = False
    ) -> list[ScheduledRequest]:
        """Adds sequences to a batch in order, up to `limit` tokens. `keep_row` spares one logit row."""
        batch: list[ScheduledRequest] = []
        tokens_kept = budget.tokens - min(max(limit, 1), budget.tokens)
        rows_kept = keep_row and budget.logit_rows > 1
        tokens, rows = budget.tokens - tokens_kept, budget.logit_rows - rows_kept
        for sequence in sequences:
            if tokens <= 0 or rows <= 0:
                break
            if sequence.status is not RUNNING and not (
                sequence.status in (NEW, WAITING) and self.residency.admit(sequence)
            ):
                continue
            num_tokens = len(sequence.tokens) - sequence.allocation.num_computed
            if num_tokens > tokens or sequence.unscored or sequence.request.images:
                num_tokens = self._chunk(sequence, tokens, rows)
            if num_tokens:
                batch.append(scheduled := self._take(sequence, num_tokens))
                tokens -= num_tokens
                rows -= scheduled.num_prompt_rows + scheduled.chooses
        self._policy.advance(budget.tokens - tokens_kept - tokens)
        budget.tokens, budget.logit_rows = tokens + tokens_kept, rows + rows_kept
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

    def _take(self, sequence: Sequence, num_tokens: int) -> ScheduledRequest:
        scheduled = ScheduledRequest(sequence, num_tokens)
        sequence.status = IN_FLIGHT
        sequence.output.usage.forward_passes += 1
        # Shared before they are computed, so that prompts which arrive together compute a prefix once.
        if scheduled.end >= sequence.allocation.next_share and sequence.has_block_to_share:
            self._cache.share(sequence.allocation, sequence.settled_hashes(scheduled.end))
        return scheduled
