"""LFM2: gated short convolutions and attention, dense or with experts."""

from typing import Any

from transformers import PreTrainedModel

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.layers.attention import attention, projections, rope
from formwork.engine.cpu.layers.decoder import Decoder, Part, Sublayer
from formwork.engine.cpu.layers.feed_forward import gated_experts, mixture, mlp
from formwork.engine.cpu.layers.recurrent import short_convolution


def pack(model: PreTrainedModel, builder: Builder) -> Decoder:
    body = model.model
    layers = [
        (
            Sublayer(_mixer(builder, layer, body.rotary_emb), layer.operator_norm.weight),
            Sublayer(_feed_forward(builder, layer.feed_forward), layer.ffn_norm.weight),
        )
        for layer in body.layers
    ]
    return Decoder(layers, body.embedding_norm.weight, model.config.norm_eps)


def _mixer(builder: Builder, layer: Any, rotary: Any) -> Part:
    if not layer.is_attention_layer:
        return short_convolution(builder, layer.conv)
    module = layer.self_attn
    return attention(
        builder,
        module,
        projections(builder, module, output="out_proj"),
        rope=rope(builder, rotary),
        query_norm=module.q_layernorm.weight,
        key_norm=module.k_layernorm.weight,
    )


def _feed_forward(builder: Builder, module: Any) -> Part:
    if not hasattr(module, "experts"):
        return mlp(builder, "silu", *map(builder.linear, (module.w1, module.w3, module.w2)))
    router = module.gate
    return mixture(
        builder,
        router,
        gated_experts(builder, "silu", module.experts),
        router.top_k,
        sigmoid=True,
        scales=router.routed_scaling_factor,
        choice_bias=module.expert_bias if module.use_expert_bias else None,
        renormalize=router.norm_topk_prob,
    )
