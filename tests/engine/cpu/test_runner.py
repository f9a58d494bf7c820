"""What the fused runner promises beyond parity, which `tests/engine/model` covers."""

import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from formwork.engine.protocols import Masks, Segment
from tests.engine.models.tiny import (
    FUSED,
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

PRECISIONS = {"float32": {"dtype": "float32"}, "16-bit": {}, "int8": {"quantize": "int8"}}
SEQUENCES = [random_tokens(length, seed=length) for length in (130, 67, 9)]


def fused_runner(model, precision="16-bit"):
    runner = runner_for(model, **PRECISIONS[precision])
    assert runner.info.description.startswith(f"fused layers on cpu, {precision}")
    return runner


def relative_error(logits, expected):
    return (logits - expected).norm() / expected.norm()


@pytest.fixture(
    scope="module", params=[("mistral", "float32"), ("qwen2", "16-bit"), ("qwen3", "int8")], ids="-".join
)
def runner(request):
    name, precision = request.param
    return fused_runner(tiny_model(name), precision)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize(("precision", "tolerance"), [("16-bit", 0.002), ("int8", 0.05)])
def test_is_close_to_the_generic_runner(name, precision, tolerance):
    expected = run_alone(runner_for(tiny_model(name), fused=False, dtype="float32"), SEQUENCES[0])
    logits = run_alone(fused_runner(tiny_model(name), precision), SEQUENCES[0])
    assert relative_error(logits, expected) < tolerance


@settings(max_examples=15, phases=[Phase.generate])
@given(data=st.data())
def test_a_row_has_the_same_bits_in_any_batch_and_any_chunking(runner, data):
    expected = [run_alone(runner, tokens) for tokens in SEQUENCES]
    tables = scattered_blocks(runner, *map(len, SEQUENCES))
    done = [0] * len(SEQUENCES)
    while unfinished := [index for index, tokens in enumerate(SEQUENCES) if done[index] < len(tokens)]:
        segments, wanted = [], []
        for index in data.draw(st.lists(st.sampled_from(unfinished), min_size=1, unique=True)):
            start = done[index]
            tokens = SEQUENCES[index][start : start + data.draw(st.integers(1, 130))]
            offsets = sorted(data.draw(st.sets(st.integers(0, len(tokens) - 1))))
            segments.append(Segment(tokens, start, tables[index], offsets))
            wanted.append(expected[index][start:][offsets])
            done[index] += len(tokens)
        assert torch.equal(run(runner, *segments), torch.cat(wanted))


def test_the_thread_count_does_not_change_the_bits():
    results = []
    usual = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(run_alone(fused_runner(tiny_model("qwen2")), SEQUENCES[0]))
    finally:
        torch.set_num_threads(usual)
    assert torch.equal(*results)


def test_a_masked_head_gives_the_full_heads_bits_and_skips_the_rest(runner):
    tokens = SEQUENCES[0]
    hidden = runner.forward([segment(tokens, *scattered_blocks(runner, len(tokens)))])
    expected = runner.logits(hidden, None).clone()
    runner.logits(hidden, None).fill_(torch.nan)
    allowed = np.zeros((4, 224), bool)
    allowed[0, [0, 31, 32]] = allowed[1, VOCAB_SIZE - 1] = allowed[2, 5:VOCAB_SIZE:7] = allowed[3, 111] = True
    rows = [row % 5 - 1 for row in range(len(tokens))]
    logits = runner.logits(
        hidden, Masks(np.packbits(allowed, axis=1, bitorder="little").view(np.int32), rows)
    )
    for row, mask in enumerate(rows):
        ids = np.flatnonzero(allowed[mask]) if mask >= 0 else slice(None)
        assert torch.equal(logits[row, ids], expected[row, ids])
    assert logits[1, 64:].isnan().all()


@pytest.mark.parametrize("precision", PRECISIONS)
def test_nan_reaches_its_own_logits_and_no_other_sequence(precision):
    model = tiny_model("mistral")
    clean = SEQUENCES[2]
    poison = min(set(range(VOCAB_SIZE)) - set(clean))
    runner = fused_runner(model, precision)
    runner._embeddings[poison] = torch.nan
    expected = run_alone(runner, clean)
    blocks, other_blocks = scattered_blocks(runner, 32, 32)
    logits = run(runner, segment([poison] * 32, blocks), segment(clean, other_blocks))
    assert logits[:32].isnan().all()
    assert torch.equal(logits[32:], expected)
    assert torch.equal(run(runner, segment(clean, blocks)), expected)


@pytest.mark.parametrize("size", [0.0, 1e-6, 0.99, 1e6])
def test_integer_sums_hold_where_all_products_have_one_sign(size):
    model = tiny_model("llama", hidden_size=192, tie_word_embeddings=False)
    weights = torch.linspace(0.5, 1, VOCAB_SIZE)[:, None].expand(-1, 192)
    model.lm_head.weight[:] = weights + torch.eye(VOCAB_SIZE, 192) / 8
    runner = fused_runner(model)
    hidden = torch.tensor([[size], [-size]]).expand(-1, 192)
    torch.testing.assert_close(runner.logits(hidden, None), model.lm_head(hidden), atol=0, rtol=1e-3)


def test_a_16_bit_checkpoint_runs_and_is_let_go():
    model = tiny_model("llama3").bfloat16()
    runner = fused_runner(model)
    expected = stock_logits(model.float(), SEQUENCES[1])
    embeddings = weakref.ref(model.get_input_embeddings().weight)
    del model
    gc.collect()
    assert embeddings() is None
    assert relative_error(run_alone(runner, SEQUENCES[1]), expected) < 0.002


def test_a_pass_beyond_the_limits_is_an_error_and_not_a_crash(runner):
    info = runner.info
    blocks = list(range(info.block_count))
    for segments in (
        [Segment([1] * 200, 0, blocks, [])] * 2,
        [Segment([1], info.max_context, blocks, [])],
        [Segment([1], 0, [info.block_count], [])],
    ):
        with pytest.raises(ValueError, match=r"at most|past the context"):
            runner.forward(segments)
