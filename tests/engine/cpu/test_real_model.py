"""Trained weights have outliers that random ones lack, so precision is judged on these."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.engine.models.caches import Caches
from tests.engine.models.tiny import reference_logits, run, runner_for
from tests.model import MODEL

CHAT = [
    {"role": "user", "content": "Ada Lovelace was born in London in 1815. Give that as JSON, and say more."},
    {
        "role": "assistant",
        "content": '{"name": "Ada Lovelace", "born": 1815}\nShe wrote on the Analytical Engine.',
    },
]


@pytest.fixture(scope="module")
def reference():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(CHAT)["input_ids"]
    return model, tokens, reference_logits(model, tokens).log_softmax(-1)


@pytest.mark.parametrize(
    ("options", "path", "divergence", "agreement"),
    [
        ({"dtype": "float32"}, "fused", 1e-6, 1.0),
        ({}, "fused", 2e-5, 1.0),
        ({"quantize": "int8"}, "fused", 1e-2, 0.9),
        ({"fused": False}, "generic", 1e-6, 1.0),
    ],
)
def test_next_token_distributions_are_transformers_own(reference, options, path, divergence, agreement):
    model, tokens, expected = reference
    runner = runner_for(model, **options)
    assert runner.info.description.startswith(path)
    sequence = Caches(runner).sequence(tokens)
    run(runner, sequence.next(21))
    actual, expected = run(runner, sequence.next()).log_softmax(-1), expected[21:]
    assert (expected.exp() * (expected - actual)).sum(-1).mean() < divergence
    assert (actual.argmax(-1) == expected.argmax(-1)).float().mean() >= agreement
