"""Gemma 3: sliding windows, and a norm on both sides of each sublayer. Norms store weight - 1."""

from typing import Any

from transformers import PreTrainedModel

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.layers.attention import attention, projections, rope
from formwork.engine.cpu.layers.decoder import Decoder, Part, Sublayer
from formwork.engine.cpu.layers.feed_forward import gated_mlp


def pack(model: PreTrainedModel, builder: Builder) -> Decoder:
    config, body = model.config, model.model
    layers = [
        (
            Sublayer(
                _attention(builder, layer.self_attn, body.rotary_emb),
                1 + layer.input_layernorm.weight,
                1 + layer.post_attention_layernorm.weight,
            ),
            Sublayer(
                gated_mlp(builder, config.hidden_activation, layer.mlp),
                1 + layer.pre_feedforward_layernorm.weight,
                1 + layer.post_feedforward_layernorm.weight,
            ),
        )
        for layer in body.layers
    ]
    return Decoder(
        layers,
        1 + body.norm.weight,
        config.rms_norm_eps,
        embedding_scale=body.embed_tokens.scalar_embed_scale,
        logit_cap=config.final_logit_softcapping,
    )


def _attention(builder: Builder, module: Any, rotary: Any) -> Part:
    return attention(
        builder,
        module,
        projections(builder, module),
        rope=rope(builder, rotary, module.layer_type),
        query_norm=1 + module.q_norm.weight,
        key_norm=1 + module.k_norm.weight,
    )
