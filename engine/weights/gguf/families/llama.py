"""Llama, and Mistral, Mixtral and SmolLM, which llama.cpp converts in the same way."""

from typing import Any

import torch
from transformers import PreTrainedConfig

from formwork.engine.weights.gguf.family import Family
from formwork.engine.weights.gguf.metadata import (
    Metadata,
    bias_config,
    decoder_config,
    expert_config,
    llama3_rope,
)
from formwork.engine.weights.quantized import Matrix


def restore_rotary_order(config: PreTrainedConfig, name: str, weight: Matrix) -> Matrix:
    """llama.cpp rotates neighbouring rows of a head together, and transformers its two halves."""
    if ".q_proj." not in name and ".k_proj." not in name:
        return weight
    return weight[torch.arange(weight.shape[0]).view(-1, config.head_dim // 2, 2).mT.flatten()]


def _llama(metadata: Metadata) -> dict[str, Any]:
    config = decoder_config(metadata)
    if metadata.has("rope_freqs.weight"):
        config["rope_parameters"] = llama3_rope(metadata, config["rope_parameters"])
    if metadata.get("expert_count"):
        return config | expert_config(metadata) | {"model_type": "mixtral"}
    return config | bias_config(metadata) | {"model_type": "llama"}


def _mistral3(metadata: Metadata) -> dict[str, Any]:
    config = decoder_config(metadata)
    config["sliding_window"] = None
    if (temperature := metadata.get("attention.temperature_scale")) is None:
        return config | {"model_type": "mistral"}
    config["rope_parameters"] |= {
        "llama_4_scaling_beta": temperature,
        "mscale": 1.0,
        "mscale_all_dim": metadata.get("rope.scaling.yarn_log_multiplier", 0.0),
    }
    return config | {"model_type": "ministral3"}


def _smollm3(metadata: Metadata) -> dict[str, Any]:
    rotates = metadata.get("attention.rope_pattern")
    return _llama(metadata) | {"model_type": "smollm3", "no_rope_layers": rotates and list(map(int, rotates))}


FAMILIES = {
    "llama": Family(_llama, restore=restore_rotary_order, spare=("rope_freqs",)),
    "mistral3": Family(_mistral3, restore=restore_rotary_order),
    "smollm3": Family(_smollm3, restore=restore_rotary_order),
}
