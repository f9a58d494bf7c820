"""Passes that are launched before the last one's tokens have reached the host."""

import asyncio
from dataclasses import replace
from random import Random

import pytest

from formwork.engine.cache.specs import RecurrentSpec, WindowSpec
from formwork.engine.errors import Unavailable
from formwork.engine.speculative.cost_model import CostModel, Savings
from tests.engine.requests import ANN, PERSON, ask, assert_nothing_held, until
from tests.engine.scripted import AheadRunner, babbles, generate, says, scripted_engine
from tests.engine.test_drafts import WORDS, features, outcome, paced
from tests.engine.test_scheduler import ENDLESS, out_of_memory_above


@pytest.fixture(autouse=True)
def always_ahead(monkeypatch):
    monkeypatch.setattr(CostModel, "is_worth_waiting", lambda *_: False)


async def test_running_ahead_never_changes_a_reply(monkeypatch):
    script, random = babbles(WORDS), Random(1)
    requests = [ask("red fox 123", **features(random)) for _ in range(24)]
    hybrid = {"windows": (WindowSpec(6, 24),), "recurrent": RecurrentSpec(9, 5, 9)}
    runner = AheadRunner(script)
    async with scripted_engine(runner, speculate=False) as engine:
        compiler = engine.compiler
        monkeypatch.setattr(CostModel, "is_worth_waiting", lambda *_: True)
        expected = [await outcome(engine, request) for request in requests]
        assert not runner.placeholders
        for shape, waits in [({}, 0), ({"step_tokens": 9}, 0.3), (hybrid, 0.1)]:
            monkeypatch.setattr(CostModel, "is_worth_waiting", lambda *_, at=waits: random.random() < at)
            runner = AheadRunner(script, **{"block_count": 20, "step_tokens": 24} | shape)
            async with scripted_engine(runner) as ahead:
                with monkeypatch.context() as patch:
                    patch.setattr(ahead, "compiler", compiler)
                    assert await asyncio.gather(*(outcome(ahead, each) for each in requests)) == expected
                    await until(lambda ahead=ahead: not ahead.load().running)
                    assert_nothing_held(ahead)
            assert runner.placeholders and ahead.totals.preemptions and ahead.totals.grammar_retries


async def test_every_pass_holds_the_whole_batch():
    runner = AheadRunner(babbles(WORDS))
    async with scripted_engine(runner) as engine:
        await asyncio.gather(*(generate(engine, ask(str(n), min_tokens=9, max_tokens=9)) for n in range(8)))
    assert list(map(len, runner.passes)) == [8] * 9
    assert runner.placeholders == 8 * 8


async def test_a_long_prompt_is_in_every_pass_and_is_scored_as_usual():
    request = ask("word " * 40, score_from=20, logprobs=1, max_tokens=2)
    async with scripted_engine(babbles(WORDS)) as engine:
        expected = (await generate(engine, request)).finish.prompt_logprobs
    runner = AheadRunner(babbles(WORDS), step_tokens=16)
    async with scripted_engine(runner) as engine:
        assert (await generate(engine, request)).finish.prompt_logprobs == expected
        stream, passes = await engine.submit(ask(**ENDLESS)), len(runner.passes)
        await generate(engine, replace(request, score_from=None, cache_salt="new", max_tokens=1))
        stream.close()
    assert list(map(len, runner.passes[passes : passes + 3])) == [2, 2, 2]


async def test_leaving_being_set_aside_and_running_out_of_memory_lose_nothing(monkeypatch):
    runner = AheadRunner(says(ANN))
    runner.before_pass = out_of_memory_above(40)
    async with scripted_engine(runner) as engine:
        for slow_after in (1, -1):
            monkeypatch.setattr("formwork.engine.core.host_time.SLOW_OVERTIME_SECONDS", slow_after)
            leaving = await engine.submit(ask(**ENDLESS))
            requests = [ask(f"{slow_after} word " * 30 + str(n), constraint=PERSON) for n in range(3)]
            replies = asyncio.gather(*(generate(engine, request) for request in requests))
            await anext(aiter(leaving))
            leaving.close()
            assert [result.text for result in await replies] == [ANN] * 3
            await until(lambda: not engine.load().running)
            assert_nothing_held(engine)
    assert engine.totals.preemptions


async def test_another_thread_can_fail_the_engine():
    async with scripted_engine(AheadRunner(babbles(WORDS), seconds_a_pass=0.01)) as engine:
        running = asyncio.create_task(generate(engine, ask(**ENDLESS)))
        await until(lambda: engine.load().running)
        await asyncio.to_thread(engine.fail, "A card is gone.")
        with pytest.raises(Unavailable, match="A card is gone"):
            await running
        assert not engine.healthy


def test_the_device_waits_only_for_a_small_batch_whose_drafts_save_passes(monkeypatch):
    monkeypatch.undo()
    cost_model, savings = paced(0.006, 0.00002), Savings()
    assert cost_model.is_worth_waiting(savings.passes, sequences=8)
    assert not cost_model.is_worth_waiting(savings.passes, sequences=256)
    for _ in range(40):
        savings.observe(0)
    assert not cost_model.is_worth_waiting(savings.passes, sequences=8)
    for _ in range(400):
        savings.fade()
    assert cost_model.is_worth_waiting(savings.passes, sequences=8)
