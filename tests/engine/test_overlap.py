"""Passes that are launched before the last one's tokens have reached the host."""

import asyncio
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from formwork.engine.cache.specs import RecurrentSpec, WindowSpec
from formwork.engine.core.acceptor import Acceptor
from formwork.engine.core.stepper import Overlap
from formwork.engine.errors import Unavailable
from formwork.engine.speculative.overlap import OverlapChooser
from tests.engine.requests import ANN, PERSON, ask, assert_nothing_held, until
from tests.engine.scripted import OverlapRunner, babbles, generate, says, scripted_engine
from tests.engine.test_drafts import WORDS, features, outcome, paced
from tests.engine.test_scheduler import ENDLESS, out_of_memory_above


@pytest.fixture(autouse=True)
def overlap(monkeypatch):
    """Sets the overlaps from which each step draws its own. At first, every step uses overlap scheduling."""
    random = Random(0)

    def choose_from(*overlaps):
        monkeypatch.setattr(OverlapChooser, "choose", lambda *_: random.choice(overlaps))

    choose_from(Overlap.SCHEDULING)
    return choose_from


async def test_overlap_never_changes_a_reply(monkeypatch, overlap):
    script, random = babbles(WORDS), Random(1)
    requests = [ask("red fox 123", **features(random)) for _ in range(24)]
    hybrid = {"windows": (WindowSpec(6, 24),), "recurrent": RecurrentSpec(9, 5, 9)}
    runner = OverlapRunner(script)
    async with scripted_engine(runner, speculate=False) as engine:
        compiler = engine.compiler
        overlap(Overlap.NONE)
        expected = [await outcome(engine, request) for request in requests]
        assert not runner.placeholders
        mostly_halves = [*Overlap, *[Overlap.HALVES] * 6]
        for shape, overlaps in [
            ({}, [Overlap.SCHEDULING]),
            ({"step_tokens": 9}, Overlap),
            (hybrid, mostly_halves),
        ]:
            overlap(*overlaps)
            runner = OverlapRunner(script, **{"block_count": 20, "step_tokens": 24} | shape)
            async with scripted_engine(runner) as overlapped:
                with monkeypatch.context() as patch:
                    patch.setattr(overlapped, "compiler", compiler)
                    assert await asyncio.gather(*(outcome(overlapped, each) for each in requests)) == expected
                    await until(lambda overlapped=overlapped: not overlapped.load().running)
                    assert_nothing_held(overlapped)
            assert runner.placeholders and overlapped.totals.preemptions and overlapped.totals.grammar_retries


async def test_every_pass_holds_the_whole_batch():
    runner = OverlapRunner(babbles(WORDS))
    async with scripted_engine(runner) as engine:
        await asyncio.gather(*(generate(engine, ask(str(n), min_tokens=9, max_tokens=9)) for n in range(8)))
    assert list(map(len, runner.passes)) == [8] * 9
    assert runner.placeholders == 8 * 8


async def test_halves_draft_and_each_is_launched_before_the_others_samples_are_read(monkeypatch, overlap):
    overlap(Overlap.HALVES)
    runner, passes_at_each_read, accept = OverlapRunner(says(ANN)), [], Acceptor.accept

    def note_passes(*arguments):
        passes_at_each_read.append(len(runner.passes))
        accept(*arguments)

    monkeypatch.setattr(Acceptor, "accept", note_passes)
    async with scripted_engine(runner) as engine:
        requests = [ask(f"{n} {ANN * 3}", min_tokens=40, max_tokens=40) for n in range(8)]
        results = await asyncio.gather(*(generate(engine, request) for request in requests))
    assert all(result.text.startswith(ANN) for result in results)
    assert engine.totals.accepted_draft_tokens and not runner.placeholders
    assert max(map(len, runner.passes)) <= 5
    assert passes_at_each_read[:8] == list(range(2, 10))


async def test_a_long_prompt_is_in_every_pass_and_is_scored_as_usual():
    request = ask("word " * 40, score_from=20, logprobs=1, max_tokens=2)
    async with scripted_engine(babbles(WORDS)) as engine:
        expected = (await generate(engine, request)).finish.prompt_logprobs
    runner = OverlapRunner(babbles(WORDS), step_tokens=16)
    async with scripted_engine(runner) as engine:
        assert (await generate(engine, request)).finish.prompt_logprobs == expected
        stream, passes = await engine.submit(ask(**ENDLESS)), len(runner.passes)
        await generate(engine, replace(request, score_from=None, cache_salt="new", max_tokens=1))
        stream.close()
    assert list(map(len, runner.passes[passes : passes + 3])) == [2, 2, 2]


@pytest.mark.parametrize("kind", [Overlap.SCHEDULING, Overlap.HALVES])
async def test_leaving_being_set_aside_and_running_out_of_memory_lose_nothing(monkeypatch, overlap, kind):
    overlap(kind)
    runner = OverlapRunner(says(ANN))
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
    async with scripted_engine(OverlapRunner(babbles(WORDS), seconds_a_pass=0.01)) as engine:
        running = asyncio.create_task(generate(engine, ask(**ENDLESS)))
        await until(lambda: engine.load().running)
        await asyncio.to_thread(engine.fail, "A card is gone.")
        with pytest.raises(Unavailable, match="A card is gone"):
            await running
        assert not engine.healthy


def choices(sequences, host_seconds, saved, steps=100):
    """Counts the choices beside a pass of 6 ms, where the host takes `host_seconds` for an undrafted turn."""
    chooser, chosen = OverlapChooser(paced(0.006, 0.00002, step_tokens=2048)), []
    for _ in range(steps):
        chosen.append(chooser.choose(sequences))
        if chosen[-1] is Overlap.SCHEDULING:
            chooser.observe_undrafted(sequences, sequences, 300e-6 + host_seconds * sequences)
        else:
            turns = sequences * (1 + saved)
            chooser.observe_drafted([saved] * sequences, turns, 300e-6 + 1.5 * host_seconds * turns)
    return Counter(chosen)


@pytest.mark.parametrize(
    ("sequences", "host_seconds", "saved", "expected"),
    [
        (1, 100e-6, 2, Overlap.NONE),
        (8, 100e-6, 2, Overlap.NONE),
        (40, 100e-6, 3, Overlap.HALVES),
        (128, 25e-6, 3, Overlap.HALVES),
        (128, 100e-6, 3, Overlap.SCHEDULING),
        (8, 100e-6, 0, Overlap.SCHEDULING),
    ],
)
def test_a_batch_drafts_unless_drafts_save_nothing_or_the_host_is_the_limit(
    monkeypatch, sequences, host_seconds, saved, expected
):
    monkeypatch.undo()
    assert choices(sequences, host_seconds, saved).most_common(1)[0][0] is expected


def test_drafts_that_saved_nothing_get_another_try_now_and_then(monkeypatch):
    monkeypatch.undo()
    early, all_told = (choices(8, 100e-6, 0, steps)[Overlap.NONE] for steps in (50, 3000))
    assert early < all_told < 300
