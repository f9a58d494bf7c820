import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen2Config

from formwork.server.tuning.optimizer import Muon
from formwork.server.tuning.packed_layers import pack_frozen_layers
from formwork.server.tuning.rows import Row
from formwork.server.tuning.variations import Variations


def test_packed_layers_give_the_loss_and_the_gradients_of_peft():
    def gradients(packed):
        torch.manual_seed(0)
        sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 101}
        config = Qwen2Config(num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=True, **sizes)
        base = AutoModelForCausalLM.from_config(config)
        torch.nn.init.normal_(base.model.layers[0].self_attn.v_proj.bias, std=0.02)
        lora = LoraConfig(r=4, lora_alpha=3, target_modules="all-linear", init_lora_weights=False)
        model, tokens = get_peft_model(base, lora), torch.randint(101, (3, 9))
        if packed:
            pack_frozen_layers(model)
        (loss := model(input_ids=tokens, labels=tokens).loss).backward()
        return loss.item(), [each.grad for each in model.parameters() if each.requires_grad]

    (loss, found), (expected_loss, expected) = gradients(True), gradients(False)
    assert loss == pytest.approx(expected_loss, abs=1e-3)
    assert all((a - b).norm() < 0.01 * b.norm() for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("shape", [(4, 32), (32, 4)])
def test_a_step_is_the_gradients_polar_factor_and_no_gradient_is_no_step(shape):
    torch.manual_seed(0)
    moved, unused = (torch.zeros(shape, requires_grad=True) for _ in range(2))
    moved.grad = torch.randn(shape) * 1e-6
    left, _, right = torch.linalg.svd(moved.grad, full_matrices=False)
    Muon([moved, unused]).step(0.1)
    torch.testing.assert_close(moved.detach(), -0.1 * 32**0.5 * left @ right, atol=1e-3, rtol=0)
    assert moved.grad is None and not unused.any()


LINES = ["ACME Ltd", "12 High St,", "Leeds", *"abcdefghij", "Total", "$4.50", *"klmnopqrst"]


@given(st.integers())
def test_a_shortened_text_keeps_every_value_and_the_line_before_it(seed):
    row = Row("", "\n".join(LINES), {"address": "12 High St, Leeds", "total": 4.5, "tax": None})
    short = Variations([row], {}).shorten(row, random.Random(seed))
    assert short.text.startswith("ACME Ltd\n12 High St,\nLeeds") and "Total\n$4.50" in short.text
    assert short.record == row.record


@pytest.mark.parametrize(
    ("record", "is_shortened"),
    [
        ({"total": "4.50"}, True),
        ({"total": "4.50", "paid": True}, False),
        ({"total": "4.50", "city": "Leeds"}, False),
        ({"total": "4.50", "date": "2026-03-01"}, False),
        ({"total": None}, False),
    ],
)
def test_a_text_stays_whole_if_any_of_it_could_decide_a_value(record, is_shortened):
    row = Row("", "\n".join(LINES), record)
    variations = Variations([row], {"enum": ["Leeds", "York"]})
    assert any(variations.shorten(row, random.Random(seed)) != row for seed in range(9)) == is_shortened


@given(st.integers())
def test_a_value_that_is_derived_from_the_text_is_never_made_wrong(seed):
    def altered(rows, schema):
        variations, chance = Variations(rows, schema), random.Random(seed)
        return variations.shorten(variations.vary(rows[0], chance), chance)

    cities = {"Paris": "FR", "Tokyo": "JP"}
    rows = [
        Row("", f"Ship to {city}", {"city": city, "to": {"country": code}}) for city, code in cities.items()
    ]
    assert altered(rows, {}) == altered(rows, {"enum": [*cities.values()]}) == rows[0]
    counted = [Row("", f"Room {room}\nAnn\nBo\nCy", {"guests": 3}) for room in (3, 4, 5)]
    assert altered(counted, {}) == counted[0]
