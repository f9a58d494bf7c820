"""What the fused runner promises beyond the right logits."""

import numpy as np
import pytest
import torch

from formwork.engine.cache.specs import StatePlan
from formwork.engine.images import ImageSpan, PromptImages
from formwork.engine.protocols import Masks
from tests.engine.cpu.runners import CONTEXT, fused_runner, relative_error, shared_runner
from tests.engine.models.caches import Caches
from tests.engine.models.tiny import VOCAB_SIZE, random_tokens, reference_logits, run, run_alone, tiny_model

TOKENS = random_tokens(130)


@pytest.mark.parametrize(("name", "precision"), [("gemma4", "16-bit"), ("qwen3", "int8")])
def test_a_masked_head_gives_the_full_heads_bits_and_skips_the_rest(name, precision):
    runner = shared_runner(name, precision)
    hidden = runner.forward([Caches(runner).sequence(TOKENS).next()])
    expected = runner.logits(hidden, None).clone()
    runner.logits(hidden, None).fill_(torch.nan)
    allowed = np.zeros((4, 224), bool)
    allowed[0, [0, 31, 32]] = allowed[1, VOCAB_SIZE - 1] = allowed[2, 5:VOCAB_SIZE:7] = allowed[3, 111] = True
    rows = [row % 5 - 1 for row in range(len(TOKENS))]
    logits = runner.logits(
        hidden, Masks(np.packbits(allowed, axis=1, bitorder="little").view(np.int32), rows)
    )
    for row, mask in enumerate(rows):
        ids = np.flatnonzero(allowed[mask]) if mask >= 0 else slice(None)
        assert torch.equal(logits[row, ids], expected[row, ids])
    assert logits[1, 64:].isnan().all()


@pytest.mark.parametrize(
    ("name", "precision"),
    [("mistral", "float32"), ("qwen3_5_moe", "int8"), ("gpt_oss", "16-bit"), ("lfm2", "16-bit")],
)
def test_nan_reaches_its_own_logits_and_no_other_sequence(name, precision):
    runner, clean = shared_runner(name, precision), TOKENS[:9]
    expected = run_alone(runner, clean)
    width = runner.forward([Caches(runner).sequence(clean).next()]).shape[1]
    poison = PromptImages((ImageSpan(0, torch.full((32, width), torch.nan), b""),))
    caches = Caches(runner)
    logits = run(runner, caches.sequence(TOKENS[:32], images=poison).next(), caches.sequence(clean).next())
    assert logits[:32].isnan().all()
    assert torch.equal(logits[32:], expected)
    # In the blocks and the slot that the poisoned sequence had.
    assert torch.equal(run_alone(runner, clean), expected)


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e6])
def test_attention_holds_where_all_products_have_one_sign(size):
    """Keys lie along the queries and a value has one large number, which are the integer sums' limits."""
    model = tiny_model("llama3", num_hidden_layers=1, num_key_value_heads=4)
    attention = model.model.layers[0].self_attn
    attention.k_proj.load_state_dict(attention.q_proj.state_dict())
    attention.v_proj.weight.zero_()
    attention.v_proj.bias.zero_()[::32] = size
    tokens = [5] * 250
    assert relative_error(run_alone(fused_runner(model), tokens), reference_logits(model, tokens)) < 0.002


def test_a_16_bit_checkpoint():
    model = tiny_model("llama3").bfloat16()
    logits = run_alone(fused_runner(model), TOKENS)
    assert relative_error(logits, reference_logits(model.float(), TOKENS)) < 0.005


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen2", {"tokens": [1] * 257}),
        ("qwen2", {"tokens": [VOCAB_SIZE] * 9}),
        ("qwen2", {"start": CONTEXT, "blocks": [0] * CONTEXT}),
        ("qwen2", {"start": 100}),
        ("qwen2", {"blocks": [10**6] * 9}),
        ("qwen2", {"logit_offsets": [9]}),
        ("qwen2", {"logit_offsets": [3, 2]}),
        ("qwen2", {"adapter": 0}),
        ("qwen2", {"images": PromptImages((ImageSpan(5, torch.zeros(9, 96), b""),), "all")}),
        ("lfm2", {"window_blocks": ()}),
        ("lfm2", {"window_blocks": ([-1] * 9,)}),
        ("qwen3_5", {"state": None}),
        ("qwen3_5", {"state": StatePlan(10**6, 0, (), 0, 9)}),
        ("qwen3_5", {"state": StatePlan(None, 0, ((10, 0),), 0, 9)}),
        ("qwen3_5", {"state": StatePlan(None, 0, (), 10**6, 9)}),
        ("qwen3_5", {"state": StatePlan(0, 1, (), 0, 9)}),
    ],
)
def test_a_pass_beyond_the_limits_is_an_error_and_not_a_crash(name, change):
    runner = shared_runner(name)
    segment = Caches(runner).sequence(TOKENS[:9]).next()
    runner.forward([segment])
    with pytest.raises(ValueError):
        runner.forward([segment._replace(**change)])
