"""The whole engine: its steps, how busy it keeps the device, and its documents a second."""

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
from benchmarks.gpu.workload import MAX_DOCUMENT_TOKENS, Plan, RandomCheckpoint, count_valid, random_prompts
from formwork.engine.engine import Engine
from formwork.engine.events import Delta
from formwork.engine.protocols import RunnerInfo
from formwork.engine.request import Request
from formwork.grammar.constraints import JsonSchema


async def measure_steps(
    engine: Engine, plan: Plan, checkpoint: RandomCheckpoint, bytes_a_second: float
) -> AsyncIterator[Figure]:
    """Medians of the rounds after one to warm up. In a round, a constrained run follows a free one."""
    one, some, many = plan.batches
    long = replace(plan, prompt_tokens=plan.long_prompt_tokens, rounds=1)
    for run, batch in [(plan, one), (plan, some), (long, one), (long, some), (plan, many)]:
        name = f"batch {batch}, prompts of {run.prompt_tokens}"
        if not cache_holds(engine.info, batch, run.prompt_tokens + run.steps):
            yield Figure(f"steps, {name}", math.nan, "not measured: this card's cache is too small")
            continue
        prompts = random_prompts(run, batch)
        # With the prompts in the prefix cache, all sequences start together.
        await asyncio.gather(*(_arrivals(engine, Request(prompt, max_tokens=1)) for prompt in prompts))
        rounds = [
            [await _step_seconds(engine, prompts, run.steps, each) for each in (None, _many_documents(run))]
            for _ in range(1 + run.rounds)
        ]
        free, constrained = map(statistics.median, zip(*rounds[1:], strict=True))
        read = checkpoint.step_bytes(batch * (run.prompt_tokens + run.steps / 2)) / bytes_a_second
        # The largest batch is bound by arithmetic, not by reading.
        floor = None if batch == many else checkpoint.architecture.most_reads
        yield Figure(f"free step over one read, {name}", free / read, _against(free, read), at_most=floor)
        yield Figure(
            "  constrained step over free step", constrained / free, _against(constrained, free), at_most=1.05
        )


def cache_holds(info: RunnerInfo, sequences: int, tokens: int) -> bool:
    return sequences * (tokens // info.block_size + 1) <= info.block_count


def _against(seconds: float, other: float) -> str:
    return f"{1000 * seconds:.2f} ms against {1000 * other:.2f}"


async def measure_throughput(
    engine: Engine, plan: Plan, baseline: float, on_gpu: bool
) -> AsyncIterator[Figure]:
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
    runs = (_arrivals(engine, replace(request, prompt=prompt)) for prompt in prompts)
    return seconds_a_step(await asyncio.gather(*runs))


async def _arrivals(engine: Engine, request: Request) -> list[float]:
    stream = await engine.submit(request)
    return [time.perf_counter() async for event in stream if isinstance(event, Delta) for _ in event.tokens]


def seconds_a_step(runs: list[list[float]]) -> float:
    """From each sequence's times of arrival. NaN if at no time all were generating."""
    start, end = max(times[0] for times in runs), min(times[-1] for times in runs)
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
        await _step_seconds(engine, random_prompts(plan, batch), plan.steps // 3, _many_documents(plan))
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
