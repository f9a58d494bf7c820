"""Qwen2, Qwen3 and Qwen3.5, dense and with experts. The VL models are read as their language models."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from formwork.engine.weights.gguf.family import Family
from formwork.engine.weights.gguf.metadata import Metadata, bias_config, decoder_config
from formwork.engine.weights.quantized import Matrix, PermutedMatrix, dequantize

QWEN35_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}


def _qwen2(metadata: Metadata) -> dict[str, Any]:
    return decoder_config(metadata) | {"model_type": "qwen2"}


def _qwen3(metadata: Metadata) -> dict[str, Any]:
    config = decoder_config(metadata) | bias_config(metadata)
    if not metadata.get("expert_count"):
        return config | {"model_type": "qwen3"}
    return config | _experts(metadata) | {"model_type": "qwen3_moe", "norm_topk_prob": True}


def _qwen35(metadata: Metadata) -> dict[str, Any]:
    config = decoder_config(metadata)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    config["rope_parameters"] |= {
        "mrope_section": metadata["rope.dimension_sections"][:3],
        "mrope_interleaved": True,
    }
    interval = metadata.get("full_attention_interval", 4)
    recurrent = metadata.by_layer(
        "attention.recurrent_layers", [(layer + 1) % interval for layer in range(metadata.layers)]
    )
    config |= {
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in recurrent],
        "linear_conv_kernel_dim": metadata["ssm.conv_kernel"],
        "linear_key_head_dim": metadata["ssm.state_size"],
        "linear_num_key_heads": metadata["ssm.group_count"],
        "linear_num_value_heads": metadata["ssm.time_step_rank"],
        "linear_value_head_dim": metadata["ssm.inner_size"] // metadata["ssm.time_step_rank"],
    }
    if not metadata.get("expert_count"):
        return config | {"model_type": "qwen3_5_text"}
    shared = {"shared_expert_intermediate_size": metadata["expert_shared_feed_forward_length"]}
    return config | _experts(metadata) | shared | {"model_type": "qwen3_5_moe_text"}


def _experts(metadata: Metadata) -> dict[str, Any]:
    return {
        "num_experts": metadata["expert_count"],
        "num_experts_per_tok": metadata["expert_used_count"],
        "moe_intermediate_size": metadata["expert_feed_forward_length"],
    }


def _restore_qwen35(config: PreTrainedConfig, name: str, weight: Matrix) -> Matrix:
    if name.endswith("norm.weight"):
        return weight if ".linear_attn." in name else dequantize(weight) - 1
    if name.endswith(".A_log"):
        weight = dequantize(weight).neg().log()
    if ".linear_attn." in name and config.linear_num_key_heads != config.linear_num_value_heads:
        return _restore_value_heads(config, name, weight)
    return weight


def _restore_value_heads(config: PreTrainedConfig, name: str, weight: Matrix) -> Matrix:
    """transformers keeps the value heads of one key head together, and llama.cpp deals them out in turn."""
    heads = config.linear_num_value_heads
    size = 1 if weight.shape[0] == heads and ".out_proj." not in name else config.linear_value_head_dim
    places = torch.arange(heads * size).view(-1, config.linear_num_key_heads, size).transpose(0, 1).flatten()
    if ".out_proj." in name:
        return weight[:, places] if isinstance(weight, Tensor) else PermutedMatrix(weight, places.argsort())
    queries_and_keys = weight.shape[0] - len(places)
    return weight[torch.cat([torch.arange(queries_and_keys), queries_and_keys + places])]


FAMILIES = {
    **dict.fromkeys(("qwen2", "qwen2vl"), Family(_qwen2)),
    **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"), Family(_qwen3)),
    **dict.fromkeys(("qwen35", "qwen35moe"), Family(_qwen35, QWEN35_NAMES, _restore_qwen35)),
}
