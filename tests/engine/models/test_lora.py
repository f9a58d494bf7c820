import pytest
import torch

from tests.engine.models.adapters import merged, random_adapter
from tests.engine.models.caches import Caches
from tests.engine.models.tiny import random_tokens, reference_logits, run, runner_for, tiny_model


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("llama3", ["q_proj", "v_proj"], ["v_proj", "o_proj", "gate_proj", "down_proj"]),
        ("qwen3_5_moe", ["in_proj_qkv", "in_proj_a", "out_proj"], ["k_proj", "shared_expert.up_proj"]),
        ("lfm2", ["in_proj", "w1"], ["out_proj"]),
    ],
)
def test_adapters_and_the_base_share_a_pass_and_each_equals_its_merged_weights(
    monkeypatch, name, first, second
):
    model, tokens = tiny_model(name), random_tokens(20)
    adapters = [random_adapter(model, modules, seed) for seed, modules in enumerate([first, second])]
    monkeypatch.setattr("formwork.engine.loading.load_adapters", lambda *_: adapters)
    runner = runner_for(model, fused=False, dtype="float32")
    expected = [
        reference_logits(each, tokens)
        for each in (merged(model, adapters[1]), model, merged(model, adapters[0]))
    ]
    assert min((each - expected[1]).abs().max() for each in expected[::2]) > 0.1
    caches = Caches(runner)
    sequences = [caches.sequence(tokens, adapter=adapter) for adapter in (1, None, 0)]
    for part in (slice(0, 13), slice(13, 20)):
        logits = run(runner, *(each.next(part.stop - part.start) for each in sequences))
        torch.testing.assert_close(logits, torch.cat([each[part] for each in expected]), atol=5e-4, rtol=0)
