"""Waits are counted in tokens that the model computes meanwhile, so nothing here depends on the clock."""

import asyncio

import torch

from formwork.engine.images import ImageSpan, PromptImages
from tests.engine.requests import ask, assert_nothing_held, tokens_computed, until
from tests.engine.scripted import ScriptedRunner, generate, says, scripted_engine

SHORT = {"min_tokens": 3, "max_tokens": 3}


async def wait_behind(*heavy, **shape):
    """The tokens computed while a short request runs beside the heavy ones, and in all."""
    runner = ScriptedRunner(says("la " * 40), seconds_a_pass=0.002, max_context=8192, **shape)
    async with scripted_engine(runner, speculate=False) as engine:
        tasks = [asyncio.create_task(generate(engine, request)) for request in heavy]
        await until(lambda: len(runner.passes) > 1)
        before = tokens_computed(runner)
        await generate(engine, ask("Short", **SHORT))
        waited = tokens_computed(runner) - before
        await asyncio.gather(*tasks)
        assert_nothing_held(engine)
    return waited, tokens_computed(runner)


async def test_a_short_request_passes_long_prompts():
    waited, total = await wait_behind(ask("word " * 3000, **SHORT), ask("other " * 3000, **SHORT))
    assert waited < 700 < total / 8


async def test_a_short_request_takes_a_place_from_a_request_with_many_choices():
    waited, total = await wait_behind(ask(choices=64, max_tokens=30))
    assert waited < 400 < total / 4


async def test_a_short_request_passes_a_queue_of_ordinary_prompts():
    waited, total = await wait_behind(*(ask(f"{n} " + "word " * 700, **SHORT) for n in range(12)))
    assert waited < 1600 < total / 5


async def test_a_long_prompt_gets_through_a_steady_flow_of_short_requests():
    runner = ScriptedRunner(says("la la la"), step_tokens=32, block_count=120)
    async with scripted_engine(runner, max_running=4, speculate=False) as engine:

        async def client(name):
            for count in range(200):
                if count > 2 and long.done():
                    return
                await generate(engine, ask(f"{name} {count} " + "some words " * 8, **SHORT))
            raise AssertionError("The long prompt starved.")

        clients = asyncio.gather(*(client(name) for name in range(8)))
        long = asyncio.create_task(generate(engine, ask("word " * 400, **SHORT)))
        await asyncio.gather(clients, long)
        assert_nothing_held(engine)


async def test_an_image_that_attends_both_ways_is_never_split_and_never_starves():
    spans = tuple(ImageSpan(start, torch.zeros(32, 1), b"image") for start in (10, 50))
    runner = ScriptedRunner(says("la " * 2000), step_tokens=32)
    async with scripted_engine(runner, speculate=False) as engine:
        stream = await engine.submit(ask())
        await generate(engine, ask("word " * 90, images=PromptImages(spans, "all"), **SHORT))
        assert len(runner.passes) < 30
        stream.close()
    ends = {each.start + len(each.tokens) for segments in runner.passes for each in segments if each.images}
    assert {42, 82} <= ends
    assert not any(span.start < end < span.end for span in spans for end in ends)
