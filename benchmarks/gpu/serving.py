"""The whole engine: its steps, how busy it keeps the device, and its documents a second."""

import asyncio
import json
import math
import statistics
import time
from collections.abc import AsyncIterator
from dataclasses import replace

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.figures import Figure
from benchmarks.gpu.workload import MAX_DOCUMENT_TOKENS, Plan, count_valid, random_prompts
from formwork.engine.engine import Engine
from formwork.engine.events import Delta
from formwork.engine.request import Request
from formwork.grammar.constraints import JsonSchema


async def measure_serving(engine: Engine, plan: Plan, baseline: float, on_gpu: bool) -> AsyncIterator[Figure]:
    for batch in plan.batches:
        rounds = [
            [
                await _step_seconds(engine, plan, batch, constraint)
                for constraint in (None, _many_documents(plan))
            ]
            for _ in range(1 + plan.rounds)
        ]
        free, constrained = map(statistics.median, zip(*rounds[1:], strict=True))
        detail = f"{1000 * constrained:.2f} ms against {1000 * free:.2f}"
        if math.isnan(free + constrained):
            detail = "the cache can't hold so many sequences at once"
        yield Figure(
            f"constrained step over free step, batch {batch}", constrained / free, detail, at_most=1.05
        )

    batch = plan.batches[1]
    rates = [await _documents_a_second(engine, plan, batch) for _ in range(1 + plan.rounds)]
    ours = max(rates[1:])
    detail = f"{ours:.1f} valid documents a second against {baseline:.1f}"
    speed_up = ours / baseline if baseline else math.nan
    yield Figure(f"speed-up over transformers with xgrammar, batch {batch}", speed_up, detail, at_least=5)

    # Last, since a profiler can leave launches slower for the rest of the process.
    busy = await _device_busy(engine, plan, batch) if on_gpu else math.nan
    yield Figure(f"share of time that the device is busy, batch {batch}", busy, "", at_least=0.9)


def _many_documents(plan: Plan) -> JsonSchema:
    """Too long to end within the steps that are timed."""
    return JsonSchema(
        json.dumps({"type": "array", "items": plan.schema, "minItems": 50}), whitespace="compact"
    )


async def _step_seconds(engine: Engine, plan: Plan, batch: int, constraint: JsonSchema | None) -> float:
    """The time between a sequence's tokens while all are generating, with one token a step."""

    async def arrivals(prompt: list[int]) -> list[float]:
        request = Request(
            prompt, constraint=constraint, max_tokens=plan.steps, coalesce=False, speculate=False
        )
        stream = await engine.submit(request)
        return [time.perf_counter() async for e in stream if isinstance(e, Delta) for _ in e.tokens]

    return seconds_a_step(await asyncio.gather(*map(arrivals, random_prompts(plan, batch))), plan.steps)


def seconds_a_step(runs: list[list[float]], steps: int) -> float:
    """From each sequence's times of arrival. NaN if the cache was too small for all to generate at once."""
    # A free sequence now and then draws the stop token, which must not cut the window short.
    whole = [times for times in runs if len(times) == steps] or runs
    start, end = max(times[0] for times in whole), min(times[-1] for times in whole)
    tokens = sum(start < moment <= end for times in runs for moment in times)
    return (end - start) * len(runs) / tokens if tokens else math.nan


async def _documents_a_second(engine: Engine, plan: Plan, batch: int) -> float:
    constraint = JsonSchema(json.dumps(plan.schema), whitespace="compact")

    async def document(prompt: list[int]) -> str:
        stream = await engine.submit(Request(prompt, constraint=constraint, max_tokens=MAX_DOCUMENT_TOKENS))
        return "".join([event.text async for event in stream if isinstance(event, Delta)])

    prompts = random_prompts(plan, batch)
    started = time.perf_counter()
    texts = await asyncio.gather(*map(document, prompts))
    seconds = time.perf_counter() - started
    return count_valid(plan, texts) / seconds


async def _device_busy(engine: Engine, plan: Plan, batch: int) -> float:
    """A short run, as each step leaves a thousand events to read."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        await _step_seconds(engine, replace(plan, steps=plan.steps // 3), batch, _many_documents(plan))
    on_device = [event.time_range for event in trace.events() if event.device_type == DeviceType.CUDA]
    return busy_share([(span.start, span.end) for span in on_device])


def busy_share(spans: list[tuple[float, float]]) -> float:
    """How much of the middle half of their extent the spans cover. That leaves out the run's two ends."""
    if not spans:
        return math.nan
    first, last = min(start for start, _ in spans), max(end for _, end in spans)
    half = (last - first) / 2
    reached, limit, busy = first + half / 2, last - half / 2, 0.0
    for start, end in sorted(spans):
        busy += max(0, min(end, limit) - max(start, reached))
        reached = max(reached, end)
    return busy / half
