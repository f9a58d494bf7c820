"""Qwen3.5: gated delta nets and gated attention, dense or with experts. Most norms store weight - 1."""

from collections.abc import Iterator
from typing import Any

from formwork.engine.gpu.fused.activation import Activation
from formwork.engine.gpu.fused.attention import Attention, Rope, projections
from formwork.engine.gpu.fused.body import FusedBody, Part, Sublayer
from formwork.engine.gpu.fused.feed_forward import Mixture, gated_mlp
from formwork.engine.gpu.fused.norm import Norm
from formwork.engine.gpu.fused.recurrent import gated_delta_net
from formwork.engine.gpu.fused.router import Router, router_scores
from formwork.engine.models.layers import AttentionLayer


def fuse(body: Any, attention: Iterator[AttentionLayer]) -> FusedBody:
    activation = Activation.named(body.config.hidden_act)
    layers = [
        (
            Sublayer(_mixer(layer, attention, body.rotary_emb), Norm.of(layer.input_layernorm, 1)),
            Sublayer(_feed_forward(layer.mlp, activation), Norm.of(layer.post_attention_layernorm, 1)),
        )
        for layer in body.layers
    ]
    return FusedBody(body, layers, Norm.of(body.norm, 1))


def _mixer(layer: Any, attention: Iterator[AttentionLayer], rotary: Any) -> Part:
    if hasattr(layer, "linear_attn"):
        return gated_delta_net(layer.linear_attn)
    stock = layer.self_attn
    norms = [Norm.of(stock.q_norm, 1), Norm.of(stock.k_norm, 1)]
    return Attention(next(attention), projections(stock), stock.o_proj, Rope(rotary), norms, gated=True)


def _feed_forward(stock: Any, activation: Activation) -> Part:
    if not hasattr(stock, "experts"):
        return gated_mlp(stock, activation)
    router = Router(router_scores(stock.gate), stock.gate.top_k)
    shared = gated_mlp(stock.shared_expert, activation)
    return Mixture(router, stock.experts, activation, shared, stock.shared_expert_gate)
