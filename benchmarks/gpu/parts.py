"""The parts of the GPU benchmark. Each loads one model, and takes its most important measurements first."""

import gc
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from benchmarks.gpu import steps, throughput
from benchmarks.gpu.baseline import baseline_documents_a_second
from benchmarks.gpu.figures import Figure, Report
from benchmarks.gpu.sampling import measure_sampling
from benchmarks.gpu.server import measure_server
from benchmarks.gpu.timing import bytes_a_second
from benchmarks.gpu.workload import CARD, Plan, RandomCheckpoint, Subject, largest_that_fits
from formwork.engine.loading import load_engine
from formwork.engine.options import EngineOptions
from formwork.engine.weights.modules import whole_model

REFERENCE = "bf16"
"""The part of the GPU benchmark with which the others are compared."""


async def _bf16(plan: Plan, report: Report) -> None:
    one, some, many = plan.batches
    async with _loaded(plan, largest_that_fits(plan), report) as subject:
        floor = subject.checkpoint.architecture.most_reads
        await _collect(
            report,
            *(steps.measure_free(subject, batch, most_reads=floor) for batch in (one, some)),
            throughput.measure_prompts(subject),
            *(throughput.measure_extraction(subject, batch) for batch in plan.batches),
            *(steps.measure_free(subject, batch, long=True, most_reads=floor) for batch in (one, some)),
            steps.measure_free(subject, many),  # It is bound by arithmetic, and not by reading.
            *(steps.measure_constrained(subject, batch) for batch in plan.batches),
            throughput.measure_documents(subject, some),
            # Last, since a profiler can leave launches slower for the rest of the process.
            steps.measure_busy(subject, some),
        )


async def _quantized(plan: Plan, report: Report, prompt_floor: float | None = None, **options: Any) -> None:
    async with _loaded(plan, largest_that_fits(plan), report, **options) as subject:
        await _collect(
            report,
            _with_speed_up(throughput.measure_prompts(subject), report, prompt_floor),
            *(_with_speed_up(steps.measure_free(subject, batch), report) for batch in plan.batches),
            _with_speed_up(throughput.measure_extraction(subject, plan.batches[1]), report),
        )


async def _fp8_cache(plan: Plan, report: Report) -> None:
    async with _loaded(plan, largest_that_fits(plan), report, kv_cache_dtype="fp8") as subject:
        measurements = (steps.measure_free(subject, batch, long=True) for batch in plan.batches[:2])
        await _collect(report, *(_with_speed_up(each, report) for each in measurements))


async def _other_model(plan: Plan, report: Report, role: str) -> None:
    if not (checkpoint := RandomCheckpoint(plan, getattr(plan, role))).fits:
        report.add(Figure(checkpoint.name, math.nan, "not measured: it does not fit this card"))
        return
    async with _loaded(plan, checkpoint, report) as subject:
        await _collect(
            report,
            *(steps.measure_free(subject, batch) for batch in plan.batches[:2]),
            throughput.measure_prompts(subject),
            throughput.measure_extraction(subject, plan.batches[1]),
        )


async def _sampling(plan: Plan, report: Report) -> None:
    for batch in plan.batches:
        with report.catching_faults():
            for figure in measure_sampling(plan, batch):
                report.add(figure)


async def _baseline(plan: Plan, report: Report) -> None:
    checkpoint, batch = largest_that_fits(plan), plan.batches[1]
    model = whole_model(checkpoint, CARD, plan.dtype)
    theirs = baseline_documents_a_second(model, checkpoint.tokenizer, plan, batch)
    report.add(Figure(name := throughput.DOCUMENTS.format(batch), theirs, "transformers with xgrammar"))
    report.add(_ratio("speed-up over transformers", report.value(REFERENCE, name), theirs, floor=5))


PARTS: dict[str, Callable[[Plan, Report], Coroutine[None, None, None]]] = {
    REFERENCE: _bf16,
    "fp8": partial(_quantized, quantize="fp8", prompt_floor=1.4),
    "int4": partial(_quantized, quantize="int4"),
    "hybrid": partial(_other_model, role="hybrid"),
    "fp8-kv": _fp8_cache,
    "sampling": _sampling,
    "small": partial(_other_model, role="small"),
    "baseline": _baseline,
    "server": measure_server,
}


@asynccontextmanager
async def _loaded(
    plan: Plan, checkpoint: RandomCheckpoint, report: Report, **options: Any
) -> AsyncIterator[Subject]:
    """Loads an engine for a measurement as the server does, with no device named."""
    memory_speed = bytes_a_second(plan.probe_bytes)
    report.add(Figure("the card's memory, terabytes a second", memory_speed / 1e12))
    options |= {"max_running": plan.batches[-1], "step_tokens": plan.step_tokens}
    started = time.monotonic()
    async with load_engine(EngineOptions(model=checkpoint.name, **options), checkpoint=checkpoint) as engine:
        report.add(Figure("seconds to load", time.monotonic() - started, checkpoint.name))
        print(engine.info.description, flush=True)
        gc.freeze()  # As the server does once it has loaded.
        try:
            yield Subject(engine, plan, checkpoint, memory_speed)
        finally:
            gc.unfreeze()


async def _collect(report: Report, *measurements: AsyncIterator[Figure]) -> None:
    for figures in measurements:
        with report.catching_faults():
            async for figure in figures:
                report.add(figure)


async def _with_speed_up(
    figures: AsyncIterator[Figure], report: Report, floor: float | None = None
) -> AsyncIterator[Figure]:
    """Yields a benchmark part's measurements, and its throughput's ratio to that of the bf16 part."""
    yield (rate := await anext(figures))
    name = f"speed-up over {REFERENCE}: {rate.name}"
    yield _ratio(name, rate.value, report.value(REFERENCE, rate.name), floor)
    async for figure in figures:
        yield figure


def _ratio(name: str, value: float, other: float, floor: float | None) -> Figure:
    if math.isnan(value) or not other > 0:
        return Figure(name, math.nan, "not measured: one of the two rates is missing")
    return Figure(name, value / other, f"{value:.1f} against {other:.1f}", at_least=floor)
