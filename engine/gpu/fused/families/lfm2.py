"""LFM2: gated short convolutions and attention, dense or with experts."""

from collections.abc import Iterator
from typing import Any

from formwork.engine.gpu.fused.activation import Activation
from formwork.engine.gpu.fused.attention import Attention, Rope, projections
from formwork.engine.gpu.fused.body import FusedBody, Part, Sublayer
from formwork.engine.gpu.fused.feed_forward import Mixture, Mlp
from formwork.engine.gpu.fused.linear import joined
from formwork.engine.gpu.fused.norm import Norm
from formwork.engine.gpu.fused.recurrent import short_convolution
from formwork.engine.gpu.fused.router import Router, router_scores
from formwork.engine.models.layers import AttentionLayer


def fuse(body: Any, attention: Iterator[AttentionLayer]) -> FusedBody:
    layers = [
        (
            Sublayer(_mixer(layer, attention, body.rotary_emb), Norm.of(layer.operator_norm)),
            Sublayer(_feed_forward(layer.feed_forward), Norm.of(layer.ffn_norm)),
        )
        for layer in body.layers
    ]
    return FusedBody(body, layers, Norm.of(body.embedding_norm))


def _mixer(layer: Any, attention: Iterator[AttentionLayer], rotary: Any) -> Part:
    if not layer.is_attention_layer:
        return short_convolution(layer.conv)
    stock = layer.self_attn
    norms = [Norm.of(stock.q_layernorm), Norm.of(stock.k_layernorm)]
    return Attention(next(attention), projections(stock), stock.out_proj, Rope(rotary), norms)


def _feed_forward(stock: Any) -> Part:
    activation = Activation.named("silu")
    if not hasattr(stock, "experts"):
        return Mlp(joined(stock.w1, stock.w3), activation.gated, stock.w2)
    router = Router(
        router_scores(stock.gate),
        stock.gate.top_k,
        stock.gate.norm_topk_prob,
        sigmoid=True,
        choice_bias=stock.expert_bias if stock.use_expert_bias else None,
        scale=stock.gate.routed_scaling_factor,
    )
    return Mixture(router, stock.experts, activation)
