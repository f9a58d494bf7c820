"""Damaged and mismatched adapters. tests/producers/test_peft.py has those that PEFT writes."""

import json

import pytest
import torch
from safetensors.torch import save_file

from formwork.engine.errors import ModelRefused
from formwork.engine.options import EngineOptions
from formwork.engine.weights.lora import load_adapters
from tests.engine.weights.memory import MemoryCheckpoint
from tests.engine.weights.models import language_model

QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"
CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "bias": "none", "modules_to_save": None}


@pytest.fixture(scope="module")
def checkpoint():
    return MemoryCheckpoint(language_model("llama"))


def factors(module, outputs, inputs, rank=4, fill=torch.randn):
    prefix = f"base_model.model.{module}.lora_"
    return {f"{prefix}A.weight": torch.randn(rank, inputs), f"{prefix}B.weight": fill(outputs, rank)}


def load(folder, checkpoint, tensors, encoding="utf-8", **config):
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG | config), encoding)
    return load_adapters(EngineOptions(lora=[f"mine={folder}"]), checkpoint)[0]


def test_a_config_with_a_byte_order_mark_and_nulls(checkpoint, tmp_path):
    tensors = factors(QUERY, 128, 64) | factors(DOWN, 64, 96)
    adapter = load(tmp_path, checkpoint, tensors, "utf-8-sig", rank_pattern=None)
    query, down = adapter.matrices[f"{QUERY}.weight"], adapter.matrices[f"{DOWN}.weight"]
    assert (adapter.name, [query.scale, down.scale]) == ("mine", [2, 2])
    assert all(map(torch.equal, [query.a, query.b, down.a, down.b], tensors.values()))


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model", "model.text_model"])
def test_an_adapter_of_a_multimodal_model_fits_its_language_model(prefix, checkpoint, tmp_path):
    untrained = factors("model.vision_tower.layers.0.fc1", 8, 8, fill=torch.zeros)
    adapter = load(tmp_path, checkpoint, factors(QUERY.replace("model", prefix), 128, 64) | untrained)
    assert list(adapter.matrices) == [f"{QUERY}.weight"]


@pytest.mark.parametrize(
    ("extra", "config", "reason"),
    [
        ({}, {"r": 8}, "rank 4, and its config says 8"),
        ({}, {"lora_alpha": "8"}, "no number for lora_alpha"),
        ({f"{DOWN}.lora_A.weight": torch.ones(4, 96)}, {}, "only one of A and B"),
        (factors("model.layers.2.mlp.down_proj", 64, 96), {}, "layers.2"),
        (factors(DOWN, 64, 32), {}, r"down_proj.weight of shape \[64, 32\]"),
        (factors(DOWN, 64, 96, fill=lambda *shape: torch.full(shape, torch.nan)), {}, "not finite"),
    ],
)
def test_what_would_be_served_wrongly_is_refused_by_name(extra, config, reason, checkpoint, tmp_path):
    with pytest.raises(ModelRefused, match=f"adapter mine.*{reason}"):
        load(tmp_path, checkpoint, factors(QUERY, 128, 64) | extra, **config)


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        (["./adapter"], "NAME=PATH"),
        (["=./adapter"], "NAME=PATH"),
        (["a=./x", "a=./y"], "two models"),
        (["base=./x"], "two models"),
    ],
)
def test_bad_entries(entries, reason):
    with pytest.raises(ValueError, match=reason):
        EngineOptions(model="base", lora=entries)


def test_a_missing_folder(checkpoint):
    with pytest.raises(ModelRefused, match="not a folder"):
        load_adapters(EngineOptions(lora=["a=./missing"]), checkpoint)
