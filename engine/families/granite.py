"""Granite 3 and 4: scaled residuals, with or without experts and Mamba2 layers."""

from typing import Any

from transformers import PreTrainedConfig

from formwork.engine.families.spec.family import Family, SameAs
from formwork.engine.families.spec.gguf import (
    GgufFormat,
    Metadata,
    Restore,
    bias_config,
    decoder_config,
    expert_config,
    log_of_negative,
    restore_rotary_order,
)
from formwork.engine.families.spec.layers import attention, gated_mlp, joined_mlp, mamba2, pre_norm_decoder
from formwork.engine.families.spec.parts import Activation, Decoder, Moe, Part, Projection, Rope, Router

GGUF_MULTIPLIERS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
GGUF_NAMES = {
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


def _describe(body: Any) -> Decoder:
    config, activation = body.config, body.config.hidden_act

    def mixer(layer: Any) -> Part:
        if not layer.self_attn:
            return mamba2(layer.mamba)
        return attention(layer.self_attn, body.rotary_emb and Rope(body.rotary_emb))

    def feed_forward(layer: Any) -> Part:
        if hasattr(layer, "mlp"):
            return gated_mlp(layer.mlp, activation)
        shared: Any = getattr(layer, "shared_mlp", None)
        shared = shared and joined_mlp(shared.input_linear, shared.output_linear, activation)
        if not (sparse := layer.block_sparse_moe):
            return shared
        router = Router(Projection(sparse.router), sparse.router.top_k)
        return Moe(router, sparse.experts, Activation(activation), shared)

    decoder = pre_norm_decoder(body, mixer, feed_forward, update_scale=config.residual_multiplier)
    return decoder._replace(
        embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling
    )


def _gguf_config(metadata: Metadata) -> dict[str, Any]:
    config = decoder_config(metadata) | bias_config(metadata)
    config |= {"attention_multiplier": config["head_dim"] ** -0.5} | metadata.renamed(GGUF_MULTIPLIERS)
    has_experts, has_mamba = bool(metadata.get("expert_count")), metadata.has("ssm_in.weight")
    if has_experts:
        config |= expert_config(metadata)
    rotates = metadata.get("rope.scaling.finetuned", True)
    if not has_mamba and not metadata.has("ffn_down_shexp.weight"):
        if not rotates:
            raise ValueError("its rope.scaling.finetuned turns RoPE off, which only hybrid models support")
        return config | {"model_type": "granitemoe" if has_experts else "granite"}
    kv_heads = metadata.by_layer("attention.head_count_kv")
    config |= {
        "model_type": "granitemoehybrid",
        "num_local_experts": metadata.get("expert_count", 0),
        "shared_intermediate_size": metadata["expert_shared_feed_forward_length"],
        "layer_types": ["full_attention" if heads else "linear_attention" for heads in kv_heads],
        "position_embedding_type": "rope" if rotates else "nope",
        "mamba_n_heads": 1,
    }
    return config | _gguf_mamba(metadata) if has_mamba else config


def _gguf_mamba(metadata: Metadata) -> dict[str, Any]:
    return {
        "mamba_n_heads": metadata["ssm.time_step_rank"],
        "mamba_n_groups": metadata["ssm.group_count"],
        "mamba_d_state": metadata["ssm.state_size"],
        "mamba_d_conv": metadata["ssm.conv_kernel"],
        "mamba_expand": metadata["ssm.inner_size"] // metadata["embedding_length"],
        "mamba_conv_bias": metadata.has("ssm_conv1d.bias"),
        "mamba_proj_bias": metadata.has("ssm_in.bias"),
    }


def _restore(config: PreTrainedConfig, name: str, rows: int) -> Restore:
    return Restore(log_of_negative) if name.endswith(".A_log") else restore_rotary_order(config, name, rows)


FAMILY = Family(
    "Granite",
    ("granite", "granitemoe", "granitemoehybrid"),
    _describe,
    mixers={"GraniteMoeHybridMambaLayer": "mamba2"},
    implied={"normalization_function": "rmsnorm", "activation_function": SameAs("hidden_act")},
    # A Mamba2 layer's norm spans all its heads, so each rank runs that layer whole.
    tensor_parallel={"shared_intermediate_size": "channels of the shared expert"},
    gguf=dict.fromkeys(
        ("granite", "granitemoe", "granitehybrid"),
        GgufFormat(_gguf_config, GGUF_NAMES, _restore, spare_keys=("ssm.",)),
    ),
)
