import asyncio

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from formwork.engine.cache.hashing import BlockHashes
from formwork.engine.cache.manager import Allocation, CacheManager
from formwork.engine.cache.sizing import CacheCosts, CacheSizes, size_caches
from formwork.engine.cache.specs import RecurrentSpec, WindowSpec
from formwork.engine.errors import ModelRefused
from formwork.engine.images import ImageSpan
from formwork.engine.models.memory import host_cache_sizes
from formwork.engine.options import EngineOptions
from tests.engine.requests import ask, assert_nothing_held, record
from tests.engine.scripted import ScriptedRunner, generate, says, scripted_engine

RECURRENT = RecurrentSpec(slot_count=12, ring_count=4, ring_tokens=12)


def manager(block_count, windows=(), idle_limit=None):
    return CacheManager(CacheSizes(block_count, windows, None, idle_limit), block_size=2, step_tokens=100)


def attached(cache, tokens, salt="", adapter=None, images=()):
    allocation = Allocation(BlockHashes(2, salt, adapter, images), set())
    hashes = allocation.hashes.up_to(tokens, len(tokens))
    cache.attach(allocation, hashes)
    return allocation, hashes


def computed(cache, tokens, **keys):
    allocation, hashes = attached(cache, tokens, **keys)
    hit = allocation.num_computed
    assert cache.allocate(allocation, len(tokens))
    cache.share(allocation, hashes)
    cache.commit(allocation, len(tokens) - hit)
    return allocation, hit


def test_a_prefix_is_found_in_whole_blocks_and_only_under_its_extra_keys():
    cache = manager(32)
    first, _ = computed(cache, [1, 2, 3, 4, 5])
    second, hit = computed(cache, [1, 2, 3, 4, 5, 6])
    assert hit == 4
    assert second.tables[0].blocks[:2] == first.tables[0].blocks[:2]
    assert computed(cache, [9, 9, 3, 4])[1] == 0
    assert computed(cache, [1, 2, 3, 4], salt="other")[1] == 0
    assert computed(cache, [1, 2, 3, 4], adapter=0)[1] == 0
    hits = [
        computed(cache, [1, 2, 3, 4, 5, 6], images=[ImageSpan(3, torch.zeros(1, 1), digest)])[1]
        for digest in (b"cat", b"dog", b"cat")
    ]
    assert hits == [2, 2, 6]


def test_a_prefix_is_evicted_from_its_end():
    cache = manager(3)
    cache.free(computed(cache, [1, 2, 3, 4, 5, 6])[0])
    assert cache.usage == 0
    cache.free(computed(cache, [7])[0])
    assert computed(cache, [1, 2, 3, 4, 5, 6])[1] == 4


def test_a_recomputed_block_takes_its_hash_over_from_an_idle_twin():
    cache, tokens = manager(4, windows=(WindowSpec(3, 4),)), [1, 2, 3, 4]
    twins = [attached(cache, tokens) for _ in range(2)]
    for allocation, _ in twins:
        assert cache.allocate(allocation, 4)
    cache.share(*twins[0])
    cache.free(twins[0][0])
    cache.share(*twins[1])
    computed(cache, [5, 6, 7, 8])
    assert cache.look_up(twins[1][1]) == 4


def test_a_rollback_behind_a_freed_window_says_that_nothing_is_left():
    cache = manager(16, windows=(WindowSpec(3, 16),))
    allocation, _ = computed(cache, list(range(12)))
    cache.slide_windows(allocation, 10)
    assert len(allocation.tables[1].held) == 2
    assert cache.roll_back(allocation, 10) == 10
    assert cache.roll_back(allocation, 7) == 0
    cache.check_integrity([])


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9) | st.integers(0, 5), max_size=40))
def test_an_adopted_block_always_holds_the_prefix_it_was_found_by(actions):
    cache, allocations, contents = manager(8, windows=(WindowSpec(3, 6),)), [], {}
    for action in actions:
        if isinstance(action, int):
            if allocations:
                cache.free(allocations.pop(action % len(allocations)))
            continue
        allocation, hashes = attached(cache, action)

        def held(allocation=allocation, action=action):
            return {
                (kind, block): action[: 2 * index + 2]
                for kind, table in enumerate(allocation.tables)
                for index, block in enumerate(table.held, table.first_held)
            }

        assert held().items() <= contents.items()
        if cache.allocate(allocation, len(action)):
            contents |= held()
            cache.share(allocation, hashes)
            cache.commit(allocation, len(action) - allocation.num_computed)
            cache.slide_windows(allocation, len(action))
            allocations.append(allocation)
        else:
            cache.free(allocation)
        cache.check_integrity(allocations)


async def test_a_sliding_window_needs_blocks_for_the_window_and_not_for_the_context():
    runner = ScriptedRunner(says("la " * 60), step_tokens=16, windows=(WindowSpec(8, 10),))
    async with scripted_engine(runner) as engine:
        assert (await generate(engine, ask("word " * 300))).text == "la " * 60
        assert engine.totals.preemptions == 0
        assert_nothing_held(engine)


@pytest.mark.parametrize("together", [False, True])
async def test_a_recurrent_model_computes_a_shared_system_prompt_once(together):
    requests = [ask("word " * 100 + f"<|im_end|>{n} and more") for n in range(3)]
    async with scripted_engine(ScriptedRunner(says("Hi"), recurrent=RECURRENT)) as engine:
        replies = (generate(engine, request) for request in requests)
        results = await asyncio.gather(*replies) if together else [await each for each in replies]
        assert_nothing_held(engine)
    assert [result.usage.cached_tokens for result in results] == [0, 100, 100]


async def test_a_recurrent_model_takes_snapshots_where_it_sees_prompts_branch():
    async with scripted_engine(ScriptedRunner(says("Hi"), recurrent=RECURRENT)) as engine:
        results = [await generate(engine, ask("word " * 40 + f"{n} and some more")) for n in range(3)]
        forks = await generate(engine, ask("other " * 60, choices=3))
    assert [result.usage.cached_tokens for result in results] == [0, 0, 40]
    assert [result.usage.cached_tokens >= 60 for result in forks] == [False, True, True]


async def test_a_value_check_may_go_back_further_than_a_state_can():
    constraint = record(code={"type": "string", "maxLength": 90, "not": {"pattern": "^(?=one)"}})
    script = says('{"code": "one' + " two three" * 8 + '"}')
    texts = []
    for caches in ({}, {"recurrent": RECURRENT}):
        async with scripted_engine(ScriptedRunner(script, **caches)) as engine:
            texts.append((await generate(engine, ask(constraint=constraint))).text)
            assert engine.totals.grammar_retries > 0
            assert_nothing_held(engine)
    assert texts[0] == texts[1]


def test_caches_are_as_large_as_fits_and_is_of_use():
    options, costs = EngineOptions(max_running=4), CacheCosts(10, {16: 90}, state=1000, ring_token=5)
    roomy = size_caches(costs, options, 8, 256, 100_000, 10**9)
    assert roomy.block_count * 8 == 4 * 100_000 > 40 * roomy.windows[0].block_count * 8
    assert roomy.recurrent.ring_count == 4 < roomy.recurrent.slot_count
    tight = size_caches(costs, options, 8, 256, 100_000, 100_000)
    assert 100_000 - 800 < tight.total_bytes(costs, 8) <= 100_000
    with pytest.raises(ModelRefused, match="no memory"):
        size_caches(costs, options, 8, 256, 100_000, 5000)


def serve_in_turn(cache, prompts):
    """Returns each prompt's cached tokens, and the blocks that any of them used."""
    hits, used = [], set()
    for prompt in prompts:
        allocation, hit = computed(cache, prompt)
        hits.append(hit)
        used.update(allocation.tables[0].blocks)
        cache.free(allocation)
        cache.check_integrity([])
    return hits, used


def test_prompts_that_never_come_back_take_no_more_memory_and_their_shared_start_stays():
    hits, used = serve_in_turn(manager(1000, idle_limit=20), [[0] * 4 + [each] * 6 for each in range(1, 200)])
    assert hits[1:] == [4] * 198
    assert len(used) <= 20 + 5


def test_a_short_heading_that_comes_back_is_not_worth_a_larger_cache():
    _, used = serve_in_turn(
        manager(1000, idle_limit=20), [[each % 9] * 2 + [each] * 18 for each in range(60)]
    )
    assert len(used) <= 20 + 10


@given(st.integers(1, 30), st.integers(1, 10), st.integers(0, 20))
def test_the_prefix_cache_grows_to_hold_prompts_that_come_back(count, blocks, idle_limit):
    prompts = [[each] * 2 * blocks for each in range(count)]
    hits, used = serve_in_turn(manager(1000, idle_limit=idle_limit), prompts * 3)
    assert hits[-count:] == [2 * blocks] * count
    assert len(used) <= count * blocks


def test_two_long_conversations_keep_their_cache_from_the_start():
    hits, _ = serve_in_turn(
        manager(1000, idle_limit=2), [[1] * 200, [2] * 200, [3] * 8, [1] * 200, [2] * 200]
    )
    assert hits[3:] == [200, 200]


def test_a_cache_whose_size_was_given_is_used_whole():
    def idle_limit(**given):
        return host_cache_sizes(CacheCosts(token=1000), EngineOptions(**given), 16, 256, 4096).idle_limit

    assert (idle_limit(), idle_limit(kv_cache_tokens=64)) == (16_000, None)
