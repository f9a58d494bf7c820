"""Both CPU runners against transformers' own forward pass, on every family."""

from functools import cache, partial
from typing import NamedTuple

import pytest
import torch

from formwork.engine.protocols import Runner
from tests.engine.models.caches import Caches
from tests.engine.models.tiny import (
    FAMILIES,
    GENERIC_ONLY,
    VOCAB_SIZE,
    random_tokens,
    reference_logits,
    run,
    run_alone,
    runner_for,
    tiny_model,
)

PREFIX = random_tokens(32)
FIRST = PREFIX + random_tokens(51, seed=1)
SECOND = PREFIX + random_tokens(6, seed=2)
OTHER = random_tokens(11, seed=3)

assert_close = partial(torch.testing.assert_close, atol=5e-4, rtol=0)


class Case(NamedTuple):
    runner: Runner
    first: torch.Tensor
    second: torch.Tensor
    other: torch.Tensor


@cache
def model_and_logits(name):
    model = tiny_model(name)
    return model, [reference_logits(model, tokens) for tokens in (FIRST, SECOND, OTHER)]


@pytest.fixture(
    scope="module",
    params=[
        (name, path)
        for name in FAMILIES
        for path in ("generic", "fused")
        if path == "generic" or name not in GENERIC_ONLY
    ],
    ids="-".join,
)
def case(request):
    name, path = request.param
    model, expected = model_and_logits(name)
    runner = runner_for(model, dtype="float32", fused=path == "fused", max_running=4)
    assert runner.info.description.startswith(path)
    return Case(runner, *expected)


def test_alone(case):
    assert_close(run_alone(case.runner, FIRST), case.first)


def test_chunked_beside_another_sequence(case):
    caches = Caches(case.runner)
    first, other = caches.sequence(FIRST), caches.sequence(OTHER)
    for step, (start, end) in enumerate([(0, 1), (1, 13), (13, 14), (14, 48), (48, 53)]):
        logits = run(case.runner, other.next(1), first.next(end - start))
        assert_close(logits, torch.cat([case.other[step : step + 1], case.first[start:end]]))


def test_rejected_drafts_leave_no_trace(case):
    sequence = Caches(case.runner).sequence(FIRST)
    run(case.runner, sequence.next(20))
    # The accepted tokens come to wrap around a recurrent layer's ring.
    for accepted in (3, 0, 17, 1, 14):
        start = sequence.computed
        logits = run(case.runner, sequence.draft(FIRST[start : start + accepted] + OTHER[:4]))
        assert_close(logits[:accepted], case.first[start : start + accepted])
        sequence.roll_back(4)
    assert_close(run(case.runner, sequence.next()), case.first[55:])


def test_a_fork_and_its_parent_go_on_from_one_prefix(case):
    first = Caches(case.runner).sequence(FIRST)
    run(case.runner, first.next(len(PREFIX)))
    second = first.fork(SECOND)
    assert_close(run(case.runner, second.next(2)), case.second[32:34])
    logits = run(case.runner, first.next(), second.next())
    assert_close(logits, torch.cat([case.first[32:], case.second[34:]]))


def test_reads_blocks_that_a_later_segment_fills_in_the_same_pass(case):
    if case.runner.info.recurrent:
        pytest.skip("a recurrent state is shared only once it is saved")
    first = Caches(case.runner).sequence(FIRST)
    run(case.runner, first.draft(random_tokens(len(PREFIX), seed=4)))
    first.roll_back(len(PREFIX))
    leader = first.next(len(PREFIX))
    logits = run(case.runner, first.fork(SECOND).next(), leader)
    assert_close(logits, torch.cat([case.second[32:], case.first[:32]]))


def test_only_some_rows_want_logits_and_their_states_outlive_later_passes(case):
    caches = Caches(case.runner)
    first, other = caches.sequence(FIRST), caches.sequence(OTHER)
    assert run(case.runner, first.next(9)._replace(logit_offsets=[])).shape == (0, VOCAB_SIZE)
    hidden = case.runner.forward(
        [other.next(5)._replace(logit_offsets=[]), first.next()._replace(logit_offsets=[2, 30, 43])]
    )
    assert_close(run(case.runner, other.next()), case.other[5:])
    assert_close(case.runner.logits(hidden, None), case.first[[11, 39, 52]])


@pytest.mark.parametrize("name", ["qwen3_5", "granite4_h"])
@pytest.mark.parametrize("fused", [False, True], ids=["generic", "fused"])
def test_states_are_saved_among_replayed_tokens_and_new_ones(name, fused):
    model, (expected, *_) = model_and_logits(name)
    runner = runner_for(model, dtype="float32", fused=fused, max_running=4)
    sequence = Caches(runner).sequence(FIRST)

    def run_with(segment, **plan):
        return run(runner, segment._replace(state=segment.state._replace(**plan)))

    run_with(sequence.next(20), saves=((10, 0),), keep_from=10)
    saves = ((10, 1), (11, 2), (20, 3), (20, 4), (77, 5))
    run_with(sequence.next(), source=0, position=10, saves=saves, keep_from=len(FIRST))
    for tokens, slot in saves:
        sequence.computed = tokens
        logits = run_with(sequence.next(), source=slot, position=tokens, saves=(), keep_from=len(FIRST))
        assert_close(logits, expected[tokens:])


@pytest.mark.parametrize("name", ["llama3", "gpt2", "gpt_oss", "qwen3_5_moe"])
def test_generic_layers_on_half_precision_weights(name):
    model, (expected, *_) = model_and_logits(name)
    error = run_alone(runner_for(model, fused=False), FIRST) - expected
    assert error.norm() / expected.norm() < 0.01


def test_layers_that_share_keys_and_values_share_a_cache():
    runner = runner_for(tiny_model("gemma4"), fused=False)
    assert len(runner._caches.kv) == 2
    assert [spec.window for spec in runner.info.windows] == [7]
