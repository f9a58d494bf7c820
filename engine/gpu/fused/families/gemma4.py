"""Gemma 4: Gemma 3's layout with shared KV, per-layer inputs, and experts beside the MLP."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from formwork.engine.gpu.fused.activation import Activation
from formwork.engine.gpu.fused.attention import Attention, Rope, projections
from formwork.engine.gpu.fused.body import FusedBody, Part, PassInputs, Sublayer
from formwork.engine.gpu.fused.feed_forward import gated_mlp
from formwork.engine.gpu.fused.norm import Norm, add_and_normalize
from formwork.engine.gpu.fused.router import Router
from formwork.engine.models.layers import AttentionLayer


def fuse(body: Any, attention: Iterator[AttentionLayer]) -> FusedBody:
    activation = Activation.named(body.config.hidden_activation)
    has_layer_inputs = bool(body.config.hidden_size_per_layer_input)
    layers = []
    for layer in body.layers:
        mixer = _attention(layer.self_attn, next(attention), body.rotary_emb)
        sublayers = [
            Sublayer(mixer, Norm.of(layer.input_layernorm), Norm.of(layer.post_attention_layernorm)),
            _feed_forward(layer, activation),
        ]
        if has_layer_inputs:
            gate = _input_gate(layer, activation)
            sublayers.append(Sublayer(gate, None, Norm.of(layer.post_per_layer_input_norm)))
        sublayers[-1] = sublayers[-1]._replace(residual_scale=float(layer.layer_scalar))
        layers.append(sublayers)

    def layer_inputs(tokens: Tensor, embeddings: Tensor) -> Tensor:
        return body.project_per_layer_inputs(embeddings, body.get_per_layer_inputs(tokens, embeddings))

    return FusedBody(
        body, layers, Norm.of(body.norm), layer_inputs=layer_inputs if has_layer_inputs else None
    )


def _attention(stock: Any, layer: AttentionLayer, rotary: Any) -> Part:
    rope, query_norm = Rope(rotary, stock.layer_type), Norm.of(stock.q_norm)
    if not layer.stores_kv:
        return Attention(layer, stock.q_proj, stock.o_proj, rope, [query_norm])
    value_norm = query_norm._replace(weight=torch.ones_like(query_norm.weight))
    norms = [query_norm, Norm.of(stock.k_norm), value_norm]
    return Attention(layer, projections(stock), stock.o_proj, rope, norms)


def _feed_forward(layer: Any, activation: Activation) -> Sublayer:
    dense = gated_mlp(layer.mlp, activation)
    input_norm, output_norm = (
        Norm.of(layer.pre_feedforward_layernorm),
        Norm.of(layer.post_feedforward_layernorm),
    )
    if not layer.enable_moe_block:
        return Sublayer(dense, input_norm, output_norm)
    stock, experts = layer.router, layer.experts
    router = Router(stock.proj, layer.config.top_k_experts, expert_scales=stock.per_expert_scale)
    router_norm = input_norm._replace(weight=stock.scale.float() * stock.scalar_root_size)
    experts.forward.activate = activation.gated
    after_dense = Norm.of(layer.post_feedforward_layernorm_1)
    before_experts = Norm.of(layer.pre_feedforward_layernorm_2)
    after_experts = Norm.of(layer.post_feedforward_layernorm_2)

    def both(residual: Tensor, inputs: PassInputs) -> Tensor:
        sparse = experts(before_experts(residual), *router(router_norm(residual)))
        return add_and_normalize(
            after_dense(dense(input_norm(residual), inputs)), sparse, None, after_experts
        )[0]

    return Sublayer(both, None, output_norm)


def _input_gate(layer: Any, activation: Activation) -> Part:
    def gate(states: Tensor, inputs: PassInputs) -> Tensor:
        assert inputs.layer_inputs is not None
        gated = activation(layer.per_layer_input_gate(states), inputs.layer_inputs[:, layer.layer_idx])
        return layer.per_layer_projection(gated)

    return gate
