"""Phi-3 and Phi-4: Llama with joined projections."""

from typing import Any

from transformers import PreTrainedModel

from formwork.engine.cpu.builder import Builder
from formwork.engine.cpu.layers.attention import Projections, attention, rope
from formwork.engine.cpu.layers.decoder import Decoder, Part, Sublayer
from formwork.engine.cpu.layers.feed_forward import joined_mlp


def pack(model: PreTrainedModel, builder: Builder) -> Decoder:
    config, body = model.config, model.model
    layers = [
        (
            Sublayer(_attention(builder, layer.self_attn, body.rotary_emb), layer.input_layernorm.weight),
            Sublayer(
                joined_mlp(builder, config.hidden_act, layer.mlp.gate_up_proj, layer.mlp.down_proj),
                layer.post_attention_layernorm.weight,
            ),
        )
        for layer in body.layers
    ]
    return Decoder(layers, body.norm.weight, config.rms_norm_eps)


def _attention(builder: Builder, module: Any, rotary: Any) -> Part:
    keys_at = module.o_proj.in_features
    values_at = keys_at + module.num_key_value_heads * module.head_dim
    maps = Projections(
        query=builder.linear(module.qkv_proj, slice(0, keys_at)),
        key=builder.linear(module.qkv_proj, slice(keys_at, values_at)),
        value=builder.linear(module.qkv_proj, slice(values_at, None)),
        output=builder.linear(module.o_proj),
    )
    return attention(builder, module, maps, rope=rope(builder, rotary))
