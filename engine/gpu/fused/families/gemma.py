"""Gemma 2 and 3: a norm on both sides of each sublayer. Norms store weight - 1."""

from collections.abc import Iterator
from typing import Any

from formwork.engine.gpu.fused.activation import Activation
from formwork.engine.gpu.fused.attention import Attention, Rope, projections
from formwork.engine.gpu.fused.body import FusedBody, Part, Sublayer
from formwork.engine.gpu.fused.feed_forward import gated_mlp
from formwork.engine.gpu.fused.norm import Norm
from formwork.engine.models.layers import AttentionLayer


def fuse(body: Any, attention: Iterator[AttentionLayer]) -> FusedBody:
    activation = Activation.named(body.config.hidden_activation)
    layers = [
        (
            Sublayer(
                _attention(layer.self_attn, next(attention), body.rotary_emb),
                Norm.of(layer.input_layernorm, 1),
                Norm.of(layer.post_attention_layernorm, 1),
            ),
            Sublayer(
                gated_mlp(layer.mlp, activation),
                Norm.of(layer.pre_feedforward_layernorm, 1),
                Norm.of(layer.post_feedforward_layernorm, 1),
            ),
        )
        for layer in body.layers
    ]
    return FusedBody(body, layers, Norm.of(body.norm, 1))


def _attention(stock: Any, layer: AttentionLayer, rotary: Any) -> Part:
    if stock.config.model_type == "gemma2":
        return Attention(layer, projections(stock), stock.o_proj, Rope(rotary))
    norms = [Norm.of(stock.q_norm, 1), Norm.of(stock.k_norm, 1)]
    return Attention(layer, projections(stock), stock.o_proj, Rope(rotary, stock.layer_type), norms)
