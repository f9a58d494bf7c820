"""Whole requests: how fast the engine reads prompts, and how many valid documents it writes."""

import asyncio
import json
import statistics
import time
from collections.abc import AsyncIterator
from functools import partial

from benchmarks.gpu.figures import Figure
from benchmarks.gpu.steps import arrivals
from benchmarks.gpu.workload import MAX_DOCUMENT_TOKENS, Subject, count_valid, random_prompts
from formwork.engine.events import Delta
from formwork.engine.request import Request
from formwork.grammar.constraints import JsonSchema

DOCUMENTS = "valid documents a second, short prompts, batch {}"


async def measure_prompts(subject: Subject) -> AsyncIterator[Figure]:
    """Measures how fast new prompts are read: the median of the rounds after one to warm up."""
    plan, rates = subject.plan, []
    for _ in range(1 + plan.rounds):
        prompts = random_prompts(plan, plan.prompts_at_once, plan.long_prompt_tokens)
        started = time.perf_counter()
        await asyncio.gather(*(arrivals(subject.engine, Request(each, max_tokens=1)) for each in prompts))
        rates.append(sum(map(len, prompts)) / (time.perf_counter() - started))
    yield Figure(
        f"prompt tokens a second, prompts of {plan.long_prompt_tokens}", statistics.median(rates[1:])
    )


async def measure_extraction(subject: Subject, batch: int) -> AsyncIterator[Figure]:
    """Measures extraction: shared instructions, a new document each time, and a short JSON reply."""
    plan, totals = subject.plan, subject.engine.totals
    (instructions,) = random_prompts(plan, 1, plan.instruction_tokens)

    def prompts(count: int) -> list[list[int]]:
        return [instructions + document for document in random_prompts(plan, count, plan.document_tokens)]

    await _documents_a_second(subject, prompts(1), batch)  # Compiles the schema, and caches the instructions.
    count, passes = max(2 * batch, 2 * plan.rounds), totals.forward_passes
    rate = await _documents_a_second(subject, prompts(count), batch)
    detail = f"{count} documents of {plan.document_tokens} tokens, in {totals.forward_passes - passes} passes"
    yield Figure(f"extracted documents a second, batch {batch}", rate, detail)


async def measure_documents(subject: Subject, batch: int) -> AsyncIterator[Figure]:
    """Measures JSON documents a second on the transformers baseline's workload, in the best round."""
    plan = subject.plan
    prompts = partial(random_prompts, plan, batch, plan.prompt_tokens)
    rates = [await _documents_a_second(subject, prompts(), batch) for _ in range(1 + plan.rounds)]
    yield Figure(DOCUMENTS.format(batch), max(rates[1:]))


async def _documents_a_second(subject: Subject, prompts: list[list[int]], batch: int) -> float:
    constraint = JsonSchema(json.dumps(subject.plan.schema), whitespace="compact")
    places = asyncio.Semaphore(batch)

    async def document(prompt: list[int]) -> str:
        async with places:
            request = Request(prompt, constraint=constraint, max_tokens=MAX_DOCUMENT_TOKENS)
            stream = await subject.engine.submit(request)
            return "".join([event.text async for event in stream if isinstance(event, Delta)])

    started = time.perf_counter()
    texts = await asyncio.gather(*map(document, prompts))
    seconds = time.perf_counter() - started
    if invalid := len(texts) - count_valid(subject.plan, texts):
        raise RuntimeError(f"{invalid} of {len(texts)} replies at batch {batch} are not valid")
    return len(texts) / seconds
