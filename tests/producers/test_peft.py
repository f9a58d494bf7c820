"""Adapters that PEFT trained give PEFT's logits, or are refused."""

from dataclasses import fields

import peft
import pytest
import torch
from torch.testing import assert_close

from formwork.engine.errors import ModelRefused
from formwork.engine.loading import build_runner
from formwork.engine.options import EngineOptions
from formwork.engine.weights.lora import UNSUPPORTED
from tests.engine.models.tiny import run_alone
from tests.engine.weights.families import family_model
from tests.engine.weights.memory import MemoryCheckpoint
from tests.engine.weights.models import TOKENS, language_model, logits

pytestmark = pytest.mark.slow

ALL = {"target_modules": "all-linear"}
SERVED = {
    "default modules": ("llama", {}),
    "all linear": ("llama", ALL),
    "rslora": ("llama", ALL | {"use_rslora": True}),
    "patterns": (
        "llama",
        ALL | {"rank_pattern": {"down_proj": 2}, "alpha_pattern": {r"0\.mlp.*": 32, "q_proj": 1}},
    ),
    "some layers": ("llama", {"layers_to_transform": [1]}),
    **{start: ("llama", {"init_lora_weights": start}) for start in ("orthogonal", "mica", "nora")},
    "joined projections": ("phi3", ALL),
    "delta net": ("qwen3_5", ALL),
    "multimodal": ("qwen3_vl", ALL),
    "transposed weights": ("gpt2", {"fan_in_fan_out": True}),
}
REFUSED = {
    "DoRA": {"use_dora": True},
    "whole trained modules": {"modules_to_save": ["lm_head"]},
    r"trained biases \(bias": {"bias": "all"},
    r"trained biases \(lora_bias": {"lora_bias": True},
    "trained token embeddings": {"trainable_token_indices": [3]},
    "repeated layers": {"layer_replication": [(0, 2), (1, 2)]},
    "activated LoRA": {"alora_invocation_tokens": TOKENS[0, 3:5].tolist()},
    "KaSA": {"kasa_config": peft.KasaConfig()},
    "velora": {"velora_config": peft.VeloraConfig(num_groups=2)},
    "monteclora": {"monteclora_config": peft.MontecloraConfig()},
    "weights that pissa altered": {"init_lora_weights": "pissa"},
    "weights that olora altered": {"init_lora_weights": "olora"},
    "embed_tokens": {"target_modules": ["embed_tokens"]},
    "lm_head": {"target_modules": ["lm_head"]},
}


def base_model(family):
    return language_model(family) if family == "gpt2" else family_model(family)


def train(family, config, folder):
    """Saves the adapter, and returns PEFT's logits."""
    torch.manual_seed(0)
    model = peft.get_peft_model(base_model(family), config)
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=0.02)
    for _ in range(2):
        model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder, save_embedding_layers=False)
    return logits(model.eval())


def serve(family, folder, **options):
    options = EngineOptions(
        device="cpu", dtype="float32", kv_cache_tokens=256, lora=[f"a={folder}"], **options
    )
    return build_runner(MemoryCheckpoint(base_model(family)), options)


@pytest.mark.parametrize("case", SERVED)
def test_an_adapter_gives_pefts_logits(case, tmp_path):
    family, settings = SERVED[case]
    expected = train(family, peft.LoraConfig(task_type="CAUSAL_LM", **settings), tmp_path)
    assert (expected - logits(base_model(family))).abs().max() > 0.1
    for fused in True, False:
        found = run_alone(serve(family, tmp_path, fused=fused), TOKENS[0].tolist(), adapter=0)
        assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("reason", REFUSED)
def test_what_would_be_served_wrongly_is_refused(reason, tmp_path):
    train("llama", peft.LoraConfig(task_type="CAUSAL_LM", **REFUSED[reason]), tmp_path)
    with pytest.raises(ModelRefused, match=f"adapter a .*{reason}"):
        serve("llama", tmp_path)


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("llama", peft.IA3Config(task_type="CAUSAL_LM"), "peft_type is IA3"),
        ("qwen3_moe", peft.LoraConfig(target_parameters=["experts.down_proj"]), "stacked experts"),
    ],
)
def test_other_kinds_are_refused(family, config, reason, tmp_path):
    train(family, config, tmp_path)
    with pytest.raises(ModelRefused, match=reason):
        serve(family, tmp_path)


def test_peft_has_no_variant_that_was_never_looked_at():
    variants = {field.name for field in fields(peft.LoraConfig) if field.metadata.get("is_lora_variant")}
    tried = {
        key for settings in (*REFUSED.values(), *(each for _, each in SERVED.values())) for key in settings
    }
    assert variants and variants <= tried | UNSUPPORTED.keys()
