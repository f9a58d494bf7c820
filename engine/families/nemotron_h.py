"""Nemotron H: each layer is one of Mamba2, attention without RoPE, an ungated MLP, and experts."""

from typing import Any

from formwork.engine.families.spec.family import ANY_VALUE, Family, SameAs
from formwork.engine.families.spec.layers import attention, mamba2
from formwork.engine.families.spec.parts import (
    Activation,
    Decoder,
    Mlp,
    Moe,
    Norm,
    Opaque,
    Part,
    Projection,
    Router,
    Sublayer,
)


def _describe(body: Any) -> Decoder:
    layers = [[Sublayer(_part(layer), Norm.of(layer.norm))] for layer in body.layers]
    return Decoder(layers, Norm.of(body.norm_f))


def _part(layer: Any) -> Part:
    module, config = layer.mixer, layer.config
    if layer.block_type == "linear_attention":
        return mamba2(module)
    if layer.block_type == "full_attention":
        return attention(module, rope=None)
    activation = Activation(config.mlp_hidden_act)
    if not hasattr(module, "experts"):
        return _mlp(module, activation)
    if config.moe_latent_size is not None or config.topk_group < config.n_group:
        return Opaque(module, "the model's experts are chosen in groups, or work in a latent space")
    router = Router(
        Projection(module.gate),
        module.gate.top_k,
        module.gate.norm_topk_prob,
        sigmoid=True,
        choice_bias=module.gate.e_score_correction_bias,
        scale=module.gate.routed_scaling_factor,
        float32=True,
    )
    return Moe(router, module.experts, activation, _mlp(module.shared_experts, activation))


def _mlp(module: Any, activation: Activation) -> Mlp:
    return Mlp(Projection(module.up_proj), None, Projection(module.down_proj), activation)


FAMILY = Family(
    "Nemotron H",
    ("nemotron_h",),
    _describe,
    mixers={"NemotronHMamba2Mixer": "mamba2"},
    implied={
        **dict.fromkeys(("norm_eps", "rms_norm_eps"), SameAs("layer_norm_epsilon")),
        **dict.fromkeys(("rope_theta", "partial_rotary_factor", "time_step_rank"), ANY_VALUE),
    },
    tensor_parallel={
        "mamba_num_heads": "Mamba heads",
        "n_groups": "Mamba groups",
        "moe_shared_expert_intermediate_size": "channels of the shared expert",
    },
)
