"""A step's bitmasks: one buffer for all its constrained rows, filled while the model runs."""

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor

from formwork.engine.core.host_time import Stopwatch
from formwork.engine.core.scheduled import LogitRow, ScheduledRequest
from formwork.engine.protocols import Masks, Sampler, SampleRow
from formwork.engine.stats import Totals

MASK_THREADS = min(1 + (os.cpu_count() or 1) // 4, 4)
DEAR_MASK_SECONDS = 100e-6
"""The time to compute a token mask above which more threads help.

For quicker masks, they would only contend for the GIL.
"""


class MaskFiller:
    """Collects the grammars' token masks for a step. Masks that aren't cached are computed on other threads.

    `start` is for the event loop, and `wait` for the device's thread.
    """

    def __init__(self, sampler: Sampler, totals: Totals) -> None:
        self._sampler = sampler
        self._totals = totals
        self._threads = ThreadPoolExecutor(MASK_THREADS, "formwork-masks")
        self._fillings: list[Future[float]] = []
        self._count = 0
        self._are_dear = False

    def start(self, batch: list[ScheduledRequest], rows: list[LogitRow]) -> Masks | None:
        """Starts computing a batch's token masks on other threads. `rows` are all of its logit rows."""
        if not (constrained := sum([row.constrained for row in rows])):
            return None
        self._totals.masks += constrained
        known = {id(row.mask): row.mask for row in rows if row.mask is not None}
        index_of = {key: index for index, key in enumerate(known)}
        indexes, masked, used = [], [], len(known)
        for scheduled in batch:
            first = used
            for row in scheduled.logit_rows:
                if row.mask is not None:
                    indexes.append(index_of[id(row.mask)])
                else:
                    indexes.append(used if row.constrained else -1)
                    used += row.constrained
            if used > first:
                masked.append((scheduled, used))
        masks, self._count = Masks(self._sampler.mask_buffer(used), indexes), used - len(known)
        for index, mask in enumerate(known.values()):
            masks.bits[index] = mask
        threads = min(MASK_THREADS if self._are_dear else 1, len(masked))
        self._fillings = [self._threads.submit(_fill, masks, masked[n::threads]) for n in range(threads)]
        return masks

    def wait(self) -> None:
        fillings, self._fillings = self._fillings, []
        if fillings:
            seconds = sum(filling.result() for filling in fillings)
            self._totals.mask_seconds += seconds
            self._are_dear = seconds > DEAR_MASK_SECONDS * self._count

    def close(self) -> None:
        self._threads.shutdown()


def masks_for_head(masks: Masks | None, rows: list[SampleRow]) -> Masks | None:
    """Returns the token masks that let the LM head skip illegal tokens' logits.

    A row that measures the legal tokens' probability needs all logits, so it gets no mask.
    """
    if masks is None:
        return None
    return Masks(
        masks.bits, [-1 if row.measures_mask else index for row, index in zip(rows, masks.rows, strict=True)]
    )


def _fill(masks: Masks, share: list[tuple[ScheduledRequest, int]]) -> float:
    """Fills one thread's share of a step's masks, and returns the processor time that it took."""
    started, stopwatch = time.thread_time(), Stopwatch()
    for scheduled, index in share:
        sequence = scheduled.sequence
        if sequence.next_mask is not None:
            masks.bits[index - 1] = sequence.next_mask
            continue
        try:
            # Drafting left the constraint at the draft's end, so the masks are filled walking back.
            for row in reversed(scheduled.rows):
                if row.constrained and row.mask is None:
                    index -= 1
                    sequence.state.truncate(row.position)
                    sequence.state.fill_mask(masks.bits[index])
        except Exception as error:
            sequence.note_failure(error)
        stopwatch.end_turn(sequence.host_time)
    return time.thread_time() - started
