"""Granite: dense, with experts, and with Mamba 2 layers."""

from typing import Any

from transformers import PreTrainedConfig

from formwork.engine.weights.gguf.families.llama import restore_rotary_order
from formwork.engine.weights.gguf.family import Family
from formwork.engine.weights.gguf.metadata import Metadata, bias_config, decoder_config, expert_config
from formwork.engine.weights.quantized import Matrix, dequantize

MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
NAMES = {
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps.weight",
    "shared_mlp.input_linear": "ffn_gate_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
    "mamba.in_proj": "ssm_in",
    "mamba.conv1d": "ssm_conv1d",
    "mamba.dt_bias": "ssm_dt.bias",
    "mamba.A_log": "ssm_a",
    "mamba.D": "ssm_d",
    "mamba.norm": "ssm_norm",
    "mamba.out_proj": "ssm_out",
}


def _granite(metadata: Metadata) -> dict[str, Any]:
    config = decoder_config(metadata) | bias_config(metadata)
    config |= {"attention_multiplier": config["head_dim"] ** -0.5} | metadata.renamed(MULTIPLIERS)
    has_experts, has_mamba = bool(metadata.get("expert_count")), metadata.has("ssm_in.weight")
    if has_experts:
        config |= expert_config(metadata)
    if not has_mamba and not metadata.has("ffn_down_shexp.weight"):
        return config | {"model_type": "granitemoe" if has_experts else "granite"}
    kv_heads = metadata.by_layer("attention.head_count_kv")
    config |= {
        "model_type": "granitemoehybrid",
        "num_local_experts": metadata.get("expert_count", 0),
        "shared_intermediate_size": metadata["expert_shared_feed_forward_length"],
        "layer_types": ["full_attention" if heads else "linear_attention" for heads in kv_heads],
        "position_embedding_type": "rope" if metadata.get("rope.scaling.finetuned", True) else "nope",
        "mamba_n_heads": 1,
    }
    return config | _mamba(metadata) if has_mamba else config


def _mamba(metadata: Metadata) -> dict[str, Any]:
    return {
        "mamba_n_heads": metadata["ssm.time_step_rank"],
        "mamba_n_groups": metadata["ssm.group_count"],
        "mamba_d_state": metadata["ssm.state_size"],
        "mamba_d_conv": metadata["ssm.conv_kernel"],
        "mamba_expand": metadata["ssm.inner_size"] // metadata["embedding_length"],
        "mamba_conv_bias": metadata.has("ssm_conv1d.bias"),
        "mamba_proj_bias": metadata.has("ssm_in.bias"),
    }


def _restore(config: PreTrainedConfig, name: str, weight: Matrix) -> Matrix:
    if name.endswith(".A_log"):
        return dequantize(weight).neg().log()
    return restore_rotary_order(config, name, weight)


FAMILIES = dict.fromkeys(("granite", "granitemoe", "granitehybrid"), Family(_granite, NAMES, _restore))
