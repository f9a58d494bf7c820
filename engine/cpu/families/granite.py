"""Granite 3 and 4: scaled residuals, with or without experts and Mamba2 layers."""

from typing import Any

from transformers import PreTrainedModel

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.layers.attention import attention, projections, rope
from formwork.engine.cpu.layers.decoder import Decoder, Part, Sublayer
from formwork.engine.cpu.layers.feed_forward import gated_experts, gated_mlp, joined_mlp, mixture
from formwork.engine.cpu.layers.recurrent import mamba2


def pack(model: PreTrainedModel, builder: Builder) -> Decoder:
    config, body = model.config, model.model

    def sublayer(part: Part, norm: Any) -> Sublayer:
        return Sublayer(part, norm.weight, update_scale=config.residual_multiplier)

    layers = [
        (
            sublayer(_mixer(builder, layer, body.rotary_emb), layer.input_layernorm),
            sublayer(_feed_forward(builder, layer, config.hidden_act), layer.post_attention_layernorm),
        )
        for layer in body.layers
    ]
    return Decoder(
        layers,
        body.norm.weight,
        config.rms_norm_eps,
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


def _mixer(builder: Builder, layer: Any, rotary: Any) -> Part:
    if not (module := layer.self_attn):
        return mamba2(builder, layer.mamba)
    return attention(builder, module, projections(builder, module), rope=rotary and rope(builder, rotary))


def _feed_forward(builder: Builder, layer: Any, activation: str) -> Part:
    if hasattr(layer, "mlp"):
        return gated_mlp(builder, activation, layer.mlp)
    shared = getattr(layer, "shared_mlp", None)
    shared = shared and joined_mlp(builder, activation, shared.input_linear, shared.output_linear)
    if not (sparse := layer.block_sparse_moe):
        assert shared
        return shared
    experts = gated_experts(builder, activation, sparse.experts)
    return mixture(builder, sparse.router, experts, sparse.router.top_k, shared)
