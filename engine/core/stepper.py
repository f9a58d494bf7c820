"""The step: schedule, draft, run the model, sample, accept."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from torch import Tensor

from formwork.engine.core.acceptor import Acceptor
from formwork.engine.core.masks import fill_masks, lay_out_masks, masks_for_head
from formwork.engine.core.scheduled import ScheduledRequest
from formwork.engine.core.scheduler import Budget, Scheduler
from formwork.engine.errors import EngineError
from formwork.engine.protocols import Masks, Runner, Sample, Sampler
from formwork.engine.stats import Totals

MIN_STEP_TOKENS = 16
MASK_THREADS = min(1 + (os.cpu_count() or 1) // 4, 4)

logger = logging.getLogger(__name__)


class Speculator(Protocol):
    def extend(self, batch: list[ScheduledRequest], budget: Budget) -> None:
        """Give each sequence that chooses its logit rows, and spend what is left of the budget on drafts."""

    def observe(self, tokens: int, rows: int, seconds: float) -> None:
        """What a step held, and how long it took."""


class Stepper:
    """Several `step`s may run at once, on different sequences. The device takes their work in order."""

    def __init__(
        self, runner: Runner, scheduler: Scheduler, speculator: Speculator, acceptor: Acceptor, totals: Totals
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._speculator = speculator
        self._acceptor = acceptor
        self._totals = totals
        self._device = ThreadPoolExecutor(1, "formwork-device")
        self._host = ThreadPoolExecutor(MASK_THREADS + runner.info.batches_in_flight, "formwork-host")
        self._pipelined = runner.info.batches_in_flight > 1
        # A batch may read blocks that the one before it fills. And only if that one's sampling is
        # ahead on the device can its results be worked on during this one's pass.
        self._launching = asyncio.Lock()

    async def step(self, sampler: Sampler) -> bool:
        """Returns False if there was nothing to do."""
        async with self._launching:
            started = time.perf_counter()
            batch, budget = self._scheduler.schedule()
            if not batch:
                return False
            self._speculator.extend(batch, budget)
            masks = lay_out_masks(batch, sampler)
            launch = self._device.submit(self._launch, batch, masks, self._start_masks(batch), sampler)
            try:
                result = await asyncio.wrap_future(launch)
            except MemoryError:
                self._retry_smaller(batch)
                return True
        # With another batch in flight, waiting elsewhere leaves the loop free to launch it.
        samples = await asyncio.wrap_future(self._host.submit(result)) if self._pipelined else result()
        self._acceptor.accept(batch, samples)
        self._speculator.observe(
            sum(each.size for each in batch), len(samples), time.perf_counter() - started
        )
        return True

    def close(self) -> None:
        self._device.shutdown()
        self._host.shutdown()
        self._acceptor.close()
        # Whoever still holds the engine must not keep the weights alive.
        del self._runner

    def _start_masks(self, batch: list[ScheduledRequest]) -> list[Future[float]]:
        masked = [scheduled for scheduled in batch if scheduled.masks is not None]
        self._totals.masks += sum(row.constrained for scheduled in masked for row in scheduled.rows)
        shares = [masked[thread::MASK_THREADS] for thread in range(min(MASK_THREADS, len(masked)))]
        return [self._host.submit(fill_masks, share) for share in shares]

    def _launch(
        self,
        batch: list[ScheduledRequest],
        masks: Masks | None,
        fillings: list[Future[float]],
        sampler: Sampler,
    ) -> Callable[[], list[Sample]]:
        """All of a step's work for the device is one job, since each trip back to the loop leaves it idle."""
        try:
            hidden = self._forward(batch)
        finally:
            # Even after a failure, no sequence may return to the loop while its masks are being filled.
            seconds = sum(filling.result() for filling in fillings)
            self._totals.mask_seconds += seconds
        rows = [row.sample for scheduled in batch for row in scheduled.logit_rows]
        if not rows:
            return list
        return sampler.sample(self._runner.logits(hidden, masks_for_head(masks, rows)), rows, masks)

    def _forward(self, batch: list[ScheduledRequest]) -> Tensor:
        started = time.perf_counter()
        hidden = self._runner.forward([scheduled.segment() for scheduled in batch])
        self._totals.forward_passes += 1
        self._totals.forward_seconds += time.perf_counter() - started
        return hidden

    def _retry_smaller(self, batch: list[ScheduledRequest]) -> None:
        """After running out of memory, try again with half as much, or fail what can't be made smaller."""
        tokens = sum(scheduled.size for scheduled in batch)
        logger.warning("A pass of %d tokens ran out of memory", tokens)
        self._scheduler.step_tokens = max(tokens // 2, MIN_STEP_TOKENS)
        if tokens <= MIN_STEP_TOKENS:
            batch[-1].sequence.error = EngineError(
                "The device ran out of memory. Try a smaller --kv-cache-tokens."
            )
        self._scheduler.undo(batch)
