"""Nemotron H: each layer is one of Mamba2, attention without RoPE, an ungated MLP, and experts."""

from collections.abc import Iterator
from typing import Any

import torch

from formwork.engine.gpu.fused.activation import Activation
from formwork.engine.gpu.fused.attention import Attention, projections
from formwork.engine.gpu.fused.body import FusedBody, Part, Sublayer
from formwork.engine.gpu.fused.feed_forward import Mixture, Mlp
from formwork.engine.gpu.fused.norm import Norm
from formwork.engine.gpu.fused.recurrent import mamba2
from formwork.engine.gpu.fused.router import Router, router_scores
from formwork.engine.models.layers import AttentionLayer


def fuse(body: Any, attention: Iterator[AttentionLayer]) -> FusedBody:
    layers = [[Sublayer(_part(layer, attention), Norm.of(layer.norm))] for layer in body.layers]
    return FusedBody(body, layers, Norm.of(body.norm_f))


def _part(layer: Any, attention: Iterator[AttentionLayer]) -> Part:
    stock, config = layer.mixer, layer.config
    if layer.block_type == "linear_attention":
        return mamba2(stock)
    if layer.block_type == "full_attention":
        return Attention(next(attention), projections(stock), stock.o_proj, None)
    activation = Activation.named(config.mlp_hidden_act)
    if not hasattr(stock, "experts"):
        return Mlp(stock.up_proj, activation, stock.down_proj)
    if config.moe_latent_size is not None or config.topk_group < config.n_group:
        return lambda states, _: stock(states)  # The stock router, around the experts' kernels.
    router = Router(
        router_scores(stock.gate, torch.float32),
        stock.gate.top_k,
        stock.gate.norm_topk_prob,
        sigmoid=True,
        choice_bias=stock.gate.e_score_correction_bias,
        scale=stock.gate.routed_scaling_factor,
    )
    shared = Mlp(stock.shared_experts.up_proj, activation, stock.shared_experts.down_proj)
    return Mixture(router, stock.experts, activation, shared)
