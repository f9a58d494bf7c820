"""Granite 3 and 4: scaled residuals, with or without experts and Mamba2 layers."""

from collections.abc import Iterator
from typing import Any

from formwork.engine.gpu.fused.activation import Activation
from formwork.engine.gpu.fused.attention import Attention, Rope, projections
from formwork.engine.gpu.fused.body import FusedBody, Part, Sublayer
from formwork.engine.gpu.fused.feed_forward import Mixture, Mlp, gated_mlp
from formwork.engine.gpu.fused.norm import Norm
from formwork.engine.gpu.fused.recurrent import mamba2
from formwork.engine.gpu.fused.router import Router, router_scores
from formwork.engine.models.layers import AttentionLayer


def fuse(body: Any, attention: Iterator[AttentionLayer]) -> FusedBody:
    config = body.config
    activation = Activation.named(config.hidden_act)

    def sublayer(part: Part, norm: Any) -> Sublayer:
        return Sublayer(part, Norm.of(norm), update_scale=config.residual_multiplier)

    layers = [
        (
            sublayer(_mixer(layer, attention, body.rotary_emb), layer.input_layernorm),
            sublayer(_feed_forward(layer, activation), layer.post_attention_layernorm),
        )
        for layer in body.layers
    ]
    return FusedBody(body, layers, Norm.of(body.norm), config.embedding_multiplier)


def _mixer(layer: Any, attention: Iterator[AttentionLayer], rotary: Any) -> Part:
    if not (stock := layer.self_attn):
        return mamba2(layer.mamba)
    return Attention(next(attention), projections(stock), stock.o_proj, rotary and Rope(rotary))


def _feed_forward(layer: Any, activation: Activation) -> Part:
    if hasattr(layer, "mlp"):
        return gated_mlp(layer.mlp, activation)
    shared: Any = getattr(layer, "shared_mlp", None)
    shared = shared and Mlp(shared.input_linear, activation.gated, shared.output_linear)
    if not (sparse := layer.block_sparse_moe):
        return shared
    return Mixture(
        Router(router_scores(sparse.router), sparse.router.top_k), sparse.experts, activation, shared
    )
