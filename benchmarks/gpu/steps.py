"""Measures how long the engine's decode steps take, and how busy they keep the GPU."""

import asyncio
import json
import math
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.figures import Figure
from benchmarks.gpu.workload import Plan, Subject, random_prompts
from formwork.engine.engine import Engine
from formwork.engine.events import Delta
from formwork.engine.request import Request
from formwork.grammar.constraints import JsonSchema

_TOO_SMALL = "not measured: this card's cache is too small"


async def measure_free(
    subject: Subject, batch: int, long: bool = False, most_reads: float | None = None
) -> AsyncIterator[Figure]:
    plan = subject.plan
    tokens = plan.long_prompt_tokens if long else plan.prompt_tokens
    case = f"batch {batch}, prompts of {tokens}"
    if not (times := await _median_steps(subject, batch, tokens, [None])):
        yield Figure(f"free steps a second, {case}", math.nan, _TOO_SMALL)
        return
    (step,), options = times, subject.engine.options
    read = subject.checkpoint.step_bytes(batch, tokens + plan.steps / 2, options) / subject.bytes_a_second
    yield Figure(f"free steps a second, {case}", 1 / step)
    yield Figure(f"free step over one read, {case}", step / read, _against(step, read), at_most=most_reads)


async def measure_constrained(subject: Subject, batch: int) -> AsyncIterator[Figure]:
    plan, name = subject.plan, f"constrained step over free step, batch {batch}"
    if times := await _median_steps(subject, batch, plan.prompt_tokens, [None, _many_documents(plan)]):
        free, constrained = times
        yield Figure(name, constrained / free, _against(constrained, free), at_most=1.05)
    else:
        yield Figure(name, math.nan, _TOO_SMALL)


async def measure_busy(subject: Subject, batch: int) -> AsyncIterator[Figure]:
    """Measures the share of time that the card is busy, over a short run with torch's profiler."""
    plan = subject.plan
    prompts = random_prompts(plan, batch, plan.prompt_tokens)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        await _step_seconds(subject.engine, prompts, plan.steps // 3, _many_documents(plan))
    spans = [event.time_range for event in trace.events() if event.device_type == DeviceType.CUDA]
    busy = busy_share([(span.start, span.end) for span in spans])
    yield Figure(f"share of time that the card is busy, batch {batch}", busy, at_least=0.9)


async def _median_steps(
    subject: Subject, batch: int, tokens: int, constraints: list[JsonSchema | None]
) -> list[float]:
    """Returns the median decode step time under each constraint. Empty if the batch doesn't fit."""
    engine, plan = subject.engine, subject.plan
    blocks = batch * ((tokens + plan.steps) // engine.info.block_size + 1)
    if blocks > engine.info.block_count or batch > engine.scheduler.residency.max_running:
        return []
    prompts = random_prompts(plan, batch, tokens)
    # With the prompts in the prefix cache, all sequences start together.
    await asyncio.gather(*(arrivals(engine, Request(prompt, max_tokens=1)) for prompt in prompts))
    rounds = [
        [await _step_seconds(engine, prompts, plan.steps, each) for each in constraints]
        for _ in range(1 + plan.rounds)
    ]
    return list(map(statistics.median, zip(*rounds[1:], strict=True)))


def _against(seconds: float, other: float) -> str:
    return f"{1000 * seconds:.2f} ms against {1000 * other:.2f}"


def _many_documents(plan: Plan) -> JsonSchema:
    """Returns a schema whose replies are too long to end within the steps that are timed."""
    return JsonSchema(
        json.dumps({"type": "array", "items": plan.schema, "minItems": 50}), whitespace="compact"
    )


async def _step_seconds(
    engine: Engine, prompts: Sequence[list[int]], steps: int, constraint: JsonSchema | None
) -> float:
    """The time between a sequence's tokens while all are generating, with one token a step."""
    request = Request(
        [],
        constraint=constraint,
        max_tokens=steps,
        ignore_eos=not constraint,
        coalesce=False,
        speculate=False,
    )
    runs = (arrivals(engine, replace(request, prompt=prompt)) for prompt in prompts)
    return seconds_a_step(await asyncio.gather(*runs))


async def arrivals(engine: Engine, request: Request) -> list[float]:
    stream = await engine.submit(request)
    return [time.perf_counter() async for event in stream if isinstance(event, Delta) for _ in event.tokens]


def seconds_a_step(runs: list[list[float]]) -> float:
    """Computes a step's time from each sequence's token times. NaN if they never all ran at once."""
    start, end = max(times[0] for times in runs), min(times[-1] for times in runs)
    tokens = sum(start < moment <= end for times in runs for moment in times)
    return (end - start) * len(runs) / tokens if tokens else math.nan


def busy_share(spans: list[tuple[float, float]]) -> float:
    """Returns the share of time that the GPU was busy, over the middle half of a profiled run."""
    if not spans:
        return math.nan
    first, last = min(start for start, _ in spans), max(end for _, end in spans)
    half = (last - first) / 2
    reached, limit, busy = first + half / 2, last - half / 2, 0.0
    for start, end in sorted(spans):
        busy += max(0, min(end, limit) - max(start, reached))
        reached = max(reached, end)
    return busy / half
