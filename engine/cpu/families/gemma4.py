"""Gemma 4: Gemma 3's layout with shared KV, per-layer inputs, and experts beside the MLP."""

from typing import Any

import torch
from transformers import PreTrainedModel

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.layers.attention import attention, projections, rope
from formwork.engine.cpu.layers.decoder import Decoder, LayerInputs, Part, Sublayer
from formwork.engine.cpu.layers.feed_forward import gated_experts, gated_mlp, mixture, mlp


def pack(model: PreTrainedModel, builder: Builder) -> Decoder:
    config, body = model.config, model.model
    has_layer_inputs = bool(config.hidden_size_per_layer_input)
    last_with_keys: dict[str, Part] = {}
    layers = []
    for layer in body.layers:
        mixer = _attention(builder, layer.self_attn, body.rotary_emb, last_with_keys)
        sublayers = [
            Sublayer(mixer, layer.input_layernorm.weight, layer.post_attention_layernorm.weight),
            Sublayer(
                _feed_forward(builder, layer),
                layer.pre_feedforward_layernorm.weight,
                layer.post_feedforward_layernorm.weight,
            ),
        ]
        if has_layer_inputs:
            sublayers.append(
                Sublayer(_input_gate(builder, layer), None, layer.post_per_layer_input_norm.weight)
            )
        sublayers[-1] = sublayers[-1]._replace(residual_scale=float(layer.layer_scalar))
        layers.append(sublayers)
    return Decoder(
        layers,
        body.norm.weight,
        config.rms_norm_eps,
        embedding_scale=body.embed_tokens.scalar_embed_scale,
        logit_cap=config.final_logit_softcapping,
        layer_inputs=_layer_inputs(builder, body) if has_layer_inputs else None,
    )


def _attention(builder: Builder, module: Any, rotary: Any, last_with_keys: dict[str, Part]) -> Part:
    """A layer without keys reads those of the last layer of its type that has some."""
    maps = projections(builder, module)
    fields = {"rope": rope(builder, rotary, module.layer_type), "query_norm": module.q_norm.weight}
    if module.is_kv_shared_layer:
        return attention(builder, module, maps, last_with_keys[module.layer_type], **fields)
    fields |= {"key_norm": module.k_norm.weight, "value_norm": torch.ones(module.head_dim)}
    last_with_keys[module.layer_type] = part = attention(builder, module, maps, **fields)
    return part


def _feed_forward(builder: Builder, layer: Any) -> Part:
    activation = layer.config.hidden_activation
    dense = gated_mlp(builder, activation, layer.mlp)
    if not layer.enable_moe_block:
        return dense
    router = layer.router
    return mixture(
        builder,
        router.proj,
        gated_experts(builder, activation, layer.experts),
        layer.config.top_k_experts,
        shared=dense,
        scales=router.per_expert_scale,
        router_norm=router.scale * router.scalar_root_size,
        input_norm=layer.pre_feedforward_layernorm_2.weight,
        output_norm=layer.post_feedforward_layernorm_2.weight,
        shared_output_norm=layer.post_feedforward_layernorm_1.weight,
    )


def _input_gate(builder: Builder, layer: Any) -> Part:
    return mlp(
        builder,
        layer.config.hidden_activation,
        gate=builder.linear(layer.per_layer_input_gate),
        up=None,
        down=builder.linear(layer.per_layer_projection),
        reads_layer_input=True,
        layer_input_at=layer.layer_idx * layer.hidden_size_per_layer_input,
    )


def _layer_inputs(builder: Builder, body: Any) -> LayerInputs:
    struct = builder.new(
        "LayerInputs",
        projection=builder.linear(body.per_layer_model_projection),
        norm=body.per_layer_projection_norm.weight,
        size=body.hidden_size_per_layer_input,
        projection_scale=body.per_layer_model_projection_scale,
        scale=body.per_layer_input_scale,
    )
    table = body.embed_tokens_per_layer
    return LayerInputs(struct, table, table.scalar_embed_scale, body.config.pad_token_id)
