"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from collections.abc import Iterator
from typing import Any

from formwork.engine.gpu.fused.activation import Activation
from formwork.engine.gpu.fused.attention import Attention, Rope, projections
from formwork.engine.gpu.fused.body import FusedBody, Sublayer
from formwork.engine.gpu.fused.feed_forward import Mixture
from formwork.engine.gpu.fused.norm import Norm
from formwork.engine.gpu.fused.router import Router, router_scores
from formwork.engine.models.layers import AttentionLayer


def fuse(body: Any, attention: Iterator[AttentionLayer]) -> FusedBody:
    layers = []
    for layer in body.layers:
        stock, router, experts = layer.self_attn, layer.mlp.router, layer.mlp.experts
        mixer = Attention(next(attention), projections(stock), stock.o_proj, Rope(body.rotary_emb))
        activation = Activation("clamped", experts.alpha, experts.limit)
        mixture = Mixture(Router(router_scores(router), router.top_k), experts, activation)
        norms = Norm.of(layer.input_layernorm), Norm.of(layer.post_attention_layernorm)
        layers.append((Sublayer(mixer, norms[0]), Sublayer(mixture, norms[1])))
    return FusedBody(body, layers, Norm.of(body.norm))
