"""Qwen3.5: gated delta nets and gated attention, dense or with experts. Most norms store weight - 1."""

import math
from typing import Any

import torch
from transformers import PreTrainedConfig

from formwork.engine.families.qwen3 import MergedPatches, gguf_experts
from formwork.engine.families.spec.family import Family
from formwork.engine.families.spec.gguf import (
    GgufFormat,
    Metadata,
    Restore,
    decoder_config,
    less_one,
    log_of_negative,
)
from formwork.engine.families.spec.layers import attention, gated_mlp, mlp_or_moe, pre_norm_decoder
from formwork.engine.families.spec.parts import Decoder, Moe, Norm, Part, Projection, Recurrence, Rope

GGUF_NAMES = {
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


def _describe(body: Any) -> Decoder:
    def mixer(layer: Any) -> Part:
        if hasattr(layer, "linear_attn"):
            return _gated_delta_net(layer.linear_attn)
        module = layer.self_attn
        norms = Norm.of(module.q_norm, 1), Norm.of(module.k_norm, 1)
        return attention(module, Rope(body.rotary_emb), norms=norms, gated=True)

    def feed_forward(layer: Any) -> Part:
        module, activation = layer.mlp, body.config.hidden_act
        if not isinstance(part := mlp_or_moe(module, activation), Moe):
            return part
        shared = gated_mlp(module.shared_expert, activation)
        return part._replace(shared=shared, shared_gate=Projection(module.shared_expert_gate))

    return pre_norm_decoder(body, mixer, feed_forward, offset=1)


def _gated_delta_net(module: Any) -> Recurrence:
    gains, epsilon = Norm.of(module.norm)
    return Recurrence(
        module,
        gate=Projection(module.in_proj_z),
        inputs=Projection(module.in_proj_qkv),
        time_step=Projection(module.in_proj_a),
        strength=Projection(module.in_proj_b),
        output=Projection(module.out_proj),
        convolution=module.conv1d,
        activation=module.activation,
        key_heads=module.num_k_heads,
        value_heads=module.num_v_heads,
        key_dim=module.head_k_dim,
        value_dim=module.head_v_dim,
        starts=(0, module.key_dim, 2 * module.key_dim),
        decay_rates=module.A_log.float().exp(),
        step_bias=module.dt_bias.float(),
        step_limits=(0.0, math.inf),
        skip=None,
        norm=Norm(gains.repeat(module.num_v_heads), epsilon),
        norm_group=module.head_v_dim,
    )


def _gguf_config(metadata: Metadata) -> dict[str, Any]:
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
    return config | gguf_experts(metadata) | shared | {"model_type": "qwen3_5_moe_text"}


def _restore(config: PreTrainedConfig, name: str, rows: int) -> Restore:
    if name.endswith("norm.weight"):
        return Restore(None if ".linear_attn." in name else less_one)
    values = log_of_negative if name.endswith(".A_log") else None
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    if ".linear_attn." not in name or heads == key_heads:
        return Restore(values)
    # transformers keeps the value heads of one key head together, and llama.cpp deals them out in turn.
    size = 1 if rows == heads and ".out_proj." not in name else config.linear_value_head_dim
    places = torch.arange(heads * size).view(-1, key_heads, size).transpose(0, 1).flatten()
    if ".out_proj." in name:
        return Restore(columns=places)
    queries_and_keys = rows - len(places)
    return Restore(values, torch.cat([torch.arange(queries_and_keys), queries_and_keys + places]))


FAMILY = Family(
    "Qwen3.5",
    ("qwen3_5_text", "qwen3_5_moe_text"),
    _describe,
    mixers={"Qwen3_5GatedDeltaNet": "gated delta net", "Qwen3_5MoeGatedDeltaNet": "gated delta net"},
    implied={"attn_output_gate": True, "output_gate_type": "swish", "norm_topk_prob": True},
    tensor_parallel={
        "linear_num_key_heads": "recurrent key heads",
        "linear_num_value_heads": "recurrent value heads",
        "shared_expert_intermediate_size": "channels of the shared expert",
    },
    yarn_factor=4,
    gguf=dict.fromkeys(("qwen35", "qwen35moe"), GgufFormat(_gguf_config, GGUF_NAMES, _restore)),
    images={"qwen3_5": MergedPatches, "qwen3_5_moe": MergedPatches},
)
