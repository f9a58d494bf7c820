"""LoRA on the kernels, against transformers' model with the adapter merged into its weights."""

import json
from copy import deepcopy

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.engine.cpu.runners import fused_runner, relative_error, shared_model, shared_runner
from tests.engine.models.caches import Caches
from tests.engine.models.tiny import random_tokens, reference_logits, run, run_alone

TOKENS = random_tokens(30)


def write_adapter(folder, model, rank, suffix=""):
    """Adapts the layers' projections whose names end in `suffix`. Returns the merged model."""
    merged, tensors, generator = deepcopy(model), {}, torch.Generator().manual_seed(rank)
    for name, module in merged.named_modules():
        if isinstance(module, nn.Linear) and ".layers." in name and name.endswith(suffix):
            a = torch.randn(rank, module.in_features, generator=generator) / 8
            b = torch.randn(module.out_features, rank, generator=generator) / 8
            module.weight += 2 * b @ a
            tensors |= {
                f"base_model.model.{name}.lora_A.weight": a,
                f"base_model.model.{name}.lora_B.weight": b,
            }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank})
    )
    return merged


@pytest.mark.parametrize(
    ("name", "precision", "tolerance"),
    [
        ("phi3", "float32", 1e-4),
        ("qwen3_5_moe", "float32", 1e-4),
        ("gemma4", "float32", 1e-4),
        ("qwen3", "int8", 0.1),
    ],
)
def test_two_adapters_and_the_base_share_a_pass(tmp_path, name, precision, tolerance):
    base = shared_model(name)
    models = {
        0: write_adapter(tmp_path / "all", base, rank=3),
        None: base,
        1: write_adapter(tmp_path / "some", base, rank=8, suffix="down_proj"),
    }
    runner = fused_runner(base, precision, lora=[f"all={tmp_path}/all", f"some={tmp_path}/some"])
    caches, offsets = Caches(runner), [0, 7, 29]
    segments = [
        caches.sequence(TOKENS, adapter=each).next()._replace(logit_offsets=offsets) for each in models
    ]
    together = run(runner, *segments).split(len(offsets))
    for logits, (adapter, model) in zip(together, models.items(), strict=True):
        assert relative_error(logits, reference_logits(model, TOKENS)[offsets]) < tolerance
        assert torch.equal(logits, run_alone(runner, TOKENS, adapter=adapter)[offsets])
    assert torch.equal(together[1], run_alone(shared_runner(name, precision), TOKENS)[offsets])
    assert min(relative_error(together[index], together[1]) for index in (0, 2)) > 2 * tolerance
