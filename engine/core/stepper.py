"""The step: schedule, draft, run the model, sample, accept."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from formwork.engine.core.acceptor import Acceptor
from formwork.engine.core.masks import MaskFiller, masks_for_head
from formwork.engine.core.scheduled import LogitRow, ScheduledRequest
from formwork.engine.core.scheduler import Budget, Scheduler
from formwork.engine.errors import EngineError
from formwork.engine.protocols import Masks, OverlapRunner, Runner, Sample, Sampler
from formwork.engine.stats import Totals

MIN_STEP_TOKENS = 16

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


class Overlap(Enum):
    """How a step overlaps the host's work with the device's."""

    NONE = auto()
    """No overlap: a step waits for its samples, and the device is idle until the next is launched."""
    SCHEDULING = auto()
    """Overlap scheduling: a pass is launched before the last one's tokens have reached the host.

    The device feeds them in itself. There can be no drafts, and a forced run is computed one pass later.
    """
    HALVES = auto()
    """Two half-batches take turns: the CPU prepares one while the GPU runs the other's forward pass.

    The weights are read once for each half.
    """


class Speculator(Protocol):
    def extend(self, batch: list[ScheduledRequest], budget: Budget) -> None:
        """Chooses where each sequence of a batch samples, and spends the spare token budget on drafts."""

    def choose_overlap(self, sequences: int) -> Overlap:
        """Chooses how to overlap CPU and GPU work so that the GPU idles least, with this many sequences."""

    def observe(
        self, batch: list[ScheduledRequest], seconds: float, host_seconds: float, overlap: Overlap
    ) -> None:
        """Learns from a step's time, and from the part of it that the host was busy, if it can overlap."""


class _Launched(NamedTuple):
    batch: list[ScheduledRequest]
    samples: Callable[[], list[Sample]]
    overlap: Overlap


class Stepper:
    """Runs the engine's steps. At most one pass is on the device while the host prepares the next."""

    def __init__(
        self,
        runner: Runner,
        sampler: Sampler,
        scheduler: Scheduler,
        speculator: Speculator,
        acceptor: Acceptor,
        totals: Totals,
    ) -> None:
        self._runner = runner
        self._overlap_runner = runner if isinstance(runner, OverlapRunner) else None
        self._sampler = sampler
        self._scheduler = scheduler
        self._speculator = speculator
        self._acceptor = acceptor
        self._totals = totals
        self._masks = MaskFiller(sampler, totals)
        self._device = ThreadPoolExecutor(1, "formwork-device")
        self._launched: _Launched | None = None
        """The forward pass that is still in flight on the device, while the host prepares the next one."""
        self._started = self._host_started = 0.0

    async def step(self) -> bool:
        """Runs one step of the engine. Returns False if there was nothing to do."""
        residency = self._scheduler.residency
        sequences = min(len(residency.running) + len(residency.waiting), residency.max_running)
        overlap = self._speculator.choose_overlap(sequences) if self._overlap_runner else Overlap.NONE
        if self._launched and self._launched.overlap is not overlap:
            await self._accept_launched()
        if not self._launched:
            self._started, self._host_started = time.perf_counter(), time.thread_time()
        # One more than half, so that one of the two passes has room for whatever is waiting.
        batch, budget = self._scheduler.schedule(sequences // 2 + 1 if overlap is Overlap.HALVES else None)
        if not batch:
            return await self._accept_launched() is not None
        try:
            if overlap is Overlap.NONE:
                await self._run_through(batch, budget)
            elif overlap is Overlap.SCHEDULING:
                await self._run_overlapped(batch)
            else:
                await self._run_half(batch, budget)
        except MemoryError:
            await self._accept_launched()
            self._retry_smaller(batch)
        return True

    def close(self) -> None:
        self._device.shutdown()
        self._masks.close()
        self._acceptor.close()
        # Whoever still holds the engine must not keep the device's memory alive.
        del self._runner, self._overlap_runner, self._sampler, self._masks, self._launched

    async def _run_through(self, batch: list[ScheduledRequest], budget: Budget) -> None:
        self._speculator.extend(batch, budget)
        rows = [row for scheduled in batch for row in scheduled.logit_rows]
        samples = await self._on_device(self._whole_pass, batch, rows, self._masks.start(batch, rows))
        self._accept(batch, samples, Overlap.NONE)

    async def _run_overlapped(self, batch: list[ScheduledRequest]) -> None:
        hidden = await self._on_device(self._forward, batch)
        samples = await self._accept_launched() or []
        for scheduled in batch:
            scheduled.catch_up(samples)
        await self._launch_sampling(batch, hidden, Overlap.SCHEDULING)
        self._scheduler.release_early(batch)

    async def _run_half(self, batch: list[ScheduledRequest], budget: Budget) -> None:
        self._speculator.extend(batch, budget)
        hidden = await self._on_device(self._forward, batch)
        await self._accept_launched()  # Only then is the masks' buffer free.
        await self._launch_sampling(batch, hidden, Overlap.HALVES)

    async def _launch_sampling(self, batch: list[ScheduledRequest], hidden: Tensor, overlap: Overlap) -> None:
        rows = [row for scheduled in batch for row in scheduled.logit_rows]
        result = await self._on_device(self._sample, hidden, rows, self._masks.start(batch, rows))
        self._launched = _Launched(batch, result, overlap)

    async def _accept_launched(self) -> list[Sample] | None:
        launched, self._launched = self._launched, None
        if launched is None:
            return None
        samples = await self._on_device(launched.samples)
        self._accept(launched.batch, samples, launched.overlap)
        return samples

    def _accept(self, batch: list[ScheduledRequest], samples: list[Sample], overlap: Overlap) -> None:
        self._acceptor.accept(batch, samples)
        started, self._started = self._started, time.perf_counter()
        host_started, self._host_started = self._host_started, time.thread_time()
        # On a CPU, the host and the device are one.
        host_seconds = self._host_started - host_started if self._overlap_runner else 0.0
        self._speculator.observe(batch, self._started - started, host_seconds, overlap)

    def _on_device(self, work: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        return asyncio.wrap_future(self._device.submit(work, *arguments))

    def _whole_pass(
        self, batch: list[ScheduledRequest], rows: list[LogitRow], masks: Masks | None
    ) -> list[Sample]:
        """Runs a forward pass and its sampling as one job, so the device never waits for the event loop."""
        try:
            hidden = self._forward(batch)
        finally:
            # Even after a failure, no sequence may return to the loop while its masks are being filled.
            self._masks.wait()
        return self._sample(hidden, rows, masks)()

    def _forward(self, batch: list[ScheduledRequest]) -> Tensor:
        started, segments = time.perf_counter(), [scheduled.segment() for scheduled in batch]
        if self._overlap_runner and self._launched and self._launched.overlap is Overlap.SCHEDULING:
            hidden = self._overlap_runner.forward_after(segments, self._sampler.sampled)
        else:
            hidden = self._runner.forward(segments)
        self._totals.forward_passes += 1
        self._totals.forward_seconds += time.perf_counter() - started
        return hidden

    def _sample(
        self, hidden: Tensor, rows: list[LogitRow], masks: Masks | None
    ) -> Callable[[], list[Sample]]:
        self._masks.wait()
        if not rows:
            return list
        choices = [row.sample for row in rows]
        return self._sampler.sample(
            self._runner.logits(hidden, masks_for_head(masks, choices)), choices, masks
        )

    def _retry_smaller(self, batch: list[ScheduledRequest]) -> None:
        """Halves the step's token budget after running out of memory, or fails a sequence if it can't."""
        tokens = sum(scheduled.size for scheduled in batch)
        logger.warning("A pass of %d tokens ran out of memory", tokens)
        self._scheduler.step_tokens = max(tokens // 2, MIN_STEP_TOKENS)
        if tokens <= MIN_STEP_TOKENS:
            batch[-1].sequence.error = EngineError(
                "The device ran out of memory. Try a smaller --kv-cache-tokens."
            )
        self._scheduler.undo(batch)
