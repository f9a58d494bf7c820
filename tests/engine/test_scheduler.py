import asyncio
import itertools
import threading
import time

import numpy as np
import pytest

from formwork.engine.cache.specs import RecurrentSpec, WindowSpec
from formwork.engine.core import host_time
from formwork.engine.core.constraint_state import ConstraintState
from formwork.engine.core.host_time import SLOW_OVERTIME_SECONDS
from formwork.engine.errors import EngineError, InvalidRequest, Overloaded, PromptTooLong, Unavailable
from formwork.engine.request import Request
from formwork.grammar.constraints import JsonSchema
from tests.engine.requests import ANN, PERSON, ask, assert_nothing_held, tokens_computed, until
from tests.engine.scripted import ScriptedRunner, babbles, encode, generate, says, scripted_engine, text_of

WORDS = [" one", " two", " three", " four", "."]
ENDLESS = {"min_tokens": 500, "max_tokens": 500, "speculate": False}


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"step_tokens": 5},
        {"max_logit_rows": 2},
        {"block_count": 24},
        {"windows": (WindowSpec(3, 64), WindowSpec(10, 64)), "step_tokens": 16},
        {"recurrent": RecurrentSpec(8, 4, 12)},
        {"block_count": 24, "step_tokens": 7},
    ],
    ids=str,
)
async def test_batching_chunking_and_preemption_do_not_change_a_reply(shape):
    requests = [
        ask("A shared start. " * 3 + str(n), temperature=1, seed=n, min_tokens=30, max_tokens=40)
        for n in range(6)
    ]
    async with scripted_engine(babbles(WORDS), speculate=False) as engine:
        alone = [(await generate(engine, request)).ids for request in requests]
    async with scripted_engine(ScriptedRunner(babbles(WORDS), **shape)) as engine:
        together = await asyncio.gather(*(generate(engine, request) for request in requests))
        assert [result.ids for result in together] == alone
        assert (engine.totals.preemptions > 0) == ("block_count" in shape)
        assert_nothing_held(engine)


async def test_prompts_that_arrive_together_compute_their_prefix_once():
    runner = ScriptedRunner(says("Hi"))
    async with scripted_engine(runner) as engine:
        results = await asyncio.gather(*(generate(engine, ask("word " * 100 + str(n))) for n in range(4)))
    assert [result.usage.cached_tokens for result in results] == [0, 100, 100, 100]
    assert tokens_computed(runner) < 140


async def test_choices_share_their_prompt_and_differ_in_their_randomness():
    runner = ScriptedRunner(babbles(WORDS))
    request = ask("word " * 100, temperature=3, seed=1, choices=3, min_tokens=12, max_tokens=12)
    async with scripted_engine(runner, speculate=False) as engine:
        results = await generate(engine, request)
    assert len({result.text for result in results}) == 3
    assert tokens_computed(runner) < 160


async def test_another_salt_shares_no_prefix():
    async with scripted_engine(says("Hi")) as engine:
        cached = [
            (await generate(engine, ask("word " * 20, cache_salt=s))).usage.cached_tokens for s in "aba"
        ]
    assert cached == [0, 0, 24]


async def test_a_running_stream_is_in_every_pass_of_a_long_prompt():
    runner = ScriptedRunner(babbles(WORDS), step_tokens=32)
    async with scripted_engine(runner) as engine:
        running = await engine.submit(ask(**ENDLESS))
        await until(lambda: runner.passes)
        await generate(engine, ask("word " * 300, max_tokens=1))
        running.close()
    chunked = [segments for segments in runner.passes if not all(each.logit_offsets for each in segments)]
    assert len(chunked) >= 9
    assert all(len(segments) == 2 and segments[0].logit_offsets for segments in chunked)


@pytest.mark.parametrize("stage", ["compiling", "queued", "running"])
async def test_a_client_that_leaves_frees_everything(stage):
    runner = ScriptedRunner(says('{"full_name": "' + "la " * 400), seconds_a_pass=0.005)
    async with scripted_engine(runner, max_running=1) as engine:
        tasks = [asyncio.create_task(generate(engine, ask(constraint=PERSON))) for _ in range(2)]
        await until(lambda: engine.load().waiting == 2 if stage == "compiling" else runner.passes)
        for task in reversed(tasks) if stage == "queued" else tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        passes = len(runner.passes)
        await until(lambda: engine.load().running == engine.load().waiting == 0)
        assert len(runner.passes) <= passes + 1
        assert_nothing_held(engine)


async def test_a_stream_has_one_consumer():
    async with scripted_engine(says("Hi")) as engine:
        stream = await engine.submit(ask())
        aiter(stream)
        with pytest.raises(RuntimeError, match="one consumer"):
            aiter(stream)


async def test_nan_logits_fail_that_request_alone():
    healthy = says("All is well.")

    def script(context):
        return healthy(context) * (np.nan if b"poison" in text_of(context) else 1)

    async with scripted_engine(script) as engine:
        bad, good = await asyncio.gather(
            generate(engine, ask("poison")), generate(engine, ask()), return_exceptions=True
        )
        assert isinstance(bad, EngineError)
        assert good.text == "All is well."
        assert_nothing_held(engine)


@pytest.mark.parametrize("verb", ["fill_mask", "accept", "forced_run"])
async def test_a_faulty_guide_fails_its_request_alone(verb, monkeypatch):
    async with scripted_engine(says(ANN)) as engine:
        guide = (await engine.compiler.compile(PERSON)).guide()
        guide.release()
        monkeypatch.setattr(type(guide), verb, lambda *_: 1 / 0)
        bad, good = await asyncio.gather(
            generate(engine, ask(constraint=PERSON)), generate(engine, ask()), return_exceptions=True
        )
        assert "ZeroDivisionError" in str(bad)
        assert good.text == ANN
        assert_nothing_held(engine)


@pytest.mark.parametrize("leaves", [False, True])
async def test_others_go_on_while_a_slow_mask_is_filled(monkeypatch, leaves):
    held, released = threading.Event(), threading.Event()
    fill_mask, masks = ConstraintState.fill_mask, itertools.count()

    def slow_then_stuck(reply, mask):
        started = time.thread_time()
        if next(masks):
            held.set()
            released.wait(20)
        while not held.is_set() and time.thread_time() - started < 0.1:
            pass
        fill_mask(reply, mask)

    monkeypatch.setattr(ConstraintState, "fill_mask", slow_then_stuck)
    # The real threshold, which conftest.py turns off.
    monkeypatch.setattr(host_time, "SLOW_OVERTIME_SECONDS", SLOW_OVERTIME_SECONDS)
    async with scripted_engine(says(ANN), speculate=False) as engine:
        slow = asyncio.create_task(generate(engine, ask(constraint=PERSON)))
        await until(held.is_set)
        assert (await asyncio.wait_for(generate(engine, ask()), 10)).text == ANN
        assert not slow.done()
        if leaves:
            slow.cancel()
            await asyncio.wait([slow])
        released.set()
        assert leaves or (await slow).text == ANN
        await until(lambda: not engine.load().running)
        assert_nothing_held(engine)


@pytest.mark.parametrize("shape", [{}, {"block_count": 20, "step_tokens": 7}], ids=str)
async def test_being_set_aside_does_not_change_a_reply(monkeypatch, shape):
    schema = JsonSchema('{"type": "array", "items": {"enum": ["one", "two", 3, 4]}, "uniqueItems": true}')
    script = babbles(["[", "]", ",", '"', "one", "two", "3", "4", " "])
    requests = [
        ask(str(n), constraint=schema, temperature=2, seed=n, max_tokens=30, logprobs=[None, 1][n % 2])
        for n in range(12)
    ]

    async def replies():
        async with scripted_engine(ScriptedRunner(script, **shape)) as engine:
            results = await asyncio.gather(*(generate(engine, each) for each in requests))
            assert_nothing_held(engine)
        return [(result.ids, result.reason) for result in results]

    usual = await replies()
    monkeypatch.setattr(host_time, "SLOW_OVERTIME_SECONDS", -1)
    assert await replies() == usual


async def test_a_hung_pass_fails_health_and_admission_until_it_ends(monkeypatch):
    monkeypatch.setattr("formwork.engine.engine.STALL_SECONDS", 0.05)
    runner, released = ScriptedRunner(says("Hi")), threading.Event()
    runner.before_pass = lambda _: released.wait(20)
    async with scripted_engine(runner) as engine:
        first = asyncio.create_task(generate(engine, ask()))
        await until(lambda: not engine.healthy)
        with pytest.raises(Unavailable, match="has taken over"):
            await engine.submit(ask())
        released.set()
        assert (await first).text == "Hi"
        await asyncio.sleep(0.1)
        assert engine.healthy


def out_of_memory_above(limit):
    def before_pass(segments):
        if sum(len(segment.tokens) for segment in segments) > limit:
            raise MemoryError

    return before_pass


async def test_out_of_memory_is_met_with_smaller_passes():
    runner = ScriptedRunner(says(ANN))
    runner.before_pass = out_of_memory_above(40)
    async with scripted_engine(runner) as engine:
        requests = [ask("word " * 100 + str(n), constraint=PERSON) for n in range(3)]
        results = await asyncio.gather(*(generate(engine, request) for request in requests))
        assert [result.text for result in results] == [ANN] * 3
        assert_nothing_held(engine)


async def test_out_of_memory_in_the_smallest_pass_fails_the_request_and_not_the_engine():
    runner = ScriptedRunner(says("Hi"))
    runner.before_pass = out_of_memory_above(0)
    async with scripted_engine(runner) as engine:
        with pytest.raises(EngineError, match="out of memory"):
            await generate(engine, ask("word " * 100))
        runner.before_pass = out_of_memory_above(1000)
        assert (await generate(engine, ask("word " * 100))).text == "Hi"


async def test_a_dead_engine_fails_its_clients_and_its_health():
    runner = ScriptedRunner(says("Hi"))
    runner.before_pass = lambda _: 1 / 0
    async with scripted_engine(runner, max_running=1) as engine:
        errors = await asyncio.gather(*(generate(engine, ask()) for _ in range(2)), return_exceptions=True)
        assert [type(error) for error in errors] == [Unavailable] * 2
        assert not engine.healthy


async def test_a_full_queue_refuses_until_a_place_is_free():
    async with scripted_engine(babbles(WORDS), max_running=1, max_waiting=1) as engine:
        streams = [await engine.submit(ask(**ENDLESS)) for _ in range(2)]
        with pytest.raises(Overloaded):
            await engine.submit(ask())
        streams[0].close()
        await engine.submit(ask())


async def test_draining_finishes_what_it_can_and_fails_the_rest():
    async with scripted_engine(
        ScriptedRunner(babbles(WORDS), seconds_a_pass=0.02), speculate=False
    ) as engine:
        short = asyncio.create_task(generate(engine, ask(min_tokens=3, max_tokens=3)))
        long = asyncio.create_task(generate(engine, ask(**ENDLESS)))
        await asyncio.sleep(0)
        await engine.drain(1.5)
        assert (await short).reason == "length"
        for refused in (long, engine.submit(ask())):
            with pytest.raises(Unavailable):
                await refused


async def test_with_no_limit_a_reply_may_fill_the_cache():
    async with scripted_engine(ScriptedRunner(says("la " * 100), block_count=10)) as engine:
        usage = (await generate(engine, ask())).usage
        assert usage.prompt_tokens + usage.completion_tokens == 40
        with pytest.raises(PromptTooLong, match="40 tokens, and the KV cache holds 40"):
            await engine.submit(Request(encode(" word" * 40)))


@pytest.mark.parametrize(
    ("request_", "field"),
    [
        (Request([]), "prompt"),
        (Request([-1]), "prompt"),
        (ask(logit_bias={10**6: 1}), "logit_bias"),
        (ask(stop=("",)), "stop"),
        (ask(min_tokens=9, max_tokens=8), "min_tokens"),
    ],
)
async def test_a_bad_request_names_its_field(request_, field):
    async with scripted_engine(says("Hi")) as engine:
        with pytest.raises(InvalidRequest) as caught:
            await engine.submit(request_)
    assert caught.value.field == field
