"""Qwen3.5: gated delta nets and gated attention, dense or with experts. Most norms store weight - 1."""

from typing import Any

from transformers import PreTrainedModel

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.layers.attention import attention, projections, rope
from formwork.engine.cpu.layers.decoder import Decoder, Part, Sublayer
from formwork.engine.cpu.layers.feed_forward import gated_experts, gated_mlp, mixture
from formwork.engine.cpu.layers.recurrent import gated_delta_net


def pack(model: PreTrainedModel, builder: Builder) -> Decoder:
    config, body = model.config, model.model
    layers = [
        (
            Sublayer(_mixer(builder, layer, body.rotary_emb), 1 + layer.input_layernorm.weight),
            Sublayer(
                _feed_forward(builder, layer.mlp, config.hidden_act),
                1 + layer.post_attention_layernorm.weight,
            ),
        )
        for layer in body.layers
    ]
    return Decoder(layers, 1 + body.norm.weight, config.rms_norm_eps)


def _mixer(builder: Builder, layer: Any, rotary: Any) -> Part:
    if hasattr(layer, "linear_attn"):
        return gated_delta_net(builder, layer.linear_attn)
    module = layer.self_attn
    return attention(
        builder,
        module,
        projections(builder, module),
        rope=rope(builder, rotary),
        query_norm=1 + module.q_norm.weight,
        key_norm=1 + module.k_norm.weight,
        gated=True,
    )


def _feed_forward(builder: Builder, module: Any, activation: str) -> Part:
    if not hasattr(module, "experts"):
        return gated_mlp(builder, activation, module)
    return mixture(
        builder,
        module.gate,
        gated_experts(builder, activation, module.experts),
        module.gate.top_k,
        shared=gated_mlp(builder, activation, module.shared_expert),
        shared_gate=builder.linear(module.shared_expert_gate, least="16-bit"),
    )
