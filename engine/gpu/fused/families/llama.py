"""Llama, and the models that differ from it in a few settings: Mistral, Qwen2 and 3, SmolLM3 and Phi."""

from collections.abc import Iterator
from typing import Any

from formwork.engine.gpu.fused.activation import Activation
from formwork.engine.gpu.fused.attention import Attention, Rope, projections
from formwork.engine.gpu.fused.body import FusedBody, Part, Sublayer
from formwork.engine.gpu.fused.feed_forward import Mixture, Mlp, gated_mlp
from formwork.engine.gpu.fused.norm import Norm
from formwork.engine.gpu.fused.router import Router, router_scores
from formwork.engine.models.layers import AttentionLayer


def fuse(body: Any, attention: Iterator[AttentionLayer]) -> FusedBody:
    activation = Activation.named(body.config.hidden_act)
    layers = [
        (
            Sublayer(_attention(layer.self_attn, next(attention), body), Norm.of(layer.input_layernorm)),
            Sublayer(_feed_forward(layer.mlp, activation), Norm.of(layer.post_attention_layernorm)),
        )
        for layer in body.layers
    ]
    return FusedBody(body, layers, Norm.of(body.norm))


def _attention(stock: Any, layer: AttentionLayer, body: Any) -> Part:
    settings, growth = body.config.rope_parameters, None
    if body.config.model_type == "ministral3":
        growth = settings["llama_4_scaling_beta"], settings["original_max_position_embeddings"]
    return Attention(
        layer,
        stock.qkv_proj if hasattr(stock, "qkv_proj") else projections(stock),
        stock.o_proj,
        Rope(body.rotary_emb) if getattr(stock, "use_rope", True) else None,
        [Norm.of(stock.q_norm), Norm.of(stock.k_norm)] if hasattr(stock, "q_norm") else [],
        scale_growth=growth,
    )


def _feed_forward(stock: Any, activation: Activation) -> Part:
    if hasattr(stock, "gate_up_proj"):
        return Mlp(stock.gate_up_proj, activation.gated, stock.down_proj)
    if not hasattr(stock, "experts"):
        return gated_mlp(stock, activation)
    router = Router(router_scores(stock.gate), stock.gate.top_k, getattr(stock.gate, "norm_topk_prob", True))
    return Mixture(router, stock.experts, activation)
