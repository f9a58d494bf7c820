"""Both runners against transformers' own forward pass."""

from functools import partial
from typing import NamedTuple

import pytest
import torch

from formwork.engine.protocols import Runner, Segment
from tests.engine.models.tiny import (
    FUSED,
    GENERIC_ONLY,
    VOCAB_SIZE,
    random_tokens,
    run,
    run_alone,
    runner_for,
    scattered_blocks,
    segment,
    stock_logits,
    tiny_model,
)

PREFIX = random_tokens(32)
FIRST = PREFIX + random_tokens(21, seed=1)
SECOND = PREFIX + random_tokens(6, seed=2)
OTHER = random_tokens(11, seed=3)

assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=0)


class Case(NamedTuple):
    runner: Runner
    first: torch.Tensor
    second: torch.Tensor
    other: torch.Tensor


@pytest.fixture(
    scope="module",
    params=[*((name, "fused") for name in FUSED), *((name, "generic") for name in FUSED | GENERIC_ONLY)],
    ids="-".join,
)
def case(request):
    name, path = request.param
    model = tiny_model(name)
    expected = [stock_logits(model, tokens) for tokens in (FIRST, SECOND, OTHER)]
    runner = runner_for(model, dtype="float32", fused=path == "fused")
    assert runner.info.description.startswith(path)
    return Case(runner, *expected)


def test_alone(case):
    assert_close(run_alone(case.runner, FIRST), case.first)


def test_chunked_beside_another_sequence(case):
    blocks, other_blocks = scattered_blocks(case.runner, len(FIRST), len(OTHER))
    for step, (start, end) in enumerate([(0, 1), (1, 13), (13, 14), (14, 48), (48, 53)]):
        logits = run(
            case.runner, segment(OTHER, other_blocks, step, step + 1), segment(FIRST, blocks, start, end)
        )
        assert_close(logits, torch.cat([case.other[step : step + 1], case.first[start:end]]))


def test_reads_blocks_that_a_later_segment_fills_in_the_same_pass(case):
    blocks, own_blocks = scattered_blocks(case.runner, len(FIRST), len(SECOND))
    run(case.runner, segment(random_tokens(len(FIRST), seed=4), blocks))
    shared = len(PREFIX) // case.runner.info.block_size
    follower = segment(SECOND, blocks[:shared] + own_blocks, len(PREFIX))
    logits = run(case.runner, follower, segment(FIRST, blocks))
    assert_close(logits, torch.cat([case.second[len(PREFIX) :], case.first]))


def test_only_some_rows_want_logits_and_their_states_outlive_later_passes(case):
    blocks, other_blocks = scattered_blocks(case.runner, len(FIRST), len(OTHER))
    assert run(case.runner, Segment(FIRST[:9], 0, blocks, [])).shape == (0, VOCAB_SIZE)
    hidden = case.runner.forward(
        [Segment(OTHER[:5], 0, other_blocks, []), Segment(FIRST[9:], 9, blocks, [2, 30, 43])]
    )
    assert_close(run(case.runner, segment(OTHER, other_blocks, 5)), case.other[5:])
    assert_close(case.runner.logits(hidden, None), case.first[[11, 39, 52]])


@pytest.mark.parametrize("name", ["llama3", "gpt2"])
def test_generic_layers_on_half_precision_weights(name):
    model = tiny_model(name)
    expected = stock_logits(model, FIRST)
    assert_close(run_alone(runner_for(model, fused=False), FIRST), expected, atol=0.03)
