"""Which sequences share the next pass, and which blocks they hold."""

from collections import deque
from math import ceil

from formwork.engine.cache.blocks import BlockPool
from formwork.engine.core.scheduled import ScheduledRequest
from formwork.engine.core.sequence import Sequence
from formwork.engine.protocols import RunnerInfo
from formwork.engine.speculative.drafter import Drafter
from formwork.engine.stats import Totals


class Scheduler:
    """Running sequences hold blocks, and are kept oldest first. Waiting ones hold none."""

    def __init__(self, info: RunnerInfo, max_running: int, drafter: Drafter, totals: Totals) -> None:
        self.pool = BlockPool(info.block_count, info.block_size)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.step_tokens = info.step_tokens
        self._info = info
        self._max_running = max_running
        self._drafter = drafter
        self._totals = totals

    def schedule(self) -> list[ScheduledRequest]:
        """Spend a step's budget: on running streams first, then on prompts, and what is left on drafts."""
        self._secure_blocks()
        budget = self.step_tokens
        # A budget that was cut for want of memory creeps back.
        self.step_tokens = min(budget + 1, self._info.step_tokens)
        places = min(self._share_of_sequences(), self._info.max_logit_rows)
        ready = deque(
            sorted((each for each in self.running if not each.in_flight), key=lambda each: each.gap)
        )
        batch: list[ScheduledRequest] = []
        while budget and len(batch) < places and (sequence := ready.popleft() if ready else self._admit()):
            work = ScheduledRequest(sequence, min(sequence.gap, budget))
            budget -= work.count
            sequence.in_flight = True
            # Shared before they are computed, so that prompts which arrive together compute a prefix once.
            self.pool.share(
                sequence.table, sequence.tokens, min(sequence.computed + work.count, sequence.committed)
            )
            batch.append(work)
        self._draft([work for work in batch if work.count == work.sequence.gap], budget)
        return batch

    def land(self, sequence: Sequence) -> None:
        """Take a sequence back from its step."""
        sequence.in_flight = False
        if sequence.error:
            sequence.fail(sequence.error)
        if sequence.done:
            self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Free all that a sequence holds. It must not be in flight."""
        if sequence in self.running:
            self.running.remove(sequence)
            self.pool.share(sequence.table, sequence.tokens, min(sequence.computed, sequence.committed))
        else:
            self.waiting.remove(sequence)
        self.pool.release(sequence.table)
        sequence.reply.release()

    def preempt(self, sequence: Sequence) -> None:
        """Take a sequence's blocks. When its turn comes again, it recomputes what the cache has lost."""
        self.running.remove(sequence)
        self.waiting.appendleft(sequence)
        self.pool.release(sequence.table)
        sequence.computed = 0
        self._totals.preemptions += 1

    def _secure_blocks(self) -> None:
        """Give every running sequence blocks for its known tokens, at the cost of the youngest."""
        unserved = deque(sequence for sequence in self.running if not sequence.in_flight)
        while unserved:
            if self.pool.grow(unserved[0].table, len(unserved[0].tokens)):
                unserved.popleft()
            else:
                self.preempt(unserved.pop())

    def _share_of_sequences(self) -> int:
        """Batches in flight split the sequences evenly."""
        return ceil(
            min(len(self.running) + len(self.waiting), self._max_running) / self._info.batches_in_flight
        )

    def _next_in_line(self) -> Sequence | None:
        """The first waiting sequence, with its opening forced run. That alone may finish it."""
        while self.waiting and not (sequence := self.waiting[0]).opened:
            with sequence.isolated():
                sequence.open()
            self._totals.prompt_tokens += len(sequence.request.prompt)
            self.land(sequence)
        return self.waiting[0] if self.waiting else None

    def _admit(self) -> Sequence | None:
        if len(self.running) >= self._max_running or (sequence := self._next_in_line()) is None:
            return None
        # The last token is always computed, for its logits.
        cached = self.pool.adopt_prefix(
            sequence.table, sequence.tokens[: min(sequence.committed, len(sequence.tokens) - 1)]
        )
        # A spare block for each running sequence keeps a newcomer from being preempted at once.
        headroom = len(self.running) * self.pool.block_size
        if self.pool.room(sequence.table) < len(sequence.tokens) + headroom:
            self.pool.release(sequence.table)
            return None
        self.pool.grow(sequence.table, len(sequence.tokens))
        sequence.computed = cached
        if not sequence.output.usage.forward_passes:
            self._count_hits(sequence, cached)
        self.running.append(self.waiting.popleft())
        return sequence

    def _count_hits(self, sequence: Sequence, cached: int) -> None:
        usage = sequence.output.usage
        usage.cached_tokens = min(cached, usage.prompt_tokens)
        self._totals.prefix_cache_queries += usage.prompt_tokens
        self._totals.prefix_cache_hits += usage.cached_tokens

    def _draft(self, choosing: list[ScheduledRequest], budget: int) -> None:
        spare_rows = self._info.max_logit_rows - len(choosing)
        for work in choosing:
            sequence = work.sequence
            room = min(budget, self.pool.room(sequence.table) - len(sequence.tokens))
            with sequence.isolated():
                self._drafter.extend(work, room, 1 if sequence.slow else 1 + spare_rows, len(choosing))
            if sequence.error:
                work.chain, work.rows = [], []
                continue
            self.pool.grow(sequence.table, len(sequence.tokens) + len(work.chain))
            budget -= len(work.chain)
            spare_rows -= len(work.rows) - 1
